"""An attempt's samples on this host, summed up in bounded room. Times are on CLOCK_MONOTONIC. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterator

from msgspec import Struct, field

from rmgr.model.measures import Measures
from rmgr.model.series import GIB, MOST_POINTS, Series, pack
from rmgr_agent.gpus.use import GpuSample

FIRST_STEP = 10
# A sample stands for the time since the one before it, unless that is longer than this.
_GAP_SECONDS = 30.0
_FINE_SECONDS = 6.0
# CPU time may be counted in hundredths of a second, so a shorter span gives no rate.
_RATE_SECONDS = 0.9
# The shares of the time that must have been sampled, for a mean and for a claim that something never happened.
_FOR_A_MEAN, _FOR_NEVER = 0.5, 0.9


def _higher(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else max(one, other)


class Point(Struct, array_like=True, gc=False):
    # Each with the seconds over which it was measured.
    cpu_seconds: float = 0.0
    cpu_span: float = 0.0
    gpu_seconds: float = 0.0
    gpu_span: float = 0.0
    mem: int | None = None
    gpu_mem: int | None = None

    def add(self, later: Point) -> None:
        self.cpu_seconds += later.cpu_seconds
        self.cpu_span += later.cpu_span
        self.gpu_seconds += later.gpu_seconds
        self.gpu_span += later.gpu_span
        self.mem, self.gpu_mem = _higher(self.mem, later.mem), _higher(self.gpu_mem, later.gpu_mem)


class UseLog(Struct, omit_defaults=True):
    began: float
    gpus: int
    # When each was last sampled, in seconds since it began.
    cpu_at: float = 0.0
    mem_at: float = 0.0
    gpu_at: float = 0.0
    cpu_seconds: float = 0.0
    mem: int | None = None
    peak_mem: int = 0
    peak_cpus: float = 0.0
    peak_gpu_mem: int | None = None
    gpu_seconds: float = 0.0
    opened: frozenset[str] = frozenset()
    # For how long each has been sampled without a gap. Only that of the CPUs counts suspensions.
    cpu_watched: float = 0.0
    mem_watched: float = 0.0
    gpu_watched: float = 0.0
    opened_watched: float = 0.0
    step: int = FIRST_STEP
    points: list[Point] = field(default_factory=list)

    def _spread(self, since: float, until: float) -> Iterator[tuple[Point, float]]:
        """The points of a span, each with its seconds of it."""
        while until >= MOST_POINTS * self.step:
            for point, later in zip(self.points[::2], self.points[1::2], strict=False):
                point.add(later)
            self.points, self.step = self.points[::2], 2 * self.step
        last = int(until // self.step)
        self.points += [Point() for _ in range(len(self.points), last + 1)]
        for at in range(int(since // self.step), last + 1):
            yield self.points[at], min(until, (at + 1) * self.step) - max(since, at * self.step)

    def _span(self, last: float, now: float) -> tuple[float, float]:
        until = max(last, now - self.began)
        return last if until - last <= _GAP_SECONDS else until, until

    def take_cpu(self, now: float, total: float) -> None:
        """The kernel has kept the total, so a gap is filled with its mean."""
        since, until = self.cpu_at, now - self.began
        if (span := until - since) < _RATE_SECONDS:
            return
        rate = max(0.0, total - self.cpu_seconds) / span
        for point, seconds in self._spread(since, until):
            point.cpu_seconds += rate * seconds
            point.cpu_span += seconds
        self.cpu_at, self.cpu_seconds = until, max(total, self.cpu_seconds)
        self.peak_cpus = max(self.peak_cpus, rate)
        self.cpu_watched += span if span <= _GAP_SECONDS else 0.0

    def take_mem(self, now: float, used: int | None, running: bool = True) -> None:
        since, self.mem_at = self._span(self.mem_at, now)
        for point, _ in self._spread(since, self.mem_at):
            point.mem = _higher(point.mem, used)
        self.mem, self.peak_mem = used, max(self.peak_mem, used or 0)
        if running and self.mem_at - since <= _FINE_SECONDS:
            self.mem_watched += self.mem_at - since

    def take_gpus(self, now: float, sample: GpuSample, running: bool = True) -> None:
        since, self.gpu_at = self._span(self.gpu_at, now)
        for point, seconds in self._spread(since, self.gpu_at):
            point.gpu_mem = _higher(point.gpu_mem, sample.mem)
            if sample.busy is not None:
                point.gpu_seconds += sample.busy * seconds
                point.gpu_span += seconds
        self.peak_gpu_mem = _higher(self.peak_gpu_mem, sample.mem)
        span = self.gpu_at - since if running else 0.0
        if sample.busy is not None:
            self.gpu_seconds += sample.busy * span
            self.gpu_watched += span
        if sample.opened is not None:
            self.opened |= sample.opened
            self.opened_watched += span if span <= _FINE_SECONDS else 0.0

    def measures(self, end: float, suspended: float) -> Measures | None:
        """None for a short job with no GPU, so that its report and its records stay small."""
        age = end - self.began
        if age < FIRST_STEP and not self.gpus:
            return None
        ran = max(age - suspended, 0.001)
        has_mean = self.gpu_watched >= _FOR_A_MEAN * ran
        has_peak = self.cpu_watched > 0 and self.cpu_watched >= _FOR_NEVER * self.cpu_at
        return Measures(
            watched=round(min(1.0, self.mem_watched / ran), 2),
            peak_cpus=round(self.peak_cpus, 2) if has_peak else None,
            gpu_use=round(min(1.0, self.gpu_seconds / self.gpu_watched / self.gpus), 3) if has_mean else None,
            peak_gpu_mem=self.peak_gpu_mem,
            gpus_opened=len(self.opened) if self.opened_watched >= _FOR_NEVER * ran else None,
        )

    def series(self, end: float) -> Series:
        def gib(size: int | None) -> float:
            return math.nan if size is None else size / GIB

        def mean(total: float, span: float) -> float:
            return total / span if span > 0 else math.nan

        points = self.points
        # The last step may have only just begun.
        if len(points) > 1 and not (points[-1].cpu_span and points[-1].mem is not None):
            points = points[:-1]
        return Series(
            self.began - end,
            self.step,
            pack([mean(point.cpu_seconds, point.cpu_span) for point in points]),
            pack([gib(point.mem) for point in points]),
            pack([mean(point.gpu_seconds, point.gpu_span) for point in points]) if self.gpus else b"",
            pack([gib(point.gpu_mem) for point in points]) if self.gpus else b"",
        )
