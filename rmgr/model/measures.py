"""What agents measure of an attempt besides its CPU time and peak memory. None is unknown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import mul
from typing import Annotated, Any

from msgspec import Meta, Struct

_Share = Annotated[float, Meta(ge=0, le=1)]


class Measures(Struct, frozen=True, omit_defaults=True):
    """Of one host, or of all of an attempt's. It is a stored format, and a wire format."""

    # The share of its run time in which its memory was sampled every few seconds.
    watched: _Share = 0.0
    # The most CPUs that it kept busy between two samples.
    peak_cpus: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    # The mean over its GPUs, and over the time in which it was not suspended.
    gpu_use: _Share | None = None
    # Of the fullest GPU.
    peak_gpu_mem: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    # The most GPUs of one host on which it ever had a process.
    gpus_opened: Annotated[int, Meta(ge=0, le=1024)] | None = None


def combine(of_hosts: Sequence[tuple[Measures | None, int]]) -> Measures | None:
    """Each comes with its host's number of GPUs. A figure that one host lacks is unknown for the whole."""
    known = [(each, gpus) for each, gpus in of_hosts if each]
    if len(known) < len(of_hosts) or not known:
        return None
    if len(known) == 1:
        return known[0][0]
    counts = [gpus for _, gpus in known if gpus]

    def over(name: str, join: Callable[[list[Any]], Any]) -> Any:
        values = [getattr(each, name) for each, gpus in known if gpus or "gpu" not in name]
        return None if None in values or not values else join(values)

    return Measures(
        watched=over("watched", min),
        peak_cpus=over("peak_cpus", lambda peaks: min(sum(peaks), 1e9)),
        gpu_use=over("gpu_use", lambda uses: round(sum(map(mul, uses, counts)) / sum(counts), 3)),
        peak_gpu_mem=over("peak_gpu_mem", max),
        gpus_opened=over("gpus_opened", max),
    )


def cpu_use(cpu_seconds: float, peak_mem: int, run_seconds: float, slots: int) -> float | None:
    """The share of its slots' time that it used. With no memory either, it has never been measured."""
    measured = (cpu_seconds or peak_mem) and run_seconds and slots
    return round(cpu_seconds / (run_seconds * slots), 3) if measured else None
