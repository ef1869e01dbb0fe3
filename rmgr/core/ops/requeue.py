"""Running a job again. Each operation returns how many jobs or elements it has put back in line."""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import asdict, replace

from rmgr.core.jobs import attempts, dependencies, lifecycle, lookup, orders, pending, quotas, revisions
from rmgr.core.jobs.dependencies import Recalled
from rmgr.core.ops import access, actions, admission, configure, modify, projects, saves
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model.conditions import leaves, parse_condition
from rmgr.model.errors import Refusal, invalid
from rmgr.model.ranges import RangeSet
from rmgr.model.reasons import Reason, word
from rmgr.model.records import RESTORE_HOLDER, Choice, Condition, Ending, JobRecord, Revision
from rmgr.model.requests import JobChanges


def requeue_placed(
    state: State,
    caller: Caller,
    job: Job,
    changes: JobChanges | None = None,
    from_start: bool = False,
    states: Collection[str] = (),
    recalled: Recalled | None = None,
) -> int:
    """Ends the job's attempt, or those of its elements that are in one of the `states`, and puts it back in line."""
    access.require_owner(caller, job.record, "requeue")
    members = [member for member in job.members() if not states or member.record.state in states]
    placed = [member for member in members if member.controlled and not member.record.ending]
    # These are on their way to another attempt already, but not from the start.
    resuming = [member for member in members if from_start and _will_resume(member)]
    if not (placed or resuming):
        return 0
    allowed = changes.rerunnable if changes else None
    for member in placed:
        if not (member.record.rerunnable if allowed is None else allowed):
            raise Refusal(
                "conflict",
                f"job {member.id} is not rerunnable; add --rerunnable to say that it may start twice",
            )
    if placed and caller.role != "admin" and not (changes and (changes.queue or changes.project)):
        admission.check_room(state, state.queues[job.record.queue], caller, job.record.project, len(placed))
    jobs = [*placed, *resuming, *(_yet_to_start(job) if changes else ())]
    revised = modify.revisions_for(state, caller, job, jobs, changes, from_start)
    owner = job.parent or job
    depends_anew = changes is not None and changes.depend is not None
    condition = _new_condition(state, job, changes, recalled) if depends_anew else owner.record.condition
    never = dependencies.ruled_out(state, owner, condition)
    if depends_anew and any(member.position in never for member in placed):
        raise _still_cannot_hold(state, job, condition, never, recalled or {})

    for member, revision in revised.items():
        if member not in resuming and not member.controlled:
            revision = replace(revision, from_start=False)
        _revise(state, member, revision)
    _change_whole(state, job, changes)
    for member in placed:
        member.record.rerunnable, member.record.dependency_met = True, member.position in never
        attempts.end(state, member, Ending(Reason("requeue", by=caller.user), "requeue"))
    if changes and depends_anew:
        job.record.depend, job.record.condition = changes.depend or None, condition
        state.save(job)
        dependencies.watch(state, job)
    return len(placed) + len(resuming)


def requeue_itself(state: State, caller: Caller, job: Job) -> None:
    """The job has asked for it, so it need not be rerunnable, is not warned, and may exit as it likes."""
    record = job.record
    access.require_launcher(caller, record)
    if not job.controlled or (record.ending and record.ending.then != "requeue"):
        raise Refusal("conflict", f"job {job.id} is not running, so it cannot requeue itself")
    if record.launch.attach:
        raise Refusal("conflict", f"job {job.id} belongs to an rmgr run, whose input cannot be given again")
    quotas.check_bytes(state, record.user, quotas.ELEMENT_BYTES, [])
    quotas.charge(state, record.user, quotas.ELEMENT_BYTES)
    if record.ending:
        record.ending = replace(record.ending, is_own=True)
        state.save(job)
    else:
        record.dependency_met = True
        attempts.end(state, job, Ending(Reason("own_requeue"), "requeue", is_own=True))


def _will_resume(job: Job) -> bool:
    record = job.record
    if job.controlled:
        return bool(record.ending and record.ending.then == "requeue" and record.launch.checkpoint)
    return bool(record.saved and record.saved.checkpoint)


def _yet_to_start(job: Job) -> list[Job]:
    """An array, which stands for its unstarted elements, and those that wait with a record of their own."""
    return [job, *(member for member in job.members() if not member.controlled)] if job.array else []


def _new_condition(
    state: State, job: Job, changes: JobChanges | None, recalled: Recalled | None
) -> Condition | None:
    if not (changes and changes.depend):
        return None
    condition = parse_condition(changes.depend)
    condition = dependencies.bind(state, job.record.user, condition, len(job.positions()), recalled or {})
    if any(leaf.job.partition(".")[0] == job.id for leaf in leaves(condition)):
        raise invalid(f"job {job.id} would wait for itself")
    dependencies.refuse_cycle(state, job, condition)
    return condition


def _revise(state: State, job: Job, revision: Revision) -> None:
    if job.record.finished:
        revisions.write(job.record, revision)
    elif job.controlled:
        # What it has booked is by its present request.
        earlier = job.record.revision or Revision()
        given = {name: value for name, value in asdict(revision).items() if value is not None}
        job.record.revision = replace(earlier, **given)
        state.save(job)
    else:
        revisions.revise(state, job, revision)
        actions.changed(state, job, "job.modified", "by a requeue")


def _change_whole(state: State, job: Job, changes: JobChanges | None) -> None:
    """The part of the changes that is no element's own, for a job that is unfinished by now."""
    if changes and not job.parent:
        if (grown := quotas.size_of(job.record) - job.size) > 0 and modify.text_bytes(changes):
            quotas.grow(state, job, grown)
        if job.record.array and changes.array_limit is not None:
            job.record.array.limit = changes.array_limit or None
            state.save(job)
            pending.unpark(state, job)
            pending.reconsider(state, job)


def has_failed(record: JobRecord) -> bool:
    """What `requeue --failed` repeats: a job that failed, or was cancelled for the sake of one."""
    cause = record.result.reason.code if record.finished and record.result else None
    return record.state == "failed" or cause == "dependency_never"


def revive(
    state: State,
    caller: Caller,
    job: Job,
    elements: list[Job],
    dropped: RangeSet | None = None,
    recalled: Recalled | None = None,
    ignore_dependency: bool = False,
    singled_out: bool = False,
    changes: JobChanges | None = None,
    from_start: bool = False,
) -> int:
    """Puts finished jobs back in line: a plain job, or some of an array's elements.

    All of them may have been recalled from the store, with their blobs. `dropped` has the positions
    to take back of those that were cancelled before they started, and `recalled` the finished jobs that
    the dependency names. What has never run stays as it is where its dependency still cannot hold.
    With `singled_out`, the user named those elements and not the array, so only they ignore the dependency
    and get the `changes`. Otherwise all of the array that has yet to start gets them too.
    """
    access.require_owner(caller, job.record, "requeue")
    job = state.jobs.get(job.id, job)
    members = [found for each in elements if (found := state.jobs.get(each.id, each)).record.finished]
    dropped = dropped & job.array.dropped if job.array and dropped else RangeSet()
    if job.array:
        for element in members:
            element.position = job.array.indices.position_of(element.record.index or 0) or 0
    elif job.record.finished:
        members = [job]
    if not (members or dropped):
        return 0
    waived = ignore_dependency and singled_out
    depends_anew = changes is not None and changes.depend is not None
    if depends_anew:
        condition = _new_condition(state, job, changes, recalled)
    elif ignore_dependency and not waived:
        condition = None
    else:
        condition = dependencies.bind_again(state, job, recalled or {})
    never = RangeSet() if waived else dependencies.ruled_out(state, job, condition)
    members = [
        m for m in members if not (m.position in never and (depends_anew or m.record.awaits_dependency))
    ]
    if not (count := len(members) + len(dropped := dropped - never)):
        raise _still_cannot_hold(state, job, condition, never, recalled or {})
    for member in (*members, *([job] if dropped else ())) if caller.role != "admin" else ():
        ended = member.record.result
        if member.record.held_by == RESTORE_HOLDER and (
            not ended or ended.reason.code in ("killed", "host_lost")
        ):
            message = (
                f"job {member.id} may have run since the restored backup, so only an admin can requeue it"
            )
            raise Refusal("forbidden", message)
    # Each needs a record of its own to differ from its array.
    unborn = []
    if (waived or (singled_out and changes)) and (array := job.array):
        unborn = [each for at in dropped if (each := lookup.unborn_element(job, array.indices.index_at(at)))]
    members += unborn
    named = members[0] if singled_out and members else job
    revised = modify.revisions_for(state, caller, named, members, changes, from_start)
    if changes and not singled_out and job.array:
        own = modify.revisions_for(state, caller, job, [job], changes, False)[job]
        # A large array comes in many calls, and only the first has this to do.
        if revisions.revised(job.record, own) != job.record:
            revised |= modify.revisions_for(state, caller, job, _yet_to_start(job), changes, False)
    valid = {
        member: _check_still_valid(
            state,
            caller,
            revisions.revised(member.record, revised[member]) if member in revised else member.record,
            count,
        )
        for member in (members if singled_out and changes else (job, *members))
    }
    if job.record.finished and job not in valid:
        # It comes back with its elements, as it is.
        configure.check_in_use(state.compiled, [job.record], ())
    quotas.check_return(state, job, len(members) if job.array else 0)

    if caller.user == job.record.user:
        projects.learn_groups(state, {caller.user: caller.groups})
    for member, revision in revised.items():
        _revise(state, member, revision)
    for member, now in valid.items():
        if member.record.finished:
            revisions.write(member.record, now)
            member.record.project = now.project
        elif not member.record.choices:
            member.record.pes = now.pes or ()
    if unborn and job.array:
        job.array.dropped.remove(dropped)
        dropped = RangeSet()
    for member in members:
        member.record.dependency_met = waived or member.position in never
    same_dependency = condition == job.record.condition
    depend = changes.depend if changes and depends_anew else job.record.depend
    job.record.condition, job.record.depend = condition, depend if condition else None
    put_back(state, job, members, dropped, Reason("requeue", by=caller.user), same_dependency)
    _change_whole(state, job, changes)
    return count


def put_back(
    state: State, job: Job, members: list[Job], dropped: RangeSet, why: Reason, same_dependency: bool = True
) -> None:
    """`members` are the finished job itself, or finished elements of the array with their positions set."""
    is_watched = same_dependency and not job.record.finished
    if job.record.finished:
        _reopen(state, job, why)
    if (array := job.array) and (totals := job.record.array):
        totals.done = None
        for element in members:
            element.parent, element.env, element.script = job, job.env, job.script
            totals.finished[element.record.state] -= 1
            job.record.run_seconds = max(0.0, job.record.run_seconds - element.record.run_seconds)
            _reopen(state, element, why)
        if dropped:
            array.dropped.remove(dropped)
            array.ended.remove(dropped)
            array.unstarted.update(dropped)
            totals.finished["cancelled"] -= len(dropped)
            lifecycle.tally(state, job.record, "pending", len(dropped))
            state.watchlist.note_unstarted(job, dropped, ended=False)
        if totals.lowest_failure and totals.lowest_failure[0] not in array.ended:
            totals.lowest_failure = None
        state.save(job)
        lifecycle.follow_elements(state, job)
    if is_watched:
        positions = RangeSet(dropped.bounds)
        for element in members:
            positions.add(element.position)
        dependencies.follow(state, job, positions)
    else:
        dependencies.watch(state, job)


def _still_cannot_hold(
    state: State, job: Job, condition: Condition | None, never: RangeSet, recalled: Recalled
) -> Refusal:
    assert condition
    reason = dependencies.why_never(state, job, condition, never, recalled)
    ways = [f"{word(hint)}, and"] if (hint := advice(reason)) else []
    way_on = " ".join([*ways, "--ignore-dependency runs this job all the same"])
    return Refusal("conflict", f"job {job.id} is not requeued: {word(reason)}; {way_on}")


def advice(ended: Reason) -> Reason | None:
    """For a job that was cancelled because one before it failed."""
    mendable = (
        ended.code == "dependency_never"
        and ended.by
        and ended.index not in ("has succeeded", "was cancelled")
    )
    return Reason("requeue_hint", by=ended.by) if mendable else None


def _check_still_valid(state: State, caller: Caller, record: JobRecord, count: int) -> Revision:
    """Returns its project now, and those of its queues and parallel environments that still take it."""
    orders.require_may_run(state, record.user)
    if record.launch.attach:
        raise Refusal("conflict", f"job {record.id} belonged to an rmgr run that has ended; run it again")
    if record.adopted:
        raise Refusal(
            "conflict",
            f"the script and environment of job {record.id} were lost in a restore; submit it again",
        )
    owner = access.owner_of(state, caller, record)
    project = record.project
    if caller.role != "admin":
        project = projects.choose_again(state, owner, record)
    elif project not in state.compiled.config.projects:
        project = projects.only_project(state, owner.user) or project

    def admit(choice: Choice) -> Choice:
        queue = admission.find_queue(state, choice.queue)
        if caller.role != "admin":
            admission.check_entry(queue, owner)
            admission.check_room(state, queue, owner, project, count)
        admitted = () if owner is caller else choice.pes
        return replace(
            choice, pes=admission.check_needs(state, queue, owner, project, choice.needs, admitted)
        )

    present = Choice(record.queue, record.needs, record.pes)
    choices = admission.among(
        [present if it.queue == present.queue else it for it in record.choices or [present]], admit
    )
    first = next((it for it in choices if it.queue == record.queue), choices[0])
    return replace(
        revisions.as_revision(first), project=project, choices=tuple(choices) if len(choices) > 1 else ()
    )


def _reopen(state: State, job: Job, why: Reason) -> None:
    record = job.record
    if record.saved and record.state == "done":
        # It would go on from just before its end, and not from the start.
        revisions.write(record, Revision(from_start=True))
    saves.retain(state, record)
    lifecycle.move(state, job, "requeue", (why,))
    record.retried, record.crowded_out, record.held_by = 0, 0, None
    record.requeued, record.requeued_at = why, state.now.wall
    run_seconds, started_at = record.run_seconds, record.started_at
    lifecycle.clear_attempt(job)
    if job.array:
        record.run_seconds, record.started_at = run_seconds, started_at
    job.env = job.env and state.intern(job.env)
    job.script = job.script and state.intern(job.script)
    lifecycle.enter(state, job)
    state.watchlist.note(job)
    state.save(job)
