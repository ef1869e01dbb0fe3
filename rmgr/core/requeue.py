"""Running a job again."""

from __future__ import annotations

from rmgr.core import access, admission, attempts, dependencies, lifecycle, orders
from rmgr.core.access import Caller
from rmgr.core.jobs import Job
from rmgr.core.state import State
from rmgr.model.errors import Refusal
from rmgr.model.ranges import RangeSet
from rmgr.model.reasons import Reason
from rmgr.model.records import Ending


def requeue_placed(state: State, caller: Caller, job: Job) -> None:
    """Ends the job's attempt, or its elements', and puts it back in line."""
    access.require_owner(caller, job.record, "requeue")
    placed = [member for member in job.members() if member.subject]
    for member in placed:
        if not member.record.rerunnable:
            raise Refusal(
                "conflict",
                f"job {member.id} is not rerunnable; "
                f"rmgr modify {job.id} --rerunnable says that it may start twice",
            )
    for member in placed:
        attempts.end(state, member, Ending(Reason("requeue", by=caller.user), "requeue"))


def revive(
    state: State, caller: Caller, job: Job, elements: list[Job], dropped: RangeSet | None = None
) -> None:
    """Puts finished jobs back in line: a plain job, or some of an array's elements.

    All of them may have been recalled from the store, with their blobs. `dropped` has the positions
    to take back of those that were cancelled before they started.
    """
    access.require_owner(caller, job.record, "requeue")
    job = state.jobs.get(job.id, job)
    elements = [
        found for element in elements if (found := state.jobs.get(element.id, element)).record.finished
    ]
    dropped = dropped & job.array.dropped if job.array and dropped else RangeSet()
    if not (elements or dropped if job.array else job.record.finished):
        return
    pes = {member: _check_still_valid(state, caller, member) for member in (job, *elements)}

    for member, usable in pes.items():
        member.record.pes = usable
    if job.record.finished:
        _reopen(state, caller, job)
    if (array := job.array) and (totals := job.record.array):
        totals.done = None
        for element in elements:
            element.parent, element.position = job, array.indices.position_of(element.record.index or 0) or 0
            element.env, element.script = job.env, job.script
            totals.finished[element.record.state] -= 1
            job.record.run_seconds = max(0.0, job.record.run_seconds - element.record.run_seconds)
            _reopen(state, caller, element)
        if dropped:
            array.dropped.remove(dropped)
            array.ended.remove(dropped)
            array.unstarted.update(dropped)
            totals.finished["cancelled"] -= len(dropped)
            lifecycle.tally(state, job.record, "pending", len(dropped))
        if totals.lowest_failure and totals.lowest_failure[0] not in array.ended:
            totals.lowest_failure = None
        state.save(job)
        lifecycle.follow_elements(state, job)
    dependencies.watch(state, job)


def _check_still_valid(state: State, caller: Caller, job: Job) -> tuple[str, ...]:
    """Returns the parallel environments that it may use now."""
    record = job.record
    orders.require_may_run(state, record.user)
    if record.launch.attach:
        raise Refusal("conflict", f"job {job.id} belonged to an rmgr run that has ended; run it again")
    owner = caller if caller.user == record.user else Caller(record.user, "user")
    queue = admission.find_queue(state, record.queue)
    if caller.role != "admin":
        admission.check_entry(queue, owner, 1)
    return admission.check_needs(state, queue, owner, record.needs, () if owner is caller else record.pes)


def _reopen(state: State, caller: Caller, job: Job) -> None:
    record = job.record
    record.state, record.retried, record.false_starts, record.held_by = "pending", 0, 0, None
    record.requeued = Reason("requeue", by=caller.user)
    # Asking for it again is the user's word that it need wait for nothing.
    record.condition = None
    run_seconds, started_at = record.run_seconds, record.started_at
    lifecycle.clear_attempt(job)
    if job.array:
        record.run_seconds, record.started_at = run_seconds, started_at
    job.env = job.env and state.intern(job.env.data)
    job.script = job.script and state.intern(job.script.data)
    lifecycle.enter(state, job)
    state.save(job)
    state.tell("job.pending", job.id, (record.requeued,))
