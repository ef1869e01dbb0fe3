"""Running tasks inside the job that calls: `rmgr launch`, `rmgr exec`, `blaunch` and `qrsh -inherit`."""

from __future__ import annotations

import os
import signal
import sys
import threading
from queue import SimpleQueue

from rmgr.client.discovery import local_endpoints
from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.origin import current_dir, environment, split_environment, utf8
from rmgr.frontend.outage import ride_out_restarts
from rmgr.frontend.output import warn
from rmgr.frontend.tasks import ENDING_SIGNALS, RemoteTask, supervise, write_all
from rmgr.model.errors import Refusal, invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.client.messages import Json

# Each task takes a thread and a socket here.
MAX_TASKS = 4096
_LONGEST_LINE_BYTES = 2**20
# The time between passing a signal on and killing the tasks that are left.
_GRACE_SECONDS = 10
_CANNOT_START = 127
# The status that `rmgr wait` gives when the real one was lost. The task has run, and may have succeeded.
_NO_STATUS = 125


def this_job(command: str) -> tuple[Connection, str]:
    job, agent_dir = os.environ.get("RMGR_JOB_ID"), os.environ.get("RMGR_AGENT_DIR")
    if not job:
        raise invalid(f"{command} works only inside a job, and RMGR_JOB_ID is not set")
    connection = ride_out_restarts(Connection(local_endpoints(agent_dir) if agent_dir else None))
    # The agent that started this job is known to exist, so its absence is a restart: the job must not fail.
    connection.masters.reached = bool(agent_dir)
    return connection, job


def requeue_this_job() -> Json:
    connection, job = this_job("requeue")
    # The job gets this at once, and its script must still see the command succeed.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return connection.post(path_of("jobs", job, "requeue-self"))


def allow_many_sockets() -> None:
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def task_status(last: Json) -> int:
    """Returns the exit status for a task, given the last piece of its output."""
    if last["signal"]:
        return 128 + int(last["signal"])
    if last["exit_code"] is not None:
        return int(last["exit_code"])
    # An older agent or master gives only the words.
    code = last.get("error_code") or (last["error"] or "").replace(" ", "_")
    return _NO_STATUS if code == "status_lost" else _CANNOT_START


class _Lines:
    """Writes one task's output in whole lines, so that the lines of different tasks are not mixed."""

    _writing = threading.Lock()

    def __init__(self) -> None:
        self._partial = {1: b"", 2: b""}

    def write(self, fd: int, data: bytes) -> None:
        data = self._partial[fd] + data
        end = data.rfind(b"\n") + 1
        if len(data) - end > _LONGEST_LINE_BYTES:
            end = len(data)
        self._partial[fd] = data[end:]
        with self._writing:
            write_all(fd, data[:end])

    def finish(self) -> None:
        for fd, partial in self._partial.items():
            if partial:
                self.write(fd, b"\n")


class Tasks:
    def __init__(self, connection: Connection, job: str, requests: list[Json], by_lines: bool) -> None:
        self._connection = connection
        self._job = job
        self._requests = requests
        self._by_lines = by_lines
        self._started: list[RemoteTask] = []
        self._results: SimpleQueue[int | Exception] = SimpleQueue()
        self._signal: int | None = None

    def run(self) -> int:
        try:
            status = supervise(self._work, (*ENDING_SIGNALS, signal.SIGALRM), self._react)
        except (Refusal, OSError):
            self._signal = signal.SIGKILL
            self._signal_all(signal.SIGKILL)
            raise
        return status or (128 + self._signal if self._signal and self._by_lines else 0)

    def _work(self) -> int:
        cwd, env = utf8(current_dir(), "the directory"), split_environment(environment())[0]
        for rank, request in enumerate(self._requests):
            if self._signal:
                break
            task = RemoteTask.start(
                self._connection, self._job, request | {"cwd": cwd, "env": env | request.get("env", {})}
            )
            self._started.append(task)
            if self._signal:
                task.control(signal=self._signal)
            threading.Thread(target=self._carry, args=(task, rank), daemon=True).start()
        first_failure = 0
        for _ in self._started:
            result = self._results.get()
            if isinstance(result, Exception):
                raise result
            first_failure = first_failure or result
        return first_failure if self._started else 128 + (self._signal or 0)

    def _carry(self, task: RemoteTask, rank: int) -> None:
        lines = _Lines()
        write: Callable[[int, bytes], None] = (
            lines.write if self._by_lines and self._requests[1:] else write_all
        )
        try:
            last = task.stream(write, 0 if rank == 0 and sys.stdin is not None else None)
            lines.finish()
        except Exception as error:
            self._results.put(error)
            return
        if last["error"]:
            warn(f"{self._requests[rank]['host']}: {last['error']}")
        self._results.put(task_status(last))

    def _react(self, number: int) -> None:
        if self._signal is None:
            self._signal = number
            self._signal_all(number)
            signal.alarm(_GRACE_SECONDS)
        else:
            self._signal_all(signal.SIGKILL)
            raise SystemExit(128 + self._signal)

    def _signal_all(self, number: int) -> None:
        for task in list(self._started):
            try:
                if not task.over:
                    task.control(signal=number)
            except Refusal as refusal:
                # Tasks that cannot be reached still end with their job.
                if refusal.status == 503:
                    return
