"""What the scheduler remembers between passes, so that a backlog which cannot run costs next to nothing.

All of it could be thrown away at any time, and only the scheduler touches it. It goes stale only by what
`State.changes` says, which each pass takes in first.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from rmgr.core.scheduler.hold import BackfillHold
from rmgr.core.scheduler.shortlist import Shortlist
from rmgr.core.state.agenda import Changes
from rmgr.core.state.classes import JobClass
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
    # Tried in vain, though not stuck.
    passed_over: set[JobClass] = field(default_factory=set)
    # Something has changed between its turns, so another pass must follow.
    outdated: bool = False

    def forget_results(self) -> None:
        """They are only kept so that the pass gets somewhere, and a long burst of starts must not go on with them."""
        self.passed_over.clear()
        self.reserving = {klass: task for klass, task in self.reserving.items() if not task.done}


class Memo:
    def __init__(self) -> None:
        self.classes: dict[JobClass, ClassMemo] = {}
        self.unfinished_pass: PassProgress | None = None

    def of(self, klass: JobClass) -> ClassMemo:
        known = self.classes.get(klass)
        if known is None:
            known = ClassMemo()
            # One that has emptied never comes back, and must not be kept.
            if klass.size:
                self.classes[klass] = known
        return known

    def is_hopeless(self, klass: JobClass) -> bool:
        known = self.classes.get(klass)
        return known is not None and known.hopeless and known.stuck

    def take_in(self, changes: Changes) -> None:
        if changes.reloaded:
            self.classes.clear()
            self.unfinished_pass, changes.reloaded = None, False
        while changes.classes:
            self.classes.pop(changes.classes.pop(), None)
