"""The agent's small state files: JSON, written whole and synced, on a full disk too.

Each has a spare beside it, and both are padded with spaces. A write goes over the spare, which then changes places
with the file, so it needs neither a new block nor a new inode.
"""

from __future__ import annotations

import contextlib
import os
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from rmgr.model.errors import Refusal
from rmgr_agent.jobs.spool import SPOOL_VERSION

T = TypeVar("T")
# For the content to grow into.
_ROOM_BYTES = 16 * 1024


class _Envelope(Struct):
    format: int
    content: msgspec.Raw


class StateFile(Generic[T]):
    def __init__(self, directory: str, name: str, kind: type[T]) -> None:
        self.path = os.path.join(directory, name)
        self._spare = self.path + ".spare"
        # The file itself, for the moment in which the two change places.
        self._aside = self.path + ".aside"
        self._kind = kind

    def read(self) -> T | None:
        """None if there is none. One that is damaged is named, and never taken for empty."""
        try:
            with open(self._aside if self._is_aside() else self.path, "rb") as file:
                envelope = msgspec.json.decode(file.read(), type=_Envelope)
            if envelope.format > SPOOL_VERSION:
                newer = f"has spool format {envelope.format}, and this rmgr reads up to {SPOOL_VERSION}; upgrade it"
                raise Refusal("conflict", f"{self.path} {newer}")
            return msgspec.json.decode(envelope.content, type=self._kind)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise Refusal("conflict", f"{self.path} is damaged ({error}); fix it or move it away") from None

    def encode(self, content: T) -> bytes:
        return msgspec.json.encode({"format": SPOOL_VERSION, "content": content}) + b"\n"

    def write(self, content: T) -> None:
        """After any crash the content is whole: the old or the new."""
        if os.path.exists(self._aside):
            os.rename(self._aside, self.path if self._is_aside() else self._spare)
        data = self.encode(content)
        _overwrite(self._spare, data)
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.path, self._aside)
        os.rename(self._spare, self.path)
        with contextlib.suppress(FileNotFoundError):
            os.rename(self._aside, self._spare)
        directory = os.open(os.path.dirname(self.path), os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
        with contextlib.suppress(OSError):
            if not self.has_room():
                _overwrite(self._spare, data)

    def has_room(self) -> bool:
        try:
            return min(map(os.path.getsize, (self.path, self._spare))) >= _ROOM_BYTES
        except OSError:
            return False

    def _is_aside(self) -> bool:
        return os.path.exists(self._aside) and not os.path.exists(self.path)


def _overwrite(path: str, data: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        size = os.fstat(fd).st_size
        rest = data.ljust(size)
        while rest:
            rest = rest[os.write(fd, rest) :]
        if size < len(data) + _ROOM_BYTES:
            with contextlib.suppress(OSError):
                os.write(fd, b" " * (len(data) + _ROOM_BYTES - max(size, len(data))))
        os.fsync(fd)
    finally:
        os.close(fd)
