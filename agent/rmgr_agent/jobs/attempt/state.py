"""What is known of one attempt: what it was told, what its processes have done, and for how long it has run."""

from __future__ import annotations

import math
from collections.abc import Mapping

from msgspec.structs import replace

from rmgr.model.reasons import Reason
from rmgr.model.records import Result
from rmgr.wire.messages import SHELL_SUFFIX, Order, Start
from rmgr_agent.jobs.attempt.phases import FETCH, IMAGE, STEP_NAMES, UNDO_NAMES
from rmgr_agent.jobs.attempt.progress import TASK_PREFIX, Process, Progress, attempt_name
from rmgr_agent.jobs.attempt.uselog import UseLog
from rmgr_agent.keeper.protocol import JournalEvent


def time_limit(seconds: float) -> Reason:
    return Reason("time_limit", threshold=seconds, unit="seconds")


def is_task(name: str) -> bool:
    return name.startswith(TASK_PREFIX) and not name.endswith(SHELL_SUFFIX)


class AttemptState:
    def __init__(self, start: Start, progress: Progress, first_host: bool) -> None:
        self.start = start
        self.progress = progress
        self.job, self.number = progress.order.job, progress.order.attempt
        self.name = attempt_name(self.job, self.number)
        self.first_host = first_host
        self.processes: dict[str, Process] = {}
        # Its user has been looked up, and its cgroup and files are there.
        self.ready = False
        # Asked of the present keeper; and tasks that wait to be, until the job runs.
        self.asked: set[str] = set()
        self.queued_tasks: list[str] = []
        # What its user should know for as long as it lasts, by who has noticed it.
        self.notices: dict[str, Reason] = {}
        self.thawed_at = -math.inf
        self.rebooted = False
        # From the first round in which it runs.
        self.use: UseLog | None = None

    def obey(self, order: Order, now: float) -> None:
        self.progress.order, self.progress.local_reasons = replace(order, start=None), None
        if order.want == "gone":
            self.end(Reason("killed"), now, order.kill_grace)

    def take_event(self, event: JournalEvent) -> None:
        if self.rebooted:
            return
        if event["event"] == "orphaned":
            self.end(Reason("orphaned"), event["at"], 0.0)
        elif event["event"] == "overdue":
            # An agent that has hung may get round to the limit itself before it hears of this.
            progress, at = self.progress, event["at"]
            if progress.result is None and (progress.ending is None or at < progress.ending_since):
                progress.ending, progress.ending_since = time_limit(event["limit"]), at
                # The keeper has sent the signal.
                progress.kill_at = at + event["grace"]
        elif name := event["process"]:
            if name not in self.processes:
                self.processes[name] = Process(name)
            self.processes[name].take(event)

    def end(self, reason: Reason, now: float, grace: float) -> None:
        progress = self.progress
        if progress.ending is None and progress.result is None:
            progress.ending, progress.ending_since = reason, now
            progress.order = replace(progress.order, kill_grace=grace)

    def cut_grace(self, now: float) -> None:
        """For one that is being ended already, and cannot be waited for."""
        if self.progress.kill_at is not None:
            self.progress.kill_at = min(self.progress.kill_at, now)
        elif self.progress.ending:
            self.progress.order = replace(self.progress.order, kill_grace=0.0)

    def give_up(self, result: Result, now: float) -> None:
        """For an attempt that has no process."""
        self.progress.result, self.progress.ended_at = result, now

    @property
    def reasons(self) -> tuple[Reason, ...]:
        local = self.progress.local_reasons
        return self.progress.order.reasons if local is None else local

    @property
    def finishing(self) -> bool:
        return not self.steps().keys().isdisjoint(UNDO_NAMES)

    def steps(self) -> Mapping[str, Process]:
        transfers = self.progress.transfers
        if not transfers:
            return self.processes
        return {name: Process.of_transfer(name, error) for name, error in transfers.items()} | self.processes

    def live_tasks(self) -> int:
        names = {*self.queued_tasks, *self.asked, *self.processes}
        return sum(is_task(name) and not self.has_ended(name) for name in names)

    def has_ended(self, name: str) -> bool:
        return name in self.processes and self.processes[name].ended

    def has_its_files(self) -> bool:
        launch, transfers = self.start.launch, self.progress.transfers
        return (not launch.snapshot or transfers.get(FETCH) == "") and (
            not launch.image or transfers.get(IMAGE) == ""
        )

    def began_at(self) -> float | None:
        """On the job's other hosts, when its first task did."""
        for name in STEP_NAMES if self.first_host else self.processes:
            if (step := self.processes.get(name)) and step.ran:
                return step.began_at
        return None

    def seconds(self, now: float) -> tuple[float, float]:
        """Run, and suspended."""
        progress, began_at = self.progress, self.began_at()
        if began_at is None:
            return 0.0, 0.0
        now = progress.ended_at if progress.result else now
        suspended = progress.suspended_seconds
        if progress.pause in ("freezing", "frozen"):
            suspended += max(0.0, now - max(progress.pause_since, began_at))
        return max(0.0, now - began_at - suspended), suspended

    def last_exit(self) -> float | None:
        steps = (self.processes.get(name) for name in (*STEP_NAMES, *UNDO_NAMES))
        return max((step.ended_at for step in steps if step and step.ended_at), default=None)

    def over_memory(self) -> Reason:
        return Reason("memory_limit", threshold=self.start.mem, unit="bytes")

    def over_scratch(self) -> Reason:
        return Reason("scratch_limit", threshold=self.start.scratch, unit="bytes")
