"""A host says that it takes no job whenever the scheduler would give it none."""

from rmgr.core.ops import modify
from rmgr.core.state.status import reasons_of, status_of
from rmgr.model.reasons import word
from rmgr.model.requests import QueueChanges
from tests.core.harness import ADMIN, Lab, toml


def shown(lab, name="a"):
    host = lab.host(name)
    return status_of(lab.state, host), [word(reason) for reason in reasons_of(lab.state, host)]


def pause(lab, queue, paused=True):
    lab.do(modify.switch_queue, ADMIN, lab.state.queues[queue], QueueChanges(paused=paused))


def test_a_host_is_busy_while_each_of_its_queues_is_paused_or_refuses_it():
    lab = Lab(toml(queues={"normal": {}, "night": {"sched": {"ls": 0}}}))
    pause(lab, "normal")
    assert shown(lab) == ("ok", [])
    lab.load(ls=1)
    assert shown(lab) == ("busy", ["ls on a is 1; jobs start within 0", "queue normal is paused"])
    pause(lab, "night")
    assert shown(lab) == ("busy", ["queue night is paused", "queue normal is paused"])
    pause(lab, "normal", False)
    assert (shown(lab), lab.states(lab.submit())) == (("ok", []), "running")


def test_a_suspended_job_keeps_out_the_queues_that_are_not_above_its_own():
    lab = Lab(toml(queues={"normal": {"stop": {"ls": 1}, "resume_after": "1m"}, "high": {"priority": 1}}))
    job = lab.submit()
    lab.load(ls=1)
    lab.load(ls=0)
    holds = f"a holds suspended job {job}, which resumes first"
    assert shown(lab) == ("ok", [f"{holds}; until then it takes only jobs of high"])
    pause(lab, "high")
    waiting = lab.submit()
    assert (shown(lab), lab.states(waiting)) == (("busy", ["queue high is paused", holds]), "pending")
    lab.tick(70, step=5)
    assert (shown(lab), lab.states(job, waiting)) == (("ok", []), "running running")


def test_free_slots_that_no_job_can_have_are_explained():
    lab = Lab(toml(queues={"normal": {"hosts": "a", "exclusive": True}}), hosts="a b")
    job = lab.submit(exclusive=True)
    assert shown(lab) == ("ok", [f"a is taken by exclusive job {job}"])
    assert shown(lab, "b") == ("ok", ["b is in no queue"])
