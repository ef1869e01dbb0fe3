"""A step's share of its job."""

import pytest

from rmgr.core.ops import steps
from rmgr.model.records import StepRecord
from rmgr.model.steps import StepRequest, StepResult
from tests.core.harness import BOB, G, Lab, refused

TWO_HOSTS = {"min_hosts": 2, "tasks_per_host": 2, "cpus_per_task": 2, "gpus": 2}


def job_with(**request):
    lab = Lab(hosts="a b", gpus=2, features=("steps",))
    return lab, lab.submit(**request)


def begin(lab, job, **request):
    lab.act(steps.begin, job, StepRequest(**request))
    return {part.host: list(part.ranks) for part in lab.record(job).steps[-1].parts}


@pytest.mark.parametrize(
    ("asked", "ranks"),
    [
        ({}, {"a": [0, 1], "b": [2, 3]}),
        ({"map_by": "node"}, {"a": [0, 2], "b": [1, 3]}),
        ({"tasks": 2}, {"a": [0, 1]}),
        ({"tasks": 2, "map_by": "block"}, {"a": [0], "b": [1]}),
        ({"tasks": 3, "host_count": 2}, {"a": [0, 1], "b": [2]}),
        ({"tasks_per_host": 1}, {"a": [0], "b": [1]}),
        ({"tasks": 1, "cpus_per_task": 4, "hosts": ["b"]}, {"b": [0]}),
        ({"tasks": 6, "oversubscribe": True}, {"a": [0, 1, 4], "b": [2, 3, 5]}),
    ],
)
def test_where_its_ranks_go(asked, ranks):
    assert begin(*job_with(**TWO_HOSTS), **asked) == ranks


@pytest.mark.parametrize(
    ("code", "asked"),
    [
        ("over_limit", {"tasks": 5}),
        ("over_limit", {"tasks": 1, "cpus_per_task": 5}),
        ("over_limit", {"gpus": 3}),
        ("invalid", {"host_count": 3}),
        ("forbidden", {"hosts": ["c"]}),
    ],
)
def test_one_that_can_never_fit_is_refused_at_once(code, asked):
    lab, job = job_with(**TWO_HOSTS)
    begin(lab, job, share="hosts")
    with refused(code):
        begin(lab, job, share="exact", **asked)


@pytest.mark.parametrize(
    ("of_job", "of_step", "side_by_side"),
    [
        ({}, {"share": "hosts"}, False),
        ({}, {"share": "exact"}, True),
        ({"mem_per_slot": G}, {"share": "exact"}, True),
        ({"mem": G}, {"share": "exact"}, False),
        ({"mem": G}, {"share": "exact", "mem_per_host": G // 2}, True),
        ({"mem": G}, {"share": "overlap"}, True),
        ({"gpus": 2}, {"share": "exact"}, False),
        ({"gpus": 2}, {"share": "exact", "gpus": 1}, True),
    ],
)
def test_which_steps_wait_for_one_another(of_job, of_step, side_by_side):
    lab, job = job_with(tasks=2, min_hosts=1, **of_job)
    begin(lab, job, tasks=1, **of_step)
    lab.restart()
    if not side_by_side:
        with refused("no_room", "step 0"):
            begin(lab, job, tasks=1, **of_step)
        lab.act(steps.end, job, 0, StepResult(exit_code=0))
    begin(lab, job, tasks=1, **of_step)
    gpus = [uuid for step in lab.record(job).steps for uuid in step.parts[0].gpus]
    assert len(gpus) == len(set(gpus))


def test_its_record_outlives_it_and_its_job():
    lab, job = job_with()
    begin(lab, job, name="first"), begin(lab, job, name="second")
    with refused("forbidden"):
        lab.act(steps.end, job, 0, StepResult(), by=BOB)
    lab.act(steps.end, job, 0, StepResult(exit_code=3))
    lab.finish(job)
    stored = lab.store.read(f"step {job}.-1", StepRecord).values()
    assert [(step.name, step.exit_code) for step in stored] == [("first", 3), ("second", None)]


def test_a_host_with_an_older_agent_has_none():
    lab = Lab()
    with refused("not_supported", "too old"):
        begin(lab, lab.submit())
