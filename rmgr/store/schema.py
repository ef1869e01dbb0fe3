"""The tables, as the migrations that build them. A format's version is the number of migrations run."""

from __future__ import annotations

from rmgr.store.database import Connection, Database, UnusableStore

# `element` is an array index, or this for a job or an array itself.
WHOLE = -1

# Bodies are the msgpack of rmgr.model.records. The other columns only serve searches.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE format (version INTEGER NOT NULL)",
        "INSERT INTO format VALUES (0)",
        "CREATE TABLE leader (epoch BIGINT NOT NULL)",
        "INSERT INTO leader (epoch) VALUES (0)",
        "CREATE TABLE records (kind TEXT NOT NULL, key TEXT NOT NULL, body {bytes} NOT NULL, PRIMARY KEY (kind, key))",
        "CREATE TABLE blobs (digest TEXT PRIMARY KEY, body {bytes} NOT NULL)",
        """CREATE TABLE jobs (
            number BIGINT NOT NULL, element BIGINT NOT NULL, owner TEXT NOT NULL, queue TEXT NOT NULL,
            name TEXT NOT NULL, state TEXT NOT NULL, hosts TEXT NOT NULL, ended_at DOUBLE PRECISION,
            env TEXT, script TEXT, body {bytes} NOT NULL, PRIMARY KEY (number, element))""",
        "CREATE INDEX unfinished_jobs ON jobs (number, element) WHERE ended_at IS NULL",
        "CREATE INDEX finished_jobs ON jobs (ended_at) WHERE ended_at IS NOT NULL AND element = -1",
        """CREATE TABLE attempts (
            id {serial}, number BIGINT NOT NULL, element BIGINT NOT NULL, owner TEXT NOT NULL,
            queue TEXT NOT NULL, ended_at DOUBLE PRECISION NOT NULL, body {bytes} NOT NULL)""",
        "CREATE INDEX attempts_by_end ON attempts (ended_at, id)",
        "CREATE INDEX attempts_by_job ON attempts (number, element)",
    ),
)
FORMAT_VERSION = len(MIGRATIONS)


def migrate(database: Database, connection: Connection, must_exist: bool) -> None:
    with connection.transaction():
        tables = database.tables(connection)
        if "format" not in tables and (must_exist or not tables.isdisjoint(("jobs", "records"))):
            raise UnusableStore(
                f"{database.name} is missing, empty or not rmgr's, though a cluster has run here; "
                "restore it from a backup, or start afresh in another directory"
            )
        version = connection.execute("SELECT version FROM format")[0][0] if "format" in tables else 0
        if version > FORMAT_VERSION:
            raise UnusableStore(
                f"{database.name} has store format {version}, and this rmgr reads up to {FORMAT_VERSION}; upgrade it"
            )
        for statements in MIGRATIONS[version:]:
            for statement in statements:
                connection.execute(statement.format(**database.types))
        if version < FORMAT_VERSION:
            connection.execute("UPDATE format SET version = ?", (FORMAT_VERSION,))
