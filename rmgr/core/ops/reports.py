"""What agents say about their attempts."""

from __future__ import annotations

from msgspec.structs import replace

from rmgr.core.jobs import attempts, control, falsestarts, lifecycle, use
from rmgr.core.ops import locks
from rmgr.core.state.facts import SYSTEM, State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.model.reasons import Reason
from rmgr.model.records import RESTORE_HOLDER, Part, Result
from rmgr.policy.controlled import LOAD_CODES
from rmgr.policy.jobcontrol import JOB_CONTROL_CODES, adopt_reasons
from rmgr.wire.messages import Forget, Order, Report


def take_report(state: State, host: Host, report: Report) -> None:
    # Looked up on the host, so that an agent can speak only for its own jobs.
    job = host.jobs.get(report.job)
    part = host.parts[report.job] if job and job.record.attempt == report.attempt else None
    if part is None and host.strays is not None and _set_aside(host.strays, report):
        return
    if report.stage == "ended":
        state.send(host, Forget(report.job, report.attempt))
    if job is None or part is None or part.stage in ("booked", "ended"):
        if report.stage != "ended":
            _disown(state, host, report, superseded=part is not None)
        return
    _take_counts(state, job, part, report)
    if report.stage == "ended":
        _take_end(state, host, job, part, report)
        return
    if job.record.held_by == RESTORE_HOLDER and part is job.record.parts[0] and not job.record.ending:
        # This attempt is still there, so the job has not run again since the backup.
        job.record.held_by = None
        state.save(job)
    if report.reasons is not None:
        _adopt(state, host, job, report.reasons)
    if report.finishing and job.controlled and not job.controlled.finishing:
        job.controlled.finishing = True
        control.change_reasons(state, job, drop=JOB_CONTROL_CODES)
    if report.warned_of != part.warned_of and len(job.record.parts) > 1:
        part.warned_of = report.warned_of
        state.save(job)
        control.warn_other_hosts(state, job)
    if report.notices or part.notices:
        _take_notices(state, host, job, part, report)
    if report.stage == "suspended":
        _note_answered_order(state, job, part, report)
    if report.stage != "starting" and report.stage != part.stage:
        part.stage = report.stage
        state.save(job)
        attempts.advance(state, job)
    # Most reports only bring a running job's usage.
    if not (job.record.state == part.stage == "running"):
        attempts.follow_parts(state, job)


def _take_notices(state: State, host: Host, job: Job, part: Part, report: Report) -> None:
    notices = tuple(replace(notice, host=host.name) for notice in report.notices)
    if notices != part.notices:
        known = {notice.code for notice in part.notices}
        if new := tuple(notice for notice in notices if notice.code not in known):
            state.emit("job.notice", job.id, new)
        part.notices = notices
        state.save(job)


def _note_answered_order(state: State, job: Job, part: Part, report: Report) -> None:
    if job.may_have_resumed(part):
        # Whoever waits for the confirmation wakes when the job is saved.
        state.save(job)
    answered = job.frozen_under = job.frozen_under or {}
    if report.obeyed:
        answered[part.host] = report.obeyed
    else:
        answered.pop(part.host, None)


def _set_aside(strays: dict[str, Report], report: Report) -> bool:
    """After a restore, an attempt that the store does not have is kept for `adoption`."""
    earlier = strays.get(report.job)
    if earlier and earlier.attempt == report.attempt:
        strays[report.job] = replace(report, order=earlier.order, reasons=earlier.reasons)
    elif report.order and report.order.start and not (earlier and earlier.attempt > report.attempt):
        strays[report.job] = report
    else:
        return False
    return True


def _disown(state: State, host: Host, report: Report, superseded: bool) -> None:
    known = state.jobs.get(report.job)
    if superseded or (known and report.attempt < known.record.attempt):
        state.send(host, Order(state.stamp(), report.job, report.attempt, "gone", kill_grace=0.0))
    else:
        # Its record is damaged, or a restore lost it and its agent is too old to describe it.
        state.effects.warnings.append(
            f"{host.name} runs attempt {report.attempt} of job {report.job!r}, "
            "which is not in the store; leaving it be"
        )


def _take_counts(state: State, job: Job, part: Part, report: Report) -> None:
    record = job.record
    use.take_figures(part, report)
    if part is not record.parts[0]:
        return
    record.run_seconds, record.suspended_seconds = report.run_seconds, report.suspended_seconds
    job.counted_at = state.now.mono
    if report.started and record.started_at is None:
        elapsed = report.ended_ago + report.run_seconds + report.suspended_seconds
        lifecycle.note_started(state, job, state.now.wall - elapsed)
        falsestarts.note_started(state, job)
        state.save(job)


def _take_end(state: State, host: Host, job: Job, part: Part, report: Report) -> None:
    result = report.result or Result(Reason("status_lost"))
    result = replace(result, reason=replace(result.reason, host=host.name))
    if result.reason.code == "host_fault" and result.passing:
        # Its next vector says the same, for as long as it is so.
        host.unready = result.reason.detail
        host.forget_admits()
        state.host_changed(host)
    elif result.reason.code == "host_fault" and not host.record.closed:
        why = (
            f"no job could start here: {result.reason.detail}; once that is mended, run rmgr open {host.name}"
        )
        locks.set_closed(state, host, SYSTEM, why)
    for task in report.tasks:
        usage = attempts.attempt_record(state, job, task.result, state.now.wall - report.ended_ago)
        usage.task, usage.hosts, usage.slots = task.task, {host.name: 1}, 0
        usage.run_seconds, usage.suspended_seconds = task.run_seconds, 0.0
        usage.cpu_seconds, usage.peak_mem = task.cpu_seconds, task.peak_mem
        usage.mem, usage.gpus, usage.uneven_gpus, usage.task_cpu_seconds = 0, 0, (), 0.0
        usage.measures = usage.fullest = usage.series = None
        state.effects.attempts.append(usage)
        # The job's own record must not count it again.
        part.cpu_seconds = max(0.0, part.cpu_seconds - task.cpu_seconds)
        part.task_cpu_seconds += task.cpu_seconds
    use.take_last_series(job, report, state.now.wall)
    attempts.end_part(state, job, part, result, report.ended_ago)


def _adopt(state: State, host: Host, job: Job, reasons: tuple[Reason, ...]) -> None:
    """The agent's verdict on its own load replaces the master's. Locks and windows are worked out afresh."""

    def is_local(reason: Reason) -> bool:
        return reason.code in LOAD_CODES and reason.host == host.name

    controlled = job.controlled
    assert controlled
    adopt_reasons(
        controlled, [*(r for r in controlled.reasons if not is_local(r)), *filter(is_local, reasons)]
    )
    attempts.follow_reasons(state, job)
