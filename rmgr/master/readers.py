"""The threads that search the store. Users take turns on each, one search at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

from rmgr.model.errors import Refusal
from rmgr.store.database import Database, StoreError
from rmgr.store.history import History

R = TypeVar("R")
# For whom the current task works.
ASKER: ContextVar[Hashable] = ContextVar("asker", default=None)


class Reader:
    def __init__(self, database: Database, name: str) -> None:
        self._history = History(database)
        self._thread = ThreadPoolExecutor(1, name)
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def read(self, search: Callable[[History], R]) -> R:
        async with self._turns.setdefault(ASKER.get(), asyncio.Lock()):
            try:
                return await asyncio.get_running_loop().run_in_executor(self._thread, search, self._history)
            except StoreError as error:
                raise Refusal("store_unavailable", str(error)) from None

    async def disconnect(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._history.close)

    def disconnect_soon(self) -> None:
        self._thread.submit(self._history.close)
