"""Sizes in tasks and hosts, several queues, singletons, and jobs that requeue themselves."""

import pytest

from rmgr.core.ops import actions, modify, requeue
from rmgr.model.features import FEATURES
from rmgr.model.reasons import word
from rmgr.model.requests import JobChanges
from tests.core.harness import ADA, BOB, G, Lab, refused, toml

IN_ORDER = toml({"fair_share": False})


def three_hosts(config=IN_ORDER):
    return Lab(config, "n1 n2 n3", gpus=2, mem=8 * G, features=tuple(FEATURES))


def shape(lab, id):
    """The tasks, slots and GPUs on each host."""
    return [(part.tasks, part.slots, len(part.gpus)) for part in lab.record(id).parts]


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ({"cpus_per_task": 3}, [(1, 3, 0)]),
        ({"tasks": 5}, [(4, 4, 0), (1, 1, 0)]),
        ({"tasks": 3, "cpus_per_task": 3}, [(1, 3, 0)] * 3),
        ({"tasks": 4, "min_hosts": 2}, [(2, 2, 0)] * 2),
        ({"tasks": 5, "tasks_per_host": 2}, [(2, 2, 0), (2, 2, 0), (1, 1, 0)]),
        ({"tasks": 4, "min_hosts": 1, "max_hosts": 3}, [(4, 4, 0)]),
        ({"min_hosts": 2, "max_hosts": 5, "tasks_per_host": 2}, [(2, 2, 0)] * 3),
        ({"min_hosts": 2, "tasks_per_host": 2, "cpus_per_task": 2, "gpus": 2}, [(2, 4, 2)] * 2),
        ({"tasks": 3, "gpus_per_task": 1}, [(2, 2, 2), (1, 1, 1)]),
        ({"tasks": 4, "gpus_per_job": 4}, [(2, 2, 2)] * 2),
        ({"tasks": 4, "gpus_per_job": 1}, [(4, 4, 1)]),
        ({"min_hosts": 2, "gpus_per_job": 2}, [(1, 1, 1)] * 2),
        ({"slots": 4, "cpus_per_task": 2}, [(2, 4, 0)]),
        ({"min_hosts": 2, "whole_hosts": True}, [(1, 4, 2)] * 2),
    ],
)
def test_a_shape(asked, given):
    lab = three_hosts()
    job = lab.submit(**asked)
    assert shape(lab, job) == given
    lab.restart()
    assert shape(lab, job) == given


@pytest.mark.parametrize("asked", [{"tasks": 9}, {"tasks": 4, "min_hosts": 3}])
def test_the_hosts_with_fewer_tasks_come_last_whatever_their_load(asked):
    lab = three_hosts()
    lab.load("n1", r15s=0.5, r1m=0.5)
    tasks = [count for count, _, _ in shape(lab, lab.submit(**asked))]
    assert tasks == sorted(tasks, reverse=True) and tasks[0] > tasks[2]


def test_tasks_go_to_one_host_if_any_has_room_and_spread_unevenly_if_they_must():
    lab = three_hosts()
    lab.submit(slots=3, hosts=["n1"]), lab.submit(slots=1, hosts=["n2"])
    assert lab.where(lab.submit(tasks=4)) == {"n3": 4}
    assert lab.where(lab.submit(tasks=4, min_hosts=2)) == {"n1": 1, "n2": 3}


def test_memory_on_each_host_is_booked_and_limited():
    lab = three_hosts(toml(limits={"*": {"total": {"mem": "12G"}}}))
    job = lab.submit(tasks=5, mem_per_host=5 * G)
    assert [part.mem for part in lab.record(job).parts] == [5 * G] * 2
    assert "needs 3 hosts and so 15G of memory" in word(lab.why(lab.submit(BOB, tasks=9, mem_per_host=5 * G)))


def test_backfill_holds_as_many_hosts_as_a_job_needs():
    lab = three_hosts()
    lab.submit(slots=4, time=100)
    wide = lab.submit(tasks=4, min_hosts=3)
    assert word(lab.why(wide)) == "it needs 3 hosts, and 2 have room"
    assert lab.states(lab.submit(slots=4, time=200), lab.submit(slots=4, time=50)) == "pending running"
    assert "only 3 could take a task" in word(lab.why(lab.submit(tasks=5, min_hosts=4)))
    assert "its tasks need 3 hosts" in word(lab.why(lab.submit(tasks=9, min_hosts=2)))


def test_whole_hosts_come_with_their_gpus_and_count_for_them():
    lab = three_hosts(toml(limits={"ada": {"total": {"gpus": 3}}, "bob": {"total": {"gpus": 1}}}))
    first, second = lab.submit(whole_hosts=True), lab.submit(whole_hosts=True, gpus=0)
    assert (shape(lab, first), lab.states(second)) == ([(1, 4, 2)], "pending")
    assert "limits.ada.total.gpus" in word(lab.why(second))
    lab.finish(first)
    assert shape(lab, second) == [(1, 4, 2)]
    assert "has 2 GPUs, and limits let a job have 1 there" in word(lab.why(lab.submit(BOB, whole_hosts=True)))
    lab.join("plain", features=tuple(FEATURES))
    assert [job.record.user for job in lab.host("plain").jobs.values()] == ["bob"]


def test_whole_hosts_count_in_full_against_limits():
    lab = three_hosts(
        toml(limits={"ada": {"total": {"slots": 6, "gpus": 4}}, "bob": {"total": {"slots": 3}}})
    )
    first, second = lab.submit(whole_hosts=True), lab.submit(whole_hosts=True)
    assert shape(lab, first) == [(1, 4, 2)]
    assert word(lab.why(second)).startswith("limits.ada.total.slots is 6, and 8 would be in use")
    assert "limits let a job have 3 there" in word(lab.why(lab.submit(BOB, whole_hosts=True)))
    lab.finish(first)
    assert lab.states(second) == "running"


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"tasks": 1, "min_hosts": 2}, "too few"),
        ({"tasks": 5, "min_hosts": 2, "tasks_per_host": 2}, "do not fit 2 hosts"),
        ({"tasks": 2, "slots": 2}, "either"),
        ({"min_hosts": 2, "gpus_per_job": 3}, "evenly"),
        ({"mem": G, "mem_per_host": G}, "only one"),
    ],
)
def test_a_shape_that_contradicts_itself(asked, cause):
    with refused("invalid", cause):
        three_hosts().submit(**asked)


QUEUES = toml(
    {"fair_share": False},
    queues={
        "a": {"hosts": "n1"},
        "b": {"hosts": "n2", "default": {"time": "1h"}},
        "c": {"max": {"slots": 1}},
    },
)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_job_takes_the_first_of_its_queues_that_has_room(restarts):
    lab = three_hosts(QUEUES)
    array = lab.submit(queue="c,b,a", slots=4, array="1-3")
    records = [lab.record(f"{array}.{index}") for index in (1, 2)]
    assert [(it.queue, it.needs.time) for it in records] == [("b", 3600), ("a", None)]
    if restarts:
        lab.restart()
    lab.finish(f"{array}.2")
    assert lab.where(f"{array}.3") == {"n1": 4}
    with refused("over_limit", "queues.c.max.slots"):
        lab.submit(queue="c,c", slots=2)


def test_a_change_reaches_each_of_a_jobs_queues():
    lab = three_hosts(QUEUES)
    lab.submit(queue="a", slots=4), lab.submit(queue="b", slots=2)
    job = lab.submit(queue="a,b", slots=4)
    with refused("invalid_config", "drops queue b"):
        lab.reload(toml(queues={"a": {}}))
    lab.act(modify.modify, job, JobChanges(slots=2))
    assert lab.where(job) == {"n2": 2}


def test_singletons_run_one_at_a_time_in_their_order():
    lab = Lab()
    first = lab.submit(name="x")
    second, third = lab.submit_many(2, name="x", singleton=True)
    assert lab.states(second, third, lab.submit(BOB, name="x", singleton=True)) == "pending pending running"
    assert word(lab.why(second)) == f"waits for job {first}, which has the same name"
    lab.finish(first, code=1)
    lab.restart()
    assert lab.states(second, third) == "running pending"
    lab.act(modify.modify, second, JobChanges(name="y"))
    assert lab.states(third) == "running"


@pytest.mark.parametrize("code", [0, 255])
def test_a_job_that_requeues_itself_runs_again_however_it_exits(code):
    lab = three_hosts()
    job = lab.submit(warn="USR2@90s", env_patterns={"RESTARTS": "%{restarts}"})
    agent = lab.agents[lab.record(job).parts[0].host]
    assert not agent.attempt(job).start.launch.env_patterns
    agent.slow = True
    lab.act(requeue.requeue_itself, job)
    assert (agent.inbox[0].unwarned, agent.inbox[0].kill_grace) == (True, 10)
    agent.end(job, code)
    agent.slow = False
    lab.settle()
    assert (lab.states(job), lab.starts(job)) == ("running", 2)
    again = lab.agents[lab.record(job).parts[0].host].attempt(job)
    assert again.start.launch.env_patterns == (("RESTARTS", "1"),)
    lab.apply(requeue.requeue_itself, ADA, lab.job(job))
    lab.act(actions.kill, job)
    assert lab.states(job) == "cancelled"


def test_the_master_fills_in_what_each_host_has():
    lab = three_hosts()
    words = "%{host_list} %{tasks_by_host} %{host_rank} %{own_slots} %{numeric_id} %%{own_slots} %h"
    job = lab.submit(tasks=5, cpus_per_task=2, array="7", env_patterns={"X": words}, stdout="%{3a}.out")
    launch = lab.agents["n3"].attempt(f"{job}.7").start.launch
    assert launch.env_patterns == (("X", "n[1-3] 2(x2),1 2 2 80000000009 %%{own_slots} %h"),)
    assert launch.stdout == "00%a.out"
