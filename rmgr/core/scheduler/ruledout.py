"""The classes of long lanes that a pass need not try: those that are too large for every open host, and those that
ask for at least as much as one of their family that has found no room. Within a pass, room only shrinks and holds
only grow.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from rmgr.core.scheduler.hold import BackfillHold
from rmgr.core.scheduler.memo import Memo
from rmgr.core.scheduler.room import Room
from rmgr.core.state.classes import ClassKey, JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.families import Family
from rmgr.core.state.hosts import Host
from rmgr.core.state.line import Lane
from rmgr.core.state.queues import Queue

# It is cheaper to try so few, and remember that they are stuck.
SHORT_LANE = 16
_FEW_FAMILIES = 16


class _Failure(NamedTuple):
    time: float
    mem: int
    # It had room, but for a hold.
    is_passing: bool


def open_hosts_of(state: State, queue: Queue) -> Iterator[Host]:
    if len(queue.hosts) < len(state.open_hosts):
        return (host for host in queue.hosts if host.rank is not None)
    return (host for host in state.open_hosts if host in queue.hosts)


class RuledOut:
    """Good for one turn of one pass."""

    def __init__(self, state: State, memo: Memo) -> None:
        self._state, self._memo = state, memo
        # A family's own, and those that it shares with the like families of other users.
        self._failures: dict[Family, tuple[list[_Failure], list[_Failure]]] = {}
        self._shared: defaultdict[ClassKey, list[_Failure]] = defaultdict(list)
        # For each queue, of its first open host.
        self._samples: dict[Queue, Room] = {}

    def _failure(self, klass: JobClass, from_time: float, is_passing: bool) -> _Failure:
        time, mem = klass.demand
        # Besides holds and limits, only reservations ask for how long.
        return _Failure(time if self._state.reservations else min(time, from_time), mem, is_passing)

    def _failures_of(self, family: Family) -> tuple[list[_Failure], list[_Failure]]:
        if family not in self._failures:
            state = self._state
            is_alone = state.reservations or family.key.user in state.hosts.sole_users
            self._failures[family] = [], [] if is_alone else self._shared[family.of_anyone]
            for klass in filter(self._memo.is_stuck, family.smallest()):
                self._add(family, self._failure(klass, 0.0, False), is_anyones=True)
        return self._failures[family]

    def _add(self, family: Family, failure: _Failure, is_anyones: bool) -> None:
        if not self._has_failed(family, failure.time, failure.mem):
            self._failures[family][is_anyones].append(failure)

    def _has_failed(self, family: Family, time: float, mem: float) -> bool:
        own, shared = self._failures_of(family)
        for failure in shared + own if own else shared:  # noqa: SIM110
            if failure.time <= time and failure.mem <= mem:
                return True
        return False

    def _lane_of(self, klass: JobClass) -> Lane | None:
        """If it is long."""
        lane = self._state.line.lane_of(klass)
        return lane if lane and len(lane.entries) > SHORT_LANE else None

    def _family_of(self, klass: JobClass) -> Family:
        lane = self._lane_of(klass)
        assert lane
        return lane.family_of[klass]

    def is_worth_it(self, klass: JobClass) -> bool:
        return self._lane_of(klass) is not None

    def smallest_like(self, klass: JobClass) -> list[JobClass]:
        return [other for other in self._family_of(klass).smallest() if other.size]

    def note_stuck(self, klass: JobClass) -> None:
        self._note(klass, self._failure(klass, 0.0, False), is_anyones=True)

    def note_passed_over(self, klass: JobClass, binding: list[BackfillHold]) -> None:
        held = {
            cap.pool
            for shape in klass.shapes
            for cap in shape.caps
            for hold in binding
            if cap.pool in hold.capped
        }
        is_by_time = any(pool[0] == "time" for pool in held)
        from_time = math.inf if is_by_time else max(hold.binds_from(self._state) for hold in binding)
        self._note(klass, self._failure(klass, from_time, True), is_anyones=not held)

    def _note(self, klass: JobClass, failure: _Failure, is_anyones: bool) -> None:
        self._add(self._family_of(klass), failure, is_anyones)
        rooms = self._memo.rooms
        # They may have shrunk.
        self._samples.pop(klass.queue, None)
        if (room := rooms.get(klass.queue.name)) and room.version != self._state.changes.version:
            del rooms[klass.queue.name]

    def has(self, klass: JobClass) -> bool:
        if not (lane := self._lane_of(klass)):
            return False
        room = self._room_for(klass)
        return bool(room and not room.admits(klass.least_size)) or self._has_failed(
            lane.family_of[klass], *klass.demand
        )

    def is_only_for_now(self, klass: JobClass) -> bool:
        """It may be ruled out although there is room for it."""
        lane, (time, mem) = self._lane_of(klass), klass.demand
        failures = chain(*self._failures_of(lane.family_of[klass])) if lane else ()
        return any(it.is_passing and it.time <= time and it.mem <= mem for it in failures)

    def has_all(self, lane: Lane) -> bool:
        """As far as can be told at a glance."""
        if (room := self._memo.rooms.get(lane.queue.name)) and not room.admits_any(lane):
            return True
        return (
            len(lane.entries) > SHORT_LANE
            and len(lane.families) <= _FEW_FAMILIES
            and all(self._has_failed(family, *family.least()) for family in lane.families.values())
        )

    def first_other(self, lane: Lane, positions: range) -> int:
        """The first of those positions whose class is not ruled out, or their end."""
        room = self._memo.rooms.get(lane.queue.name)
        for at in () if self.has_all(lane) else positions:
            klass = lane.entries[at][2]
            if not self._has_failed(lane.family_of[klass], *klass.demand) and (
                not room or room.admits(klass.least_size)
            ):
                return at
        return positions.stop

    def _room_for(self, klass: JobClass) -> Room | None:
        """Its queue's. That takes a look at every open host, so not while the first has room for the class."""
        queue, rooms, state = klass.queue, self._memo.rooms, self._state
        if queue.name not in rooms and not queue.config.preempts:
            if queue not in self._samples:
                self._samples[queue] = Room(islice(open_hosts_of(state, queue), 1), 0)
            if not self._samples[queue].admits(klass.least_size):
                rooms[queue.name] = Room(open_hosts_of(state, queue), state.changes.version)
        return rooms.get(queue.name)
