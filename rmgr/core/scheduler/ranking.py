"""The order in which classes are tried: by queue priority, then fair share, then place in line.

A job's `priority` orders only its user's own jobs. It never moves a job past another user's: instead, the
user's jobs of a lower priority fall back behind it.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter

from rmgr.core.state.classes import JobClass, Place, Standing
from rmgr.core.state.facts import State
from rmgr.core.state.line import Entry

# The usage of the project, and of the user within it, each for its weight.
Claim = tuple[float, float]
# Lower goes first.
Rank = tuple[int, Claim, Place, Standing, int]


class Ranking:
    """Good for one pass."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.lanes = list(state.line.lanes())
        # By user and queue priority, then by negated job priority: the last place of a first job that has
        # that priority or a higher one. A job stands behind those of all higher priorities.
        self._last: dict[tuple[str, int], tuple[list[int], list[Place]]] = {}
        if any(_priority(lane.entries[0]) or _priority(lane.entries[-1]) for lane in self.lanes):
            self._find_places()

    def _find_places(self) -> None:
        last: dict[tuple[str, int], dict[int, Place]] = {}
        for lane in self.lanes:
            own, end = last.setdefault(_group(lane.entries[0][2]), {}), len(lane.entries)
            while end:
                priority, place = lane.entries[end - 1][0][0]
                own[priority] = max(place, own.get(priority, place))
                end = bisect_left(lane.entries, priority, hi=end, key=_priority)
        for group, own in last.items():
            priorities = sorted(own)
            self._last[group] = priorities, list(accumulate(map(own.__getitem__, priorities), max))

    def in_order(self) -> Iterator[tuple[Rank, JobClass]]:
        """It ranks no more of them than is read, and the line may change meanwhile."""

        def ranked(entries: list[Entry]) -> Iterator[tuple[Rank, JobClass]]:
            return ((self.rank(klass), klass) for _, _, klass in entries if klass.size)

        return heapq.merge(*(ranked(lane.entries[:]) for lane in self.lanes), key=itemgetter(0))

    def moved_on(self, klass: JobClass) -> None:
        """The class has a new first job."""
        if not self._last:
            return
        priority, place = klass.standing()
        priorities, places = self._last.get(_group(klass), ([], []))
        for at in range(bisect_left(priorities, priority), len(places)):
            places[at] = max(places[at], place)

    def rank(self, klass: JobClass) -> Rank:
        standing = klass.standing()
        place = standing[1]
        if self._last:
            priorities, places = self._last[_group(klass)]
            if higher := bisect_left(priorities, standing[0]):
                place = max(place, places[higher - 1])
        return -klass.queue.config.priority, claim(self._state, klass), place, standing, klass.key.choice


def claim(state: State, klass: JobClass) -> Claim:
    cluster = state.compiled.cluster
    if not cluster.fair_share:
        return 0.0, 0.0
    own = state.share(klass.accounts[-1]).claim() / cluster.shares.get(klass.user, 1.0)
    if klass.key.project is None:
        return own, 0.0
    project = state.compiled.config.projects.get(klass.key.project)
    return state.share(klass.accounts[0]).claim() / (project.share if project else 1.0), own


def _priority(entry: Entry) -> int:
    return entry[0][0][0]


def _group(klass: JobClass) -> tuple[str, int]:
    return klass.user, klass.queue.config.priority
