"""SQLite in WAL mode, with every commit synced."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence

from rmgr.store.database import Connection, Row, StoreError, UnusableStore

_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Sqlite:
    def __init__(self, path: str) -> None:
        self.name = path
        self.types = {"serial": "INTEGER PRIMARY KEY", "bytes": "BLOB"}

    def connect(self) -> Connection:
        return _Connection(self.name)

    def tables(self, connection: Connection) -> set[str]:
        return {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}


class _Connection:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._connection = sqlite3.connect(
                path, timeout=10, isolation_level=None, check_same_thread=False
            )
        except sqlite3.Error as error:
            raise self._failure(error) from None
        try:
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "case_sensitive_like = ON"):
                self.execute(f"PRAGMA {pragma}")
        except StoreError:
            self.close()
            raise

    def _failure(self, error: sqlite3.Error) -> StoreError:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED:
            return UnusableStore(f"{self._path} is damaged ({error}); it has been left as it is")
        return StoreError(f"{self._path}: {error}")

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self._connection.in_transaction:
                with contextlib.suppress(StoreError):
                    self.execute("ROLLBACK")

    def close(self) -> None:
        self._connection.close()
