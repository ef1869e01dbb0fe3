"""The classes that a pass tries, in order. It never comes to those that are sure to find no room.

These are the lanes of a full queue, and the stuck front of any lane. They are set aside, since the first of them
that can hold hosts still does, but that is asked only once a later job has found room.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from rmgr.core.scheduler.memo import Memo
from rmgr.core.scheduler.ranking import Rank, Ranking
from rmgr.core.state.classes import JobClass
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

    def __init__(self, state: State, memo: Memo) -> None:
        self._state, self._ranking, self._serials = state, Ranking(state), count()
        self._ahead: list[_Next] = []
        self._aside: defaultdict[Queue, list[_Next]] = defaultdict(list)
        self._current: _Next | None = None
        # For each queue, a host that had a free slot, or None once it has none.
        self._open_host: dict[Queue, Host | None] = {}
        self._queues_of: defaultdict[Pool, set[Queue]] = defaultdict(set)
        for lane in self._ranking.lanes:
            if lane.queue.paused or lane.is_capped(state.pools):
                continue
            # A job that waits for its user's or project's limit holds that against their later ones.
            stuck = 0 if lane.private_pools else memo.count_stuck(lane)
            if stuck:
                self._push(self._aside[lane.queue], lane, range(stuck))
            self._push(self._ahead, lane, range(stuck, len(lane.entries)))
            for pool in lane.private_pools:
                self._queues_of[pool].add(lane.queue)

    def _push(self, heap: list[_Next], lane: Lane, positions: range) -> None:
        for at in positions:
            if (klass := lane.entries[at][2]).size:
                rest = range(at + 1, positions.stop)
                heapq.heappush(heap, (self._ranking.rank(klass), next(self._serials), klass, lane, rest))
                return

    def next(self, shares_have_changed: bool) -> JobClass | None:
        ahead, pools = self._ahead, self._state.pools
        while ahead:
            was, serial, klass, lane, rest = entry = heapq.heappop(ahead)
            assert lane
            if lane.caps and lane.is_capped(pools):
                continue
            if shares_have_changed and ahead and (now := self._ranking.rank(klass)) > was:
                heapq.heappush(ahead, (now, serial, klass, lane, rest))
            elif self.is_full(lane.queue) and all(len(self._queues_of[it]) == 1 for it in lane.private_pools):
                heapq.heappush(self._aside[lane.queue], entry)
            else:
                self._push(ahead, lane, rest)
                self._current = entry
                return klass
        return None

    def is_alone(self) -> bool:
        """The current class has no other before or behind it."""
        return not (self._ahead or self._aside)

    def try_again(self) -> None:
        """The current class has a new first job."""
        assert self._current
        was, serial, klass, lane, _ = self._current
        self._ranking.moved_on(klass)
        rank = self._ranking.rank(klass) if self._ahead or self._aside else was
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
        assert self._current
        heap = self._aside[queue]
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
            everywhere = self._state.open_hosts
            if len(queue.hosts) < len(everywhere):
                found = (host for host in queue.hosts if host.rank is not None)
            else:
                found = (host for host in everywhere if host in queue.hosts)
            self._open_host[queue] = next(found, None)
        return self._open_host[queue] is None
