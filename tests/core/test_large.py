"""A cluster so large that the scheduler works through it in turns."""

import pytest

from rmgr.core import work
from rmgr.core.jobs import orders
from rmgr.core.ops import configure, liveness, membership, submission
from rmgr.core.scheduler import fit
from rmgr.core.scheduler.walk import Walk
from rmgr.core.state import hosts, status
from rmgr.model.requests import JobRequest
from rmgr.wire.messages import Ping, Settings
from tests.core.harness import ADA, ADMIN, Lab, toml

COUNT = 60
NAMES = [f"n{number}" for number in range(COUNT)]


@pytest.fixture(autouse=True)
def small_turns(monkeypatch):
    monkeypatch.setattr(work, "FEW_HOSTS", 4)
    monkeypatch.setattr(work, "LOOKS_PER_TURN", 8)


def large(cluster=None, **tables):
    return Lab(toml(cluster, **tables), " ".join(NAMES), cpus=2)


def hosts_of(lab, id):
    return [part.host for part in lab.record(id).parts]


def test_no_turn_looks_at_every_host(monkeypatch):
    lab = large()
    lab.submit(array=f"1-{COUNT}", time=100)
    looks = [0]
    real = fit.lasting_obstacle

    def counted(klass, host):
        looks[-1] += 1
        return real(klass, host)

    monkeypatch.setattr(fit, "lasting_obstacle", counted)
    requests = [{"slots": 2}, {"slots": 3}, {"pe": "mpi", "slots": 100}, {"where": "r1m > 9"}, {"time": 5}]
    jobs = [lab.apply(submission.submit, ADA, JobRequest(command=["x"], **fields)) for fields in requests]
    while lab.cluster.has_work():
        looks.append(0)
        lab.cluster.settle(lab.now)
    assert sum(looks) > 3 * COUNT and max(looks) < COUNT / 2
    assert [bool(job.record.parts) for job in jobs] == [False, False, False, False, True]


@pytest.mark.parametrize(
    ("tables", "array", "running"),
    [
        ({}, "1-500", 2 * COUNT),
        ({}, "1-500%7", 7),
        ({"queues": {"normal": {"max_running": 9}}}, "1-500", 9),
        ({"limits": {"ada": {"total": {"slots": 11}}}}, "1-500", 11),
        ({"queues": {"normal": {"hosts": "n[5-40]"}}}, "1-500", 72),
    ],
)
def test_jobs_started_in_a_row_go_where_they_would_one_by_one(monkeypatch, tables, array, running):
    def placed():
        lab = large(**tables)
        lab.submit(array=array)
        return {id: host.name for host in lab.state.hosts for id in host.jobs}

    in_a_row = placed()
    monkeypatch.setattr(Walk, "is_alone", lambda _: False)
    assert len(in_a_row) == running and in_a_row == placed()


def test_the_one_host_that_fits_is_found_and_so_is_the_next_to_come_free():
    lab = large(hosts={"n41": {"labels": ["rare"]}, "n57": {"labels": ["rare"]}})
    jobs = lab.submit_many(3, where="rare", slots=2)
    assert [hosts_of(lab, job) for job in jobs] == [["n41"], ["n57"], []]
    lab.finish(jobs[1])
    assert hosts_of(lab, jobs[2]) == ["n57"]


def test_a_wide_job_waits_for_its_last_slot_and_smaller_ones_do_not_pass_it():
    lab = large()
    first = lab.submit(time=100)
    wide, short, long = lab.submit(pe="mpi", slots=2 * COUNT), lab.submit(time=50), lab.submit(time=500)
    assert lab.states(wide, short, long) == "pending running pending"
    assert lab.explain(wide).expected_start == lab.mono + 100
    lab.finish(first, short)
    assert (len(hosts_of(lab, wide)), lab.states(long)) == (COUNT, "pending")


def test_order_a_range_and_round_robin_look_beyond_the_first_hosts():
    lab = large(hosts={"n33": {"slots": 7}}, pes={"rr": {"allocation_rule": "round_robin", "slots": 100}})
    for name, mem in (("n50", 2**40), ("n20", 2**41)):
        lab.load(name, mem=mem)
    assert hosts_of(lab, lab.submit(order=["mem"])) == ["n20"]
    assert hosts_of(lab, lab.submit(slots=1, max_slots=8)) == ["n33"]
    assert len(hosts_of(lab, lab.submit(pe="rr", slots=8))) == 8


def test_free_slots_anywhere_come_before_preemption():
    lab = large(queues={"normal": {}, "high": {"priority": 5, "preempts": ["normal"]}})
    jobs = lab.submit_many(COUNT, slots=2)
    borrowed = lab.submit(queue="high", slots=2, array="1-2%1")
    assert len(lab.state.lent) == 1
    lab.finish(jobs[-1])
    lab.finish(f"{borrowed}.1")
    assert hosts_of(lab, f"{borrowed}.2") and not lab.state.lent


def test_hosts_that_fall_silent_together_are_lost_over_several_turns(monkeypatch):
    monkeypatch.setattr("rmgr.core.cluster._DEFERRED_PER_TURN", 25)
    lab = large()
    for _ in range(8):
        lab.apply(liveness.run_round)
    lost = []
    while lab.cluster.has_work():
        lab.cluster.settle(lab.now)
        lost.append(sum(host.reach == "unavail" for host in lab.state.hosts))
    assert lost[:3] == [25, 50, 60]


def test_pings_thin_out_within_the_silence_limit_except_for_a_lease(monkeypatch):
    lab = Lab(toml(queues={"normal": {"orphan_after": "20s"}}), "a b")
    monkeypatch.setattr(hosts.HostTable, "__len__", lambda _: 10_000)
    job = lab.submit(rerunnable=True, hosts=["a"])
    assert len(lab.agents["a"].got(Ping)) == 1 and lab.states(job) == "running"
    lab.tick(40)
    leased, idle = (lab.agents[name].got(Ping) for name in "ab")
    assert (len(leased), len(idle)) == (9, 4)
    assert idle[0].silence_limit == orders.silence_limit(lab.state) == 13.5
    assert [{ping.calm_rounds for ping in pings} for pings in (leased, idle)] == [{1}, {3}]
    lab.tick(20)
    assert [
        sum(ping.wants_usage for ping in lab.agents[name].got(Ping)[-n:]) for name, n in (("a", 12), ("b", 6))
    ] == [2, 2]


@pytest.mark.parametrize(
    ("inactivity", "retry", "rounds"), [(5, 2, 3), (5, 0, 2), (3, 2, 1), (1, 0, 1), (30, 2, 3)]
)
def test_a_calm_host_outlasts_a_lost_vector(monkeypatch, inactivity, retry, rounds):
    monkeypatch.setattr(orders, "LARGE_CLUSTER", 1)
    lab = Lab(toml({"inactivity_limit": inactivity, "retry_limit": retry}), "a")
    assert orders.calm_rounds(lab.state) == rounds


def test_a_reload_reaches_hosts_in_turns_and_nothing_starts_by_half_of_it(monkeypatch):
    monkeypatch.setattr(configure, "HOSTS_PER_TURN", 25)
    lab = large(queues={"normal": {"paused": True}, "old": {}})
    lab.submit(array="1-9")
    after = toml(queues={"normal": {"hosts": "n0"}, "new": {}}, hosts={"*": {"slots": 3}})
    lab.apply(configure.reload, lab._compiled(after))
    refitted = []
    lab.apply(submission.submit, ADA, JobRequest(command=["x"], queue="new", hosts=["n59"], hold=True))
    while lab.state.todo.to_refit:
        refitted.append(sum(host.slots_total == 3 for host in lab.state.hosts))
        assert {status.status_of(lab.state, host) for host in lab.state.hosts} <= {"ok", "busy", "closed"}
        assert not any(host.jobs for host in lab.state.hosts)
        lab.turn()
    lab.settle()
    assert refitted == [25, 50] and len(lab.state.queues["new"].hosts) == COUNT
    assert {host.name: len(host.jobs) for host in lab.state.hosts if host.jobs} == {"n0": 3}
    assert all(len(agent.got(Settings)) == 1 for agent in lab.agents.values())


def test_a_wide_job_keeps_its_reservation_while_jobs_end_between_turns():
    lab = Lab("", " ".join(NAMES[:30]), cpus=1)
    running = lab.submit_many(30, time=100)
    wide, later = lab.submit(pe="mpi", slots=30), lab.submit(array="1-500", time=100)
    for id in running:
        lab.agents[hosts_of(lab, id)[0]].end(id)
        for _ in range(3):
            lab.skip(0.5)
            lab.turn()
    lab.settle()
    assert (lab.states(wide), lab.starts(f"{later}.1")) == ("running", 0)


def test_hosts_that_have_closed_do_not_hide_those_that_have_opened():
    lab = Lab("", " ".join(NAMES), cpus=1)
    for name in NAMES[29:]:
        lab.close(name)
    wide = lab.submit(pe="mpi", slots=30)
    for name in NAMES[:29]:
        lab.close(name)
    for name in NAMES[29:]:
        lab.open(name)
    assert lab.states(wide) == "running"


def test_a_host_that_comes_free_between_turns_goes_to_the_higher_priority():
    lab = Lab(toml(queues={"normal": {}, "high": {"priority": 5}}), " ".join(NAMES[:20]), cpus=2)
    running = [*(lab.submit(slots=2, time=100 + n) for n in range(18)), *lab.submit_many(2, time=900)]
    high = lab.submit(queue="high", slots=2)
    for slots in range(3, 15):
        lab.submit(queue="high", slots=slots)
    lab.apply(lambda state: state.host_changed(lab.host(hosts_of(lab, running[-1])[0])))
    low = lab.enqueue(slots=2, time=5000)
    lab.turn()
    assert lab.cluster.memo.unfinished_pass
    agent = lab.agents[hosts_of(lab, running[0])[0]]
    agent.end(running[0])
    agent.speak()
    lab.settle()
    assert lab.states(high, low) == "running pending"


def test_a_listed_host_may_join_again_in_another_letter_case():
    lab = Lab("", "Node1 b", cpus=1)
    lab.submit_many(2)
    job = lab.submit(hosts=["Node1", "b"])
    lab.cut("Node1")
    lab.do(membership.remove, ADMIN, [lab.host("Node1")])
    del lab.agents["Node1"]
    lab.join("node1")
    lab.finish(*lab.host("b").jobs)
    assert lab.states(job) == "running"
