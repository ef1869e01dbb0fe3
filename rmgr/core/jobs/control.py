"""Carries out what job control decides."""

from __future__ import annotations

from rmgr.core.jobs import attempts
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.model.reasons import Reason, word
from rmgr.model.records import Ending
from rmgr.policy import jobcontrol
from rmgr.wire.messages import SendSignal


def review_host(state: State, host: Host, fresh_load: bool) -> None:
    if not jobcontrol.needs_review(host.controlled):
        return
    outcome = jobcontrol.review(host.controlled, state.now, fresh_load)
    for controlled in outcome.warned:
        job = host.jobs[controlled.id]
        if signal := state.queues[job.record.queue].config.window_signal:
            send_signal(state, job, signal)
            state.emit("job.warned", job.id, "its run window is closing")
    for id in outcome.changed:
        attempts.follow_reasons(state, host.jobs[id])
    for id, reason in outcome.stopped.items():
        _apply_on_stop(state, host.jobs[id], reason)
    for job in list(host.stopped.values()):
        _move_if_overdue(state, job)


def send_signal(state: State, job: Job, signal: int) -> None:
    for part in job.record.parts:
        if part.stage in ("running", "suspended", "sent"):
            state.send(state.hosts[part.host], SendSignal(job.id, job.record.attempt, signal))


def _apply_on_stop(state: State, job: Job, reason: Reason) -> None:
    on_stop = state.queues[job.record.queue].config.on_stop
    stopped = Reason("stopped", reason.host, detail=word(reason))
    if on_stop == "kill":
        attempts.end(state, job, Ending(stopped, "cancel"))
    elif on_stop == "requeue" and job.record.rerunnable:
        attempts.end(state, job, Ending(stopped, "requeue"))


def _move_if_overdue(state: State, job: Job) -> None:
    after = state.queues[job.record.queue].config.requeue_after
    if after is None or not job.record.rerunnable or job.stopped_at is None:
        return
    if state.now.mono - job.stopped_at >= after:
        attempts.end(state, job, Ending(Reason("moved", threshold=after, unit="seconds"), "requeue"))


def change_reasons(state: State, job: Job, drop: tuple[str, ...] = (), add: Reason | None = None) -> None:
    """For the reasons that are not job control's own, of a job that is placed."""
    controlled = job.controlled
    assert controlled
    reasons = [reason for reason in controlled.reasons if reason.code not in drop]
    if add:
        reasons.append(add)
    if tuple(reasons) != controlled.reasons:
        jobcontrol.set_reasons(controlled, reasons)
        attempts.follow_reasons(state, job)
