"""How jobs enter memory, change state, and finish; and how an array follows its elements."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import get_args

from msgspec.structs import replace

from rmgr.core.jobs import notices, pending, quotas
from rmgr.core.state import transitions
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job, Pool
from rmgr.core.state.limits import holders
from rmgr.core.state.transitions import JobEvent
from rmgr.model.ranges import RangeSet
from rmgr.model.reasons import Reason, word
from rmgr.model.records import FINAL_STATES, JobRecord, Result
from rmgr.model.views import JobState

_THAW_SECONDS = 1.0
_EVENT_TYPES = {name: f"job.{name}" for name in get_args(JobState)}
_ENDINGS: dict[JobState, JobEvent] = {"done": "succeed", "failed": "fail", "cancelled": "cancel"}
# By the state of its liveliest element.
_OF_AN_ARRAY: dict[JobState, JobEvent] = {
    "running": "run",
    "suspended": "suspend",
    "unknown": "lose",
    "pending": "put_back",
}


def enter(state: State, job: Job) -> None:
    """Makes an unfinished job known. An element's parent must be set."""
    record = job.record
    state.jobs[job.id] = job
    job.counted_at = state.now.mono
    count_in_queue(state, job, 1)
    quotas.hold(state, job, 1)
    if job.parent and (array := job.parent.array):
        array.elements[job.position] = job
        array.counts[record.state] += 1
        array.ended.discard(job.position)
        array.done.discard(job.position)
        array.skipped.discard(job.position)
        if record.started_at is None:
            array.started.discard(job.position)
    else:
        index_name(state, job)
    pending.wait_for_begin(state, job)


def index_name(state: State, job: Job) -> None:
    state.named.setdefault(job.record.user, {}).setdefault(job.record.name, {})[job.id] = job
    if job.record.singleton:
        state.singleton_names.add((job.record.user, job.record.name))
    # A new job is the latest of its name, and changes nothing for the others.
    if job.record.number < state.next_number - 1:
        _name_changed(state, job)


def _name_changed(state: State, job: Job) -> None:
    if state.singleton_names and (key := (job.record.user, job.record.name)) in state.singleton_names:
        state.todo.namesakes[key] = None


def unindex_name(state: State, job: Job) -> None:
    names = state.named[job.record.user]
    del names[job.record.name][job.id]
    _name_changed(state, job)
    if not names[job.record.name]:
        del names[job.record.name]


def count_in_queue(state: State, job: Job, sign: int) -> None:
    record = job.record
    tally(state, record, "pending" if job.array else record.state, sign * job.weight())


@lru_cache(maxsize=1024)
def _pending_pools(queue: str, user: str, project: str | None) -> list[Pool]:
    return [("pending", *holder) for holder in holders(queue, user, project)]


def tally(state: State, record: JobRecord, job_state: str, jobs: int) -> None:
    queue = state.queues[record.queue]
    queue.counts[job_state] += jobs
    if job_state == "pending":
        for pool in _pending_pools(record.queue, record.user, record.project):
            state.pools[pool] += jobs
    idle = not queue.counts[job_state] and not any(queue.counts.values())
    if idle != (queue.record.idle_since is not None):
        queue.record.idle_since = state.now.wall if idle else None
        state.effects.records["queue", queue.name] = queue.record


def move(state: State, job: Job, event: JobEvent, why: tuple[Reason, ...] = ()) -> None:
    """Changes a job's state as the table says. For `place` and `put_back`, call it before the job's parts change."""
    new = transitions.after(job.record, event)
    if event == "put_back" and job.record.state == "pending":
        state.emit("job.pending", job.id, why)
    _show(state, job, new, why)


def _show(state: State, job: Job, new: JobState, why: tuple[Reason, ...]) -> None:
    record, old = job.record, job.record.state
    if new == old:
        return
    mono = state.now.mono
    if old in ("running", "suspended"):
        record.run_seconds, record.suspended_seconds = job.run_seconds(mono), job.suspended_seconds(mono)
    job.counted_at = mono
    record.state = new
    state.save(job)
    if old == "suspended" and new == "running" and record.ending:
        # Most jobs exit as soon as they are thawed, and that is no resume.
        state.at(mono + _THAW_SECONDS, partial(_tell_of_grace, job=job, attempt=record.attempt))
    elif old == "suspended" and new == "running":
        by, text = job.lifted or (None, "")
        state.emit("job.resumed", job.id, text, by)
    # An array of short jobs is pending for a moment between any two of them.
    elif not (job.array and job.array.ended and {old, new} == {"pending", "running"}):
        state.emit(_EVENT_TYPES[new], job.id, why, _author(why))
    # Not one that was only out of sight.
    if record.notify and new == "suspended" and old != "unknown":
        notices.job_suspended(state, job)
    # One that was finished is counted again by `enter`.
    if job.array or old in FINAL_STATES:
        return
    if new not in FINAL_STATES:
        tally(state, record, new, 1)
    tally(state, record, old, -1)
    if job.parent and (array := job.parent.array):
        array.counts[old] -= 1
        if new not in FINAL_STATES:
            array.counts[new] += 1
            follow_elements(state, job.parent)


def _tell_of_grace(state: State, job: Job, attempt: int) -> None:
    record = job.record
    if record.ending and record.attempt == attempt and record.state == "running":
        state.emit("job.resumed", job.id, f"only so that it can end: {word(record.ending.reason)}")


def _author(why: tuple[Reason, ...]) -> str | None:
    for reason in why:
        if reason.by and reason.code not in ("preempted", "dependency_never"):
            return reason.by
    return None


def note_started(state: State, job: Job, wall: float) -> None:
    job.record.started_at = max(wall, job.record.submitted_at)
    if job.record.dependency_met is False and not job.record.ending:
        job.record.dependency_met = True
    if (parent := job.parent) and parent.array:
        parent.array.started.add(job.position)
        if parent.record.started_at is None:
            parent.record.started_at = job.record.started_at
            state.save(parent)
            notices.job_started(state, parent)
    elif job.record.notify:
        notices.job_started(state, job)
    state.watchlist.note(job)


def finish(state: State, job: Job, final: JobState, result: Result, ended_at: float | None = None) -> None:
    """The job holds nothing by now."""
    record = job.record
    pending.withdraw(state, job)
    record.result, record.ending, record.reasons, record.revision = result, None, (), None
    # A step of the wall clock must not make a job end before it began.
    record.ended_at = max(ended_at or state.now.wall, record.started_at or record.submitted_at)
    move(state, job, _ENDINGS[final], (result.reason,))
    if record.notify:
        notices.job_finished(state, job)
    quotas.hold(state, job, -1)
    state.start_faults.forget(job)
    if not (parent := job.parent):
        unindex_name(state, job)
        record.condition = record.condition and state.watchlist.with_answers(record.condition, job)
        state.watchlist.remove(job)
        state.watchlist.note(job)
        return
    array, totals = parent.array, parent.record.array
    assert array and totals
    del array.elements[job.position]
    array.parked.pop(job.id, None)
    parent.record.run_seconds += record.run_seconds
    parent.record.suspended_seconds += record.suspended_seconds
    array.ended.add(job.position)
    if final == "done":
        array.done.add(job.position)
    if record.started_at is None:
        array.started.discard(job.position)
        array.skipped.add(job.position)
    state.watchlist.note(job)
    _count_ended(state, parent, job.position, 1, final, result)


def drop_unstarted(state: State, parent: Job, positions: RangeSet, reason: Reason) -> None:
    """Cancels elements without making a job of each."""
    array, totals = parent.array, parent.record.array
    assert array and totals
    if positions := positions & array.unstarted:
        totals.dropped_for = reason
        array.unstarted.remove(positions)
        array.dropped.update(positions)
        tally(state, parent.record, "pending", -len(positions))
        pending.reconsider(state, parent)
        array.ended.update(positions)
        state.watchlist.note_unstarted(parent, positions, ended=True)
        _count_ended(
            state, parent, positions.bounds[0], len(positions), "cancelled", Result(reason, unstarted=True)
        )


def _count_ended(state: State, parent: Job, lowest: int, count: int, final: JobState, result: Result) -> None:
    totals = parent.record.array
    assert totals
    totals.finished[final] = totals.finished.get(final, 0) + count
    if final != "done" and (totals.lowest_failure is None or lowest <= totals.lowest_failure[0]):
        totals.lowest_failure = (lowest, result)
    state.save(parent)
    follow_elements(state, parent)


def follow_elements(state: State, parent: Job) -> None:
    array, totals = parent.array, parent.record.array
    assert array and totals
    if array.elements or array.unstarted:
        if (liveliest := array.liveliest_state()) != parent.record.state:
            move(state, parent, _OF_AN_ARRAY[liveliest])
        if array.parked:
            pending.unpark(state, parent)
        return
    totals.done = list(array.done.bounds)
    failures = array.indices.size - totals.finished.get("done", 0)
    if parent.record.adopted:
        lost = "a restore lost its record, and so any element that was not running then"
        finish(state, parent, "failed", Result(Reason("elements", detail=lost)))
        return
    if not failures:
        finish(state, parent, "done", Result(Reason("exit", value=0), exit_code=0))
        return
    final: JobState = "failed" if totals.finished.get("failed") else "cancelled"
    summary = Result(
        Reason("elements", detail=f"{failures} of its {array.indices.size} elements did not succeed")
    )
    finish(state, parent, final, totals.lowest_failure[1] if totals.lowest_failure else summary)


def element_record(parent: Job, position: int) -> JobRecord:
    """An element as it is before anything has happened to it."""
    assert parent.array
    return replace(
        parent.record,
        index=parent.array.indices.index_at(position),
        array=None,
        condition=None,
        state="pending",
        result=None,
        started_at=None,
        ended_at=None,
        run_seconds=0.0,
        suspended_seconds=0.0,
    )


def split_off(state: State, parent: Job, position: int) -> Job:
    """Makes a job of one unstarted element."""
    assert parent.array
    job = Job(element_record(parent, position), parent.env, parent.script)
    job.parent, job.position = parent, position
    # It is in its queue's counts already, and in none of the array's other sets.
    state.jobs[job.id] = parent.array.elements[position] = job
    parent.array.counts["pending"] += 1
    parent.array.unstarted.discard(position)
    quotas.hold(state, job, 1)
    quotas.charge(state, job.record.user, quotas.ELEMENT_BYTES)
    pending.wait_for_begin(state, job)
    if pending.next_position(parent) is None:
        pending.withdraw(state, parent)
    state.save(parent)
    state.save(job)
    return job


def clear_attempt(job: Job) -> None:
    record = job.record
    record.parts, record.pe, record.orphan_after, record.displaces = (), None, None, ()
    record.ending = record.result = record.started_at = record.ended_at = record.suspended_at = None
    record.reasons = tuple(reason for reason in record.reasons if reason.code == "user")
    record.run_seconds = record.suspended_seconds = 0.0
    record.urgent_by = record.started_as = record.port = job.stopped_at = job.paused_at = None
    record.yielded, job.paused_seconds = False, 0.0
