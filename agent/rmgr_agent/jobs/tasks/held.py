"""The pieces of a stream that are on their way, in a file in memory that the keeper keeps open too.

Bytes go between these files and a task's pipes by `splice`, which takes and puts them in one system call. So
wherever an agent is killed, the next one finds each byte in exactly one place.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from rmgr.model.limits import MAX_OUTPUT_BYTES, MAX_PIECES_UNDER_WAY

# Numbers come before the bytes. An empty file, or a hole in their place, reads as zeros.
_OUTPUT_HEAD, _INPUT_HEAD = struct.Struct(f"{2 + 4 * MAX_PIECES_UNDER_WAY}Q"), struct.Struct("2Q")
_REGION_BYTES = 4 * MAX_OUTPUT_BYTES


def _head(fd: int, form: struct.Struct) -> tuple[int, ...]:
    return form.unpack(os.pread(fd, form.size, 0).ljust(form.size, b"\0"))


class _Piece(NamedTuple):
    sequence: int
    start: int
    # Where its stderr begins.
    split: int
    end: int


class HeldOutput:
    """Its pieces take turns in a ring of regions, whose pages serve for as long as output keeps coming.

    The head has the start and the split of the piece that is being filled, whose end is the file's position, and
    then the whole pieces.
    """

    def __init__(self, fd: int, fill: Callable[[str, int], None]) -> None:
        """`fill` moves at most so many of a stream's bytes to the file's position."""
        self.fd, self._fill = fd, fill
        start, self._split, *numbers = _head(fd, _OUTPUT_HEAD)
        self._start = start or _REGION_BYTES
        self._pieces = [_Piece(*numbers[at : at + 4]) for at in range(0, len(numbers), 4) if numbers[at]]

    def _write_head(self) -> None:
        numbers = [self._start, self._split, *chain(*self._pieces)]
        os.pwrite(self.fd, struct.pack(f"{len(numbers)}Q", *numbers).ljust(_OUTPUT_HEAD.size, b"\0"), 0)

    def _position(self) -> int:
        return os.lseek(self.fd, 0, os.SEEK_CUR)

    def gather(self) -> None:
        """Adds stdout to the piece that is being filled, if that has a region."""
        if len(self._pieces) == MAX_PIECES_UNDER_WAY:
            return
        if not self._start <= self._position() < self._start + _REGION_BYTES:
            os.lseek(self.fd, self._start, os.SEEK_SET)
        if not self._split:
            # First, so that it names no piece whose bytes have been written over.
            self._write_head()
            self._fill("stdout", self._start + MAX_OUTPUT_BYTES - self._position())

    def _add(self, sequence: int) -> None:
        """If there is any output for it."""
        self.gather()
        start, self._split = self._start, self._split or self._position()
        self._write_head()
        self._fill("stderr", self._split + MAX_OUTPUT_BYTES - self._position())
        if (end := self._position()) > start:
            self._pieces.append(_Piece(sequence, start, self._split, end))
            self._start = start % (MAX_PIECES_UNDER_WAY * _REGION_BYTES) + _REGION_BYTES
        self._split = 0
        self._write_head()

    def release(self, up_to: int) -> None:
        self._pieces = [piece for piece in self._pieces if piece.sequence > up_to]

    @property
    def newest(self) -> int:
        return self._pieces[-1].sequence if self._pieces else 0

    def has_after(self, sequence: int) -> bool:
        """Whole, or begun."""
        is_begun = self._start < self._position() < self._start + _REGION_BYTES
        return is_begun or self.newest > sequence

    def piece(self, after: int) -> tuple[int, bytes, bytes] | None:
        """The one that follows `after`. The caller has released enough to leave it a region."""
        if self.newest <= after:
            self._add(after + 1)
        for sequence, start, split, end in self._pieces:
            if sequence > after:
                return (
                    sequence,
                    os.pread(self.fd, split - start, start),
                    os.pread(self.fd, end - split, split),
                )
        if not self._pieces:
            os.ftruncate(self.fd, 0)
            self._start = _REGION_BYTES
        return None


class HeldInput:
    """Its head is the piece's sequence and whether it is the last. The file's position is how far it has got."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.sequence, self.is_last = _head(fd, _INPUT_HEAD)

    def put(self, sequence: int, data: bytes, is_last: bool) -> None:
        """In place of one that has been written whole. Until the head is there, its sender has had no answer."""
        os.ftruncate(self.fd, 0)
        os.lseek(self.fd, _INPUT_HEAD.size, os.SEEK_SET)
        os.pwrite(self.fd, data, _INPUT_HEAD.size)
        os.pwrite(self.fd, _INPUT_HEAD.pack(sequence, is_last), 0)
        self.sequence, self.is_last = sequence, is_last

    def unwritten(self) -> int:
        end = max(os.fstat(self.fd).st_size, _INPUT_HEAD.size)
        return end - os.lseek(self.fd, 0, os.SEEK_CUR) if self.sequence else 0

    def write_to(self, fd: int, terminal: bool) -> None:
        """Raises BlockingIOError if there is no room for it all."""
        while count := self.unwritten():
            if terminal:
                os.sendfile(fd, self.fd, None, count)
            else:
                os.splice(self.fd, fd, count, flags=os.SPLICE_F_NONBLOCK)
