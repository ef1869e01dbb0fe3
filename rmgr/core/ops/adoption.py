"""After a restore: taking over the attempts that agents run and that the backup does not have.

The job was pending in the backup, or ran an earlier attempt, or had not been submitted. In each case the
agent's attempt becomes the job's own, so that it is counted, can be killed, and keeps its result.
"""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from rmgr.core.jobs import attempts, ledger, lifecycle, lookup, pending
from rmgr.core.ops import reports, requeue
from rmgr.core.scheduler import gpus, yielding
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Array, Job
from rmgr.model.errors import Refusal
from rmgr.model.ranges import ArrayIndices, RangeSet
from rmgr.model.reasons import Reason
from rmgr.model.records import RESTORE_HOLDER, ArrayRecord, Ending, JobRecord, Needs, Part, split_job_id
from rmgr.model.users import check_user_name
from rmgr.wire.messages import Order, Report, Start

_WHY = Reason("requeue", by=RESTORE_HOLDER)


def wanted(host: Host) -> set[str]:
    """The jobs that must be recalled from the store, with their blobs, before `adopt`."""
    return {id for job in host.strays or () for id in (job, job.partition(".")[0])}


def adopt(state: State, host: Host, recalled: Mapping[str, Job | None]) -> None:
    """`recalled` has None for a job that the store does not have, and lacks one whose record is damaged."""
    strays, below = host.strays, host.record.restored_below
    if strays is None or below is None:
        return
    host.strays = host.record.restored_below = None
    state.save_host(host)
    for report in strays.values():
        order = report.order
        assert order and order.start
        if job := _claim(state, host, report, order.start, recalled, below):
            _place(state, host, job, report, order, order.start)
            recalled = {**recalled, job.id: job, **({job.parent.id: job.parent} if job.parent else {})}
        reports.take_report(state, host, report)
    state.todo.to_review[host] = None
    state.host_changed(host)


def _claim(
    state: State, host: Host, report: Report, start: Start, recalled: Mapping[str, Job | None], below: int
) -> Job | None:
    """The job, unfinished and with no hosts, if the agent's attempt is newer than all that is known of it."""
    try:
        number, index = split_job_id(report.job)
        check_user_name(start.user)
    except Refusal:
        return None
    hosts = [share.host for share in start.allocation]
    sound = (
        host.name in hosts and len(set(hosts)) == len(hosts) and all(s.slots > 0 for s in start.allocation)
    )
    if not sound or number >= below or not recalled.keys() >= {report.job, str(number)}:
        return None
    whole = state.jobs.get(str(number)) or recalled[str(number)]
    job = lookup.in_memory(state, report.job) or recalled[report.job]
    if job is None:
        return _invent(state, number, index, start, whole)
    record = job.record
    if whole is None or job.array or record.user != start.user or report.attempt <= record.attempt:
        return None
    if record.queue not in state.queues or not set(record.pes) <= state.compiled.config.pes.keys():
        return None
    if not record.finished:
        job = lookup.as_own_job(state, job)
        if job.controlled:
            # Two attempts never run at once, so the older one is over.
            ledger.release(state, job)
            lifecycle.move(state, job, "put_back", (_WHY,))
            lifecycle.clear_attempt(job)
        return job
    if whole.record.finished:
        # It has run since, so its dependency has held.
        whole.record.condition = None
    if whole.array:
        job.position = whole.array.indices.position_of(index or 0) or 0
        if job.position in whole.array.dropped:
            requeue.put_back(state, whole, [], RangeSet.of(job.position), _WHY)
            revived = lookup.in_memory(state, job.id)
            return (
                revived if revived is None or revived.record.finished else lookup.as_own_job(state, revived)
            )
    requeue.put_back(state, whole, [job], RangeSet(), _WHY)
    return None if job.record.finished else job


def _invent(state: State, number: int, index: int | None, start: Start, array: Job | None) -> Job | None:
    """For a job that was submitted after the backup."""
    if array is None:
        slots = sum(share.slots for share in start.allocation)
        record = JobRecord(
            number,
            start.name,
            start.user,
            start.queue if start.queue in state.queues else state.compiled.cluster.default_queue,
            Needs(slots=slots, gpus=len(start.gpus), scratch=start.scratch),
            replace(start.launch, script=None, env=None, command=start.launch.command or ("(script)",)),
            state.now.wall,
            array=None if index is None else ArrayRecord(str(index), unstarted=[0, 1]),
            adopted=True,
            project=start.project,
        )
        array = Job(record)
        lifecycle.enter(state, array)
        state.save(array)
        if index is None:
            return array
    elif index is None or not (array.array and array.record.adopted and array.record.user == start.user):
        return None
    else:
        _add_index(state, array, index)
    assert array.array
    return lifecycle.split_off(state, array, array.array.indices.position_of(index) or 0)


def _add_index(state: State, job: Job, index: int) -> None:
    """An adopted array has just the elements that agents have named, so each new one shifts later positions."""
    old, totals = job.array, job.record.array
    assert old and totals
    indices = ArrayIndices(f"{totals.indices},{index}")
    added = indices.position_of(index) or 0

    def shifted(positions: RangeSet) -> RangeSet:
        before = RangeSet((0, added)) if added else RangeSet()
        return (positions & before) | RangeSet(bound + 1 for bound in (positions - before).bounds)

    totals.indices, totals.unstarted = indices.describe(RangeSet((0, indices.size))), [added, added + 1]
    totals.skipped, totals.lowest_failure = shifted(old.skipped).bounds, None
    new = job.array = Array(totals)
    new.started, new.ended, new.done = map(shifted, (old.started, old.ended, old.done))
    new.counts, new.active = old.counts, old.active
    for element in old.elements.values():
        element.position += element.position >= added
        new.elements[element.position] = element
    if job.record.finished:
        requeue.put_back(state, job, [], RangeSet(), _WHY)
    else:
        lifecycle.tally(state, job.record, "pending", 1)


def _place(state: State, host: Host, job: Job, report: Report, order: Order, start: Start) -> None:
    record = job.record
    pending.withdraw(state, job)
    slots = sum(share.slots for share in start.allocation)
    parts = []
    for share in start.allocation:
        part = Part(
            share.host, share.slots, record.needs.mem_for(slots) * share.slots // slots, stage="running"
        )
        if (other := state.hosts.exactly(share.host)) is None:
            part.stage = "ended"
        elif other is host:
            part.gpus = tuple(uuid for uuid in start.gpus if uuid not in host.gpus_used)
            part.mem = part.mem or (start.mem or 0) * record.adopted
        else:
            part.gpus = gpus.choose(
                record.needs, record.needs.gpus_for(share.slots), other, gpus.free_gpus(other)
            )
        parts.append(part)
    lifecycle.move(state, job, "place")
    record.attempt, record.parts, record.port = report.attempt, tuple(parts), start.port
    # As for any restored job that has hosts: until its agent says that the attempt goes on.
    record.held_by = None if record.adopted else RESTORE_HOLDER
    record.pe = start.pe if start.pe in record.pes else None
    record.orphan_after, record.dependency_met = start.orphan_after, True
    record.reasons = tuple(reason for reason in order.reasons if reason.code != "preempted")
    record.started_as = None if start.name == record.name else start.name
    record.urgent_by = RESTORE_HOLDER if order.urgent else None
    if record.adopted:
        record.submitted_at -= report.ended_ago + report.run_seconds + report.suspended_seconds
    if order.time_limit is not None:
        record.needs = replace(record.needs, time=order.time_limit)
    job.booked_at = state.now.mono
    ledger.book(state, job)
    attempts.follow_reasons(state, job)
    yielding.follow_pause(state, job)
    state.emit("job.adopted", job.id, f"from {host.name}, after a restore")
    if order.want == "gone":
        attempts.end(
            state,
            job,
            Ending(Reason("killed", by=RESTORE_HOLDER), "requeue" if record.rerunnable else "cancel"),
        )
    for other, _ in ledger.hosts_of(state, job):
        # One that has already said all that it runs did not name it.
        if other is not host and other.record.restored_below is None and job.controlled:
            lost = Reason("host_lost", other.name, detail="its agent has no record of the job")
            attempts.lose_part(state, job, other, lost)
