"""Queues, resources, arrays, dependencies and accounting through the real daemons."""

import csv
import io
import os
import shutil
import sqlite3
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.e2e.lab import Counter, eventually

CPUS = sorted(os.sched_getaffinity(0))


def submit(lab, *words):
    return lab.rmgr("submit", *words).stdout.strip()


def test_a_queues_limits_and_switches(lab):
    lab.start('[queues.normal]\nmax_running = 1\nmax = {slots = 2, time = "1h"}\ndefault = {mem = "100M"}')
    assert "queues.normal.max.time is 1h" in lab.rmgr("submit", "--time", "2h", "--", "true", status=1).stderr
    counter = Counter(lab)
    first, second = lab.submit(counter.loop), lab.submit("true")
    lab.until(first, "running")
    assert "max_running" in lab.rmgr("why", second).stdout
    queue = lab.json("queues")[0]
    assert (queue["counts"]["running"], queue["counts"]["pending"], queue["slots"], queue["mem"]) == (
        1,
        1,
        1,
        100 * 2**20,
    )
    left = datetime.fromisoformat(queue["empty_by"]) - datetime.now(UTC)
    assert (round(left / timedelta(hours=1)), queue["idle_since"], queue["hosts_in_reach"]) == (2, None, 1)

    lab.rmgr("queue", "pause", "normal")
    lab.reload("[queues.normal]\nmax_running = 2")
    assert lab.codes(second) == ["queue_paused"]
    lab.rmgr("queue", "unpause", "normal")
    assert (lab.wait(second)["state"], lab.job(first)["state"]) == ("done", "running")
    drain = lab.spawn("close", "a", "--wait", stdout=-1, stderr=-1)
    lab.until_host("a", "closed")
    assert drain.poll() is None
    counter.finish()
    assert (drain.wait(60), lab.job(first)["state"]) == (0, "done")
    assert lab.json("queues")[0]["idle_since"]


def test_memory_is_the_whole_jobs_and_needs_a_unit(lab):
    lab.start('[hosts.a]\nslots = 4\nmem = "64G"')
    assert "8G" in lab.rmgr("submit", "-n", "4", "--mem", "8", "--", "true", status=2).stderr
    ids = [
        submit(lab, "-n", "4", *words, "--", "true")
        for words in (["--mem", "8G"], ["--mem", "8GB"], ["--mem-per-slot", "2g"])
    ]
    assert {lab.wait(id)["request"]["mem"] for id in ids} == {8 * 2**30}
    assert (
        "no known host can ever hold it"
        in lab.rmgr("why", submit(lab, "--mem", "2148G", "--", "true")).stdout
    )


def test_a_job_over_its_memory_is_ended_and_its_usage_recorded(lab, cgroup):
    lab.start(cgroup=cgroup)

    def holding(mebibytes, then):
        return [sys.executable, "-c", f"import os, time; held = b'x' * {mebibytes} * 2**20; {then}"]

    over = lab.submit("", command=holding(200, "time.sleep(100)"), mem=100 * 2**20)
    # Four processes that share 60 MiB do not use 240.
    shared = "os.fork(); os.fork(); time.sleep(1); sum(range(5 * 10**6))"
    within = lab.submit("", command=holding(60, shared), mem=150 * 2**20)
    job = lab.wait(over)
    assert (job["state"], job["end_reason"], job["signal"]) == ("failed", "memory_limit", 9)
    assert "100M" in job["reasons"][0]["text"]
    job = lab.wait(within)
    assert (job["state"], 60 * 2**20 < job["peak_mem"] < 150 * 2**20, job["cpu_seconds"] > 0.05) == (
        "done",
        True,
        True,
    )


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_jobs_get_cpus_gpus_and_licences_of_their_own(lab):
    config = f"""
        [hosts.a]
        slots = 8
        gpus = 2
        [resources.matlab]
        count = 1
        [queues.normal]
        cpus = "{CPUS[1]}"
        [queues.bound]
        cpus = "{CPUS[0]},{CPUS[1]}"
        bind = true
    """
    lab.start(config)
    counter = Counter(lab)
    shell = f'echo "$(taskset -pc $$ | cut -d: -f2)/$CUDA_VISIBLE_DEVICES" >>seen; {counter.loop}'
    ids = [lab.submit(shell, queue="bound", gpus=1) for _ in range(2)] + [
        lab.submit(shell, use={"matlab": 1})
    ]
    blocked = [
        lab.submit("true", **fields) for fields in ({"queue": "bound"}, {"gpus": 1}, {"use": {"matlab": 1}})
    ]
    eventually(lambda: (lab.work / "seen").exists() and len((lab.work / "seen").read_text().split()) == 3)
    assert sorted((lab.work / "seen").read_text().split()) == sorted(
        [f"{CPUS[0]}/0", f"{CPUS[1]}/1", f"{CPUS[1]}/"]
    )
    for id, word in zip(blocked, ("CPUs", "GPUs", "resources.matlab.count"), strict=True):
        assert word in lab.why(id)["summary"]
    counter.finish()
    assert {lab.wait(id)["state"] for id in ids + blocked} == {"done"}


def test_an_array_runs_each_index_once_and_repeats_only_what_failed(lab):
    lab.start("[hosts.a]\nslots = 8")
    shell = "i=$RMGR_ARRAY_INDEX; echo $i >>ran; test $RMGR_ATTEMPT = 2 || exit $((i % 3 ? 0 : i))"
    id = submit(lab, "--array", "1-9:2,12%2", "--", "sh", "-c", shell)
    lab.rmgr("wait", id, status=3)
    assert f"the first that did not succeed is {id}.3" in lab.rmgr("why", id).stdout
    assert {key: n for key, n in lab.job(id)["counts"].items() if n} == {"done": 3, "failed": 3}
    assert (lab.job(f"{id}.9")["exit_code"], (lab.work / f"rmgr-{id}.9.out").exists()) == (9, True)
    lab.master.kill()
    lab.master.start()
    lab.rmgr("requeue", "--failed", id)
    lab.rmgr("wait", id)
    assert sorted(map(int, (lab.work / "ran").read_text().split())) == [1, 3, 3, 5, 7, 9, 9, 12, 12]


def test_a_million_elements_cost_one_row_until_they_run(lab):
    lab.start()
    id = lab.submit("sleep 100", array="1-1000000")
    eventually(lambda: lab.job(id)["counts"]["running"] == lab.host()["slots"]["total"])
    assert lab.job(f"{id}.999999")["state"] == "pending"
    lab.rmgr("kill", id)
    assert (lab.wait(id)["counts"]["cancelled"], lab.job(f"{id}.999999")["state"]) == (1_000_000, "cancelled")
    with sqlite3.connect(lab.master.directory / "state.db") as store:
        assert store.execute("SELECT count(*) FROM jobs").fetchone()[0] == 1 + lab.host()["slots"]["total"]


def test_dependencies_by_id_by_name_and_element_by_element(lab):
    lab.start()
    earlier = lab.submit("true", name="prepare")
    lab.wait(earlier)
    first = lab.submit("test $RMGR_ARRAY_INDEX != 2", array="1-3", hold=True)
    each = lab.submit("true", array="1-3", depend=f"done({first}[*]) && done(prepare)")
    after_ok = submit(lab, "--after-ok", first, "--", "true")
    rescue = submit(lab, "--depend", f"failed({first}) && !failed({earlier})", "--", "true")
    assert lab.codes(rescue) == ["dependency"]
    lab.master.kill()
    lab.master.start()
    lab.rmgr("release", first)
    assert [lab.wait(f"{each}.{index}")["state"] for index in (1, 2, 3)] == ["done", "cancelled", "done"]
    assert (lab.wait(after_ok)["end_reason"], lab.wait(rescue)["state"]) == ("dependency_never", "done")


def test_retries_signals_modify_and_a_start_time(lab):
    lab.start()
    assert lab.wait(lab.submit("test $RMGR_ATTEMPT = 3", retries=2))["attempt"] == 3
    assert [a["exit_code"] for a in lab.api("GET", "/v1/attempts?job=1")["items"]] == [1, 1, 0]
    lab.rmgr("requeue", "1")
    assert lab.wait("1")["attempt"] == 6

    counter = Counter(lab)
    id = lab.submit(f"trap 'echo caught' USR1; {counter.loop}")
    counter.moves()
    lab.rmgr("kill", "--signal", "USR1", id)
    eventually(lambda: "caught" in lab.output(id))
    lab.rmgr("modify", id, "--time", "1ms")
    assert lab.wait(id)["end_reason"] == "time_limit"

    later = lab.wait(submit(lab, "--begin", "+2s", "--", "true"))
    assert datetime.fromisoformat(later["ended_at"]) >= datetime.fromisoformat(later["request"]["begin"])
    lab.rmgr("wait", submit(lab, "--hold", "--", "true"), "--timeout", "100ms", status=124)


def test_a_broken_host_closes_itself_and_failing_jobs_close_nothing(lab):
    lab.start(hosts=("a", "broken"))
    spool = lab.agents["broken"].directory / "spool"
    shutil.rmtree(spool)
    spool.touch()
    id = lab.submit("echo $RMGR_ARRAY_INDEX >>ran", array="1-200")
    assert lab.wait(id)["counts"]["done"] == 200
    assert sorted(map(int, (lab.work / "ran").read_text().split())) == list(range(1, 201))
    closed = lab.host("broken")["closed"]
    assert (closed["by"], str(spool) in closed["reason"]) == ("rmgr", True)
    assert lab.wait(lab.submit("exit 1", array="1-200"))["counts"]["failed"] == 200
    assert lab.host()["status"] == "ok"


def test_preemption_lends_slots_and_gives_them_back_first(lab):
    lab.start('[hosts.a]\nslots = 1\n[queues.normal]\n[queues.high]\npriority = 10\npreempts = ["normal"]')
    low, high = Counter(lab, "low"), Counter(lab, "high")
    victim, next_in_line = lab.submit(low.loop), lab.submit("true")
    low.moves()
    lab.submit(high.loop, queue="high")
    high.moves()
    assert (lab.until(victim, "suspended")["reasons"][0]["code"], low.stands_still()) == ("preempted", True)
    high.finish()
    low.moves()
    assert lab.job(next_in_line)["state"] == "pending"


def test_a_short_job_backfills_and_a_long_one_waits_behind_the_reservation(lab):
    lab.start("[hosts.a]\nslots = 2")
    counter = Counter(lab)
    lab.submit(counter.loop, time=3600)
    wide, long, short = (
        lab.submit("true", slots=2, time=60),
        lab.submit("true", time=7200),
        lab.submit("true", time=60),
    )
    assert lab.wait(short)["state"] == "done"
    assert f"reserved for job {wide}" in lab.why(long)["summary"]
    why = lab.why(wide)
    assert (
        round((datetime.fromisoformat(why["expected_start"]) - datetime.now(UTC)) / timedelta(hours=1)) == 1
    )
    assert [(test["hosts"], test["nearest"]["value"]) for test in why["host_tests"]] == [(1, 1)]
    counter.finish()
    assert lab.wait(wide)["ended_at"] <= lab.wait(long)["ended_at"]


def test_usage_reads_the_store_and_its_history_can_be_replayed(lab):
    lab.start("[queues.normal]\n[queues.other]")
    for name, queue in (("=SUM(A1)", "normal"), ("plain", "other"), ("plain", "other")):
        lab.wait(lab.submit("sleep 0.1", name=name, queue=queue))
    assert [(row["group"], row["attempts"]) for row in lab.json("usage", "--by", "queue,host")] == [
        ({"queue": "normal", "host": "a"}, 1),
        ({"queue": "other", "host": "a"}, 2),
    ]
    rows = list(csv.reader(io.StringIO(lab.rmgr("usage", "--by", "name", "--csv").stdout)))
    assert [row[0] for row in rows[1:]] == ["'=SUM(A1)", "plain"]
    assert (len(lab.json("jobs", "--all")), lab.json("jobs"), len(lab.json("jobs", "--state", "done"))) == (
        3,
        [],
        3,
    )
    (lab.work / "history.swf").write_text(lab.rmgr("usage", "--swf").stdout)
    assert lab.json("simulate", "history.swf", "--slots", "2")["jobs"] == 3


def test_finished_jobs_go_after_the_retention(lab):
    lab.start(retention='"2s"')
    kept, old = (
        lab.submit("true", hold=True, env={"A": "kept"}),
        lab.submit("true", array="1-3", env={"A": "old"}),
    )
    lab.wait(old)
    eventually(lambda: lab.request("GET", f"/v1/jobs/{old}")[0] == 404)
    with sqlite3.connect(lab.master.directory / "state.db") as store:
        counts = "SELECT (SELECT count(*) FROM jobs), (SELECT count(*) FROM blobs), (SELECT count(*) FROM attempts)"
        eventually(lambda: store.execute(counts).fetchone() == (1, 1, 0))
    assert lab.api("GET", f"/v1/jobs/{kept}/environment")["env"] == {"A": "kept"}
