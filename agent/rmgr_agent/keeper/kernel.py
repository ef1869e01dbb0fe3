"""The system calls that the os module lacks."""

from __future__ import annotations

import ctypes
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_libc = ctypes.PyDLL(None)
_prctl = _libc.prctl
_CLONE3, _CLONE_PARENT, _CLONE_INTO_CGROUP = ctypes.c_long(435), 0x8000, 0x200000000
_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
_SIGKILL = 9


def become_subreaper(name: bytes) -> None:
    _prctl(_SET_NAME, name, 0, 0, 0)
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(name: bytes) -> None:
    _prctl(_SET_NAME, name, 0, 0, 0)
    _prctl(_SET_PARENT_DEATH_SIGNAL, _SIGKILL, 0, 0, 0)


def fork_into(cgroup_fd: int, exit_signal: int | None) -> Callable[[], int]:
    """A function like `os.fork` whose child is born in that cgroup. Moving one there can wait milliseconds.

    With no `exit_signal`, the new process is a child of the caller's parent, just as the caller is. The function
    returns -1 where the kernel or a seccomp filter has no clone3. Safe only in a process that has one thread.
    """
    flags = _CLONE_INTO_CGROUP | (0 if exit_signal else _CLONE_PARENT)
    arguments = struct.pack("11Q", flags, 0, 0, 0, exit_signal or 0, 0, 0, 0, 0, 0, cgroup_fd)
    syscall, size = _libc.syscall, ctypes.c_size_t(len(arguments))
    return lambda: syscall(_CLONE3, arguments, size)
