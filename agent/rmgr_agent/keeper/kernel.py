"""The system calls that the os module lacks."""

from __future__ import annotations

import ctypes
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_libc = ctypes.PyDLL(None, use_errno=True)
_prctl, _setns = _libc.prctl, _libc.setns
_CLONE3, _CLONE_PARENT, _CLONE_INTO_CGROUP = ctypes.c_long(435), 0x8000, 0x200000000
_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
_SIGKILL = 9
_CLOSE_ON_EXEC = 1
_KEEP_SIZE = 1
# The number of rt_sigaction.
_SET_SIGNAL_ACTION = {"x86_64": 13, "aarch64": 134, "riscv64": 134, "ppc64le": 173, "s390x": 174}
_FIRST_INTERNAL_SIGNAL = 32
_MACHINE = os.uname().machine if struct.calcsize("P") == 8 else ""
# The numbers of ioprio_set and kcmp.
_SET_IO_PRIORITY = {"x86_64": 251, "aarch64": 30, "riscv64": 30, "ppc64le": 273, "s390x": 282}.get(_MACHINE)
_COMPARE = {"x86_64": 312, "aarch64": 272, "riscv64": 272, "ppc64le": 354, "s390x": 343}.get(_MACHINE)
# The number of sched_setattr.
_SET_SCHEDULING = {"x86_64": 314, "aarch64": 274, "riscv64": 274, "ppc64le": 355, "s390x": 345}.get(_MACHINE)
_SCHEDULING = struct.Struct("IIQiIQQQ")
# Just over the longest that the kernel gives by default.
_LONG_SLICE_NANOSECONDS = 4_000_000
_ADDRESS_SPACES = 1
_OF_A_PROCESS, _IDLE_IO = 1, 3 << 13
_NO_PRIORITY = os.sched_param(0)


def become_subreaper(name: bytes) -> None:
    _prctl(_SET_NAME, name, 0, 0, 0)
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(name: bytes) -> None:
    _prctl(_SET_NAME, name, 0, 0, 0)
    _prctl(_SET_PARENT_DEATH_SIGNAL, _SIGKILL, 0, 0, 0)


def reset_internal_signals(first_free: int) -> None:
    """The C library refuses to touch the signals that it keeps for itself, but its posix_spawn leaves them ignored."""
    call = _SET_SIGNAL_ACTION.get(os.uname().machine)
    if call and struct.calcsize("P") == 8:
        for number in range(_FIRST_INTERNAL_SIGNAL, first_free):
            _libc.syscall(ctypes.c_long(call), ctypes.c_long(number), bytes(32), None, ctypes.c_size_t(8))


def share_memory(one: int, other: int) -> bool:
    return bool(_COMPARE) and _libc.syscall(_COMPARE, one, other, _ADDRESS_SPACES, 0, 0) == 0


def take_idle_time() -> None:
    """This process and its descendants get only the CPU and disk time that nothing else wants."""
    if _SET_IO_PRIORITY:
        _libc.syscall(_SET_IO_PRIORITY, _OF_A_PROCESS, 0, _IDLE_IO)
    if _SET_SCHEDULING:
        # From another session, a task that wakes is sure to preempt only one whose slice is longer (Linux 6.12).
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        asked = _SCHEDULING.pack(_SCHEDULING.size, os.SCHED_BATCH, 0, nice, 0, _LONG_SLICE_NANOSECONDS, 0, 0)
        _libc.syscall(_SET_SCHEDULING, 0, asked, 0)
    try:
        os.sched_setscheduler(0, os.SCHED_IDLE, _NO_PRIORITY)
    except OSError:
        return


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    _check(_libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode()))


def enter_namespace(fd: int) -> bool:
    return not _setns(fd, 0)


def memory_file() -> int:
    """Some builds of Python have no `os.memfd_create`."""
    fd: int = _libc.memfd_create(b"rmgr", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def allocate(fd: int, offset: int, size: int) -> bool:
    """Takes the blocks for that part of a file, and leaves its size as it is."""
    call = getattr(_libc, "fallocate64", None) or _libc.fallocate
    return not call(fd, _KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size))


def fork_into(cgroup_fd: int, exit_signal: int | None) -> Callable[[], int]:
    """A function like `os.fork` whose child is born in that cgroup. Moving one there can wait milliseconds.

    With no `exit_signal`, the new process is a child of the caller's parent, just as the caller is. The function
    returns -1 where the kernel or a seccomp filter has no clone3. Safe only in a process that has one thread.
    """
    flags = _CLONE_INTO_CGROUP | (0 if exit_signal else _CLONE_PARENT)
    arguments = struct.pack("11Q", flags, 0, 0, 0, exit_signal or 0, 0, 0, 0, 0, 0, cgroup_fd)
    syscall, size = _libc.syscall, ctypes.c_size_t(len(arguments))
    return lambda: syscall(_CLONE3, arguments, size)
