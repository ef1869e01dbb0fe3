"""Which of a job's processes a signal is meant for.

Not a shell that its user has opened inside it. Nor Apptainer's own: they catch every signal and pass it on, so the
program would get it twice, and would seem to have a handler when it has none.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rmgr.wire.messages import SHELL_SUFFIX
from rmgr_agent.jobs.attempt.progress import MAIN, TASK_PREFIX, Process
from rmgr_agent.keeper.processes import read, stat_of

PARENT, GROUP, _SESSION = 1, 2, 3
# What serves the container's files where the kernel cannot.
_HELPERS = (b"fuse-overlayfs\n", b"squashfuse\n", b"squashfuse_ll\n")


class Audience(NamedTuple):
    own: list[int]
    # The shells, and what they have started.
    visitors: list[int]


def whose(field: int, leaders: list[int], pids: list[int]) -> list[int]:
    """Those whose parent, group or session is one of the leaders."""
    wanted = {b"%d" % pid for pid in leaders}
    return [pid for pid in pids if wanted.intersection(stat_of(pid)[field : field + 1])] if leaders else []


def is_contained(process: Process) -> bool:
    """In a job with an image. A site's commands run on the host."""
    return process.name == MAIN or process.name.startswith(TASK_PREFIX)


def without_runtime(members: list[int], processes: Mapping[str, Process]) -> list[int]:
    runtimes = {each.pid for each in processes.values() if is_contained(each) and not each.ended}
    return [pid for pid in members if pid not in runtimes and read(f"/proc/{pid}/comm") not in _HELPERS]


def of(members: list[int], processes: Mapping[str, Process], has_image: bool) -> Audience:
    shells = [each.pid for name, each in processes.items() if name.endswith(SHELL_SUFFIX) and each.pid]
    members = without_runtime(members, processes) if has_image else members
    visitors = whose(_SESSION, shells, members)
    return Audience([pid for pid in members if pid not in visitors], visitors)


def of_tasks(members: list[int], processes: Mapping[str, Process]) -> list[int]:
    """Those in a task's session. A step's task with a terminal has one of its own."""
    leaders = [
        it.pid for name, it in processes.items() if name.startswith(TASK_PREFIX) and it.pid and not it.ended
    ]
    return whose(_SESSION, [*leaders, *whose(PARENT, whose(_SESSION, leaders, members), members)], members)
