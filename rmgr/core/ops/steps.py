"""Giving a step its share of its job's hosts."""

from __future__ import annotations

from rmgr.core.jobs import quotas, steps
from rmgr.core.ops import access
from rmgr.core.ops.access import Caller
from rmgr.core.scheduler.sharing import Sharing
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model.errors import Refusal, quoted
from rmgr.model.features import FEATURES
from rmgr.model.reasons import Reason, word
from rmgr.model.records import JobRecord, Part, StepRecord
from rmgr.model.steps import StepRequest, StepResult

# Further ones wait, since each change rewrites the job's record.
MAX_RUNNING_STEPS, MAX_RUNNING_TASKS = 1024, 16_384
_BYTES_FOR_EACH_HOST = 200


def require_tasks(state: State, caller: Caller, job: Job) -> None:
    record = job.record
    access.require_launcher(caller, record)
    if not job.controlled or record.ending or record.parts[0].stage == "booked":
        raise Refusal("conflict", f"job {job.id} is not running")
    if record.pe and not state.compiled.config.pes[record.pe].control_slaves:
        raise Refusal(
            "forbidden", f"rmgr starts no tasks for job {job.id}: pes.{record.pe}.control_slaves is false"
        )


def part_named(state: State, record: JobRecord, name: str) -> Part:
    host = state.hosts.look_up(name)
    if part := next((part for part in record.parts if host and part.host == host.name), None):
        return part
    names = ", ".join(part.host for part in record.parts[:20])
    raise Refusal("forbidden", f"{quoted(name)} is not one of the hosts of job {record.id}: {names}")


def begin(state: State, caller: Caller, job: Job, request: StepRequest) -> str:
    """Returns its number. It is refused with `no_room` for as long as other steps have what it needs."""
    require_tasks(state, caller, job)
    record = job.record
    if record.pe and not state.compiled.config.pes[record.pe].accounting_summary:
        raise Refusal(
            "not_supported", f"pes.{record.pe}.accounting_summary is false, so it has tasks and no steps"
        )
    parts = [part_named(state, record, name) for name in dict.fromkeys(request.hosts)] or list(record.parts)
    for part in parts:
        if "steps" not in state.hosts[part.host].machine.features:
            raise Refusal("not_supported", word(Reason("host_lacks", part.host, detail=FEATURES["steps"])))
    sharing = Sharing(record, request, parts)
    given = sharing.among(())
    if holders := [step for step in record.steps if not step.overlaps and request.share != "overlap"]:
        try:
            given = sharing.among(holders)
        except Refusal:
            raise Refusal("no_room", f"step {holders[0].number} of job {job.id} has what it needs") from None
    if len(record.steps) >= MAX_RUNNING_STEPS:
        raise Refusal("no_room", f"job {job.id} has {MAX_RUNNING_STEPS} steps running")
    if (
        sum(part.tasks for parts in (given, *(it.parts for it in record.steps)) for part in parts)
        > MAX_RUNNING_TASKS
    ):
        raise Refusal("no_room", f"the steps of job {job.id} may have {MAX_RUNNING_TASKS} tasks at once")
    size = _BYTES_FOR_EACH_HOST * len(given) + len(request.name)
    quotas.check_bytes(state, record.user, size, [])
    quotas.charge(state, record.user, size)
    number, overlaps = record.step_count, request.share == "overlap"
    record.steps += (
        StepRecord(
            job.id, number, record.attempt, request.name, given, state.now.wall, overlaps, sharing.gpus_each
        ),
    )
    record.step_count += 1
    state.save(job)
    return str(number)


def running(job: Job, number: int) -> StepRecord | None:
    return next((step for step in job.record.steps if step.number == number), None)


def end(state: State, caller: Caller, job: Job, number: int, result: StepResult) -> None:
    """One that has ended keeps the result that it has."""
    access.require_launcher(caller, job.record)
    if step := running(job, number):
        steps.close(state, job, step, result)
