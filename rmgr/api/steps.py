"""Routes for a job's steps. Their tasks are started and reached by the routes for tasks."""

from __future__ import annotations

import asyncio
import signal
import time
from typing import Annotated

from msgspec import Meta

from rmgr.api.call import Call, Paging, Query, Wait, bad_cursor
from rmgr.api.jobviews import when
from rmgr.api.routing import Routes
from rmgr.api.tasks import step_task
from rmgr.core.jobs.steps import kind_of_steps
from rmgr.core.ops import access, steps
from rmgr.core.state.job import Job
from rmgr.model.clock import instant
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import MAX_PAGE
from rmgr.model.records import StepRecord, split_job_id
from rmgr.model.steps import Step, StepHost, StepRequest, StepResult, StepSignal
from rmgr.model.views import Page
from rmgr.store.history import History
from rmgr.wire import messages as wire

routes = Routes()


class StepsQuery(Paging, kw_only=True):
    jobs: Annotated[str, Meta(description="Up to 1,000 ids of jobs or elements, with commas between.")]


class RoomQuery(Query):
    wait: Annotated[Wait, Meta(description="The most seconds to wait for other steps to end.")] = 0.0


def _view(step: StepRecord) -> Step:
    ended = "done" if step.exit_code == 0 else "cancelled" if step.exit_code is None else "failed"
    return Step(
        job=step.job,
        number=step.number,
        attempt=step.attempt,
        name=step.name,
        state="running" if step.ended_at is None else ended,  # type: ignore[arg-type]
        hosts=[
            StepHost(it.host, it.tasks, list(it.ranks), it.slots, it.mem, list(it.gpus)) for it in step.parts
        ],
        gpus_per_task=step.gpus_per_task,
        started_at=instant(step.started_at),
        ended_at=when(step.ended_at),
        exit_code=step.exit_code,
        signal=step.signal,
        cpu_seconds=step.cpu_seconds,
        peak_mem=step.peak_mem,
    )


async def _some(call: Call, job: Job, numbers: range) -> list[StepRecord]:
    record = job.record
    found = {step.number: step for step in record.steps if step.number in numbers}
    if ended := [number for number in numbers if number not in found]:
        await call.term.committed()
        stored = await call.master.read(History.steps, kind_of_steps(record.number, record.index), ended)
        found |= {step.number: step for step in stored}
    return [found[number] for number in sorted(found)]


async def _one(call: Call, job: Job, step: str) -> StepRecord:
    if step.isascii() and step.isdigit() and len(step) < 10:
        for found in await _some(call, job, range(int(step), int(step) + 1)):
            return found
    raise Refusal("not_found", f"job {job.id} has no step {quoted(step)}")


@routes.add("GET", "/v1/steps")
async def list_steps(call: Call, query: StepsQuery) -> Page[Step]:
    """List the steps of some jobs. A job that does not exist has none."""
    ids = list(dict.fromkeys(query.jobs.split(",")))
    if len(ids) > MAX_PAGE:
        raise invalid(f"give at most {MAX_PAGE} jobs")
    try:
        at, first = split_job_id(query.cursor or "0.0")
    except Refusal:
        raise bad_cursor(query.cursor) from None
    found: list[StepRecord] = []
    for position, id in enumerate(ids[at:], at):
        job, first = await call.job_or_none(id), (first or 0) if position == at else 0
        numbers = range(first, job.record.step_count if job else 0)
        room = query.size - len(found)
        found += await _some(call, job, numbers[:room]) if job else []
        if len(numbers) > room:
            return call.page(list(map(_view, found)), f"{position}.{first + room}")
    return call.page(list(map(_view, found)))


@routes.add("POST", "/v1/jobs/{id}/steps", status=201)
async def begin_step(call: Call, id: str, query: RoomQuery, body: StepRequest) -> Step:
    """Give a step its share of a running job's hosts.

    It is refused with `no_room` if other steps still have what it needs after `wait`.
    """
    deadline = time.monotonic() + query.wait
    while True:
        job = await call.job(id)
        try:
            number = call.once(lambda: call.term.apply(steps.begin, call.caller, job, body))  # noqa: B023
            return _view(await _one(call, job, number))
        except Refusal as refusal:
            if refusal.code != "no_room" or time.monotonic() >= deadline:
                raise
        await _until_one_ends(call, job, deadline - time.monotonic())


async def _until_one_ends(call: Call, job: Job, seconds: float) -> None:
    def ended() -> int:
        return job.record.step_count - len(job.record.steps)

    before = ended()
    await call.term.until(lambda: [job.id] if job.record.steps and ended() == before else [], seconds)


@routes.add("POST", "/v1/jobs/{id}/steps/{step}/end")
async def end_step(call: Call, id: str, step: str, body: StepResult) -> Step:
    """Record how a step's tasks have ended, and free its share."""
    access.require_launcher(call.caller, (job := await call.job(id)).record)
    number = (await _one(call, job, step)).number
    call.term.apply(steps.end, call.caller, job, number, body)
    return _view(await _one(call, job, step))


@routes.add("POST", "/v1/jobs/{id}/steps/{step}/kill")
async def kill_step(call: Call, id: str, step: str, body: StepSignal) -> Step:
    """Kill a step's tasks, or send them a signal."""
    access.require_launcher(call.caller, (job := await call.job(id)).record)
    found = await _one(call, job, step)

    async def send(host: str) -> None:
        task = step_task(job.record, host, found.number)
        order = wire.ControlTask(job.id, found.attempt, task, body.signal or signal.SIGKILL)
        try:
            await call.ask(call.state.hosts.find(host), order)
        except Refusal as refusal:
            # Its tasks there have not been started, or have ended.
            if refusal.code not in ("not_found", "conflict"):
                raise

    if found.ended_at is None:
        await asyncio.gather(*(send(part.host) for part in found.parts))
        if body.signal is None:
            call.term.apply(steps.end, call.caller, job, found.number, StepResult(signal=signal.SIGKILL))
    return _view(await _one(call, job, step))
