"""The core's effects as rows. They are encoded at once, since the records go on changing."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from rmgr.core.state.effects import Effects
from rmgr.model.records import FINAL_STATES, AttemptRecord, JobRecord
from rmgr.store.database import Connection, Row, insert_rows
from rmgr.store.elements import own_part
from rmgr.store.schema import WHOLE

# One statement writes many rows, because each call has to win the interpreter's lock again.
_ROWS_PER_STATEMENT = 200
_JOB_COLUMNS = ("owner", "queue", "name", "state", "hosts", "ended_at", "env", "script", "body")
_PUT_JOBS = (
    f"INSERT INTO jobs (number, element, {', '.join(_JOB_COLUMNS)}) VALUES {{}} ON CONFLICT (number, element) "
    f"DO UPDATE SET {', '.join(f'{column} = excluded.{column}' for column in _JOB_COLUMNS)}"
)
_PUT_ATTEMPTS = "INSERT INTO attempts (number, element, owner, queue, ended_at, body) VALUES {}"
_PUT_BLOBS = "INSERT INTO blobs VALUES {} ON CONFLICT DO NOTHING"
_PUT_RECORDS = "INSERT INTO records VALUES {} ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body"
_encode = msgspec.msgpack.Encoder().encode


class Batch(NamedTuple):
    jobs: list[Row]
    attempts: list[Row]
    blobs: list[Row]
    records: list[Row]
    deleted: list[Row]

    def write(self, connection: Connection) -> None:
        for sql, rows in (
            (_PUT_BLOBS, self.blobs),
            (_PUT_JOBS, self.jobs),
            (_PUT_ATTEMPTS, self.attempts),
            (_PUT_RECORDS, self.records),
        ):
            insert_rows(connection, sql, rows)
        for kind in {kind for kind, _ in self.deleted}:
            keys = [key for of, key in self.deleted if of == kind]
            for start in range(0, len(keys), _ROWS_PER_STATEMENT):
                chunk = keys[start : start + _ROWS_PER_STATEMENT]
                sql = f"DELETE FROM records WHERE kind = ? AND key IN ({','.join('?' * len(chunk))})"
                connection.execute(sql, [kind, *chunk])


def encode_effects(effects: Effects) -> Batch:
    return Batch(
        [job_row(job.record) for job in effects.jobs.values()],
        [attempt_row(attempt) for attempt in effects.attempts],
        [(blob.digest, blob.data) for blob in effects.blobs],
        [(*key, _encode(record)) for key, record in effects.records.items() if record is not None],
        [key for key, record in effects.records.items() if record is None],
    )


def job_row(record: JobRecord) -> Row:
    return (
        record.number,
        WHOLE if record.index is None else record.index,
        record.user,
        record.queue,
        record.name,
        record.state,
        "".join([f" {part.host.lower()} " for part in record.parts]),
        record.ended_at if record.state in FINAL_STATES else None,
        record.launch.env,
        record.launch.script,
        _encode(record if record.index is None else own_part(record)),
    )


def attempt_row(attempt: AttemptRecord) -> Row:
    number, _, index = attempt.job.partition(".")
    return (
        int(number),
        int(index) if index else WHOLE,
        attempt.user,
        attempt.queue,
        attempt.ended_at,
        _encode(attempt),
    )
