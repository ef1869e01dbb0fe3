"""Where a daemon's local socket is, and how to name it however long its directory's path."""

from __future__ import annotations

import os

SOCKET_NAME = "rmgr.sock"
# The name in every master's certificate for those who pin the CA rather than an address.
MASTER_TLS_NAME = "master.rmgr.invalid"
SYSTEM_MASTER_DIR = "/var/lib/rmgr-master"
SYSTEM_AGENT_DIR = "/var/lib/rmgr-agent"


def personal_dir() -> str:
    """The default directory of `rmgr up`."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "rmgr")


def implied_dirs() -> list[str]:
    """The directories in which a client looks for a socket when its environment names no cluster."""
    return [SYSTEM_MASTER_DIR, SYSTEM_AGENT_DIR, personal_dir()]


class ShortPath:
    """A path to a socket that fits a socket address, good inside the `with` block."""

    def __init__(self, directory: str, name: str = SOCKET_NAME) -> None:
        self._directory = directory
        self._name = name
        self._fd: int | None = None

    def __enter__(self) -> str:
        path = os.path.join(self._directory, self._name)
        if len(os.fsencode(path)) < 100:
            return path
        self._fd = os.open(self._directory, os.O_PATH | os.O_DIRECTORY)
        return f"/proc/self/fd/{self._fd}/{self._name}"

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            os.close(self._fd)


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
