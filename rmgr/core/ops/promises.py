"""Keeps a user from taking back, by a longer time limit, the start that backfill has reserved for another job."""

from __future__ import annotations

import math

from rmgr.core.scheduler.backfill import reserve
from rmgr.core.scheduler.ranking import Ranking
from rmgr.core.state.classes import JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.core.work import at_once
from rmgr.model.errors import Refusal
from rmgr.model.units import format_duration

# Of a queue's classes. Further back, a class holds the reservation only if none of these can ever start.
_MOST_TRIED = 64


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
    for klass in sorted(state.line.classes.values(), key=Ranking(state).rank):
        if not klass.queue.paused:
            by_queue.setdefault(klass.queue.name, []).append(klass)
    for classes in by_queue.values():
        for klass in classes[:_MOST_TRIED]:
            waiting = klass.first().record
            if waiting.user == longer.record.user and waiting.number >= longer.record.number:
                continue
            if promised := at_once(reserve(state, klass, before)):
                delayed = at_once(reserve(state, klass, after))
                if (delayed.start if delayed else math.inf) > promised.start:
                    raise Refusal(
                        "forbidden",
                        f"a longer time limit for job {longer.id} would delay job {waiting.id}, which is due to "
                        f"start in {format_duration(max(0.0, promised.start - mono))}; an admin can raise it",
                    )
                break
