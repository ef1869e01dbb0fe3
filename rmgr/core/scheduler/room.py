"""The largest job that a queue's open hosts could take, by which a pass rules requests out without trying them."""

from __future__ import annotations

from collections.abc import Iterable

from rmgr.core.scheduler.gpus import free_gpus
from rmgr.core.state.classes import Size
from rmgr.core.state.hosts import Host
from rmgr.core.state.line import Lane


class Room:
    """It goes only by what is booked, so a job that it admits may still fit nowhere."""

    def __init__(self, hosts: Iterable[Host], version: int) -> None:
        self.version = version
        # By a host's free slots and GPUs.
        self._most_mem: dict[tuple[int, int], int] = {}
        for host in hosts:
            free = host.slots_total - host.slots_used, len(free_gpus(host))
            self._most_mem[free] = max(self._most_mem.get(free, 0), host.mem_total - host.mem_used)
        self._answers: dict[tuple[int, int], int] = {}

    def _mem_beside(self, slots: int, gpus: int) -> int:
        """The most on a host with that many free; -1 if there is none."""
        if (slots, gpus) not in self._answers:
            found = (mem for free, mem in self._most_mem.items() if free[0] >= slots and free[1] >= gpus)
            self._answers[slots, gpus] = max(found, default=-1)
        return self._answers[slots, gpus]

    def admits(self, size: Size) -> bool:
        return size.mem <= self._mem_beside(size.slots, size.gpus)

    def admits_any(self, lane: Lane) -> bool:
        return any(mems[0] <= self._mem_beside(*slots_and_gpus) for slots_and_gpus, mems in lane.mems.items())
