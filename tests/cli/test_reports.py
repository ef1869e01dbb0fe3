# ruff: noqa: E501
import csv
import json

import pytest

from rmgr.frontend.output import table_lines
from rmgr.model import usageviews, views
from rmgr.system.sockets import boot_id
from tests.client.scripted import NOW, event_stream, host, job, log, page, problem, reason, view


def result(*hosts, **fields):
    return view(views.HostsResult, items=list(hosts), **fields)


def test_a_table_fits_by_cutting_only_free_text():
    rows = [("123456789012", "名前" * 20, "x" * 90)]
    assert "x" * 90 in table_lines(("ID", "NAME", "REASON"), rows, None, False)[1]
    line = table_lines(("ID", "NAME", "REASON"), rows, 50, False)[1]
    assert line.startswith("123456789012  名前") and len(line) + line.count("名") + line.count("前") <= 50


def test_a_table_that_is_still_too_wide_loses_its_last_columns():
    header, row = ("USER", "ATTEMPTS", "SUSPENDED", "PEAK_MEM"), ("ada", 1, "2s", "3M")
    assert table_lines(header, [row], 30, False) == ["USER  ATTEMPTS  SUSPENDED", "ada   1         2s"]


def test_jobs_shows_counts_and_no_escape_codes(rmgr, master):
    master.on("GET /v1/jobs/1", job(name="a\x1b[2J\n\x9b", counts={"done": 3, "failed": 0, "pending": 2}))
    status, out, err = rmgr("jobs", "9", "1")
    assert status == 1 and "9" in err
    assert "a\\x1b[2J\\n\\x9b" in out and "3 done, 2 pending" in out and out.count("\n") == 2
    assert [each["id"] for each in json.loads(rmgr("jobs", "1", "--json").out)] == ["1"]


@pytest.mark.parametrize(
    ("command", "route", "reply", "body", "shown"),
    [
        ("hosts", "GET /v1/hosts", page([host(load={"mem": 2**31})]), b"", "2G"),
        ("query a physmem", "GET /v1/hosts/a/query", page([view(views.Answer, name="physmem", value=2**30)]), b"", "1G"),
        ("mode list", "GET /v1/modes", page([view(views.Mode, state="on", jobs=["4", "5"])]), b"", "4,5"),
        ("mode revoke a m", "POST /v1/hosts/a/modes/m/revoke", view(views.Mode, state="off"), b"", "is off"),
        ("open a b", "POST /v1/hosts/-/open", result(host()), {"hosts": "a,b"}, "a is open"),
        ("host remove a", "POST /v1/hosts/-/remove", result(host()), {"hosts": "a"}, "a is removed"),
        ("why 1", "GET /v1/jobs/1/why", view(views.Why, resumes_when=[reason("x", "must cool")]), b"", "must cool"),
        ("kill 1 -s usr1", "POST /v1/jobs/1/kill", job(), {"signal": 10}, "signal 10"),
        ("suspend 1", "POST /v1/jobs/1/suspend", job(state="unknown"), b"", "suspend pending"),
        ("resume 1", "POST /v1/jobs/1/resume", job(state="suspended", reasons=[reason("x", "locked")]), b"", "locked"),
        ("requeue --failed 1", "POST /v1/jobs/-/requeue", view(views.Requeued, items=[job()], count=1), {"failed": True, "ignore_dependency": False, "jobs": ["1"]}, "pending"),
        ("start 1 --urgent", "POST /v1/jobs/1/start", job(), {"urgent": True}, "job 1"),
        ("modify 1 --priority 0 --where=", "PATCH /v1/jobs/1", job(), {"priority": 0, "where": ""}, "job 1"),
        ("queues", "GET /v1/queues", page([view(views.Queue, idle_since=NOW)]), b"", "idle since 2027"),
        ("queue pause q", "PATCH /v1/queues/q", view(views.Queue, paused=True), {"paused": True}, "and paused"),
        ("pes", "GET /v1/pes", page([view(views.Pe, allocation_rule="fill_up")]), b"", "fill_up"),
        ("usage", "GET /v1/usage", page([view(usageviews.Usage, cpu_seconds=5400)]), b"", "1h30m"),
        ("token list", "GET /v1/tokens", page([view(views.Token, role="join")]), b"", "join"),
        ("token revoke t", "DELETE /v1/tokens/t", view(views.Token, id="t"), b"", "t is revoked"),
        ("config show", "GET /v1/config", view(views.Configuration, text="a\r\n\tb\n"), b"", "a\n\tb\n"),
        ("config reload", "POST /v1/config/reload", view(views.Configuration, path="f"), b"", "reloaded f"),
        ("events", "GET /v1/events", event_stream("1"), b"", "job.done"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_commands_in_words_and_in_json(rmgr, master, command, route, reply, body, shown):
    master.on("GET /v1/attempts", page([]))
    master.on(route, reply)
    status, out, err = rmgr(*command.split())
    assert (status, err, master.seen[0].body) == (0, "", body) and shown in out
    assert json.loads(rmgr(*command.split(), "--json").out)


def test_load_uses_each_indexs_unit(rmgr, master):
    indices = [
        view(views.IndexInfo, name="it", unit="seconds", built_in=True),
        view(views.IndexInfo, name="heat"),
    ]
    master.on("GET /v1/cluster", view(views.Cluster, indices=indices))
    master.on(
        "GET /v1/load", page([view(views.HostLoad, name="a", status="ok", load={"it": 90}, stale=["heat"])])
    )
    assert rmgr("load", "--index", "it,heat").out.split()[4:] == ["a", "ok", "1m30s", "?"]


def test_lock_means_this_host_and_fails_unconfirmed(rmgr, master):
    master.on("POST /v1/hosts/-/lock", result(host(), unconfirmed=["a"]), result(host(), offline=True))
    status, _, err = rmgr("lock", "--for", "2h")
    assert status == 1 and "a has not confirmed" in err
    assert master.seen[0].body == {"boot_id": boot_id(), "seconds": 7200, "hard": False, "evict": False}
    assert "no master is in reach" in rmgr("lock").out


def test_lock_turns_to_the_local_agent_when_the_url_is_dead(rmgr, master, serve, monkeypatch):
    remote = serve()
    remote.on("POST /v1/hosts/-/lock", problem("not_leader"))
    master.on("POST /v1/hosts/-/lock", result(host(), offline=True))
    monkeypatch.setenv("RMGR_URL", remote.url)
    assert (rmgr("lock", "a").status, rmgr("lock").status, len(master.seen)) == (3, 0, 1)


def test_unlock_names_the_locks_that_remain(rmgr, master):
    master.on("POST /v1/hosts/-/unlock", result(host(locks=[view(views.Lock, by="grace", reason="demo")])))
    assert rmgr("unlock", "a").out == "a is still locked by grace (demo)\n"


def test_close_waits_for_the_jobs(rmgr, master):
    master.on("POST /v1/hosts/-/close", result(host(jobs=["1"])))
    master.on("GET /v1/hosts/a", host(jobs=["1"]), problem("no_master"), host())
    assert (rmgr("close", "a", "--wait").status, len(master.seen)) == (0, 4)


def test_a_token_stands_alone_on_stdout(rmgr, master):
    master.on("POST /v1/join-tokens", view(views.Token, token="s3", warning="loopback"))
    assert rmgr("join-token", "--ttl", "5m") == (0, "s3\n", "rmgr: loopback\n")


def test_logs_follow_through_an_outage_and_a_new_attempt(rmgr, master):
    master.on("GET /v1/jobs/1", job(state="unknown"))
    pieces = [
        log(b"abc", 3, 3),
        problem("host_unavailable"),
        log(b"", 3, 2),
        log(b"x", 1, 2, True),
        log(b"y", 2, 2, True),
    ]
    master.on("GET /v1/jobs/1/logs", *pieces)
    assert rmgr("logs", "1", "-f")[:2] == (0, "abcxy")


def test_a_formula_stays_text_in_csv(rmgr, master):
    master.on(
        "GET /v1/usage", page([view(usageviews.Usage, group={"name": x}) for x in ('=1,"2"', "\t=1", "a-b")])
    )
    rows = list(csv.DictReader(rmgr("usage", "--by", "name", "--csv").out.splitlines()))
    assert [row["name"] for row in rows] == ['\'=1,"2"', "\\t=1", "a-b"]


def test_swf_is_ordered_by_submission(rmgr, master):
    def attempt(id, submitted, started, ended, **fields):
        times = {"submitted_at": submitted, "started_at": started, "ended_at": ended}
        times = {name: f"2027-01-31T12:00:{second:02}Z" for name, second in times.items()}
        return view(usageviews.Attempt, job=id, slots=2, run_seconds=ended - started, **times, **fields)

    attempts = [
        attempt("2", 5, 6, 9, exit_code=0, time_limit=60),
        attempt("1", 0, 1, 20),
        attempt("1", 0, 22, 30),
    ]
    master.on("GET /v1/attempts", page([*attempts, attempt("1", 0, 1, 2, task="t")]))
    records = [line.split() for line in rmgr("usage", "--swf").out.splitlines() if not line.startswith(";")]
    assert {len(record) for record in records} == {18}
    assert [" ".join([*x[:5], x[8], x[10]]) for x in records] == [
        "1 0 1 19 2 -1 0",
        "2 5 1 3 2 60 1",
        "3 20 2 8 2 -1 0",
    ]


def test_jobs_refuses_an_unknown_queue_only_when_nothing_is_listed(rmgr, master):
    master.on("GET /v1/jobs", page([job(state="done", queue="gone")]), page([]))
    assert rmgr("jobs", "--all", "--queue", "gone").status == 0 and len(master.seen) == 1
    master.on("GET /v1/queues/night", view(views.Queue))
    assert rmgr("jobs", "--queue", "night", "--json") == (0, "[]\n", "")
    message = "there is no queue 'nihgt'; did you mean 'night'?"
    master.on("GET /v1/usage", page([]))
    master.on("GET /v1/queues/nihgt", problem("not_found", message))
    assert rmgr("jobs", "--queue", "nihgt", "--json") == (1, "", f"rmgr: {message}\n")
