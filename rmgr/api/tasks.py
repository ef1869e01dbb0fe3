"""Routes that reach the tasks of a job on its hosts."""

from __future__ import annotations

import re
import secrets
from typing import Annotated, cast

import msgspec
from msgspec import Meta

from rmgr.api.call import Call, Query, Wait
from rmgr.api.hosts import WaitQuery
from rmgr.api.routing import BYTES, InParts, Routes
from rmgr.core.ops import access, steps
from rmgr.core.ops.submission import check_strings, check_variables
from rmgr.core.state.hosts import Host
from rmgr.model import requests, views
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import MAX_COMMAND_BYTES, MAX_PIECES_UNDER_WAY
from rmgr.model.records import JobRecord
from rmgr.wire import messages as wire

routes = Routes()
MAIN_TASK = "main"


class OutputQuery(Query):
    after: Annotated[
        int, Meta(ge=0, le=2**62, description="The `sequence` of the piece before, which this releases.")
    ] = 0
    wait: Annotated[Wait, Meta(description="The most seconds to wait for output.")] = 0.0
    ahead: Annotated[
        int,
        Meta(
            ge=0,
            lt=MAX_PIECES_UNDER_WAY,
            description="How many pieces, which are on their way, to pass over.",
        ),
    ] = 0


def garbled(host: Host) -> Refusal:
    return Refusal("host_unavailable", f"{host.name} gave no usable answer")


@routes.add("POST", "/v1/jobs/{id}/tasks", status=201)
async def start_task(call: Call, id: str, body: requests.TaskRequest) -> views.Task:
    """Start a task on one of a running job's hosts."""
    job = await call.job(id)
    record, state = job.record, call.state
    access.require_launcher(call.caller, record)
    if bool(body.command) == (body.step is not None):
        raise invalid("a task needs a command, or else the number of a step")
    check_strings([*body.command, body.cwd or ""], "the command", MAX_COMMAND_BYTES)
    check_variables(body.env)
    steps.require_tasks(state, call.caller, job)
    host = state.hosts[steps.part_named(state, record, body.host).host]
    # A repeated request names the same task, which the agent starts once.
    task = _task_id(record, host.name, (call.idempotency_key or secrets.token_hex(8))[:16])
    question = wire.StartTask(
        job.id, record.attempt, task, body.command, body.env, body.cwd, body.oversubscribe
    )
    if body.step is not None:
        step = steps.running(job, body.step)
        if not (step and any(part.host == host.name for part in step.parts)):
            raise Refusal("conflict", f"step {body.step} of job {id} is not running on {host.name}")
        question.task = step_task(record, host.name, step.number)
        question.is_step = question.oversubscribe = True
    await call.ask(host, question)
    return views.Task(question.task, host.name)


def _task_id(record: JobRecord, host: str, unique: str) -> str:
    return f"{record.attempt}-{[part.host for part in record.parts].index(host)}-{unique}"


def step_task(record: JobRecord, host: str, step: int) -> str:
    return _task_id(record, host, f"{step:016x}")


async def _locate(call: Call, id: str, task: str) -> tuple[Host, str, int]:
    """The task's host, job and attempt. An agent keeps a task's last output for a while after its job ends."""
    job = await call.job(id)
    record = job.record
    access.require_launcher(call.caller, record)
    if task.endswith(wire.SHELL_SUFFIX):
        access.require_own_user(call.caller, record)
    if task == MAIN_TASK and record.launch.attach and record.parts:
        return call.state.hosts.find(record.parts[0].host), job.id, record.attempt
    match = re.fullmatch("([0-9]{1,9})-([0-9]{1,9})-[0-9a-f]{16}", task.removesuffix(wire.SHELL_SUFFIX))
    if not match or int(match[1]) != record.attempt or int(match[2]) >= len(record.parts):
        raise Refusal("not_found", f"job {id} has no task {quoted(task)}")
    return call.state.hosts.find(record.parts[int(match[2])].host), job.id, record.attempt


@routes.add("GET", "/v1/jobs/{id}/tasks/{task}/output")
async def read_output(call: Call, id: str, task: str, query: OutputQuery) -> views.TaskOutput:
    """Pull a task's next piece of output.

    With `Accept: application/octet-stream`, the reply is that JSON on one line, with the lengths of `stdout` and
    `stderr` in their place, and then their bytes.
    """
    host, job, attempt = await _locate(call, id, task)
    question = wire.ReadTask(job, attempt, task, query.after, query.wait, query.ahead)
    reply = await call.ask(host, question, query.wait)
    if reply.output is None:
        raise garbled(host)
    if call.request.headers.get("Accept") == BYTES:
        return cast(views.TaskOutput, _as_bytes(reply.output))
    return reply.output


def _as_bytes(piece: views.TaskOutput) -> InParts:
    head = msgspec.structs.asdict(piece) | {"stdout": len(piece.stdout), "stderr": len(piece.stderr)}
    return InParts(msgspec.json.encode(head) + b"\n", piece.stdout, piece.stderr)


@routes.add("POST", "/v1/jobs/{id}/tasks/{task}/input")
async def write_input(
    call: Call, id: str, task: str, query: WaitQuery, body: requests.TaskInput
) -> views.InputTaken:
    """Push a numbered piece of input to a task."""
    host, job, attempt = await _locate(call, id, task)
    reply = await call.ask(
        host, wire.WriteTask(job, attempt, task, body.sequence, body.data, body.eof, query.wait), query.wait
    )
    if reply.taken is None:
        raise garbled(host)
    return reply.taken


@routes.add("POST", "/v1/jobs/{id}/tasks/{task}/control")
async def control_task(call: Call, id: str, task: str, body: requests.TaskControl) -> views.Task:
    """Signal a task, or resize its terminal."""
    host, job, attempt = await _locate(call, id, task)
    size = (body.terminal.rows, body.terminal.columns) if body.terminal else None
    await call.ask(host, wire.ControlTask(job, attempt, task, body.signal, size))
    return views.Task(task, host.name)
