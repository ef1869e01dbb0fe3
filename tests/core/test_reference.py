"""The real scheduler against one with no memory, on seeded histories in which things happen in the middle of a pass."""

import random

import pytest

from rmgr.core import work
from rmgr.core.ops import actions, locks
from rmgr.core.scheduler import passes
from rmgr.core.scheduler.backfill import reserve
from tests.core.harness import ADMIN, Lab, toml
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
            lab.enqueue(time=rng.choice([100, 1000, 10000]) + rng.random(), **shape, **array)
        elif deed == "finish" and running:
            job = rng.choice(running)
            lab.agents[job.record.parts[0].host].end(job.id)
        elif deed == "kill" and live:
            lab.apply(actions.kill, ADMIN, rng.choice(live))
        elif deed == "close":
            lab.apply(locks.close, ADMIN, [lab.host(rng.choice(HOSTS))], None)
        elif deed == "open":
            lab.apply(locks.reopen, ADMIN, [lab.host(rng.choice(HOSTS))])

    def come_to_rest(self):
        """Only the scheduler's own timers may wake it: a hold that took several turns is kept for a round."""
        self.lab.settle()
        for _ in range(3):
            self.lab.skip(1.01)
            self.lab.settle()


@pytest.fixture
def small_turns(monkeypatch):
    """As in a large cluster: classes keep shortlists, and a pass takes several turns."""
    monkeypatch.setattr(work, "FEW_HOSTS", 2)
    monkeypatch.setattr(work, "LOOKS_PER_TURN", 2)


def play(seed):
    history = History(seed)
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


@pytest.mark.parametrize("seed", SEEDS)
def test_each_job_that_starts_is_the_one_that_a_scheduler_with_no_memory_would_start(seed, monkeypatch):
    start, compared = passes._Pass._start, []

    def checked_start(self, klass, job, *rest):
        # Later in a pass the holds are those of its beginning, which the reference works out anew.
        if not (self.starts and self.holds):
            compared.append(job)
            assert job is next_to_start(self.state)
        start(self, klass, job, *rest)

    monkeypatch.setattr(passes._Pass, "_start", checked_start)
    play(seed)
    assert len(compared) > 10


@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_is_left_waiting_by_passes_that_take_turns(seed, small_turns):
    play(seed)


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
