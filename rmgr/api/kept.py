"""Routes that list what a job kept and send one file of it, for a client that cannot unpack a snapshot."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import quote

from aiohttp import web

from rmgr.api.call import Call, Paging
from rmgr.api.files import hang_up, write_in_slices
from rmgr.api.routing import BYTES, Routes
from rmgr.core.ops import access, saves
from rmgr.master.files.store import Shelf
from rmgr.model import views
from rmgr.model.errors import Refusal, quoted
from rmgr.model.snapshots import Chunk, Snapshot, read_listing
from rmgr.model.views import Page

routes = Routes()
# Decoding a listing holds the interpreter, and so the loop.
MOST_ENTRIES = 10_000
_MOST_LISTING_BYTES = 2 * 2**20
# Whatever the file holds, no browser may show it as a page of the master's origin.
_AS_DATA = {
    "Content-Type": BYTES,
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cache-Control": "no-store",
}


class _File(NamedTuple):
    id: str
    host: str
    path: bytes
    size: int
    snapshot: Snapshot
    # Where it begins in the snapshot's content.
    offset: int


async def _read(call: Call, shelf: Shelf, chunk: Chunk) -> bytes:
    return chunk.data or await call.master.files.get(shelf, chunk.digest, verify=True)


async def _kept(call: Call, id: str) -> tuple[Shelf, list[_File]]:
    record, store = (await call.job(id)).record, call.master.files
    access.require_owner(call.caller, record, "fetch the files of")
    saves.require_own_folder(record)
    shelf, trees = store.shelf(record.user), dict(record.saved.kept) if record.saved else {}
    too_many = Refusal("conflict", f"job {id} kept too many files to list; rmgr fetch {id} writes them all")
    if sum(ref.entries for ref in trees.values()) > MOST_ENTRIES:
        raise too_many
    found = []
    for host, ref in trees.items():
        async with store.turn(shelf):
            snapshot = await store.snapshot(shelf, ref.digest)
            if sum(chunk.size for chunk in snapshot.listing) > _MOST_LISTING_BYTES:
                raise too_many
            listing = b"".join([await _read(call, shelf, chunk) for chunk in snapshot.listing])
        entries = await store.run(read_listing, listing, snapshot)
        offsets = accumulate((entry.size for entry in entries), initial=0)
        found += [
            _File(f"{ref.digest[:16]}-{position}", host, entry.path, entry.size, snapshot, offset)
            for position, (entry, offset) in enumerate(zip(entries, offsets, strict=False))
            if stat.S_ISREG(entry.mode)
        ]
    return shelf, found


def _pieces(file: _File) -> Iterator[tuple[Chunk, slice]]:
    start, end = file.offset, file.offset + file.size
    for chunk in file.snapshot.content:
        if max(start, 0) < min(end, chunk.size):
            yield chunk, slice(max(start, 0), end)
        start, end = start - chunk.size, end - chunk.size


@routes.add("GET", "/v1/jobs/{id}/kept", dashboard=True)
async def list_kept(call: Call, id: str, query: Paging) -> Page[views.KeptFile]:
    """List the regular files that a job kept.

    For its user and admins. A job that kept over 10,000 files and folders is refused.
    """
    page = call.page_of((await _kept(call, id))[1], query)
    shown = [views.KeptFile(it.id, it.host, it.path.decode(errors="replace"), it.size) for it in page.items]
    return call.page(shown, page.next)


@routes.add("GET", "/v1/jobs/{id}/kept/{file}", media=BYTES, dashboard=True)
async def get_kept(call: Call, id: str, file: str) -> web.StreamResponse:
    """Download one file that a job kept.

    For its user and admins. If the store fails halfway, the connection is cut short of the Content-Length.
    """
    shelf, files = await _kept(call, id)
    found = next((each for each in files if each.id == file), None)
    if found is None:
        raise Refusal("not_found", f"job {id} has no kept file with the id {quoted(file)}; list them again")
    name = quote(os.path.basename(found.path).decode(errors="replace"), safe="")
    response = web.StreamResponse(
        headers=_AS_DATA | {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    )
    response.content_length = found.size
    try:
        for chunk, part in _pieces(found):
            async with call.master.files.turn(shelf):
                data = memoryview(await _read(call, shelf, chunk))
                await response.prepare(call.request)
                await write_in_slices(call, response, data[part])
    except Refusal:
        if response.prepared:
            raise hang_up(call) from None
        raise
    return response
