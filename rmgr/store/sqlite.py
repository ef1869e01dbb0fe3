"""SQLite in WAL mode, with every commit synced."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence

from rmgr.store.database import Connection, Row, StoreError, UnusableStore, missing

# The first with ON CONFLICT DO UPDATE.
_OLDEST = (3, 24)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Sqlite:
    shared = False

    def __init__(self, path: str) -> None:
        if sqlite3.sqlite_version_info < _OLDEST:
            raise UnusableStore(
                f"this Python has SQLite {sqlite3.sqlite_version}, and rmgr needs {_OLDEST[0]}.{_OLDEST[1]} or later"
            )
        self.name = path
        self.types = {
            "serial": "INTEGER PRIMARY KEY",
            "bytes": "BLOB",
            "for_share": "",
            "body_holds": "instr(body, ?) > 0",
        }

    def connect(self, create: bool = False) -> Connection:
        # SQLite would write a new database over it, and delete its log.
        if not create and not (os.path.exists(self.name) and os.path.getsize(self.name)):
            raise missing(self.name)
        return _Connection(self.name)

    def tables(self, connection: Connection) -> set[str]:
        return {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def lock_schema(self, connection: Connection) -> None:
        """Every writing transaction is alone already."""

    def claim(self, connection: Connection, alone: bool) -> bool:
        """The lock on the master's directory does that."""
        return True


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
        self._file = os.stat(path)

    def _check_still_there(self) -> None:
        """SQLite would go on committing to a file that nobody can open again."""
        with contextlib.suppress(OSError):
            status = os.stat(self._path)
            if status.st_size and os.path.samestat(status, self._file):
                return
        raise UnusableStore(f"{self._path} was deleted, emptied or replaced while it was in use")

    def _failure(self, error: sqlite3.Error) -> StoreError:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED:
            return UnusableStore(f"{self._path} is damaged ({error}); it has been left as it is")
        with contextlib.suppress(OSError):
            # SQLite calls that an I/O error when it meets it anywhere but in a plain write.
            if "full" not in str(error) and not os.statvfs(os.path.dirname(self._path)).f_bavail:
                return StoreError(f"{self._path}: the disk is full ({error})")
        return StoreError(f"{self._path}: {error}")

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def change(self, sql: str, parameters: Sequence[object] = ()) -> int:
        self.execute(sql, parameters)
        return int(self.execute("SELECT changes()")[0][0])

    @contextlib.contextmanager
    def transaction(self, reading: bool = False) -> Iterator[None]:
        self._check_still_there()
        self.execute("BEGIN" if reading else "BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self._connection.in_transaction:
                with contextlib.suppress(StoreError):
                    self.execute("ROLLBACK")

    def close(self) -> None:
        self._connection.close()
