"""Work that grows with the cluster, done a little at a time so that it never holds up the event loop.

It is a generator that yields for each look at a host or a job, which takes some microseconds. The state may
change at any yield, so it runs over copies of lists.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Generic, TypeVar

T = TypeVar("T")
Work = Generator[None, None, T]

LOOKS_PER_TURN = 500
# So many can be looked at in one go.
FEW_HOSTS = 256


class Task(Generic[T]):
    __slots__ = ("_work", "done", "result", "turns")

    result: T

    def __init__(self, work: Work[T]) -> None:
        self._work = work
        self.done = False
        self.turns = 0

    def advance(self, looks: int) -> int:
        """Returns how many of the looks are left."""
        self.turns += not self.done
        try:
            while looks > 0 and not self.done:
                next(self._work)
                looks -= 1
        except StopIteration as stop:
            self.result, self.done = stop.value, True
        return looks


def at_once(work: Work[T]) -> T:
    task = Task(work)
    while not task.done:
        task.advance(LOOKS_PER_TURN)
    return task.result
