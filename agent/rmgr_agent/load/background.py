"""A source that may be slow or hang, read on a thread of its own."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

log = logging.getLogger(__name__)
Value = TypeVar("Value")


class Background(Generic[Value]):
    """Not an executor: a call stuck on a dead mount must hold up neither other work nor the agent's exit."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Value | None],
        every_seconds: float,
        cleanup: Callable[[], None] | None = None,
    ) -> None:
        self._name = name
        self._read = read
        self._every_seconds = every_seconds
        self._cleanup = cleanup
        self._latest: tuple[Value | None, float] = (None, 0.0)
        self._closed = threading.Event()
        self.has_answered = False

    def start(self) -> None:
        threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def value(self) -> Value | None:
        """None if the source failed, or has been silent for five periods."""
        value, read_at = self._latest
        return value if time.monotonic() - read_at < 5 * self._every_seconds else None

    def _run(self) -> None:
        failing = False
        while not self._closed.is_set():
            try:
                value, failing = self._read(), False
            except Exception as error:
                if not failing:
                    log.warning("cannot read %s: %s", self._name, error)
                value, failing = None, True
            self._latest = (value, time.monotonic())
            self.has_answered = True
            self._closed.wait(self._every_seconds)
        if self._cleanup:
            self._cleanup()
