"""Forks an attempt's processes, each only after its journal says so."""

from __future__ import annotations

import os
import signal
import time

from rmgr_agent.keeper import journal, kernel, processes, recipe, shepherd
from rmgr_agent.keeper.channel import encode_line
from rmgr_agent.keeper.forkerlink import ForkerDied, ForkerLink
from rmgr_agent.keeper.reaper import Reaper
from rmgr_agent.keeper.register import Register
from rmgr_agent.keeper.shm import SharedMemory
from rmgr_agent.keeper.streams import DESCRIPTORS, open_streams
from rmgr_agent.keeper.wards import close_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr_agent.keeper.protocol import Forking, Spawn


class Spawner:
    def __init__(
        self,
        register: Register,
        reaper: Reaper,
        forker: ForkerLink,
        shm: SharedMemory,
        news_inlet: int,
        open_files: int,
    ) -> None:
        self._register, self._reaper, self._forker, self._shm = register, reaper, forker, shm
        self._news_inlet, self._open_files = news_inlet, open_files
        self.identity = processes.identity(os.getpid())

    def spawn(self, request: Spawn) -> None:
        attempt, process = self._register.attempt(request["attempt"]), request["process"]
        if process in attempt.spawned:
            return
        first = not attempt.spawned and request["first"]
        attempt.spawned.add(process)
        attempt.cgroup, attempt.uid = request["cgroup"], request["uid"]
        request["open_files"] = self._open_files
        if attempt.orphaned:
            self._register.tell(
                attempt,
                {
                    "attempt": attempt.name,
                    "process": process,
                    "event": "failed",
                    "error": "the job's lease has run out",
                    "fault": False,
                },
            )
            return
        if request.get("own_shm") and not self._shm.why_none:
            links = self._shm.links_for(attempt, request["uid"], first)
            request["namespaces"] = links if request.get("own_ipc") else links[:1]
        ours: dict[str, int] = {}
        theirs: dict[int, int] = {}
        outcome = inlet = -1
        try:
            intent: Forking = {
                "attempt": attempt.name,
                "process": process,
                "event": "forking",
                "keeper": self.identity,
                "at": time.monotonic(),
                "cgroup": attempt.cgroup,
                "uid": attempt.uid,
            }
            line = encode_line(intent)
            journal.append(attempt.journal(), line)
            self._register.pass_on(attempt, line)
            if request["attach"]:
                # Nothing may fail once it has been forked, and the agent's copies are made only then.
                processes.check_descriptors(3 * DESCRIPTORS)
            open_streams(request, ours, theirs)
            outcome, inlet = os.pipe()
            ticks = processes.ticks_now()
            pid = self._fork(request, attempt.journal(), theirs, inlet, first)
        except OSError as error:
            close_all([*ours.values(), outcome])
            self._register.tell(
                attempt, shepherd.fault_event(attempt.name, process, "cannot make a process", error)
            )
            return
        except ForkerDied:
            self._register.tell(
                attempt, {"attempt": attempt.name, "process": process, "event": "unshepherded"}
            )
            close_all([outcome])
            return
        finally:
            close_all([*theirs.values(), inlet])
        shepherded, started = attempt.cgroup is None, processes.start_time_of_child(pid, ticks)
        attempt.roots.append((pid, started, not shepherded))
        if ours:
            attempt.streams[process] = ours
            self._register.offer_streams(attempt, process)
        self._register.tell(
            attempt,
            {
                "attempt": attempt.name,
                "process": process,
                "event": "forked",
                "pid": pid,
                "started": started,
                "shepherd": shepherded,
            },
        )
        self._reaper.follow(pid, attempt, process, outcome)

    def _fork(self, request: Spawn, journal: int, streams: dict[int, int], outcome: int, first: bool) -> int:
        cgroup = request["cgroup"]
        # Some kernels kill whatever is born into a cgroup that has once been killed.
        pid = -1
        if cgroup and first:
            directory = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
            try:
                pid = -1 if streams else self._forker.fork(request, directory, journal, outcome)
                if pid < 0:
                    pid = kernel.fork_into(directory, signal.SIGCHLD)()
            finally:
                os.close(directory)
        join = cgroup if pid < 0 else None
        if pid < 0:
            pid = os.fork()
        if not pid:
            if cgroup is None:
                shepherd.run(request, streams, journal, outcome, self._news_inlet)
            # Should it hang or be frozen before its exec, it must not keep other jobs' pipes open.
            shepherd.close_all_but([journal, outcome, *streams.values()])
            recipe.run_here(request, streams, join, journal, outcome)
        return pid


def shortage() -> str | None:
    """What the host lacks of all that a job with a shepherd and streams would take."""
    try:
        processes.check_descriptors(4 * DESCRIPTORS)
        for _ in range(2):
            if not os.fork():
                os._exit(0)
    except OSError as error:
        return error.strerror
    return None
