"""Who is logged in, by utmp and by logind."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from rmgr_agent.load.census import belongs_to_job, in_multiplexer
from rmgr_agent.load.procfs import names_in, read, uptime

_USER_PROCESS = 7
# Type, pid, line and user. The rest of a record is longer where glibc never had a 32-bit twin to match.
_UTMP_HEAD = struct.Struct("hi32s4x32s")
UTMP_RECORD_BYTES = 400 if os.uname().machine in ("aarch64", "s390x", "loongarch64") else 384
# A login that died without a word leaves the files as they were.
_REREAD_SECONDS = 10.0


class Login(NamedTuple):
    user: str
    # The terminal's name below /dev, if there is one.
    line: str | None
    # logind's id of a graphical session that is on the machine's own screen now.
    desktop: str | None = None


class Logins:
    def __init__(self, run: str = "/run") -> None:
        self._utmp = f"{run}/utmp"
        self._sessions = f"{run}/systemd/sessions"
        self._seats = f"{run}/systemd/seats"
        self._stamps: list[tuple[int, int] | None] = []
        self._read_at = 0.0
        self.has_utmp = self.has_logind = False
        self.current: list[Login] = []

    def refresh(self) -> None:
        stamps = [_stamp(self._utmp), _stamp(self._sessions)]
        if stamps == self._stamps and uptime() - self._read_at < _REREAD_SECONDS:
            return
        self._stamps, self._read_at = stamps, uptime()
        records = read(self._utmp, whole=True)
        sessions = [name for name in names_in(self._sessions) if name.isalnum()]
        self.has_utmp = bool(records)
        # Installing systemd makes the directories; only a running logind fills them.
        self.has_logind = bool(sessions or names_in(self._seats))
        self.current = [*_from_utmp(records), *filter(None, map(self._from_logind, sessions))]

    def describe(self) -> dict[str, str]:
        return {
            "utmp": "yes" if self.has_utmp else f"no: {self._utmp} is missing, empty or unreadable",
            "logind": "yes" if self.has_logind else "no: logind is not running",
        }

    def _from_logind(self, session: str) -> Login | None:
        fields = dict(re.findall("(?m)^([A-Z_]+)=(.*)", os.fsdecode(read(f"{self._sessions}/{session}"))))
        if fields.get("CLASS") not in ("user", "user-early", "user-light", "user-early-light"):
            return None
        leader = fields.get("LEADER", "")
        if fields.get("STATE") == "closing" or (leader.isdigit() and belongs_to_job(int(leader))):
            return None
        on_screen = (
            fields.get("TYPE") in ("x11", "wayland", "mir")
            and fields.get("STATE") == "active"
            and "SEAT" in fields
        )
        user = fields.get("USER") or fields.get("UID", session)
        return Login(user, _terminal(fields.get("TTY", "")), session if on_screen else None)


def _from_utmp(records: bytes) -> Iterator[Login]:
    for offset in range(0, len(records) - UTMP_RECORD_BYTES + 1, UTMP_RECORD_BYTES):
        kind, pid, *texts = _UTMP_HEAD.unpack_from(records, offset)
        if kind == _USER_PROCESS and _is_alive(pid) and not belongs_to_job(pid) and not in_multiplexer(pid):
            line, user = (os.fsdecode(text.partition(b"\0")[0]) for text in texts)
            yield Login(user, _terminal(line))


def _is_alive(pid: int) -> bool:
    try:
        # Unlike /proc, this sees other users' processes under hidepid.
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return pid > 0


def _terminal(line: str) -> str | None:
    return line if re.fullmatch("(pts/|tty[A-Za-z]*|hvc)[0-9]+|console", line) else None


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
