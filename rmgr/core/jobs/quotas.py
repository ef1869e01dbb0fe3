"""What one user may make the master keep: unfinished jobs and their bytes in memory, and bytes in the store."""

from __future__ import annotations

import msgspec

from rmgr.core.state.facts import State
from rmgr.core.state.holdings import Holdings
from rmgr.core.state.job import Blob, Job
from rmgr.model.errors import Refusal
from rmgr.model.records import JobRecord
from rmgr.model.units import format_size

# An element's own row and that of its attempt. All else it shares with its array.
ELEMENT_BYTES = 1000
# A user's sum is saved once it has grown by this much, which spares most submissions a write.
_UNSAVED_BYTES = 2**20
# The store keeps one copy of a blob, so jobs that follow one another with the same script pay for it once.
_REMEMBERED_BLOBS = 64
_DAY = 86400
_encode = msgspec.msgpack.Encoder().encode


def size_of(record: JobRecord) -> int:
    return ELEMENT_BYTES if record.index is not None else len(_encode(record))


def check_jobs(state: State, user: str, more: int) -> None:
    limit, jobs = state.compiled.cluster.max_jobs_per_user, state.holdings[user].jobs
    if more and jobs + more > limit:
        raise Refusal(
            "over_limit",
            f"{user} has {jobs} unfinished jobs, and cluster.max_jobs_per_user is {limit}; an array counts as one",
        )


def check_bytes(state: State, user: str, size: int, blobs: list[Blob], stored_too: bool = True) -> None:
    cluster, held = state.compiled.cluster, state.holdings[user]
    size += sum(len(blob.data) for blob in blobs if blob.digest not in held.blobs)
    for what, setting, total in (
        ("unfinished jobs", "max_unfinished_bytes_per_user", held.bytes),
        ("jobs within cluster.retention", "max_stored_bytes_per_user", _stored(state, held)),
    )[: 1 + stored_too]:
        if total + size > (limit := getattr(cluster, setting)):
            raise Refusal(
                "over_limit",
                f"the scripts, commands and environments of {user}'s {what} would take "
                f"{format_size(total + size)}, and cluster.{setting} is {format_size(limit)}",
            )


def check_return(state: State, job: Job, elements: int) -> None:
    """For a finished job, or finished elements of an array, that are to run again."""
    user, finished = job.record.user, job.record.finished
    check_jobs(state, user, elements + finished)
    blobs = [blob for blob in (job.env, job.script) if blob and finished]
    check_bytes(
        state, user, elements * ELEMENT_BYTES + finished * size_of(job.record), blobs, stored_too=False
    )


def _stored(state: State, held: Holdings) -> int:
    by_day, expired = held.stored.by_day, (state.now.wall - state.compiled.cluster.retention) // _DAY
    while by_day and (oldest := next(iter(by_day))) < expired:
        del by_day[oldest]
    return sum(by_day.values())


def hold(state: State, job: Job, sign: int) -> None:
    """The job has come into memory unfinished, or has finished."""
    held = state.holdings[job.record.user]
    if sign > 0 and not job.size:
        job.size = size_of(job.record)
    held.jobs += sign
    held.bytes += sign * job.size
    for blob in filter(None, (job.env, job.script)) if not job.parent else ():
        held.blobs[blob.digest] += sign
        if held.blobs[blob.digest] == (sign > 0):
            held.bytes += sign * len(blob.data)
        if not held.blobs[blob.digest]:
            del held.blobs[blob.digest]


def grow(state: State, job: Job, size: int) -> None:
    job.size += size
    state.holdings[job.record.user].bytes += size
    charge(state, job.record.user, size)


def charge(state: State, user: str, size: int, blobs: list[Blob] | None = None) -> None:
    """For what is new in the store. It counts until `retention` has passed."""
    held = state.holdings[user]
    for blob in blobs or ():
        if blob.digest not in held.paid_for and held.blobs[blob.digest] <= 1:
            size += len(blob.data)
            held.paid_for[blob.digest] = None
            if len(held.paid_for) > _REMEMBERED_BLOBS:
                del held.paid_for[next(iter(held.paid_for))]
    day = int(state.now.wall // _DAY)
    held.stored.by_day[day] = held.stored.by_day.get(day, 0) + size
    held.unsaved += size
    if held.unsaved >= _UNSAVED_BYTES:
        held.unsaved = 0
        state.effects.records["stored", user] = held.stored
