"""Keeps a user from taking back, by more time or a pause, what backfill or a reservation has set aside for others."""

from __future__ import annotations

import math

from rmgr.core.jobs import ledger
from rmgr.core.scheduler import calendar
from rmgr.core.scheduler.backfill import reserve
from rmgr.core.scheduler.place import may_hold_hosts
from rmgr.core.scheduler.ranking import Ranking
from rmgr.core.state.classes import JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.core.work import Task
from rmgr.model.clock import format_instant
from rmgr.model.errors import Refusal
from rmgr.model.requests import JobChanges
from rmgr.model.units import format_duration

# The check holds up the event loop, so it is given up after about 50 ms.
_MOST_LOOKS = 10_000


def check_reservations(state: State, placed: list[Job], changes: JobChanges) -> None:
    """A job that was let onto reserved hosts because it would leave in time must still do so."""
    for job in placed if state.reservations else ():
        record = job.record
        longer = (changes.time or 0.0) - (record.needs.time or math.inf)
        movable = record.rerunnable if changes.rerunnable is None else changes.rerunnable
        if movable or not (longer > 0 or record.rerunnable):
            continue
        later = changes.time - record.needs.time if changes.time and record.needs.time else 0.0
        for reservation in (it for host, _ in ledger.hosts_of(state, job) for it in host.reservations):
            if calendar.is_in_the_way(state, job, reservation, later):
                raise Refusal(
                    "forbidden",
                    f"job {job.id} would then be in the way of reservation {reservation.name}, from "
                    f"{format_instant(reservation.begins)}; an admin can change it",
                )


def check_resumption(state: State, placed: list[Job]) -> None:
    """Of jobs that their user has suspended, and that would otherwise have ended before a reservation."""
    wall = state.now.wall
    for job in placed if state.reservations else ():
        record = job.record
        if record.rerunnable or not (record.needs.time and record.started_at):
            continue
        ends_at = wall + record.needs.time - job.run_seconds(state.now.mono)
        for reservation in (it for host, _ in ledger.hosts_of(state, job) for it in host.reservations):
            is_late = record.started_at + record.needs.time <= reservation.begins < ends_at
            if is_late and calendar.is_in_the_way(state, job, reservation):
                raise Refusal(
                    "forbidden",
                    f"job {job.id} would now run into reservation {reservation.name}; resume it after "
                    f"{format_instant(reservation.ends)}, give it a shorter --time, or ask an admin",
                )


def check_longer_time(state: State, placed: list[Job], seconds: float) -> None:
    """The jobs are one user's. They may delay that user's own later jobs, which they did not overtake."""
    mono = state.now.mono
    before = {
        job: mono + limit - job.run_seconds(mono)
        for job in placed
        if (limit := job.record.needs.time) is not None and limit < seconds
    }
    if not before:
        return
    # A suspended job is supposed to run from now, so that suspending it first is no way round.
    after = {job: mono + seconds - job.run_seconds(mono) for job in before}
    longer, by_queue = next(iter(before)), dict[str, list[JobClass]]()
    for _, klass in Ranking(state).in_order():
        if may_hold_hosts(state, klass):
            by_queue.setdefault(klass.queue.name, []).append(klass)
    looks = _MOST_LOOKS

    def start_of(klass: JobClass, ends: dict[Job, float]) -> float | None:
        nonlocal looks
        task = Task(reserve(state, klass, ends))
        looks = task.advance(looks - 1 - len(state.timeline) // 20)
        if not task.done:
            message = (
                f"too many jobs wait to tell whether a longer time limit for job {longer.id} would delay one"
            )
            raise Refusal("forbidden", f"{message}; an admin can raise it")
        return task.result.start if task.result else None

    for classes in by_queue.values():
        for klass in classes:
            waiting = klass.first().record
            if waiting.user == longer.record.user and waiting.number >= longer.record.number:
                continue
            if (reserved := start_of(klass, before)) is not None:
                if (start_of(klass, after) or math.inf) > reserved:
                    raise Refusal(
                        "forbidden",
                        f"a longer time limit for job {longer.id} would delay job {waiting.id}, which is due to "
                        f"start in {format_duration(max(0.0, reserved - mono))}; an admin can raise it",
                    )
                break
