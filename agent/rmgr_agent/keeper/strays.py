"""Strays: a job's processes that have been moved out of its cgroup, as `snap` and `systemd-run --scope` do.

They are left where they are, since the other cgroup may confine them, and are controlled by signals. Most descend
from a process of the job. One that has daemonised has become a child of the keeper or the supervisor, and is known by a
tag that all of a job's processes inherit: their soft limit on file locks, which Linux does not enforce.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import zlib
from collections.abc import Iterable, Iterator

from rmgr_agent.keeper import processes
from rmgr_agent.keeper.processes import Root, read

RLIMIT_LOCKS = 10
_TAG = re.compile(rb"\nMax file locks +(\d+)")
_UID = re.compile(rb"\nUid:\s+(\d+)")
_MOST_LOOKS = 4


def tag_of(cgroup: str) -> int:
    return 2**32 + zlib.crc32(os.fsencode(cgroup))


def tag_limits(cgroup: str) -> tuple[int, int] | None:
    hard = resource.getrlimit(RLIMIT_LOCKS)[1]
    return (tag_of(cgroup), hard) if hard == resource.RLIM_INFINITY else None


def _number(pattern: re.Pattern[bytes], pid: int, file: str) -> int | None:
    found = pattern.search(read(f"/proc/{pid}/{file}"))
    return int(found[1]) if found else None


class Orphans:
    """The children of the subreapers, by their tags."""

    def __init__(self) -> None:
        self.reapers: list[int] = []
        self._tags: dict[int, int | None] = {}
        self._keeps_look = self._has_looked = False

    @contextlib.contextmanager
    def one_look(self) -> Iterator[None]:
        """For a round over all jobs, which would otherwise list them all for each."""
        self._keeps_look, self._has_looked = True, False
        try:
            yield
        finally:
            self._keeps_look = False

    def _look(self) -> None:
        # One may hand over to a child of its own, and go, between the list and the look at its tag.
        for _ in range(_MOST_LOOKS):
            known, children = self._tags, processes.child_finder()
            self._tags = {
                pid: known[pid] if pid in known else _number(_TAG, pid, "limits")
                for reaper in self.reapers
                for pid in children(reaper)
            }
            if self._tags.keys() == known.keys():
                break
        self._has_looked = True

    def of(self, cgroup: str, uid: int | None) -> list[int]:
        if not (self._keeps_look and self._has_looked):
            self._look()
        tag = tag_of(cgroup)
        # Anyone can take a tag, and must not be able to charge another user's job that way.
        return [
            pid
            for pid, its in self._tags.items()
            if its == tag and _number(_UID, pid, "status") in (uid, 0, None)
        ]


def _is_outside(pid: int, cgroup: str) -> bool:
    path = read(f"/proc/{pid}/cgroup").rpartition(b"0::")[2].rstrip()
    # Its last two names are enough, and do not depend on where it is mounted.
    return bool(path) and os.fsencode("/{}/{}/".format(*cgroup.split("/")[-2:])) not in path + b"/"


def find(cgroup: str, inside: list[int], roots: Iterable[Root], orphans: list[int]) -> list[int]:
    """`inside` are the cgroup's members. Parents come before their children."""
    tops = [pid for pid, started, _ in roots if processes.is_alive(pid, started)]
    others = set(inside)
    return [
        pid
        for pid in processes.with_descendants([*tops, *orphans, *inside])
        if pid not in others and _is_outside(pid, cgroup)
    ]
