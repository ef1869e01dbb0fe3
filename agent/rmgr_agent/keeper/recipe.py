"""The steps that turn a fresh fork into a job's process.

Root does nothing on a user's word: the child joins its cgroup, drops its groups, gid and uid, and only
then takes the job's directory, files and environment.
"""

from __future__ import annotations

import fcntl
import os
import resource
import signal
import termios
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from rmgr_agent.keeper import cgroups, child
from rmgr_agent.keeper.channel import Line, encode_line
from rmgr_agent.keeper.streams import NAMES

if TYPE_CHECKING:
    from rmgr_agent.keeper.child import Step


def failure_head(request: Line) -> str:
    line = encode_line({"attempt": request["attempt"], "process": request["process"], "event": "failed"})
    return line.decode().removesuffix("}\n")


def run_here(request: Line, streams: dict[int, int], join: str | None, tell: list[int]) -> NoReturn:
    """In a fork of the keeper. `streams` are descriptors by the number that they are to have."""

    def all_steps() -> Iterator[Step]:
        if join:
            yield cgroups.write, (join, "cgroup.procs", "0"), f"{child.CANNOT_JOIN} {join}"
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD):
            yield signal.signal, (number, signal.SIG_DFL), "cannot reset a signal"
        yield from steps(request, streams)

    child.run(all_steps(), failure_head(request), tell)


def credentials(request: Line) -> Iterator[Step]:
    if os.geteuid() == 0:
        cannot = f"cannot become user {request['uid']}"
        yield os.setgroups, (request["groups"],), cannot
        yield os.setgid, (request["gid"],), cannot
        yield os.setuid, (request["uid"],), cannot


def steps(request: Line, streams: dict[int, int]) -> Iterator[Step]:
    yield os.setsid, (), ""
    yield from credentials(request)
    if request["cpus"]:
        yield os.sched_setaffinity, (0, request["cpus"]), "cannot use the queue's CPUs"
    if request["nice"]:
        yield os.nice, (request["nice"],), "cannot take the queue's nice"
    yield os.umask, (request["umask"],), ""
    for target, fd in streams.items():
        yield os.dup2, (fd, target), "cannot take its streams"
    if request["terminal"]:
        yield fcntl.ioctl, (next(iter(streams)), termios.TIOCSCTTY, 0), "cannot take its terminal"
    yield os.chdir, (request["cwd"],), f"cannot enter the directory {request['cwd']}"
    yield from (_open(request, target) for target in range(3) if target not in streams)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits = min(request["open_files"], hard), hard
    yield resource.setrlimit, (resource.RLIMIT_NOFILE, limits), "cannot limit its open files"
    argv, env = request["argv"], request["env"]
    directories = [""] if "/" in argv[0] else env.get("PATH", "").split(":")
    paths = [f"{directory}/{argv[0]}" if directory else argv[0] for directory in directories]
    yield child.execute, (paths, argv, env, 2 not in streams), f"cannot run {argv[0]}"


def _open(request: Line, target: int) -> Step:
    name = NAMES[target]
    path = request[name]
    if target == 2 and path in (None, request["stdout"]):
        return os.dup2, (1, 2), ""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND if target else os.O_RDONLY
    if name in request["truncate"]:
        flags |= os.O_TRUNC
    # Without blocking, so that a FIFO which nobody reads fails the job instead of hanging it.
    flags |= os.O_NONBLOCK | os.O_NOCTTY
    return child.open_as, (target, path or os.devnull, flags), f"cannot open {path} for {name}"
