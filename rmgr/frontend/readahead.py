"""Asks for a task's next pieces of output while one is written, so that no hop waits for another."""

from __future__ import annotations

import threading
from _queue import SimpleQueue
from contextlib import suppress

from rmgr.model.errors import Refusal
from rmgr.model.limits import MAX_PIECES_UNDER_WAY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Self

    from rmgr.client.messages import Json


class ReadAhead:
    def __init__(self, fetch: Callable[[int, int], Json]) -> None:
        """`fetch` takes the route's `after` and `ahead`."""
        self._fetch = fetch
        # By the sequence that each is to have.
        self._coming: dict[int, SimpleQueue[Json | None]] = {}
        self._asked: SimpleQueue[tuple[int, int, SimpleQueue[Json | None]] | None] = SimpleQueue()
        self._threads = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _thread in range(self._threads):
            self._asked.put(None)

    def ask(self, after: int) -> None:
        """For those that follow a piece which has arrived."""
        while self._threads < MAX_PIECES_UNDER_WAY:
            threading.Thread(target=self._serve, daemon=True).start()
            self._threads += 1
        for ahead, sequence in enumerate(range(after + 1, after + 1 + MAX_PIECES_UNDER_WAY)):
            if sequence not in self._coming:
                self._coming[sequence] = SimpleQueue()
                self._asked.put((after, ahead, self._coming[sequence]))

    def take(self, after: int) -> Json | None:
        """None where it was not asked for, or was not there yet."""
        answer = self._coming.pop(after + 1, None)
        piece = answer.get() if answer else None
        return piece if piece and piece["sequence"] == after + 1 else None

    def _serve(self) -> None:
        while request := self._asked.get():
            after, ahead, answer = request
            piece = None
            try:
                # The writing may take hours, and by then this may have passed. If not, it is met again.
                with suppress(Refusal, OSError):
                    piece = self._fetch(after, ahead)
            finally:
                answer.put(piece)
