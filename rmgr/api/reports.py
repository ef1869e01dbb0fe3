"""Reports of usage. Each is worked out once, a step at a time, and kept while its pages are being read."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakValueDictionary

from aiohttp import web

from rmgr.master.master import Master
from rmgr.master.readers import ASKER
from rmgr.model.usageviews import Usage
from rmgr.store.usage import Tally

# Of one user, since each holds its sums in memory.
_MOST_AT_ONCE = 4
_under_way: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
_KEPT_SECONDS = 120.0
# Besides the latest report's. One that was let go is worked out again, with the same result.
_MOST_KEPT, _MOST_ROWS_KEPT = 1000, 500_000


class Report(NamedTuple):
    rows: list[Usage]
    damaged: int


async def work_out(master: Master, tally: Tally) -> Report:
    """Other reports run between its steps, and it ends at the step at which its request is cancelled."""
    async with _under_way.setdefault(ASKER.get(), asyncio.Semaphore(_MOST_AT_ONCE)):
        while await master.read_at_length(tally.step):
            pass
        return Report(await master.read_at_length(lambda _: tally.rows()), tally.damaged)


class Shelf:
    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Report, asyncio.TimerHandle]] = {}

    def get(self, key: Hashable) -> Report | None:
        return self._kept[key][0] if key in self._kept else None

    def _drop(self, key: Hashable) -> None:
        if key in self._kept:
            self._kept.pop(key)[1].cancel()

    def put(self, key: Hashable, report: Report) -> None:
        self._drop(key)
        while (
            sum(len(kept.rows) for kept, _ in self._kept.values()) > _MOST_ROWS_KEPT
            or len(self._kept) > _MOST_KEPT
        ):
            self._drop(next(iter(self._kept)))
        self._kept[key] = report, asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._drop, key)


SHELF = web.AppKey("shelf", Shelf)
