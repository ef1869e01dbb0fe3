"""The route that reads a job's output: from its host, and from the file store what has been saved there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta

from rmgr.api.call import Call, Query, Serving
from rmgr.api.recall import latest
from rmgr.api.routing import Routes
from rmgr.api.tasks import garbled
from rmgr.core.jobs import orders
from rmgr.core.ops import access, saves
from rmgr.core.state.job import Job
from rmgr.model.errors import Refusal, invalid
from rmgr.model.limits import MAX_CHUNK_BYTES
from rmgr.model.records import JobRecord, Output
from rmgr.wire.messages import LogChunk, ReadLog

routes = Routes()
Stream = Literal["stdout", "stderr"]
_PAST_THE_END = 2**61


class LogsQuery(Query):
    stream: Annotated[Stream, Meta(description="Which of the job's files.")] = "stdout"
    offset: Annotated[
        int, Meta(ge=-(2**62), le=2**62, description="In bytes; a negative one counts from the end.")
    ] = 0


@routes.add("GET", "/v1/jobs/{id}/logs", media="text/plain", dashboard=True)
async def logs(call: Call, id: str, query: LogsQuery) -> web.Response:
    """Read a job's output.

    At most 256 KiB, and nothing before the job starts. The header Rmgr-Offset says where to go on, Rmgr-Size is
    the file's size, and Rmgr-Finished is `true` if the job had ended before the read. For its user and admins.
    """
    job = await call.job(id)
    record, launch = job.record, job.record.launch
    access.require_owner(call.caller, record, "read the output of")
    if job.array:
        raise invalid(
            f"job {id} is an array; name one of its elements, like {id}.{job.array.indices.index_at(0)}"
        )
    if launch.attach and launch.stdout is None and (query.stream == "stdout" or launch.stderr is None):
        raise Refusal(
            "conflict", f"job {id} has no output file: its output goes to the rmgr run that started it"
        )
    finished = record.finished
    chunk = await read_output(call, job, query.stream, query.offset)
    headers = {
        "Rmgr-Offset": str(chunk.offset),
        "Rmgr-Size": str(chunk.size),
        "Rmgr-Finished": "true" if finished else "false",
        "X-Content-Type-Options": "nosniff",
    }
    return web.Response(body=chunk.data, content_type="text/plain", headers=headers)


async def read_output(call: Serving, job: Job, stream: Stream, offset: int) -> LogChunk:
    """With the rights of the job's user, whoever asks."""
    record, launch = job.record, job.record.launch
    if launch.snapshot:
        return await _of_all_attempts(
            call, job, "stdout" if launch.stderr in (None, launch.stdout) else stream, offset
        )
    if record.parts and (
        record.started_at is not None or (record.finished and record.result and not record.result.unstarted)
    ):
        return await _from_host(call, job, stream, offset)
    return LogChunk(b"", max(offset, 0), 0)


async def _from_host(call: Serving, job: Job, stream: Stream, offset: int) -> LogChunk:
    host = call.state.hosts.find(job.record.parts[0].host)
    outline = orders.outline_of(job)
    outline.allow_root = orders.may_run_as_root(call.state)
    reply = await call.ask(host, ReadLog(job.id, job.record.attempt, outline, stream, offset))
    if reply.log is None:
        raise garbled(host)
    return reply.log


def _saved(record: JobRecord, stream: Stream, running: bool) -> list[Output]:
    """A file outside the job's folder is added to by each attempt, so its newest copy has all."""
    outputs = [each for each in (record.saved.outputs if record.saved else ()) if each.stream == stream]
    if outputs and outputs[-1].path.startswith("/"):
        return [] if running else outputs[-1:]
    return [each for each in outputs if not (running and each.attempt == record.attempt)]


async def _of_all_attempts(call: Serving, job: Job, stream: Stream, offset: int) -> LogChunk:
    """As one file, in which each attempt's follows the last's."""
    record, attempt = job.record, job.record.attempt
    if record.parts and record.parts[0].stage != "ended" and record.started_at is not None:
        earlier = _saved(record, stream, running=True)
        base = sum(each.snapshot.size for each in earlier)
        try:
            if base and offset < base:
                size = base + (await _from_host(call, job, stream, _PAST_THE_END)).size
                offset = offset if offset >= 0 else max(0, size + offset)
                if offset < base:
                    return await _from_store(call, record.user, earlier, offset, size)
            live = await _from_host(call, latest(call, job), stream, offset - base)
            return LogChunk(live.data, base + live.offset, base + live.size)
        except Refusal as refusal:
            # Its host is off, or has just saved the output and removed the folder.
            record = latest(call, job).record
            saved = _saved(record, stream, running=False)
            has_ended = bool(record.saved and record.saved.mark >= (attempt, saves.LAST_SAVE))
            has_more = max(offset, 0) < sum(each.snapshot.size for each in saved)
            if not (has_ended or (has_more and refusal.code == "host_unavailable")):
                raise
    outputs = _saved(record, stream, running=False)
    size = sum(each.snapshot.size for each in outputs)
    return await _from_store(
        call, record.user, outputs, offset if offset >= 0 else max(0, size + offset), size
    )


async def _from_store(
    call: Serving, user: str, outputs: Sequence[Output], offset: int, size: int
) -> LogChunk:
    files, within = call.master.files, offset
    shelf = files.shelf(user)
    for output in outputs:
        if within >= output.snapshot.size:
            within -= output.snapshot.size
            continue
        for chunk in (await files.snapshot(shelf, output.snapshot.digest)).content:
            if within < chunk.size:
                async with files.turn(shelf):
                    data = (chunk.data or await files.get(shelf, chunk.digest, verify=True))[
                        within : within + MAX_CHUNK_BYTES
                    ]
                return LogChunk(data, offset + len(data), size)
            within -= chunk.size
    return LogChunk(b"", offset, size)
