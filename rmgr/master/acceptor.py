"""Where a network connection stays until it has shown who it is. Their number and their time are bounded."""

from __future__ import annotations

import asyncio
import resource
import socket
import ssl
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

GREETING_SECONDS = 10.0
MAX_UNAUTHENTICATED = 2048
# A handshake takes a millisecond or so. The rest wait in the kernel, and the loop stays quick.
_ACCEPTS_PER_TURN = 8
_OUT_OF_FILES_SECONDS = 0.1


def most_unauthenticated() -> int:
    """On each port."""
    return min(MAX_UNAUTHENTICATED, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)


@dataclass
class Unauthenticated:
    handshake: asyncio.Task[tuple[asyncio.Transport, asyncio.BaseProtocol]]
    deadline: asyncio.TimerHandle


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        new_protocol: Callable[[], asyncio.BaseProtocol],
        tls: Callable[[str], ssl.SSLContext] | None,
        dropped: Counter[str],
    ) -> None:
        self._listener = listener
        self._new_protocol = new_protocol
        self._tls = tls
        self._dropped = dropped
        self._loop = asyncio.get_running_loop()
        # By the protocol that serves each, oldest first.
        self._unauthenticated: dict[object, Unauthenticated] = {}
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for protocol in list(self._unauthenticated):
            self._turn_away(protocol)

    def admit(self, protocol: object) -> None:
        """It may stay, or has gone by itself."""
        if newcomer := self._unauthenticated.pop(protocol, None):
            newcomer.deadline.cancel()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                connection = self._listener.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                self._loop.remove_reader(self._listener)
                self._loop.call_later(_OUT_OF_FILES_SECONDS, self._listen)
                return
            if len(self._unauthenticated) >= most_unauthenticated():
                self._dropped["connection_crowded"] += 1
                self._turn_away(next(iter(self._unauthenticated)))
            self._serve(connection, self._new_protocol())

    def _serve(self, connection: socket.socket, protocol: asyncio.BaseProtocol) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            tls = self._tls(connection.getsockname()[0]) if self._tls else None
        except OSError:
            connection.close()
            return
        handshake = asyncio.create_task(
            self._loop.connect_accepted_socket(lambda: protocol, connection, ssl=tls)
        )
        handshake.add_done_callback(partial(self._after_handshake, protocol))
        self._unauthenticated[protocol] = Unauthenticated(
            handshake, self._loop.call_later(GREETING_SECONDS, self._turn_away, protocol)
        )

    def _after_handshake(self, protocol: object, handshake: asyncio.Task[object]) -> None:
        if handshake.cancelled() or handshake.exception():
            self.admit(protocol)

    def _turn_away(self, protocol: object) -> None:
        handshake = self._unauthenticated[protocol].handshake
        self.admit(protocol)
        if not handshake.cancel() and not handshake.cancelled() and not handshake.exception():
            handshake.result()[0].abort()
