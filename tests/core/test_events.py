"""Every change is told, with who or what caused it."""

from rmgr.core.ops import actions, configure
from rmgr.master.events import text_of
from tests.core.harness import Lab


def told(lab, subject):
    return [(event.type, event.by, text_of(event)) for event in lab.events if event.subject == subject]


def test_a_job_tells_each_change_of_its_reasons_and_who_lifted_the_last():
    lab = Lab()
    id = lab.submit()
    lab.act(actions.suspend, id)
    lab.lock()
    lab.unlock()
    lab.act(actions.resume, id)
    assert told(lab, id)[2:] == [
        ("job.suspended", "ada", "suspended by ada"),
        ("job.suspended", "rmgr", "suspended by ada; a is locked by root"),
        ("job.suspended", "rmgr", "suspended by ada"),
        ("job.resumed", "ada", "no longer so: suspended by ada"),
    ]


def test_a_reload_tells_what_it_did_to_each_queue():
    lab = Lab("[queues.normal]\n[queues.old]\n[queues.same]")
    lab.do(
        configure.reload, lab._compiled("[queues.normal]\npriority = 3\n[queues.new]\n[queues.same]"), "grace"
    )
    assert [told(lab, name) for name in ("old", "normal", "new", "same", "rmgr")] == [
        [("queue.removed", "grace", "")],
        [("queue.modified", "grace", "priority")],
        [("queue.added", "grace", "")],
        [],
        [("config.reloaded", "grace", "")],
    ]


def test_a_queue_tells_of_its_window():
    lab = Lab('[queues.normal]\ndispatch_window = "13:00-14:00"')
    lab.tick(3 * 3600, step=600)
    assert [kind for kind, _, _ in told(lab, "normal")] == ["queue.opened", "queue.closed"]


def test_a_mode_tells_each_step():
    lab = Lab('[modes.m]\nenter = "true"')
    lab.finish(lab.submit(mode="m"))
    steps = [text for kind, _, text in told(lab, "a") if kind == "host.mode"]
    assert steps == [f"mode m is {step}" for step in ("entering", "on", "leaving", "off")]
