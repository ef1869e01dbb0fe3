"""What a step's launcher and its runners say to one another, over each runner's input and output.

Those streams lose and repeat nothing when a daemon restarts. The two may be of different releases, so a frame of an
unknown kind is passed over.
"""

from __future__ import annotations

import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# From a runner. The first two are the descriptors' numbers.
STDOUT, STDERR, EXIT, TAKEN, JOINED, BARRIER, ABORT = range(1, 8)
# To a runner. It answers each INPUT with TAKEN, and gets the next only then, so that input holds up nothing else.
PLAN, INPUT, SIGNAL, RESIZE, RELEASE = range(16, 21)
# The kind, a rank or another number, and the size of what follows.
_HEAD = struct.Struct("<BII")


def frame(kind: int, number: int = 0, data: bytes = b"") -> bytes:
    return _HEAD.pack(kind, number, len(data)) + data


class Frames:
    def __init__(self) -> None:
        self._data = bytearray()

    def take(self, data: bytes) -> Iterator[tuple[int, int, bytes]]:
        self._data += data
        while len(self._data) >= _HEAD.size:
            kind, number, size = _HEAD.unpack_from(self._data)
            if len(self._data) < _HEAD.size + size:
                return
            body = bytes(self._data[_HEAD.size : _HEAD.size + size])
            del self._data[: _HEAD.size + size]
            yield kind, number, body
