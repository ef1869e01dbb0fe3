"""An attempt's use over time, in a few hundred bytes however long it runs."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Annotated

from msgspec import Meta, Struct

MOST_POINTS = 120
GIB = 2**30
_LARGEST = 65504.0
# 16-bit floats, which keep three digits. NaN is unknown.
Column = Annotated[bytes, Meta(max_length=2 * MOST_POINTS)]


class Series(Struct, frozen=True, omit_defaults=True):
    """Each point stands for `step` seconds. It is a stored format, and a wire format."""

    # Seconds since 1970. In a report, seconds after the attempt's end, or after now if it has not ended.
    start: Annotated[float, Meta(ge=-1e11, le=1e11)]
    step: Annotated[int, Meta(ge=1, le=2**40)]
    # Busy CPUs on average, and the most memory in GiB.
    cpus: Column
    mem: Column
    # Busy GPUs on average, and the most GiB on any one of them. Empty for a job that has none.
    gpus: Column = b""
    gpu_mem: Column = b""

    @property
    def points(self) -> int:
        return len(self.cpus) // 2


def pack(values: Sequence[float]) -> bytes:
    bounded = (value if math.isnan(value) else min(max(value, 0.0), _LARGEST) for value in values)
    return struct.pack(f"<{len(values)}e", *bounded)


def unpack(column: bytes, points: int) -> list[float]:
    held = min(points, len(column) // 2)
    return [*struct.unpack_from(f"<{held}e", column), *[math.nan] * (points - held)]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def merge(one: Series, other: Series) -> Series:
    """Of two hosts together. Before its start and after its end, a host adds nothing."""
    both = one, other
    start, step = min(one.start, other.start), max(one.step, other.step)

    def place(series: Series, point: int) -> int:
        return int((series.start - start + (point + 0.5) * series.step) // step)

    while (points := 1 + max(place(each, max(each.points - 1, 0)) for each in both)) > MOST_POINTS:
        step *= 2

    def column(
        name: str, over_time: Callable[[list[float]], float], over_hosts: Callable[[list[float]], float]
    ) -> bytes:
        if not any(getattr(each, name) for each in both):
            return b""
        by_host: list[list[float]] = [[0.0] for _ in range(points)]
        for each in (each for each in both if getattr(each, name)):
            found: dict[int, list[float]] = {}
            for point, value in enumerate(unpack(getattr(each, name), each.points)):
                found.setdefault(place(each, point), []).extend([] if math.isnan(value) else [value])
            for at, values in found.items():
                by_host[at].append(over_time(values) if values else math.nan)
        return pack([math.nan if any(map(math.isnan, at)) else over_hosts(at) for at in by_host])

    return Series(
        start,
        step,
        column("cpus", _mean, sum),
        column("mem", max, sum),
        column("gpus", _mean, sum),
        column("gpu_mem", max, max),
    )
