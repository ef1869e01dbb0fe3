"""The master's questions about what is inside a job: its tasks, their streams, and its output files."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import resource
from collections.abc import Awaitable, Callable
from functools import partial

from rmgr.model.errors import Refusal
from rmgr.model.limits import MAX_CHUNK_BYTES
from rmgr.model.records import Result
from rmgr.model.views import TaskOutput
from rmgr.system.accounts import Account
from rmgr.wire.messages import SHELL_SUFFIX, ControlTask, LogChunk, ReadLog, ReadTask, StartTask, TaskQuestion
from rmgr_agent.jobs.attempt.attempt import Attempt
from rmgr_agent.jobs.attempt.progress import MAIN, TASK_PREFIX, attempt_name
from rmgr_agent.jobs.attempt.table import AttemptTable
from rmgr_agent.jobs.executor import LocalExecutor
from rmgr_agent.jobs.programs.commands import Commands
from rmgr_agent.jobs.programs.spawns import credentials
from rmgr_agent.jobs.services import HostServices
from rmgr_agent.jobs.tasks.streams import Streams
from rmgr_agent.keeper.protocol import Hold, LogHead, LogOpened, OpenLog, StreamsOffered
from rmgr_agent.keeper.streams import DESCRIPTORS, has_output
from rmgr_agent.keeper.wards import close_all

MAX_LIVE_TASKS = 1024
MAX_LOG_READS = 64
LOG_SECONDS = 8
# After a task has ended: for its last output to be fetched, and then for that request to be repeated.
_UNREAD_SECONDS, _REPEAT_SECONDS = 600.0, 60.0


class Tasks:
    def __init__(
        self,
        services: HostServices,
        table: AttemptTable,
        executors: dict[str, LocalExecutor],
        account_of: Callable[[str, bool], Awaitable[Account]],
        touch: Callable[[Attempt], None],
        on_release: Callable[[str], None],
    ) -> None:
        self._services = services
        self._table = table
        self._executors = executors
        self._account_of = account_of
        self._touch = touch
        self._on_release = on_release
        # By attempt, then process.
        self._streams: dict[str, dict[str, Streams]] = {}
        self._log_reads: dict[int, asyncio.Future[list[int]]] = {}
        self._last_read = 0

    def open(self, attempt: str, process: str) -> Streams:
        known = self._streams.setdefault(attempt, {})
        if process not in known:
            tell_keeper = partial(self._services.keeper.send, at_once=True)
            known[process] = Streams(attempt, process, tell_keeper)
        return known[process]

    def on_event(self, event: StreamsOffered | LogOpened, descriptors: list[int]) -> None:
        if (
            event["event"] == "streams"
            and len(descriptors) == len(event["names"])
            and event["attempt"] in self._table.attempts
            and not (streams := self.open(event["attempt"], event["process"])).connected
        ):
            ends = dict(zip(event["names"], descriptors, strict=True))
            try:
                streams.connect(ends, event.get("mark"))
            except OSError:
                close_all(list(ends.values()))
        elif (
            event["event"] == "log" and (answer := self._log_reads.get(event["number"])) and not answer.done()
        ):
            answer.set_result(descriptors)
        else:
            close_all(descriptors)

    def hand_over(self) -> None:
        """To a keeper that has taken the place of the one that held them, so that they still outlive the agent."""
        for attempt, known in self._streams.items():
            for process, streams in known.items():
                if streams.connected:
                    request: Hold = {
                        "do": "hold",
                        "attempt": attempt,
                        "process": process,
                        "names": [*streams.ends],
                    }
                    with contextlib.suppress(OSError):
                        self._services.keeper.send(request, True, [*streams.ends.values()])

    def holds(self, attempt: str) -> bool:
        """Whether it has output that its reader does not."""
        return any(has_output(streams.ends) for streams in self._streams.get(attempt, {}).values())

    def drop(self, attempt: str) -> None:
        for streams in self._streams.pop(attempt, {}).values():
            streams.close()

    def follow(self, attempt: Attempt) -> None:
        """Tells the attempt's streams whose process has ended."""
        whole = attempt.progress.result
        for name, streams in self._streams.get(attempt.name, {}).items():
            process = attempt.processes.get(name)
            ended = process.result() if process and process.ended else whole and Result(whole.reason)
            if ended and (streams.result is None or (whole and not streams.abandoned)):
                streams.result, streams.abandoned = ended, whole is not None
                streams.used_at = asyncio.get_running_loop().time()
                streams.wake()

    def _release(self, attempt: str, process: str, streams: Streams) -> None:
        if streams.connected:
            streams.close()
            self._services.keeper.send({"do": "release", "attempt": attempt, "process": process})
            self._on_release(attempt)

    def drop_stale(self, pressed: bool = False) -> None:
        """When `pressed` for descriptors, it does not wait to hear that a last piece has arrived."""
        now = asyncio.get_running_loop().time()
        for attempt, known in list(self._streams.items()):
            for process, streams in list(known.items()):
                kept = _REPEAT_SECONDS if streams.delivered else _UNREAD_SECONDS
                expired = streams.result is not None and now - streams.used_at > kept
                if expired or (pressed and streams.delivered):
                    self._release(attempt, process, streams)
                if expired:
                    del known[process]
            if not known:
                del self._streams[attempt]

    async def read(self, question: ReadTask) -> TaskOutput:
        streams = self.streams(question)
        if question.ahead:
            return await streams.read_ahead(question.after, question.ahead, question.wait)
        output = await streams.read(question.after, question.wait)
        if streams.acknowledged:
            self._release(attempt_name(question.job, question.attempt), _process_of(question), streams)
        return output

    def start(self, question: StartTask) -> None:
        attempt, name = self._table.find(question.job, question.attempt), TASK_PREFIX + question.task
        if attempt is None or attempt.progress.result or attempt.progress.ending:
            raise Refusal("conflict", f"job {question.job} is not running here")
        executor = self._executors[attempt.name]
        if name in attempt.processes or name in executor.tasks:
            return
        most = MAX_LIVE_TASKS if question.oversubscribe else min(attempt.start.max_tasks, MAX_LIVE_TASKS)
        if attempt.live_tasks() >= most and not name.endswith(SHELL_SUFFIX):
            raise Refusal("over_limit", f"job {question.job} may run {most} tasks at once here, and does")
        self._check_room(attempt)
        executor.tasks[name] = question
        attempt.queued_tasks.append(name)
        self.open(attempt.name, name)
        self._touch(attempt)

    def _check_room(self, attempt: Attempt) -> None:
        """A task holds descriptors until its output has been fetched. Jobs must still be able to start."""
        # The keeper has each twice while it passes them to a new agent.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // (2 * DESCRIPTORS + 2)
        self.drop_stale(
            pressed=sum(s.connected for known in self._streams.values() for s in known.values()) >= most
        )
        unread = {name: sum(not s.delivered for s in known.values()) for name, known in self._streams.items()}
        if sum(unread.values()) >= most or unread.get(attempt.name, 0) >= min(MAX_LIVE_TASKS, most // 2):
            raise Refusal(
                "over_limit", "too many tasks here are running, or have output that nobody has fetched"
            )

    def streams(self, question: TaskQuestion) -> Streams:
        found = self._streams.get(attempt_name(question.job, question.attempt), {}).get(_process_of(question))
        attempt = self._table.find(question.job, question.attempt)
        if found is None and attempt and question.task != MAIN and _process_of(question) in attempt.processes:
            # Its pipes have gone with an earlier agent and keeper, but its status is known or will be.
            found = self.open(attempt.name, _process_of(question))
            self.follow(attempt)
        if found is None:
            raise Refusal("not_found", f"job {question.job} has no task {question.task} here")
        return found

    def control(self, question: ControlTask) -> None:
        streams = self.streams(question)
        if question.size:
            streams.resize(question.size)
        attempt = self._table.find(question.job, question.attempt)
        if question.signal and attempt and not streams.result:
            process = attempt.processes.get(_process_of(question))
            if process is None or process.pid is None:
                raise Refusal("conflict", f"task {question.task} has not started, so it cannot be signalled")
            attempt.executor.signal(question.signal, process)

    async def read_log(self, question: ReadLog) -> LogChunk:
        """By a child of the keeper that has become the job's user, and may hang without harm."""
        if len(self._log_reads) >= MAX_LOG_READS:
            raise Refusal("too_many", f"{MAX_LOG_READS} output files are being read here already")
        services, start = self._services, question.start
        try:
            account = await self._account_of(start.user, start.allow_root)
        except OSError as error:
            raise Refusal("host_unavailable", f"on {services.host}, {error.strerror}") from None
        executor = self._executors.get(attempt_name(question.job, question.attempt))
        folder = executor.own_folder if executor else None
        if start.launch.snapshot and not folder:
            raise Refusal("host_unavailable", f"the job has no folder on {services.host} just now")
        paths = Commands(
            question.job, question.attempt, start, account, services.host, services.files, folder
        ).paths()
        path = paths[question.stream] or paths["stdout"] or os.devnull
        number = self._last_read = self._last_read + 1
        self._log_reads[number] = answer = asyncio.get_running_loop().create_future()
        request: OpenLog = {
            "do": "read_log",
            "seconds": LOG_SECONDS,
            "number": number,
            "path": path,
            "offset": question.offset,
            "size": MAX_CHUNK_BYTES,
            **credentials(account),
        }
        try:
            async with asyncio.timeout(LOG_SECONDS):
                asked = services.keeper.send(request)
                if not asked or not await answer:
                    raise Refusal("host_unavailable", "the keeper cannot read files just now")
                head, _, data = (await _read_all(answer.result()[0])).partition(b"\n")
        except TimeoutError:
            head, data = b"", b""
        finally:
            del self._log_reads[number]
        outcome: LogHead = json.loads(head) if head else {"error": f"it did not answer within {LOG_SECONDS}s"}
        if "error" in outcome:
            raise Refusal("conflict", f"cannot read {path}: {outcome['error']}")
        return LogChunk(data, outcome["offset"], outcome["size"])


def _process_of(question: TaskQuestion) -> str:
    return MAIN if question.task == MAIN else TASK_PREFIX + question.task


async def _read_all(fd: int) -> bytes:
    loop, readable, data = asyncio.get_running_loop(), asyncio.Event(), b""
    os.set_blocking(fd, False)
    loop.add_reader(fd, readable.set)
    try:
        while await readable.wait():
            readable.clear()
            try:
                if not (piece := os.read(fd, MAX_CHUNK_BYTES)):
                    break
            except BlockingIOError:
                continue
            data += piece
    finally:
        loop.remove_reader(fd)
        os.close(fd)
    return data
