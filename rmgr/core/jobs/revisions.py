"""Changing the request of a job that holds no hosts."""

from __future__ import annotations

from msgspec.structs import asdict, replace

from rmgr.core.jobs import lifecycle, pending
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model.records import Choice, JobRecord, Revision


def revised(record: JobRecord, revision: Revision) -> JobRecord:
    """A copy."""
    record = replace(record)
    write(record, revision)
    return record


def present_and_next(record: JobRecord) -> list[JobRecord]:
    forms = [record, revised(record, record.revision)] if record.revision else [record]
    return forms + [revised(record, as_revision(choice)) for form in forms for choice in form.choices]


def as_revision(choice: Choice) -> Revision:
    return Revision(choice.queue, choice.needs, choice.pes)


def write(record: JobRecord, revision: Revision) -> None:
    """For a record that is in no index, as that of a finished job."""
    for name, value in asdict(revision).items():
        if value is not None and name != "from_start":
            setattr(record, name, value)
    if revision.from_start and record.saved:
        record.saved = replace(record.saved, checkpoint=None, checkpoint_at=None)


def revise(state: State, job: Job, revision: Revision) -> None:
    """For an unfinished job. The caller saves it, and has the scheduler consider it again."""
    if not job.parent:
        lifecycle.unindex_name(state, job)
    lifecycle.count_in_queue(state, job, -1)
    write(job.record, revision)
    lifecycle.count_in_queue(state, job, 1)
    if not job.parent:
        lifecycle.index_name(state, job)
    if revision.begin is not None:
        pending.wait_for_begin(state, job)
