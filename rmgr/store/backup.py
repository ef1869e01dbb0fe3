"""The backup file, which is the same for every database.

After MAGIC comes one gzip stream, whose checksum shows damage. It holds frames of four bytes of length
and msgpack: a Header, then a table's name with some of its rows, again and again.
"""

from __future__ import annotations

import contextlib
import gzip
import time
import zlib
from collections.abc import Generator, Iterator
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from rmgr.model.errors import invalid
from rmgr.model.records import SECRET_CONFIG
from rmgr.store.database import Connection, Database, Row
from rmgr.store.schema import FORMAT_VERSION

T = TypeVar("T")
MAGIC = b"rmgr backup\n"
BACKUP_VERSION = 1
_MAX_FRAME_BYTES = 2**30
_GZIP = 16 + zlib.MAX_WBITS


class Table(NamedTuple):
    key: str
    columns: str
    rows_per_frame: int = 200


TABLES = {
    "records": Table("kind, key", "kind, key, body"),
    "blobs": Table("digest", "digest, body", 16),
    "jobs": Table(
        "number, element", "number, element, owner, queue, name, state, hosts, ended_at, env, script, body"
    ),
    "attempts": Table("id", "number, element, owner, queue, ended_at, body"),
}


class Header(Struct):
    format: int
    store_format: int = 0
    epoch: int = 0
    made_at: float = 0.0


def write_backup(database: Database) -> Generator[bytes, None, None]:
    """The file in pieces, all from one moment. Commits go on meanwhile."""
    packer = zlib.compressobj(1, wbits=_GZIP)

    def frame(content: object) -> bytes:
        body = msgspec.msgpack.encode(content)
        return packer.compress(len(body).to_bytes(4) + body)

    with contextlib.closing(database.connect()) as connection, connection.transaction(reading=True):
        epoch = connection.execute("SELECT epoch FROM leader")[0][0]
        yield MAGIC + frame(Header(BACKUP_VERSION, FORMAT_VERSION, epoch, time.time()))
        for name in TABLES:
            for rows in _pages(connection, name):
                if rows := list(filter(_is_kept, rows)) if name == "records" else rows:
                    yield frame((name, rows))
    yield packer.flush()


def _is_kept(record: Row) -> bool:
    """Unsent notices would be stale news by the time of a restore."""
    return record[0] != "notice" and tuple(record[:2]) != ("meta", SECRET_CONFIG)


def _pages(connection: Connection, name: str) -> Iterator[list[Row]]:
    key, columns, most = TABLES[name]
    width = key.count(",") + 1
    after: Row = ()
    while True:
        where = f"WHERE ({key}) > ({','.join('?' * width)})" if after else ""
        order = ", ".join(f"{name}.{column}" for column in key.split(", "))
        rows = connection.execute(
            f"SELECT {key}, {columns} FROM {name} {where} ORDER BY {order} LIMIT {most}", after
        )
        if not rows:
            return
        yield [row[width:] for row in rows]
        after = rows[-1][:width]


class BackupFile:
    """Opening one reads all of it, so that a bad file is refused before anything is changed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.header = self._decode(next(self._frames(), b""), Header)
        for what, found, known in (
            ("backup", self.header.format, BACKUP_VERSION),
            ("store", self.header.store_format, FORMAT_VERSION),
        ):
            if found > known:
                raise invalid(
                    f"{path} has {what} format {found}, and this rmgr reads up to {known}; upgrade it"
                )
        for _ in self.pages():
            pass

    def pages(self) -> Iterator[tuple[str, list[Row]]]:
        frames = self._frames()
        next(frames)
        for frame in frames:
            name, rows = self._decode(frame, tuple[str, list[Row]])
            if name not in TABLES or any(len(row) != TABLES[name].columns.count(",") + 1 for row in rows):
                raise invalid(f"{self.path} is damaged: it has rows that fit no table")
            yield name, rows

    def _decode(self, frame: bytes, kind: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(frame, type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise invalid(f"{self.path} is damaged or cut short: {error}") from None

    def _frames(self) -> Iterator[bytes]:
        try:
            with open(self.path, "rb") as file:
                if file.read(len(MAGIC)) != MAGIC:
                    raise invalid(f"{self.path} is not a file that rmgr backup wrote")
                with gzip.open(file) as stream:
                    while length := stream.read(4):
                        yield stream.read(min(int.from_bytes(length), _MAX_FRAME_BYTES))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise invalid(f"{self.path} is damaged or cut short: {error}") from None
        except OSError as error:
            raise invalid(f"cannot read {self.path}: {error.strerror}") from None
