"""What masters that share a PostgreSQL store know of each other: the lease, and their addresses.

Each step is one statement, so a master that freezes between two holds no lock. No time is stored with the
lease: its `beat` rises with every change, and each master times the beats on its own clock.
"""

from __future__ import annotations

from typing import NamedTuple

from rmgr.store.database import Connection, Database, StoreError
from rmgr.store.schema import stored_format

FORGET_MASTERS_AFTER_SECONDS = 7 * 86400
_NOW = "extract(epoch FROM now())"


class MasterRow(NamedTuple):
    """Where agents and clients find a master."""

    agents: str
    url: str


class LeaseRow(NamedTuple):
    # Empty while it is free.
    holder: str
    url: str
    beat: int


class LeaseTable:
    """One connection, which also marks the store as in use. After a StoreError, close it."""

    def __init__(self, database: Database) -> None:
        self._connection = database.connect()
        self._execute = self._connection.execute
        try:
            if not database.claim(self._connection, alone=False):
                raise StoreError(f"{database.name} is being restored")
            stored_format(database, self._connection, must_exist=True)
        except StoreError:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def read(self) -> LeaseRow:
        return LeaseRow(*self._execute("SELECT holder, url, beat FROM lease")[0])

    def take(self, seen: LeaseRow, holder: str, url: str) -> bool:
        """Only if nothing has happened to it since it was seen."""
        sql = "UPDATE lease SET holder = ?, url = ?, beat = beat + 1 WHERE beat = ? RETURNING 1"
        return bool(self._execute(sql, (holder, url, seen.beat)))

    def renew(self, holder: str) -> bool:
        # Unsynced, so that a slow disk unseats nobody. A crash that loses a beat also breaks every
        # connection, and each standby then starts its count again.
        unsynced = "set_config('synchronous_commit', 'off', true)"
        sql = f"UPDATE lease SET beat = beat + 1 WHERE holder = ? RETURNING {unsynced}"
        return bool(self._execute(sql, (holder,)))

    def release(self, holder: str) -> None:
        self._execute("UPDATE lease SET holder = '', url = '', beat = beat + 1 WHERE holder = ?", (holder,))

    def enrol(self, row: MasterRow) -> None:
        update = "UPDATE SET url = excluded.url, seen_at = excluded.seen_at"
        self._execute(f"INSERT INTO masters VALUES (?, ?, {_NOW}) ON CONFLICT (agents) DO {update}", row)
        self._execute(f"DELETE FROM masters WHERE seen_at < {_NOW} - {FORGET_MASTERS_AFTER_SECONDS}")

    def rows(self) -> tuple[MasterRow, ...]:
        return tuple(
            MasterRow(*row) for row in self._execute("SELECT agents, url FROM masters ORDER BY agents")
        )


def raise_epoch_as_holder(connection: Connection, holder: str) -> int | None:
    """None if the lease has passed on. A predecessor that is inside a commit is cut off, not waited for."""
    holds = "(SELECT holder FROM lease) = ?"
    connection.execute(
        f"""SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE relation = 'leader'::regclass AND mode IN ('RowShareLock', 'RowExclusiveLock')
        AND datname = current_database() AND usename = session_user AND pid <> pg_backend_pid() AND {holds}""",
        (holder,),
    )
    rows = connection.execute(f"UPDATE leader SET epoch = epoch + 1 WHERE {holds} RETURNING epoch", (holder,))
    return rows[0][0] if rows else None
