"""Carries out what job control decides."""

from __future__ import annotations

import math

from rmgr.core.jobs import attempts, ledger
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.model.kinds import Audience
from rmgr.model.reasons import Reason, word
from rmgr.model.records import Ending
from rmgr.model.warning import parse_warning
from rmgr.policy import jobcontrol
from rmgr.wire.messages import SendSignal

# For a job with a checkpoint.
MOVE_AFTER_SECONDS = 600.0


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


def send_signal(state: State, job: Job, signal: int, to: Audience | None = None) -> None:
    for part in job.record.parts[:1] if to == "script" else job.record.parts:
        if part.stage in ("running", "suspended", "sent"):
            state.send(state.hosts[part.host], SendSignal(job.id, job.record.attempt, signal, to))


def warn_other_hosts(state: State, job: Job) -> None:
    """The first host keeps the job's time, and has warned it of its limit."""
    record = job.record
    if record.launch.warn and record.launch.warn_to != "script":
        warning = SendSignal(job.id, record.attempt, parse_warning(record.launch.warn)[0], warns=True)
        for host, part in ledger.hosts_of(state, job):
            if part is not record.parts[0] and "steps" in host.machine.features:
                state.send(host, warning)


def _apply_on_stop(state: State, job: Job, reason: Reason) -> None:
    on_stop = state.queues[job.record.queue].config.on_stop
    stopped = Reason("stopped", reason.host, detail=word(reason))
    if on_stop == "kill":
        attempts.end(state, job, Ending(stopped, "cancel"))
    elif on_stop == "requeue" and job.record.rerunnable:
        attempts.end(state, job, Ending(stopped, "requeue"))


def move_after(state: State, job: Job) -> float | None:
    """How long it stays suspended if another host could take it. A queue's `requeue_after` asks for no such host."""
    launch = job.record.launch
    if launch.checkpoint and launch.move_after is None:
        return MOVE_AFTER_SECONDS if state.queues[job.record.queue].config.requeue_after is None else None
    return launch.move_after


def is_overdue(state: State, job: Job, after: float) -> bool:
    record = job.record
    movable = record.rerunnable and not record.ending and job.stopped_at is not None
    return movable and state.now.mono - (job.stopped_at or 0.0) >= after


def _move_if_overdue(state: State, job: Job) -> None:
    after = state.queues[job.record.queue].config.requeue_after
    if after is not None and is_overdue(state, job, after):
        attempts.end(state, job, Ending(Reason("moved", threshold=after, unit="seconds"), "requeue"))
        return
    after, cluster = move_after(state, job), state.compiled.cluster
    # Looking for a host costs as much as placing a job, so not every load vector does it.
    its_turn = (state.round + job.record.number + job.position) % math.ceil(
        cluster.control_interval / cluster.exchange_interval
    ) == 0
    if after is not None and its_turn and job.record.state == "suspended" and is_overdue(state, job, after):
        state.todo.to_move[job] = None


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
