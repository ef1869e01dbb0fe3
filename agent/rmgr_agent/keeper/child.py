"""What happens between the fork and the job's first instruction: the steps that `recipe` has listed.

Each page that a forked process writes is copied, and Python writes to every object that it looks at. So all is
worked out before the fork, and this module, which the forker loads too, imports little.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import resource
from _json import encode_basestring_ascii
from os import access, dup2, execve, set_blocking
from stat import S_ISDIR

from rmgr_agent.keeper.kernel import enter_namespace, take_idle_time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, NoReturn

    # A function, its arguments, and what cannot be done if it fails.
    Step = tuple[Callable[..., object], tuple[Any, ...], str]

# A failure that begins so is the host's fault rather than the job's.
CANNOT_JOIN = "cannot join the cgroup"
FAILED_STATUS = 127
# What a host runs short of for a while.
SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def run(steps: Iterable[Step], event_head: str, tell: Iterable[int]) -> NoReturn:
    """A failure is written to each of `tell`, as a line of JSON that begins with `event_head`."""
    what = ""
    try:
        try:
            for call, arguments, what in steps:  # noqa: B007
                call(*arguments)
        except BaseException as error:
            text = f"{what}: {getattr(error, 'strerror', None) or repr(error)}"
            # The job's own files and limits can cause the other shortages, on any host.
            passing = getattr(error, "errno", None) == errno.ENFILE
            fault = passing or what.startswith(CANNOT_JOIN)
            flags = f'"fault":{str(fault).lower()},"passing":{str(passing).lower()}'
            line = f'{event_head},{flags},"error":{encode_basestring_ascii(text[:1000])}}}\n'
            for fd in tell:
                _try_to_write(fd, "\n" + line)
    finally:
        os._exit(FAILED_STATUS)


def sign(journal: int, head: bytes) -> None:
    """The keeper may die before it has written down which process this is."""
    try:
        os.write(journal, b"%b%d}\n" % (head, os.getpid()))
    except OSError:
        return


def set_own(path: str, value: bytes) -> None:
    """Writes a setting in /proc/self. A job runs without one that the kernel refuses."""
    try:
        # The exec closes it.
        os.write(os.open(path, os.O_WRONLY), value)
    except OSError:
        return


def enter(links: list[str]) -> None:
    """The keeper's links to namespaces. If it has just died, the job runs in the host's."""
    try:
        for link in links:
            enter_namespace(os.open(link, os.O_RDONLY))
    except OSError:
        return


def _try_to_write(fd: int, text: str) -> None:
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_IGN)
    try:
        os.write(fd, text.encode(errors="replace"))
    except OSError:
        return


def make_folders(path: str, fixed: str | None) -> None:
    """Makes the folder of an output file. Other jobs may be making it too.

    A missing mount must not get a local folder in its place. So for a path that leads out of the job's directory,
    `fixed` is its part before any pattern, of which only the last folder is made, and not in an empty one.
    """
    # Not `isdir`, whose result would touch a dozen more pages.
    if access(path + "/.", 0):
        return
    if fixed and not os.path.isdir(fixed):
        above = os.path.dirname(fixed) or "."
        if above == "/":
            raise OSError(errno.ENOENT, "rmgr makes no folder in /")
        if not os.path.samefile(above, ".") and _is_empty(above):
            raise OSError(errno.ENOENT, f"{above} is empty, as where a mount is missing")
    elif fixed and os.stat(fixed).st_uid != os.getuid() and _is_empty(fixed):
        raise OSError(errno.ENOENT, f"{fixed} is empty, as where a mount is missing")
    os.makedirs(path, exist_ok=True)


def _is_empty(path: str) -> bool:
    try:
        with os.scandir(path) as entries:
            return next(entries, None) is None
    except PermissionError:
        return False


def open_as(target: int, path: str, flags: int) -> None:
    try:
        fd = os.open(path, flags, 0o666)
    except OSError as error:
        if error.errno == errno.ENXIO:
            error.strerror = "nothing is reading it"
        raise
    set_blocking(fd, True)
    dup2(fd, target)


def execute(
    paths: list[str],
    argv: list[str],
    env: dict[str, str],
    say_why: bool | str,
    spare_tmpdir: str | None = None,
    is_interpreter: bool = False,
) -> None:
    """`say_why`, if it is text, is how a line on stderr begins that gives the cause of a failure."""
    if spare_tmpdir and not access(env["TMPDIR"] + "/.", os.W_OK | os.X_OK):
        env["TMPDIR"] = spare_tmpdir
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
                error.strerror = _what_is_missing(path)
            failure = error
    hint = " (a line of shell needs sh -c)" if " " in argv[0] else ""
    failure = failure or OSError(errno.ENOENT, f"no such command{hint}")
    if is_interpreter:
        missing = failure.errno == errno.ENOENT and not any(map(os.path.exists, paths))
        failure.strerror = _bad_interpreter(argv[0], None if missing else failure.strerror)
    if say_why:
        head = f"cannot run {argv[0]}" if say_why is True else say_why
        _try_to_write(2, f"rmgr: {head}: {failure.strerror}\n")
    raise failure


def require(program: str, say_why: bool | str) -> None:
    """Fails as `execute` would, for a program that a shell is going to run."""
    try:
        if S_ISDIR(os.stat(program).st_mode) or not access(program, os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        name = _interpreter_of(program) if os.path.isfile(program) else None
        if name and name.startswith("/") and not os.path.exists(name):
            raise OSError(errno.ENOENT, _bad_interpreter(name))
    except OSError as error:
        if say_why:
            _try_to_write(2, f"rmgr: {say_why}: {error.strerror}\n")
        raise


def _bad_interpreter(name: str, cause: str | None = None) -> str:
    hint = " (the file was saved with CRLF)" if name.endswith("\r") else ""
    which = f"cannot be run: {cause}" if cause else f"does not exist{hint}"
    return f"its #! line names {name!r}, which {which}"


def _interpreter_of(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            line = file.readline(4096)
    except OSError:
        line = b""
    if not line.startswith(b"#!"):
        return None
    return os.fsdecode(line[2:].replace(b"\t", b" ").strip(b" \n").partition(b" ")[0])


def _what_is_missing(path: str) -> str:
    if (name := _interpreter_of(path)) is None:
        return "the loader that it was built for does not exist"
    return _bad_interpreter(name, _what_is_missing(name) if os.path.exists(name) else None)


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
    sign,
    require,
    set_own,
    take_idle_time,
    enter,
    make_folders,
)
