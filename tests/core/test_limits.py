"""Limits hold for the whole job, and whatever its user does to it afterwards."""

from contextlib import suppress

import pytest

from rmgr.core.ops import actions, modify, requeue
from rmgr.model.errors import Refusal
from rmgr.model.reasons import word
from rmgr.model.requests import JobChanges
from tests.core.harness import ADA, ADMIN, BOB, Lab, refused, toml


def queue(cluster=None, **settings):
    return toml(cluster, queues={"normal": settings})


def change(lab, id, by=ADA, **changes):
    lab.act(modify.modify, id, JobChanges(**changes), by=by)


@pytest.mark.parametrize("bound", ["max", "total"])
def test_a_bound_on_gpus_counts_those_of_every_host(bound):
    lab = Lab(queue(**{bound: {"gpus": 2}}), hosts="a b c d e f", gpus=2)
    with refused("over_limit", f"{bound}.gpus is 2, and the job asks for 12: 2 on each of 6 hosts"):
        lab.submit(pe="mpi", slots=6, slots_per_host=1, gpus=2)
    too_wide = lab.submit(pe="mpi", slots=6, gpus=2)
    assert f"needs 2 hosts and so 4 GPUs, and queues.normal.{bound}.gpus is 2" in word(lab.why(too_wide))
    assert len(lab.where(lab.submit(pe="mpi", slots=1, max_slots=24, gpus=1))) == 2


def test_a_job_that_waits_for_the_total_of_gpus_says_so_and_is_not_starved():
    lab = Lab(queue(total={"gpus": 3}), hosts="a b c d", gpus=2)
    small = lab.submit_many(2, gpus=1, time=10)
    wide = lab.submit(pe="mpi", slots=9, gpus=1)
    assert word(lab.why(wide)) == "queues.normal.total.gpus is 3, and 5 would be in use"
    later = lab.submit(gpus=1, time=100)
    lab.finish(*small)
    assert lab.states(wide, later) == "running pending"


def test_a_range_is_bounded_at_the_size_that_it_is_rounded_to():
    with refused("over_limit", "max.slots is 6, and the job asks for 8"):
        Lab(queue(max={"slots": 6})).submit(slots=5, max_slots=8, slots_per_host=4)


@pytest.mark.parametrize("owner_of_wide", [ADA, BOB])
@pytest.mark.parametrize("suspended", [False, True])
def test_a_backfilled_job_cannot_be_made_longer_at_the_cost_of_the_wide_one(suspended, owner_of_wide):
    lab = Lab()
    lab.submit(BOB, slots=2, time=60)
    wide = lab.submit(owner_of_wide, slots=4)
    small = lab.submit(time=20)
    assert lab.states(wide, small) == "pending running"
    lab.act(actions.suspend, small) if suspended else None
    with refused("forbidden", "would delay job 2, which is due to start in 1m"):
        change(lab, small, time=36000)
    change(lab, small, time=50)
    change(lab, small, by=ADMIN, time=36000)


def test_a_job_can_be_made_longer_where_only_its_users_later_jobs_wait():
    lab = Lab(cpus=1)
    first, _ = lab.submit_many(2, time=20)
    change(lab, first, time=36000)
    assert lab.agents["a"].attempt(first).order.time_limit == 36000


@pytest.mark.parametrize("fair_share", [True, False])
@pytest.mark.parametrize("other_shape", [{}, {"time": 100}])
def test_priority_orders_only_a_users_own_jobs(fair_share, other_shape):
    lab = Lab(toml({"fair_share": fair_share}), cpus=1)
    lab.close()
    low, other = lab.submit(), lab.submit(BOB)
    high = lab.submit(priority=10, **other_shape)
    lab.open()
    for job in (other, high, low):
        assert lab.states(job) == "running"
        lab.finish(job)


def test_requeue_counts_toward_max_pending():
    lab = Lab(queue(max_pending=3), cpus=3)
    array = lab.submit(array="1-3")
    lab.finish("1.1", "1.2", "1.3")
    running = lab.submit(rerunnable=True)
    lab.submit(hold=True)
    with refused("over_limit", "max_pending is 3, and 4 jobs would be pending"):
        lab.requeue(array)
    lab.submit_many(2, hold=True)
    with refused("over_limit", "max_pending is 3"):
        lab.act(requeue.requeue_placed, running)


def test_an_array_stays_rerunnable_if_an_element_may_start_again():
    lab = Lab(queue(orphan_after="1m"))
    array = lab.submit(array="1-9", rerunnable=True)
    with refused("conflict", "job 1.1 may already be started again"):
        change(lab, array, rerunnable=False)


def test_a_job_that_has_been_evicted_stays_rerunnable():
    lab = Lab()
    job = lab.submit(rerunnable=True)
    lab.lock(evict=True)
    with refused("conflict", "may already be started again"):
        change(lab, job, rerunnable=False)
    lab.agents["a"].slow = True
    lab.unlock()
    with refused("conflict", "may already be started again"):
        change(lab, job, rerunnable=False)


@pytest.mark.parametrize("restart", [False, True])
def test_a_job_that_its_user_suspends_is_charged_and_soon_lends_its_slots(restart):
    lab = Lab(cpus=2)
    paused = lab.submit(slots=2)
    lab.act(actions.suspend, paused)
    other = lab.submit(BOB)
    lab.tick(20)
    assert lab.states(other) == "pending"
    lab.tick(80)
    lab.restart() if restart else None
    assert lab.states(other) == "running"
    assert lab.state.share("ada").slot_seconds == pytest.approx(200, rel=0.01)

    lab.act(actions.resume, paused)
    later = lab.submit(BOB)
    assert lab.reasons(paused) == ["preempted"]
    lab.finish(other)
    assert lab.states(paused, later) == "running pending"


def test_a_job_that_an_admin_suspends_keeps_its_slots_and_costs_nothing():
    lab = Lab(cpus=1)
    job = lab.submit()
    lab.act(actions.suspend, job, by=ADMIN)
    other = lab.submit(BOB)
    lab.tick(100)
    assert lab.states(other) == "pending" and lab.state.share("ada").slot_seconds == 0


def test_a_restart_keeps_the_usage_of_running_jobs():
    lab = Lab()
    lab.submit(slots=2)
    lab.tick(100)
    lab.lock()
    lab.tick(100)
    lab.unlock()
    lab.tick(50)
    lab.submit()
    lab.tick(50)
    lab.restart(down_for=10)
    assert lab.state.share("ada").slot_seconds == pytest.approx(2 * 210 + 60, rel=0.01)


def test_a_user_has_a_limit_of_unfinished_jobs():
    lab = Lab(toml({"max_jobs_per_user": 2}))
    first = lab.submit(hold=True)
    lab.submit(array="1-1000000", hold=True)
    with refused("over_limit", "ada has 2 unfinished jobs, and cluster.max_jobs_per_user is 2"):
        lab.submit()
    lab.submit(BOB)
    lab.act(actions.kill, first)
    lab.submit()


def test_a_user_has_limits_of_bytes_in_memory_and_in_the_store():
    limits = {"max_unfinished_bytes_per_user": "3M", "max_stored_bytes_per_user": "5M", "retention": "2d"}
    lab = Lab(toml(limits))

    def script(letter):
        return letter * 2**20

    held = [lab.submit(script=script(letter), hold=True) for letter in "aaab"]
    with refused("over_limit", "cluster.max_unfinished_bytes_per_user is 3M"):
        lab.submit(script=script("c"))
    for id in held:
        lab.act(actions.kill, id)
    for letter in "accccd":
        lab.finish(lab.submit(script=script(letter)))
    lab.restart()
    with refused("over_limit", "cluster.max_stored_bytes_per_user is 5M"):
        lab.submit(script=script("e"))
    lab.submit(BOB, script=script("e"))
    lab.skip(4 * 86400)
    lab.submit(script=script("e"))


@pytest.mark.parametrize("limit", [{"max_running": 1}, {"total": {"slots": 1}}])
def test_a_job_that_its_user_suspends_lends_its_part_of_the_queues_limits_too(limit):
    lab = Lab(queue(**limit))
    paused, other = lab.submit(), lab.submit(BOB)
    lab.act(actions.suspend, paused)
    lab.tick(31)
    assert lab.states(paused, other) == "suspended running"
    lab.act(actions.resume, paused)
    later = lab.submit(BOB)
    lab.restart()
    assert lab.reasons(paused) == ["preempted"]
    lab.finish(other)
    assert lab.states(paused, later) == "running pending"


def test_a_resumed_job_gets_its_part_of_the_total_back_ahead_of_new_jobs():
    lab = Lab(toml(queues={"normal": {"total": {"slots": 4}}}), hosts="a b")
    wide = lab.submit(slots=4, hosts=["a"])
    lab.act(actions.suspend, wide)
    lab.tick(40)
    array = lab.submit(by=BOB, array="1-100", hosts=["b"])
    lab.act(actions.resume, wide)
    for _ in range(40):
        if running := [m.id for m in lab.job(array).members() if m.controlled]:
            lab.finish(running[0])
        lab.tick()
    assert lab.states(wide) == "running"


def test_a_suspended_exclusive_job_lends_its_host():
    lab = Lab(toml(queues={"normal": {"exclusive": True}}))
    job = lab.submit(exclusive=True)
    lab.act(actions.suspend, job)
    other = lab.submit(by=BOB)
    lab.tick(600)
    assert lab.states(other) == "running", lab.why(other)


def test_a_moments_resume_does_not_start_lend_after_again():
    lab = Lab()
    job = lab.submit(slots=4, time=20)
    other = lab.submit(by=BOB)
    for _ in range(30):
        lab.act(actions.suspend, job)
        lab.tick(25)
        lab.act(actions.resume, job)
    assert lab.states(other) == "running"


def test_requeue_of_several_running_jobs_keeps_max_pending():
    lab = Lab(toml(queues={"normal": {"max_pending": 1}}))
    ids = [lab.submit(rerunnable=True) for _ in range(4)]
    lab.close("a")
    lab.agents["a"].slow = True
    for id in ids:
        with suppress(Refusal):
            lab.act(requeue.requeue_placed, id)
    lab.agents["a"].slow = False
    lab.settle()
    assert lab.state.queues["normal"].counts["pending"] <= 1


def test_requeue_keeps_the_limit_on_bytes():
    lab = Lab(toml({"max_unfinished_bytes_per_user": "1M"}), hosts="")
    ids = []
    for n in range(10):
        ids.append(lab.submit(command=["x", f"{n}" * 100_000, "y" * 100_000]))
        lab.act(actions.kill, ids[-1])
    for id in ids:
        with suppress(Refusal):
            lab.requeue(id)
    assert lab.state.holdings["ada"].bytes <= 2**20


def test_holding_elements_keeps_max_jobs_per_user():
    lab = Lab(toml({"max_jobs_per_user": 5}), hosts="")
    array = lab.submit(array="1-100")
    for n in range(1, 51):
        with suppress(Refusal):
            lab.act(actions.hold, f"{array}.{n}")
    assert lab.state.holdings["ada"].jobs <= 5


def test_a_request_like_an_earlier_one_is_judged_by_its_own_user_and_todays_configuration():
    lab = Lab(toml(limits={"bob": {"total": {"slots": 1}}}))
    lab.submit(slots=2)
    with pytest.raises(Refusal, match=r"limits\.bob"):
        lab.submit(BOB, slots=2)
    lab.reload(toml(queues={"normal": {"default": {"time": "1h"}}}))
    assert lab.record(lab.submit(slots=2)).needs.time == 3600
