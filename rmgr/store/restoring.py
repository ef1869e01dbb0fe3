"""Putting a backup in a store. The cluster may have run on since it was made, so nothing in it is trusted
to be current: no job starts again until an admin says so, and no epoch or job id is used twice.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import msgspec

from rmgr.model.errors import Refusal
from rmgr.model.records import RESTORE_HOLDER, HostRecord, JobRecord
from rmgr.store import schema
from rmgr.store.backup import TABLES, BackupFile, Header
from rmgr.store.batch import Batch, job_row
from rmgr.store.database import Connection, Database, Row, insert_rows

# Both numbers grow with the time, faster than a cluster uses them, so that a second restore clears the
# first. An epoch must stay below 2**32, which this one does until 2091.
_EPOCH_ZERO, _EPOCHS_PER_SECOND, _EPOCHS_SKIPPED = 1_700_000_000, 2, 1_000_000
_IDS_SKIPPED, _IDS_PER_SECOND = 1_000_000, 100


class Restored(NamedTuple):
    epoch: int
    next_number: int
    # Jobs, arrays and elements that had no host in the backup, and those that had.
    held: int
    placed: int


def restore_backup(backup: BackupFile, database: Database, overwrite: bool, now: float) -> Restored:
    """In one transaction."""
    with contextlib.closing(database.connect(create=True)) as connection:
        if not database.claim(connection, alone=True):
            raise Refusal("conflict", f"a master is running on {database.name}; stop every master first")
        with connection.transaction():
            database.lock_schema(connection)
            epoch, next_number = _clear(database, connection, overwrite)
            schema.run_migrations(database, connection, 0)
            for name, rows in backup.pages():
                insert_rows(connection, f"INSERT INTO {name} ({TABLES[name].columns}) VALUES {{}}", rows)
            age = max(0.0, now - backup.header.made_at)
            epoch = max(epoch + 1, _fresh_epoch(backup.header, now))
            next_number = max(
                next_number, _next_number(connection) + _IDS_SKIPPED + int(age * _IDS_PER_SECOND)
            )
            connection.execute("UPDATE leader SET epoch = ?", (epoch,))
            jobs, placed = _distrust_jobs(connection)
            counter = ("meta", "next_number", msgspec.msgpack.encode(next_number))
            Batch(jobs, [], [], [counter, *_distrust_hosts(connection, next_number)], []).write(connection)
    return Restored(epoch, next_number, len(jobs) - placed, placed)


def _fresh_epoch(header: Header, now: float) -> int:
    by_clock = int((now - _EPOCH_ZERO) * _EPOCHS_PER_SECOND)
    clock_is_behind = now < header.made_at or by_clock <= header.epoch
    return max(by_clock, header.epoch + _EPOCHS_SKIPPED) if clock_is_behind else by_clock


def _next_number(connection: Connection) -> int:
    rows = connection.execute("SELECT body FROM records WHERE kind = 'meta' AND key = 'next_number'")
    with contextlib.suppress(msgspec.DecodeError, TypeError, IndexError):
        return msgspec.msgpack.decode(rows[0][0], type=int)
    return int(connection.execute("SELECT coalesce(max(number), 0) + 1 FROM jobs")[0][0])


def _clear(database: Database, connection: Connection, overwrite: bool) -> tuple[int, int]:
    """Returns the epoch and the next job id of what was there."""
    ours = database.tables(connection) & schema.TABLE_NAMES
    if not ours:
        return 0, 1
    if "format" not in ours:
        raise Refusal(
            "conflict", f"{database.name} has tables that are not rmgr's: {', '.join(sorted(ours))}"
        )
    if not overwrite:
        raise Refusal("conflict", f"{database.name} already holds a cluster; --force replaces it")
    epochs = connection.execute("SELECT epoch FROM leader") if "leader" in ours else []
    next_number = _next_number(connection) if {"records", "jobs"} <= ours else 1
    for table in ours:
        connection.execute(f"DROP TABLE {table}")
    return epochs[0][0] if epochs else 0, next_number


def _distrust_hosts(connection: Connection, next_number: int) -> list[Row]:
    rows: list[Row] = []
    for key, body in connection.execute("SELECT key, body FROM records WHERE kind = 'host'"):
        with contextlib.suppress(msgspec.DecodeError, ValueError, TypeError):
            record = msgspec.msgpack.decode(body, type=HostRecord)
            record.restored_below = next_number
            rows.append(("host", key, msgspec.msgpack.encode(record)))
    return rows


def _distrust_jobs(connection: Connection) -> tuple[list[Row], int]:
    rows, placed = [], 0
    for (body,) in connection.execute("SELECT body FROM jobs WHERE ended_at IS NULL"):
        try:
            record = msgspec.msgpack.decode(body, type=JobRecord)
        except (msgspec.DecodeError, ValueError, TypeError):
            # The master will name it, and pass it over.
            continue
        # Its user may have lifted their own hold since. On a job that has hosts, this one takes effect if
        # the job is ever put back in line.
        record.held_by = RESTORE_HOLDER
        for part in record.parts:
            if part.stage in ("booked", "sent"):
                # It may have run and been forgotten. A running part is looked for, and never started.
                part.stage = "running"
        placed += bool(record.parts)
        rows.append(job_row(record))
    return rows, placed
