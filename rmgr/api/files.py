"""Routes for the files that go with jobs, and those that are saved from them."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from rmgr.api.call import Call, Query
from rmgr.api.jobviews import when
from rmgr.api.recall import latest
from rmgr.api.routing import BYTES, Routes
from rmgr.core.ops import access, saves
from rmgr.master.files.store import Shelf
from rmgr.model import requests, views
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import MAX_PAGE
from rmgr.model.records import JobRecord, Saved, SnapshotRef
from rmgr.model.snapshots import BLOCK_BYTES, MAX_BLOB_BYTES

routes = Routes()
# TLS encrypts each write at once, and a lock must not wait for a whole blob.
_SLICE_BYTES = 128 * 2**10
# A transfer that stalls, as in a job that is suspended, must not keep its turn.
_STALL_SECONDS = 10.0


class JobQuery(Query):
    job: Annotated[
        str | None,
        Meta(description="On behalf of this job, among its user's files. For its hosts and for admins."),
    ] = None


class BlobQuery(JobQuery):
    verify: Annotated[bool, Meta(description="Check the blob first, and delete it if it is damaged.")] = False


class RemoveQuery(Query):
    later: Annotated[
        bool, Meta(description="Leave the deleting to the next removal, or to when the room is needed.")
    ] = False


async def _shelf(call: Call, id: str | None, to_write: bool) -> Shelf:
    if to_write:
        await call.master.files.require_shared(call.master.urls)
    if id is None:
        access.require(call.caller, "use the file store", "user")
        return call.master.files.shelf(call.caller.user)
    record = (await call.job(id)).record
    access.require_launcher(call.caller, record)
    saves.require_own_folder(record)
    if to_write and record.finished:
        raise Refusal("conflict", f"job {id} has finished")
    return call.master.files.shelf(record.user)


def _checked(digest: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise invalid(f"{quoted(digest)} is not a SHA-256 in lower-case hex")
    return digest


@contextlib.asynccontextmanager
async def committing(call: Call, user: str, digests: list[str]) -> AsyncIterator[dict[str, SnapshotRef]]:
    files = call.master.files
    await files.require_shared(call.master.urls)
    async with files.committing(files.shelf(user), digests) as refs:
        yield refs
        await call.term.committed()


@routes.add("GET", "/v1/files")
async def stored_files(call: Call) -> views.StoredFiles:
    """What the caller has in the file store, by job."""
    files, shelf = call.master.files, await _shelf(call, None, to_write=False)
    await call.master.collector.collect(shelf)
    jobs = [
        views.StoredJob(
            job.id,
            job.name,
            job.state,
            sum(ref.size for ref in refs),
            when(job.ended_at + files.config.retention) if job.finished and job.ended_at else None,
        )
        for job, refs in await call.master.collector.held(shelf.user)
    ]
    jobs.sort(key=lambda job: -job.size)
    return views.StoredFiles(await files.used(shelf), files.config.quota, jobs[:MAX_PAGE])


@routes.add("POST", "/v1/missing-blobs")
async def missing_blobs(call: Call, query: JobQuery, body: requests.MissingRequest) -> views.Missing:
    """Which of these blobs must be uploaded."""
    shelf = await _shelf(call, query.job, to_write=True)
    missing = await call.master.files.missing(shelf, body.digests)
    if body.needs:
        return views.Missing(missing, await call.master.collector.require_room(shelf, body.needs))
    return views.Missing(missing, (await call.master.files.room(shelf))[0])


@routes.add("PUT", "/v1/blobs/{digest}", takes=BYTES)
async def put_blob(call: Call, digest: str, query: JobQuery) -> views.Blob:
    """Upload a blob of up to 8 MiB.

    It is on disk when the reply comes. One that no job has within an hour may be deleted.
    """
    shelf, size = await _shelf(call, query.job, to_write=True), call.request.content_length
    if size is None or size > MAX_BLOB_BYTES:
        raise Refusal("too_large", f"a blob needs a Content-Length of at most {MAX_BLOB_BYTES} bytes")
    _checked(digest)
    await call.master.collector.require_room(shelf, size + BLOCK_BYTES)
    async with call.master.files.turn(shelf):
        pieces = []
        while True:
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    piece = await call.request.content.readany()
            except TimeoutError:
                raise hang_up(call) from None
            except web.RequestPayloadError as error:
                raise invalid(f"the request's body cannot be read: {error}") from None
            if not piece:
                break
            pieces.append(piece)
            if (size := size - len(piece)) < 0:
                raise invalid("a blob is sent as it is, with no Content-Encoding")
        await call.master.files.put(shelf, digest, pieces)
    return views.Blob(digest, sum(map(len, pieces)))


def hang_up(call: Call) -> ConnectionError:
    """The client then tries again."""
    if call.request.transport:
        call.request.transport.abort()
    return ConnectionResetError("the client has stalled")


async def write_in_slices(call: Call, response: web.StreamResponse, data: memoryview) -> None:
    for start in range(0, len(data), _SLICE_BYTES):
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                await response.write(data[start : start + _SLICE_BYTES])
        except TimeoutError:
            raise hang_up(call) from None
        await asyncio.sleep(0)


@routes.add("GET", "/v1/blobs/{digest}", media=BYTES)
async def get_blob(call: Call, digest: str, query: BlobQuery) -> web.StreamResponse:
    """Download a blob."""
    shelf = await _shelf(call, query.job, to_write=False)
    async with call.master.files.turn(shelf):
        data = memoryview(await call.master.files.get(shelf, _checked(digest), query.verify))
        response = web.StreamResponse(headers={"Content-Type": BYTES, "Cache-Control": "no-store"})
        response.content_length = len(data)
        await response.prepare(call.request)
        await write_in_slices(call, response, data)
    return response


def _tree(ref: SnapshotRef) -> views.Tree:
    return views.Tree(ref.digest, ref.size, ref.entries)


def _files_view(record: JobRecord) -> views.JobFiles:
    saved = record.saved or Saved()
    assert record.launch.snapshot
    return views.JobFiles(
        id=record.id,
        sent=_tree(record.launch.snapshot),
        kept={host: _tree(ref) for host, ref in saved.kept.items()},
        kept_by=saved.kept_by or None,
        checkpoint=_tree(saved.checkpoint) if saved.checkpoint else None,
        checkpoint_at=when(saved.checkpoint_at),
        outputs=[views.SavedOutput(o.attempt, o.stream, o.path, _tree(o.snapshot)) for o in saved.outputs],
        notes=saves.notes_of(record),
    )


@routes.add("GET", "/v1/jobs/{id}/files", dashboard=True)
async def job_files(call: Call, id: str) -> views.JobFiles:
    """The snapshots that were sent with a job, and saved from it.

    For its user and admins.
    """
    record = (await call.job(id)).record
    if call.caller.user != record.user or not any(part.host == call.caller.host for part in record.parts):
        access.require_owner(call.caller, record, "fetch the files of")
    saves.require_own_folder(record)
    return _files_view(record)


@routes.add("POST", "/v1/jobs/{id}/files")
async def save_files(call: Call, id: str, body: requests.SaveRequest) -> views.JobFiles:
    """Save snapshots that have been uploaded from a running job's folder."""
    job = await call.job(id)
    saves.saving_part(call.caller, job, body)
    digests = [*filter(None, (body.checkpoint, body.kept)), *(output.snapshot for output in body.outputs)]
    async with committing(call, job.record.user, digests) as refs:
        job = latest(call, job)
        call.term.apply(saves.save, call.caller, job, body, refs)
    return _files_view(job.record)


@routes.add("DELETE", "/v1/jobs/{id}/files")
async def remove_files(call: Call, id: str, query: RemoveQuery) -> views.JobFiles:
    """Free what was sent with a finished job and saved from it, unless another job has it too."""
    job = await call.job(id)
    call.term.apply(saves.let_go, call.caller, job)
    if not query.later:
        await call.master.collector.collect(call.master.files.shelf(job.record.user))
    return _files_view(job.record)
