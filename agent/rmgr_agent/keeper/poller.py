"""Calls a reader for each descriptor that is ready."""

from __future__ import annotations

import select
from collections.abc import Callable


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}

    def watch(self, fd: int, reader: Callable[[], None]) -> None:
        self._readers[fd] = reader
        self._epoll.register(fd, select.EPOLLIN)

    def wake_for_room(self, fd: int, wanted: bool) -> None:
        self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def unwatch(self, fd: int) -> None:
        del self._readers[fd]
        self._epoll.unregister(fd)

    def poll(self, seconds: float) -> None:
        for fd, _ in self._epoll.poll(seconds):
            if reader := self._readers.get(fd):
                reader()
