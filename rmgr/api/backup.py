"""The route that copies the store."""

from __future__ import annotations

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from rmgr.api.call import Call
from rmgr.api.routing import BYTES, Routes
from rmgr.core.ops import access
from rmgr.model.errors import Refusal
from rmgr.store.backup import write_backup
from rmgr.store.database import StoreError

routes = Routes()
# A reader that stalls must not keep the store's snapshot open.
_WRITE_SECONDS = 30.0
log = logging.getLogger(__name__)


@routes.add("GET", "/v1/backup", media=BYTES)
async def backup(call: Call) -> web.StreamResponse:
    """Copy the store, as the file that `rmgr restore` reads.

    For admins: it holds the CA's key and every job's environment.
    """
    access.require(call.caller, "back up the store")
    await call.term.committed()
    pieces, thread = write_backup(call.master.database), ThreadPoolExecutor(1, "backup")
    response = web.StreamResponse(headers={"Content-Type": BYTES, "Cache-Control": "no-store"})
    try:
        while (piece := await asyncio.wrap_future(thread.submit(lambda: next(pieces, None)))) is not None:
            call.term.current()
            await response.prepare(call.request)
            async with asyncio.timeout(_WRITE_SECONDS):
                await response.write(piece)
        log.info("%s took a backup", call.caller.user)
    except (StoreError, Refusal, OSError) as error:
        if not response.prepared:
            raise Refusal("store_unavailable", str(error)) from None
        log.warning("a backup broke off: %s", str(error) or "its reader stalled")
        # Without its last chunk, no client takes it for whole.
        if call.request.transport:
            call.request.transport.abort()
    finally:
        thread.submit(pieces.close)
        thread.shutdown(wait=False)
    return response
