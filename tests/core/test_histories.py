"""Random histories, with outages, restarts and reloads. The harness checks the ledger after every step."""

import random
from contextlib import suppress
from functools import partial

import pytest

from rmgr.core import work
from rmgr.core.jobs import pending
from rmgr.core.ops import actions, membership, modes, modify, owners, requeue, reservations
from rmgr.core.ops.access import Caller
from rmgr.core.ops.urgent import start_urgent
from rmgr.core.scheduler.backfill import reserve
from rmgr.core.scheduler.place import open_hosts, place, place_by_preemption, possible_hosts, queue_obstacle
from rmgr.core.state.classes import JobClass
from rmgr.model.clock import instant
from rmgr.model.errors import Refusal
from rmgr.model.features import FEATURES
from rmgr.model.reasons import Reason, word
from rmgr.model.records import Card
from rmgr.model.requests import JobChanges, OwnerChanges, ReservationRequest
from tests.core.harness import ADA, ADMIN, BOB, G, Lab, toml

HOSTS = ("a", "b", "c")
SEEDS = [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 60))]
STEPS = 150

CARDS = (Card("GPU-0", "large", 2 * G), Card("GPU-1", "small", G))
MACHINE = {"mem": 9 * G, "cards": CARDS, "scratch": 4 * G, "features": tuple(FEATURES)}


def some(rng, chance, **choices):
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < chance}


def configuration(rng, limits):
    """Sizes stay the same, so that nothing may ever be overbooked."""

    def queue(**fixed):
        return (
            fixed
            | some(
                rng,
                0.2,
                stop=[{"ut_other": 0.5}, {"heat": 80}, {"ut": 0.9, "mem": "1G"}],
                sched=[{"ut_other": 0.2}, {"heat": 50}],
                stop_after=["2s"],
                resume_after=["3s"],
                on_stop=["requeue", "kill"],
                requeue_after=["20s"],
                lend_after=["1s"],
                max=[{"gpus": 2}],
                orphan_after=["10s"],
                max_running=[3],
                total=[{"slots": 6}, {"gpus": 3}],
                bind=[True],
                load_balance=[True],
            )
            | some(rng, 0.4, preempt_by=["requeue"])
        )

    return toml(
        some(rng, 0.3, backfill=[False], fair_share=[False]),
        hosts={"a": {"resources": {"fpga": 1}}, "b": some(rng, 0.4, max_load=[3], stop=[{"ls": 1}])},
        indices={"heat": {"command": "sensor", **some(rng, 0.3, shared=[True])}},
        limits=limits,
        projects={
            "vision": {"members": ["ada"], "total": {"slots": 9}},
            "speech": {"members": ["ada", "bob"]},
        }
        if limits
        else {},
        resources={"matlab": {"count": 3}},
        modes={"hpm": {"enter": "on", "retry_after": "5s"}},
        pes={
            "mrr": {"allocation_rule": "round_robin", "slots": 7},
            "two": {"allocation_rule": 2, "slots": 7},
        },
        queues={"normal": queue(exclusive=True), "high": queue(priority=5, preempts=["normal"])},
    )


class History:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.limits = some(
            self.rng, 0.5, **{"*": [{"total": {"gpus": 3}}, {"total": {"slots": 7}}, {"max_running": 4}]}
        )
        self.lab = Lab(configuration(self.rng, self.limits), " ".join(HOSTS), **MACHINE)
        self.ids, self.shrunk = [self.lab.submit(BOB)], False

    def step(self):
        steps = {self.submit: 6, self.finish: 4, self.act: 5, self.load: 3, self.lock: 2, self.tick: 3}
        steps |= {self.trouble: 2, self.restart: 1, self.reload: 1, self.own: 1, self.reserve: 1}
        with suppress(Refusal):
            self.rng.choices(list(steps), list(steps.values()))[0]()

    def submit(self):
        rng = self.rng
        request = some(rng, 0.5, queue=["high"], slots=[1, 2, 3, 4], rerunnable=[True], time=[5, 50])
        request |= some(rng, 0.3, pe=["mpi", "mrr", "two", "*", "m*"], max_slots=[4, 8], gpus=[1, 2])
        request |= some(rng, 0.2, **{rng.choice(["mem", "mem_per_slot"]): [G, 3 * G]})
        request |= some(rng, 0.15, use=[{"matlab": 2}, {"fpga": 1}], array=["1-3", "1-3%1"], retries=[1])
        request |= some(rng, 0.1, gpu_model=["small"], gpu_mem=[2 * G], scratch=[G, 3 * G])
        if rng.random() < 0.25:
            request = {
                key: value for key, value in request.items() if key not in ("slots", "max_slots", "pe")
            }
            request |= some(rng, 0.4, tasks=[2, 5], cpus_per_task=[2], min_hosts=[2], tasks_per_host=[2])
            request |= some(
                rng, 0.15, gpus_per_task=[1], whole_hosts=[True], mem_per_host=[4 * G], max_hosts=[3]
            )
        request |= some(rng, 0.1, queue=["normal,high", "high,normal"], singleton=[True], name=["x"])
        other = rng.choice(self.ids)
        depend = [f"done({other})", f"ended({other}[*])", f"started({other}) || failed({other}.2)"]
        depend += [f"!failed({other}) && (done({rng.choice(self.ids)}) || !started({other}[*]))"]
        request |= some(rng, 0.1, mode=["hpm"], hosts=[["a"], ["c", "b"]], exclusive=[True], depend=depend)
        request |= some(rng, 0.05, where=["heat < 70"], hold=[True])
        request |= some(rng, 0.1, reservation=["r", "s"])
        request |= some(rng, 0.9 * bool(self.limits), project=["vision", "speech", "speech"])
        self.ids.append(self.lab.submit(rng.choice([ADA, BOB]), **request))

    def finish(self):
        agent = self.lab.agents[self.rng.choice(HOSTS)]
        running = [a for a in agent.attempts.values() if a.runs_command and a.report.stage == "running"]
        if running:
            agent.end(self.rng.choice(running).report.job, self.rng.choice([0, 0, 1]))
            self.lab.settle()

    def act(self):
        rng, lab = self.rng, self.lab
        id = rng.choice(self.ids[-12:])
        array = lab.job(id).array
        elements = [f"{id}.{index}" for index in (1, 2, 3)] if array else []
        if rng.random() < 0.15:
            lab.requeue(id, by=ADMIN)
            return
        id = rng.choice([id, *elements])
        if rng.random() < 0.2:
            changes = some(
                rng, 0.3, slots=[1, 3], queue=["high", "normal"], time=[9], priority=[1], depend=[""]
            )
            lab.act(modify.modify, id, JobChanges(**changes), by=ADMIN)
            return
        deeds = [actions.kill, actions.suspend, actions.resume, actions.hold, actions.release]
        by = rng.choice([ADMIN, Caller(lab.record(id).user, "user")])
        lab.act(rng.choice([*deeds, requeue.requeue_placed, start_urgent]), id, by=by)

    def load(self):
        values = {"ut_other": [0, 0.3, 1], "heat": [None, 0, 60, 90], "ut": [0, 1], "ls": [0, 1]}
        values |= {"mem": [0, 4 * G], "it": [0, 600], "r1m": [0, 0.4, 1]}
        self.lab.load(self.rng.choice(HOSTS), **some(self.rng, 0.3, **values))

    def lock(self):
        lab = self.lab
        lock = partial(lab.lock, **some(self.rng, 0.4, seconds=[5], evict=[True], kill=[True], hard=[True]))
        self.rng.choice([lock, lab.unlock, lab.unlock, lab.close, lab.open, lab.open])(self.rng.choice(HOSTS))

    def own(self):
        lab, host = self.lab, self.lab.host(self.rng.choice(HOSTS))
        if host.record.owner_rules:
            lab.do(owners.reset_rules, ADMIN, host)
            return
        # Jobs keep what they have.
        lab.within_limits, self.shrunk = False, True
        rules = some(
            self.rng, 0.4, hours=["Tue"], idle=[60.0], keep_cpus=[2], keep_mem=[4 * G], keep_gpus=[1]
        )
        lab.do(owners.set_rules, ADMIN, host, OwnerChanges(**rules))

    def reserve(self):
        rng, lab, name = self.rng, self.lab, self.rng.choice("rs")
        if name in lab.state.reservations:
            lab.do(reservations.unreserve, ADMIN, name)
            return
        begins, users = instant(lab.wall + rng.choice([0, 15, 60])), rng.choice([[], ["ada"]])
        hosts, seconds = rng.choice(["a", "!a", "@all"]), rng.choice([5, 60])
        request = ReservationRequest(name, hosts, begins, seconds, users=users, maintenance=not users)
        lab.do(reservations.reserve, ADMIN, request)

    def tick(self):
        self.lab.tick(*self.rng.choice([(1, 1), (3, 1), (30, 15)]))

    def trouble(self):
        rng, lab, name = self.rng, self.lab, self.rng.choice(HOSTS)
        agent = lab.agents[name]
        if not agent.link or agent.slow or agent.start_failure or agent.mode_error:
            self.mend(name)
            return
        kind = rng.choice(["cut", "lose", "reboot", "remove", "slow", "start", "mode", "revoke"])
        if kind in ("cut", "lose", "reboot"):
            getattr(lab, kind)(name)
        elif kind == "remove":
            lab.cut(name)
            lab.do(membership.remove, ADMIN, [lab.host(name)])
            lab.join(name, **MACHINE)
            lab.agents[name].spawned = agent.spawned
        elif kind == "revoke":
            lab.do(modes.revoke, ADMIN, lab.host(name), "hpm")
        else:
            agent.slow, agent.mode_error = kind == "slow", "broken" if kind == "mode" else None
            agent.start_failure = (
                Reason(rng.choice(["host_fault", "pre_command", "cannot_start"]), detail="no")
                if kind == "start"
                else None
            )

    def mend(self, name):
        agent = self.lab.agents[name]
        agent.slow, agent.start_failure, agent.mode_error = False, None, None
        self.lab.connect(name)

    def restart(self):
        self.lab.restart(down_for=self.rng.choice([0, 30]))

    def reload(self):
        try:
            self.lab.reload(configuration(self.rng, self.limits))
        finally:
            self.lab.within_limits = not self.shrunk

    def clear_every_cause(self):
        lab = self.lab
        for name in HOSTS:
            lab.agents[name].load = {"ut_other": 0, "heat": 0, "ut": 0, "ls": 0, "mem": 4 * G, "r1m": 0}
            self.mend(name)
            lab.unlock(name)
            lab.do(owners.reset_rules, ADMIN, lab.host(name))
        for job in list(lab.state.jobs.values()):
            for undo in (actions.resume, actions.release):
                with suppress(Refusal):
                    lab.act(undo, job.id, by=ADMIN)
        for name in HOSTS:
            lab.open(name)
        lab.tick(1200, step=60)


def check_suspension(lab):
    """Where agents have had their say, a job stands still exactly while it has a reason."""
    for job in lab.state.jobs.values():
        record = job.record
        agents = [lab.agents[part.host] for part in record.parts]
        if not agents or record.ending or any(agent.slow or not agent.link for agent in agents):
            continue
        locked = {
            agent.name for agent in agents if lab.host(agent.name).record.locks and not record.urgent_by
        }
        assert {reason.host for reason in record.reasons if reason.code.endswith("_lock")} == locked
        if all(part.stage != "booked" for part in record.parts):
            wanted = "suspended" if record.reasons else "running"
            assert {agent.attempt(job.id).report.stage for agent in agents} == {record.state} == {wanted}


def check_no_two_attempts_run(lab):
    live = {}
    for agent in lab.agents.values():
        for (id, number), attempt in agent.attempts.items():
            # A lease would have ended it on a host that is out of reach.
            if attempt.report.stage != "ended" and not (attempt.start and attempt.start.orphan_after):
                assert live.setdefault(id, number) == number


def could_start(state, klass):
    hosts = list(possible_hosts(state, klass))
    return place(state, klass, open_hosts(state, klass)) or place_by_preemption(state, klass, hosts)[0]


def check_nothing_waits_needlessly(lab):
    """By classes made afresh, which remember nothing."""
    state = lab.state
    fresh = {}
    for klass in state.line.classes.values():
        assert word(lab.explain(klass.first().id).reason)
        if not (pending.array_limit(klass.first()) or queue_obstacle(state, klass)):
            fresh[klass] = JobClass(klass.key, klass.queue, state.compiled, state.groups)
            fresh[klass].first, fresh[klass].avoided = klass.first, klass.avoided
    startable = [klass for klass, anew in fresh.items() if could_start(state, anew)]
    assert not any(lab.cluster.memo.of(klass).stuck for klass in startable)
    # Only a reservation keeps a job waiting that could start, and that needs another which cannot.
    assert not startable or len(startable) < len(fresh)
    for klass, anew in fresh.items():
        if lab.cluster.memo.of(klass).hopeless and lab.cluster.memo.of(klass).stuck:
            assert work.at_once(reserve(state, anew)) is None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_history(seed, monkeypatch):
    if seed % 2:
        # As in a large cluster: classes keep shortlists, and a pass takes several turns.
        monkeypatch.setattr(work, "FEW_HOSTS", 2)
        monkeypatch.setattr(work, "LOOKS_PER_TURN", 2)
    history = History(seed)
    lab = history.lab
    for _ in range(STEPS):
        sampled_at = lab.mono
        history.step()
        check_suspension(lab)
        check_no_two_attempts_run(lab)
        # Projected load fades with time, and only a host's next vector shows that.
        if lab.mono != sampled_at:
            lab.tick()
        check_nothing_waits_needlessly(lab)

    history.clear_every_cause()
    assert {code for id in lab.state.jobs for code in lab.reasons(id)} <= {"preempted"}
    while running := [
        id for id, job in lab.state.jobs.items() if job.controlled and job.record.state == "running"
    ]:
        lab.finish(*running)
        lab.tick(600, step=300)
    assert {pool[0] for pool, used in lab.state.pools.items() if used} <= {"pending"}
    assert not lab.state.timeline and not lab.state.lent
    for host in lab.state.hosts:
        assert not (host.jobs or host.slots_used or host.mem_used or host.gpus_used or host.cpus_used)
        assert all(mode.state == "off" for mode in host.record.modes.values())
    requeued = {event.subject for event in lab.events if event.type == "job.pending" and event.by != "rmgr"}
    for id in lab.store.jobs.keys() - requeued:
        assert lab.record(id).rerunnable or lab.starts(id) <= 1


@pytest.mark.slow
def test_every_slot_fills_after_a_hundred_thousand_short_jobs():
    lab = Lab(toml(queues={"normal": {"max_running": 100}}), "a b", cpus=51)
    rng = random.Random(0)
    for _ in range(1000):
        jobs = lab.submit_many(100, time=5)
        lab.finish(*jobs[:60], code=rng.choice([0, 1]))
        for job in jobs[60:70]:
            lab.apply(actions.kill, ADMIN, lab.job(job))
        lab.tick(5, step=5)
        assert not lab.state.jobs and not any(lab.state.pools.values())
        # What the harness keeps for other tests to look at.
        for kept in (lab.events, lab.store.attempts, *(agent.received for agent in lab.agents.values())):
            kept.clear()
    assert lab.states(lab.submit(pe="mpi", slots=102)) == "running"
