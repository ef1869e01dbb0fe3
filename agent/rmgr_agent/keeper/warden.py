"""The main process of the jobs' service, which forks the keeper, and another if that one dies.

systemd cannot do that itself: while jobs remain, the unit's cgroup has controllers enabled, so it can start no
process there (status 219).
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

from rmgr_agent.keeper import cgroups, kernel, processes

_AWAITED = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT}
_REST_SECONDS = 1.0
_POLL_SECONDS = 0.1


def fork_keepers(root: str | None) -> None:
    """Returns only in a new keeper. `root` is the cgroup of the keeper and the jobs."""
    kernel.become_subreaper(b"rmgr-warden")
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    while True:
        try:
            keeper = os.fork()
        except OSError as error:
            print(f"cannot fork a keeper: {error.strerror}", file=sys.stderr, flush=True)
        else:
            if not keeper:
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
                kernel.become_subreaper(b"rmgr-keeper")
                return
            status = _watch(keeper, root)
            print(f"the keeper ended with status {status}; starting another", file=sys.stderr, flush=True)
        time.sleep(_REST_SECONDS)


def _watch(keeper: int, root: str | None) -> int:
    while signal.sigwait(_AWAITED) == signal.SIGCHLD:
        if (status := _reap().get(keeper)) is not None:
            return os.waitstatus_to_exitcode(status)
    # The keeper goes first. A job that a shutdown ends has lost its host, and must not be recorded as having failed.
    os.kill(keeper, signal.SIGKILL)
    os.waitpid(keeper, 0)
    if root:
        _end_jobs(root)
    sys.exit(0)


def _reap() -> dict[int, int]:
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            ended[reaped[0]] = reaped[1]
    return ended


def _end_jobs(root: str) -> None:
    """Suspended jobs are thawed, so that they too can save their work. The service manager kills those that stay."""

    def others() -> list[int]:
        return [pid for pid in cgroups.members(root) if pid != os.getpid()]

    processes.signal_all(others(), signal.SIGTERM)
    for cgroup, _, _ in os.walk(root):
        with contextlib.suppress(OSError):
            cgroups.write(cgroup, "cgroup.freeze", "0")
    while others():
        time.sleep(_POLL_SECONDS)
