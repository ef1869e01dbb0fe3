"""The jobs that the scheduler may start: by class, and the classes in lanes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping

from rmgr.core.state.classes import Cap, ClassKey, Groups, JobClass, Standing
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.job import Job, Pool

# A class's standing and its queue's place among its jobs' queues, which together are its own.
Position = tuple[Standing, int]
Entry = tuple[Position, int, JobClass]
_LaneKey = tuple[str, str, str | None, tuple[tuple[Pool, ...], ...], bool]


def _lane_key(klass: JobClass) -> _LaneKey:
    pools = tuple(
        tuple(cap.pool for cap in shape.caps if cap.per_job or cap.per_slot) for shape in klass.shapes
    )
    return klass.queue.name, klass.user, klass.key.project, pools, klass.needs.whole_hosts


class Lane:
    """Classes of one queue, user and project that draw on the same limits.

    Whatever else changes, they keep their order. A full queue or a used-up limit blocks all of them alike.
    """

    __slots__ = ("caps", "entries", "furthest", "key", "private_pools", "queue", "reordered")

    def __init__(self, key: _LaneKey, klass: JobClass) -> None:
        self.key, self.queue, self.private_pools = key, klass.queue, klass.private_pools
        self.caps: list[Cap] = [
            cap for cap in klass.shapes[0].caps if all(cap.pool in pools for pools in key[3])
        ]
        self.entries: list[Entry] = []
        # `reordered` rises when a class comes in before the furthest position that the lane has had.
        self.furthest: Position | None = None
        self.reordered = 0

    def is_capped(self, pools: Mapping[Pool, int]) -> bool:
        return any(pools[cap.pool] >= cap.limit for cap in self.caps)


class Line:
    def __init__(self) -> None:
        self.classes: dict[ClassKey, JobClass] = {}
        self.class_of: dict[Job, JobClass] = {}
        # For a job with several queues, its classes in the others.
        self.also_in: dict[Job, list[JobClass]] = {}
        # How many of the classes any load vector may let start.
        self.watching_load = 0
        self._lanes: dict[_LaneKey, Lane] = {}
        self._filed: dict[JobClass, tuple[Lane, Entry]] = {}
        self._moved: dict[JobClass, None] = {}

    def open(self, klass: JobClass) -> None:
        self.classes[klass.key] = klass
        self.watching_load += klass.watches_load

    def add(self, klass: JobClass, job: Job, ticket: int) -> None:
        klass.add(job, ticket)
        self._moved[klass] = None

    def remove(self, klass: JobClass, job: Job) -> None:
        klass.remove(job)
        self._moved[klass] = None
        if not klass.size:
            del self.classes[klass.key]
            self.watching_load -= klass.watches_load
            if klass not in self._filed:
                del self._moved[klass]

    def compile(self, compiled: CompiledConfig, groups: Groups) -> None:
        for klass in self.classes.values():
            klass.compile(compiled, groups)
        self.watching_load = sum(klass.watches_load for klass in self.classes.values())
        self._lanes, self._filed, self._moved = {}, {}, dict.fromkeys(self.classes.values())

    def lane_of(self, klass: JobClass) -> Lane | None:
        filed = self._filed.get(klass)
        return filed[0] if filed else None

    def lanes(self) -> Iterable[Lane]:
        """They change only here, so that a pass can walk them while it starts jobs."""
        for klass in self._moved:
            self._file(klass)
        self._moved.clear()
        return self._lanes.values()

    def _file(self, klass: JobClass) -> None:
        position = (klass.standing(), klass.key.choice) if klass.size else None
        if filed := self._filed.get(klass):
            lane, entry = filed
            if entry[0] == position:
                return
            del lane.entries[bisect_left(lane.entries, entry[:2])], self._filed[klass]
        else:
            key = _lane_key(klass)
            lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(key, klass))
        if position:
            entry = (position, id(klass), klass)
            lane.entries.insert(bisect_left(lane.entries, entry[:2]), entry)
            if lane.furthest is None or position > lane.furthest:
                lane.furthest = position
            else:
                lane.reordered += 1
            self._filed[klass] = lane, entry
        elif not lane.entries:
            del self._lanes[lane.key]
