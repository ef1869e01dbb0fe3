"""The built-in load indices and static facts."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Unit = Literal["number", "bytes", "seconds", "share"]
# What a name in an expression stands for.
Kind = Literal["number", "bytes", "seconds", "share", "text", "boolean"]
Fact = float | str | bool


class Index(Struct, frozen=True):
    name: str
    unit: Unit = "number"
    worse: Literal["higher", "lower"] = "higher"
    driven_by_jobs: bool = False
    paced: bool = True
    required: bool = False
    shared: bool = False


def _of_people(name: str, unit: Unit, worse: Literal["higher", "lower"] = "higher") -> Index:
    return Index(name, unit, worse, paced=False)


def _of_jobs(name: str, unit: Unit, worse: Literal["higher", "lower"] = "higher") -> Index:
    return Index(name, unit, worse, driven_by_jobs=True)


# In the order in which stop thresholds are tested.
BUILT_IN_INDICES = {
    index.name: index
    for index in (
        _of_people("it", "seconds", "lower"),
        _of_people("ls", "number"),
        _of_people("ut_other", "share"),
        _of_people("gpu_other", "share"),
        _of_jobs("ut", "share"),
        _of_jobs("pg", "number"),
        _of_jobs("io", "bytes"),
        _of_jobs("mem", "bytes", "lower"),
        _of_jobs("swp", "bytes", "lower"),
        _of_jobs("tmp", "bytes", "lower"),
        _of_jobs("r15s", "number"),
        _of_jobs("r1m", "number"),
        _of_jobs("r15m", "number"),
        _of_jobs("psi_cpu", "share"),
        _of_jobs("psi_mem", "share"),
        _of_jobs("psi_io", "share"),
        _of_jobs("gpu_ut", "share"),
        _of_jobs("gpu_mem", "bytes", "lower"),
    )
}

# A suspended job still holds these, so it can keep them low by itself.
HELD_BY_SUSPENDED_JOBS = frozenset({"mem", "swp", "tmp", "gpu_mem"})

BUILT_IN_FACTS: dict[str, Kind] = {
    "name": "text",
    "arch": "text",
    "os": "text",
    "ncpus": "number",
    "ngpus": "number",
    "physmem": "bytes",
}
