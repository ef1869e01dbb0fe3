"""What both daemons do to start: claim a directory, log, and say that they are ready."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket
import stat
import sys
import time
from collections.abc import Callable
from typing import Any

from rmgr.model.clock import Now
from rmgr.model.errors import Refusal
from rmgr.system.accounts import LookupFailed, own_name
from rmgr.system.heap import reuse_large_buffers
from rmgr.system.sockets import SOCKET_NAME, ShortPath

_JOURNAL_PRIORITY = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


class DirectoryInUse(Refusal):
    pass


def claim_directory(directory: str) -> int:
    """Makes it, and holds its lock for as long as the returned descriptor is open.

    Anyone may pass through it to the socket. All that the daemon writes from here on is its own alone.
    """
    try:
        own_name()
    except LookupFailed as failure:
        raise Refusal("conflict", str(failure)) from None
    try:
        os.umask(0o022)
        os.makedirs(directory, 0o711, exist_ok=True)
        os.umask(0o077)
        status = os.stat(directory)
        if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
            raise Refusal(
                "forbidden", f"{directory} must belong to the daemon's user and be writable by no other"
            )
        os.chmod(directory, (stat.S_IMODE(status.st_mode) | 0o011) & ~stat.S_IWGRP)
        lock = os.open(os.path.join(directory, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise Refusal("invalid", f"cannot use the directory {directory}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(lock, 32).decode(errors="replace").strip()
        os.close(lock)
        raise DirectoryInUse(
            "conflict", f"{directory} is in use by another daemon (process {holder})"
        ) from None
    except OSError as error:
        os.close(lock)
        raise Refusal(
            "conflict",
            f"cannot use the directory {directory}: its file system gives no locks ({error.strerror}), "
            "as NFS may not; name a directory on a local disk with --dir",
        ) from None
    with contextlib.suppress(OSError):
        os.ftruncate(lock, 0)
        os.write(lock, f"{os.getpid()}\n".encode())
    return lock


def listen_locally(directory: str, name: str = SOCKET_NAME, mode: int = 0o666) -> socket.socket:
    path = os.path.join(directory, name)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    with ShortPath(directory, name) as address:
        listener.bind(address)
    os.chmod(path, mode)
    listener.listen(1024)
    return listener


def write_durably(path: str, data: bytes, mode: int = 0o600) -> None:
    """After any crash the file is whole: the old one or the new."""
    with open(path + ".new", "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(path + ".new", path)
    directory = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def _printable(text: str) -> str:
    """With escapes for all that could end a line, drive a terminal, or hide or turn round the text."""
    return (
        text
        if text.isprintable()
        else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    )


class _Formatter(logging.Formatter):
    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label
        error = os.fstat(2)
        self._to_journal = os.environ.get("JOURNAL_STREAM") == f"{error.st_dev}:{error.st_ino}"

    def formatException(self, ei: Any) -> str:
        # An error may quote a user too. Indented, no line of it passes for one of the log's own.
        return "\n".join(f"  {_printable(line)}" for line in super().formatException(ei).split("\n"))

    def formatMessage(self, record: logging.LogRecord) -> str:
        # Messages quote users, who must not be able to forge a line or reach a terminal.
        message = _printable(record.message)
        if self._to_journal:
            return f"<{_JOURNAL_PRIORITY.get(record.levelname, 6)}>{message}"
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(record.created))} {self._label}: {level}{message}"


def become_daemon(role: str, label: str) -> None:
    """The process's name is how agents tell rmgr's own CPU use from people's."""
    reuse_large_buffers()
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(label))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as comm:
        comm.write(f"rmgr-{role}")


def allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def stop_on_signals(reload: Callable[[], object]) -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGHUP, reload)
    return stop


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(
                message.encode(), socket.MSG_DONTWAIT, address.replace("@", "\0", address[0] == "@")
            )


def tell_systemd_started() -> None:
    """The watchdog is fed from the event loop, so a loop that hangs is noticed."""
    notify_systemd("READY=1")
    if (microseconds := os.environ.get("WATCHDOG_USEC", "")).isdigit():

        def feed() -> None:
            notify_systemd("WATCHDOG=1")
            asyncio.get_running_loop().call_later(int(microseconds) / 3e6, feed)

        feed()


def say(text: str) -> None:
    """On stdout, which nobody need be reading."""
    with contextlib.suppress(OSError):
        os.write(1, os.fsencode(text + "\n"))


class Throttle:
    """Lets each message through once in a while, so that a flood does not fill the log."""

    def __init__(self, seconds: float = 60.0, most: int = 100) -> None:
        self._seconds, self._most = seconds, most
        self._seen: set[str] = set()
        self._since = 0.0

    def allows(self, key: str) -> bool:
        if time.monotonic() - self._since > self._seconds:
            self._seen, self._since = set(), time.monotonic()
        if key in self._seen or len(self._seen) >= self._most:
            return False
        self._seen.add(key)
        return True


def system_now() -> Now:
    return Now(time.monotonic(), time.time())
