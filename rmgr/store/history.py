"""Searches of what has been committed. They use a connection of their own, and so delay no commit."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

import msgspec

from rmgr.model.conditions import MAX_TESTS
from rmgr.model.limits import MAX_PAGE_BYTES
from rmgr.model.records import AttemptRecord, JobRecord, SnapshotRef, StepRecord
from rmgr.store.database import Connection, Database, Row, StoreError
from rmgr.store.elements import whole
from rmgr.store.schema import WHOLE
from rmgr.system.daemon import Throttle

# One more than a dependency may name, so that it is refused rather than cut short.
_MOST_OVERLAPS, _MOST_FAILED_NAMESAKES = 100, MAX_TESTS + 1
R = TypeVar("R", JobRecord, AttemptRecord)
_IF_SMALL = "CASE WHEN length(body) <= 8192 THEN body END"
_OR_AN_ARRAY = (
    " OR element = -1 AND EXISTS (SELECT 1 FROM jobs e WHERE e.number = jobs.number AND e.element >= 0)"
)
# For a search by number, where the index of owners would have all of the user's history sorted first.
_OWNER_UNINDEXED = "owner || '' = ?"
_YEAR_3000 = 32_503_680_000
log = logging.getLogger(__name__)


def _decoder(kind: type[R]) -> Callable[[bytes], R]:
    """Any damage is a DecodeError: also text that is not UTF-8, and a time that no calendar has."""
    decode = msgspec.msgpack.Decoder(kind).decode

    def checked(body: bytes) -> R:
        try:
            record = decode(body)
        except UnicodeError as error:
            raise msgspec.DecodeError(str(error)) from None
        for seconds in (record.submitted_at, record.started_at, record.ended_at, record.run_seconds):
            if seconds and not abs(seconds) < _YEAR_3000:
                raise msgspec.DecodeError(f"{seconds} is not a time")
        return record

    return checked


_decode_job = _decoder(JobRecord)
_decode_attempt = _decoder(AttemptRecord)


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
    # Arrays that have begun pass whatever their state, since their elements may be in others.
    any_array: bool = False
    project: str | None = None


@dataclass
class AttemptFilter:
    job: tuple[int, int | None] | None = None
    user: str | None = None
    queue: str | None = None
    since: float | None = None
    until: float | None = None
    # For a report: only those that were in the store when `last_attempt` gave this.
    up_to: int | None = None
    project: str | None = None


class Extent(NamedTuple):
    """Of some attempts. With none, the times mean nothing."""

    attempts: int
    first_end: float
    last_end: float


def _literally(text: str) -> str:
    return text.replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_")


def _glob(text: str) -> str:
    return _literally(text).replace("*", "%").replace("?", "_")


def _as_stored(project: str | None) -> bytes | None:
    """Every body of that project holds these bytes, so the database can pass over nearly all of the others."""
    return msgspec.msgpack.encode({"project": project})[1:] if project else None


def _of_owner(wanted: JobFilter, first: int) -> tuple[str, list[object]]:
    """The test for one user's jobs from that number on. It goes by `jobs_by_owner` where that reads less."""
    if wanted.user is None:
        return "", []
    if wanted.array is not None or (wanted.finished_too and wanted.since is None):
        return f" AND {_OWNER_UNINDEXED}", [wanted.user]
    if not (wanted.finished_too or wanted.elements_too):
        return " AND owner = ? AND number >= ?", [wanted.user, first]
    # No element ends after its array does.
    own = "SELECT number FROM jobs WHERE element = -1 AND owner = ?"
    live = f"{own} AND ended_at IS NULL AND number >= ?"
    if not wanted.finished_too:
        return f" AND number IN ({live})", [wanted.user, first]
    ended = f"{own} AND ended_at >= ? AND number + 0 >= ?"
    return f" AND number IN ({live} UNION ALL {ended})", [
        wanted.user,
        first,
        wanted.user,
        wanted.since,
        first,
    ]


def _where(tests: dict[str, object | None]) -> tuple[str, list[object]]:
    """Each key is a test with one parameter, left out where its value is None."""
    given = {test: value for test, value in tests.items() if value is not None}
    return " AND ".join(given) or "1 = 1", list(given.values())


class History:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Connection | None = None
        self._complaints = Throttle()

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
        record = self._one_job(sql, (number, WHOLE if index is None else index))
        return record and whole(record, self._array)

    def jobs_with_files(self) -> dict[str, list[int]]:
        """The numbers of those whose files are retained, by user."""
        found: dict[str, list[int]] = {}
        for number, user in self._execute("SELECT key, body FROM records WHERE kind = 'files'"):
            found.setdefault(msgspec.msgpack.decode(user, type=str), []).append(int(number))
        return found

    def snapshots_of(self, numbers: Sequence[int]) -> list[tuple[JobRecord, set[SnapshotRef]]]:
        """Each of those jobs that is in the store, with its snapshots and its elements'. Raises for a damaged one."""
        sql = "SELECT element, body FROM jobs WHERE number = ? AND element > ? ORDER BY element LIMIT 1000"
        found = []
        for number in numbers:
            job, refs, after = None, set[SnapshotRef](), WHOLE - 1
            while rows := self._execute(sql, (number, after)):
                try:
                    records = [_decode_job(body) for _, body in rows]
                except msgspec.DecodeError as error:
                    raise StoreError(f"a record of job {number} is damaged: {error}") from None
                refs.update(ref for record in records for ref in record.snapshots())
                job, after = job or records[0], rows[-1][0]
            found += [(job, refs)] if job else []
        return found

    def _array(self, number: int) -> JobRecord | None:
        return self.job(number, None)

    def namesakes(self, user: str, pattern: str, live_since: float | None) -> list[JobRecord]:
        """The finished jobs that a name in a dependency stands for.

        Those are the jobs that were unfinished together with the live ones, of which the oldest has been so
        `live_since`, or together with one another. With no live one, it is counted from the last job. One that
        succeeded stands for all that did.
        """
        named = "SELECT body FROM jobs WHERE element = -1 AND {} AND name LIKE ? ESCAPE '\\'"
        since = f"{named.format('owner = ?')} AND ended_at IS NOT NULL AND ended_at >= ?"
        own = (user, _glob(pattern))
        if live_since is None:
            latest = f"{named.format(_OWNER_UNINDEXED)} ORDER BY number DESC LIMIT 1"
            if (last := self._one_job(latest, own)) is None:
                return []
            live_since = last.live_since
        for _ in range(_MOST_OVERLAPS):
            oldest = self._one_job(f"{since} ORDER BY number + 0 LIMIT 1", (*own, live_since))
            if oldest is None or oldest.live_since >= live_since:
                break
            live_since = oldest.live_since
        found: list[JobRecord] = []
        for test, most in (("<>", _MOST_FAILED_NAMESAKES), ("=", 1)):
            sql = f"{since} AND state {test} 'done' ORDER BY ended_at DESC LIMIT {most}"
            found += map(self._job_of, self._execute(sql, (*own, live_since)))
        return found

    def later_dependents(
        self, user: str, since: float, after: int, limit: int
    ) -> tuple[list[JobRecord], int | None]:
        """Of a user's jobs that ended since then, those that have a dependency; with where to go on."""
        sql = (
            f"SELECT number, body FROM jobs WHERE element = -1 AND {_OWNER_UNINDEXED} AND ended_at IS NOT NULL "
            "AND ended_at >= ? AND number > ? ORDER BY number LIMIT ?"
        )
        rows, records = self._execute(sql, (user, since, after, limit)), []
        for _, body in rows:
            with contextlib.suppress(msgspec.DecodeError, TypeError):
                records.append(_decode_job(body))
        return [record for record in records if record.condition], rows[-1][0] if len(rows) == limit else None

    def _one_job(self, sql: str, parameters: Sequence[object]) -> JobRecord | None:
        rows = self._execute(sql, parameters)
        return self._job_of(rows[0]) if rows else None

    def _job_of(self, row: Row) -> JobRecord:
        try:
            return _decode_job(row[0])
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
                "queue = ?": wanted.queue,
                "name LIKE ? ESCAPE '\\'": wanted.name and _glob(wanted.name),
                "hosts LIKE ? ESCAPE '\\'": wanted.host and f"% {_literally(wanted.host.lower())} %",
                "element >= 0 AND number = ?": wanted.array,
                "(ended_at IS NULL OR ended_at >= ?)": wanted.since,
                self._database.types["body_holds"]: _as_stored(wanted.project),
            }
        )
        of_owner, own = _of_owner(wanted, after[0])
        where += of_owner
        if wanted.states:
            where += (
                f" AND (state IN ({','.join('?' * len(wanted.states))}){_OR_AN_ARRAY * wanted.any_array})"
            )
        if not wanted.finished_too:
            where += " AND ended_at IS NULL"
        if not wanted.elements_too and wanted.array is None:
            where += " AND element = -1"
        sql = f"SELECT number, element, {_IF_SMALL} FROM jobs WHERE {where} AND (number, element) > (?, ?)"
        sql, large = (
            f"{sql} ORDER BY number, element",
            "SELECT body FROM jobs WHERE number = ? AND element = ?",
        )
        rows, limit = self._page(sql, [*parameters, *own, *wanted.states, *after], limit, large)
        records, array_of = [], cache(self._array)
        for _, _, body in rows[:limit]:
            try:
                records.append(whole(_decode_job(body), array_of))
            except (msgspec.DecodeError, TypeError, StoreError):
                # It is named in the log at each start, and when it is asked for by id.
                continue
        records = [record for record in records if wanted.project in (None, record.project)]
        return records, (rows[limit - 1][0], rows[limit - 1][1]) if len(rows) > limit else None

    def steps(self, kind: str, numbers: list[int]) -> list[StepRecord]:
        """Those of one job that have ended. One that cannot be read is left out."""
        found = []
        for some in (numbers[start : start + 500] for start in range(0, len(numbers), 500)):
            sql = f"SELECT body FROM records WHERE kind = ? AND key IN ({','.join('?' * len(some))})"
            for (body,) in self._execute(sql, [kind, *map(str, some)]):
                with contextlib.suppress(msgspec.DecodeError):
                    found.append(msgspec.msgpack.decode(body, type=StepRecord))
        return found

    def attempts(
        self, wanted: AttemptFilter, after: tuple[float, int], limit: int
    ) -> tuple[list[AttemptRecord], tuple[float, int] | None, int]:
        """By when they ended, with where to go on if there are more, and how many were damaged."""
        # One lower bound, or the database may search from the earlier of two for every page.
        after = max(after, (wanted.since or 0.0, 0))
        bounds = {"ended_at < ?": wanted.until}
        return self._attempts(wanted, bounds, "(ended_at, id) > (?, ?) ORDER BY ended_at, id", after, limit)

    def attempts_by_id(
        self, wanted: AttemptFilter, after: int, last: int, limit: int
    ) -> tuple[list[AttemptRecord], tuple[float, int] | None, int]:
        """Like `attempts`, in the order in which they were stored."""
        bounds = {"ended_at + 0 >= ?": wanted.since, "ended_at + 0 < ?": wanted.until}
        return self._attempts(wanted, bounds, "id > ? AND id <= ? ORDER BY id", (after, last), limit)

    def _attempts(
        self,
        wanted: AttemptFilter,
        bounds: Mapping[str, object],
        order: str,
        start: Sequence[object],
        limit: int,
    ) -> tuple[list[AttemptRecord], tuple[float, int] | None, int]:
        number, index = wanted.job or (None, None)
        where, parameters = _where(
            {
                "number = ?": number,
                "element = ?": index,
                "owner = ?": wanted.user,
                "queue = ?": wanted.queue,
                self._database.types["body_holds"]: _as_stored(wanted.project),
                **bounds,
            }
        )
        sql = f"SELECT ended_at, id, {_IF_SMALL} FROM attempts WHERE {where} AND {order}"
        large = "SELECT body FROM attempts WHERE ended_at = ? AND id = ?"
        rows, limit = self._page(sql, [*parameters, *start], limit, large)
        attempts = []
        for _, id, body in rows[:limit]:
            try:
                attempts.append(_decode_attempt(body))
            except (msgspec.DecodeError, TypeError) as error:
                if self._complaints.allows(str(id)):
                    log.warning("row %s of attempts in %s cannot be read: %s", id, self._database.name, error)
        more = (rows[limit - 1][0], rows[limit - 1][1]) if len(rows) > limit else None
        damaged = len(rows[:limit]) - len(attempts)
        return [each for each in attempts if wanted.project in (None, each.project)], more, damaged

    def ids_of_attempts(self, wanted: AttemptFilter) -> range:
        """Those of its period are all among them."""
        where, parameters = _where({"ended_at >= ?": wanted.since, "ended_at < ?": wanted.until})
        [(first, last)] = self._execute(
            f"SELECT min(id + 0), max(id + 0) FROM attempts WHERE {where}", parameters
        )
        return range(first, last + 1) if first else range(0)

    def extent_of_attempts(self, after: int, last: int) -> Extent:
        sql = "SELECT count(*), min(ended_at + 0), max(ended_at + 0) FROM attempts WHERE id > ? AND id <= ?"
        return Extent(*self._execute(sql, (after, last))[0])

    def sums(self, after: int) -> bytes | None:
        rows = self._execute("SELECT body FROM records WHERE kind = 'sums' AND key = ?", (str(after),))
        return bytes(rows[0][0]) if rows else None

    def attempts_of(self, number: int, index: int | None, limit: int) -> tuple[list[AttemptRecord], bool]:
        """The last of a job's, or of its elements', by element and then oldest first; and whether those are all."""
        where, parameters = _where({"number = ?": number, "element = ?": index})
        sql = f"SELECT body FROM attempts WHERE {where} ORDER BY element DESC, id DESC LIMIT ?"
        rows, attempts = self._execute(sql, [*parameters, limit + 1]), []
        for (body,) in reversed(rows[:limit]):
            with contextlib.suppress(msgspec.DecodeError, TypeError):
                attempts.append(_decode_attempt(body))
        return attempts, len(attempts) == len(rows)

    def attempt_ids(self) -> range:
        [(first, last)] = self._execute(
            "SELECT (SELECT min(id) FROM attempts), (SELECT max(id) FROM attempts)"
        )
        return range(first, last + 1) if first else range(1, 1)

    def last_attempt(self) -> int:
        return self.attempt_ids().stop - 1

    def _page(self, sql: str, parameters: list[object], limit: int, large: str) -> tuple[list[Row], int]:
        """Rows of two keys and a body, and how many of them make the page. `large` reads a body that `sql` left out."""
        rows, size = self._execute(f"{sql} LIMIT ?", [*parameters, limit + 1]), 0
        for count, (*key, body) in enumerate(rows[:limit], 1):
            if body is None:
                # It may have been purged since.
                body = next((found for (found,) in self._execute(large, key)), b"")
                rows[count - 1] = (*key, body)
            size += len(body) if isinstance(body, bytes) else 0
            if size > MAX_PAGE_BYTES:
                return rows, count
        return rows, limit

    def unused_blobs(self) -> list[str]:
        used = "SELECT env FROM jobs WHERE element = -1 UNION SELECT script FROM jobs WHERE element = -1"
        return [
            digest
            for (digest,) in self._execute(f"SELECT digest FROM blobs EXCEPT SELECT * FROM ({used}) AS used")
        ]
