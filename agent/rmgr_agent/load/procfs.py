"""Lean reads of /proc. A file that is missing or forbidden reads as empty."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_CHUNK_BYTES = 16384


class Process(NamedTuple):
    pid: int
    comm: bytes
    parent: int
    session: int
    terminal: int
    own_seconds: float
    reaped_seconds: float
    # On the clock of `uptime`.
    started: float


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read(path: str, whole: bool = False) -> bytes:
    """One read is enough for a file that the kernel writes in one piece; `whole` is for tables."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        content = os.read(descriptor, _CHUNK_BYTES)
        while whole and (more := os.read(descriptor, _CHUNK_BYTES)):
            content += more
        return content
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def names_in(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def number_after(label: bytes, content: bytes) -> float | None:
    start = content.find(label)
    if start < 0:
        return None
    start += len(label)
    return float(content[start : start + 48].split(None, 1)[0])


def read_process(pid: int) -> Process | None:
    head, _, tail = read(f"/proc/{pid}/stat").rpartition(b") ")
    if not head:
        return None
    fields = tail.split(None, 20)
    return Process(
        pid,
        comm=head.partition(b"(")[2],
        parent=int(fields[1]),
        session=int(fields[3]),
        terminal=int(fields[4]),
        own_seconds=(int(fields[11]) + int(fields[12])) / TICKS_PER_SECOND,
        reaped_seconds=(int(fields[13]) + int(fields[14])) / TICKS_PER_SECOND,
        started=int(fields[19]) / TICKS_PER_SECOND,
    )


class Mount(NamedTuple):
    device: str
    root: str
    point: str
    kind: str


def mounts(pid: int) -> list[Mount]:
    found = []
    for line in os.fsdecode(read(f"/proc/{pid}/mountinfo", whole=True)).split("\n"):
        head, _, tail = line.partition(" - ")
        if tail:
            device, root, point = head.split(" ")[2:5]
            found.append(Mount(device, root, point, kind=tail.partition(" ")[0]))
    return found
