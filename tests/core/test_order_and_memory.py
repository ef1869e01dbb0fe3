"""A job's own order of hosts, and a memory limit apart from its booking."""

import pytest

from rmgr.core.ops.modify import modify
from rmgr.model.requests import JobChanges
from tests.core.harness import G, Lab, refused, toml

HEAT = toml(indices={"heat": {"command": "sensor"}})


def loaded(config=""):
    lab = Lab(config, hosts="a b c d", cpus=4)
    for name, tmp, pg in (("a", None, 1), ("b", 1 * G, 2), ("c", 3 * G, 9), ("d", 3 * G, 5)):
        lab.load(name, tmp=tmp, pg=pg)
    return lab


@pytest.mark.parametrize(
    ("order", "hosts"),
    [(["pg"], "abdc"), (["-pg"], "cdba"), (["tmp", "pg"], "dcba"), (["-tmp", "-pg"], "bcda")],
)
def test_hosts_are_taken_best_first_and_unknown_last(order, hosts):
    lab = loaded()
    assert "".join(lab.where(lab.submit(slots=4, slots_per_host=1, order=order))) == hosts


def test_an_order_sorts_the_jobs_own_hosts():
    lab = loaded()
    assert lab.where(lab.submit(hosts=["c", "b"], order=["pg"])) == {"b": 1}


@pytest.mark.parametrize(("key", "hosts"), [("ut", 4), ("r15s", 4), ("slots", 4), ("-slots", 1)])
def test_a_burst_spreads_or_packs(key, hosts):
    lab = loaded()
    assert len({host for job in lab.submit_many(4, order=[key]) for host in lab.where(job)}) == hosts


def test_an_unknown_index_is_refused_with_the_nearest():
    lab = Lab(HEAT)
    with refused("not_found", "'heat'"):
        lab.submit(order=["-haet"])
    with refused("not_found", "to order hosts by"):
        lab.act(modify, lab.submit(hold=True), JobChanges(order=["--ut"]))


def test_an_index_that_a_reload_drops_is_passed_over():
    lab = loaded(HEAT)
    for name in "abcd":
        lab.close(name)
    job = lab.submit(order=["heat", "-pg"])
    lab.reload("")
    lab.restart()
    lab.act(modify, job, JobChanges(time=60))
    lab.open("c")
    assert lab.where(job) == {"c": 1}


@pytest.mark.parametrize(
    ("most", "asked", "enforced"),
    [(None, None, G), (None, 0, None), (None, 3 * G, 3 * G), ("4G", 0, 4 * G), ("4G", 2 * G, 2 * G)],
)
def test_the_limit_is_apart_from_the_booking(most, asked, enforced):
    lab = Lab(toml(queues={"normal": {"max": {"mem": most} if most else {}}}))
    job = lab.submit(mem=G, mem_limit=asked)
    assert (lab.host("a").mem_used, lab.agents["a"].attempt(job).start.mem) == (G, enforced)


def test_the_limit_is_split_by_slots():
    lab = Lab(hosts="a b", cpus=3)
    job = lab.submit(slots=4, pe="mpi", hosts=["a", "a", "a", "b"], mem=G, mem_limit=8 * G)
    assert [lab.agents[name].attempt(job).start.mem for name in "ab"] == [6 * G, 2 * G]


def test_a_limit_is_no_way_round_the_queues():
    lab = Lab(toml(queues={"normal": {"max": {"mem": "4G"}}}))
    lab.close()
    with refused("over_limit", "max.mem is 4G"):
        lab.submit(mem=G, mem_limit=5 * G)
    job = lab.submit(mem=G, mem_limit=4 * G)
    with refused("over_limit", "max.mem is 4G"):
        lab.act(modify, job, JobChanges(mem_limit=5 * G))
    lab.reload(toml(queues={"normal": {"max": {"mem": "2G"}}}))
    lab.open()
    assert lab.agents["a"].attempt(job).start.mem == 2 * G


def test_asking_for_no_memory_is_no_way_round_the_queues_most():
    lab = Lab('[queues.normal]\nmax = { mem = "4G" }')
    job = lab.submit()
    assert (lab.agents["a"].attempt(job).start.mem, lab.host("a").mem_used) == (4 * G, 0)
