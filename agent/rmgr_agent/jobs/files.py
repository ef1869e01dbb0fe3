"""The files that jobs read: scripts, host files and the MPI launcher. Users can read them, and write none."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import stat
import sys
import tempfile
from hashlib import blake2b


class JobFiles:
    def __init__(self, agent_directory: str) -> None:
        self.agent_directory = agent_directory
        self._link = os.path.join(agent_directory, "files")
        self._private = os.geteuid() == 0 and not _open_to_all(agent_directory)
        self._directory: str | None = None

    def _home(self) -> str:
        """In the temporary directory, where other users could not reach the agent's."""
        if self._directory and os.path.isdir(self._directory):
            return self._directory
        directory = os.path.realpath(self._link)
        if not (os.path.isdir(directory) and os.stat(directory).st_uid == os.geteuid()):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._link)
            if self._private:
                os.symlink(tempfile.mkdtemp(prefix="rmgr-files-"), self._link)
            else:
                os.mkdir(self._link)
            directory = os.path.realpath(self._link)
            os.chmod(directory, 0o711)
        self._directory = directory
        return directory

    def put(self, name: str, content: bytes, mode: int, owner: int | None = None) -> str:
        path = os.path.join(self._home(), name)
        if not os.path.exists(path):
            with open(path + ".new", "wb") as file:
                file.write(content)
                if owner is not None and os.geteuid() == 0:
                    os.fchown(file.fileno(), owner, -1)
                os.fchmod(file.fileno(), mode)
            os.rename(path + ".new", path)
        return path

    def shared(self, kind: str, content: bytes, mode: int = 0o444) -> str:
        """For the few contents that many jobs have. It stays."""
        return self.put(f"{kind}-{blake2b(content, digest_size=6).hexdigest()}", content, mode)

    def launcher(self) -> str:
        """`rmgr exec` as one program, which is all that MPICH can be given."""
        return self.shared(
            "exec", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -m rmgr exec "$@"\n'.encode(), 0o555
        )

    def remove_all(self) -> None:
        """When no attempt is left."""
        if os.path.lexists(self._link):
            shutil.rmtree(self._home(), ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(self._link)


def _open_to_all(directory: str) -> bool:
    path = os.path.realpath(directory)
    while os.stat(path).st_mode & stat.S_IXOTH:
        if path == "/":
            return True
        path = os.path.dirname(path)
    return False
