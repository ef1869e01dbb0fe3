"""Searches of what has been committed. They use a connection of their own, and so delay no commit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from rmgr.model.records import AttemptRecord, JobRecord
from rmgr.store.database import Connection, Database, Row, StoreError
from rmgr.store.schema import WHOLE

_decode_job = msgspec.msgpack.Decoder(JobRecord).decode
_decode_attempt = msgspec.msgpack.Decoder(AttemptRecord).decode
_ATTEMPTS_PER_READ = 2000


@dataclass
class JobFilter:
    user: str | None = None
    queue: str | None = None
    # With * and ?.
    name: str | None = None
    host: str | None = None
    states: Sequence[str] = ()
    finished_too: bool = False
    # Of the finished ones, only those that ended at or after this.
    since: float | None = None
    elements_too: bool = False
    # Only this array's elements.
    array: int | None = None


@dataclass
class AttemptFilter:
    job: tuple[int, int | None] | None = None
    user: str | None = None
    queue: str | None = None
    since: float | None = None
    until: float | None = None


def _literally(text: str) -> str:
    return text.replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_")


def _glob(text: str) -> str:
    return _literally(text).replace("*", "%").replace("?", "_")


def _where(tests: dict[str, object | None]) -> tuple[str, list[object]]:
    """Each key is a test with one parameter, left out where its value is None."""
    given = {test: value for test, value in tests.items() if value is not None}
    return " AND ".join(given) or "1 = 1", list(given.values())


class History:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Connection | None = None

    def _execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        self._connection = self._connection or self._database.connect()
        try:
            return self._connection.execute(sql, parameters)
        except StoreError:
            self.close()
            raise

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def job(self, number: int, index: int | None) -> JobRecord | None:
        sql = "SELECT body FROM jobs WHERE number = ? AND element = ?"
        return self._one_job(sql, (number, WHOLE if index is None else index))

    def last_job_named(self, user: str, pattern: str) -> JobRecord | None:
        sql = "SELECT body FROM jobs WHERE element = -1 AND owner = ? AND name LIKE ? ESCAPE '\\' ORDER BY number DESC"
        return self._one_job(f"{sql} LIMIT 1", (user, _glob(pattern)))

    def _one_job(self, sql: str, parameters: Sequence[object]) -> JobRecord | None:
        rows = self._execute(sql, parameters)
        try:
            return _decode_job(rows[0][0]) if rows else None
        except (msgspec.DecodeError, TypeError) as error:
            raise StoreError(f"the job's record in {self._database.name} cannot be read: {error}") from None

    def blob(self, digest: str) -> bytes | None:
        rows = self._execute("SELECT body FROM blobs WHERE digest = ?", (digest,))
        return bytes(rows[0][0]) if rows else None

    def jobs(
        self, wanted: JobFilter, after: tuple[int, int], limit: int
    ) -> tuple[list[JobRecord], tuple[int, int] | None]:
        """By id, with where to go on if there are more."""
        where, parameters = _where(
            {
                "owner = ?": wanted.user,
                "queue = ?": wanted.queue,
                "name LIKE ? ESCAPE '\\'": wanted.name and _glob(wanted.name),
                "hosts LIKE ? ESCAPE '\\'": wanted.host and f"% {_literally(wanted.host.lower())} %",
                "element >= 0 AND number = ?": wanted.array,
                "(ended_at IS NULL OR ended_at >= ?)": wanted.since,
            }
        )
        if wanted.states:
            where += f" AND state IN ({','.join('?' * len(wanted.states))})"
        if not wanted.finished_too:
            where += " AND ended_at IS NULL"
        if not wanted.elements_too and wanted.array is None:
            where += " AND element = -1"
        sql = f"SELECT number, element, body FROM jobs WHERE {where} AND (number, element) > (?, ?)"
        rows = self._execute(
            f"{sql} ORDER BY number, element LIMIT ?", [*parameters, *wanted.states, *after, limit + 1]
        )
        records = []
        for _, _, body in rows[:limit]:
            try:
                records.append(_decode_job(body))
            except (msgspec.DecodeError, TypeError):
                # It is named in the log at each start, and when it is asked for by id.
                continue
        return records, (rows[limit - 1][0], rows[limit - 1][1]) if len(rows) > limit else None

    def attempts(
        self, wanted: AttemptFilter, after: tuple[float, int], limit: int
    ) -> tuple[list[AttemptRecord], tuple[float, int] | None]:
        """By when they ended, with where to go on if there are more."""
        number, index = wanted.job or (None, None)
        where, parameters = _where(
            {
                "number = ?": number,
                "element = ?": index,
                "owner = ?": wanted.user,
                "queue = ?": wanted.queue,
                "ended_at >= ?": wanted.since,
                "ended_at < ?": wanted.until,
            }
        )
        sql = f"SELECT ended_at, id, body FROM attempts WHERE {where} AND (ended_at, id) > (?, ?)"
        rows = self._execute(f"{sql} ORDER BY ended_at, id LIMIT ?", [*parameters, *after, limit + 1])
        more = (rows[limit - 1][0], rows[limit - 1][1]) if len(rows) > limit else None
        return [_decode_attempt(body) for _, _, body in rows[:limit]], more

    def all_attempts(self, wanted: AttemptFilter) -> Iterator[AttemptRecord]:
        after: tuple[float, int] | None = (0.0, 0)
        while after:
            some, after = self.attempts(wanted, after, _ATTEMPTS_PER_READ)
            yield from some

    def unused_blobs(self) -> list[str]:
        used = "SELECT env FROM jobs WHERE element = -1 UNION SELECT script FROM jobs WHERE element = -1"
        return [
            digest
            for (digest,) in self._execute(f"SELECT digest FROM blobs EXCEPT SELECT * FROM ({used}) AS used")
        ]
