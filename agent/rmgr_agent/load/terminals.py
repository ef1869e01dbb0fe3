"""When a person last typed on a terminal.

The kernel moves a terminal's access time when a program reads input from it, but only in 8 s steps. inotify
tells of every such read, for the terminals that the agent may read. Both are used.
"""

from __future__ import annotations

import ctypes
import os
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from rmgr_agent.load.census import Census, in_multiplexer
from rmgr_agent.load.procfs import mounts, names_in, number_after, read, read_process, uptime

_PTS = "/dev/pts"
_CONSOLES = [f"tty{number}" for number in range(1, 13)]
# A job's new pty may be on its way from one process to another, and seem nobody's.
_NEWBORN_SECONDS = 0.1
_IN_ACCESS = 0x1
_EVENT = struct.Struct("iIII")


class _Reads:
    """inotify, drained once a sample, so that typing wakes nobody."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def watch(self, path: str) -> int | None:
        watch: int = self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_ACCESS)
        return watch if watch >= 0 else None

    def any_since_last_asked(self) -> bool:
        found = False
        with suppress(OSError):
            for _ in range(64):
                events = _EVENT.iter_unpack(os.read(self._descriptor, 4096))
                found |= any(mask & _IN_ACCESS for _, mask, _, _ in events)
        return found

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


@dataclass
class _Terminal:
    status: os.stat_result
    of_person: bool
    watch: int | None
    # Of tmux or screen. None until someone asks.
    is_window: bool | None = None


class Terminals:
    def __init__(self, census: Census, dev: str = "/dev") -> None:
        self._census = census
        self._dev = dev
        self._consoles = {name for name in _CONSOLES if os.path.exists(f"{dev}/{name}")}
        self._known: dict[str, _Terminal] = {}
        self._reads = _Reads()
        self.readable = bool(self._consoles or names_in(f"{dev}/pts"))
        # On the clock of `uptime`, so 0 is the boot.
        self.touched_at = 0.0

    def refresh(self, login_lines: Iterable[str] = ()) -> None:
        now = uptime()
        if self._reads.any_since_last_asked():
            self.touched_at = now
        ptys = (f"pts/{name}" for name in names_in(f"{self._dev}/pts") if name.isdigit())
        known, new = {}, {}
        for name in self._consoles.union(ptys, login_lines):
            if (status := self._status(name)) is None:
                continue
            terminal = self._known.get(name)
            # A pty's number is reused at once; the change time tells the new one from the old.
            if terminal is None or terminal.status.st_ctime_ns != status.st_ctime_ns:
                if not 0 <= time.time() - status.st_ctime < _NEWBORN_SECONDS:
                    new[name] = status
                continue
            if terminal.of_person and terminal.status.st_atime_ns != status.st_atime_ns:
                self.touched_at = now
            terminal.status = status
            known[name] = terminal
        self._known = known
        self.readable |= bool(new)
        if new:
            self._admit(new, now)

    def pty_owners(self) -> set[int]:
        """Not those who have only windows of tmux or screen."""
        ptys = [each for name, each in self._known.items() if each.of_person and name.startswith("pts/")]
        if unsorted := [terminal for terminal in ptys if terminal.is_window is None]:
            windows = _windows_of_multiplexers()
            for terminal in unsorted:
                terminal.is_window = terminal.status.st_rdev in windows
        return {terminal.status.st_uid for terminal in ptys if not terminal.is_window}

    def describe(self) -> str:
        if not self.readable:
            return f"no: there is no {self._dev}/pts and no console"
        people = [terminal for terminal in self._known.values() if terminal.of_person]
        coarse = sum(terminal.watch is None for terminal in people)
        return f"yes: {len(people)} terminals" + (
            f", {coarse} of them only in 8 s steps, as the agent may not watch them" if coarse else ""
        )

    def close(self) -> None:
        self._reads.close()

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(f"{self._dev}/{name}")
        except OSError:
            return None

    def _admit(self, new: dict[str, os.stat_result], now: float) -> None:
        of_jobs = _ptys_of_jobs(self._census)
        for name, status in new.items():
            # A job that ended during the search took its pty along, and was not found.
            again = self._status(name)
            if again is None or again.st_ctime_ns != status.st_ctime_ns:
                continue
            of_person = name not in of_jobs
            watch = self._reads.watch(f"{self._dev}/{name}") if of_person else None
            self._known[name] = _Terminal(status, of_person, watch)
            if of_person:
                self.touched_at = max(self.touched_at, now - max(0.0, time.time() - status.st_atime))


def _ptys_of_jobs(census: Census) -> set[str]:
    """Those whose session a job leads, and those whose master side a job, keeper or agent holds."""
    census.refresh()
    found: set[str] = set()
    for pid in [*census.daemons, *census.jobs]:
        numbers = set(_masters_held(pid))
        process = read_process(pid) if pid in census.jobs else None
        if process and process.session == pid and os.major(process.terminal) == 136:
            numbers.add(os.minor(process.terminal))
        if numbers and _pts_device(pid) == _pts_device(os.getpid()):
            found.update(f"pts/{number}" for number in numbers)
    return found


def _windows_of_multiplexers() -> set[int]:
    """Their device numbers."""
    processes = filter(None, (read_process(int(name)) for name in names_in("/proc") if name.isdigit()))
    leaders = [process for process in processes if process.terminal and process.session == process.pid]
    return {leader.terminal for leader in leaders if in_multiplexer(leader.parent)}


def _masters_held(pid: int) -> Iterable[int]:
    for descriptor in names_in(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{descriptor}").endswith("/ptmx"):
                number = number_after(b"tty-index:", read(f"/proc/{pid}/fdinfo/{descriptor}"))
                if number is not None:
                    yield int(number)


def _pts_device(pid: int) -> str | None:
    """A job in a container numbers its own ptys, which must not hide a person's with the same number."""
    return next((mount.device for mount in reversed(mounts(pid)) if mount.point == _PTS), None)
