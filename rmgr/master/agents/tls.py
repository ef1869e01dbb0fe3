"""TLS on the agents' connections, with no buffer of their own.

The event loop's TLS keeps three for each connection, some 10 KB. Here all
connections share one set, in which nothing is left from one callback to the next.
"""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from typing import Any, Protocol, cast

_RECORD_BYTES, _READ_BYTES = 2**14, 2**17
# For the peer to read our last words and hang up. If we did so first, it could lose what it has yet to read.
_FAREWELL_SECONDS = 60.0
_incoming, _outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
# A read may complete a record of which the rest came earlier.
_sealed, _plain = memoryview(bytearray(_READ_BYTES)), memoryview(bytearray(_READ_BYTES + 2 * _RECORD_BYTES))


class Reader(Protocol):
    """As a protocol of asyncio's, except that `data` is good only during the call."""

    def connection_made(self, transport: asyncio.Transport) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...

    def data_received(self, data: memoryview) -> None: ...

    def pause_writing(self) -> None: ...

    def resume_writing(self) -> None: ...


class ServerTls(asyncio.BufferedProtocol, asyncio.Transport):
    """A protocol to the socket's transport, and a transport to `inner`, which must not write before it has read."""

    __slots__ = ("_closing", "_context_for", "_farewell", "_inner", "_is_open", "_socket", "_tls")

    def __init__(self, inner: Reader, context_for: Callable[[str], ssl.SSLContext]) -> None:
        self._inner = inner
        self._context_for = context_for
        self._is_open = self._closing = False
        self._farewell: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._inner.connection_made(self)
        try:
            context = self._context_for(transport.get_extra_info("sockname")[0])
        except (OSError, TypeError):
            self.abort()
        else:
            self._tls = context.wrap_bio(_incoming, _outgoing, server_side=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closing = True
        if self._farewell:
            self._farewell.cancel()
        inner = self._inner
        # The master seldom looks for cycles.
        del self._inner
        inner.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _sealed

    def buffer_updated(self, nbytes: int) -> None:
        if self._closing:
            return
        _incoming.write(_sealed[:nbytes])
        size, is_over = 0, False
        try:
            if not self._is_open:
                self._tls.do_handshake()
                self._is_open = True
            while _incoming.pending and not is_over:
                more: int = self._tls.read(_RECORD_BYTES, _plain[size:])  # type: ignore[assignment]
                size, is_over = size + more, not more
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            is_over = True
        finally:
            if _incoming.pending:
                _incoming.read()
            if _outgoing.pending:
                self._socket.write(_outgoing.read())
        if size:
            self._inner.data_received(_plain[:size])
        if is_over:
            self._closing = True
            self._socket.close()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not data or self._closing or self._socket.is_closing():
            return
        try:
            self._tls.write(data)
        except ssl.SSLError:
            _outgoing.read()
            self.abort()
        else:
            self._socket.write(_outgoing.read())

    def close(self) -> None:
        if not self._is_open:
            self.abort()
        elif not self.is_closing():
            self._closing = True
            with contextlib.suppress(ssl.SSLError):
                self._tls.unwrap()
            self._socket.write(_outgoing.read())
            self._socket.resume_reading()
            self._farewell = asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._socket.abort)

    def abort(self) -> None:
        self._closing = True
        self._socket.abort()

    def is_closing(self) -> bool:
        return self._closing or self._socket.is_closing()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._socket.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def pause_reading(self) -> None:
        if not self.is_closing():
            self._socket.pause_reading()

    def resume_reading(self) -> None:
        if not self.is_closing():
            self._socket.resume_reading()
