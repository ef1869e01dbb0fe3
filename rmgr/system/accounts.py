"""Users and their groups. A directory service can hang, so look-ups run in a thread and are remembered."""

from __future__ import annotations

import asyncio
import contextlib
import grp
import os
import pwd
import socket
import struct
import time
from typing import NamedTuple, Protocol

_FRESH_SECONDS = 30.0
_MOST_REMEMBERED = 10_000


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str
    shell: str
    group_ids: tuple[int, ...]
    groups: frozenset[str]


class _Socket(Protocol):
    def getsockopt(self, level: int, option: int, size: int, /) -> bytes: ...


def peer_uid(connection: _Socket) -> int:
    uid: int = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    return uid


def own_name() -> str:
    account = look_up(os.geteuid())
    assert account
    return account.name


def look_up(who: str | int) -> Account | None:
    """A user id that has no name, as in many containers, goes by its number."""
    try:
        entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
    except (KeyError, ValueError):
        if isinstance(who, int) or who == str(os.geteuid()):
            return Account(str(who), int(who), os.getegid(), "/", "/bin/sh", (), frozenset())
        return None
    ids = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    names = set()
    for gid in ids:
        with contextlib.suppress(KeyError):
            names.add(grp.getgrgid(gid).gr_name)
    shell = entry.pw_shell or "/bin/sh"
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir, shell, ids, frozenset(names))


class Accounts:
    def __init__(self) -> None:
        self._known: dict[str | int, tuple[float, asyncio.Future[Account | None]]] = {}

    def remembered(self, who: str | int) -> Account | None:
        """What `get` would give without waiting, if that is an account."""
        asked_at, answer = self._known.get(who, (0.0, None))
        fresh = answer and answer.done() and time.monotonic() - asked_at <= _FRESH_SECONDS and _found(answer)
        return answer.result() if answer and fresh else None

    async def get(self, who: str | int) -> Account | None:
        asked_at, answer = self._known.get(who, (0.0, None))
        age = time.monotonic() - asked_at
        # Someone who was not found may have been added a moment later.
        if answer is None or (answer.done() and age > (_FRESH_SECONDS if _found(answer) else 1.0)):
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            answer = asyncio.get_running_loop().run_in_executor(None, look_up, who)
            self._known[who] = (time.monotonic(), answer)
        return answer.result() if answer.done() else await asyncio.shield(answer)

    async def groups(self, user: str) -> frozenset[str]:
        account = await self.get(user)
        return account.groups if account else frozenset()


def _found(answer: asyncio.Future[Account | None]) -> bool:
    return answer.exception() is None and answer.result() is not None
