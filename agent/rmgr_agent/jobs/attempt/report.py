"""What the master is told of an attempt."""

from __future__ import annotations

from typing import Literal

from rmgr.wire.messages import Report, TaskUsage
from rmgr_agent.jobs.attempt.progress import TASK_PREFIX
from rmgr_agent.jobs.attempt.state import AttemptState, is_task

MAX_ACCOUNTED_TASKS = 1000


def report_of(attempt: AttemptState, now: float, with_series: bool = False) -> Report:
    progress = attempt.progress
    started = attempt.first_host and attempt.began_at() is not None
    stage: Literal["starting", "running", "suspended", "ended"] = "starting"
    if progress.result:
        stage = "ended"
    elif progress.pause == "frozen":
        stage = "suspended"
    elif started or (attempt.ready and not attempt.first_host and attempt.has_its_files()):
        stage = "running"
    run, suspended = attempt.seconds(now) if attempt.first_host else (0.0, 0.0)
    report = Report(attempt.job, attempt.number, stage, started, attempt.finishing, run, suspended)
    report.cpu_seconds, report.peak_mem, report.result = (
        progress.cpu_seconds,
        progress.peak_mem,
        progress.result,
    )
    report.notices = tuple(attempt.notices.values())
    report.warned_of = progress.warned_of[0] if progress.warned_of else None
    if stage == "suspended":
        report.obeyed = progress.order.stamp
    if progress.result:
        report.ended_ago = 0.0 if attempt.rebooted else max(0.0, now - progress.ended_at)
        report.tasks = _task_usage(attempt) if attempt.start.account_tasks else ()
    if log := attempt.use:
        # After a reboot, the clock says nothing of when it ended.
        end = log.began + log.cpu_at if attempt.rebooted else progress.ended_at if progress.result else now
        report.measures = log.measures(end, attempt.seconds(now)[1])
        if with_series or (progress.result and len(log.points) > 1):
            report.series = log.series(end)
    return report


def _task_usage(attempt: AttemptState) -> tuple[TaskUsage, ...]:
    tasks = [task for name, task in attempt.processes.items() if is_task(name) and task.ran]
    return tuple(
        TaskUsage(
            task.name.removeprefix(TASK_PREFIX),
            task.result(),
            max(0.0, (task.ended_at or 0.0) - (task.began_at or 0.0)),
            task.cpu_seconds,
            task.peak_mem,
        )
        for task in tasks[:MAX_ACCOUNTED_TASKS]
    )
