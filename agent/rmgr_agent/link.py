"""The control link to the master, and the datagrams beside it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Iterable
from typing import cast

from rmgr.model.addresses import split_address
from rmgr.model.errors import Refusal
from rmgr.system.sockets import MASTER_TLS_NAME
from rmgr.wire import messages as wire
from rmgr.wire.datagrams import Signer
from rmgr.wire.framing import FrameReader, MalformedFrame, OversizedFrame, frames
from rmgr_agent.joining import CONNECT_SECONDS, DECODER, tls_context

_MAX_UNSENT_BYTES = 64 * 2**20
_SLICE_BYTES = 2**17
log = logging.getLogger(__name__)


class Link(asyncio.Protocol):
    """One connection. `closed` ends with why."""

    _transport: asyncio.Transport

    def __init__(self, address: str, take: Callable[[wire.FromMaster], None]) -> None:
        self.address = address
        self.closed: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.heard_at = time.monotonic()
        self.silence_limit: float | None = None
        self.calm_rounds = 1
        self.welcomed = False
        # The master has asked for the load, so the datagrams are not arriving.
        self.by_tcp = False
        self._take = take
        self._reader = FrameReader(DECODER)

    async def open(self, ca: str) -> None:
        host, port = split_address(self.address)
        async with asyncio.timeout(CONNECT_SECONDS):
            loop = asyncio.get_running_loop()
            await loop.create_connection(
                lambda: self, host, port, ssl=tls_context(ca), server_hostname=MASTER_TLS_NAME
            )
        self.heard_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = transport.get_extra_info("peername")

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(exc or ConnectionError("the master closed the connection"))

    def close(self, why: Exception) -> None:
        if not self.closed.done():
            self.closed.set_result(why)
        self._transport.abort()

    def send(self, messages: Iterable[wire.Message]) -> None:
        if not self.closed.done() and (data := frames(messages)):
            # In slices, so that the master decrypts one while the next is encrypted.
            for start in range(0, len(data), _SLICE_BYTES):
                self._transport.write(memoryview(data)[start : start + _SLICE_BYTES])
            if self._transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
                self.close(ConnectionError("the master has stopped reading"))

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        self._reader.feed(data)
        while not self.closed.done():
            try:
                if (message := self._reader.next()) is None:
                    return
                self._take(message)
            except MalformedFrame as error:
                log.warning("dropped a frame from the master: %s", error)
            except (OversizedFrame, Refusal, OSError) as error:
                self.close(error)


class Datagrams:
    """A session's key holds until the next, so these go on while the control link is down."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._signer: Signer | None = None

    def begin(self, session: wire.Session, peer: tuple[str, int]) -> None:
        self.close()
        self._signer = Signer(session.number, session.key)
        with contextlib.suppress(OSError):
            self._socket = socket.socket(
                socket.AF_INET6 if ":" in peer[0] else socket.AF_INET, socket.SOCK_DGRAM
            )
            self._socket.setblocking(False)
            self._socket.connect(peer)

    def send(self, vector: wire.Vector) -> bool:
        """False if it is too large, or could not even leave this host."""
        data = self._signer.seal(vector) if self._signer else None
        try:
            return bool(data and self._socket and self._socket.send(data))
        except OSError:
            return False

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
