"""Processes and their descendants, by /proc. A process is known by its id and its start time."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable

# Process id, start time in ticks, and whether the process is itself a part of the job.
Root = tuple[int, int, bool]
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_FORKED_BUT_NO_EXEC = 0x40
_PAGE_BYTES = 4096


def read(path: str) -> bytes:
    """Empty if it has gone."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        content = b""
        while piece := os.read(fd, 65536):
            content += piece
        return content
    except OSError:
        return b""
    finally:
        os.close(fd)


def check_descriptors(count: int) -> None:
    """Raises OSError unless this process can have that many more."""
    with contextlib.ExitStack() as taken:
        for _ in range(count):
            taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def stat_of(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, so that field N of proc(5) is at N - 3."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def start_time(pid: int) -> int:
    fields = stat_of(pid)
    return int(fields[19]) if fields else 0


def identity(pid: int) -> str:
    return f"{pid}:{start_time(pid)}"


def has_execed(pid: int) -> bool:
    """False only where it is certain that the process has run no program since its fork."""
    fields = stat_of(pid)
    return not (fields and int(fields[6]) & _FORKED_BUT_NO_EXEC)


def ticks_now() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND // 10**9


def start_time_of_child(pid: int, ticks_before_fork: int) -> int:
    """Most forks begin and end within one tick, which spares the costly look at /proc."""
    return ticks_before_fork if ticks_now() == ticks_before_fork else start_time(pid)


def is_alive(pid: int, started: int) -> bool:
    fields = stat_of(pid)
    # A process whose first thread has ended looks like a zombie while its others run.
    return bool(fields) and int(fields[19]) == started and (fields[0] not in b"ZX" or int(fields[17]) > 1)


def is_child(pid: int, started: int, parent: int) -> bool:
    """Alive or not."""
    fields = stat_of(pid)
    return bool(fields) and (int(fields[1]), int(fields[19])) == (parent, started)


def threads_of(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def own_children() -> list[int] | None:
    """Of a process that has one thread. None where that cannot be told quickly."""
    try:
        fd = os.open("/proc/thread-self/children", os.O_RDONLY)
    except OSError:
        return None
    try:
        listing = os.read(fd, _PAGE_BYTES)
    finally:
        os.close(fd)
    # The kernel gives a page at a time.
    return list(map(int, listing.split())) if len(listing) < _PAGE_BYTES // 2 else None


def child_finder() -> Callable[[int], list[int]]:
    """Where the kernel does not list children, it is good only for one look."""
    if _LISTS_CHILDREN:
        return lambda pid: [
            int(child)
            for tid in threads_of(pid)
            for child in read(f"/proc/{pid}/task/{tid}/children").split()
        ]
    by_parent: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := stat_of(name):
            by_parent.setdefault(int(fields[1]), []).append(int(name))
    return lambda pid: by_parent.get(pid, [])


def with_descendants(tops: list[int]) -> list[int]:
    """Each of them is followed by all that it has."""
    children = child_finder()
    found: dict[int, None] = {}
    waiting = tops[::-1]
    while waiting:
        if (pid := waiting.pop()) not in found:
            found[pid] = None
            waiting += children(pid)
    return list(found)


def members(roots: Iterable[Root]) -> list[int]:
    """Parents come before their children."""
    live = {pid: included for pid, started, included in roots if is_alive(pid, started)}
    return [pid for pid in with_descendants(list(live)) if live.get(pid, True)]


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
