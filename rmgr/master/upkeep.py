"""What the leader does to its history between commits: it deletes the old, and sums up the new."""

from __future__ import annotations

import asyncio
import logging
import time
from functools import partial

from rmgr.master.readers import Reader
from rmgr.master.term import Term
from rmgr.master.writer import Writer
from rmgr.model.errors import Refusal
from rmgr.store import usage
from rmgr.store.database import StoreError
from rmgr.store.history import History
from rmgr.store.store import Store

_PURGE_EVERY_SECONDS, _SUM_EVERY_SECONDS = 3600.0, 60.0
_BLOBS_PER_DELETE = 100
log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, term: Term, store: Store, writer: Writer, reader: Reader) -> None:
        self._term, self._store = term, store
        self._write, self._read = writer.run, reader.read
        # The time zone by whose days blocks have been summed, and the id up to which they have.
        self._summed = term.state.compiled.book.zone, 0

    async def purge_now_and_then(self) -> None:
        while True:
            retention = self._term.state.compiled.cluster.retention
            try:
                await self._purge(time.time() - retention)
            except (StoreError, Refusal) as error:
                log.warning("old jobs could not be deleted: %s", error)
            await asyncio.sleep(min(max(retention / 4, 1.0), _PURGE_EVERY_SECONDS))

    async def _purge(self, before: float) -> None:
        purged, state = False, self._term.state
        while await self._write(partial(self._store.purge, before)):
            purged = True
        if not purged:
            return
        await self._write(self._store.drop_purged_sums)
        unused_below = state.next_number
        await self._term.committed()
        digests = await self._read(History.unused_blobs)
        for start in range(0, len(digests), _BLOBS_PER_DELETE):
            # One that a job in memory has may not have reached the store yet.
            some = [it for it in digests[start : start + _BLOBS_PER_DELETE] if it not in state.blobs]
            await self._write(partial(self._store.drop_blobs, some, unused_below))

    async def sum_up_now_and_then(self) -> None:
        while True:
            try:
                await self._sum_up()
            except (StoreError, Refusal) as error:
                log.warning("finished attempts could not be summed up: %s", error)
            await asyncio.sleep(_SUM_EVERY_SECONDS)

    async def _sum_up(self) -> None:
        """The newest first, since most reports are of the last weeks."""
        zone, size = self._term.state.compiled.book.zone, usage.BLOCK_ATTEMPTS
        ids = await self._read(History.attempt_ids)
        first, end = (ids.start - 1) // size * size, (ids.stop - 1) // size * size
        done = self._summed[1] if self._summed[0] == zone else 0
        for after in reversed(range(max(first, done), end, size)):
            if sums := await self._read(partial(usage.sum_up_block, after=after, zone=zone)):
                await self._write(partial(self._store.put_sums, after, sums))
        self._summed = zone, end
