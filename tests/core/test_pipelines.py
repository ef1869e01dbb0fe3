"""Dependencies when jobs run again, and what they cost."""

import pytest

from rmgr.core.jobs import dependencies
from rmgr.core.ops import actions, requeue
from rmgr.model.reasons import word
from tests.core.harness import ADA, Lab, refused


def test_a_dependency_that_never_held_still_applies():
    lab = Lab()
    first = lab.submit()
    second = lab.submit(depend=f"done({first})")
    lab.finish(first, code=1)
    assert word(lab.record(second).result.reason).endswith("done(1), since job 1 has ended otherwise")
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
    looks, follow = [], dependencies._follow
    monkeypatch.setattr(dependencies, "_follow", lambda *args: looks.append(args[1].id) or follow(*args))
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
