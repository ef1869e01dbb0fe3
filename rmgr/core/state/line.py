"""The jobs that the scheduler may start: by class, and the classes in lanes."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from operator import itemgetter
from typing import TypeVar

from rmgr.core.state.classes import Cap, ClassKey, Groups, JobClass, Standing
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.families import Family, family_key
from rmgr.core.state.job import Job, Pool

K = TypeVar("K")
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

    __slots__ = (
        "caps", "draws", "entries", "families", "family_of", "furthest", "is_current", "key", "loose_up_to", "mems",
        "private_pools", "queue", "reordered",
    )  # fmt: skip

    def __init__(self, key: _LaneKey, klass: JobClass) -> None:
        self.key, self.queue, self.private_pools = key, klass.queue, klass.private_pools
        self.caps: list[Cap] = [
            cap for cap in klass.shapes[0].caps if all(cap.pool in pools for pools in key[3])
        ]
        self.entries: list[Entry] = []
        # Else its classes are leaving it, as they are compiled again.
        self.is_current = True
        self.families: dict[ClassKey, Family] = {}
        self.family_of: dict[JobClass, Family] = {}
        # In rising order: the memory of its classes, by their slots and GPUs, and what they draw from private pools.
        self.mems: dict[tuple[int, int], list[float]] = {}
        self.draws: dict[Pool, list[float]] = {}
        # By private pool: how much of it can be in use before some class has too little left, and others may not.
        self.loose_up_to: dict[Pool, float] = {}
        # `reordered` rises when a class comes in before the furthest position that the lane has had.
        self.furthest: Position | None = None
        self.reordered = 0

    def is_capped(self, pools: Mapping[Pool, int]) -> bool:
        return bool(self.caps) and any(pools[cap.pool] >= cap.limit for cap in self.caps)

    def count(self, klass: JobClass, is_in: bool) -> None:
        if is_in:
            key = family_key(klass)
            self.family_of[klass] = self.families.get(key) or self.families.setdefault(
                key, Family(key, klass)
            )
        family = self.family_of[klass] if is_in else self.family_of.pop(klass)
        family.count(klass, is_in)
        if not family:
            del self.families[family.key]
        _count(self.mems, klass.least_size[:2], klass.least_size.mem, is_in)
        if not self.private_pools:
            return
        for shape in klass.shapes:
            for cap in shape.caps:
                if cap.pool in self.private_pools:
                    _count(self.draws, cap.pool, cap.per_job + cap.per_slot * shape.least, is_in)
        largest = ((cap, draws[-1]) for cap in self.caps if (draws := self.draws.get(cap.pool)))
        self.loose_up_to = {cap.pool: cap.limit - most for cap, most in largest if most > 1}


def _count(table: dict[K, list[float]], key: K, amount: float, is_in: bool) -> None:
    amounts = table.setdefault(key, [])
    if is_in:
        insort(amounts, amount)
    else:
        del amounts[bisect_right(amounts, amount) - 1]
        if not amounts:
            del table[key]


class Line:
    def __init__(self) -> None:
        self.classes: dict[ClassKey, JobClass] = {}
        self.class_of: dict[Job, JobClass] = {}
        # For a job with several queues, its classes in the others.
        self.also_in: dict[Job, list[JobClass]] = {}
        # How many of the classes any load vector may let start.
        self.watching_load = 0
        # Those of them that are in no current lane have yet to be compiled again. No job starts until there are none.
        self.outdated: deque[JobClass] = deque()
        self._compile: Callable[[JobClass], None]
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

    def outdate(self, compiled: CompiledConfig, groups: Groups, users: Container[str] | None = None) -> None:
        """The classes of those users, or all. `catch_up` compiles them again."""
        self._compile = lambda klass: klass.compile(compiled, groups)
        self.outdated += [
            klass
            for klass in self._moved
            if klass not in self._filed and (users is None or klass.user in users)
        ]
        for key in [key for key in self._lanes if users is None or key[1] in users]:
            lane = self._lanes.pop(key)
            lane.is_current = False
            self.outdated += map(itemgetter(2), lane.entries)

    def catch_up(self, count: int) -> None:
        for _ in range(min(count, len(self.outdated))):
            self._update(self.outdated.popleft())

    def _update(self, klass: JobClass) -> None:
        if klass.size and not self.lane_of(klass):
            # One by one, since even to free the old lanes takes time.
            self._unfile(klass)
            self.watching_load -= klass.watches_load
            self._compile(klass)
            self.watching_load += klass.watches_load
            self._file(klass)

    def lane_of(self, klass: JobClass) -> Lane | None:
        filed = self._filed.get(klass)
        return filed[0] if filed and filed[0].is_current else None

    def lanes(self) -> Iterable[Lane]:
        """They change only here, so that a pass can walk them while it starts jobs."""
        for klass in self.outdated:
            self._update(klass)
        for klass in self._moved:
            self._file(klass)
        self._moved.clear()
        return self._lanes.values()

    def _file(self, klass: JobClass) -> None:
        if not klass.size:
            self._unfile(klass)
            return
        position = klass.standing(), klass.key.choice
        if filed := self._filed.get(klass):
            lane, entry = filed
            if entry[0] == position:
                return
            del lane.entries[bisect_left(lane.entries, entry[:2])]
        else:
            key = _lane_key(klass)
            lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(key, klass))
            lane.count(klass, True)
        entry = (position, id(klass), klass)
        lane.entries.insert(bisect_left(lane.entries, entry[:2]), entry)
        if lane.furthest is None or position > lane.furthest:
            lane.furthest = position
        else:
            lane.reordered += 1
        self._filed[klass] = lane, entry

    def _unfile(self, klass: JobClass) -> None:
        if filed := self._filed.pop(klass, None):
            lane, entry = filed
            del lane.entries[bisect_left(lane.entries, entry[:2])]
            lane.count(klass, False)
            if not lane.entries and lane.is_current:
                del self._lanes[lane.key]
