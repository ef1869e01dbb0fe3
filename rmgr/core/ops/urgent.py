"""An admin's order to start a job now."""

from __future__ import annotations

from rmgr.core.jobs import attempts, control, ledger, lookup, pending
from rmgr.core.ops import access
from rmgr.core.ops.access import Caller
from rmgr.core.scheduler import preempt
from rmgr.core.scheduler.fit import Free, lasting_obstacle, shortage, slots_within
from rmgr.core.scheduler.place import possible_hosts
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.model.errors import Refusal, invalid
from rmgr.model.reasons import Reason, word
from rmgr.policy.jobcontrol import JOB_CONTROL_CODES


def start_urgent(state: State, caller: Caller, job: Job, on: Host | None = None) -> None:
    """Passes holds, dependencies, locks, load, windows, reservations and limits, and borrows slots if it must.

    Memory, GPUs and counted resources have to be free, or held by jobs that `preempt_by` lets it evict.
    """
    access.require(caller, "start a job as urgent")
    if job.array:
        raise invalid(f"job {job.id} is an array; name one of its elements")
    if job.record.finished or job.record.ending:
        raise Refusal("conflict", f"cannot start job {job.id}: it has ended")
    if job.controlled:
        _make_urgent(state, caller, job)
        return
    klass = pending.class_for(state, job)
    hosts = [on] if on else sorted(possible_hosts(state, klass), key=lambda host: not host.takes_jobs())

    def obstacle(host: Host) -> Reason | None:
        return host.reach_obstacle() or lasting_obstacle(klass, host)

    for shape in klass.shapes:
        real = tuple(cap for cap in shape.caps if cap.pool[0] == "resource")
        if not isinstance(cap := slots_within(real, state.pools, 1, 1), int):
            raise Refusal("conflict", f"cannot start job {job.id}: all of {cap.setting} is in use")
        open_first = [host for host in hosts if host.takes_jobs()], hosts
        for choice in open_first:
            if found := preempt.plan_preemption(state, klass, shape, choice, state.queues, obstacle):
                job = lookup.as_own_job(state, job)
                job.record.urgent_by, job.record.held_by, job.record.reasons = caller.user, None, ()
                preempt.start_over(state, klass, job, *found)
                state.emit("job.urgent", job.id)
                return
    slots = klass.needs.slots
    why = (obstacle(host) or shortage(klass, Free(host, klass), slots, True) for host in hosts)
    reason = next(filter(None, why), Reason("no_hosts"))
    held = reason.code == "host_short" and reason.detail != "slots" and state.hosts[reason.host or ""].jobs
    hint = '; only rerunnable jobs are evicted for it, and only with preempt_by = "requeue"' if held else ""
    raise Refusal("conflict", f"cannot start job {job.id}: {word(reason)}{hint}")


def _make_urgent(state: State, caller: Caller, job: Job) -> None:
    assert job.controlled
    if job.lent:
        full = [
            host.name
            for host, part in ledger.hosts_of(state, job)
            if host.slots_used + part.slots > host.slots_total
        ]
        raise Refusal(
            "conflict", f"cannot start job {job.id}: its slots on {', '.join(full)} are lent to another job"
        )
    job.record.urgent_by, job.controlled.urgent = caller.user, True
    control.change_reasons(state, job, drop=JOB_CONTROL_CODES)
    attempts.follow_reasons(state, job)
    state.emit("job.urgent", job.id)
