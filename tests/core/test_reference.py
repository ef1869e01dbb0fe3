"""The real scheduler against one with no memory, on seeded histories in which things happen in the middle of a pass."""

import random
from contextlib import suppress

import pytest

from rmgr.core import work
from rmgr.core.ops import actions, configure, locks, modify
from rmgr.core.scheduler import passes, ruledout
from rmgr.core.scheduler.backfill import reserve
from rmgr.core.state.config import CompiledConfig
from rmgr.model.configfile import parse_config
from rmgr.model.errors import Refusal
from rmgr.model.requests import JobChanges, LockRequest
from tests.core.harness import ADA, ADMIN, BOB, Lab, toml
from tests.core.reference import next_to_start

SEEDS = range(12)
STEPS = 20
HOSTS = [f"n{n}" for n in range(5)]


class History:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.lab = Lab(toml({"fair_share": False}), " ".join(HOSTS))

    def act(self):
        rng, lab = self.rng, self.lab
        deed = rng.choices(["submit", "finish", "kill", "close", "open"], [8, 5, 1, 1, 2])[0]
        live = [job for job in lab.state.jobs.values() if not job.record.finished]
        running = [job for job in live if job.record.state == "running" and not job.array]
        if deed == "submit":
            shape = rng.choice(
                [{"slots": 1}, {"slots": 1}, {"slots": 3}, {"slots": 4}, {"pe": "mpi", "slots": 9}]
            )
            array = {"array": "1-4"} if rng.random() < 0.2 else {}
            self.submit(time=rng.choice([100, 1000, 10000]) + rng.random(), **shape, **array)
        elif deed == "finish" and running:
            job = rng.choice(running)
            lab.agents[job.record.parts[0].host].end(job.id)
        elif deed == "kill" and live:
            lab.apply(actions.kill, ADMIN, rng.choice(live))
        elif deed == "close":
            lab.apply(locks.close, ADMIN, [lab.host(rng.choice(HOSTS))], None)
        elif deed == "open":
            lab.apply(locks.reopen, ADMIN, [lab.host(rng.choice(HOSTS))])

    def submit(self, **request):
        self.lab.enqueue(**request)

    def come_to_rest(self):
        """Only the scheduler's own timers may wake it: a hold that took several turns is kept for a round."""
        self.lab.settle()
        for _ in range(3):
            self.lab.skip(1.01)
            self.lab.settle()


class VariedHistory(History):
    """With two users and two queues, and with load reports, locks, reloads and changes to jobs."""

    def __init__(self, seed):
        self.rng, self.slots = random.Random(seed), 4
        self.lab = Lab(self.configuration(), " ".join(HOSTS))

    def configuration(self):
        rng = self.rng
        normal = {"sched": {"ut_other": rng.choice([0.2, 0.6])}}
        other = {"priority": rng.choice([-1, 0, 1]), "max_running": rng.choice([2, 100])}
        # Hosts never shrink below what they have booked, but one of them can grow.
        self.slots += rng.random() < 0.2
        return toml(
            {"fair_share": False, "default_queue": "normal"},
            queues={"normal": normal, "other": other},
            hosts={HOSTS[0]: {"slots": self.slots}},
        )

    def submit(self, **request):
        rng = self.rng
        self.lab.enqueue(rng.choice([ADA, BOB]), queue=rng.choice(["normal", "normal", "other"]), **request)

    def act(self):
        deeds = {super().act: 12, self.load: 3, self.lock: 2, self.reload: 1, self.modify: 3}
        self.rng.choices(list(deeds), list(deeds.values()))[0]()

    def load(self):
        agent = self.lab.agents[self.rng.choice(HOSTS)]
        agent.load = agent.load | {"ut_other": self.rng.choice([0, 0, 0.4, 1])}
        agent.send_load()

    def lock(self):
        lab = self.lab
        if locked := [host for host in lab.state.hosts if host.record.locks]:
            lab.apply(locks.unlock, ADMIN, locked, False)
        else:
            lab.apply(locks.lock, ADMIN, [lab.host(self.rng.choice(HOSTS))], LockRequest())

    def reload(self):
        text = self.configuration()
        self.lab.within_limits = False
        self.lab.apply(configure.reload, CompiledConfig(parse_config(text), text))

    def modify(self):
        changes = [{"priority": 1}, {"priority": -1}, {"slots": 2}, {"time": 50}, {"queue": "other"}]
        if jobs := list(self.lab.state.line.class_of):
            with suppress(Refusal):
                self.lab.apply(
                    modify.modify, ADMIN, self.rng.choice(jobs), JobChanges(**self.rng.choice(changes))
                )


@pytest.fixture(autouse=True)
def every_lane_is_long(monkeypatch):
    monkeypatch.setattr(ruledout, "SHORT_LANE", 0)


every_history = pytest.mark.parametrize("history", [History, VariedHistory])


@pytest.fixture
def small_turns(monkeypatch):
    """As in a large cluster: classes keep shortlists, and a pass takes several turns."""
    monkeypatch.setattr(work, "FEW_HOSTS", 2)
    monkeypatch.setattr(work, "LOOKS_PER_TURN", 2)


def play(history):
    lab, rng = history.lab, history.rng
    for _ in range(STEPS):
        for _ in range(rng.randint(1, 8)):
            history.act()
            for _ in range(rng.randint(0, 6)):
                lab.turn()
        history.come_to_rest()
        assert next_to_start(lab.state) is None
        for klass in filter(lab.cluster.memo.is_hopeless, lab.state.line.classes.values()):
            assert work.at_once(reserve(lab.state, klass)) is None


@every_history
@pytest.mark.parametrize("seed", SEEDS)
def test_each_job_that_starts_is_the_one_that_a_scheduler_with_no_memory_would_start(
    history, seed, monkeypatch
):
    start, compared = passes._Pass._start, []

    def checked_start(self, klass, job, *rest):
        # Later in a pass the holds are those of its beginning, which the reference works out anew.
        if not (self.starts and self.holds):
            compared.append(job)
            assert job is next_to_start(self.state)
        start(self, klass, job, *rest)

    monkeypatch.setattr(passes._Pass, "_start", checked_start)
    play(history(seed))
    assert len(compared) > 10


@every_history
@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_is_left_waiting_by_passes_that_take_turns(history, seed, small_turns):
    play(history(seed))


def test_a_hold_that_was_given_up_half_way_is_worked_out_again(small_turns):
    lab = Lab(hosts=" ".join(HOSTS))
    lab.submit_many(5, slots=3, time=100)
    lab.submit(pe="mpi", slots=20)
    brief = lab.enqueue(time=1000)
    while not (progress := lab.cluster.memo.unfinished_pass) or not progress.reserving:
        assert lab.turn()
    lab.act(actions.kill, brief)
    later = lab.submit(time=1000)
    assert next_to_start(lab.state) is None and lab.states(later) == "pending"


def test_a_job_that_was_passed_over_gets_its_turn_in_the_middle_of_a_burst(small_turns):
    lab = Lab(toml({"fair_share": False}), " ".join(HOSTS), cpus=8)
    lab.submit(slots=7, hosts=["n0"], time=100)
    wide, passed_over = lab.submit(slots=8, hosts=["n0"]), lab.submit(hosts=["n0"], time=1000)
    lab.enqueue(array="1-100", time=10)
    while len(lab.job("4").members()) < 4:
        assert lab.turn()
    lab.apply(actions.kill, ADMIN, lab.job(wide))
    assert next_to_start(lab.state).id == passed_over
    lab.settle()
    assert lab.states(passed_over) == "running"


def test_hosts_that_have_filled_up_do_not_hide_one_that_backfill_may_use(small_turns):
    config = toml({"fair_share": False}, resources={"licence": {"count": 1}})
    lab = Lab(config, hosts="held busy n0 n1 n2 n3")
    lab.submit(slots=4, hosts=["busy"], time=100)
    lab.submit(pe="mpi", slots=8, hosts=["held", "busy"])
    array = lab.submit(array="1-2", slots=4, use={"licence": 1}, hosts=["held", "n0", "n1", "n2", "n3"])
    lab.submit(slots=4, hosts=["n1"]), lab.submit(slots=4, hosts=["n2"])
    lab.close("n0")
    lab.finish(f"{array}.1")
    assert lab.where(f"{array}.2") == {"n3": 4}


def test_a_job_that_goes_to_the_front_of_its_class_takes_the_class_forward():
    lab = Lab()
    running = lab.submit(slots=4)
    lab.submit(slots=3), lab.submit(slots=4)
    assert next_to_start(lab.state) is None
    urgent = lab.submit(slots=4, priority=1)
    assert next_to_start(lab.state) is None
    lab.finish(running)
    assert lab.states(urgent) == "running"
