"""What a user might do, one step after another, to get past a queue's rules, a hold or a reservation."""

from datetime import UTC, datetime

import pytest

from rmgr.core.ops import actions, modify, requeue, reservations, steps
from rmgr.core.ops.access import Caller
from rmgr.model.requests import JobChanges, ReservationRequest
from rmgr.model.steps import StepRequest
from tests.core.harness import ADA, ADMIN, BOB, Lab, refused, toml

ON_A = {"hosts": ["a"]}


@pytest.mark.parametrize("now", [{}, {"b": {"deny_users": ["ada"]}}, {"b": {"max": {"slots": 1}}}])
@pytest.mark.parametrize("ran_on", ["a", "b"])
def test_a_requeued_job_keeps_only_the_queues_that_still_take_it(now, ran_on):
    lab = Lab(toml({"default_queue": "a"}, queues={"a": ON_A, "b": {"hosts": ["b"]}}), "a b")
    lab.close("b" if ran_on == "a" else "a")
    lab.finish(job := lab.submit(queue="a,b", slots=2))
    lab.reload(toml({"default_queue": "a"}, queues={"a": ON_A} | now))
    lab.close("a")
    lab.open("b")
    lab.requeue(job)
    lab.restart()
    assert (lab.states(job), lab.record(job).queue, lab.record(job).choices) == ("pending", "a", ())
    lab.open("a")
    assert lab.states(job) == "running"


def test_a_group_limit_holds_for_a_requeue():
    lab = Lab(toml(limits={"%students": {"max_running": 1}}))
    lab.finish(*(jobs := lab.submit_many(2)))
    for job in jobs:
        lab.requeue(job, by=Caller("ada", "user", frozenset({"students"})))
    assert lab.states(*jobs) == "running pending"


def test_a_longer_time_must_suit_the_queue_that_the_job_is_going_to():
    lab = Lab(toml({"default_queue": "long"}, queues={"long": {}, "short": {"max": {"time": "10m"}}}))
    job = lab.submit(time=300.0, rerunnable=True)
    lab.apply(requeue.requeue_placed, ADA, lab.job(job), JobChanges(queue="short"))
    with refused("over_limit", "queues.short.max.time"):
        lab.apply(modify.modify, ADA, lab.job(job), JobChanges(time=864000.0))


@pytest.mark.parametrize("how", ["requeue", "suspend"])
def test_preemption_takes_nothing_that_is_held_for_an_earlier_job(how):
    top = {"priority": 9, "preempts": ["low"], "preempt_by": how}
    lab = Lab(toml({"default_queue": "low", "fair_share": False}, queues={"low": {}, "top": top}))
    low, first = lab.submit(slots=2, time=50.0, rerunnable=True), lab.submit(queue="top", slots=2, time=100.0)
    wide, later = lab.submit(BOB, queue="top", slots=4), lab.submit(queue="top", slots=2)
    assert lab.states(low, wide, later) == "running pending pending"
    short = lab.submit(queue="top", slots=2, time=10.0)
    assert lab.states(short) == "running"
    lab.finish(short, first)
    assert lab.states(wide, later) == "running pending"


def test_a_job_is_not_resumed_into_a_reservation_that_it_was_to_end_before():
    lab = Lab()
    begins = datetime.fromtimestamp(lab.wall + 600, UTC)
    request = ReservationRequest(name="repair", hosts="a", seconds=3600.0, begins_at=begins, maintenance=True)
    lab.do(reservations.reserve, ADMIN, request)
    job = lab.submit(time=500.0)
    lab.act(actions.suspend, job)
    lab.tick(50, 10)
    lab.act(actions.resume, job)
    lab.act(actions.suspend, job)
    lab.tick(100, 10)
    with refused("forbidden", "reservation repair"):
        lab.act(actions.resume, job)
    lab.tick(4100, 100)
    lab.act(actions.resume, job)
    assert lab.states(job) == "running"


@pytest.mark.parametrize("fair_share", [False, True])
def test_a_job_that_requeues_itself_lets_others_have_a_turn(fair_share):
    lab = Lab(toml({"fair_share": fair_share}))
    own, other = lab.submit(slots=4), lab.submit(BOB, slots=4)
    lab.tick(10)
    lab.act(requeue.requeue_itself, own)
    assert lab.states(own, other) == "pending running"
    lab.tick(2)
    lab.finish(other)
    assert lab.states(own) == "running"


def test_an_attached_job_cannot_requeue_itself():
    lab = Lab()
    with refused("conflict", "rmgr run"):
        lab.act(requeue.requeue_itself, lab.submit(attach=True))


def test_steps_cannot_grow_a_job_without_bound():
    lab = Lab(features=("steps",))
    job, request = lab.submit(), StepRequest(tasks=4096, oversubscribe=True)
    for _ in range(4):
        lab.act(steps.begin, job, request)
    with refused("no_room", "16384 tasks"):
        lab.act(steps.begin, job, request)
