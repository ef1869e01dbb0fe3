"""The thread that writes to the store."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

R = TypeVar("R")


class Writer:
    """One action at a time, in order. An executor's locks and second future would cost as much as a commit."""

    def __init__(self) -> None:
        self._actions: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._run, name="store-writer", daemon=True).start()

    def run(self, action: Callable[[], R]) -> asyncio.Future[R]:
        outcome: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._actions.put((action, outcome))
        return outcome

    def _run(self) -> None:
        while True:
            _perform(*self._actions.get())


def _perform(action: Callable[[], Any], outcome: asyncio.Future[Any]) -> None:
    result = error = None
    try:
        result = action()
    except BaseException as raised:
        error = raised
    # The loop may have closed.
    with contextlib.suppress(RuntimeError):
        outcome.get_loop().call_soon_threadsafe(_settle, outcome, result, error)


def _settle(outcome: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if not outcome.cancelled():
        outcome.set_exception(error) if error else outcome.set_result(result)
