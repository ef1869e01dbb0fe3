"""The classes that a pass tries, in order. It never comes to those that are sure to find no room.

These are the lanes of a full queue, the stuck front of any lane, and those that are `RuledOut`. They are set aside,
since the first of them that can hold hosts still does, but that is asked only once a later job has found room.

A private pool is `tight` while what is left of it is too little for some class. That class then holds it against
the later ones of its user or project, so their lanes are walked until it does.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from rmgr.core.scheduler.memo import Memo
from rmgr.core.scheduler.ranking import Rank, Ranking
from rmgr.core.scheduler.ruledout import RuledOut, open_hosts_of
from rmgr.core.state.classes import Cap, JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Pool
from rmgr.core.state.line import Lane
from rmgr.core.state.queues import Queue

# A class, and the positions in its lane that come after it. With no lane, it has been tried and is blocked.
_Next = tuple[Rank, int, JobClass, Lane | None, range]
_NO_MORE = range(0)


class Walk:
    """Good for one turn of one pass."""

    def __init__(self, state: State, memo: Memo, ruled_out: RuledOut) -> None:
        self._state, self._ruled_out, self._ranking, self._serials = state, ruled_out, Ranking(state), count()
        self._ahead: list[_Next] = []
        self._aside: defaultdict[Queue, list[_Next]] = defaultdict(list)
        # Those that wait for a limit of their own user or project, by its pool.
        self.limited: defaultdict[Pool, list[_Next]] = defaultdict(list)
        self._current: _Next | None = None
        # Of the current class's lane.
        self._rest = _NO_MORE
        self._held: set[Pool] = set()
        # For each queue, a host that had a free slot, or None once it has none.
        self._open_host: dict[Queue, Host | None] = {}
        self._queues_of: defaultdict[Pool, set[Queue]] = defaultdict(set)
        lanes = [
            lane for lane in self._ranking.lanes if not (lane.queue.paused or lane.is_capped(state.pools))
        ]
        # By private pool: how much of it may be in use before it is tight.
        self._loose_up_to: dict[Pool, float] = {}
        for lane in lanes:
            for pool, most in lane.loose_up_to.items():
                self._loose_up_to[pool] = min(self._loose_up_to.get(pool, most), most)
        self._tight = {pool for pool, most in self._loose_up_to.items() if state.pools[pool] > most}
        for lane in lanes if self._tight else ():
            for pool in lane.private_pools:
                self._queues_of[pool].add(lane.queue)
        for lane in lanes:
            stuck = 0
            if not self._is_tight(lane):
                stuck = len(lane.entries) if ruled_out.has_all(lane) else memo.count_stuck(lane)
            if stuck:
                self._push(self._aside[lane.queue], lane, range(stuck))
            if stuck < len(lane.entries):
                self._push(self._ahead, lane, range(stuck, len(lane.entries)))

    def _is_tight(self, lane: Lane) -> bool:
        return bool(self._tight) and not self._tight.isdisjoint(lane.private_pools)

    def _push(self, heap: list[_Next], lane: Lane, positions: range) -> None:
        for at in positions:
            if (klass := lane.entries[at][2]).size:
                rest = range(at + 1, positions.stop)
                heapq.heappush(heap, (self._ranking.rank(klass), next(self._serials), klass, lane, rest))
                return

    def next(self, shares_have_changed: bool) -> JobClass | None:
        ahead, pools = self._ahead, self._state.pools
        if self._current and self._current[3]:
            self._push(ahead, self._current[3], self._rest)
        self._rest = _NO_MORE
        while ahead:
            was, serial, klass, lane, rest = entry = heapq.heappop(ahead)
            assert lane
            if lane.caps and lane.is_capped(pools):
                continue
            if shares_have_changed and ahead and (now := self._ranking.rank(klass)) > was:
                heapq.heappush(ahead, (now, serial, klass, lane, rest))
            elif self.is_full(lane.queue) and all(
                len(self._queues_of[pool]) == 1 for pool in lane.private_pools if pool in self._tight
            ):
                heapq.heappush(self._aside[lane.queue], entry)
            elif not self._is_tight(lane) and self._ruled_out.has(klass):
                fits = self._ruled_out.first_other(lane, rest)
                heapq.heappush(self._aside[lane.queue], (was, serial, klass, lane, range(rest.start, fits)))
                self._push(ahead, lane, range(fits, rest.stop))
            else:
                self._current, self._rest = entry, rest
                return klass
        return None

    def has_tightened(self, klass: JobClass) -> bool:
        """By a start from that class, after which some that were set aside must be walked after all."""
        return bool(klass.private_pools) and any(
            self._loose_up_to.get(cap.pool, cap.limit) < self._state.pools[cap.pool] < cap.limit
            for cap in klass.shapes[0].caps
            if cap.pool not in self._tight and cap.pool not in self._held
        )

    def note_held(self, pool: Pool) -> None:
        """No later class has a claim on it."""
        self._tight.discard(pool)
        self._held.add(pool)

    def wait_for_limit(self, klass: JobClass, cap: Cap) -> None:
        """It waits for a private one. So does the rest of the current class's lane, if none of that asks for less."""
        assert self._current
        rank, _, current, lane, _ = self._current
        rest = _NO_MORE
        if klass is not current:
            rank = min(rank, self._ranking.rank(klass))
        elif lane and lane.draws.get(cap.pool, [0])[0] > cap.limit - self._state.pools[cap.pool]:
            rest, self._rest = self._rest, _NO_MORE
        heapq.heappush(self.limited[cap.pool], (rank, next(self._serials), klass, lane, rest))

    def earlier_limited(self, pool: Pool) -> Iterator[JobClass]:
        """Takes those that wait for it and stand before the current class."""
        return (klass for klass, _ in self._take_earlier(self.limited.get(pool, [])))

    def is_alone(self) -> bool:
        """The current class has no other before or behind it."""
        return not (self._rest or self._ahead or self._aside)

    def try_again(self) -> None:
        """The current class has a new first job."""
        assert self._current
        was, serial, klass, lane, _ = self._current
        self._ranking.moved_on(klass)
        rank = was if self.is_alone() else self._ranking.rank(klass)
        heapq.heappush(self._ahead, (rank, serial, klass, lane, _NO_MORE))

    def set_aside(self) -> None:
        """The current class is blocked."""
        assert self._current
        rank, serial, klass, _, _ = self._current
        heapq.heappush(self._aside[klass.queue], (rank, serial, klass, None, _NO_MORE))

    def queues_set_aside(self) -> list[Queue]:
        return [queue for queue, heap in self._aside.items() if heap]

    def earlier(self, queue: Queue) -> Iterator[tuple[JobClass, bool]]:
        """Takes those set aside that stand before the current class, each with whether it was tried."""
        return self._take_earlier(self._aside[queue])

    def _take_earlier(self, heap: list[_Next]) -> Iterator[tuple[JobClass, bool]]:
        assert self._current
        while heap and heap[0][0] <= self._current[0]:
            _, _, klass, lane, rest = heapq.heappop(heap)
            if lane:
                self._push(heap, lane, rest)
            if klass.size:
                yield klass, lane is None

    def is_full(self, queue: Queue) -> bool:
        """None of its hosts takes a job, and it cannot make room."""
        if queue.config.preempts:
            return False
        if queue not in self._open_host or ((host := self._open_host[queue]) and host.rank is None):
            self._open_host[queue] = next(open_hosts_of(self._state, queue), None)
        return self._open_host[queue] is None
