"""A runner's event loop. To load asyncio would take longer than all else about starting a step."""

from __future__ import annotations

import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

CHUNK_BYTES = 2**16


class Loop:
    def __init__(self) -> None:
        self.readers: dict[int, Callable[[], None]] = {}
        self.writers: dict[int, Callable[[], None]] = {}

    def turn(self, seconds: float, paused: Collection[int]) -> bool:
        """Whether anything happened."""
        wanted = {fd: select.POLLIN for fd in self.readers if fd not in paused}
        for fd in self.writers:
            wanted[fd] = wanted.get(fd, 0) | select.POLLOUT
        poll = select.poll()
        for fd, events in wanted.items():
            poll.register(fd, events)
        ready = poll.poll(seconds * 1000)
        for fd, events in ready:
            if events & ~select.POLLIN and fd in self.writers:
                self.writers[fd]()
            if events & ~select.POLLOUT and fd in self.readers and fd not in paused:
                self.readers[fd]()
        return bool(ready)


def read(fd: int) -> bytes | None:
    """None if there is nothing yet. A terminal whose other side has closed is at its end."""
    try:
        return os.read(fd, CHUNK_BYTES)
    except BlockingIOError:
        return None
    except OSError:
        return b""


class Writer:
    """It never blocks. Once the reader has gone, what is written is dropped."""

    def __init__(self, loop: Loop, fd: int) -> None:
        os.set_blocking(fd, False)
        self._loop, self.fd = loop, fd
        self.unwritten = bytearray()
        self.is_broken = False

    def write(self, data: bytes = b"") -> None:
        if not self.is_broken:
            self.unwritten += data
        try:
            while self.unwritten:
                del self.unwritten[: os.write(self.fd, self.unwritten)]
        except BlockingIOError:
            self._loop.writers[self.fd] = self.write
            return
        except OSError:
            self.is_broken = True
            self.unwritten.clear()
        if self._loop.writers.get(self.fd) == self.write:
            del self._loop.writers[self.fd]

    def close(self) -> None:
        self.is_broken = True
        self.unwritten.clear()
        self._loop.writers.pop(self.fd, None)
        os.close(self.fd)
