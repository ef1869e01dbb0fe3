"""What becomes of the processes that have been forked: whether they reach their program, and how they end."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from collections.abc import Callable
from functools import partial

from rmgr_agent.keeper import processes, shepherd
from rmgr_agent.keeper.agentlink import AgentLink
from rmgr_agent.keeper.forkerlink import ForkerLink
from rmgr_agent.keeper.poller import Poller
from rmgr_agent.keeper.register import Register
from rmgr_agent.keeper.wards import Ward

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr_agent.keeper.protocol import Exited, JournalEvent, Running, Unshepherded

_decode_event: Callable[[bytes], JournalEvent] = json.loads


class Reaper:
    def __init__(
        self, poller: Poller, agent: AgentLink, register: Register, forker: ForkerLink, news: int
    ) -> None:
        """`news` is the pipe by which shepherds and the supervisor tell of their children."""
        self._poller, self._agent, self._register, self._forker = poller, agent, register, forker
        # By process id: the attempt, the process, and whether this is only its shepherd.
        self.children: dict[int, tuple[Ward, str, bool]] = {}
        # The pipe that closes when a process has run its program, or says why it could not.
        self._outcomes: dict[tuple[str, str], int] = {}
        self._news, self._news_buffer = news, b""
        self._wakeups, wakeup_inlet = os.pipe()
        for fd in (self._news, self._wakeups, wakeup_inlet):
            os.set_blocking(fd, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup_inlet, warn_on_full_buffer=False)
        poller.watch(self._wakeups, self._reap)
        poller.watch(self._news, self.read_news)

    def follow(self, pid: int, attempt: Ward, process: str, outcome: int) -> None:
        self.children[pid] = (attempt, process, attempt.cgroup is None)
        os.set_blocking(outcome, False)
        self._outcomes[attempt.name, process] = outcome
        self._poller.watch(outcome, partial(self._read_outcome, attempt, process))

    def _read_outcome(self, attempt: Ward, process: str, ended: bool = False) -> None:
        fd = self._outcomes.get((attempt.name, process))
        if fd is None:
            return
        try:
            failure = os.read(fd, 65536)
        except BlockingIOError:
            if not ended:
                return
            failure = b""
        del self._outcomes[attempt.name, process]
        self._poller.unwatch(fd)
        os.close(fd)
        attempt.has_run |= not failure
        # A failure is in the journal already, unless the disk or the job's own limits refused it.
        running: Running = {"attempt": attempt.name, "process": process, "event": "running"}
        self._register.tell(attempt, _decode_event(failure) if failure else running)

    def read_news(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                *lines, self._news_buffer = (self._news_buffer + os.read(self._news, 65536)).split(b"\n")
                for event in map(_decode_event, lines):
                    self._take_news(event)

    def _take_news(self, event: JournalEvent) -> None:
        attempt, process = self._register.attempts.get(event["attempt"]), event["process"]
        if attempt is None:
            return
        if event["event"] == "shepherded":
            # If its shepherd is killed it becomes our child, and its status is not lost.
            self.children[event["pid"]] = (attempt, process, False)
            attempt.roots.append((event["pid"], event["started"], True))
        elif event["event"] == "exited":
            self._read_outcome(attempt, process, ended=True)
            self.children = {p: c for p, c in self.children.items() if c != (attempt, process, False)}
        self._register.tell(attempt, event, write=event.pop("unwritten", False))

    def _reap(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeups, 4096)
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = reaped
                if pid not in self.children or self.children[pid][2]:
                    self.read_news()
                if known := self.children.pop(pid, None):
                    self._agent.quiet_until = 0.0
                    attempt, process, shepherded = known
                    self._read_outcome(attempt, process, ended=True)
                    event: Unshepherded | Exited = (
                        {"attempt": attempt.name, "process": process, "event": "unshepherded"}
                        if shepherded
                        else shepherd.exit_event(attempt.name, process, status, usage)
                    )
                    if attempt.cgroup and not self._has_orphans():
                        event["left_nothing"] = True
                    self._register.tell(attempt, event)

    def _has_orphans(self) -> bool:
        """Whatever a process leaves behind becomes the keeper's. Asking here spares the agent a search for strays."""
        children = processes.own_children()
        return children is None or any(
            pid not in self.children and pid != self._forker.pid for pid in children
        )
