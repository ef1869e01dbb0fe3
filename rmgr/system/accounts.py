"""Users and their groups. A directory service can hang, so look-ups run in a thread and are remembered.

None means that there is no such user. A look-up that fails, or gets no answer, raises LookupFailed.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import errno
import grp
import os
import pwd
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

_FRESH_SECONDS = 30.0
# Someone who was not found may be added a moment later, and a failure may pass.
_DOUBTFUL_SECONDS = 1.0
_ANSWER_SECONDS = 10.0
# Where there is an earlier answer to go by.
_REFRESH_SECONDS = 0.2
_MOST_REMEMBERED = 10_000
_THREADS = 16


class LookupFailed(OSError):
    def __init__(self, who: str | int, cause: str, number: int = errno.EIO) -> None:
        subject = f"the user id {who}" if isinstance(who, int) else f"the user {who}"
        super().__init__(number, f"{subject} cannot be looked up: {cause}")

    def __str__(self) -> str:
        return str(self.strerror)


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str
    shell: str
    group_ids: tuple[int, ...]
    groups: frozenset[str]
    # The name of each of `group_ids`, where it has one.
    group_names: tuple[str | None, ...] = ()

    def in_group(self, group: str | None) -> Account | None:
        """With that as its primary group, if it may choose it. Root may choose any."""
        # A process that is not root cannot change its children's group, so they have its own.
        if group is None or os.geteuid():
            return self
        for gid, name in zip(self.group_ids, self.group_names, strict=False):
            if group in (name, str(gid)):
                return self._replace(gid=gid)
        with contextlib.suppress(KeyError, ValueError):
            return None if self.uid else self._replace(gid=grp.getgrnam(group).gr_gid)
        return None


class _Socket(Protocol):
    def getsockopt(self, level: int, option: int, size: int, /) -> bytes: ...


def peer_uid(connection: _Socket) -> int:
    uid: int = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    return uid


@cache
def own_name() -> str:
    account = look_up(os.geteuid())
    assert account
    return account.name


def _confirm_absent(function: str, key: str | int) -> None:
    """Python raises KeyError for a failure too, so the C library is asked again for the cause."""
    # With no descriptor to spare the files cannot be read, and the next service says that it has no such entry.
    os.close(os.open(os.devnull, os.O_RDONLY))
    entry, strings, found = (ctypes.c_void_p * 16)(), ctypes.create_string_buffer(4096), ctypes.c_void_p()
    argument = ctypes.c_uint(key) if isinstance(key, int) else os.fsencode(key)
    size = ctypes.c_size_t(len(strings))
    number = getattr(ctypes.CDLL(None), function)(argument, entry, strings, size, ctypes.byref(found))
    if found or number == errno.ERANGE:
        number = errno.EAGAIN
    if number:
        raise OSError(number, os.strerror(number))


def _group_name(gid: int) -> str | None:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        # That is all that some services say of a group with no name.
        with contextlib.suppress(FileNotFoundError):
            _confirm_absent("getgrgid_r", gid)
        return None


def _by_number(who: str | int) -> Account:
    return Account(str(who), int(who), os.getegid(), "/", "/bin/sh", (), frozenset())


def look_up(who: str | int) -> Account | None:
    """A user id that has no name, as in many containers, goes by its number."""
    try:
        try:
            entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
        except ValueError:
            return None
        except KeyError:
            _confirm_absent("getpwuid_r" if isinstance(who, int) else "getpwnam_r", who)
            return _by_number(who) if isinstance(who, int) or who == str(os.geteuid()) else None
        ids = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
        names = tuple(map(_group_name, ids))
    except OSError as error:
        # sssd and nslcd give ENOENT while they are down.
        cause = "is not running" if error.errno == errno.ENOENT else f"failed ({error.strerror})"
        raise LookupFailed(who, f"the directory service {cause}", error.errno or errno.EIO) from None
    shell, groups = entry.pw_shell or "/bin/sh", frozenset(filter(None, names))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir, shell, ids, groups, names)


def _has_name(account: Account | None) -> bool:
    return account is not None and bool(account.group_ids)


@dataclass
class _Entry:
    asked_at: float
    answer: asyncio.Future[Account | None]
    # The last account with a name, which stands in while the directory service fails.
    earlier: Account | None

    def named(self) -> Account | None:
        account = self.answer.result() if self.answer.done() and not self.answer.exception() else None
        return account if _has_name(account) else None

    def is_fresh(self) -> bool:
        lifetime = _FRESH_SECONDS if self.named() else _DOUBTFUL_SECONDS
        return not self.answer.done() or time.monotonic() - self.asked_at <= lifetime


class Accounts:
    def __init__(self) -> None:
        self._known: dict[str | int, _Entry] = {}
        # Not the event loop's own threads, which resolve the masters' names.
        self._threads = ThreadPoolExecutor(_THREADS, "accounts")

    def remembered(self, who: str | int) -> Account | None:
        """What `get` would give without waiting, if that is an account with a name."""
        entry = self._known.get(who)
        return entry.named() if entry and entry.is_fresh() else None

    async def get(self, who: str | int) -> Account | None:
        entry = self._entry(who)
        if not entry.answer.done():
            patience = _REFRESH_SECONDS if entry.earlier else _ANSWER_SECONDS
            await asyncio.wait([entry.answer], timeout=max(entry.asked_at + patience - time.monotonic(), 0))
        if entry.earlier and (not entry.answer.done() or entry.answer.exception()):
            return entry.earlier
        if not entry.answer.done():
            raise LookupFailed(who, "the directory service does not answer", errno.ETIMEDOUT)
        account = entry.answer.result()
        if entry.earlier and account and not _has_name(account):
            # A service that is down says nothing, where a later one in nsswitch.conf has no such user.
            raise LookupFailed(who, f"it was {entry.earlier.name}, and now has no name")
        return account

    def _entry(self, who: str | int) -> _Entry:
        last = self._known.get(who)
        if last and last.is_fresh():
            return last
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        gone = last and not last.answer.exception() and last.answer.result() is None
        earlier = last.named() or last.earlier if last and not gone else None
        answer = asyncio.get_running_loop().run_in_executor(self._threads, look_up, who)
        # Or one that nobody waits for any more would be logged as a fault.
        answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        entry = self._known[who] = _Entry(time.monotonic(), answer, earlier)
        return entry

    async def groups(self, user: str) -> frozenset[str]:
        account = await self.get(user)
        return account.groups if account else frozenset()
