"""Runs a job with this process's input, output and signals, for `rmgr run`, `bsub -I` and `qsub -I`."""

from __future__ import annotations

import math
import os
import signal
import sys
import time
from contextlib import suppress

from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.following import Follower
from rmgr.frontend.outcome import NOT_RUN, conclude, never_ran
from rmgr.frontend.output import reasons_text, warn
from rmgr.frontend.tasks import ENDING_SIGNALS, GONE, RemoteTask, supervise, write_all
from rmgr.frontend.terminal import Terminal, window_size
from rmgr.frontend.watchdog import Watchdog
from rmgr.model.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.client.messages import Json
    from rmgr.frontend.draft import Draft
    from rmgr.frontend.following import Announce

_MOMENT_SECONDS = 1
_UNREAD_SECONDS = 3.0
_PAUSE_SECONDS = 0.1
_FORWARDED_SIGNALS = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Session:
    """Submits a request by `submit`, and stays with the job until it has ended.

    `on_submitted` is called once, and `on_started` for each attempt, before any of its output.
    """

    def __init__(
        self,
        connection: Connection,
        draft: Draft,
        submit: Callable[[Draft], Json],
        pty: bool,
        on_submitted: Announce = lambda job: None,
        on_started: Announce = lambda job: None,
    ) -> None:
        self._connection = connection
        self._draft = draft
        draft.attach, draft.terminal = True, window_size() if pty else None
        self._submit = submit
        self._pty = pty
        self._on_submitted = on_submitted
        self._on_started = on_started
        self._watchdog = Watchdog()
        self._follower: Follower | None = None
        self._task: RemoteTask | None = None
        self._interrupted = False
        self._output: _Output | None = None
        # The signal on which the job was told to end.
        self._ended_by = 0
        self._terminal = Terminal()

    def run(self) -> int:
        signals = [
            *ENDING_SIGNALS,
            *_FORWARDED_SIGNALS,
            signal.SIGALRM,
            *([signal.SIGWINCH] if self._pty else []),
        ]
        try:
            return supervise(self._follow, signals, self._react)
        except OSError:
            # Nobody is left to read the job's output.
            with suppress(Refusal):
                self._kill()
            raise
        finally:
            self._terminal.restore()

    def _follow(self) -> int:
        try:
            self._watchdog.mark(self._draft)
            job = self._submit(self._draft)
        except Refusal:
            self._watchdog.dismiss()
            raise
        self._watchdog.watch(self._connection, job["id"])
        self._follower = follower = Follower(self._connection, job)
        self._on_submitted(job)
        attempt = 0
        while True:
            job = follower.await_start()
            if job["started_at"]:
                self._on_started(job)
            if job["attempt"] > attempt + 1 and self._missed_a_run(job, attempt):
                warn(
                    f"job {job['id']} is on attempt {job['attempt']}; an earlier one ended before its output was read"
                )
            attempt = job["attempt"]
            streamed = job["started_at"] is not None and self._stream(job)
            job = follower.refresh(_MOMENT_SECONDS if streamed else 0)
            while streamed and _still_in(job, attempt):
                job = follower.refresh(_MOMENT_SECONDS)
            if job["finished"] and job["attempt"] == attempt:
                break
            if _still_in(job, attempt):
                time.sleep(_PAUSE_SECONDS)
            else:
                if self._task is not None:
                    self._task.over = True
                warn(f"job {job['id']} was requeued, and will start again")
        self._watchdog.dismiss()
        return conclude(job, quietly=self._interrupted)

    def _missed_a_run(self, job: Json, followed: int) -> bool:
        """Returns whether an attempt between the one followed and the current one ran the job's command."""
        unstarted = set()
        with suppress(Refusal):
            ended = self._connection.items("/v1/attempts", job=job["id"])
            unstarted = {each["attempt"] for each in ended if each["task"] is None and never_ran(each)}
        return not unstarted.issuperset(range(followed + 1, job["attempt"]))

    def _stream(self, job: Json) -> bool:
        """Passes on the attempt's input and output. Returns False if the output could not be read to its end."""
        if self._task is None or self._task.attempt != job["attempt"]:
            self._task = RemoteTask(self._connection, job["id"], "main", job["attempt"])
        task = self._task
        output = self._output = _Output(self._connection, job["id"])
        try:
            if self._pty:
                self._terminal.make_raw()
                if (size := window_size()) != self._draft.terminal:
                    with suppress(Refusal):
                        task.control(terminal=size)
            # A raw terminal's screen is the job's alone.
            task.on_quiet = None if self._terminal.raw else output.report_suspension
            task.stream(output.write, None if sys.stdin is None or self._draft.stdin else 0)
        except Refusal as refusal:
            if refusal.code not in GONE:
                raise
            return False
        finally:
            self._terminal.restore()
        return True

    def _react(self, number: int) -> None:
        task = self._task if self._task is not None and not self._task.over else None
        try:
            if number == signal.SIGWINCH:
                if task:
                    task.control(terminal=window_size())
            elif number == signal.SIGALRM:
                self._leave_if_unread()
            elif number in _FORWARDED_SIGNALS:
                if task:
                    task.control(signal=number)
            elif number == signal.SIGINT and task and not self._interrupted:
                self._interrupted = True
                task.control(signal=number)
            elif self._follower is None:
                # The master has not answered. If it made a job, the watchdog ends that.
                raise SystemExit(NOT_RUN)
            elif self._ended_by and number == signal.SIGINT:
                # The job has been told to end, and the user will not wait for that.
                raise KeyboardInterrupt
            else:
                self._ended_by = number
                self._kill()
                self._leave_if_unread()
        except Refusal as refusal:
            if self._ended_by:
                raise Refusal(refusal.code, f"the job could not be killed: {refusal.message}") from None
            if number != signal.SIGWINCH:
                warn(f"the signal was not passed on: {refusal.message}")

    def _leave_if_unread(self) -> None:
        """Once the job has been told to end, a reader that takes nothing must not keep this command alive."""
        if self._ended_by:
            if self._output and time.monotonic() - self._output.writing_since > _UNREAD_SECONDS:
                raise SystemExit(128 + self._ended_by)
            signal.alarm(1)

    def _kill(self) -> None:
        if self._follower is not None:
            self._follower.kill()


def _still_in(job: Json, attempt: int) -> bool:
    return not job["finished"] and job["state"] != "pending" and job["attempt"] == attempt


class _Output:
    """Passes a job's output on, and says between its lines when the job is suspended and resumed."""

    def __init__(self, connection: Connection, job: str) -> None:
        self._connection = connection
        self._job = job
        self._suspended = False
        self._mid_line = False
        self.writing_since = math.inf
        self._onto_stderr = {2}
        with suppress(OSError):
            if os.path.sameopenfile(1, 2):
                self._onto_stderr.add(1)

    def write(self, fd: int, data: bytes) -> None:
        if self._suspended:
            self.report_suspension()
        self.writing_since = time.monotonic()
        write_all(fd, data)
        self.writing_since = math.inf
        if fd in self._onto_stderr:
            self._mid_line = not data.endswith(b"\n")

    def report_suspension(self) -> None:
        if self._mid_line and not os.isatty(2):
            return
        # Whatever is wrong with the job shows in its output too, and is dealt with there.
        with suppress(Refusal):
            job = self._connection.get(path_of("jobs", self._job))
            if job["state"] == "suspended" and not self._suspended:
                self._say(f"is suspended: {reasons_text(job) or 'no reason is known'}")
            elif job["state"] == "running" and self._suspended:
                self._say("has resumed")
            if job["state"] != "unknown":
                self._suspended = job["state"] == "suspended"

    def _say(self, news: str) -> None:
        if self._mid_line:
            write_all(2, b"\n")
            self._mid_line = False
        warn(f"job {self._job} {news}")
