"""Each attempt's private temporary directory.

It lies in the host's own, and belongs to the job's user, who may remove it or put anything in its place. Its name
says which agent made it, so that one whose journal was lost in a crash is still removed.
"""

from __future__ import annotations

import logging
import os
import re
import secrets
import subprocess
import zlib
from collections.abc import Container
from functools import cached_property

from rmgr.system.accounts import Account
from rmgr_agent.jobs.files import is_open_to_all

_ANY_JOBS = re.compile(r"/rmgr-[0-9a-f]{8}-[0-9.]+-[0-9]+-[0-9a-f]{8}(/|$)")
# rm follows no link and minds no depth, and takes its time outside the agent.
_REMOVE = 'exec rm -rf --one-file-system --preserve-root=all -- "$@"'
# Only root can empty a directory that a job has made read-only.
_UNLOCK = r'find "$@" -xdev -type d ! -perm -u=rwx -exec chmod u+rwx {} \; ; '
_MOST_REMOVERS, _MOST_PATHS = 4, 500
log = logging.getLogger(__name__)


def is_another_jobs(path: str, own: str | None) -> bool:
    """Such a directory goes when that job ends, and may be on another host."""
    return bool(_ANY_JOBS.search(path)) and not (own and f"{path}/".startswith(f"{own}/"))


class TmpDirs:
    def __init__(self, agent_directory: str, host: str) -> None:
        self._prefix = f"rmgr-{zlib.crc32(os.fsencode(f'{host}:{agent_directory}')):08x}-"
        self._doomed: list[str] = []
        self._removers: list[subprocess.Popen[bytes]] = []

    @cached_property
    def _place(self) -> str:
        named = os.environ.get("TMPDIR", "")
        usable = os.path.isabs(named) and os.path.isdir(named) and os.access(named, os.W_OK)
        return os.path.normpath(named) if usable and (os.geteuid() or is_open_to_all(named)) else "/tmp"

    def choose(self, attempt: str) -> str:
        return f"{self._place}/{self._prefix}{attempt}-{secrets.token_hex(4)}"

    def make(self, path: str, account: Account) -> bool:
        """A job that cannot have one still runs."""
        try:
            try:
                os.mkdir(path, 0o700)
            except FileExistsError:
                return os.lstat(path).st_uid == account.uid
            if os.geteuid() == 0:
                os.chown(path, account.uid, account.gid, follow_symlinks=False)
        except OSError as error:
            log.warning("cannot make the temporary directory %s: %s", path, error.strerror)
            return False
        return True

    def remove(self, path: str) -> None:
        """Its name is gone at once, and its content soon."""
        try:
            os.rmdir(path)
        except FileNotFoundError:
            return
        except OSError:
            try:
                os.rename(path, path + ".old")
                self._doomed.append(path + ".old")
            except OSError:
                self._doomed.append(path)
            if not self._removers:
                self.tick()

    def sweep(self, in_use: Container[str | None]) -> None:
        """Removes what an earlier agent has left."""
        try:
            paths = [
                f"{self._place}/{name}" for name in os.listdir(self._place) if name.startswith(self._prefix)
            ]
        except OSError as error:
            log.warning("cannot look for old temporary directories in %s: %s", self._place, error.strerror)
            return
        self._doomed += [path for path in paths if path not in in_use]
        self.tick()

    def tick(self) -> None:
        self._removers = [remover for remover in self._removers if remover.poll() is None]
        if self._doomed and len(self._removers) < _MOST_REMOVERS:
            script = _UNLOCK + _REMOVE if os.geteuid() else _REMOVE
            try:
                remover = subprocess.Popen(
                    ["/bin/sh", "-c", script, "sh", *self._doomed[:_MOST_PATHS]],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            except OSError:
                return
            self._removers.append(remover)
            del self._doomed[:_MOST_PATHS]
