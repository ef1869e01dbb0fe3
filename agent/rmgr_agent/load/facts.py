"""What does not change about this host."""

from __future__ import annotations

import os

from rmgr.model.indices import Fact


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def static_facts() -> dict[str, Fact]:
    system = os.uname()
    return {
        "ncpus": len(usable_cpus()),
        "physmem": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "arch": system.machine,
        "os": system.sysname.lower(),
    }
