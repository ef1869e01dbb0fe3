"""The keeper's loop. It has one thread and never waits on anything that a job could hold up."""

from __future__ import annotations

import os
import signal
import socket
import time

from rmgr_agent.keeper import journal, logs, shepherd
from rmgr_agent.keeper.agentlink import AgentLink
from rmgr_agent.keeper.channel import KEEPER_VERSION
from rmgr_agent.keeper.deadlines import Deadlines
from rmgr_agent.keeper.forkerlink import ForkerLink
from rmgr_agent.keeper.poller import Poller
from rmgr_agent.keeper.reaper import Reaper
from rmgr_agent.keeper.register import Register
from rmgr_agent.keeper.shm import SharedMemory
from rmgr_agent.keeper.spawner import Spawner, shortage
from rmgr_agent.keeper.streams import has_output
from rmgr_agent.keeper.wards import close_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr_agent.keeper.protocol import (
        CloseInput,
        Fail,
        Failed,
        Forget,
        Hello,
        Hold,
        Keep,
        Lease,
        LogOpened,
        OpenLog,
        Release,
        Request,
        SetDeadline,
        Surroundings,
    )

_AGENT_WAIT_SECONDS = 60.0
# For an agent to fetch what jobs that have ended left in their pipes.
_OUTPUT_WAIT_SECONDS = 600.0
_POLL_SECONDS = 1.0
# Then the agent hears which jobs have ended, and asks for more while the next are being forked.
_SPAWNS_PER_TURN = 6


class Keeper:
    def __init__(
        self,
        listener: socket.socket,
        news: tuple[int, int],
        spool: str,
        forker: ForkerLink,
        surroundings: Surroundings,
        open_files: int,
    ) -> None:
        """`news` is the pipe by which shepherds and the supervisor tell of their children."""
        self._listener, self._forker = listener, forker
        self._poller, self._shm = Poller(), SharedMemory()
        self._agent = AgentLink(self._poller)
        self._register = Register(spool, self._agent, [os.getpid(), surroundings["supervisor"]])
        self._reaper = Reaper(self._poller, self._agent, self._register, forker, news[0])
        self._spawner = Spawner(self._register, self._reaper, forker, self._shm, news[1], open_files)
        self._deadlines = Deadlines(self._register.tell)
        self._hello: Hello = {
            **surroundings,
            "event": "hello",
            "version": KEEPER_VERSION,
            "pid": os.getpid(),
            "keeper": self._spawner.identity,
            "why_no_shm": self._shm.why_none,
            "honours": ("ulimits", "background", "folders"),
        }
        self._patient_until = time.monotonic() + _AGENT_WAIT_SECONDS
        self._busy_at = time.monotonic()
        self._poller.watch(listener.fileno(), self._accept)

    def take_over(self) -> None:
        """From a keeper that has died."""
        for name in journal.attempts_in(self._register.spool):
            attempt = self._register.attempt(name)
            if lease := attempt.read_journal():
                self._deadlines.lease(attempt, lease)
            self._deadlines.follow(attempt, attempt.deadline)

    def run(self, stays: bool) -> None:
        while stays or self._is_needed():
            self._poller.poll(self._timeout())
            self._work(spawns=_SPAWNS_PER_TURN)
            self._deadlines.enforce(has_agent=self._agent.is_open)
            self._register.write_backlog()
            self._forker.stop_if_idle()
            self._shm.drop_stale()
            self._agent.flush()

    def _is_needed(self) -> bool:
        """While there is an agent or a job, or it holds something that the next agent could not find elsewhere."""
        now, attempts = time.monotonic(), self._register.attempts.values()
        if self._agent.is_open or self._agent.requests or self._reaper.children:
            self._busy_at = now
            return True
        if any(attempt.members() for attempt in attempts):
            # They may be the supervisor's, which tells of their end only after it.
            self._busy_at, self._patient_until = now, now + 2 * _POLL_SECONDS
        self._reaper.read_news()
        if self._register.backlog or now < self._patient_until:
            return True
        return now < self._busy_at + _OUTPUT_WAIT_SECONDS and any(
            has_output(ends) for attempt in attempts for ends in attempt.streams.values()
        )

    def _timeout(self) -> float:
        if self._agent.requests:
            return 0
        if self._agent.quiet_until and self._agent.is_open:
            return max(0.0, self._agent.quiet_until - time.monotonic())
        idle = (
            self._agent.is_open
            and not self._forker.running
            and not self._register.backlog
            and not self._shm.spare
        )
        return min(self._deadlines.seconds_left(self._agent.is_open), 3600.0 if idle else _POLL_SECONDS)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        # What the last agent asked for before it died is done first, so that the next one learns of it.
        self._agent.read_to_its_end()
        self._work(spawns=len(self._agent.requests))
        self._reaper.read_news()
        self._agent.open(connection)
        self._patient_until = 0.0
        self._register.tell_everything()
        self._agent.send(self._hello)

    def _work(self, spawns: int) -> None:
        while self._agent.requests and spawns:
            request, descriptors = self._agent.requests.popleft()
            self._do(request, descriptors)
            spawns -= request["do"] == "spawn"

    def _do(self, request: Request, descriptors: list[int]) -> None:
        """One that only a newer agent or an older keeper knows is ignored."""
        match request["do"]:
            case "probe":
                self._agent.send({"event": "probed", "error": shortage()})
            case "spawn":
                if not request["attach"]:
                    self._agent.give_head_start()
                self._spawner.spawn(request)
            case "fail":
                self._do_fail(request)
            case "read_log":
                self._do_read_log(request)
            case "lease":
                self._do_lease(request)
            case "deadline":
                self._do_deadline(request)
            case "keep":
                self._do_keep(request)
            case "hold":
                self._do_hold(request, descriptors)
            case "close_input":
                self._do_close_input(request)
            case "release":
                self._do_release(request)
            case "drop_shm":
                self._shm.release(request["attempt"])
            case "forget":
                self._do_forget(request)

    def _do_fail(self, request: Fail) -> None:
        """The agent could not make what the process needs. This puts the failure where all others are."""
        attempt = self._register.attempt(request["attempt"])
        event: Failed = {
            "attempt": attempt.name,
            "process": request["process"],
            "event": "failed",
            "error": request["error"],
            "fault": request.get("fault", True),
            "passing": request.get("passing", False),
        }
        self._register.tell(attempt, event)

    def _do_read_log(self, request: OpenLog) -> None:
        answer: LogOpened = {"event": "log", "number": request["number"]}
        ends: list[int] = []
        try:
            ends += os.pipe()
            if not (pid := os.fork()):
                shepherd.close_all_but([ends[1]])
                signal.alarm(request["seconds"])
                logs.copy_log(request, ends[1])
            self._agent.send({**answer, "pid": pid}, ends[:1])
        except OSError:
            self._agent.send(answer)
        finally:
            close_all(ends)

    def _do_lease(self, request: Lease) -> None:
        attempt = self._register.attempt(request["attempt"])
        attempt.cgroup = request["cgroup"]
        # Those that an earlier keeper forked.
        attempt.roots = list(
            {*attempt.roots, *((pid, started, part) for pid, started, part in request["roots"])}
        )
        self._deadlines.lease(attempt, request["until"])

    def _do_deadline(self, request: SetDeadline) -> None:
        self._deadlines.set(self._register.attempt(request["attempt"]), request["deadline"])

    def _do_keep(self, request: Keep) -> None:
        self._register.attempt(request["attempt"]).progress = request["progress"]

    def _do_hold(self, request: Hold, descriptors: list[int]) -> None:
        """Streams that an earlier keeper made."""
        streams = self._register.attempt(request["attempt"]).streams
        if request["process"] in streams or len(descriptors) < len(request["names"]):
            close_all(descriptors)
        else:
            streams[request["process"]] = dict(zip(request["names"], descriptors, strict=True))

    def _do_close_input(self, request: CloseInput) -> None:
        if attempt := self._register.attempts.get(request["attempt"]):
            close_all([attempt.streams.get(request["process"], {}).pop("stdin", -1)])

    def _do_release(self, request: Release) -> None:
        if attempt := self._register.attempts.get(request["attempt"]):
            close_all(list(attempt.streams.pop(request["process"], {}).values()))

    def _do_forget(self, request: Forget) -> None:
        self._shm.release(request["attempt"])
        if attempt := self._register.attempts.get(request["attempt"]):
            self._deadlines.forget(attempt)
            self._register.forget(attempt)
