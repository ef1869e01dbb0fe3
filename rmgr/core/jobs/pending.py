"""Which jobs the scheduler may look at."""

from __future__ import annotations

from functools import partial

from rmgr.core.state.classes import ClassKey, JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model.clock import format_instant
from rmgr.model.reasons import Reason
from rmgr.model.records import RESTORE_HOLDER


def is_waiting(job: Job) -> bool:
    """It, or some of it, has yet to be placed."""
    if job.array:
        return bool(job.array.unstarted)
    return not job.record.parts and not job.record.finished


def next_position(job: Job) -> int | None:
    """The array's first unstarted element whose dependency holds."""
    assert job.array
    startable = job.array.unstarted if job.ready is None else job.array.unstarted & job.ready
    return startable.bounds[0] if startable.bounds else None


def own_obstacles(state: State, job: Job) -> list[Reason]:
    """What keeps a waiting job back, whatever the hosts are doing."""
    record = job.record
    reasons = list(record.reasons)
    if record.held_by:
        doubt = "it may have run since the backup" if record.held_by == RESTORE_HOLDER else None
        reasons.append(Reason("held", by=record.held_by, detail=doubt))
    if record.begin is not None and state.now.mono < job.begins_at:
        reasons.append(Reason("begin", detail=format_instant(record.begin)))
    owner = job.parent or job
    unmet = (
        owner.ready is not None
        and record.awaits_dependency
        and (next_position(job) is None if job.array else job.position not in owner.ready)
    )
    if unmet:
        reasons.append(Reason("dependency", detail=owner.record.depend))
    if record.singleton and (earlier := _earlier_namesake(state, owner)):
        reasons.append(Reason("singleton", detail=earlier.id))
    if (faults := state.start_faults.own.get(job)) and faults.awaits:
        reasons.append(faults.awaits)
    return reasons


def _seniority(job: Job) -> tuple[float, int]:
    return job.record.live_since, job.record.number


def _earlier_namesake(state: State, job: Job) -> Job | None:
    namesakes = state.named.get(job.record.user, {}).get(job.record.name, {})
    return next((other for other in namesakes.values() if _seniority(other) < _seniority(job)), None)


def follow_namesakes(state: State, user: str, name: str) -> None:
    """After a job has taken or given up a name that singletons have. Only the first of them can be in line."""
    namesakes = state.named.get(user, {}).get(name, {}).values()
    singletons = [job for job in namesakes if job.record.singleton]
    if not singletons:
        state.singleton_names.discard((user, name))
    first = min(namesakes, key=_seniority, default=None)
    for job in singletons:
        for member in {job: None, **dict.fromkeys(job.members())}:
            if job is first or member in state.line.class_of:
                reconsider(state, member)


def array_limit(job: Job) -> Reason | None:
    owner = job.parent or job
    limit = owner.record.array and owner.record.array.limit
    if owner.array and limit and owner.array.active >= limit:
        return Reason("array_limit", threshold=limit)
    return None


def withdraw(state: State, job: Job) -> None:
    if first := state.line.class_of.pop(job, None):
        for klass in (first, *state.line.also_in.pop(job, ())):
            state.line.remove(klass, job)
            if not klass.size:
                state.changes.classes.add(klass)
                state.start_faults.remove_class(klass)
        # It may have held the reservation.
        state.changes.pass_due = True


def class_keys(state: State, job: Job) -> list[ClassKey]:
    """One for each of its queues."""
    key = ClassKey.of(job, state.start_faults.troubled(job))
    choices = enumerate(job.record.choices)
    return [key._replace(queue=it.queue, needs=it.needs, pes=it.pes, choice=n) for n, it in choices] or [key]


def class_for(state: State, job: Job) -> JobClass:
    """A class that holds no job, and only says what this one needs."""
    return JobClass(ClassKey.of(job), state.queues[job.record.queue], state.compiled, state.groups)


def reconsider(state: State, job: Job) -> None:
    """Puts the job in its class, or takes it out, after any change to it."""
    withdraw(state, job)
    if not is_waiting(job) or own_obstacles(state, job):
        return
    ticket = state.serial()
    for key in class_keys(state, job):
        klass = state.line.classes.get(key)
        if klass is None:
            klass = JobClass(key, state.queues[key.queue], state.compiled, state.groups)
            state.line.open(klass)
            state.start_faults.add_class(klass)
        state.line.add(klass, job, ticket)
        if key.choice:
            state.line.also_in.setdefault(job, []).append(klass)
        else:
            state.line.class_of[job] = klass
    if not job.record.choices:
        # Equal jobs keep one copy of what they need.
        job.record.needs = state.line.class_of[job].needs
    state.changes.pass_due = True


def park(state: State, job: Job) -> None:
    array = (job.parent or job).array
    assert array
    withdraw(state, job)
    array.parked[job.id] = job


def unpark(state: State, parent: Job) -> None:
    """Lets as many back as the array's limit has room for."""
    array, record = parent.array, parent.record.array
    assert array and record
    room = record.limit - array.active if record.limit else len(array.parked)
    while room > 0 and array.parked:
        job = array.parked.pop(next(iter(array.parked)))
        reconsider(state, job)
        # One that asks for something else may be blocked where the rest are not.
        klass = state.line.class_of.get(job)
        room -= klass is not None and klass.key == class_keys(state, parent)[0]


def wait_for_begin(state: State, job: Job) -> None:
    if job.record.begin is not None:
        job.begins_at = state.now.to_mono(job.record.begin)
        if job.begins_at > state.now.mono:
            state.at(job.begins_at, partial(_begin, id=job.id))


def _begin(state: State, id: str) -> None:
    if job := state.jobs.get(id):
        for member in {job.id: job, **{element.id: element for element in job.members()}}.values():
            reconsider(state, member)
