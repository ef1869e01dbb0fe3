"""Carries a task's input and output over the API, and handles the signals that arrive meanwhile."""

from __future__ import annotations

import errno
import json
import os
import select
import signal
import threading
import time
from binascii import a2b_base64, b2a_base64
from contextlib import suppress

from rmgr.client.messages import Call, Reply, path_of
from rmgr.client.transport import Connection
from rmgr.frontend.outage import impatient
from rmgr.frontend.readahead import ReadAhead
from rmgr.model.errors import Refusal
from rmgr.model.limits import MAX_CHUNK_BYTES
from rmgr.system.heap import reuse_large_buffers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Self

    from rmgr.client.messages import Json

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The codes with which a task's routes say that its attempt is over.
GONE = ("not_found", "conflict")
_HOLD_SECONDS = 30
_QUIET_SECONDS = 3
_PAUSE_SECONDS = 0.2
_AGENT_RESTART_SECONDS = 60
_LARGE_BYTES = 2**17
# For writing a large piece. A slower reader gains nothing by pieces ahead, and would wait for them after a Ctrl-C.
_QUICK_SECONDS = 0.1
_BYTES = "application/octet-stream"


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


def supervise(work: Callable[[], int], signals: Iterable[int], react: Callable[[int], None]) -> int:
    """Runs `work` in a thread and returns its result. Calls `react` for each signal, outside any handler."""
    outcome: list[int | BaseException] = []
    # A signal that came just before a wait on a lock began would not end it. A byte in a pipe stays.
    woken, wake = os.pipe()
    os.set_blocking(wake, False)

    def worker() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, previous)
        try:
            outcome.append(work())
        except BaseException as error:
            outcome.append(error)
        os.write(wake, b"\0")

    earlier_fd = signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    previous = {
        number: signal.signal(number, lambda *_: None)
        for number in signals
        # Under nohup, a hang-up is to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
    # So that reading a terminal from the background fails, and does not stop this process.
    previous[signal.SIGTTIN] = signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    try:
        threading.Thread(target=worker, daemon=True).start()
        while number := os.read(woken, 1)[0]:
            if number in previous:
                react(number)
    finally:
        # One that `react` has asked for would end the process once its handler is gone.
        signal.alarm(0)
        for number, handler in previous.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_fd)
    os.close(woken)
    os.close(wake)
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0]


def _piece_in(reply: Reply) -> Json:
    if reply.headers.get("content-type") != _BYTES:
        # From a master that has yet to be upgraded.
        piece = reply.json()
        return piece | {name: a2b_base64(piece[name]) for name in ("stdout", "stderr")}
    body, start = reply.body, reply.body.index(b"\n") + 1
    head: Json = json.loads(body[:start])
    stderr = body[start + head["stdout"] :]
    # Cut down where it lies, which takes no copy.
    del body[start + head["stdout"] :], body[:start]
    return head | {"stdout": body, "stderr": stderr}


class RemoteTask:
    def __init__(self, connection: Connection, job: str, task: str, attempt: int | None = None) -> None:
        self._connection = connection
        self._job_path = path_of("jobs", job)
        self._path = path_of("jobs", job, "tasks", task)
        self.attempt = attempt
        # It has ended, so it gets no more input or signals.
        self.over = False
        # Called whenever the task has written nothing for a few seconds.
        self.on_quiet: Callable[[], None] | None = None
        self._after = 0
        self._feeder: threading.Thread | None = None

    @classmethod
    def start(cls, connection: Connection, job: str, request: Json) -> Self:
        deadline = time.monotonic() + _AGENT_RESTART_SECONDS
        while True:
            try:
                return cls(connection, job, connection.post(path_of("jobs", job, "tasks"), request)["id"])
            except Refusal as refusal:
                if refusal.code != "host_unavailable" or time.monotonic() > deadline:
                    raise
            time.sleep(_PAUSE_SECONDS)

    def stream(self, on_output: Callable[[int, bytes], None], input_fd: int | None) -> Json:
        """Feeds the task from `input_fd`, gives its output to `on_output` with 1 or 2, and returns the last piece.

        If it is called again after a refusal, it continues where it stopped.
        """
        if self._feeder is None:
            self._feeder = threading.Thread(target=self._push, args=(input_fd,), daemon=True)
            self._feeder.start()
        last = self._pull(on_output)
        self.over = True
        return {name: value for name, value in last.items() if name not in ("stdout", "stderr")}

    def control(self, **what: object) -> None:
        connection = impatient(self._connection)
        try:
            connection.post(self._path + "/control", what)
        except Refusal as refusal:
            if refusal.code not in GONE:
                raise
        finally:
            connection.close()

    def _pull(self, on_output: Callable[[int, bytes], None]) -> Json:
        reuse_large_buffers()
        with ReadAhead(self._next_piece) as coming:
            is_quick = False
            while True:
                piece = coming.take(self._after) or self._next_piece(self._after)
                is_large, began = len(piece["stdout"]) >= _LARGE_BYTES, time.monotonic()
                if is_large and is_quick and not piece["finished"]:
                    coming.ask(piece["sequence"])
                for fd, name in ((1, "stdout"), (2, "stderr")):
                    if piece[name]:
                        on_output(fd, piece[name])
                is_quick = is_large and time.monotonic() - began < _QUICK_SECONDS
                if self.on_quiet and piece["sequence"] == self._after and not piece["finished"]:
                    self.on_quiet()
                self._after = piece["sequence"]
                if piece["finished"]:
                    # Only asking again lets the agent release the last piece.
                    with suppress(Refusal):
                        self._connection.get(self._path + "/output", after=self._after, wait=0)
                    return piece

    def _push(self, fd: int | None) -> None:
        sequence, data = 1, self._read(fd)
        while not self.over:
            body = {"sequence": sequence, "data": b2a_base64(data, newline=False).decode(), "eof": not data}
            try:
                answer = self._connection.post(self._path + "/input", body, wait=_HOLD_SECONDS)
            except Refusal:
                # Whatever is wrong with the task shows in its output too, and is dealt with there.
                time.sleep(_PAUSE_SECONDS)
                continue
            if answer["closed"] or (answer["taken"] and not data):
                return
            if answer["taken"]:
                sequence, data = sequence + 1, self._read(fd)

    def _read(self, fd: int | None) -> bytes:
        """Returns the next input, or b"" at its end. Once the task is over, it leaves the input unread."""
        while fd is not None and not self.over:
            try:
                if select.select([fd], [], [], _PAUSE_SECONDS)[0] and not self.over:
                    return os.read(fd, MAX_CHUNK_BYTES)
            except OSError as error:
                if error.errno not in (errno.EIO, errno.EAGAIN):
                    break
                time.sleep(_PAUSE_SECONDS)
        return b""

    def _next_piece(self, after: int, ahead: int = 0) -> Json:
        """Returns the next piece of output. While the agent is not connected, it retries until the attempt ends."""
        wait = _QUIET_SECONDS if self.on_quiet or ahead else _HOLD_SECONDS
        call = Call("GET", self._path + "/output", {"after": after, "wait": wait, "ahead": ahead or None})
        call.accepts = _BYTES
        while True:
            try:
                return _piece_in(self._connection.send(call))
            except Refusal as refusal:
                if refusal.code != "host_unavailable":
                    raise
            time.sleep(_PAUSE_SECONDS)
            job = self._connection.get(self._job_path)
            if self.attempt is None:
                self.attempt = job["attempt"]
            if job["finished"] or job["state"] == "pending" or job["attempt"] != self.attempt:
                raise Refusal("conflict", f"job {job['id']} no longer runs there")
