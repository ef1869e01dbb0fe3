"""The keeper's loop. It has one thread and never waits on anything that a job could hold up."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from rmgr_agent.keeper import cgroups, kernel, logs, processes, recipe, shepherd
from rmgr_agent.keeper.channel import KEEPER_VERSION, Channel, Line, encode_line
from rmgr_agent.keeper.forkerlink import ForkerDied, ForkerLink
from rmgr_agent.keeper.streams import open_streams

_AGENT_WAIT_SECONDS = 60.0
_LEASE_POLL_SECONDS = 0.25
# The news of a fork waits this long, or the agent and the master would take the CPU from the job as it starts.
_HEAD_START_SECONDS = 0.005
# Then the agent hears which jobs have ended, and asks for more while the next are being forked.
_SPAWNS_PER_TURN = 6


class _Attempt:
    def __init__(self, name: str) -> None:
        self.name = name
        self.journal: int | None = None
        # Told to each new agent, in case the disk could not take them.
        self.events: list[bytes] = []
        # By process. While these are open, a job that writes to a pipe outlives the agent.
        self.streams: dict[str, dict[str, int]] = {}
        # By process: how far the agent has got with those streams.
        self.marks: dict[str, object] = {}
        self.spawned: set[str] = set()
        self.roots: list[processes.Root] = []
        self.cgroup: str | None = None
        self.orphaned = False


class Keeper:
    def __init__(
        self, listener: socket.socket, spool: str, forker: ForkerLink, hello: Line, stays: bool
    ) -> None:
        self._listener = listener
        self._spool = spool
        self._forker = forker
        self._hello = {**hello, "event": "hello", "version": KEEPER_VERSION, "pid": os.getpid()}
        self._identity = self._hello["keeper"] = f"{os.getpid()}:{processes.start_time(os.getpid())}"
        self._stays = stays
        self._patient_until = time.monotonic() + _AGENT_WAIT_SECONDS
        self._agent: Channel | None = None
        self._requests: deque[Line] = deque()
        self._attempts: dict[str, _Attempt] = {}
        # By process id: the attempt, the process, and whether this is only its shepherd.
        self._children: dict[int, tuple[_Attempt, str, bool]] = {}
        # The pipe that closes when a process has run its program, or says why it could not.
        self._outcomes: dict[tuple[str, str], int] = {}
        # On CLOCK_BOOTTIME, so that a laptop's sleep counts.
        self._leases: dict[str, float] = {}
        self._poller = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._awaiting_room = False
        self._news_buffer = b""
        self._quiet_until = 0.0

        self._news, self._news_inlet = os.pipe()
        self._wakeups, wakeup_inlet = os.pipe()
        for fd in (self._news, self._wakeups, wakeup_inlet):
            os.set_blocking(fd, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup_inlet, warn_on_full_buffer=False)
        self._watch(self._wakeups, self._reap)
        self._watch(self._news, self._read_news)
        self._watch(listener.fileno(), self._accept)

    def run(self) -> None:
        """Until there is no agent and no job, nor a lease on one that an earlier keeper forked."""
        while (
            self._stays
            or self._agent
            or self._requests
            or self._children
            or self._leases
            or time.monotonic() < self._patient_until
        ):
            for fd, _ in self._poller.poll(self._timeout()):
                if reader := self._readers.get(fd):
                    reader()
            self._work(spawns=_SPAWNS_PER_TURN)
            if self._leases:
                self._end_orphans()
            self._forker.stop_if_idle()
            if self._agent and time.monotonic() >= self._quiet_until:
                self._quiet_until = 0.0
                self._flush(self._agent)

    def _timeout(self) -> float:
        if self._requests:
            return 0
        if self._quiet_until and self._agent:
            return max(0.0, self._quiet_until - time.monotonic())
        if self._leases:
            return _LEASE_POLL_SECONDS
        return -1 if (self._agent or self._children) and not self._forker.running else 1.0

    def _flush(self, agent: Channel) -> None:
        if (unsent := not agent.flush()) != self._awaiting_room:
            self._awaiting_room = unsent
            self._poller.modify(agent.socket, select.EPOLLIN | (select.EPOLLOUT if unsent else 0))

    def _watch(self, fd: int, reader: Callable[[], None]) -> None:
        self._readers[fd] = reader
        self._poller.register(fd, select.EPOLLIN)

    def _unwatch(self, fd: int) -> None:
        del self._readers[fd]
        self._poller.unregister(fd)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        # What the last agent asked for before it died is done first, so that the next one learns of it.
        if self._agent:
            with contextlib.suppress(OSError):
                self._agent.socket.shutdown(socket.SHUT_RD)
        while self._agent:
            self._read_agent()
        self._work(spawns=len(self._requests))
        self._agent, self._awaiting_room, self._patient_until = Channel(connection), False, 0.0
        self._watch(connection.fileno(), self._read_agent)
        for attempt in self._attempts.values():
            for process in attempt.streams:
                self._offer_streams(attempt, process)
            for line in attempt.events:
                self._agent.send_encoded(line)
        self._agent.send(self._hello)

    def _drop_agent(self) -> None:
        assert self._agent
        self._unwatch(self._agent.socket.fileno())
        self._agent.close()
        self._agent = None

    def _read_agent(self) -> None:
        assert self._agent
        lines = self._agent.receive()
        if lines is None:
            self._drop_agent()
        self._requests.extend(request for request, _ in lines or ())

    def _work(self, spawns: int) -> None:
        while self._requests and spawns:
            request = self._requests.popleft()
            if handle := getattr(self, f"_do_{request['do']}", None):
                handle(request)
            spawns -= request["do"] == "spawn"

    def _attempt(self, name: str) -> _Attempt:
        if name not in self._attempts:
            self._attempts[name] = _Attempt(name)
        return self._attempts[name]

    def _journal(self, attempt: _Attempt) -> int:
        if attempt.journal is None:
            attempt.journal = os.open(os.path.join(self._spool, attempt.name), os.O_WRONLY | os.O_APPEND)
        return attempt.journal

    def _tell(self, attempt: _Attempt, process: str, event: Line, write: bool = True) -> None:
        line = encode_line({"attempt": attempt.name, "process": process, **event})
        if write:
            with contextlib.suppress(OSError):
                os.write(self._journal(attempt), line)
        self._pass_on(attempt, line)

    def _pass_on(self, attempt: _Attempt, line: bytes) -> None:
        attempt.events.append(line)
        if self._agent:
            self._agent.send_encoded(line)

    def _offer_streams(self, attempt: _Attempt, process: str) -> None:
        ends = attempt.streams[process]
        if self._agent:
            offer = {"attempt": attempt.name, "process": process, "event": "streams", "names": list(ends)}
            self._agent.send({**offer, "mark": attempt.marks.get(process)}, list(ends.values()))

    def _do_spawn(self, request: Line) -> None:
        attempt, process = self._attempt(request["attempt"]), request["process"]
        if process in attempt.spawned:
            return
        first = not attempt.spawned and request["first"]
        if self._agent and self._agent.is_idle() and not request["attach"]:
            self._quiet_until = time.monotonic() + _HEAD_START_SECONDS
        attempt.spawned.add(process)
        attempt.cgroup = request["cgroup"]
        if attempt.orphaned:
            self._tell(
                attempt, process, {"event": "failed", "error": "the job's lease has run out", "fault": False}
            )
            return
        ours: dict[str, int] = {}
        theirs: dict[int, int] = {}
        outcome = inlet = -1
        try:
            intent: Line = {
                "attempt": attempt.name,
                "process": process,
                "event": "forking",
                "keeper": self._identity,
                "at": time.monotonic(),
            }
            line = encode_line(intent)
            if os.write(self._journal(attempt), line) < len(line):
                raise OSError(0, "the spool is full")
            self._pass_on(attempt, line)
            open_streams(request, ours, theirs)
            outcome, inlet = os.pipe()
            ticks = processes.ticks_now()
            pid = self._fork(request, self._journal(attempt), theirs, inlet, first)
        except OSError as error:
            self._tell(
                attempt,
                process,
                {"event": "failed", "error": f"cannot spawn: {error.strerror}", "fault": True},
            )
            _close_all([*ours.values(), outcome])
            return
        except ForkerDied:
            self._tell(attempt, process, {"event": "unshepherded"})
            _close_all([outcome])
            return
        finally:
            _close_all([*theirs.values(), inlet])
        shepherded, started = attempt.cgroup is None, processes.start_time_of_child(pid, ticks)
        self._children[pid] = (attempt, process, shepherded)
        attempt.roots.append((pid, started, not shepherded))
        if ours:
            attempt.streams[process] = ours
            self._offer_streams(attempt, process)
        self._tell(
            attempt, process, {"event": "forked", "pid": pid, "started": started, "shepherd": shepherded}
        )
        os.set_blocking(outcome, False)
        self._outcomes[attempt.name, process] = outcome
        self._watch(outcome, partial(self._read_outcome, attempt, process))

    def _do_fail(self, request: Line) -> None:
        """The agent could not make what the process needs. This puts the failure where all others are."""
        event = {"event": "failed", "error": request["error"], "fault": True}
        self._tell(self._attempt(request["attempt"]), request["process"], event)

    def _fork(self, request: Line, journal: int, streams: dict[int, int], outcome: int, first: bool) -> int:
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
            recipe.run_here(request, streams, join, [journal, outcome])
        return pid

    def _read_outcome(self, attempt: _Attempt, process: str, ended: bool = False) -> None:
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
        self._unwatch(fd)
        os.close(fd)
        self._tell(
            attempt, process, json.loads(failure) if failure else {"event": "running"}, write=not failure
        )

    def _read_news(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                *lines, self._news_buffer = (self._news_buffer + os.read(self._news, 65536)).split(b"\n")
                for event in map(json.loads, lines):
                    self._take_news(event)

    def _take_news(self, event: Line) -> None:
        attempt, process = self._attempts.get(event["attempt"]), event["process"]
        if attempt is None:
            return
        if event["event"] == "shepherded":
            # If its shepherd is killed it becomes our child, and its status is not lost.
            self._children[event["pid"]] = (attempt, process, False)
            attempt.roots.append((event["pid"], event["started"], True))
        elif event["event"] == "exited":
            self._read_outcome(attempt, process, ended=True)
            self._children = {p: c for p, c in self._children.items() if c != (attempt, process, False)}
        self._tell(attempt, process, event, write=False)

    def _reap(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._wakeups, 4096)
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = reaped
                if pid not in self._children or self._children[pid][2]:
                    self._read_news()
                if known := self._children.pop(pid, None):
                    self._quiet_until = 0.0
                    attempt, process, shepherded = known
                    if attempt.streams and not self._agent:
                        # What it wrote to its pipes last would go with the keeper.
                        self._patient_until = time.monotonic() + _AGENT_WAIT_SECONDS
                    self._read_outcome(attempt, process, ended=True)
                    event = {"event": "unshepherded"} if shepherded else shepherd.exit_event(status, usage)
                    self._tell(attempt, process, event)

    def _do_read_log(self, request: Line) -> None:
        answer = {"event": "log", "number": request["number"]}
        ends: list[int] = []
        try:
            ends += os.pipe()
            if not (pid := os.fork()):
                shepherd.close_all_but([ends[1]])
                signal.alarm(request["seconds"])
                logs.copy_log(request, ends[1])
            if self._agent:
                self._agent.send({**answer, "pid": pid}, ends[:1])
        except OSError:
            if self._agent:
                self._agent.send(answer)
        finally:
            _close_all(ends)

    def _do_lease(self, request: Line) -> None:
        attempt = self._attempt(request["attempt"])
        attempt.cgroup = request["cgroup"]
        # Those that an earlier keeper forked.
        attempt.roots = list(
            {*attempt.roots, *((pid, started, part) for pid, started, part in request["roots"])}
        )
        if not attempt.orphaned:
            self._leases[attempt.name] = request["until"]

    def _end_orphans(self) -> None:
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        for attempt in [self._attempts[name] for name, until in self._leases.items() if until <= now]:
            if not attempt.orphaned:
                attempt.orphaned = True
                self._tell(attempt, "", {"event": "orphaned", "at": time.monotonic()})
            if attempt.cgroup:
                cgroups.kill(attempt.cgroup)
            left = cgroups.members(attempt.cgroup) if attempt.cgroup else processes.members(attempt.roots)
            processes.signal_all(() if attempt.cgroup else left, signal.SIGKILL)
            if not left:
                del self._leases[attempt.name]

    def _do_close_input(self, request: Line) -> None:
        if attempt := self._attempts.get(request["attempt"]):
            _close_all([attempt.streams.get(request["process"], {}).pop("stdin", -1)])

    def _do_mark(self, request: Line) -> None:
        if attempt := self._attempts.get(request["attempt"]):
            attempt.marks[request["process"]] = request["mark"]

    def _do_release(self, request: Line) -> None:
        if attempt := self._attempts.get(request["attempt"]):
            attempt.marks.pop(request["process"], None)
            _close_all(list(attempt.streams.pop(request["process"], {}).values()))

    def _do_forget(self, request: Line) -> None:
        self._leases.pop(request["attempt"], None)
        if attempt := self._attempts.pop(request["attempt"], None):
            _close_all([fd for ends in attempt.streams.values() for fd in ends.values()])
            _close_all([-1 if attempt.journal is None else attempt.journal])
            attempt.journal = None


def _close_all(descriptors: list[int]) -> None:
    for fd in descriptors:
        if fd >= 0:
            os.close(fd)
