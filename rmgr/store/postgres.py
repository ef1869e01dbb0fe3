"""PostgreSQL, which several masters may share. Only this module imports psycopg."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import psycopg
from psycopg.conninfo import conninfo_to_dict

from rmgr.store.database import Connection, Row, StoreError, UnusableStore

# The URL may override these. They bound the wait for a server that has vanished.
_CONNECTION_DEFAULTS = {
    "application_name": "rmgr",
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}
_SESSION_SETTINGS = {
    "default_transaction_isolation": "read committed",
    "standard_conforming_strings": "on",
    "lock_timeout": "2s",
    # These make the server let go of what a frozen or vanished master holds.
    "idle_in_transaction_session_timeout": "30s",
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "2",
    "tcp_keepalives_count": "5",
}
# A site may set these for all of its databases. A master's sessions rest for hours, and it takes long to load or back
# up a large store. Older servers lack some of them.
_NO_TIMEOUTS = (
    "SELECT set_config(name, '0', false) FROM pg_settings "
    "WHERE name IN ('idle_session_timeout', 'statement_timeout', 'transaction_timeout')"
)
# An advisory lock's second key, so that clusters in different schemas do not meet.
_SCHEMA = "(SELECT oid::int FROM pg_namespace WHERE nspname = current_schema())"
_MIGRATING, _IN_USE = 0x726D6701, 0x726D6702


class Postgres:
    shared = True

    def __init__(self, url: str) -> None:
        before, at, after = url.partition("://")[2].partition("@")
        try:
            # libpq would take a piece of such a password for the host, and quote it in its errors.
            if at and ("@" in after or "/" in before):
                raise ValueError
            given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
        except (psycopg.Error, ValueError):
            raise UnusableStore(
                "cluster.store is not a URL like postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE; "
                "inside a part, write @ as %40, / as %2F and % as %25"
            ) from None
        self._parameters = _CONNECTION_DEFAULTS | given | {"client_encoding": "UTF8"}
        user, port = given.get("user"), given.get("port")
        server = f"{f'{user}@' if user else ''}{given.get('host', '')}{f':{port}' if port else ''}"
        self.name = f"postgresql://{server}/{given.get('dbname', '')}"
        self.types = {
            "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
            "bytes": "BYTEA",
            "for_share": "FOR SHARE",
            "body_holds": "position(? in body) > 0",
        }

    def connect(self, create: bool = False) -> Connection:
        connection = _Connection(self.name, psycopg.conninfo.make_conninfo("", **self._parameters))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.execute(_NO_TIMEOUTS)
            settings = ", ".join(["set_config(?, ?, false)"] * len(_SESSION_SETTINGS))
            encoding, syncing, *_ = connection.execute(
                f"SELECT current_setting('server_encoding'), current_setting('synchronous_commit'), {settings}",
                list(itertools.chain(*_SESSION_SETTINGS.items())),
            )[0]
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise UnusableStore(f"{self.name} has the encoding {encoding}; create it with UTF8")
            if syncing == "off":
                connection.execute("SET synchronous_commit = on")
            on_failure.pop_all()
        return connection

    def tables(self, connection: Connection) -> set[str]:
        sql = "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()"
        return {name for (name,) in connection.execute(sql)}

    def lock_schema(self, connection: Connection) -> None:
        connection.execute("SET LOCAL lock_timeout = '60s'")
        connection.execute(f"SELECT pg_advisory_xact_lock({_MIGRATING}, {_SCHEMA})")

    def claim(self, connection: Connection, alone: bool) -> bool:
        function = "pg_try_advisory_lock" if alone else "pg_try_advisory_lock_shared"
        return connection.execute(f"SELECT {function}({_IN_USE}, {_SCHEMA})")[0][0] is not False


@lru_cache(maxsize=256)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


class _Connection:
    def __init__(self, name: str, conninfo: str) -> None:
        self._name = name
        try:
            self._connection = psycopg.connect(conninfo, autocommit=True, cursor_factory=psycopg.RawCursor)
        except (psycopg.Error, UnicodeError) as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> StoreError:
        cause = " ".join(str(error).partition("\n")[0].split())
        if isinstance(error, psycopg.errors.DataCorrupted | psycopg.errors.IndexCorrupted):
            return UnusableStore(f"{self._name} is damaged ({cause}); it has been left as it is")
        return StoreError(f"{self._name}: {cause}")

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        # PostgreSQL's text cannot hold a NUL. Text columns only serve searches, which get the same stand-in.
        values = [each.replace("\0", "\ufffd") if isinstance(each, str) else each for each in parameters]
        try:
            cursor = self._connection.execute(_numbered(sql), values or None, binary=True)
            return cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.Error as error:
            raise self._failure(error) from None

    def change(self, sql: str, parameters: Sequence[object] = ()) -> int:
        return len(self.execute(f"{sql} RETURNING 1", parameters))

    @contextlib.contextmanager
    def transaction(self, reading: bool = False) -> Iterator[None]:
        self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" if reading else "BEGIN")
        try:
            yield
        except BaseException:
            with contextlib.suppress(StoreError):
                self.execute("ROLLBACK")
            raise
        self.execute("COMMIT")

    def close(self) -> None:
        self._connection.close()
