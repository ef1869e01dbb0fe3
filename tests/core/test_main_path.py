from rmgr.core.ops import actions
from tests.core.harness import Lab


def test_a_job_runs_stands_still_and_finishes():
    lab = Lab()
    job = lab.submit()
    assert (lab.states(job), lab.where(job)) == ("running", {"a": 1})
    lab.lock()
    assert (lab.states(job), lab.reasons(job)) == ("suspended", ["host_lock"])
    lab.unlock()
    lab.finish(job)
    assert lab.outcome(job) == ("done", "exit")
    kinds = [event.type for event in lab.events if event.subject == job]
    assert kinds == ["job.submitted", "job.running", "job.suspended", "job.resumed", "job.done"]
    assert not lab.state.jobs and not lab.agents["a"].attempts


def test_a_restart_loses_nothing_and_starts_nothing_twice():
    lab = Lab(cpus=2)
    first, second, third = (lab.submit(script="echo hi", env={"A": "1"}) for _ in range(3))
    lab.act(actions.suspend, second)
    lab.restart()
    assert lab.states(first, second, third) == "running suspended pending"
    lab.finish(first)
    assert lab.agents["a"].attempt(third).start.script == b"echo hi"
    assert lab.agents["a"].spawned == [first, second, third]
    assert lab.submit() == "4"


def test_an_array_runs_through():
    lab = Lab(cpus=2)
    array = lab.submit(array="1-3")
    lab.finish("1.1")
    lab.restart()
    lab.finish("1.2", "1.3")
    assert lab.states(array) == "done"
