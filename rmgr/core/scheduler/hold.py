"""What backfill keeps free for a blocked job."""

from __future__ import annotations

import math
from collections import Counter

from rmgr.core.jobs import ledger
from rmgr.core.scheduler.fit import Free, capacity, slots_within
from rmgr.core.state.classes import Cap, JobClass, Shape
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job, Pool


def spare_slots(state: State, klass: JobClass, spare: Free, one_host: bool) -> int:
    """What a later job may take of a host that is held. Without backfill, that is nothing."""
    return capacity(klass, spare, one_host) if state.compiled.cluster.backfill else 0


class BackfillHold:
    def __init__(
        self, job: Job, start: float, spare: dict[Host, Free], pools: Counter[Pool], capped: set[Pool]
    ) -> None:
        self.job = job
        # On the monotonic clock; infinite where it is not known.
        self.start = start
        # What would be left over, and in use, once the job has started.
        self.spare = spare
        self.pools = pools
        self.capped = capped

    def of_pool(self, pool: Pool) -> BackfillHold:
        """The same, keeping nothing but its part of that limit."""
        return BackfillHold(self.job, self.start, {}, self.pools.copy(), self.capped & {pool})

    def keeps_anything(self) -> bool:
        return bool(self.spare or self.capped)

    def _binds_any_time(self, state: State) -> bool:
        return not state.compiled.cluster.backfill or self.start == math.inf

    def binds(self, state: State, klass: JobClass) -> bool:
        if not self.spare and not any(cap.pool in self.capped for it in klass.shapes for cap in it.caps):
            return False
        if klass.needs.time is None or self._binds_any_time(state):
            return True
        return state.now.mono + klass.needs.time > self.start

    def binds_from(self, state: State) -> float:
        """The least time limit of the jobs that it binds."""
        return 0.0 if self._binds_any_time(state) else max(self.start - state.now.mono + 0.001, 0.0)

    def slots_left(self, klass: JobClass, shape: Shape) -> int | Cap:
        """The most that the limits leave to a later job, or the one that leaves it too few."""
        reserved = tuple(cap for cap in shape.caps if cap.pool in self.capped)
        return slots_within(reserved, self.pools, shape.least, klass.most_slots)

    def leaves_room_for(self, klass: JobClass) -> bool:
        return any(isinstance(self.slots_left(klass, shape), int) for shape in klass.shapes)

    def leaves_room_on(self, host: Host) -> bool:
        return host not in self.spare or self.spare[host].slots > 0

    def give_away(self, state: State, job: Job) -> None:
        """That job has started, and will still be running then."""
        for host, part in ledger.hosts_of(state, job):
            if free := self.spare.get(host):
                free.take(job.record.needs, part)
        for pool, amount in job.draws:
            self.pools[pool] += amount
