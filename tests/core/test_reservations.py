"""Whole hosts, for a span of time."""

import pytest

from rmgr.core.ops import actions, membership, modify, reservations
from rmgr.core.ops.access import Caller
from rmgr.model.clock import instant
from rmgr.model.reasons import word
from rmgr.model.requests import JobChanges, ReservationRequest
from tests.core.harness import ADA, ADMIN, BOB, Lab, refused, toml

IN_ORDER = toml({"fair_share": False})


def reserve(lab, hosts="a", after=1000, seconds=1000, name="r", by=ADMIN, **whose):
    request = ReservationRequest(
        name, hosts, instant(lab.wall + after), seconds, maintenance=not whose, **whose
    )
    lab.do(reservations.reserve, by, request)
    return [job.id for job in reservations.in_the_way(lab.state, lab.state.reservations[name])]


def test_until_it_begins_only_jobs_that_will_have_left_start():
    lab = Lab(IN_ORDER, cpus=8)
    reserve(lab)
    blocked = lab.submit(), lab.submit(time=1001), lab.submit(time=990, grace=20)
    assert lab.states(*blocked) == "pending pending pending"
    assert lab.states(lab.submit(time=1000), lab.submit(rerunnable=True)) == "running running"
    assert word(lab.why(blocked[0])) == (
        "it would not have left a when reservation r begins, at 2024-01-01T12:16:40Z; "
        "a --time of at most 16m or --rerunnable would let it start there"
    )
    assert lab.explain(blocked[0]).expected_start == pytest.approx(lab.mono + 2000)
    lab.tick(1000, step=10)
    assert lab.status("a") == "reserved" and not lab.host("a").jobs
    assert "for maintenance, until" in word(lab.why(lab.submit(time=1)))
    lab.tick(1000, step=500)
    assert lab.status("a") == "ok" and lab.states(*blocked) == "running running running"
    assert [lab.told(f"reservation.{it}") for it in ("made", "begun", "ended")] == [["r"]] * 3


def test_making_one_names_the_jobs_in_its_way_and_moves_those_that_it_can_in_time():
    lab = Lab(hosts="a b", cpus=8, features=("warn",))
    here = {"hosts": ["a", "b"]}
    brief, fixed = lab.submit(time=990, **here), lab.submit(**here)
    warned, plain = lab.submit(rerunnable=True, warn="USR1@2m", **here), lab.submit(rerunnable=True, **here)
    assert reserve(lab) == [fixed, warned, plain]
    lab.tick(870, step=870)
    assert lab.where(warned) == {"a": 1}
    lab.tick(10)
    assert (lab.where(warned), lab.where(plain)) == ({"b": 1}, {"a": 1})
    lab.tick(110)
    assert lab.where(plain) == {"b": 1}
    lab.tick(20)
    assert lab.states(brief, fixed) == "failed running"
    assert f"still in its way: job {fixed}" in next(
        e.why for e in lab.events if e.type == "reservation.begun"
    )


def test_a_job_that_a_suspension_has_made_late_is_moved_too():
    lab = Lab()
    reserve(lab)
    job = lab.submit(time=900, rerunnable=True)
    lab.lock()
    lab.tick(500, step=500)
    lab.unlock()
    lab.tick(490, step=490)
    assert lab.states(job) == "pending" and lab.record(job).requeued.code == "made_way"


def test_a_movable_job_prefers_a_host_that_it_need_not_leave():
    lab = Lab(hosts="a b")
    reserve(lab)
    assert [lab.where(id) for id in lab.submit_many(5, rerunnable=True)] == [{"b": 1}] * 4 + [{"a": 1}]


@pytest.mark.parametrize("whose", [{"users": ["%lab"]}, {"projects": ["vision"]}])
def test_while_it_is_on_it_takes_its_own_jobs_alone(whose):
    lab, ada = (
        Lab(toml(projects={"vision": {"members": ["ada"]}}), "a b"),
        Caller("ada", "user", frozenset({"lab"})),
    )
    reserve(lab, **whose)
    named = lab.submit(ada, reservation="r", time=1, slots=2)
    assert word(lab.why(named)) == "its reservation r begins at 2024-01-01T12:16:40Z"
    assert lab.explain(named).expected_start == pytest.approx(lab.mono + 1000)
    with refused("forbidden", "reservation r is for"):
        lab.submit(BOB, reservation="r")
    others, wide = lab.submit(BOB, slots=4), lab.submit(BOB, slots=4)
    lab.restart(down_for=1000)
    assert (lab.where(named), lab.where(others)) == ({"a": 2}, {"b": 4})
    # Backfill does not hold the host for the job that will have it afterwards.
    assert lab.where(lab.submit(ada)) == {"a": 1}
    late = lab.submit(ada, reservation="r", slots=4)
    lab.act(actions.kill, wide, by=BOB)
    lab.finish(others)
    assert lab.states(late) == "pending"
    lab.do(reservations.unreserve, ADMIN, "r")
    assert lab.where(late) == {"b": 4}


def test_next_weeks_class_does_not_keep_out_this_weeks():
    lab = Lab()
    reserve(lab, after=0, users=["ada"])
    reserve(lab, after=5000, name="next", users=["ada"])
    assert lab.states(lab.submit(reservation="r")) == "running"


def test_whoever_does_the_maintenance_may_try_the_hosts():
    lab, operator = Lab(), Caller("ada", "operator")
    reserve(lab, after=0, by=operator)
    assert lab.states(lab.submit(ADA), lab.submit(ADA, reservation="r")) == "pending running"


def test_a_job_that_waits_for_the_end_leaves_backfill_to_the_next():
    lab = Lab(IN_ORDER)
    reserve(lab)
    lab.submit(time=100)
    endless, wide = lab.submit(), lab.submit(slots=4, time=100)
    assert (
        lab.states(endless, wide, lab.submit(time=500), lab.submit(time=50))
        == "pending pending pending running"
    )


def test_backfill_holds_no_host_that_would_be_reserved_by_then():
    lab = Lab(IN_ORDER)
    reserve(lab)
    lab.submit(time=800)
    wide = lab.submit(slots=4, time=500)
    assert lab.states(wide, lab.submit(time=900)) == "pending running"


def test_backfill_still_holds_another_host_whose_jobs_have_no_limit():
    lab = Lab(IN_ORDER, "a b")
    reserve(lab, after=0)
    lab.submit()
    assert lab.states(lab.submit(slots=4), lab.submit()) == "pending pending"


@pytest.mark.parametrize(
    ("asked", "change"), [({"time": 900}, {"time": 1100}), ({"rerunnable": True}, {"rerunnable": False})]
)
def test_a_user_cannot_put_a_running_job_in_its_way(asked, change):
    lab = Lab()
    reserve(lab)
    job = lab.submit(**asked)
    with refused("forbidden", "in the way of reservation r"):
        lab.act(modify.modify, job, JobChanges(**change))
    lab.act(modify.modify, job, JobChanges(time=950))


def test_what_is_refused():
    lab = Lab(hosts="a b")
    reserve(lab)
    with refused("conflict", "overlap reservation r, which has a from"):
        reserve(lab, "a,b", after=1999, name="s")
    with refused("conflict", "already"):
        reserve(lab, "b")
    with refused("forbidden"):
        reserve(lab, "b", name="s", by=ADA)
    with refused("invalid", "in the past"):
        reserve(lab, after=-2000, name="s")
    with refused("not_found", "no project"):
        reserve(lab, "b", name="s", projects=["x"])
    reserve(lab, after=2000, name="s"), reserve(lab, "!a", name="t")


def test_it_follows_the_wall_clock_and_keeps_a_host_that_joins_again():
    lab = Lab()
    reserve(lab)
    lab.cut("a")
    lab.do(membership.remove, ADMIN, [lab.host("a")])
    lab.join("a")
    job = lab.submit()
    assert lab.states(job) == "pending"
    lab.wall += 2000
    lab.tick()
    lab.restart()
    assert lab.states(job) == "running" and not lab.state.reservations
