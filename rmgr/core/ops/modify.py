"""Changing a job, and switching a queue."""

from __future__ import annotations

from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from rmgr.core.jobs import dependencies, ledger, lifecycle, lookup, pending, quotas, revisions
from rmgr.core.ops import access, actions, admission, projects
from rmgr.core.ops.access import Caller
from rmgr.core.ops.longertime import check_longer_time, check_reservations
from rmgr.core.ops.submission import check_strings
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.core.state.queues import Queue
from rmgr.model.conditions import parse_condition
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.features import required_by
from rmgr.model.fields import Sizing, fields_of
from rmgr.model.limits import MAX_TEXT_CHARS
from rmgr.model.records import Choice, JobRecord, Needs, Revision
from rmgr.model.requests import JobChanges, QueueChanges

_OF_MAIL = {"notify", "mail_to"}
_WHILE_PLACED = {"time", "priority", "rerunnable", "name", *_OF_MAIL}
_WHOLE_ARRAY_ONLY = {"depend", "array_limit", *_OF_MAIL}
_OF_ANY_SIZE = {"depend", "where", "name"}
_OF_NEEDS = {"needs", "queue", "pes", "project", "choices"}
_MEMORY = ("mem", "mem_per_slot", "mem_per_host")
_NEEDS = tuple(fields_of(Sizing))


def modify(
    state: State,
    caller: Caller,
    job: Job,
    changes: JobChanges,
    recalled: dependencies.Recalled | None = None,
) -> None:
    """On an array it changes the elements that have not been placed, and the others as far as it can."""
    record = job.record
    access.require_owner(caller, record, "modify")
    given = {key: value for key, value in asdict(changes).items() if value is not None}
    _check_applicable(job, given)
    if changes.order is not None:
        given["order"] = admission.checked_order(state, changes.order)
    owner = access.owner_of(state, caller, record)
    if changes.queue or changes.project:
        moved = sum(member.weight() for member in actions.with_members(job) if not member.controlled)
        _check_move(state, caller, record, changes, moved, is_pending=True)
    if caller.role != "admin":
        placed = [member for member in job.members() if member.controlled]
        if changes.time is not None:
            check_longer_time(state, placed, changes.time)
        check_reservations(state, placed, changes)
    updates = {m.id: _checked(state, caller, owner, m, given) for m in actions.with_members(job)}
    condition = None
    if changes.depend:
        condition = parse_condition(changes.depend)
        condition = dependencies.bind(state, record.user, condition, len(job.positions()), recalled or {})
        dependencies.refuse_cycle(state, job, condition)
    grown = 0
    if not job.parent and not given.keys().isdisjoint(_OF_ANY_SIZE):
        changed = replace(record, **updates[job.id])
        if changes.depend is not None:
            changed.depend, changed.condition = changes.depend, condition
        if grown := max(0, quotas.size_of(changed) - job.size):
            quotas.check_bytes(state, record.user, grown, [])
    quotas.check_jobs(state, record.user, job.id not in state.jobs)

    job = lookup.as_own_job(state, job)
    quotas.grow(state, job, grown)
    if job.record.array and changes.array_limit is not None:
        job.record.array.limit = changes.array_limit or None
        pending.unpark(state, job)
    for member in actions.with_members(job):
        _update(state, member, updates[member.id])
        actions.changed(state, member, "job.modified", ", ".join(given))
    if changes.depend is not None:
        job.record.depend, job.record.condition = changes.depend or None, condition
        dependencies.watch(state, job)


def _check_move(
    state: State, caller: Caller, record: JobRecord, changes: JobChanges, jobs: int, is_pending: bool
) -> None:
    """To another queue or project."""
    owner = access.owner_of(state, caller, record)
    queues = admission.find_queues(state, changes.queue or record.queue)
    project = projects.choose(state, owner, changes.project) if changes.project else record.project
    for queue in queues if caller.role != "admin" else ():
        if queue.name != record.queue:
            admission.check_entry(queue, owner)
        admission.check_room(state, queue, owner, project, jobs, record if is_pending else None)


def _check_applicable(job: Job, given: dict[str, Any]) -> None:
    if job.record.finished:
        raise Refusal("conflict", f"cannot modify job {job.id}: it has finished ({job.record.state})")
    if not given:
        raise invalid("nothing to change was given")
    if job.controlled and (fixed := sorted(given.keys() - _WHILE_PLACED)):
        raise Refusal("conflict", f"job {job.id} has been placed, so its {fixed[0]} cannot change")
    _check_consistent(job, given)
    if given.get("rerunnable") is False:
        for member in filter(_may_start_again, actions.with_members(job)):
            raise Refusal("conflict", f"job {member.id} may already be started again, so it stays rerunnable")


def _check_consistent(job: Job, given: dict[str, Any]) -> None:
    if job.record.index is not None and (whole := sorted(given.keys() & _WHOLE_ARRAY_ONLY)):
        raise invalid(f"{whole[0]} belongs to the whole array, {job.record.number}")
    if "array_limit" in given and not job.array:
        raise invalid(f"job {job.id} is not an array")
    admission.check_one_memory(*map(given.get, _MEMORY))
    if job.record.needs.has_tasks and not given.keys().isdisjoint(("slots", "max_slots")):
        raise Refusal("conflict", f"the size of job {job.id} was given in tasks, so its slots cannot change")
    check_strings([given.get("name", "")], "the job's name", MAX_TEXT_CHARS)


def revisions_for(
    state: State, caller: Caller, named: Job, jobs: list[Job], changes: JobChanges | None, from_start: bool
) -> dict[Job, Revision]:
    """What a requeue of `named` changes of each of the jobs. It checks, and changes nothing."""
    record = named.record
    if from_start and record.launch.checkpoint and not record.launch.snapshot:
        raise Refusal(
            "conflict",
            f"job {named.id} was submitted without --send, so its checkpoint is in its own directory; "
            f"remove {quoted(record.launch.checkpoint)} there, and requeue it without --from-start",
        )
    if changes is None:
        return dict.fromkeys(jobs, Revision(from_start=True)) if from_start else {}
    given = {key: value for key, value in asdict(changes).items() if value is not None}
    _check_consistent(named, given)
    if changes.rerunnable is False and (
        record.retries or record.launch.checkpoint or record.launch.move_after
    ):
        raise Refusal("conflict", f"job {named.id} was submitted to run again, so it stays rerunnable")
    if changes.order is not None:
        given["order"] = admission.checked_order(state, changes.order)
    owner = access.owner_of(state, caller, record)
    if changes.queue or changes.project:
        _check_move(state, caller, record, changes, sum(job.weight() for job in jobs), is_pending=False)
    if not given.keys().isdisjoint(_OF_ANY_SIZE):
        quotas.check_bytes(state, record.user, text_bytes(changes), [])
    return {
        # As it will be once it has no hosts.
        job: Revision(
            **_checked(state, caller, owner, Job(job.record) if job.controlled else job, given),
            from_start=from_start,
        )
        for job in jobs
    }


def text_bytes(changes: JobChanges) -> int:
    """About as much as they add to a record."""
    return sum(len((getattr(changes, name) or "").encode()) for name in _OF_ANY_SIZE)


def _may_start_again(job: Job) -> bool:
    record = job.record
    earlier_runs = record.attempt - bool(record.parts) - record.unstarted_attempts
    put_back = earlier_runs > 0 and record.started_at is None
    return record.rerunnable and bool(record.retries or record.orphan_after or record.ending or put_back)


def _changed_needs(needs: Needs, given: dict[str, Any]) -> Needs:
    fields = {key: given[key] for key in _NEEDS if key in given}
    if not given.keys().isdisjoint(_MEMORY):
        fields = dict.fromkeys(_MEMORY) | fields
    if "slots" in given:
        fields.setdefault("max_slots", None)
    if "gpus" in given:
        fields |= {"gpus_per_task": None, "gpus_per_job": None, "task_gpus": 0}
    if given.get("gpus") == 0:
        fields |= {"gpu_model": None, "gpu_mem": None}
    return replace(needs, **{key: None if value == "" else value for key, value in fields.items()})


def _checked(state: State, caller: Caller, owner: Caller, job: Job, given: dict[str, Any]) -> dict[str, Any]:
    """The record's new fields."""
    record: JobRecord = job.record
    if job.controlled:
        given = {key: value for key, value in given.items() if key in _WHILE_PLACED}
    fields: dict[str, Any] = {key: given[key] for key in ("name", "priority", "rerunnable") if key in given}
    fields |= {key: tuple(given[key]) for key in given.keys() & _OF_MAIL}
    if "begin" in given:
        fields["begin"] = given["begin"].timestamp()
    if not given.keys().isdisjoint((*_NEEDS, "queue", "project")):
        project = given.get("project", record.project)
        present = Choice(record.queue, record.needs, record.pes)
        choices = record.choices or (present,)
        if "queue" in given:
            choices = tuple(
                replace(present, queue=it.name) for it in admission.find_queues(state, given["queue"])
            )
        change = partial(_changed_choice, state, caller, owner, job, given)
        changed = admission.among(choices, change)
        first = change(present) if job.controlled else changed[0]
        fields.update(queue=first.queue, needs=first.needs, pes=first.pes, project=project)
        fields["choices"] = tuple(changed) if len(changed) > 1 else ()
    return fields


def _changed_choice(
    state: State, caller: Caller, owner: Caller, job: Job, given: dict[str, Any], choice: Choice
) -> Choice:
    record, queue, pes = job.record, admission.find_queue(state, choice.queue), choice.pes
    project, needs = given.get("project", record.project), _changed_needs(choice.needs, given)
    # One that is over no longer binds the job, and must not keep it from being changed.
    may_bind = "reservation" in given or needs.reservation in state.reservations
    if needs.reservation and may_bind and not job.controlled:
        admission.check_reservation(state, queue, owner, project, needs.reservation)
    if job.controlled:
        longer = record.needs.time is not None and given["time"] > record.needs.time
        limits = state.compiled.limits.on(queue.name, owner.user, owner.groups, project)
        if longer and (total := next((it for it in limits if it.pool[0] == "time"), None)):
            access.require(caller, f"raise the time limit of a running job under {total.setting}")
        if caller.role != "admin":
            admission.check_needs(state, queue, owner, project, needs)
            if record.revision and record.revision.needs:
                # Its next attempt gets the new time limit too, perhaps in another queue.
                later = revisions.revised(record, record.revision)
                with_time = replace(later.needs, time=needs.time)
                admission.check_needs(state, state.queues[later.queue], owner, later.project, with_time)
    else:
        needs = admission.with_defaults(queue, needs)
        needs = replace(needs, requires=required_by(needs, record.launch))
        pes = admission.check_needs(state, queue, owner, project, needs, () if owner is caller else pes)
    admission.check_ending(queue, needs, record.launch)
    return Choice(queue.name, needs, pes)


def _update(state: State, job: Job, fields: dict[str, Any]) -> None:
    if later := job.record.revision:
        # This is the newer word.
        job.record.revision = replace(later, **{key: fields[key] for key in fields.keys() - _OF_NEEDS})
        if later.needs and "needs" in fields:
            job.record.revision = replace(
                job.record.revision, needs=replace(later.needs, time=fields["needs"].time)
            )
    if job.controlled:
        ledger.draw_from_pools(state, job, -1)
        # Its files are open under the name that it had.
        if "name" in fields and job.record.started_as is None:
            job.record.started_as = job.record.name
    if not job.parent:
        lifecycle.unindex_name(state, job)
    lifecycle.count_in_queue(state, job, -1)
    for key, value in fields.items():
        setattr(job.record, key, value)
    lifecycle.count_in_queue(state, job, 1)
    if not job.parent:
        lifecycle.index_name(state, job)
    if job.controlled:
        ledger.draw_from_pools(state, job, 1)
        ledger.follow_timeline(state, job, moved=True)
        state.todo.to_order[job.id] = job
        state.changes.pass_due = True
        # It may now be evicted for a job that preempts it.
        for host, _ in ledger.hosts_of(state, job) if "rerunnable" in fields else ():
            state.host_changed(host)
    if "begin" in fields:
        pending.wait_for_begin(state, job)


def switch_queue(state: State, caller: Caller, queue: Queue, changes: QueueChanges) -> None:
    access.require(caller, "switch queues")
    if changes.enabled is not None and changes.enabled != queue.enabled:
        queue.record.enabled = changes.enabled
        state.emit("queue.enabled" if changes.enabled else "queue.disabled", queue.name)
    if changes.paused is not None and changes.paused != queue.paused:
        queue.record.paused = changes.paused
        state.emit("queue.paused" if changes.paused else "queue.unpaused", queue.name)
    state.effects.records["queue", queue.name] = queue.record
    state.changes.version += 1
    state.changes.pass_due = True
