"""Preemption that evicts, and so frees GPUs and memory."""

import pytest

from rmgr.core.ops import actions, modify
from rmgr.core.ops.urgent import start_urgent
from rmgr.model.requests import JobChanges
from tests.core.harness import ADMIN, BOB, G, Lab, refused, toml

REQUEUE = {"preempt_by": "requeue"}


def lab_with(low=REQUEUE, high=None, hosts="a"):
    queues = {
        "normal": {"rerunnable": True, **low},
        "high": {"priority": 1, "preempts": ["normal"], **(high or {})},
    }
    return Lab(toml(queues=queues), hosts, gpus=2, features=("trial", "warn"))


@pytest.mark.parametrize("setting", [{"low": REQUEUE}, {"low": {}, "high": REQUEUE}])
@pytest.mark.parametrize("wanted", [{"gpus": 2}, {"mem": 60 * G}])
def test_a_job_is_evicted_for_its_gpus_or_memory_and_runs_again_afterwards(setting, wanted):
    lab = lab_with(**setting)
    victim, bystander = lab.submit(warn="USR1@1m", **wanted), lab.submit()
    lab.agents["a"].slow = True
    job = lab.submit(BOB, queue="high", **wanted)
    [order] = lab.agents["a"].inbox
    assert (order.job, order.want, order.evicts, order.kill_grace) == (victim, "gone", True, 60)
    lab.agents["a"].slow = False
    lab.settle()
    assert lab.states(victim, bystander, job) == "pending running running"
    assert lab.record(victim).requeued.code == "displaced"
    lab.finish(job)
    assert lab.states(victim) == "running"


def test_a_job_that_is_not_rerunnable_is_only_ever_suspended():
    lab = lab_with()
    victim = lab.submit(slots=4, gpus=2, rerunnable=False)
    needs_gpu, needs_slot = lab.submit(queue="high", gpus=1, time=10), lab.submit(queue="high", time=1)
    assert lab.states(victim, needs_gpu, needs_slot) == "suspended pending running"
    lab.act(modify.modify, victim, JobChanges(rerunnable=True))
    assert lab.states(needs_gpu) == "running"


@pytest.mark.parametrize("restarts", [False, True])
def test_what_comes_free_bit_by_bit_goes_to_nobody_else(restarts):
    lab = lab_with()
    victims, waiting = lab.submit_many(2, gpus=1), lab.submit(gpus=1)
    lab.agents["a"].slow = True
    job = lab.submit(queue="high", gpus=2)
    lab.agents["a"].end(victims[0], 1)
    lab.settle()
    if restarts:
        lab.restart()
    assert lab.states(job, waiting) == "pending pending" and not lab.record(waiting).parts
    assert not lab.starts(job)
    lab.agents["a"].slow = False
    lab.settle()
    assert lab.states(job, waiting, victims[1]) == "running pending pending"


def test_an_array_evicts_side_by_side_and_no_more_than_it_needs():
    lab = lab_with(hosts="a b c")
    victims = lab.submit_many(3, gpus=2)
    for agent in lab.agents.values():
        agent.slow = True
    lab.submit(queue="high", gpus=1, array="1-4")
    assert sum(bool(lab.record(id).ending) for id in victims) == 2


def test_killing_the_job_that_waits_leaves_the_victim_its_gpus_until_it_has_gone():
    lab = lab_with()
    victim = lab.submit(gpus=2)
    lab.agents["a"].slow = True
    lab.act(actions.kill, lab.submit(queue="high", gpus=2))
    assert len(lab.host("a").gpus_used) == 2
    lab.agents["a"].slow = False
    lab.settle()
    assert lab.states(victim) == "running" and lab.starts(victim) == 2


def test_an_urgent_job_evicts_only_where_that_is_set():
    lab = lab_with(low={})
    victim, job = lab.submit(gpus=2), lab.submit(gpus=1)
    with refused("conflict", 'only with preempt_by = "requeue"'):
        lab.act(start_urgent, job, by=ADMIN)
    lab.reload(lab_with().config)
    lab.act(start_urgent, job, by=ADMIN)
    assert lab.states(victim, job) == "pending running"
