"""A step that has ended leaves its job's record for one of its own."""

from __future__ import annotations

from msgspec.structs import asdict, replace

from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model.records import StepRecord
from rmgr.model.steps import StepResult


def kind_of_steps(number: int, index: int | None) -> str:
    """Each job's are a kind of record, which the store finds by its index and deletes with the job."""
    return f"step {number}.{-1 if index is None else index}"


def close(state: State, job: Job, step: StepRecord, result: StepResult | None = None) -> None:
    record = job.record
    record.steps = tuple(other for other in record.steps if other is not step)
    ended = replace(
        step,
        parts=tuple(replace(part, ranks=()) for part in step.parts),
        ended_at=max(state.now.wall, step.started_at),
        **asdict(result or StepResult()),
    )
    state.effects.records[kind_of_steps(record.number, record.index), str(step.number)] = ended
    state.save(job)
