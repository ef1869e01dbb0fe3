"""The small interface that a database gives the store."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Protocol

Row = tuple[Any, ...]
# In one statement. SQLite takes no more before 3.32, and RHEL 8 has 3.26.
MAX_PARAMETERS = 999


class StoreError(Exception):
    """The store cannot be used just now. The message names it and the cause."""


class UnusableStore(StoreError):
    """Trying again will not help: it is damaged, or of a newer format."""


class Connection(Protocol):
    """Used by one thread at a time. Parameters are marked `?`, and every failure is a StoreError."""

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]: ...

    def change(self, sql: str, parameters: Sequence[object] = ()) -> int:
        """Gives the number of rows that it changed. SQLite has RETURNING only from 3.35 on, and RHEL 9 has 3.34."""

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


def insert_rows(connection: Connection, sql: str, rows: Sequence[Sequence[object]]) -> None:
    """`{}` in the statement stands for the list of values."""
    step = MAX_PARAMETERS // len(rows[0]) if rows else 1
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        connection.execute(sql.format(marks), list(chain.from_iterable(some)))


def missing(name: str) -> UnusableStore:
    return UnusableStore(
        f"{name} is missing, empty or not rmgr's, though a cluster has run here; give the --config that "
        "names its store, restore it from a backup, or start afresh in another directory"
    )
