"""Attempts, and what they used, as the API shows them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median

from rmgr.api.jobviews import when
from rmgr.model import usageviews
from rmgr.model.clock import instant
from rmgr.model.measures import cpu_use
from rmgr.model.reasons import word
from rmgr.model.records import AttemptRecord
from rmgr.model.series import GIB, Series, unpack


def attempt_view(attempt: AttemptRecord) -> usageviews.Attempt:
    return usageviews.Attempt(
        job=attempt.job,
        attempt=attempt.attempt,
        task=attempt.task,
        name=attempt.name,
        user=attempt.user,
        queue=attempt.queue,
        hosts=attempt.hosts,
        slots=attempt.slots,
        time_limit=attempt.time_limit,
        submitted_at=instant(attempt.submitted_at),
        started_at=when(attempt.started_at),
        ended_at=instant(attempt.ended_at),
        run_seconds=attempt.run_seconds,
        suspended_seconds=attempt.suspended_seconds,
        cpu_seconds=attempt.cpu_seconds,
        peak_mem=attempt.peak_mem,
        exit_code=attempt.result.exit_code,
        signal=attempt.result.signal,
        end_reason=attempt.result.reason.code,
        end_text=word(attempt.result.reason),
        project=attempt.project,
        mem=attempt.mem,
        gpus=attempt.gpus,
        gpu_seconds=attempt.gpu_seconds,
        gpu_use=attempt.gpu_use,
        peak_gpu_mem=attempt.peak_gpu_mem,
    )


def _cpu_use(attempt: AttemptRecord) -> float | None:
    return cpu_use(attempt.cpu_seconds, attempt.peak_mem, attempt.run_seconds, attempt.slots)


def attempt_stats(attempt: AttemptRecord, ended: bool) -> usageviews.AttemptStats:
    return usageviews.AttemptStats(
        attempt=attempt.attempt,
        hosts=attempt.hosts,
        started_at=when(attempt.started_at),
        ended_at=instant(attempt.ended_at) if ended else None,
        end_reason=attempt.result.reason.code if ended else None,
        end_text=word(attempt.result.reason) if ended else None,
        slots=attempt.slots,
        mem=attempt.mem,
        gpus=attempt.gpus,
        time_limit=attempt.time_limit,
        run_seconds=round(attempt.run_seconds, 3),
        suspended_seconds=round(attempt.suspended_seconds, 3),
        cpu_seconds=round(attempt.cpu_seconds, 3) if attempt.cpu_seconds or attempt.peak_mem else None,
        cpu_use=_cpu_use(attempt),
        peak_mem=attempt.peak_mem or None,
        gpu_seconds=attempt.gpu_seconds,
        gpu_use=attempt.gpu_use,
        peak_gpu_mem=attempt.peak_gpu_mem,
    )


def element_stats(attempts: Sequence[AttemptRecord], total: int) -> usageviews.ElementStats:
    """Each element's attempts come oldest first."""
    last = list({attempt.job: attempt for attempt in attempts}.values())

    def spread(values: Sequence[float | None]) -> usageviews.Spread | None:
        known = sorted((value, at) for at, value in enumerate(values) if value is not None)
        if not known:
            return None
        (most, at), middle = known[-1], median(value for value, _ in known)
        return usageviews.Spread(len(known), known[0][0], round(middle, 3), most, last[at].job)

    return usageviews.ElementStats(
        total=total,
        counted=len(last),
        end_reasons=dict(Counter(each.result.reason.code for each in last)),
        run_seconds=spread([round(each.run_seconds, 3) for each in last]),
        cpu_use=spread([_cpu_use(each) for each in last]),
        peak_mem=spread([each.peak_mem or None for each in last]),
        gpu_use=spread([each.gpu_use for each in last]),
        peak_gpu_mem=spread([each.peak_gpu_mem for each in last]),
    )


def series_view(attempt: AttemptRecord, series: Series) -> usageviews.UseSeries:
    def shares(column: bytes, whole: int) -> list[float | None]:
        return [round(v / whole, 3) if math.isfinite(v) else None for v in unpack(column, series.points)]

    def sizes(column: bytes) -> list[int | None]:
        return [round(v * GIB) if math.isfinite(v) else None for v in unpack(column, series.points)]

    return usageviews.UseSeries(
        attempt=attempt.attempt,
        step=series.step,
        times=[instant(series.start + point * series.step) for point in range(series.points)],
        cpus=shares(series.cpus, 1),
        mem=sizes(series.mem),
        gpu_use=shares(series.gpus, attempt.gpus) if attempt.gpus else None,
        gpu_mem=sizes(series.gpu_mem) if attempt.gpus else None,
    )
