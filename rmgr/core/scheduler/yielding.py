"""A job that its own user keeps suspended gives up its slots after `lend_after`, and asks them back to resume."""

from __future__ import annotations

from functools import partial

from rmgr.core.jobs import control, ledger
from rmgr.core.scheduler import preempt
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model.reasons import Reason


def follow_pause(state: State, job: Job) -> None:
    """After a placed job's user has suspended or resumed it, or it has been loaded."""
    if not ledger.is_paused(job):
        # So that resuming it for a moment does not start the time again.
        job.paused_seconds += 0.0 if job.paused_at is None else state.now.mono - job.paused_at
        job.paused_at = None
    elif job.paused_at is None:
        job.paused_at = state.now.mono
        left = state.queues[job.record.queue].config.lend_after - job.paused_seconds
        state.at(job.paused_at + left, partial(_yield, id=job.id, paused_at=job.paused_at))


def _yield(state: State, id: str, paused_at: float) -> None:
    job = state.jobs.get(id)
    if job is None or job.paused_at != paused_at or job.record.ending or job.record.finished:
        return
    if job.record.state != "suspended":
        # Its slots are in use until its agents have confirmed.
        again = state.now.mono + state.compiled.cluster.exchange_interval
        state.at(again, partial(_yield, id=id, paused_at=paused_at))
        return
    ledger.set_yielded(state, job, True)
    if not job.lent:
        ledger.set_lent(state, job, True)
    # Unlike a job that is preempted, it does not want them back yet.
    state.lent.pop(job.id, None)
    control.change_reasons(state, job, drop=("preempted",))
    for host, _ in ledger.hosts_of(state, job):
        state.host_changed(host)


def ask_slots_back(state: State, job: Job) -> None:
    """If they are in use, the job waits for them as one that is preempted does, ahead of new jobs."""
    if not job.record.yielded:
        return
    ledger.set_yielded(state, job, False)
    state.lent[job.id] = job
    if borrower := preempt.borrower_of(state, job):
        control.change_reasons(state, job, add=Reason("preempted", by=borrower.id))
    else:
        preempt.take_slots_back(state, job)
