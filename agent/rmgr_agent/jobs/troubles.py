"""Troubles that a host gets over by itself. While one lasts, the host says that it is unready."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine

from rmgr.system.accounts import Account, Accounts
from rmgr_agent.jobs.keeperlink import KeeperLink
from rmgr_agent.keeper.processes import check_descriptors

_RETRY_SECONDS = 1.0
_DESCRIPTORS_FOR_A_START = 16
log = logging.getLogger(__name__)


class Troubles:
    def __init__(self, accounts: Accounts, keeper: KeeperLink, on_change: Callable[[], None]) -> None:
        self._accounts = accounts
        self._keeper = keeper
        self._on_change = on_change
        # By the user who cannot be looked up, or None for a shortage: the cause, and the task that awaits its end.
        self._lasting: dict[str | None, tuple[str, asyncio.Task[None]]] = {}
        self._keeper_is_short = False

    def cause(self) -> str | None:
        return next((cause for cause, _ in self._lasting.values()), None)

    def note_shortage(self, cause: str) -> None:
        """Of processes, memory or descriptors."""
        self._keeper_is_short = self._keeper.is_current
        if None not in self._lasting:
            self._begin(None, cause, self._until_plenty())

    def take_probe(self, error: str | None) -> None:
        self._keeper_is_short = error is not None

    async def look_up(self, user: str, patiently: bool) -> Account | None:
        """Raises OSError for a look-up that fails, unless it is to wait for one that does not."""
        while True:
            try:
                return await self._accounts.get(user)
            except OSError as error:
                if user not in self._lasting:
                    self._begin(user, error.strerror or str(error), self._until_answered(user))
                if not patiently:
                    raise
            await asyncio.wait([self._lasting[user][1]])

    def _begin(self, key: str | None, cause: str, until_over: Coroutine[None, None, None]) -> None:
        async def outlast() -> None:
            await until_over
            del self._lasting[key]
            log.info("this has passed: %s", cause)
            self._on_change()

        log.warning("no job can start for now: %s", cause)
        self._lasting[key] = cause, asyncio.create_task(outlast())
        self._on_change()

    async def _until_answered(self, user: str) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(OSError):
                await self._accounts.get(user)
                return

    async def _until_plenty(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if self._keeper_is_short:
                self._keeper.send({"do": "probe"})
                continue
            with contextlib.suppress(OSError):
                check_descriptors(_DESCRIPTORS_FOR_A_START)
                return
