"""Building the core from the store, so that no one job's record can keep the master from serving."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from rmgr.core.cluster import Cluster
from rmgr.core.ops.restore import Snapshot
from rmgr.model.errors import Refusal
from rmgr.store.batch import encode_effects
from rmgr.system.daemon import system_now


def load_cluster(load: Callable[[], Snapshot], build: Callable[[Snapshot], Cluster], wary: bool) -> Cluster:
    """`wary`, after a fault, also tries the first pass. The core changes what it is given, so each try loads anew."""
    problems: dict[str, str] = {}

    def snapshot(most: int | None = None) -> Snapshot:
        loaded = load()
        loaded.jobs = [job for job in loaded.jobs if job.id not in problems][:most]
        loaded.problems += problems.values()
        return loaded

    def fault(most: int | None = None) -> Exception | None:
        loaded = snapshot(most)
        try:
            encode_effects(build(loaded).settle(system_now()))
        except Exception as error:
            if isinstance(error, Refusal) and error.code == "invalid_config":
                raise
            return error
        return None

    if not wary:
        loaded = snapshot()
        try:
            return build(loaded)
        except Exception:
            del loaded
    while error := fault():
        jobs = snapshot().jobs
        count = bisect.bisect_left(range(len(jobs)), True, key=lambda most: fault(most) is not None)
        if count == 0:
            raise error
        id = jobs[count - 1].id
        problems[id] = f"job {id} is passed over: its record makes no sense ({fault(count)!r})"
    return build(snapshot())
