"""Runs one step of a job: gets its share from the master, starts a runner on each of its hosts, and joins them."""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.launcher import allow_many_sockets, task_status
from rmgr.frontend.origin import current_dir, environment, split_environment, utf8
from rmgr.frontend.output import warn
from rmgr.frontend.steps import frames
from rmgr.frontend.tasks import ENDING_SIGNALS, RemoteTask, supervise, write_all
from rmgr.frontend.terminal import Terminal, window_size
from rmgr.frontend.watchdog import Watchdog
from rmgr.model.errors import Refusal
from rmgr.model.limits import MAX_CHUNK_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from rmgr.client.messages import Json

_HOLD_SECONDS = 30
# Between a signal that ends the tasks and SIGKILL, unless the job has a longer grace.
_GRACE_SECONDS = 10
_INPUT_BYTES = 2**16
_CANNOT_START = 127


class Rank:
    """One task of a step, and once it has ended, how."""

    exit_code: int | None = None
    signal: int | None = None
    # Why it could not start, or its end is not known.
    error: str | None = None
    errno: int | None = None
    cpu_seconds = 0.0
    peak_mem = 0
    # It has joined the MPI world.
    joined = False

    def __init__(self, rank: int, local_rank: int, host_rank: int, host: str) -> None:
        self.rank, self.local_rank, self.host_rank, self.host = rank, local_rank, host_rank, host

    @property
    def status(self) -> int:
        return (
            128 + self.signal if self.signal else _CANNOT_START if self.exit_code is None else self.exit_code
        )


class _Runner(RemoteTask):
    """It is fed frames, and not a file."""

    outbox: SimpleQueue[bytes]

    def _read(self, fd: int | None) -> bytes:
        return self.outbox.get()


class Launcher:
    """Set what differs of the attributes, or override the methods that have a docstring, and call `run`."""

    label = False
    by_lines = True
    append = False
    pty = False
    # The ranks that get this command's input. None is all.
    input_to: tuple[int, ...] | None = (0,)
    kills_on_bad_exit = False
    # None: where there are several tasks.
    pmi: bool | None = None
    # They are passed on to the tasks, and do not end the step.
    forwarded: tuple[int, ...] = ()
    grace_seconds: float = _GRACE_SECONDS
    # False: it is refused with `no_room` while other steps have its share.
    waits = True

    def __init__(self, connection: Connection, job: str, request: Json, command: list[str]) -> None:
        self.connection, self.job, self.request, self.command = connection, job, request, command
        self.cwd = utf8(current_dir(), "the directory")
        self.env = split_environment(environment())[0]
        # As the HTTP API shows it.
        self.step: Json = {}
        self.ranks: list[Rank] = []
        # In the order of their ends.
        self.ended: list[Rank] = []
        # The signal with which this command was told to end, and the status that MPI_Abort was given.
        self.interrupted_by: int | None = None
        self.aborted_with: int | None = None
        self._outboxes: list[SimpleQueue[bytes]] = []
        self._runners: list[RemoteTask] = []
        self._news: SimpleQueue[tuple[int, int, int, bytes] | Exception] = SimpleQueue()
        # A host, and how many of its tasks still read.
        self._taken: SimpleQueue[tuple[int, int]] = SimpleQueue()
        self._sinks, self._writing = {1: 1, 2: 2}, threading.Lock()
        self._terminal = Terminal()
        self._ending_with: int | None = None

    def variables(self, rank: Rank) -> Mapping[str, str | None]:
        """The task's own. None removes one."""
        return {}

    def outputs(self, rank: Rank) -> tuple[str | None, str | None]:
        """Files for the task's output and its errors, in place of this command's."""
        return None, None

    def input(self, rank: Rank) -> str | None:
        """A file on the task's host for it to read, in place of this command's input."""
        return None

    def on_waiting(self, refusal: Refusal) -> None:
        """Called once, if other steps have its share."""
        warn(f"waiting, because {refusal.message}")

    def on_end(self, rank: Rank) -> None:
        """Called for each task."""
        if rank.error:
            warn(f"{rank.host}: {rank.error}")

    def decisive(self) -> Rank:
        """The task whose end is the step's."""
        return next((rank for rank in self.ended if rank.status), self.ended[0])

    def run(self) -> int:
        signals = (*ENDING_SIGNALS, signal.SIGALRM, *self.forwarded, *[signal.SIGWINCH] * self.pty)
        allow_many_sockets()
        try:
            return supervise(self._work, signals, self._react)
        except BrokenPipeError:
            # With nobody to read them, the runners would hold their share until the end of the grace.
            self._kill_all()
            raise
        finally:
            self._terminal.restore()

    def _work(self) -> int:
        self.step = self._begin()
        # Whatever becomes of this command from here on, the step ends with it and frees its share.
        watchdog = Watchdog()
        watchdog.watch(self.connection, f"{self.job}/{self.step['number']}")
        hosts = self.step["hosts"]
        by_host = [
            [Rank(rank, local, index, host["name"]) for local, rank in enumerate(host["ranks"])]
            for index, host in enumerate(hosts)
        ]
        self.ranks = sorted((rank for ranks in by_host for rank in ranks), key=lambda rank: rank.rank)
        outputs = self._outputs()
        outboxes: list[SimpleQueue[bytes]] = [SimpleQueue() for _ in hosts]
        for index, ranks in enumerate(by_host):
            _put(outboxes[index], frames.PLAN, 0, json.dumps(self._plan(ranks, outputs)).encode())
        self._outboxes = outboxes
        if self.pty:
            self._terminal.make_raw()
        for index, ranks in enumerate(by_host):
            threading.Thread(target=self._carry, args=(index, ranks), daemon=True).start()
        readers = {rank.host_rank for rank in self.ranks if self._reads(rank)}
        threading.Thread(target=self._feed, args=(readers,), daemon=True).start()
        self._follow()
        self._terminal.restore()
        last = self.decisive()
        result = {
            "signal": last.signal if self.aborted_with is None else None,
            "exit_code": (None if last.signal else last.status)
            if self.aborted_with is None
            else self.aborted_with,
            "cpu_seconds": sum(rank.cpu_seconds for rank in self.ranks),
            "peak_mem": max(rank.peak_mem for rank in self.ranks),
        }
        self.connection.post(path_of("jobs", self.job, "steps", str(self.step["number"]), "end"), result)
        watchdog.dismiss()
        return self.aborted_with or last.status

    def _begin(self) -> Json:
        hold = 0
        while True:
            try:
                return self.connection.post(path_of("jobs", self.job, "steps"), self.request, wait=hold)
            except Refusal as refusal:
                if refusal.code != "no_room" or not self.waits:
                    raise
                if not hold:
                    self.on_waiting(refusal)
            hold = _HOLD_SECONDS

    def _outputs(self) -> list[list[str | None]]:
        """A file that several hosts share is written here, since each would empty it, and NFS cannot append."""
        paths = [list(self.outputs(rank)) for rank in self.ranks]
        opened: dict[str, int] = {}
        for stream in (1, 2) if len(self.step["hosts"]) > 1 else ():
            [path, *others] = {own[stream - 1] for own in paths}
            if path and not others:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if self.append else os.O_TRUNC)
                try:
                    os.makedirs(os.path.dirname(whole := os.path.join(self.cwd, path)), exist_ok=True)
                    self._sinks[stream] = opened[path] = opened.get(path) or os.open(whole, flags, 0o666)
                except OSError as error:
                    raise Refusal("invalid", f"cannot write {path}: {error.strerror}") from None
                for own in paths:
                    own[stream - 1] = None
        return paths

    def _reads(self, rank: Rank) -> bool:
        if self.pty:
            return rank.rank == 0
        return (self.input_to is None or rank.rank in self.input_to) and not self.input(rank)

    def _plan(self, ranks: list[Rank], outputs: list[list[str | None]]) -> Json:
        step, size = self.step, len(self.ranks)
        gpus, each = step["hosts"][ranks[0].host_rank]["gpus"], step["gpus_per_task"]
        pmi = size > 1 if self.pmi is None else self.pmi
        shared = {
            "RMGR_STEP": step["number"],
            "RMGR_SIZE": size,
            "RMGR_HOST_RANK": ranks[0].host_rank,
            "RMGR_HOST_COUNT": len(step["hosts"]),
        }
        return {
            "command": self.command,
            "env": {name: str(value) for name, value in shared.items()},
            "size": size,
            "world": f"{self.job}-{step['number']}",
            "pmi": pmi,
            "hosts": [host["name"] for host in step["hosts"]],
            "hosts_of_ranks": [rank.host_rank for rank in self.ranks] if pmi else [],
            "label": self.label,
            "by_lines": self.by_lines and size > 1,
            "append": self.append,
            "terminal": list(window_size().values()) if self.pty else None,
            "ranks": [
                {
                    "rank": rank.rank,
                    "env": {
                        "RMGR_RANK": str(rank.rank),
                        "RMGR_LOCAL_RANK": str(rank.local_rank),
                        **self.variables(rank),
                    },
                    "gpus": gpus[rank.local_rank * each :][:each] if each else gpus,
                    "stdin": self._reads(rank) or self.input(rank),
                    "outputs": outputs[rank.rank],
                }
                for rank in ranks
            ],
        }

    def _carry(self, index: int, ranks: list[Rank]) -> None:
        """One host's part. Its end is told with no kind."""
        heard = frames.Frames()

        def take(fd: int, data: bytes) -> None:
            for kind, number, body in heard.take(data) if fd == 1 else [(frames.STDERR, 0, data)]:
                if kind in (frames.STDOUT, frames.STDERR):
                    with self._writing:
                        write_all(self._sinks[kind], body)
                elif kind == frames.TAKEN:
                    self._taken.put((index, number))
                else:
                    self._news.put((index, kind, number, body))

        try:
            request = {"host": ranks[0].host, "step": self.step["number"], "cwd": self.cwd, "env": self.env}
            runner = _Runner.start(self.connection, self.job, request)
            runner.outbox = self._outboxes[index]
            self._runners.append(runner)
            self._news.put((index, 0, 0, json.dumps(runner.stream(take, None)).encode()))
        except Exception as error:
            self._news.put(error)
        finally:
            self._taken.put((index, 0))

    def _follow(self) -> None:
        hosts = live = len(self._outboxes)
        at_barrier: list[bytes] = []
        is_mpi, unended = False, dict(enumerate(self.ranks))
        while live:
            if isinstance(news := self._news.get(), Exception):
                raise news
            index, kind, number, body = news
            before = len(self.ended)
            if kind == frames.EXIT:
                vars(rank := unended.pop(number)).update(json.loads(body))
                self.ended.append(rank)
            elif kind == frames.BARRIER and len(at_barrier := [*at_barrier, body]) == hosts:
                self._tell_all(frames.RELEASE, 0, b"[%s]" % b",".join(at_barrier))
                at_barrier = []
            elif kind == frames.ABORT and self.aborted_with is None:
                self.aborted_with = number
            elif not kind:
                live -= 1
                lost = [rank for rank in unended.values() if rank.host_rank == index]
                self.ended += [_lost(unended.pop(rank.rank), json.loads(body)) for rank in lost]
            for rank in self.ended[before:]:
                self.on_end(rank)
            is_mpi |= kind == frames.JOINED
            news_of = self.ended if kind == frames.JOINED else self.ended[before:]
            # The others would wait for ever for a rank that has failed, or that never came.
            hangs = is_mpi and any(rank.status or not rank.joined for rank in news_of)
            is_bad = self.kills_on_bad_exit and any(rank.status for rank in news_of)
            if unended and (hangs or is_bad or kind == frames.ABORT) and not self._ending_with:
                self._end_with(signal.SIGTERM)

    def _feed(self, hosts: set[int]) -> None:
        """Each piece only once all have taken the last, and no more once nobody reads."""
        while hosts:
            data = _next_input()
            for index in hosts:
                _put(self._outboxes[index], frames.INPUT, 0, data)
            if not data:
                return
            awaited = set(hosts)
            while awaited:
                index, readers = self._taken.get()
                awaited.discard(index)
                if not readers:
                    hosts.discard(index)

    def _tell_all(self, kind: int, number: int, data: bytes = b"") -> None:
        for outbox in self._outboxes:
            _put(outbox, kind, number, data)

    def _react(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._tell_all(frames.RESIZE, 0, json.dumps(list(window_size().values())).encode())
        elif number in self.forwarded:
            self._tell_all(frames.SIGNAL, number)
        elif not self._outboxes:
            raise SystemExit(128 + number)
        elif number == signal.SIGALRM and not self.interrupted_by:
            self._kill_all()
        elif self.interrupted_by:
            self._kill_all()
            raise SystemExit(128 + self.interrupted_by)
        else:
            self.interrupted_by = number
            self._end_with(number)

    def _end_with(self, number: int) -> None:
        self._ending_with = number
        signal.alarm(max(1, round(self.grace_seconds if self.interrupted_by else _GRACE_SECONDS)))
        # One that came to the whole job has reached the tasks already, which only their runner can tell.
        self._tell_all(frames.SIGNAL, number)

    def _kill_all(self) -> None:
        for runner in list(self._runners):
            try:
                if not runner.over:
                    runner.control(signal=signal.SIGKILL)
            except Refusal as refusal:
                # Tasks that cannot be reached still end with their job.
                if refusal.status == 503:
                    return


def _put(outbox: SimpleQueue[bytes], kind: int, number: int, data: bytes) -> None:
    whole = frames.frame(kind, number, data)
    with _PUTTING:
        for start in range(0, len(whole), MAX_CHUNK_BYTES):
            outbox.put(whole[start : start + MAX_CHUNK_BYTES])


_PUTTING = threading.Lock()


def _lost(rank: Rank, last: Json) -> Rank:
    """Its runner has ended first, mostly by the signal that killed them both."""
    rank.signal, rank.error = last["signal"], last["error"]
    if not rank.signal:
        rank.exit_code = task_status(last) or 1
    return rank


def _next_input() -> bytes:
    """A terminal cannot be read from the background, and that is taken for its end."""
    with suppress(OSError):
        if sys.stdin is not None and select.select([0], [], [])[0]:
            return os.read(0, _INPUT_BYTES)
    return b""
