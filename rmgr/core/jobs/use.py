"""What a live attempt has used, put together from the reports of its hosts."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from rmgr.core.state.job import Job
from rmgr.model.measures import Measures, combine
from rmgr.model.records import Part
from rmgr.model.series import Series, merge
from rmgr.wire.messages import Report


def take_figures(part: Part, report: Report) -> None:
    """Totals and peaks never fall, though an agent that has started again may have forgotten some."""
    part.cpu_seconds = max(part.cpu_seconds, report.cpu_seconds)
    part.peak_mem = max(part.peak_mem, report.peak_mem)
    if new := report.measures:
        old = part.measures
        if old and (old.peak_gpu_mem or 0) > (new.peak_gpu_mem or 0):
            new = replace(new, peak_gpu_mem=old.peak_gpu_mem)
        part.measures = new


def dated_series(report: Report, wall: float) -> Series | None:
    series = report.series
    return series and replace(series, start=round(wall - report.ended_ago + series.start, 3))


def take_last_series(job: Job, report: Report, wall: float) -> None:
    """Each host's is added as it ends, so that no one step is long."""
    if series := dated_series(report, wall):
        count, others = job.ended_series or (0, None)
        job.ended_series = count + 1, merge(others, series) if others else series


def whole_series(job: Job) -> Series | None:
    """None unless every host has given its own."""
    count, series = job.ended_series or (0, None)
    return series if count == len(job.record.parts) else None


def count_gpus(parts: Sequence[Part]) -> int:
    return sum(len(part.gpus or part.gpu_positions) for part in parts)


def uneven_gpus(parts: Sequence[Part]) -> tuple[int, ...]:
    """Each host's number of GPUs, unless they are all the same."""
    counts = tuple(len(part.gpus) for part in parts)
    return counts if len(set(counts)) > 1 else ()


def measures_of(parts: Sequence[Part]) -> Measures | None:
    return (
        combine([(part.measures, len(part.gpus)) for part in parts]) if parts and parts[0].measures else None
    )


def fullest(parts: Sequence[Part]) -> float | None:
    """For a job on several hosts, the highest share of its memory there that it used on any."""
    if len(parts) == 1:
        return None
    return max((part.peak_mem / part.mem for part in parts if part.mem), default=None)
