"""What happens between the fork and the job's first instruction.

Root does nothing on a user's word: the child joins its cgroup, drops its groups, gid and uid, and only
then takes the job's directory, files and environment.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import signal
import stat
import struct
import termios
from typing import NoReturn

from rmgr_agent.keeper import cgroups
from rmgr_agent.keeper.channel import Line, encode_line

_libc = ctypes.PyDLL(None, use_errno=True)
_syscall, _prctl = _libc.syscall, _libc.prctl
_CLONE3, _CLONE_INTO_CGROUP = ctypes.c_long(435), 0x200000000
_SET_NAME, _SET_CHILD_SUBREAPER = 15, 36
_RESTORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD)


class CannotStart(Exception):
    def __init__(self, what: str, error: OSError, fault: bool = False) -> None:
        super().__init__(f"{what}: {error.strerror}")
        # The host's fault rather than the job's.
        self.fault = fault


def become_subreaper(name: bytes) -> None:
    _prctl(_SET_NAME, name, 0, 0, 0)
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def fork_into(cgroup: str) -> int | None:
    """Moving a process into a cgroup can wait milliseconds for the kernel; being born there does not.

    None where the kernel or a seccomp filter has no clone3. Safe only because the keeper has one thread.
    """
    directory = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
    arguments = struct.pack("11Q", _CLONE_INTO_CGROUP, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, 0, 0, directory)
    pid: int = _syscall(_CLONE3, arguments, ctypes.c_size_t(len(arguments)))
    os.close(directory)
    return None if pid < 0 else pid


def become_user(request: Line) -> None:
    if os.geteuid() == 0:
        try:
            os.setgroups(request["groups"])
            os.setgid(request["gid"])
            os.setuid(request["uid"])
        except OSError as error:
            raise CannotStart(f"cannot become user {request['uid']}", error) from None


def run(request: Line, streams: dict[int, int], join: str | None, tell: list[int]) -> NoReturn:
    """`streams` are descriptors by the number that they are to have. A failure is written to each of `tell`."""
    failure = None
    try:
        try:
            _enter(request, streams, join)
            _take_files(request, streams)
            _execute(request["argv"], request["env"], say_why=2 not in streams)
        except CannotStart as error:
            failure = {"error": str(error)[:1000], "fault": error.fault}
        except BaseException as error:
            failure = {"error": repr(error)[:1000], "fault": False}
        line = encode_line(
            {"attempt": request["attempt"], "process": request["process"], "event": "failed", **failure}
        )
        for fd in tell:
            with contextlib.suppress(OSError):
                os.write(fd, line)
    finally:
        os._exit(127)


def _enter(request: Line, streams: dict[int, int], join: str | None) -> None:
    try:
        if join:
            cgroups.write(join, "cgroup.procs", "0")
        os.setsid()
    except OSError as error:
        raise CannotStart(f"cannot join the cgroup {join}", error, fault=True) from None
    for number in _RESTORED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    become_user(request)
    if request["cpus"]:
        try:
            os.sched_setaffinity(0, request["cpus"])
        except OSError as error:
            raise CannotStart("cannot use the queue's CPUs", error) from None
    if request["nice"]:
        os.nice(request["nice"])
    os.umask(request["umask"])
    for target, fd in streams.items():
        os.dup2(fd, target)
    if request["terminal"]:
        fcntl.ioctl(next(iter(streams)), termios.TIOCSCTTY, 0)


def _take_files(request: Line, streams: dict[int, int]) -> None:
    try:
        os.chdir(request["cwd"])
    except OSError as error:
        raise CannotStart(f"cannot enter the directory {request['cwd']}", error) from None
    for target, name in enumerate(("stdin", "stdout", "stderr")):
        path = request[name]
        if target in streams:
            continue
        if target == 2 and path in (None, request["stdout"]):
            os.dup2(1, 2)
            continue
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND if target else os.O_RDONLY
        if name in request["truncate"]:
            flags |= os.O_TRUNC
        try:
            # Without blocking, so that a FIFO which nobody reads fails the job instead of hanging it.
            fd = os.open(path or os.devnull, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
        except OSError as error:
            if error.errno == errno.ENXIO:
                error.strerror = "nothing is reading it"
            raise CannotStart(f"cannot open {path} for {name}", error) from None
        os.set_blocking(fd, True)
        os.dup2(fd, target)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(request["open_files"], hard), hard))


def _execute(argv: list[str], env: dict[str, str], say_why: bool) -> NoReturn:
    name = argv[0]
    paths = [name] if "/" in name else [os.path.join(entry, name) for entry in env.get("PATH", "").split(":")]
    failure = OSError(errno.ENOENT, "no such command" + " (a line of shell needs sh -c)" * (" " in name))
    for path in paths:
        try:
            # A failed execve has still had to build the whole environment.
            if len(paths) == 1 or os.access(path, os.F_OK):
                os.execve(path, argv, env)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve("/bin/sh", ["/bin/sh", path, *argv[1:]], env)
            if error.errno == errno.ENOENT and os.path.exists(path):
                error.strerror = "the interpreter on its #! line does not exist (was it saved with CRLF?)"
            failure = error
    cannot = CannotStart(f"cannot run {name}", failure)
    with contextlib.suppress(OSError):
        if say_why:
            os.write(2, f"rmgr: {cannot}\n".encode(errors="replace"))
    raise cannot


def copy_log(request: Line, output: int) -> NoReturn:
    """Writes a line of JSON, then a piece of a job's output, which it reads as the job's user."""
    try:
        with open(output, "wb") as pipe:
            try:
                become_user(request)
                fd = os.open(request["path"], os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
                status = os.fstat(fd)
                if not stat.S_ISREG(status.st_mode) and not os.path.samestat(status, os.stat(os.devnull)):
                    raise OSError(errno.EINVAL, "it is not a regular file")
                offset = (
                    request["offset"]
                    if request["offset"] >= 0
                    else max(0, status.st_size + request["offset"])
                )
                data = os.pread(fd, request["size"], offset)
            except (OSError, CannotStart) as error:
                pipe.write(encode_line({"error": getattr(error, "strerror", None) or str(error)}))
            else:
                end = offset + len(data)
                pipe.write(
                    encode_line({"offset": end, "size": max(status.st_size, end if data else 0)}) + data
                )
    finally:
        os._exit(0)
