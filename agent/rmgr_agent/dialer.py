"""Connections on their way to the masters, so that one that is frozen or gone delays the search for no other."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from rmgr.wire import messages as wire
from rmgr_agent.link import Link

_TURN_SECONDS = 0.25


class StillDialing(Exception):
    """The attempt goes on, and the address's next turn takes it up."""


class Dialer:
    def __init__(self, take: Callable[[wire.FromMaster], None]) -> None:
        self._take = take
        self._dials: dict[str, asyncio.Task[Link]] = {}

    async def dial(self, address: str, ca: str, has_others: bool) -> Link:
        if address not in self._dials:
            self._dials[address] = asyncio.create_task(self._open(address, ca))
        done, _ = await asyncio.wait([self._dials[address]], timeout=_TURN_SECONDS if has_others else None)
        if not done:
            raise StillDialing
        return self._dials.pop(address).result()

    async def _open(self, address: str, ca: str) -> Link:
        link = Link(address, self._take)
        await link.open(ca)
        return link

    def hang_up(self) -> None:
        """On all that nobody has taken."""
        dials, self._dials = self._dials, {}
        for dial in dials.values():
            if not dial.cancel() and not dial.cancelled() and not dial.exception():
                dial.result().close(ConnectionError("another master has answered"))
