"""EASY backfill: reserves the earliest start that running jobs allow for the first blocked job of a queue.

A later job may use what is reserved only if its time limit ends it before that start. Where the start
waits for a job with no limit, no later job may, so the wait is over once those now running have ended.
Suspended and unknown jobs are not on the timeline, so nothing that they hold is reserved.

A job waits for a reservation's beginning or end only where that lets it start sooner. Hosts that are reserved in
between are not held, since whatever starts there now has to leave, or is what the reservation is for.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from operator import itemgetter

from rmgr.core.scheduler import calendar
from rmgr.core.scheduler.allocate import lay_out, part_on, usable_slots
from rmgr.core.scheduler.fit import (
    Free,
    capacity,
    hosts_within,
    lasting_load_room,
    obstacle,
    slots_on,
    slots_within,
    whole_hosts_over,
)
from rmgr.core.scheduler.hold import BackfillHold
from rmgr.core.scheduler.place import open_hosts
from rmgr.core.state.classes import JobClass, Shape
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.work import Work
from rmgr.model.records import Part

# An entry of the timeline, with the parts that the job had.
# With no job, it is the beginning or the end of a reservation.
_Ending = tuple[float, int, Job | None, tuple[Part, ...]]


def reserve(
    state: State, klass: JobClass, supposing: Mapping[Job, float] | None = None
) -> Work[BackfillHold | None]:
    """None where the end of every running job would not be enough. `supposing` gives some jobs other ends."""
    # A job on one host that lacks only room there needs some job to end, unless one just has.
    lacks_room = all(shape.rule == "pe_slots" and not shape.caps for shape in klass.shapes)
    hosts = [host for host in state.changes.improved_hosts if host.rank is not None]
    if not lacks_room or klass.queue.config.load_balance:
        hosts = list(open_hosts(state, klass) if klass.has_few_hosts() else state.open_hosts)
    job, endings, found = klass.first(), _endings(state, 0), []
    if supposing:
        endings = [ending for ending in endings if ending[2] not in supposing]
        endings += [(at, 0, other, other.record.parts) for other, at in supposing.items()]
        endings.sort(key=itemgetter(0, 1))
    ways = [(shape, False) for shape in klass.shapes]
    ways += [(shape, True) for shape in klass.shapes if state.reservations]
    for look_ahead in [_LookAhead(state, klass, *way) for way in ways]:
        if hold := (yield from look_ahead.run(job, hosts, endings)):
            found.append(hold)
    # Jobs with no time limit may end long before a reservation does, so the hosts that they have stay held.
    if any(hold.keeps_anything() and hold.start == math.inf for hold in found):
        found = [hold for hold in found if hold.keeps_anything()]
    return min(found, key=lambda hold: hold.start, default=None)


def _endings(state: State, after_serial: int) -> list[_Ending]:
    return [
        (at, serial, job, job.record.parts) for at, serial, job in state.timeline if serial > after_serial
    ]


def _with_reservations(state: State, endings: list[_Ending]) -> list[_Ending]:
    now, merged = state.now, list[_Ending]()
    for at, serial, job, parts in endings:
        for reservation in (
            it for part in parts if (host := state.hosts.exactly(part.host)) for it in host.reservations
        ):
            if job and job.record.rerunnable and calendar.is_in_the_way(state, job, reservation):
                at = min(at, now.to_mono(reservation.begins))
        merged.append((at, serial, job, parts))
    # Just after, or the way through the monotonic clock could round it to just before.
    edges = (wall for it in state.reservations.values() for wall in (it.begins, it.ends) if wall > now.wall)
    merged += [(now.to_mono(wall) + 1e-3, 0, None, ()) for wall in edges]
    return sorted(merged, key=itemgetter(0, 1))


class _LookAhead:
    """Ends the running jobs one by one, on paper, until the class fits."""

    def __init__(self, state: State, klass: JobClass, shape: Shape, waits_for_reservations: bool) -> None:
        self.state, self.klass, self.shape = state, klass, shape
        self.waits = waits_for_reservations
        self.now = state.now
        self.reservations = list(state.reservations.values())
        self.own = calendar.named_by(state, klass)
        # Those that would keep the job off their hosts, at the time that has been reached.
        self.barring = {it for it in self.reservations if calendar.bars(state, it, klass, state.now.wall)}
        self.too_early = self.own is not None and state.now.wall < self.own.begins
        self.one_host = shape.rule == "pe_slots"
        self.pools = Counter({cap.pool: state.pools[cap.pool] for cap in shape.caps})
        self.pools_serial = state.serial()
        self.free: dict[Host, Free | None] = {}
        # The parts that each host had when `free` was taken from it.
        self.held: dict[Host, dict[str, Part]] = {}
        self.offers: dict[Host, int] = {}
        # The best offer for a job on one host, and else the sum.
        self.slots = 0

    def _look_at(self, host: Host, ended: Job | None, part: Part | None) -> None:
        if host not in self.free:
            elsewhere = self.own is not None and self.own not in host.reservations
            is_out = elsewhere or obstacle(self.state, self.klass, host, with_reservations=False)
            self.free[host] = None if is_out else Free(host, self.klass)
            self.held[host] = dict(host.parts)
        if free := self.free[host]:
            # One that had really ended by the first look at its host is counted already.
            if ended and part and self.held[host].get(ended.id) is part:
                free.give_back(ended, self.held[host].pop(ended.id))
            offer = (
                capacity(self.klass, free, self.one_host) if self.barring.isdisjoint(host.reservations) else 0
            )
            if self.klass.queue.config.load_balance:
                offer = min(offer, lasting_load_room(host))
            offer = usable_slots(self.shape.rule, offer)
            self.slots = (
                max(self.slots, offer) if self.one_host else self.slots + offer - self.offers.get(host, 0)
            )
            self.offers[host] = offer

    def _reach(self, mono: float) -> Work[None]:
        """Brings reservations up to that time."""
        state, wall = self.state, self.now.to_wall(mono)
        if self.waits:
            barring = {it for it in self.reservations if calendar.bars(state, it, self.klass, wall)}
            self.too_early = self.own is not None and wall < self.own.begins
        else:
            soon = (
                it for it in self.reservations if calendar.bars(state, it, self.klass, min(wall, it.begins))
            )
            barring = self.barring.union(soon)
        changed, self.barring = barring ^ self.barring, barring
        for reservation in filter(changed.__contains__, self.reservations):
            for name in reservation.record.hosts:
                if host := state.hosts.exactly(name):
                    self._look_at(host, None, None)
                yield
        if changed and self.one_host:
            self.slots = max(self.offers.values(), default=0)

    def _most(self) -> int:
        most = slots_within(self.shape.caps, self.pools, self.shape.least, self.klass.most_slots)
        if self.too_early or not isinstance(most, int):
            return 0
        most_hosts = hosts_within(self.klass, self.pools)
        if most_hosts is None or self.one_host or self.slots < self.shape.least:
            return min(most, self.slots)
        return min(most, slots_on(self.offers.values(), most_hosts, self.shape.fewest_hosts))

    def run(self, first: Job, hosts: list[Host], endings: list[_Ending]) -> Work[BackfillHold | None]:
        state, wanted = self.state, self.shape.urgency
        start, counted = state.now.mono, self.pools_serial
        if self.waits:
            endings = _with_reservations(state, endings)
            hosts = list(state.open_hosts)
        for host in hosts:
            self._look_at(host, None, None)
            yield
        while endings:
            for ends_at, serial, job, parts in endings:
                # All that end at the same known moment count, since they leave more over for others.
                if (ends_at > start or ends_at == math.inf) and self._most() >= wanted:
                    break
                start = max(start, ends_at)
                if self.reservations and start < math.inf:
                    yield from self._reach(start)
                for part in parts:
                    if host_of_part := state.hosts.exactly(part.host):
                        self._look_at(host_of_part, job, part)
                if job and self.pools and serial < self.pools_serial:
                    self.pools.subtract({pool: n for pool, n in job.draws if pool in self.pools})
                yield
            # Those that have started between its turns.
            endings, counted = _endings(state, counted) if self._most() < wanted else [], state.serial()
        return (yield from self._make_hold(first, start, min(self._most(), wanted)))

    def _make_hold(self, first: Job, start: float, slots: int) -> Work[BackfillHold | None]:
        klass, rule = self.klass, self.shape.rule
        if slots < self.shape.least:
            return None
        most = -(-slots // rule) * rule if isinstance(rule, int) else slots
        layout = lay_out(rule, self.offers.items(), klass.needs.slots, most, hosts_within(klass, self.pools))
        if layout is None or whole_hosts_over(klass, self.shape, dict(layout), self.pools):
            return None
        spare, wall = {}, self.now.to_wall(start)
        for host, taken in layout:
            if self.waits and any(it.begins <= wall for it in host.reservations):
                continue
            free = self.free[host]
            assert free
            # The GPUs that have yet to come free first, which leaves those that are free now to other jobs.
            free.take(klass.needs, part_on(klass, host, taken, slots, free, [host.gpus_used]))
            spare[host] = free
            yield
        for cap in self.shape.caps:
            per_job = dict(klass.host_caps).get(cap, 0) * len(layout) or cap.per_job
            self.pools[cap.pool] += math.ceil(per_job + cap.per_slot * slots)
        return BackfillHold(first, start, spare, self.pools, {cap.pool for cap in self.shape.caps if spare})
