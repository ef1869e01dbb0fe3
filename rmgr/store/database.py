"""The small interface that a database gives the store."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

Row = tuple[Any, ...]


class StoreError(Exception):
    """The store cannot be used just now. The message names it and the cause."""


class UnusableStore(StoreError):
    """Trying again will not help: it is damaged, or of a newer format."""


class Connection(Protocol):
    """Used by one thread at a time. Parameters are marked `?`, and every failure is a StoreError."""

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]: ...

    def transaction(self) -> AbstractContextManager[None]: ...

    def close(self) -> None: ...


class Database(Protocol):
    # For messages; it holds no password.
    name: str
    # What `{serial}` and `{bytes}` stand for in the schema.
    types: dict[str, str]

    def connect(self) -> Connection: ...

    def tables(self, connection: Connection) -> set[str]: ...
