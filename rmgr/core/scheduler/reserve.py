"""EASY backfill: the first blocked job of a queue is promised the earliest start that running jobs allow.

A later job may use what is promised only if its time limit ends it before that start. Where the start
waits for a job with no limit, no later job may, so the wait is over once those now running have ended.
Suspended and unknown jobs are not on the timeline, so nothing is promised that they hold.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from rmgr.core import ledger
from rmgr.core.classes import JobClass, Pool, Shape
from rmgr.core.hosts import Host
from rmgr.core.jobs import Job
from rmgr.core.scheduler.allocate import lay_out, part_on, usable_slots
from rmgr.core.scheduler.fit import Free, capacity, hosts_within, lasting_load_room, obstacle, slots_within
from rmgr.core.state import State


class Reservation:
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

    def binds(self, state: State, klass: JobClass) -> bool:
        if not state.plan.cluster.backfill or klass.needs.time is None or self.start == math.inf:
            return True
        return state.now.mono + klass.needs.time > self.start

    def give_away(self, job: Job) -> None:
        """That job has started, and will still be running then."""
        for part in job.record.parts:
            for free in self.spare.values():
                if free.host.name == part.host:
                    free.take(job.record.needs, part)
        for pool, amount in job.draws:
            self.pools[pool] += amount


def reserve(state: State, klass: JobClass, open_hosts: Iterable[Host]) -> Reservation | None:
    """None where the end of every running job would not be enough."""
    # A job on one host that lacks only room there needs some job to end.
    lacks_room = all(shape.rule == "pe_slots" and not shape.caps for shape in klass.shapes)
    hosts = [] if lacks_room and not klass.queue.config.load_balance else list(open_hosts)
    found = [r for shape in klass.shapes if (r := _LookAhead(state, klass, shape, hosts).run())]
    return min(found, key=lambda reservation: reservation.start, default=None)


class _LookAhead:
    """Ends the running jobs one by one, on paper, until the class fits."""

    def __init__(self, state: State, klass: JobClass, shape: Shape, open_hosts: list[Host]) -> None:
        self.state, self.klass, self.shape = state, klass, shape
        self.one_host = shape.rule == "pe_slots"
        self.pools = Counter({cap.pool: state.pools[cap.pool] for cap in shape.caps})
        self.free: dict[Host, Free | None] = {}
        self.offers: dict[Host, int] = {}
        # The best offer for a job on one host, and else the sum.
        self.slots = 0
        for host in open_hosts:
            self._look_at(host, None)

    def _look_at(self, host: Host, ended: Job | None) -> None:
        if host not in self.free:
            self.free[host] = None if obstacle(self.state, self.klass, host) else Free(host, self.klass)
        if free := self.free[host]:
            if ended:
                free.give_back(ended)
            offer = capacity(self.klass, free, self.one_host)
            if self.klass.queue.config.load_balance:
                offer = min(offer, lasting_load_room(host))
            offer = usable_slots(self.shape.rule, offer)
            self.slots = (
                max(self.slots, offer) if self.one_host else self.slots + offer - self.offers.get(host, 0)
            )
            self.offers[host] = offer

    def _most(self) -> int:
        most = slots_within(self.shape.caps, self.pools, self.shape.least, self.klass.most_slots)
        return min(most, self.slots) if isinstance(most, int) else 0

    def run(self) -> Reservation | None:
        state, wanted = self.state, self.shape.urgency
        start = state.now.mono
        for ends_at, _, job in state.timeline:
            # All that end at the same known moment count, since they leave more over for others.
            if (ends_at > start or ends_at == math.inf) and self._most() >= wanted:
                break
            start = max(start, ends_at)
            for host, _ in ledger.hosts_of(state, job):
                self._look_at(host, job)
            if self.pools:
                self.pools.subtract({pool: n for pool, n in job.draws if pool in self.pools})
        return self._promise(start, min(self._most(), wanted))

    def _promise(self, start: float, slots: int) -> Reservation | None:
        klass, rule = self.klass, self.shape.rule
        if slots < self.shape.least:
            return None
        most = -(-slots // rule) * rule if isinstance(rule, int) else slots
        layout = lay_out(rule, self.offers.items(), klass.needs.slots, most, hosts_within(klass, self.pools))
        if layout is None:
            return None
        spare = {}
        for host, taken in layout:
            free = self.free[host]
            assert free
            free.take(klass.needs, part_on(klass, host, taken, slots, free))
            spare[host] = free
        for cap in self.shape.caps:
            self.pools[cap.pool] += math.ceil(cap.per_job + cap.per_slot * slots)
        return Reservation(klass.first(), start, spare, self.pools, {cap.pool for cap in self.shape.caps})
