"""The two ways to keep every process of a job in reach: a cgroup, or the descendants of its shepherds."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rmgr_agent.jobs.attempt.progress import Process
from rmgr_agent.keeper import cgroups, kernel, processes, strays
from rmgr_agent.keeper.processes import read
from rmgr_agent.load.facts import usable_cpus
from rmgr_agent.load.procfs import number_after

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_STOP_PENDING = 1 << signal.SIGSTOP - 1


def resident_bytes(pids: Iterable[int]) -> int:
    """Quick, but it counts a shared page once for each process."""
    return sum(int(fields[1]) for pid in pids if (fields := read(f"/proc/{pid}/statm").split())) * _PAGE_BYTES


def _borrows_memory(pid: int) -> bool:
    """Between vfork and exec a child has its parent's memory itself, and shows all of it as its own."""
    fields = processes.stat_of(pid)
    return bool(fields) and kernel.share_memory(pid, int(fields[1]))


def owned_bytes(pids: Iterable[int]) -> int:
    """Shared pages are divided between their users, and those of files, which can be dropped, are left out."""
    total = 0
    for pid in pids:
        if _borrows_memory(pid):
            continue
        rollup = read(f"/proc/{pid}/smaps_rollup")
        anonymous, shared = number_after(b"Pss_Anon:", rollup), number_after(b"Pss_Shmem:", rollup)
        total += resident_bytes([pid]) if anonymous is None else int(anonymous + (shared or 0)) * 1024
    return total


class Limits(NamedTuple):
    mem: int | None
    # Empty for all.
    cpus: tuple[int, ...]
    cpu_weight: int
    processes: int


class Cgroup:
    """And its strays, which have been moved out of it, and get signals instead."""

    def __init__(
        self,
        path: str,
        controllers: frozenset[str],
        known: Callable[[], Iterable[Process]],
        orphans: strays.Orphans,
    ) -> None:
        self._controllers = controllers
        self._mem: int | None = None
        self._may_swap = False
        self.path: str | None = path
        self._path = path
        self._known = known
        self._orphans = orphans
        self._freezing = False
        self._tagged: list[int] = []
        # As last seen. They stay in reach even if they lose their tag, or their parent.
        self._strays: list[processes.Root] = []
        # CPU time in ticks: of those strays, and of all that there have been.
        self._stray_ticks = self._all_stray_ticks = 0

    @property
    def counts_memory(self) -> bool:
        """The kernel counts it, and limits it."""
        return "memory" in self._controllers and not self._strays

    @property
    def limits_processes(self) -> bool:
        return "pids" in self._controllers and not self._strays

    def make(self, limits: Limits) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._path)
            os.chmod(self._path, 0o755)
        if "memory" in self._controllers:
            self._try("memory.oom.group", "1")
            self._mem = limits.mem
        if self._mem is not None:
            cgroups.write(self._path, "memory.max", str(self._mem))
            self._try("memory.swap.max", "0")
        if "cpu" in self._controllers:
            self._try("cpu.weight", str(limits.cpu_weight))
        if "pids" in self._controllers:
            self._try("pids.max", str(limits.processes))
        if limits.cpus:
            self.set_cpus(limits.cpus)

    def allow_swap(self, allowed: bool) -> None:
        """A job with a limit would otherwise go on in swap when it passes that."""
        if self._mem is not None and allowed != self._may_swap:
            self._may_swap = allowed
            self._try("memory.swap.max", str(self._mem if allowed else 0))

    def memory(self) -> int:
        """What only swap, or the job's end, can free."""
        counts = b"\n" + read(f"{self._path}/memory.stat")
        return int(sum(number_after(label, counts) or 0 for label in (b"\nanon ", b"\nshmem ")))

    def swap_out(self, amount: int) -> None:
        """It returns when that is done. Before Linux 5.19 the kernel swaps only when it must."""
        self._try("memory.reclaim", str(amount))

    def set_cpus(self, cpus: tuple[int, ...]) -> None:
        self._try("cpuset.cpus", ",".join(map(str, cpus or usable_cpus())))

    def _try(self, name: str, value: str) -> None:
        with contextlib.suppress(OSError):
            cgroups.write(self._path, name, value)

    def _number(self, name: str, label: bytes) -> float:
        return number_after(label, read(f"{self._path}/{name}")) or 0

    def _find_strays(self, inside: list[int]) -> list[int]:
        known = [process for process in self._known() if not process.left_nothing]
        if not known and not inside:
            self._strays, self._tagged = [], []
            return []
        roots = [root for process in known if process.status is None for root in process.roots]
        self._tagged = self._orphans.of(self._path, known[0].uid) if known else []
        found = strays.find(self._path, inside, [*roots, *self._strays], self._tagged)
        stats = {pid: fields for pid in found if (fields := processes.stat_of(pid))}
        self._strays = [(pid, int(fields[19]), True) for pid, fields in stats.items()]
        ticks = sum(int(field) for fields in stats.values() for field in fields[11:15])
        self._all_stray_ticks += max(0, ticks - self._stray_ticks)
        self._stray_ticks = ticks
        return found

    def _strays_now(self) -> list[int]:
        return self._find_strays(cgroups.members(self._path))

    def members(self) -> list[int]:
        inside = cgroups.members(self._path)
        return inside + self._find_strays(inside)

    def freeze(self) -> bool:
        self._try("cgroup.freeze", "1")
        frozen, again, self._freezing = bool(self._number("cgroup.events", b"frozen ")), self._freezing, True
        # Where it has to be repeated anyway, the search for strays does not hold up the freezing of the next job.
        return (frozen or again) and _stop(self._strays_now) and frozen

    def thaw(self) -> None:
        # First, so that no shell sees that its child was stopped.
        processes.signal_all(reversed(self._strays_now()), signal.SIGCONT)
        self._try("cgroup.freeze", "0")
        self._freezing = False

    def kill(self) -> None:
        # Stopped first, so that none can fork faster than it is killed.
        if found := self._strays_now():
            processes.signal_all(found, signal.SIGSTOP)
            found = self._strays_now()
        cgroups.kill(self._path)
        processes.signal_all(found, signal.SIGKILL)

    def is_empty(self) -> bool:
        # An orphan that went during the look may have left a child.
        return not (self._number("cgroup.events", b"populated ") or self._find_strays([]) or self._tagged)

    def cpu_seconds(self) -> float:
        """That of strays is as of the last look, unless a process of the job has waited for them."""
        seen = (
            self._number("cpu.stat", b"usage_usec ") / 1e6
            + self._all_stray_ticks / processes.TICKS_PER_SECOND
        )
        return max(seen, sum(process.cpu_seconds for process in self._known()))

    def charged_bytes(self) -> int | None:
        """What counts against its memory limit and cannot be dropped, as the cache of files can."""
        if not self.counts_memory:
            return None
        stat = b"\n" + read(f"{self._path}/memory.stat")
        return int(sum(number_after(label, stat) or 0 for label in (b"\nanon ", b"\nshmem ")))

    def ran_out_of_memory(self) -> bool:
        # `oom` counts hits of this limit; `oom_kill` alone may be the whole machine's shortage.
        events = ("memory.events", b"\noom "), ("memory.events", b"\noom_kill ")
        return self._mem is not None and all(self._number(*event) for event in events)

    def was_killed_for_memory(self) -> bool:
        return bool(self._number("memory.events", b"\noom_kill "))

    def ran_out_of_processes(self) -> bool:
        return "pids" in self._controllers and bool(self._number("pids.events", b"max "))

    def remove(self) -> None:
        try:
            os.rmdir(self._path)
        except OSError:
            for below, _, _ in os.walk(self._path, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(below)


class Tree:
    path: str | None = None
    counts_memory = limits_processes = False

    def __init__(self, known: Callable[[], Iterable[Process]]) -> None:
        self._known = known

    def make(self, limits: Limits) -> None:
        """The shepherds are all that it takes."""

    def allow_swap(self, allowed: bool) -> None:
        """Nothing forbids it."""

    def set_cpus(self, cpus: tuple[int, ...]) -> None:
        """There is only each thread's affinity."""

    def _roots(self) -> list[processes.Root]:
        return [root for process in self._known() for root in process.roots]

    def members(self) -> list[int]:
        return processes.members(self._roots())

    def freeze(self) -> bool:
        return _stop(self.members)

    def thaw(self) -> None:
        processes.signal_all(reversed(self.members()), signal.SIGCONT)

    def kill(self) -> None:
        # Stopped first, so that none can fork faster than it is killed.
        processes.signal_all(self.members(), signal.SIGSTOP)
        processes.signal_all(self.members(), signal.SIGKILL)

    def is_empty(self) -> bool:
        """A shepherd stays for as long as it has a descendant."""
        return not any(processes.is_alive(pid, started) for pid, started, _ in self._roots())

    def cpu_seconds(self) -> float:
        ticks, ended = 0, 0.0
        for process in self._known():
            if roots := [root for root in process.roots if processes.is_alive(*root[:2])]:
                for pid in {roots[0][0], *processes.members(roots)}:
                    ticks += sum(map(int, processes.stat_of(pid)[11:15]))
            else:
                ended += process.cpu_seconds
        return ended + ticks / processes.TICKS_PER_SECOND

    def charged_bytes(self) -> int | None:
        return None

    def ran_out_of_memory(self) -> bool:
        return False

    def ran_out_of_processes(self) -> bool:
        return False

    def remove(self) -> None:
        """They have gone by themselves."""


def _stop(look: Callable[[], list[int]]) -> bool:
    """Parents first, so that no shell sees its child stop. A fork or an exit between two looks shows."""
    before = look()
    moving = [pid for pid in before if not _stands_still(pid)]
    processes.signal_all(moving, signal.SIGSTOP)
    return not before or (not moving and look() == before)


def _stands_still(pid: int) -> bool:
    states = {
        fields[0] for tid in processes.threads_of(pid) if (fields := processes.stat_of(f"{pid}/task/{tid}"))
    }
    if states <= {b"T", b"t", b"Z", b"X"}:
        return True
    if not states <= {b"T", b"t", b"Z", b"X", b"D"}:
        return False
    # Asleep in the kernel, as the parent of a stopped vfork is, it will stop before it runs again.
    pending = read(f"/proc/{pid}/status").partition(b"ShdPnd:")[2].split()[:1]
    return b"T" in states or bool(pending and int(pending[0], 16) & _STOP_PENDING)
