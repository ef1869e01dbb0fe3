"""What happens between the fork and the job's first instruction: the steps that `recipe` has listed.

Each page that a forked process writes is copied, and Python writes to every object that it looks at. So all is
worked out before the fork, and this module, which the forker loads too, imports little.
"""

from __future__ import annotations

import errno
import os
import resource
from _json import encode_basestring_ascii
from os import access, dup2, execve, set_blocking

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, NoReturn

    # A function, its arguments, and what cannot be done if it fails.
    Step = tuple[Callable[..., object], tuple[Any, ...], str]

# A failure that begins so is the host's fault rather than the job's.
CANNOT_JOIN = "cannot join the cgroup"


def run(steps: Iterable[Step], event_head: str, tell: Iterable[int]) -> NoReturn:
    """A failure is written to each of `tell`, as a line of JSON that begins with `event_head`."""
    what = ""
    try:
        try:
            for call, arguments, what in steps:  # noqa: B007
                call(*arguments)
        except BaseException as error:
            text = f"{what}: {getattr(error, 'strerror', None) or repr(error)}"
            fault = "true" if what.startswith(CANNOT_JOIN) else "false"
            line = f'{event_head},"fault":{fault},"error":{encode_basestring_ascii(text[:1000])}}}\n'
            for fd in tell:
                _try_to_write(fd, line)
    finally:
        os._exit(127)


def _try_to_write(fd: int, text: str) -> None:
    try:
        os.write(fd, text.encode(errors="replace"))
    except OSError:
        return


def open_as(target: int, path: str, flags: int) -> None:
    try:
        fd = os.open(path, flags, 0o666)
    except OSError as error:
        if error.errno == errno.ENXIO:
            error.strerror = "nothing is reading it"
        raise
    set_blocking(fd, True)
    dup2(fd, target)


def execute(paths: list[str], argv: list[str], env: dict[str, str], say_why: bool) -> None:
    failure = None
    for path in paths:
        try:
            # A failed execve has still had to build the whole environment.
            if access(path, 0) or "/" in argv[0]:
                execve(path, argv, env)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                execve("/bin/sh", ["/bin/sh", path, *argv[1:]], env)
            if error.errno == errno.ENOENT and os.path.exists(path):
                error.strerror = "the interpreter on its #! line does not exist (was it saved with CRLF?)"
            failure = error
    hint = " (a line of shell needs sh -c)" if " " in argv[0] else ""
    failure = failure or OSError(errno.ENOENT, f"no such command{hint}")
    if say_why:
        _try_to_write(2, f"rmgr: cannot run {argv[0]}: {failure.strerror}\n")
    raise failure


# Those that a step for the forker may name, by their position. Add only at the end.
CALLS: tuple[Callable[..., object], ...] = (
    os.setsid,
    os.setgroups,
    os.setgid,
    os.setuid,
    os.sched_setaffinity,
    os.nice,
    os.umask,
    os.chdir,
    open_as,
    dup2,
    resource.setrlimit,
    execute,
)
