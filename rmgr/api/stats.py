"""The route that sets what a job used against what it asked for."""

from __future__ import annotations

import asyncio
import contextlib
from functools import reduce
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from rmgr.api.call import Call, Query
from rmgr.api.routing import Routes
from rmgr.api.statsviews import attempt_stats, element_stats, series_view
from rmgr.core.jobs import use
from rmgr.core.jobs.attempts import attempt_record
from rmgr.core.state.job import Job
from rmgr.model import usageviews
from rmgr.model.errors import Refusal
from rmgr.model.reasons import Reason
from rmgr.model.records import AttemptRecord, Part, Result
from rmgr.model.series import merge
from rmgr.policy.advice import Advice
from rmgr.store.history import History
from rmgr.wire import messages as wire

routes = Routes()
_MOST_READ, _MOST_SHOWN, _MOST_HOSTS_ASKED = 10_000, 20, 32
# After this, what the host last reported will do.
_ANSWER_SECONDS = 2.0
_UNDER_WAY = Result(Reason("running"))


class StatsQuery(Query):
    attempt: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Whose series to give. Default: the last that ran."),
    ] = None


async def _ask(call: Call, job: Job, part: Part) -> wire.Report | None:
    host = call.state.hosts.exactly(part.host)
    if host and "stats" in host.machine.features:
        with contextlib.suppress(Refusal, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                return (await call.ask(host, wire.AskStats(job.id, job.record.attempt))).report
    return None


async def _under_way(call: Call, job: Job) -> AttemptRecord | None:
    """The attempt that has not ended, with the figures that its hosts give now."""
    record = job.record
    if job.array or record.finished or record.started_at is None:
        return None
    # A copy, since the job goes on while its hosts are asked, and a question changes nothing.
    now = Job(replace(record, parts=tuple(replace(part) for part in record.parts)))
    now.slots, now.counted_at = job.slots, job.counted_at
    given, series = job.ended_series or (0, None)
    parts = now.record.parts
    live = [part for part in parts if part.stage != "ended"] if len(parts) <= _MOST_HOSTS_ASKED else []
    reports = await asyncio.gather(*(_ask(call, now, part) for part in live))
    state, found = call.state, [series] if series else []
    for part, report in zip(live, reports, strict=True):
        if report:
            use.take_figures(part, report)
            if own := use.dated_series(report, state.now.wall):
                given, found = given + 1, [*found, own]
    attempt = attempt_record(state, now, _UNDER_WAY, state.now.wall)
    # The times that go with the CPU time, and not the clock's.
    counted = reports[0] if live and live[0] is parts[0] and reports[0] else now.record
    attempt.run_seconds, attempt.suspended_seconds = counted.run_seconds, counted.suspended_seconds
    attempt.series = reduce(merge, found) if given == len(parts) else None
    return attempt


def _asked(job: Job) -> usageviews.Asked:
    needs, parts = job.record.needs, job.record.parts
    slots, hosts = sum(part.slots for part in parts) or needs.slots, len(parts) or needs.min_hosts or 1
    mem = needs.mem_for(sum(part.tasks * needs.task_slots for part in parts) or slots, hosts)
    gpus = use.count_gpus(parts) or needs.gpus_for(slots, hosts)
    return usageviews.Asked(slots, mem or None, gpus, needs.gpu_mem, needs.time, needs.mem_limit)


def _gaps(attempt: AttemptRecord) -> list[str]:
    if attempt.gpus is None:
        return ["An earlier release ran it, and recorded neither its GPUs nor the memory that it had booked."]
    if attempt.gpus and attempt.gpu_use is None:
        if attempt.peak_gpu_mem is not None:
            return [
                "Its GPU use is unknown: the driver gave too few figures. It gives none for a MIG instance."
            ]
        return [
            "Its GPUs were not measured: the run is too short, or the agent or the driver gave no figures."
        ]
    return []


@routes.add("GET", "/v1/jobs/{id}/stats", dashboard=True)
async def stats(call: Call, id: str, query: StatsQuery) -> usageviews.Stats:
    """What a job asked for and used, its use over time, and a better request.

    A running job's hosts are asked for their figures. For an array, it sums up the elements that have ended.
    """
    job = await call.job(id)
    live = await _under_way(call, job)
    record, asked = replace(job.record), _asked(job)
    total = job.array.indices.size if job.array else None
    queue = call.state.compiled.config.queues.get(record.queue)
    releases_gpus = queue is not None and queue.release_gpus
    await call.term.committed()

    def work_out(history: History) -> usageviews.Stats:
        records, whole = history.attempts_of(record.number, record.index, _MOST_READ)
        ran = [each for each in records if each.task is None and not each.result.unstarted]
        # It may have ended since.
        if live and not (ran and ran[-1].attempt >= live.attempt):
            ran.append(live)
        for each in ran:
            each.cpu_seconds += each.task_cpu_seconds
        advice = Advice(
            asked,
            record.needs,
            ran,
            succeeded=record.state == "done",
            whole=whole,
            releases_gpus=releases_gpus,
        )
        own = ran if total is None else []
        chosen = next((each for each in reversed(own) if query.attempt in (None, each.attempt)), None)
        if query.attempt and chosen is None:
            raise Refusal("not_found", f"job {record.id} has no attempt {query.attempt} that ran")
        return usageviews.Stats(
            id=record.id,
            name=record.name,
            state=record.state,
            request=asked,
            attempts=[attempt_stats(each, ended=each is not live) for each in own[-_MOST_SHOWN:]],
            elements=None if total is None else element_stats(ran, total),
            series=series_view(chosen, chosen.series) if chosen and chosen.series else None,
            suggestions=advice.suggestions,
            notes=[*(_gaps(ran[-1]) if ran else ()), *advice.notes],
        )

    # A large array's sums are made on the reader's thread.
    return await (call.master.read if total is None else call.master.read_at_length)(work_out)
