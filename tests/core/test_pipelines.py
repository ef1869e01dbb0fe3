"""Dependencies when jobs run again, and what they cost."""

import pytest

from rmgr.core.jobs import dependencies, pending
from rmgr.core.ops import actions, requeue
from rmgr.model.ranges import RangeSet
from rmgr.model.reasons import Reason, word
from rmgr.model.records import RESTORE_HOLDER
from tests.core.harness import ADA, ADMIN, Lab, refused


def test_a_dependency_that_never_held_still_applies():
    lab = Lab()
    first = lab.submit()
    second = lab.submit(depend=f"done({first})")
    lab.finish(first, code=1)
    assert word(lab.record(second).result.reason).endswith("done(1), since job 1 has failed")
    with refused("conflict", "rmgr requeue --failed 1"):
        lab.requeue(second)
    lab.requeue(first), lab.requeue(second)
    assert lab.states(first, second) == "running pending"
    lab.restart()
    lab.finish(first)
    assert lab.states(second) == "running"


def test_a_dependency_can_be_dropped_on_purpose():
    lab = Lab()
    first = lab.submit()
    second = lab.submit(depend=f"done({first})")
    lab.finish(first, code=1)
    lab.requeue(second, ignore_dependency=True)
    assert lab.states(second) == "running"


def test_a_whole_pipeline_runs_again_in_order():
    lab = Lab()
    first = lab.submit()
    second = lab.submit(depend=f"done({first})", rerunnable=True)
    lab.finish(first)
    lab.requeue(first)
    assert lab.act(requeue.requeue_placed, second) == 1
    assert lab.states(first, second) == "running pending"
    lab.finish(first), lab.finish(second)
    lab.requeue(first), lab.requeue(second)
    assert lab.states(first, second) == "running pending"
    lab.finish(first, code=1)
    assert lab.outcome(second) == ("cancelled", "dependency_never")


def test_a_job_that_has_run_may_run_again_although_its_dependency_no_longer_holds():
    lab = Lab()
    first = lab.submit()
    second = lab.submit(depend=f"!failed({first})")
    lab.finish(second), lab.finish(first, code=1)
    lab.requeue(second)
    assert lab.states(second) == "running"


@pytest.mark.parametrize("restart", [False, True])
def test_a_waiting_job_waits_for_a_finished_one_that_is_requeued(restart):
    lab = Lab()
    first, other = lab.submit_many(2)
    last = lab.submit(depend=f"done({first}) && done({other})")
    lab.finish(first)
    lab.restart() if restart else None
    lab.requeue(first)
    lab.finish(other)
    lab.restart() if restart else None
    assert lab.states(last) == "pending"
    lab.finish(first)
    assert lab.states(last) == "running"
    lab.finish(last)
    assert not lab.store.read("outcome", object)


def test_elements_that_were_cancelled_wait_for_their_counterparts_again():
    lab = Lab(cpus=8)
    first = lab.submit(array="1-3")
    second = lab.submit(array="1-3", depend=f"done({first}[*])")
    lab.finish("1.1"), lab.finish("1.2", "1.3", code=1)
    lab.do(requeue.revive, ADA, lab.job(first), [lab.job("1.2")])
    assert lab.requeue(second) == 1
    assert lab.states("2.1", "2.2", "2.3") == "running pending cancelled"
    lab.finish("1.2")
    assert lab.states("2.2") == "running"


def count_looks(monkeypatch):
    looks, follow = [], dependencies.follow
    monkeypatch.setattr(dependencies, "follow", lambda *args: looks.append(args[1].id) or follow(*args))
    return looks


def test_the_end_of_one_of_many_touches_only_the_job_that_it_frees(monkeypatch):
    lab = Lab()
    lab.submit(name="step")
    lab.submit_many(100, name="step", depend="done(step)")
    looks, saved = count_looks(monkeypatch), dict(lab.store.jobs)
    lab.finish("1")
    assert looks == ["2"]
    assert {id for id in saved if saved[id] != lab.store.jobs[id]} == {"1", "2"}


def test_jobs_that_wait_for_a_whole_array_are_not_told_of_each_element(monkeypatch):
    lab = Lab()
    array = lab.submit(array="1-4")
    waiting = lab.submit_many(20, depend=f"done({array})") + lab.submit_many(1, depend="done(1.2)", hold=True)
    looks = count_looks(monkeypatch)
    lab.finish("1.1", "1.2", "1.3")
    assert looks == waiting[-1:]


def test_a_long_list_of_dependents_is_told_in_turns_and_none_starts_on_old_news():
    lab = Lab(cpus=1)
    first = lab.submit()
    waiting = lab.submit_many(1000, depend=f"!failed({first})")
    waiting.append(lab.submit(depend=f"!failed({first})", priority=1))
    lab.agents["a"].end(first, code=1)
    lab.turn(), lab.turn()
    assert 0 < len(lab.told("job.cancelled")) < 200
    lab.settle()
    assert len(lab.told("job.cancelled")) == 1001 and lab.agents["a"].spawned == [first]


def test_an_element_that_is_cancelled_before_it_starts_is_noticed():
    lab = Lab(cpus=1)
    array = lab.submit(array="1-5")
    cleanup = lab.submit(depend="ended(1.4)")
    lab.act(actions.kill, array)
    assert lab.states(cleanup) == "running"


def test_ignoring_one_elements_dependency_leaves_the_others_waiting():
    lab = Lab(cpus=8)
    a = lab.submit(array="1-3")
    b = lab.submit(array="1-3", depend=f"done({a}[*])")
    lab.finish(f"{a}.1", code=1)
    # What the API does for `requeue --ignore-dependency 2.1`.
    lab.do(requeue.revive, ADA, lab.job(b), [], RangeSet.of(0), {}, True, True)
    assert lab.states(f"{a}.2", f"{a}.3") == "running running"
    assert lab.states(f"{b}.1", f"{b}.2", f"{b}.3") == "running pending pending"


def test_a_requeued_job_is_cancelled_if_its_parent_fails_during_its_grace():
    lab = Lab(hosts="a b")
    a = lab.submit(hosts=["a"])
    b = lab.submit(depend=f"done({a})", rerunnable=True, hosts=["b"])
    lab.finish(a)
    lab.requeue(a)
    lab.agents["b"].slow = True
    lab.act(requeue.requeue_placed, b)
    lab.finish(a, code=1)
    lab.agents["b"].slow = False
    lab.tick(300)
    assert lab.outcome(b) == ("cancelled", "dependency_never")


def test_a_purged_parent_keeps_its_answer():
    lab = Lab()
    a, c = lab.submit(), lab.submit()
    b = lab.submit(depend=f"done({a}) && done({c})")
    lab.finish(a), lab.finish(c, code=1)
    del lab.store.jobs[a]
    lab.requeue(c), lab.requeue(b), lab.finish(c)
    assert lab.states(b) == "running"


def test_a_restored_job_stays_the_restores_when_an_admin_holds_it_too():
    lab = Lab()
    a = lab.submit(hold=True)
    b = lab.submit(depend=f"done({a})")
    lab.job(b).record.held_by = RESTORE_HOLDER
    lab.do(lambda state: state.save(lab.job(b)))
    lab.act(actions.kill, a)
    lab.act(actions.hold, b, by=ADMIN)
    with refused("conflict", "cannot hold by what the restored store knows"):
        lab.act(actions.release, b, by=ADMIN)


def test_a_job_that_never_ran_waits_for_its_requeued_parent():
    lab = Lab(hosts="a b", cpus=1)
    busy = lab.submit(hosts=["b"], cwd="/busy")
    a = lab.submit(cwd="/other")
    b = lab.submit(depend=f"done({a})")
    lab.agents["a"].start_failure = Reason("cannot_start", detail="no directory")
    lab.finish(a)
    lab.agents["a"].start_failure = None
    assert lab.starts(b) == 0
    lab.requeue(a)
    lab.finish(busy)
    assert lab.states(a, b) == "running pending"


def test_requeueing_a_page_of_elements_costs_by_the_page(monkeypatch):
    lab = Lab(cpus=500)
    array = lab.submit(array="1-1000")
    while lab.record(array).state == "running":
        lab.finish(*[m.id for m in lab.job(array).members()], code=1)
    lab.close("a")
    calls, real = [0], pending.reconsider
    monkeypatch.setattr(pending, "reconsider", lambda *a: (calls.__setitem__(0, calls[0] + 1), real(*a))[1])
    per_page = []
    for start in range(1, 1001, 250):
        calls[0] = 0
        page = [lab.store.recall(f"{array}.{n}") for n in range(start, start + 250)]
        lab.do(requeue.revive, ADA, lab.job(array), page)
        per_page.append(calls[0])
    assert per_page[-1] < 2 * per_page[0], per_page


def test_the_job_at_which_a_pipeline_broke_is_named_all_the_way_down():
    lab = Lab()
    first = lab.submit()
    chain = [lab.submit(depend=f"done({number})") for number in (1, 2, 3)]
    lab.finish(first, code=1)
    assert word(lab.record(chain[-1]).result.reason).endswith("done(3), since job 1 has failed")
    with refused("conflict", "rmgr requeue --failed 1 repeats"):
        lab.requeue(chain[-1])
