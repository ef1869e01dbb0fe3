"""Many waiting requests of which no two are alike: what a pass passes over, and that it changes no decision."""

import random

import pytest

from rmgr.core import cluster
from rmgr.core.ops import actions, configure, projects
from rmgr.core.scheduler import ruledout, walk
from rmgr.core.scheduler.finder import Finder
from rmgr.core.scheduler.ranking import Ranking
from rmgr.core.state.classes import JobClass
from tests.core.harness import ADA, ADMIN, BOB, Lab, toml

G, MANY = 2**30, 300
HOSTS = {"*": {"slots": 8, "mem": "8G"}}
LIMITS = {"*": {"max_running": 50, "total": {"slots": 64, "mem": "1T"}}}


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (calls.append(given), real(*given))[1])
    return calls


def backlog(lab, **request):
    ids = [
        lab.enqueue((ADA, BOB)[n % 2], **{"mem": 5 * G + n, "time": 1000 + n} | request) for n in range(MANY)
    ]
    lab.settle()
    return ids


@pytest.mark.parametrize("limits", [{}, LIMITS])
@pytest.mark.parametrize("asks", [{}, {"mem": None, "slots": 5}])
def test_the_end_of_a_job_ranks_few_of_those_that_are_too_large(monkeypatch, limits, asks):
    lab = Lab(toml({"fair_share": False}, hosts=HOSTS, limits=limits), "a b")
    backlog(lab, **asks)
    ranked = counting(monkeypatch, Ranking, "rank")
    lab.finish("1")
    assert lab.states("2", "3", "4") == "running running pending"
    assert lab.states(lab.submit(mem=G, time=10)) == "running"
    assert len(ranked) < MANY / 5


@pytest.mark.parametrize("case", ["label", "wide", "held"])
def test_few_are_tried_of_those_that_ask_for_more_than_one_that_has_found_no_room(monkeypatch, case):
    lab = Lab(toml({"fair_share": False}, hosts=HOSTS | {"a": {"labels": ["rare"]}}), "a b")
    first = lab.submit(slots=8, where="rare", time=500)
    asks = {"label": {"where": "rare"}, "wide": {"pe": "mpi", "slots": 9}, "held": {}}[case]
    if case == "held":
        lab.submit(pe="mpi", slots=16, time=10)
    tried, dice = counting(monkeypatch, Finder, "free_room"), random.Random(0)
    for _ in range(MANY):
        lab.enqueue(time=dice.randrange(1000, 9000), mem=G + dice.randrange(G), **asks)
    assert lab.states(lab.submit(time=100)) == "running"
    assert len(lab.host("b").jobs) == 1
    lab.finish(first)
    assert len(tried) < MANY / 5 and (case == "held" or lab.host("a").jobs)


def test_a_pass_ranks_few_of_those_that_wait_for_their_users_limit(monkeypatch):
    limits = {"*": {"total": {"mem": "7G"}}}
    lab = Lab(toml(hosts=HOSTS, limits=limits, queues={"normal": {}, "other": {}}), "a b c")
    backlog(lab)
    ranked = counting(monkeypatch, Ranking, "rank")
    # The long one would leave too little of the limit for the first that waits.
    long, brief = (lab.submit(queue="other", mem=2 * G, time=time) for time in (5000, 10))
    assert lab.states(long, brief) == "pending running"
    assert len(ranked) < MANY / 2


def test_a_limit_is_held_by_the_first_that_waits_for_it_and_could_ever_start():
    lab = Lab(
        toml(hosts=HOSTS, limits={"*": {"total": {"mem": "7G"}}}, queues={"normal": {}, "other": {}}), "a b c"
    )
    lab.submit(mem=5 * G, time=100)
    lab.close("c")
    lab.submit(mem=6 * G, hosts=["c"]), lab.submit(mem=6 * G + 1)
    assert lab.states(lab.submit(queue="other", mem=2 * G, time=5000)) == "pending"


def test_a_limit_is_held_for_the_earliest_of_all_lanes():
    lab = Lab(
        toml(hosts=HOSTS, limits={"*": {"total": {"slots": 8}}}, queues={"normal": {}, "other": {}}), "a b c"
    )
    lab.close("c")
    lab.submit(slots=3, time=100), lab.submit(slots=3, time=1000), lab.submit(slots=3, hosts=["c"])
    lab.submit(pe="mpi", slots=8, time=10), lab.submit(slots=3, time=10)
    assert lab.states(lab.submit(queue="other", time=5000)) == "pending"


UNLIKE_HOSTS = {"a": {"slots": 4, "mem": "4G"}, "b": {"slots": 2, "mem": "16G"}}


def test_a_larger_job_may_preempt_where_a_hold_refuses_the_smaller_ones():
    lab = Lab(
        toml(hosts=UNLIKE_HOSTS, queues={"normal": {}, "high": {"priority": 5, "preempts": ["normal"]}}),
        "a b",
    )
    lab.submit(slots=2, hosts=["b"])
    lab.submit(queue="high", time=5000), lab.submit(queue="high", slots=4)
    for n in range(20):
        lab.submit(queue="high", mem=G + n, time=9000)
    assert lab.where(lab.submit(queue="high", mem=8 * G, time=9000)) == {"b": 1}


def test_a_larger_job_may_take_a_whole_host_that_is_within_its_limit():
    lab = Lab(toml(hosts=UNLIKE_HOSTS | {"c": {"slots": 4}}, limits={"*": {"total": {"slots": 7}}}), "a b c")
    lab.submit(slots=4, hosts=["c"])
    for n in range(20):
        lab.submit(whole_hosts=True, mem=G + n)
    assert lab.where(lab.submit(whole_hosts=True, mem=8 * G)) == {"b": 2}


def test_room_that_has_come_free_while_nothing_waited_is_found():
    lab = Lab(toml({"fair_share": False}, hosts=HOSTS), "a")
    first, *waiting = backlog(lab)
    for id in waiting:
        lab.apply(actions.kill, ADMIN, lab.job(id))
    lab.settle()
    lab.finish(first)
    assert lab.states(backlog(lab)[0]) == "running"


def test_a_reload_and_a_change_of_groups_go_through_the_requests_in_turns(monkeypatch):
    monkeypatch.setattr(cluster, "_CLASSES_PER_TURN", 100)
    lab = Lab(toml(hosts=HOSTS, limits={"*": {"max_running": 1}}), "a b c d e")
    backlog(lab)
    compiled = counting(monkeypatch, JobClass, "compile")
    limits = {"*": {"max_running": 2}, "%lucky": {"max_running": 3}}
    lab.apply(configure.reload, lab._compiled(toml(hosts=HOSTS, limits=limits)))
    lab.turn()
    assert 0 < len(compiled) <= 100 and lab.states("3") == "pending"
    lab.apply(actions.kill, ADMIN, lab.job(str(MANY)))
    lab.settle()
    assert lab.states("3", "4", "5") == "running running pending"
    compiled.clear()
    lab.do(projects.learn_groups, {BOB.user: frozenset({"lucky"})})
    assert {klass.user for klass, *_ in compiled} == {BOB.user}
    assert lab.states("5", "6") == "pending running"


def starts_of(seed):
    rng, started = random.Random(seed), []
    limits = rng.choice(
        [
            {},
            {"*": {"total": {"time": "2h"}}},
            LIMITS,
            {"*": {"total": {"slots": 7}}},
            {"ada": {"total": {"mem": "9G"}}},
        ]
    )
    queues = {"normal": {}, "other": {"hosts": "a b", "priority": rng.choice([0, 1])}}
    lab = Lab(toml({"fair_share": False}, hosts=HOSTS, limits=limits, queues=queues), "a b c")
    for _ in range(40):
        for _ in range(rng.randrange(5)):
            size = rng.choice([{"slots": 1}, {"slots": 3}, {"slots": 5}, {"pe": "mpi", "slots": 6}])
            size |= rng.choice([{}, {}, {"hosts": ["a", "b"]}])
            asks = {"mem": rng.randrange(G // 2, 7 * G), "time": rng.randrange(100, 5000), **size}
            lab.enqueue(rng.choice([ADA, BOB]), queue=rng.choice(["normal", "normal", "other"]), **asks)
        lab.settle()
        running = sorted({id for host in lab.state.hosts for id in host.jobs})
        started.append(running)
        lab.skip(rng.choice([1.0, 3.0]))
        lab.finish(*rng.sample(running, min(len(running), rng.randrange(3))))
    return started


@pytest.mark.parametrize("seed", range(16))
def test_jobs_start_as_they_would_if_every_request_were_tried(monkeypatch, seed):
    monkeypatch.setattr(ruledout, "SHORT_LANE", 0)
    passing_over = starts_of(seed)
    monkeypatch.setattr(ruledout, "SHORT_LANE", 10**6)
    monkeypatch.setattr(walk.Walk, "_is_tight", lambda *_: True)
    monkeypatch.setattr(walk.Walk, "is_full", lambda *_: False)
    assert starts_of(seed) == passing_over


def test_hosts_that_a_kill_frees_one_after_the_other_go_to_the_wide_job():
    lab = Lab(toml(hosts=HOSTS), "a b")
    quick, slow = lab.submit_many(2, slots=8, time=3600)
    wide, later = lab.submit(pe="mpi", slots=16), lab.submit(time=3000)
    (host,) = lab.where(slow)
    lab.agents[host].slow = True
    lab.apply(actions.kill, ADMIN, lab.job(slow))
    lab.act(actions.kill, quick)
    assert lab.states(quick, slow, wide, later) == "cancelled running pending pending"


@pytest.mark.parametrize("restarts", [False, True])
def test_another_users_failure_does_not_keep_jobs_from_their_own_host(restarts):
    lab = Lab(toml({"fair_share": False}, hosts=HOSTS), "a")
    lab.submit(slots=8)
    lab.join("b", only_user=BOB.user)
    lab.close("b")
    _, bobs, *_ = backlog(lab)
    if restarts:
        lab.restart()
    lab.open("b")
    assert lab.where(bobs) == {"b": 1}
