"""A client's connection, by whichever way it came: whom it counts against, and whether the client is still there.

It counts as unauthenticated until a request shows whose it is, and then against that user's quota. Unauthenticated
connections from the network are counted by the master's `Acceptor`, and the others here.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from typing import Any, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rmgr.api.quotas import Holder, Quotas
from rmgr.core.ops.access import Caller
from rmgr.master.agents.relay import RELAYED
from rmgr.master.master import Master
from rmgr.model.errors import Refusal
from rmgr.system.accounts import peer_uid
from rmgr.system.peers import has_hung_up, turn_away

# A long list of hosts goes in a query.
_MAX_LINE_BYTES = 64 * 1024
_IDLE_SECONDS = 75
# Room for a burst, however few requests may be open.
_FEWEST_UNAUTHENTICATED = 256
_CROWDED = Refusal(
    "too_many", "too many connections have sent no request; max_open_requests in [cluster] limits those too"
)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Malformed HTTP is the client's fault, and it is told. The error quotes the request, token and all."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


_server_log = logging.getLogger(__name__)
_server_log.addFilter(_is_worth_logging)


class Connections:
    def __init__(self, master: Master, server: web.Server) -> None:
        self.master = master
        self.quotas = Quotas(master)
        self._server = server
        # By user id or relaying host, oldest first.
        self._unauthenticated: dict[int | str, dict[ClientConnection, None]] = {}

    def new(self) -> ClientConnection:
        return ClientConnection(self, self._server)

    def add_unauthenticated(self, origin: int | str, connection: ClientConnection) -> None:
        """The oldest makes room, so that a user's idle connections do not keep out that user's lock."""
        waiting = self._unauthenticated.setdefault(origin, {})
        waiting[connection] = None
        configured = max(self.master.loaded.config.cluster.max_open_requests, _FEWEST_UNAUTHENTICATED)
        if len(waiting) > min(configured, self.quotas.free_descriptors()):
            self.master.dropped["connection_crowded"] += 1
            next(iter(waiting)).turn_away()

    def remove_unauthenticated(self, origin: int | str, connection: ClientConnection) -> None:
        del self._unauthenticated[origin][connection]
        if not self._unauthenticated[origin]:
            del self._unauthenticated[origin]


class ClientConnection(web.RequestHandler):
    def __init__(self, connections: Connections, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            logger=_server_log,
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=_MAX_LINE_BYTES,
        )
        self.quotas = connections.quotas
        self._connections = connections
        # Its user id or relaying host, while it is unauthenticated.
        self._origin: int | str | None = None
        # On the master's own socket.
        self.local_uid: int | None = None
        self._holders: list[Holder] = []
        self._serving: asyncio.Task[Any] | None = None
        self._is_reading = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if relayed := transport.get_extra_info(RELAYED):
            self._origin = relayed.host
        elif (own := transport.get_extra_info("socket")).family == socket.AF_UNIX:
            self._origin = self.local_uid = peer_uid(own)
        if self._origin is not None:
            self.quotas.connections += 1
            self._connections.add_unauthenticated(self._origin, self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._connections.master.admit(self)
        self._stop_waiting()
        if self._serving is None:
            self._release_quota()
        elif self._is_reading:
            self._serving.cancel()

    def _stop_waiting(self) -> None:
        if self._origin is not None:
            self._connections.remove_unauthenticated(self._origin, self)
            self.quotas.connections -= 1
            self._origin = None

    def _release_quota(self) -> None:
        self.quotas.release_connection(self._holders)
        self.quotas.connections -= bool(self._holders)
        self._holders = []

    def turn_away(self) -> None:
        self._stop_waiting()
        if transport := self.transport:
            turn_away(transport, _CROWDED, retry_seconds=1)

    def require_client(self) -> None:
        """Whoever has given up on a change takes it for not made, and may have made it again."""
        transport = self.transport
        if transport is None or transport.is_closing() or has_hung_up(transport.get_extra_info("socket")):
            raise ConnectionResetError("the client has gone")

    @contextlib.contextmanager
    def serving(self, caller: Caller, is_reading: bool, is_urgent: bool, is_wait: bool) -> Iterator[None]:
        """A read ends when its client goes. A change that has begun is finished, and is counted until then."""
        if self.transport is None:
            raise ConnectionResetError("the client has gone")
        if not self._holders or self._holders[0].urgent:
            holders = self.quotas.count_connection(caller, is_urgent, is_wait)
            self._release_quota()
            self._stop_waiting()
            self._connections.master.admit(self)
            self._holders = holders
            self.quotas.connections += 1
        self._serving, self._is_reading = asyncio.current_task(), is_reading
        try:
            yield
        finally:
            self._serving = None
            if self.transport is None:
                self._release_quota()

    @property
    def may_stay(self) -> bool:
        return bool(self._holders) and not self._holders[0].urgent


def connection_of(request: web.Request) -> ClientConnection:
    return cast(ClientConnection, request.protocol)
