"""Sums of attempts, and searches by project, on SQLite and on PostgreSQL."""

import random
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from rmgr.core.state.effects import Effects
from rmgr.core.state.job import Job
from rmgr.model.measures import Measures
from rmgr.model.reasons import Reason
from rmgr.model.records import AttemptRecord, JobRecord, Launch, Needs, Result
from rmgr.model.usageviews import Booked, Waste
from rmgr.store import usage
from rmgr.store.batch import encode_effects
from rmgr.store.history import AttemptFilter, JobFilter
from rmgr.store.usage import Tally

OLD = AttemptRecord(
    "1", 1, "n", "ada", "q", {"a": 2}, 2, 1, 101, Result(Reason("exit"), 0),
    run_seconds=100, suspended_seconds=10, cpu_seconds=50, peak_mem=3,
)  # fmt: skip
NEW = replace(OLD, mem=12, gpus=2, measures=Measures(gpu_use=0.25, peak_gpu_mem=7), project="vision")


@pytest.fixture
def commit(store):
    store.raise_epoch()

    def commit(*attempts, jobs=()):
        effects = Effects()
        effects.attempts += attempts
        effects.jobs.update((record.id, Job(record)) for record in jobs)
        store.commit(encode_effects(effects))

    return commit


def sums(history, *by, **wanted):
    tally = Tally(AttemptFilter(**wanted), by, None, UTC)
    while tally.step(history):
        pass
    return {",".join(row.group.values()): row for row in tally.rows()}


def test_stored_sums_give_what_reading_every_attempt_gives(commit, store, history, monkeypatch):
    monkeypatch.setattr(usage, "BLOCK_ATTEMPTS", 16)
    dice, day = random.Random(0), 86400

    def attempts(first_day):
        for n in range(100):
            # Some come late, from a host that was cut off.
            ended_at = (first_day + n / 4 - dice.choice([0] * 30 + [9])) * day
            own = {"user": dice.choice(["ada", "bob"]), "peak_mem": dice.randrange(9), "ended_at": ended_at}
            yield replace(dice.choice([OLD, NEW]), **own)

    def check():
        for by in (["user"], ["project", "week"], ["day", "queue"], ["month"]):
            for wanted in (
                {},
                {"since": 20 * day, "until": 41 * day},
                {"user": "bob"},
                {"project": "vision", "up_to": 70},
            ):
                # By name, no block is used.
                each = sums(history, *by, "name", **wanted)
                expected = {key.removesuffix(",n"): replace(row, group={}) for key, row in each.items()}
                found = sums(history, *by, **wanted)
                assert expected and {key: replace(row, group={}) for key, row in found.items()} == expected

    def sum_up(zone):
        found = {after: usage.sum_up_block(history, after, zone) for after in range(0, 208, 16)}
        for after in filter(found.get, found):
            store.put_sums(after, found[after])
        return sum(map(bool, found.values()))

    commit(*attempts(10))
    assert sum_up(UTC) == 7 and sum_up(UTC) == 0
    check()
    commit(*attempts(35))
    check()
    store.purge(13 * day)
    check()
    # Its days are other days.
    sum_up(ZoneInfo("Pacific/Auckland"))
    store.put_sums(96, b"damaged")
    check()
    sum_up(UTC)
    store.drop_purged_sums()
    assert history.sums(0) is None and history.sums(16)
    sum_up(UTC)
    monkeypatch.setattr(history, "attempts_by_id", None)
    assert sums(history, "user").keys() == {"ada", "bob"}


def test_unknown_is_never_zero(commit, history):
    plain = replace(OLD, mem=0, gpus=0)
    named = {"old": [OLD], "plain": [plain], "old+plain": [OLD, plain], "old+new": [OLD, NEW]}
    commit(*(replace(each, name=name) for name, some in named.items() for each in some))
    assert {
        name: (row.gpu_seconds, row.suspended_gpu_seconds, row.gpus_unknown, row.peak_gpu_mem)
        for name, row in sums(history, "name").items()
    } == {
        "old": (None, None, 1, None),
        "plain": (0, 0, 0, None),
        "old+plain": (None, None, 1, None),
        "old+new": (200, 20, 1, 7),
    }


def test_waste_compares_the_same_attempts(commit, history):
    never_measured, greedy = (
        replace(NEW, cpu_seconds=0, peak_mem=0, measures=None),
        replace(OLD, cpu_seconds=900),
    )
    with_tasks = replace(OLD, task_cpu_seconds=30), replace(OLD, task="t", slots=0, cpu_seconds=30)
    commit(NEW, never_measured, greedy, *with_tasks)
    (row,) = sums(history).values()
    assert row.waste == Waste(Booked(3, 600, 50 + 200 + 80), Booked(1, 1200, 300), Booked(1, 200, 50))
    assert row.gpu_seconds == 400


def test_each_host_has_its_own_gpus(commit, history):
    commit(
        replace(NEW, hosts={"a": 3, "b": 1}, slots=4),
        replace(NEW, hosts={"c": 1, "d": 1}, gpus=3, uneven_gpus=(2, 1)),
    )
    by_host = {host: (row.slot_seconds, row.gpu_seconds) for host, row in sums(history, "host").items()}
    assert by_host == {"a": (300, 100), "b": (100, 100), "c": (100, 200), "d": (100, 100)}


def test_by_project_and_only_one_project(commit, history):
    job = JobRecord(1, "n", "ada", "q", Needs(), Launch(command=("true",)), 1, project="vision")
    # Its body holds the same bytes as a job of that project.
    lookalike = replace(job, number=2, project=None, notes=(("project", "vision"),))
    commit(
        OLD, NEW, replace(NEW, project="vision2"), jobs=[job, lookalike, replace(job, number=3, project="v")]
    )
    assert list(sums(history, "project")) == ["", "vision", "vision2"]
    assert history.attempts(AttemptFilter(project="vision"), (0, 0), 1) == ([NEW], None, 0)
    assert history.jobs(JobFilter(project="vision"), (0, 0), 10) == ([job], None)


def test_a_jobs_attempts_are_read_within_a_bound(commit, history):
    attempts = [replace(NEW, job=job, attempt=n) for job, n in (("1.1", 1), ("1.2", 1), ("1.2", 2))]
    commit(attempts[1], attempts[0], replace(NEW, job="2"), attempts[2])
    assert history.attempts_of(1, None, 3) == (attempts, True)
    assert history.attempts_of(1, None, 2) == (attempts[1:], False)
    assert history.attempts_of(1, 1, 2) == (attempts[:1], True)
