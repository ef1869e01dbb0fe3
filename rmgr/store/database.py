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

    def transaction(self, reading: bool = False) -> AbstractContextManager[None]:
        """One that is `reading` sees a single moment, and holds up no writer."""

    def close(self) -> None: ...


class Database(Protocol):
    # For messages; it holds no password.
    name: str
    # Several masters may use it, so the one that leads needs the lease.
    shared: bool
    # What `{serial}`, `{bytes}` and `{for_share}` stand for in statements.
    types: dict[str, str]

    def connect(self, create: bool = False) -> Connection:
        """Without `create`, a file that is missing or empty is left so."""

    def tables(self, connection: Connection) -> set[str]: ...

    def lock_schema(self, connection: Connection) -> None:
        """Until the transaction ends, nobody else migrates."""

    def claim(self, connection: Connection, alone: bool) -> bool:
        """Marks it as in use while the connection lasts. False if that clashes with another's claim."""


def missing(name: str) -> UnusableStore:
    return UnusableStore(
        f"{name} is missing, empty or not rmgr's, though a cluster has run here; give the --config that "
        "names its store, restore it from a backup, or start afresh in another directory"
    )
