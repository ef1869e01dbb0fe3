"""One attempt of a job, from its booking to its end.

The parts on other hosts are ordered first, and the first part, which runs the command, only once they
have all confirmed: a job that cannot have all of its hosts never starts. When any part ends the others
are ordered gone, and the attempt holds its resources until every part has ended.
"""

from __future__ import annotations

from msgspec.structs import replace

from rmgr.core.jobs import dependencies, falsestarts, ledger, lifecycle, pending, ports, revisions, steps, use
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.state.transitions import JobEvent
from rmgr.model.ranges import RangeSet
from rmgr.model.reasons import CROWDED_OUT_CODES, EVICTION_CODES, Reason, word
from rmgr.model.records import AttemptRecord, Ending, JobRecord, Part, Result
from rmgr.model.views import JobState

_CONFIRMED: dict[JobState, JobEvent] = {
    "running": "run",
    "suspended": "suspend",
    "pending": "prepare",
    "unknown": "lose",
}
_OTHERS_TURN_SECONDS = 1.0
_LOST = ("host_lost", "orphaned")
_BY_THE_AGENT = ("memory_limit", "scratch_limit", *CROWDED_OUT_CODES, *EVICTION_CODES)
# A job that is killed more often than this is taken to need more than any host has.
MOST_TIMES_CROWDED_OUT = 3


def begin(
    state: State, job: Job, parts: tuple[Part, ...], pe: str | None, displaces: tuple[str, ...] = ()
) -> None:
    record = job.record
    pending.withdraw(state, job)
    lifecycle.move(state, job, "place")
    if (job.parent or job).record.condition:
        record.dependency_met = not record.awaits_dependency
    record.attempt += 1
    record.parts, record.pe, record.displaces = parts, pe, displaces
    record.port = ports.choose(state, record)
    record.orphan_after = state.queues[record.queue].config.orphan_after if record.rerunnable else None
    if job.barred:
        job.barred = tuple(bar for bar in job.barred if bar.code != "host_retry")
    job.booked_at = state.now.mono
    ledger.book(state, job)
    state.save(job)
    _go_ahead(state, job)


def _go_ahead(state: State, job: Job) -> None:
    if job.record.needs.mode:
        state.todo.to_switch.update((host, None) for host, _ in ledger.hosts_of(state, job))
    else:
        advance(state, job)


def advance(state: State, job: Job) -> None:
    """Orders the parts whose turn has come."""
    if job.record.displaces:
        return
    parts = job.record.parts
    others = parts[1:]
    confirmed = not others or all(part.stage in ("running", "suspended") for part in others)
    for part in parts[:1] if confirmed else others:
        if part.stage == "booked" and not job.record.ending:
            part.stage = "sent"
            state.todo.to_order[job.id] = job
            state.save(job)


def yet_to_leave(state: State, job: Job) -> list[tuple[Job, Host]]:
    """The jobs that it displaces, where they may still be running on its hosts."""
    return [
        (other, host)
        for host, _ in ledger.hosts_of(state, job)
        for id in job.record.displaces
        if (other := host.jobs.get(id)) and other.record.ending and host.parts[id].stage != "ended"
    ]


def follow_displaced(state: State, host: Host) -> None:
    for job in list(host.jobs.values()):
        if job.record.displaces and not yet_to_leave(state, job):
            job.record.displaces = ()
            # Its time limit counts from now.
            ledger.follow_timeline(state, job, moved=True)
            state.save(job)
            _go_ahead(state, job)


def is_unordered(job: Job) -> bool:
    return all(part.stage == "booked" for part in job.record.parts)


def take_back(state: State, job: Job, why: Reason) -> None:
    """Undoes a booking of which no agent has heard."""
    ledger.release(state, job)
    job.record.attempt -= 1
    _queue_again(state, job, why)


def follow_reasons(state: State, job: Job) -> None:
    """After the job's reasons to be suspended have changed."""
    record, controlled = job.record, job.controlled
    assert controlled
    before, record.reasons = record.reasons, controlled.reasons
    if before and not record.reasons:
        job.resumed_under = state.stamp()
        job.lifted = (state.actor, f"no longer so: {'; '.join(map(word, before))}")
    elif before != record.reasons and record.state == "suspended":
        state.emit("job.suspended", job.id, record.reasons)
    by_system = controlled.stopped_by_system()
    if not by_system:
        job.stopped_at = record.suspended_at = None
    elif job.stopped_at is None:
        record.suspended_at = record.suspended_at or state.now.wall
        job.stopped_at = state.now.to_mono(record.suspended_at)
    for host, _ in ledger.hosts_of(state, job):
        if by_system:
            host.stopped[job.id] = job
        else:
            host.stopped.pop(job.id, None)
        state.host_changed(host)
    ledger.follow_timeline(state, job)
    state.todo.to_order[job.id] = job
    state.save(job)


def follow_parts(state: State, job: Job) -> None:
    """The job's state is what its agents have confirmed."""
    record = job.record
    live = [(host, part) for host, part in ledger.hosts_of(state, job) if part.stage != "ended"]
    stages = {part.stage for _, part in live} - {"booked"}
    why: tuple[Reason, ...] = ()
    new: JobState
    if lost := [host for host, _ in live if not host.in_reach]:
        new, why = "unknown", (Reason(f"host_{lost[0].reach}", lost[0].name),)
    elif stages == {"suspended"}:
        new, why = "suspended", record.reasons
    elif record.started_at is None:
        new = "pending"
    else:
        # A job that is being ended runs from its first thaw, for as long as its grace.
        thawed = record.ending is not None and "running" in stages
        still = record.state == "suspended" and not thawed and ("suspended" in stages or not stages)
        new = "suspended" if still else "running"
    if new != record.state:
        # Its slots can be counted on again, also on the hosts that were never out of reach.
        for host, _ in live if record.state == "unknown" else ():
            state.host_changed(host)
        lifecycle.move(state, job, _CONFIRMED[new], why)
        ledger.follow_timeline(state, job)


def end(state: State, job: Job, ending: Ending) -> None:
    """Orders the attempt gone. A cancellation overrides an earlier decision; nothing else does."""
    record = job.record
    if record.ending and (record.ending.then == "cancel" or ending.then != "cancel"):
        return
    assert job.controlled
    if len(record.parts) > 1 and ending.then != "fail" and not job.controlled.finishing and not record.result:
        ending = replace(ending, at=(record.ending and record.ending.at) or state.now.wall)
    record.ending = ending
    ledger.follow_ending(state, job)
    ledger.follow_timeline(state, job, moved=True)
    for part in record.parts:
        if part.stage == "booked":
            part.stage = "ended"
    record.displaces = ()
    state.todo.to_order[job.id] = job
    state.save(job)
    _conclude_if_over(state, job, 0.0)


def end_part(state: State, job: Job, part: Part, result: Result, ended_ago: float = 0.0) -> None:
    record = job.record
    part.stage, part.unsaved = "ended", result.unsaved
    if record.ending and (host := state.hosts.exactly(part.host)) and host.overbooked:
        state.defer(follow_displaced, host)
    if part is record.parts[0]:
        decided_at = record.ending and record.ending.at
        if (
            decided_at
            and result.reason.code in ("exit", "signal")
            and state.now.wall - ended_ago >= decided_at
        ):
            # Its tasks on other hosts may have been ended first, so how it ended says nothing of its own.
            result = replace(result, reason=Reason("killed", part.host))
        record.result = result
    elif record.ending and record.ending.then == "fail" and result.reason.code in _BY_THE_AGENT:
        # The command may have failed for want of this part, and its report have come first.
        record.ending = Ending(result.reason, "fail")
    state.save(job)
    if record.ending or _has_ended_everywhere(job):
        _conclude_if_over(state, job, ended_ago)
    else:
        end(state, job, Ending(result.reason, "fail"))


def lose_part(state: State, job: Job, host: Host, reason: Reason) -> None:
    """The part is known to be dead, with no word of how it ended."""
    part = host.parts[job.id]
    if is_unordered(job):
        take_back(state, job, reason)
    elif part.stage != "ended":
        keeps = job.record.launch.keep and part is not job.record.parts[0] and part.stage != "booked"
        unsaved = "the host was lost before it had saved them" if keeps else None
        end_part(state, job, part, Result(reason, unstarted=part.stage == "booked", unsaved=unsaved))


def _has_ended_everywhere(job: Job) -> bool:
    parts = job.record.parts
    return parts[0].stage == "ended" and (len(parts) == 1 or all(part.stage == "ended" for part in parts))


def _conclude_if_over(state: State, job: Job, ended_ago: float) -> None:
    record = job.record
    if not _has_ended_everywhere(job):
        follow_parts(state, job)
        return
    retried = record.retried + record.crowded_out
    result, final = _verdict(job)
    # Nobody has its script and environment.
    final = final or ("failed" if record.adopted else None)
    ended_at = max(state.now.wall - ended_ago, record.started_at or record.submitted_at)
    ran = not result.unstarted
    if ran or final or result.reason.code in (*falsestarts.CAUSES, "host_fault"):
        state.effects.attempts.append(attempt_record(state, job, result, ended_at))
    record.unstarted_attempts += not ran
    job.ended_series = None
    # What it was worth has mostly been noted at its start, and the host may have gone bad since.
    if ran and job in state.start_faults.own:
        falsestarts.note_run(state, job)
    for step in record.steps:
        steps.close(state, job, step)
    ledger.release(state, job)
    if final:
        lifecycle.finish(state, job, final, result, ended_at)
        return
    if result.reason.code in falsestarts.CAUSES:
        falsestarts.note(state, job, result)
    elif record.retried + record.crowded_out > retried:
        falsestarts.avoid_for_retry(state, job, result.reason)
    _queue_again(state, job, result.reason)


def _result_of(record: JobRecord) -> Result:
    """A job whose results on another host are lost has not succeeded."""
    result = record.result or Result(Reason("killed"), unstarted=True)
    part = next((part for part in record.parts if part.unsaved), None)
    if part is None or result.unsaved:
        return result
    has_own_end = result.reason.code in ("exit", "signal")
    reason = Reason("unsaved", part.host, detail=part.unsaved) if has_own_end else result.reason
    return replace(result, reason=reason, unsaved=part.unsaved)


def _verdict(job: Job) -> tuple[Result, JobState | None]:
    """How the attempt ended, and the job's final state, or None if it is to run again."""
    record, ending = job.record, job.record.ending
    result = _result_of(record)
    code = result.reason.code
    if ending and ending.is_own:
        return replace(result, reason=ending.reason), None
    if code == "exit" and result.exit_code == 0:
        return result, "done"
    if code == "unsaved" and ending and ending.then == "fail" and ending.reason.code not in _LOST:
        # Its other hosts were ended only because its command had.
        ending = None
    # A command that had already ended by itself keeps its own result.
    if ending and (code not in ("exit", "signal") or (ending.then == "fail" and ending.reason.code != code)):
        if code == "killed" or ending.then != "requeue":
            result = replace(result, reason=ending.reason)
        if ending.then == "cancel":
            return result, "cancelled"
        if ending.then == "requeue" and (code == "killed" or record.rerunnable):
            return result, None
    code = result.reason.code
    if ending and ending.then == "cancel":
        return result, "failed"
    if code == "cannot_start" and result.unstarted:
        return result, None
    if code in (*_LOST, "host_fault", "pre_command") and (result.unstarted or record.rerunnable):
        return result, None
    if code in EVICTION_CODES and (result.unstarted or record.rerunnable):
        return result, None
    if code == "owner_killed":
        return result, "cancelled"
    if code in CROWDED_OUT_CODES and record.rerunnable and record.crowded_out < MOST_TIMES_CROWDED_OUT:
        record.crowded_out += 1
        return result, None
    if record.retried < record.retries:
        record.retried += 1
        return result, None
    return result, "failed"


def _queue_again(state: State, job: Job, why: Reason) -> None:
    job.record.requeued = why
    if (
        job.record.ending
        and job.record.ending.is_own
        and state.line.classes
        and not state.compiled.cluster.fair_share
    ):
        # It would otherwise be first in line for ever, whatever its time limit.
        job.record.begin = state.now.wall + _OTHERS_TURN_SECONDS
        pending.wait_for_begin(state, job)
    lifecycle.move(state, job, "put_back", (why,))
    lifecycle.clear_attempt(job)
    if revision := job.record.revision:
        job.record.revision = None
        revisions.revise(state, job, revision)
    state.watchlist.note(job)
    state.save(job)
    pending.reconsider(state, job)
    if job.parent:
        pending.unpark(state, job.parent)
    if job.record.awaits_dependency:
        # It may have become impossible while the job had hosts.
        dependencies.follow(state, job.parent or job, RangeSet.of(job.position))


def attempt_record(state: State, job: Job, result: Result, ended_at: float) -> AttemptRecord:
    record = job.record
    hosts, cpu_seconds, task_cpu_seconds, peak_mem, mem, gpus = {}, 0.0, 0.0, 0, 0, 0
    for part in record.parts:
        hosts[part.host] = part.slots
        cpu_seconds += part.cpu_seconds
        peak_mem += part.peak_mem
        mem += part.mem
        gpus += len(part.gpus or part.gpu_positions)
        task_cpu_seconds += part.task_cpu_seconds
    pe = state.compiled.config.pes.get(record.pe or "")
    # As in Grid Engine: where tasks are not counted, a script that is not one of them costs a slot more.
    extra = pe is not None and not pe.job_is_first_task and not pe.control_slaves
    return AttemptRecord(
        job=job.id,
        attempt=record.attempt,
        name=record.name,
        user=record.user,
        queue=record.queue,
        hosts=hosts,
        slots=job.slots + extra,
        submitted_at=record.submitted_at,
        started_at=record.started_at,
        ended_at=ended_at,
        result=result,
        time_limit=record.needs.time,
        run_seconds=job.run_seconds(state.now.mono),
        suspended_seconds=job.suspended_seconds(state.now.mono),
        cpu_seconds=cpu_seconds,
        peak_mem=peak_mem,
        project=record.project,
        mem=mem,
        gpus=gpus,
        uneven_gpus=use.uneven_gpus(record.parts) if gpus else (),
        measures=use.measures_of(record.parts),
        fullest=use.fullest(record.parts),
        series=use.whole_series(job),
        task_cpu_seconds=task_cpu_seconds,
    )
