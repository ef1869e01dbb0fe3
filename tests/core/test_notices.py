"""Which notices the core makes, and how they wait."""

import re

import pytest

from rmgr.core.jobs import notices
from rmgr.core.ops import actions, modify
from rmgr.core.ops.access import Caller
from rmgr.model.notices import EVENT_TYPES, mail_warnings
from rmgr.model.records import RESTORE_HOLDER
from rmgr.model.requests import JobChanges
from tests.core.harness import ADMIN, Lab, refused
from tests.e2e.lab import ROOT

MAIL = '[mail]\ndomain = "example.org"\n'


def hook(*on, to="https://hook.example/x"):
    return f"[[notify]]\non = {list(on)}\nto = '{to}'\n"


def waiting(lab):
    return [notice for backlog in lab.state.outbox.values() for notice in backlog.notices.values()]


def told(lab):
    return [f"{notice.subject} {notice.type.partition('.')[2]}" for notice in waiting(lab)]


@pytest.mark.parametrize(
    ("notify", "expected"),
    [
        ("", ""),
        ("start", "1 running,2 running"),
        ("suspend", "1 suspended,2 suspended"),
        ("fail", "2 failed"),
        ("end,fail", "1 done,2 failed"),
        ("all", "1 running,2 running,1 suspended,2 suspended,1 done,2 failed"),
    ],
)
def test_a_job_mails_on_the_occasions_that_it_names(notify, expected):
    lab = Lab(MAIL)
    good, bad = lab.submit_many(2, notify=notify)
    lab.lock()
    lab.unlock()
    lab.finish(good)
    lab.finish(bad, code=3)
    assert sorted(told(lab)) == sorted(filter(None, expected.split(",")))
    assert {notice.address for notice in waiting(lab)} <= {"ada@example.org"}


def test_only_the_last_of_its_retries_is_mailed_as_its_end():
    lab = Lab(MAIL)
    id = lab.submit(notify="end", retries=1)
    lab.finish(id, code=3)
    assert not waiting(lab)
    lab.tick(60, step=5)
    lab.finish(id, code=4)
    assert [(notice.text, notice.output_of) for notice in waiting(lab)] == [("exited with status 4", id)]


def test_a_failure_is_any_bad_end_that_its_user_did_not_cause():
    lab = Lab(MAIL)
    own, others = lab.submit_many(2, notify="fail", hold=True)
    lab.submit(notify="fail", depend=f"done({own})")
    lab.act(actions.kill, own)
    lab.act(actions.kill, others, by=ADMIN)
    assert told(lab) == ["3 cancelled", "2 cancelled"]
    assert [notice.output_of for notice in waiting(lab)] == [None, None]


def test_an_array_mails_once_for_each_occasion_even_across_a_restart():
    lab = Lab(MAIL, cpus=2)
    id = lab.submit(array="1-4", notify="all")
    for first in (1, 3):
        lab.lock()
        lab.unlock()
        lab.restart()
        lab.finish(f"{id}.{first}")
        lab.finish(f"{id}.{first + 1}", code=first)
    assert told(lab) == ["1 running", "1 suspended", "1 failed"]
    _, suspended, ended = waiting(lab)
    assert suspended.text == "a is locked by root"
    assert "2 done, 2 failed" in ended.text and "1.2: exited with status 1" in ended.text
    assert ended.output_of == "1.2"


def test_a_host_that_comes_back_does_not_repeat_a_start_or_a_suspension():
    lab = Lab(MAIL)
    id = lab.submit(notify="all")
    lab.act(actions.suspend, id)
    lab.lose("a")
    lab.connect("a")
    assert lab.states(id) == "suspended" and told(lab) == ["1 running", "1 suspended"]


def test_a_running_job_can_be_made_to_mail():
    lab = Lab(MAIL)
    id, array = lab.submit(), lab.submit(array="1-2", notify="end")
    lab.act(modify.modify, id, JobChanges(notify=["end"], mail_to=["bob"]))
    with refused("invalid", "belongs to the whole array"):
        lab.act(modify.modify, f"{array}.1", JobChanges(notify=["end"]))
    lab.act(modify.modify, array, JobChanges(notify=[]))
    lab.finish(id, f"{array}.1", f"{array}.2")
    assert [(notice.subject, notice.address) for notice in waiting(lab)] == [(id, "bob@example.org")]


@pytest.mark.parametrize(
    ("user", "asked", "addresses", "warning"),
    [
        ("ada", ["bob", "Eve@EXAMPLE.org", "bob@example.org"], ["bob@example.org", "Eve@example.org"], ""),
        ("ada", ["ada@elsewhere.example"], ["ada@example.org"], "it goes to ada@example.org instead"),
        ("ada", ["x@example.org.evil.example"], ["ada@example.org"], "not an address at example.org"),
        ("ada", ["x%evil.example@example.org"], ["ada@example.org"], "not an address"),
        ("ada", ["x@evil.example@example.org"], ["ada@example.org"], "not an address"),
        ("ada", ["x\nBcc: y@example.org"], ["ada@example.org"], "not an address"),
        ("ada", ["x@example.org\n"], ["ada@example.org"], "not an address"),
        ("grace", [], ["g.hopper@navy.example"], ""),
        ("grace", ["grace@example.org"], ["g.hopper@navy.example"], ""),
        ("ada", ["g.hopper@navy.example"], ["ada@example.org"], "not an address"),
        ("LAB\\ada", [], [], "has no address"),
    ],
)
def test_mail_stays_in_the_sites_domain(user, asked, addresses, warning):
    lab = Lab(MAIL + 'addresses = {grace = "g.hopper@navy.example"}')
    id = lab.submit(Caller(user, "user"), notify="start", mail_to=asked)
    assert [notice.address for notice in waiting(lab)] == addresses
    warnings = "".join(mail_warnings(lab.state.compiled.config.mail, lab.record(id)))
    assert warning in warnings and bool(warning) == bool(warnings)


def test_with_no_mail_table_nothing_waits_and_the_user_is_told():
    lab = Lab()
    id = lab.submit(notify="all")
    assert not lab.state.outbox
    assert "no mail will come" in mail_warnings(None, lab.record(id))[0]


def test_a_notice_is_in_the_commit_of_its_cause():
    lab = Lab(MAIL + hook("job.cancelled"))
    id = lab.submit(notify="end", hold=True)
    lab.apply(actions.kill, ADMIN, lab.job(id))
    effects = lab.cluster.settle(lab.now)
    assert effects.jobs[id].record.finished and effects.has_notices
    assert [notice.type for (kind, _), notice in effects.records.items() if kind == "notice"] == [
        "job.cancelled"
    ] * 2


def test_a_destination_gets_each_event_that_it_names_once():
    lab = Lab(hook("host.unavail", "job.fail*") + hook("host.un*") + hook("host.closed", to="json://other"))
    lab.finish(lab.submit(name="train"), code=1)
    lab.close(reason="fan")
    lab.lose("a")
    assert told(lab) == ["1 failed", "a unavail", "a closed"]
    failed, _, closed = waiting(lab)
    assert (failed.name, failed.user, closed.by, closed.text) == (
        "train",
        "ada",
        "root",
        "a is closed by root: fan",
    )


def test_what_waits_outlives_a_restart_in_order_until_it_is_sent():
    lab = Lab(hook("job.submitted"))
    lab.submit_many(11, hold=True)
    lab.restart()
    lab.submit(hold=True)
    lab.restart()
    assert told(lab) == [f"{number} submitted" for number in range(1, 13)]
    [(key, backlog)] = lab.state.outbox.items()
    lab.do(notices.remove, key, dict(backlog.notices))
    lab.restart()
    assert not lab.state.outbox


def test_a_storm_is_counted_past_the_bound_and_pushes_out_no_other_event(monkeypatch):
    monkeypatch.setattr(notices, "MAX_FOR_THE_SITE", 3)
    lab = Lab(hook("job.submitted", "host.closed"))
    lab.submit_many(10, hold=True)
    lab.close()
    assert [(notice.subject, notice.count) for notice in waiting(lab)] == [
        *[(id, 1) for id in "123"],
        ("", 7),
        ("a", 1),
    ]
    [(key, backlog)] = lab.state.outbox.items()
    taken = dict(backlog.notices)
    # While those are on their way.
    lab.submit_many(2, hold=True)
    lab.do(notices.remove, key, taken)
    assert [(notice.subject, notice.count) for notice in waiting(lab)] == [("", 2)]


def test_a_reload_keeps_what_waits_only_for_destinations_that_stay():
    first, second = hook("host.closed"), hook("host.locked", to="json://other")
    lab = Lab(MAIL + first + second)
    lab.submit(notify="start")
    lab.close()
    lab.lock()
    lab.reload(MAIL + second + first)
    assert len(waiting(lab)) == 3
    lab.reload(second)
    assert told(lab) == ["a locked"] and "no longer configured" in lab.warnings[-1]


def test_a_job_that_a_restore_lost_sight_of_is_not_mailed_as_failed():
    lab = Lab(MAIL)
    restored, other = lab.submit_many(2, notify="end")
    lab.record(restored).held_by = RESTORE_HOLDER
    lab.reboot("a")
    assert lab.outcome(restored) == lab.outcome(other) == ("failed", "host_lost")
    assert told(lab) == [f"{other} failed"]


def test_every_event_that_the_core_names_can_be_asked_for():
    source = "".join(path.read_text() for path in (ROOT / "rmgr/core").rglob("*.py"))
    lines = "\n".join(re.findall(r"(?:emit|changed)\(\s*.*", source))
    named = set(re.findall(r'"([a-z]+\.[a-z_]+)"', lines))
    assert len(named) > 30 and named <= set(EVENT_TYPES)
