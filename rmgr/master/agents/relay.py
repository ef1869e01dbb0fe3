"""A local user's HTTP, relayed by an agent, as the HTTP server sees it."""

from __future__ import annotations

import asyncio
from typing import Any, NamedTuple

RELAYED = "rmgr_relayed"


class Relayed(NamedTuple):
    host: str
    key_digest: str
    user: str


class RelayedTransport(asyncio.Transport):
    """The agent's connection, which also says who is at the far end."""

    def __init__(self, inner: asyncio.Transport, relayed: Relayed) -> None:
        super().__init__()
        self._inner = inner
        self._relayed = relayed

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._relayed if name == RELAYED else self._inner.get_extra_info(name, default)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._inner.write(data)

    def get_write_buffer_size(self) -> int:
        return self._inner.get_write_buffer_size()

    def pause_reading(self) -> None:
        self._inner.pause_reading()

    def resume_reading(self) -> None:
        self._inner.resume_reading()

    def is_closing(self) -> bool:
        return self._inner.is_closing()

    def close(self) -> None:
        self._inner.close()

    def abort(self) -> None:
        self._inner.abort()
