"""Messages on a byte stream: four bytes of length, then msgpack."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec

from rmgr.wire.messages import Message

MAX_FRAME_BYTES = 16 * 2**20
# Before a peer has shown its key.
MAX_FIRST_FRAME_BYTES = 2**20

T = TypeVar("T")
_encode_into = msgspec.msgpack.Encoder().encode_into
_LENGTH = struct.Struct("!I")


class OversizedFrame(Exception):
    """The stream cannot be read any further."""


class MalformedFrame(Exception):
    """This frame was dropped; the next can be read."""


def frames(messages: Iterable[Message]) -> bytearray:
    data = bytearray()
    for message in messages:
        start = len(data)
        _encode_into(message, data, start + 4)
        _LENGTH.pack_into(data, start, len(data) - start - 4)
    return data


class FrameReader(Generic[T]):
    __slots__ = ("_buffer", "_decoder", "limit")

    def __init__(self, decoder: msgspec.msgpack.Decoder[T], limit: int = MAX_FRAME_BYTES) -> None:
        self._decoder = decoder
        self._buffer = bytearray()
        self.limit = limit

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def buffered(self) -> int:
        return len(self._buffer)

    def next(self) -> T | None:
        """The next message, or None until all of it has arrived."""
        buffer = self._buffer
        if len(buffer) < 4:
            return None
        end = 4 + _LENGTH.unpack_from(buffer)[0]
        if end - 4 > self.limit:
            raise OversizedFrame(f"a frame of {end - 4} bytes is over the limit of {self.limit}")
        if len(buffer) < end:
            return None
        # Mostly it is all that there is, and need not be copied.
        if len(buffer) == end:
            body, self._buffer = buffer, bytearray()
            del body[:4]
        else:
            body = buffer[4:end]
            del buffer[:end]
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise MalformedFrame(str(error)) from None
