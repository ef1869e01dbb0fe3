"""The leader's side of the store: it loads the state and commits changes. One thread uses it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from rmgr.core.ops.restore import Snapshot
from rmgr.model.records import (
    SECRET_CONFIG,
    HostRecord,
    JobRecord,
    NoticeRecord,
    OutcomeRecord,
    QueueRecord,
    ReplyRecord,
    ReservationRecord,
    SessionRecord,
    ShareRecord,
    StoredRecord,
    TokenRecord,
    UserRecord,
    job_id,
)
from rmgr.store.batch import Batch
from rmgr.store.database import Connection, Database, StoreError, UnusableStore
from rmgr.store.elements import whole
from rmgr.store.lease import raise_epoch_as_holder
from rmgr.store.schema import WHOLE, migrate

T = TypeVar("T")
_PURGE_ROWS = 2000


class Store:
    def __init__(self, database: Database, must_exist: bool = False) -> None:
        self.database = database
        self._must_exist = must_exist
        self._connection: Connection | None = None
        self._epoch: int | None = None

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            connection = self.database.connect(create=not self._must_exist)
            try:
                migrate(self.database, connection, self._must_exist)
            except StoreError:
                connection.close()
                raise
            self._connection, self._must_exist = connection, True
        return self._connection

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def meta(self, key: str, kind: type[T]) -> T | None:
        rows = self.connection.execute("SELECT body FROM records WHERE kind = 'meta' AND key = ?", (key,))
        try:
            return msgspec.msgpack.decode(rows[0][0], type=kind) if rows else None
        except msgspec.DecodeError as error:
            raise UnusableStore(
                f"{self.database.name} is damaged: its record {key} cannot be read: {error}"
            ) from None

    def configuration(self) -> str | None:
        return self.meta(SECRET_CONFIG, str) or self.meta("config", str)

    def meta_or_set(self, key: str, value: T) -> T:
        """Whoever sets it first has set it for good."""
        sql = "INSERT INTO records VALUES ('meta', ?, ?) ON CONFLICT DO NOTHING"
        self.connection.execute(sql, (key, msgspec.msgpack.encode(value)))
        return self.meta(key, type(value)) or value

    def raise_epoch(self, holder: str | None = None) -> int:
        """From here on nothing of an earlier epoch commits, so load after it. `holder` has the lease."""
        if holder is None:
            with self.connection.transaction():
                self.connection.execute("UPDATE leader SET epoch = epoch + 1")
                self._epoch = self.connection.execute("SELECT epoch FROM leader")[0][0]
        else:
            self._epoch = raise_epoch_as_holder(self.connection, holder)
        if self._epoch is None:
            raise StoreError(f"another master has taken the lease of {self.database.name}")
        return self._epoch

    @contextlib.contextmanager
    def _as_leader(self) -> Iterator[None]:
        """A transaction during which the epoch is still this master's, and cannot be raised."""
        with self.connection.transaction():
            epoch = self.connection.execute(f"SELECT epoch FROM leader {self.database.types['for_share']}")[
                0
            ][0]
            if epoch != self._epoch:
                raise StoreError(f"{self.database.name} has gone on to epoch {epoch}, under another master")
            yield

    def commit(self, batch: Batch) -> None:
        with self._as_leader():
            batch.write(self.connection)

    def load(self) -> Snapshot:
        execute = self.connection.execute
        snapshot = Snapshot(next_number=self.meta("next_number", int) or 1)

        def readable(what: str, rows: list[tuple[Any, ...]], kind: type[T]) -> dict[str, T]:
            decode, found = msgspec.msgpack.Decoder(kind).decode, {}
            for key, body in rows:
                try:
                    found[key] = decode(body)
                except (msgspec.DecodeError, ValueError, TypeError) as error:
                    snapshot.problems.append(f"{what} {key} in {self.database.name} cannot be read: {error}")
            return found

        def records(name: str, kind: type[T]) -> dict[str, T]:
            return readable(name, execute("SELECT key, body FROM records WHERE kind = ?", (name,)), kind)

        snapshot.hosts = list(records("host", HostRecord).values())
        snapshot.tokens = list(records("token", TokenRecord).values())
        snapshot.sessions = records("session", SessionRecord)
        snapshot.queues = records("queue", QueueRecord)
        snapshot.shares = records("share", ShareRecord)
        snapshot.outcomes = records("outcome", OutcomeRecord)
        snapshot.stored = records("stored", StoredRecord)
        snapshot.reservations = list(records("reservation", ReservationRecord).values())
        snapshot.users = records("user", UserRecord)
        snapshot.notices = records("notice", NoticeRecord)
        snapshot.retired_keys = set(records("retired", str))
        snapshot.replies = records("reply", ReplyRecord)
        rows = execute(
            "SELECT number, element, body FROM jobs WHERE ended_at IS NULL ORDER BY number, element"
        )
        by_id = [
            (job_id(number, None if element == WHOLE else element), body) for number, element, body in rows
        ]
        jobs = readable("job", by_id, JobRecord)
        snapshot.jobs = [whole(job, lambda number: jobs.get(str(number))) for job in jobs.values()]
        for digest in {
            digest for job in snapshot.jobs for digest in (job.launch.env, job.launch.script) if digest
        }:
            snapshot.blobs.update(execute("SELECT digest, body FROM blobs WHERE digest = ?", (digest,)))
        done = (
            "SELECT element FROM jobs WHERE number = ? AND element >= 0 AND state = 'done' ORDER BY element"
        )
        for job in snapshot.jobs:
            if job.array and job.array.finished.get("done"):
                snapshot.done_elements[job.number] = [index for (index,) in execute(done, (job.number,))]
        return snapshot

    def purge(self, before: float) -> int:
        """Deletes some of what ended before then, few enough not to hold up a commit, and says how many rows."""
        expired = (
            "SELECT number FROM jobs WHERE ended_at IS NOT NULL AND element = -1 AND ended_at < ? "
            "ORDER BY ended_at, number LIMIT 200"
        )
        # An array goes only after all of its elements.
        rows = f"SELECT number, element FROM jobs WHERE number IN ({expired}) AND element >= 0"
        rows += f" ORDER BY number, element LIMIT {_PURGE_ROWS}"
        # See `kind_of_steps`. They go with their job's row, or nothing would find them afterwards.
        steps = (
            "DELETE FROM records WHERE kind IN (SELECT 'step ' || number || '.' || element FROM ({}) AS gone)"
        )
        wholes = f"SELECT number, element FROM jobs WHERE number IN ({expired})"
        attempts = f"SELECT id FROM attempts WHERE ended_at < ? LIMIT {_PURGE_ROWS}"
        change = self.connection.change
        with self._as_leader():
            change(steps.format(rows), (before,))
            if not (gone := change(f"DELETE FROM jobs WHERE (number, element) IN ({rows})", (before,))):
                change(steps.format(wholes), (before,))
                gone = change(f"DELETE FROM jobs WHERE number IN ({expired})", (before,))
            return gone + change(f"DELETE FROM attempts WHERE id IN ({attempts})", (before,))

    def put_sums(self, after: int, sums: bytes) -> None:
        self.commit(Batch([], [], [], [("sums", str(after), sums)], []))

    def drop_purged_sums(self) -> None:
        """Those of the blocks that no longer have their first attempt."""
        first = self.connection.execute("SELECT min(id) FROM attempts")[0][0] or math.inf
        keys = [key for (key,) in self.connection.execute("SELECT key FROM records WHERE kind = 'sums'")]
        if gone := [("sums", key) for key in keys if int(key) + 1 < first]:
            self.commit(Batch([], [], [], [], list(gone)))

    def drop_blobs(self, digests: list[str], unused_below: int) -> None:
        """No job numbered below `unused_below` has them. A later one may."""
        later = "SELECT 1 FROM jobs WHERE number >= ? AND (env = blobs.digest OR script = blobs.digest)"
        with self._as_leader():
            for digest in digests:
                sql = f"DELETE FROM blobs WHERE digest = ? AND NOT EXISTS ({later})"
                self.connection.execute(sql, (digest, unused_below))
