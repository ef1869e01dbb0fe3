"""A pass does not come to the classes that are sure to find no room, and they still hold what they would."""

import pytest

from rmgr.core.ops import actions
from rmgr.core.scheduler import changes, ranking
from tests.core.harness import BOB, Lab, toml

QUEUES = {"normal": {"hosts": "b"}, "full": {"hosts": "a", "priority": 1}}


@pytest.fixture
def looks(monkeypatch):
    """Every class that is ranked, or tried against a host that has changed."""
    seen, rank, look_at = [], ranking.Ranking.rank, changes._look_at
    monkeypatch.setattr(ranking.Ranking, "rank", lambda *args: seen.append(args) or rank(*args))
    monkeypatch.setattr(changes, "_look_at", lambda *args: seen.append(args) or look_at(*args))
    return seen


@pytest.mark.parametrize(
    ("limits", "first", "field", "least"),
    [
        ({}, {"slots": 4}, "time", 100),
        ({}, {"mem": 3 * 2**30}, "mem", 2 * 2**30),
        ({"ada": {"max_running": 1}}, {}, "time", 100),
        ({"*": {"max_running": 50}}, {"slots": 4}, "time", 100),
    ],
    ids=["no slot", "no memory", "at the user's limit", "no slot, under a limit"],
)
def test_a_start_costs_the_same_behind_any_number_of_unlike_requests(looks, limits, first, field, least):
    lab = Lab(toml(queues=QUEUES, limits=limits, hosts={"a": {"mem": "4G"}}), "a b", cpus=4)
    blocker, costs, waiting = lab.submit(queue="full", **first), [], []
    for more in (20, 200):
        waiting += [lab.submit(queue="full", **{field: least + len(waiting) + n}) for n in range(more)]
        looks.clear()
        lab.finish(lab.submit(by=BOB))
        costs.append(len(looks))
    assert costs[0] == costs[1] < 20
    assert {lab.record(id).state for id in waiting} == {"pending"}
    lab.finish(blocker)
    assert lab.record(waiting[0]).state == "running"


def test_the_first_job_of_a_full_queue_keeps_a_licence_from_later_jobs():
    lab = Lab(toml(queues=QUEUES, resources={"licence": {"count": 1}}), "a b", cpus=4)
    blocker = lab.submit(queue="full", slots=4, time=100)
    first = lab.submit(queue="full", use={"licence": 1})
    later, plain = lab.submit(by=BOB, use={"licence": 1}, time=1000), lab.submit(by=BOB)
    assert [lab.record(id).state for id in (first, later, plain)] == ["pending", "pending", "running"]
    lab.finish(blocker)
    assert lab.record(first).state == "running"


def test_a_job_that_comes_back_before_stuck_ones_is_tried():
    lab = Lab(toml(hosts={"a": {"mem": "4G"}}), "a", cpus=4)
    lab.submit(mem=3 * 2**30)
    small = lab.submit(hold=True, mem=2**20)
    stuck = [lab.submit(mem=2 * 2**30 + n) for n in range(3)]
    for id in stuck[1:]:
        lab.act(actions.kill, id)
    lab.act(actions.release, small)
    assert [lab.record(id).state for id in (small, stuck[0])] == ["running", "pending"]
