"""The tables, as the migrations that build them. The first makes the oldest format that was released."""

from __future__ import annotations

from rmgr.store.database import Connection, Database, UnusableStore, missing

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
        "CREATE TABLE lease (holder TEXT NOT NULL, url TEXT NOT NULL, beat BIGINT NOT NULL)",
        "INSERT INTO lease VALUES ('', '', 0)",
        "CREATE TABLE masters (agents TEXT PRIMARY KEY, url TEXT NOT NULL, seen_at DOUBLE PRECISION NOT NULL)",
    ),
    # The tables stay, but an older master would misread them: an element's row leaves out what its array's
    # has, and how a job ended is kept once, as an "outcome", and not in each job that waits for it.
    ("CREATE INDEX jobs_by_owner ON jobs (owner, ended_at, number) WHERE element = -1",),
)
OLDEST_FORMAT = 2
FORMAT_VERSION = OLDEST_FORMAT + len(MIGRATIONS) - 1
TABLE_NAMES = frozenset(
    sql.split()[2] for statements in MIGRATIONS for sql in statements if sql.startswith("CREATE TABLE")
)


def stored_format(database: Database, connection: Connection, must_exist: bool) -> int:
    """0 for a database that has no store yet."""
    tables = database.tables(connection)
    rows = connection.execute("SELECT version FROM format") if "format" in tables else []
    if not rows and must_exist:
        raise missing(database.name)
    if not rows and (clashes := sorted(tables & TABLE_NAMES)):
        raise UnusableStore(f"{database.name} has tables that are not rmgr's: {', '.join(clashes)}")
    version: int = rows[0][0] if rows else 0
    if version > FORMAT_VERSION:
        raise UnusableStore(
            f"{database.name} has store format {version}, and this rmgr reads up to {FORMAT_VERSION}; upgrade it"
        )
    if 0 < version < OLDEST_FORMAT:
        raise UnusableStore(f"{database.name} has store format {version}, which no release of rmgr wrote")
    return version


def migrate(database: Database, connection: Connection, must_exist: bool) -> None:
    if stored_format(database, connection, must_exist) == FORMAT_VERSION:
        return
    with connection.transaction():
        database.lock_schema(connection)
        version = stored_format(database, connection, must_exist)
        if 0 < version < FORMAT_VERSION:
            # An older master that is leading must write nothing into the new format.
            connection.execute("UPDATE leader SET epoch = epoch + 1")
        run_migrations(database, connection, version)


def run_migrations(database: Database, connection: Connection, version: int) -> None:
    for statements in MIGRATIONS[version - OLDEST_FORMAT + 1 if version else 0 :]:
        for statement in statements:
            connection.execute(statement.format(**database.types))
    connection.execute("UPDATE format SET version = ?", (FORMAT_VERSION,))
