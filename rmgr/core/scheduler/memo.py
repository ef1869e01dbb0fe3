"""What the scheduler remembers between passes, so that a backlog which cannot run costs next to nothing.

All of it could be thrown away at any time, and only the scheduler touches it. It goes stale only by what
`State.changes` says, which each pass takes in first.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from operator import itemgetter

from rmgr.core.scheduler.hold import BackfillHold
from rmgr.core.scheduler.room import Room
from rmgr.core.scheduler.shortlist import Shortlist
from rmgr.core.state.agenda import Changes
from rmgr.core.state.classes import JobClass
from rmgr.core.state.line import Lane, Line, Position
from rmgr.core.work import Task


@dataclass(slots=True)
class Forecast:
    """A reservation that took several turns to work out, and so serves later passes too."""

    task: Task[BackfillHold | None]
    until: float
    used: bool = False


@dataclass(slots=True)
class ClassMemo:
    # No host had room at the last try, so only one that has changed since can.
    stuck: bool = False
    # Not even the end of every running job would let it start.
    hopeless: bool = False
    shortlist: Shortlist | None = None
    forecast: Forecast | None = None


@dataclass(slots=True)
class PassProgress:
    """What a pass that needs several turns keeps between them."""

    looking: Task[None] | None = None
    reserving: dict[JobClass, Task[BackfillHold | None]] = field(default_factory=dict)
    # Tried in vain, though not stuck; each with the number of holds that were against it.
    passed_over: dict[JobClass, int] = field(default_factory=dict)
    # Tried out of their turn, as the smallest of their family.
    sounded: set[JobClass] = field(default_factory=set)
    # Something has changed between its turns, so another pass must follow.
    outdated: bool = False

    def forget_results(self) -> None:
        """They are only kept so that the pass gets somewhere, and a long burst of starts must not go on with them."""
        self.passed_over.clear()
        self.sounded.clear()
        self.reserving = {klass: task for klass, task in self.reserving.items() if not task.done}


class Memo:
    def __init__(self) -> None:
        # By the name of their queue.
        self.classes: defaultdict[str, dict[JobClass, ClassMemo]] = defaultdict(dict)
        # The position up to which a lane was all stuck, with the lane's `reordered` of that time.
        self.stuck_up_to: dict[Lane, tuple[int, Position]] = {}
        # By the name of their queue.
        self.rooms: dict[str, Room] = {}
        self.unfinished_pass: PassProgress | None = None

    def of(self, klass: JobClass) -> ClassMemo:
        classes = self.classes[klass.queue.name]
        known = classes.get(klass)
        if known is None:
            known = ClassMemo()
            # One that has emptied never comes back, and must not be kept.
            if klass.size:
                classes[klass] = known
        return known

    def is_stuck(self, klass: JobClass) -> bool:
        known = self.classes[klass.queue.name].get(klass)
        return known is not None and known.stuck

    def is_hopeless(self, klass: JobClass) -> bool:
        known = self.classes[klass.queue.name].get(klass)
        return known is not None and known.hopeless and known.stuck

    def count_stuck(self, lane: Lane) -> int:
        """At the front of the lane."""
        reordered, last = self.stuck_up_to.get(lane, (-1, None))
        entries, known = lane.entries, self.classes[lane.queue.name]
        count = bisect_right(entries, last, key=itemgetter(0)) if last and reordered == lane.reordered else 0
        while count < len(entries) and (memo := known.get(entries[count][2])) and memo.stuck:
            count += 1
        if count:
            self.stuck_up_to[lane] = lane.reordered, entries[count - 1][0]
        return count

    def wake(self, line: Line, klass: JobClass) -> None:
        """It is no longer stuck."""
        if lane := line.lane_of(klass):
            self.stuck_up_to.pop(lane, None)

    def take_in(self, changes: Changes, line: Line) -> None:
        if changes.reloaded:
            self.classes.clear()
            self.stuck_up_to.clear()
            self.rooms.clear()
            self.unfinished_pass, changes.reloaded = None, False
        for host in changes.improved_hosts if self.rooms else ():
            for name in host.profile.queues:
                self.rooms.pop(name, None)
        while changes.classes:
            klass = changes.classes.pop()
            # While no job waits, nobody notes which hosts improve.
            self.rooms.pop(klass.queue.name, None)
            if (known := self.classes[klass.queue.name].pop(klass, None)) and known.stuck and klass.size:
                self.wake(line, klass)
        for lane in [lane for lane in self.stuck_up_to if not lane.entries]:
            del self.stuck_up_to[lane]
