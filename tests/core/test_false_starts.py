"""Hosts on which a command cannot be started."""

import pytest

from rmgr.core.jobs import falsestarts
from rmgr.core.ops import actions, membership
from rmgr.core.scheduler import prospects
from rmgr.model.reasons import Reason, word
from rmgr.model.records import Result
from rmgr.wire.messages import Trial
from tests.core.harness import ADMIN, Lab, toml

NO_DIRECTORY = Reason("cannot_start", detail="cannot enter the directory /data")
NO_USER = Reason("cannot_start", detail="there is no user ada")


def tries_on(lab, host):
    return sum(host in attempt.hosts for attempt in lab.store.attempts)


def run_to_the_end(lab):
    while running := [id for host in lab.state.hosts for id in host.jobs]:
        lab.finish(*running)


@pytest.mark.parametrize("features", [("trial",), ()], ids=["trials", "older agents"])
@pytest.mark.parametrize("as_array", [True, False])
def test_one_bad_host_costs_no_job_and_is_avoided(as_array, features):
    lab = Lab(hosts="a b", features=features)
    lab.agents["a"].start_failure = NO_DIRECTORY
    ids = [lab.submit(array="1-200")] if as_array else lab.submit_many(200)
    run_to_the_end(lab)
    assert set(lab.states(*ids).split()) == {"done"}
    assert len(set(lab.agents["b"].spawned)) == len(lab.agents["b"].spawned) == 200
    assert tries_on(lab, "a") == 4


def test_other_jobs_still_use_the_host():
    lab = Lab(hosts="a b", cpus=1)
    lab.submit(hosts=["b"], cwd="/busy")
    lab.agents["a"].start_failure = NO_DIRECTORY
    waiting = lab.submit(cwd="/data")
    lab.agents["a"].start_failure = None
    assert lab.where(lab.submit(cwd="/home")) == {"a": 1}
    assert lab.states(waiting) == "pending"


def test_a_job_fails_at_once_where_no_host_can_start_it_even_if_they_are_busy_or_locked():
    lab = Lab(hosts="a b c", cpus=1)
    lab.submit(hosts=["b"], cwd="/busy")
    lab.lock("c")
    for name, failure in {"a": NO_DIRECTORY, "b": NO_USER, "c": NO_DIRECTORY}.items():
        lab.agents[name].start_failure = failure
    job = lab.submit()
    assert lab.outcome(job) == ("failed", "cannot_start")
    assert word(lab.record(job).result.reason) == (
        "could not start on any host: on a,c, cannot enter the directory /data; on b, there is no user ada"
    )
    assert lab.record(job).attempt == 1


def test_a_job_waits_for_the_one_busy_host_that_can_start_it():
    lab = Lab(hosts="a b", cpus=1)
    busy = lab.submit(hosts=["b"], cwd="/busy")
    lab.agents["a"].start_failure = NO_DIRECTORY
    job = lab.submit()
    lab.tick(600, step=1)
    assert lab.states(job) == "pending" and tries_on(lab, "a") == 1
    lab.finish(busy)
    assert lab.where(job) == {"b": 1} and lab.agents["b"].attempt(job).start.first_run


def test_a_host_that_is_mended_is_used_again():
    lab = Lab(hosts="a b", cpus=1)
    lab.submit(hosts=["b"], cwd="/busy")
    lab.agents["a"].start_failure = NO_DIRECTORY
    job = lab.submit()
    lab.agents["a"].start_failure = None
    lab.tick(falsestarts.RECHECK_SECONDS + 1)
    assert lab.states(job) == "running"


def test_what_was_found_before_a_job_was_submitted_does_not_fail_it():
    lab = Lab(hosts="a b")
    lab.agents["a"].start_failure = lab.agents["b"].start_failure = NO_DIRECTORY
    assert lab.outcome(lab.submit()) == ("failed", "cannot_start")
    lab.tick()
    lab.agents["b"].start_failure = None
    assert [lab.where(lab.submit()) for _ in range(2)] == [{"b": 1}] * 2


def test_an_element_that_cannot_start_anywhere_fails_alone():
    lab = Lab(hosts="a b")
    for agent in lab.agents.values():
        agent.unlucky = {"1.2", "1.3", "1.9"}
    lab.submit(array="1-30")
    run_to_the_end(lab)
    assert lab.record("1").array.finished == {"failed": 3, "done": 27}


def test_an_array_that_no_host_can_start_costs_one_try_for_each_element():
    lab = Lab(hosts=" ".join(f"n{n}" for n in range(20)), cpus=1)
    for agent in lab.agents.values():
        agent.start_failure = NO_DIRECTORY
    lab.submit(array="1-100")
    assert lab.record("1").array.finished == {"failed": 100}
    assert len(lab.store.attempts) == 100
    assert sum(len(agent.got(Trial)) for agent in lab.agents.values()) == 20


def test_a_host_that_is_out_of_reach_is_waited_for_a_little():
    lab = Lab(hosts="a b")
    lab.agents["a"].start_failure = NO_DIRECTORY
    lab.lose("b")
    array = lab.submit(array="1-50")
    lab.tick(5)
    lab.connect("b")
    run_to_the_end(lab)
    assert lab.states(array) == "done"

    lab.lose("b")
    job = lab.submit(cwd="/other")
    lab.tick(prospects.ABSENT_WAIT_SECONDS + 1)
    assert "on b, the host is unavail" in word(lab.record(job).result.reason)


def test_a_pre_command_that_fails_on_one_host_does_not_fail_a_job_that_waits_for_another():
    lab = Lab(toml(queues={"normal": {"pre_command": "check"}}), hosts="a b", cpus=1)
    busy = lab.submit(hosts=["b"], cwd="/busy")
    lab.agents["a"].start_failure = Reason("pre_command", detail="no licence")
    job = lab.submit()
    lab.tick(200)
    lab.finish(busy)
    assert lab.where(job) == {"b": 1}


def test_a_job_that_waits_for_trials_can_be_killed_and_outlives_a_restart():
    lab = Lab(hosts="a b", cpus=1)
    lab.submit(hosts=["b"], cwd="/busy")
    lab.agents["a"].start_failure, lab.agents["b"].slow = NO_DIRECTORY, True
    killed, kept = lab.submit_many(2)
    assert lab.why(killed).code == "trying_hosts"
    lab.act(actions.kill, killed)
    lab.agents["b"].start_failure, lab.agents["b"].slow = NO_USER, False
    lab.restart()
    assert lab.states(killed, kept) == "cancelled failed"


def test_a_fault_of_the_host_that_passes_does_not_close_it():
    lab = Lab(hosts="a")
    agent = lab.agents["a"]
    agent.slow = True
    job = lab.submit()
    agent.refuse(job, Reason("host_fault", detail="the directory service does not answer"), passing=True)
    lab.settle()
    assert (lab.status("a"), lab.why(job).code) == ("busy", "host_unready")
    agent.slow = False
    lab.tick()
    assert lab.states(job) == "running"


def test_a_retry_prefers_a_host_where_it_has_not_failed():
    lab = Lab(hosts="a b", cpus=1)
    busy = lab.submit(hosts=["b"])
    job = lab.submit(retries=2)
    lab.finish(job, code=1)
    assert lab.states(job) == "pending"
    lab.finish(busy)
    assert lab.where(job) == {"b": 1}
    lab.finish(job, code=1)
    assert lab.where(job) == {"a": 1}


def test_a_retry_goes_back_if_no_other_host_comes_free():
    lab = Lab(hosts="a b", cpus=1)
    lab.submit(hosts=["b"])
    job = lab.submit(retries=1)
    lab.finish(job, code=1)
    lab.tick(11)
    assert lab.where(job) == {"a": 1}


def test_a_step_that_runs_before_the_command_is_no_start():
    lab = Lab(toml(queues={"normal": {"pre_command": "check"}}))
    agent, job = lab.agents["a"], lab.submit()
    for _ in range(1 + falsestarts.MAX_RETURNS):
        assert lab.states(job) == "running"
        agent.end(job, result=Result(Reason("pre_command", detail="no licence"), unstarted=True))
        lab.settle()
        lab.tick(11)
    assert lab.outcome(job) == ("failed", "cannot_start")


def mended_by_a_reboot():
    lab = Lab(hosts="a b", cpus=1)
    busy = lab.submit(hosts=["b"], cwd="/busy")
    lab.agents["a"].start_failure = NO_DIRECTORY
    job = lab.submit()
    lab.cut("a")
    lab.tick(90)
    lab.agents["a"].start_failure = None
    lab.reboot("a")
    lab.tick(300)
    return lab, busy, job


def test_a_host_that_is_mended_by_a_reboot_is_used_again():
    lab, _, job = mended_by_a_reboot()
    assert lab.where(job) == {"a": 1}


def test_a_job_does_not_fail_while_a_mended_host_is_idle():
    lab, busy, job = mended_by_a_reboot()
    lab.agents["b"].start_failure = NO_DIRECTORY
    lab.finish(busy)
    assert lab.states(job) == "running", lab.record(job).result


def test_a_barred_job_that_was_held_is_still_looked_after():
    lab = Lab(hosts="a b", cpus=1)
    lab.close("b")
    lab.agents["a"].start_failure = NO_DIRECTORY
    job = lab.submit()
    lab.act(actions.hold, job)
    lab.tick(130)
    lab.agents["a"].start_failure = None
    lab.act(actions.release, job)
    lab.do(membership.remove, ADMIN, [lab.host("b")])
    del lab.agents["b"]
    lab.tick(600)
    assert lab.states(job) == "running", lab.why(job)


def test_an_array_that_runs_on_a_host_outlives_a_minute_without_it():
    lab = Lab(hosts="a b", cpus=1)
    other = lab.submit(hosts=["a"], cwd="/busy")
    array = lab.submit(array="1-50")
    assert lab.where(f"{array}.1") == {"b": 1}
    lab.agents["a"].start_failure = NO_DIRECTORY
    lab.lose("b")
    lab.finish(other)
    lab.tick(30)
    lab.connect("b")
    assert lab.record(array).array.finished.get("failed", 0) == 0


def test_many_kinds_of_job_on_many_hosts_are_reviewed_in_turns(monkeypatch):
    lab = Lab(hosts=" ".join(f"n{n}" for n in range(40)), cpus=1)
    for agent in lab.agents.values():
        agent.start_failure = NO_DIRECTORY
    looks, most_slots, per_turn = [], prospects._most_slots, []
    monkeypatch.setattr(prospects, "_most_slots", lambda *args: looks.append(1) or most_slots(*args))
    jobs = [lab.enqueue(time=1000 + n) for n in range(200)]
    while lab.turn():
        per_turn.append(len(looks))
        looks.clear()
    assert set(lab.states(*jobs).split()) == {"failed"}
    assert 0 < max(per_turn) < 1000
