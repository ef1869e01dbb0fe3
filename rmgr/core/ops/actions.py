"""What users do to jobs. Done to an array, each is done to all of its unfinished elements."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rmgr.core.jobs import attempts, control, dependencies, lifecycle, lookup, pending, quotas
from rmgr.core.ops import access
from rmgr.core.ops.access import Caller
from rmgr.core.ops.longertime import check_resumption
from rmgr.core.scheduler import yielding
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model.errors import Refusal
from rmgr.model.features import FEATURES
from rmgr.model.kinds import Audience
from rmgr.model.ranges import RangeSet
from rmgr.model.reasons import Reason, word
from rmgr.model.records import RESTORE_HOLDER, Condition, Ending, Result


def _unfinished(state: State, caller: Caller, job: Job, verb: str) -> Job:
    access.require_owner(caller, job.record, verb)
    if job.record.finished:
        raise Refusal("conflict", f"cannot {verb} job {job.id}: it has finished ({job.record.state})")
    quotas.check_jobs(state, job.record.user, job.id not in state.jobs)
    return lookup.as_own_job(state, job)


def with_members(job: Job) -> list[Job]:
    return [job, *job.members()] if job.array else [job]


def members_in(job: Job, states: Collection[str]) -> list[Job]:
    return [member for member in job.members() if not states or member.record.state in states]


def _is_live_in(job: Job, states: Collection[str]) -> bool:
    return not job.record.finished and (not states or job.record.state in states)


def kill(
    state: State, caller: Caller, job: Job, states: Collection[str] = (), only: Sequence[Job] | None = None
) -> None:
    """With `states`, only what is in one of them. With `only`, an array's other started elements are left."""
    access.require_owner(caller, job.record, "kill")
    if job.record.finished:
        return
    job = lookup.as_own_job(state, job)
    reason = Reason("killed", by=caller.user)
    members = members_in(job, states) if only is None else [it for it in only if _is_live_in(it, states)]
    if job.array and (not states or "pending" in states):
        lifecycle.drop_unstarted(state, job, job.positions(), reason)
    for member in members:
        if member.controlled:
            attempts.end(state, member, Ending(reason, "cancel"))
        else:
            lifecycle.finish(state, member, "cancelled", Result(reason, unstarted=True))


def signal(
    state: State,
    caller: Caller,
    job: Job,
    number: int,
    states: Collection[str] = (),
    to: Audience | None = None,
) -> None:
    access.require_owner(caller, job.record, "signal")
    started = [m for m in members_in(job, states) if m.controlled and m.record.started_at is not None]
    if not started and not job.record.finished:
        raise Refusal("conflict", f"job {job.id} has not started, so it has no process to signal")
    for part in (part for member in started for part in member.record.parts):
        if part.stage != "ended" and state.hosts[part.host].link is None:
            raise Refusal("host_unavailable", f"the signal cannot be sent: {part.host} is not connected")
        if to and part.stage != "ended" and "steps" not in state.hosts[part.host].machine.features:
            raise Refusal("not_supported", word(Reason("host_lacks", part.host, detail=FEATURES["steps"])))
    for member in started:
        control.send_signal(state, member, number, to)
        state.emit("job.signalled", member.id, f"with signal {number}")


def _require_author(caller: Caller, job: Job, author: str | None, what: str) -> None:
    if author not in (None, caller.user) and caller.role != "admin":
        raise Refusal("forbidden", f"job {job.id} was {what} by {author}, so only an admin can undo that")


def _suspender(job: Job) -> str | None:
    return next((reason.by for reason in job.record.reasons if reason.code == "user"), None)


def suspend(state: State, caller: Caller, job: Job) -> None:
    """A job that has not been placed stays pending, and does not start until it is resumed."""
    reason = Reason("user", by=caller.user)
    for member in with_members(_unfinished(state, caller, job, "suspend")):
        if _suspender(member) is None or caller.role == "admin":
            _set_user_reason(state, member, reason)


def resume(state: State, caller: Caller, job: Job) -> None:
    access.require_owner(caller, job.record, "resume")
    for member in with_members(job):
        _require_author(caller, member, _suspender(member), "suspended")
    if caller.role != "admin":
        check_resumption(state, [it for it in job.members() if it.controlled and _suspender(it)])
    for member in with_members(_unfinished(state, caller, job, "resume")):
        _set_user_reason(state, member, None)


def _set_user_reason(state: State, job: Job, reason: Reason | None) -> None:
    if job.controlled:
        if reason is None:
            yielding.ask_slots_back(state, job)
        control.change_reasons(state, job, drop=("user",), add=reason)
        yielding.follow_pause(state, job)
        # Whether the last running job is spared depends on what else runs.
        state.todo.to_review.update(
            (state.hosts[on_host.host.name], None) for on_host in job.controlled.on_hosts
        )
    elif (reasons := (reason,) if reason else ()) != job.record.reasons:
        job.record.reasons = reasons
        changed(state, job, "job.modified", word(reason) if reason else "resumed")


def hold(state: State, caller: Caller, job: Job) -> None:
    if job.controlled:
        access.require_owner(caller, job.record, "hold")
        raise Refusal("conflict", f"job {job.id} has already been placed; rmgr suspend stops a running job")
    for member in with_members(_unfinished(state, caller, job, "hold")):
        # A restore's hold is already an admin's to lift, and says more.
        held_by = member.record.held_by
        if not member.controlled and (
            held_by is None or (caller.role == "admin" and held_by != RESTORE_HOLDER)
        ):
            member.record.held_by = caller.user
            changed(state, member, "job.held")


def release(state: State, caller: Caller, job: Job) -> None:
    access.require_owner(caller, job.record, "release")
    for member in with_members(job):
        _require_author(caller, member, member.record.held_by, "held")
    owner = job.parent or job
    restored = any(member.record.held_by == RESTORE_HOLDER for member in with_members(job))
    condition = _trusted_dependency(state, job) if restored and not job.record.finished else None
    for member in with_members(_unfinished(state, caller, job, "release")):
        if member.record.held_by:
            member.record.held_by = None
            changed(state, member, "job.released")
    if condition:
        owner.record.condition = condition
        state.save(owner)
        dependencies.watch(state, owner)


def _trusted_dependency(state: State, job: Job) -> Condition | None:
    """Releasing a restored job says that it is due, so it no longer waits for a result that the restore lost."""
    owner = job.parent or job
    condition = dependencies.without_doubt(state, owner)
    never = dependencies.ruled_out(state, owner, condition)
    waiting = RangeSet(job.array.unstarted.bounds if job.array else ())
    for member in job.members():
        if pending.is_waiting(member) and member.record.awaits_dependency:
            waiting.add(member.position)
    if never & waiting:
        raise Refusal(
            "conflict",
            f"job {job.id} waits for {owner.record.depend}, which cannot hold by what the restored store knows; "
            f"rmgr modify {owner.id} --depend '' drops the dependency, or rmgr kill ends the job",
        )
    return condition


def changed(state: State, job: Job, event: str, why: str = "") -> None:
    state.save(job)
    state.emit(event, job.id, why)
    pending.reconsider(state, job)
    if job.parent:
        pending.unpark(state, job.parent)
