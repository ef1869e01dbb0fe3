"""Starts a step's tasks on one host, and carries their input, output and ends to and from the launcher.

The tasks stay in its process group, so a signal for the step reaches them with no help. It blocks those signals itself.
"""

from __future__ import annotations

import errno
import json
import os
import re
import resource
import signal
import subprocess
import termios
import time
from contextlib import ExitStack, suppress
from functools import partial

from rmgr.frontend.steps import frames
from rmgr.frontend.steps.loop import Loop, Writer, read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from rmgr.client.messages import Json
    from rmgr.frontend.steps.libpmix import Server
    from rmgr.frontend.steps.pmi import Pmi
    from rmgr.frontend.steps.pmix import Pmix

_BLOCKED = signal.valid_signals() - {signal.SIGCHLD, signal.SIGKILL, signal.SIGSTOP}
_LONGEST_LINE_BYTES = _MOST_UNSENT_BYTES = 2**20
_DESCRIPTORS_FOR_EACH_TASK = 6
# For a `tee` behind a task to write the last of its output.
_LINGER_SECONDS = 2.0
# A signal for the whole job reaches the launcher too, which passes it on again.
_ECHO_SECONDS = 3.0
_TICK_SECONDS = 1.0
# A step inside another must not take these for its own.
_OF_A_WORLD = re.compile(
    "PMI_(FD|RANK|SIZE|JOBID)|PMIX_(SERVER_URI.*|NAMESPACE|RANK|HOSTNAME)|OMPI_MCA_(ess|schizo)"
)


class _Output:
    """One stream of one task. In whole lines, those of different tasks are not mixed."""

    def __init__(self, write: Callable[[bytes], None], by_lines: bool, label: bytes) -> None:
        self._write, self._by_lines, self._label = write, by_lines, label
        self._partial = b""

    def take(self, data: bytes) -> None:
        """Nothing is its end."""
        if self._by_lines:
            whole = self._partial + (data or b"\n" * bool(self._partial))
            end = whole.rfind(b"\n") + 1
            if len(whole) - end > _LONGEST_LINE_BYTES:
                end = len(whole)
            data, self._partial = whole[:end], whole[end:]
        if data and self._label:
            data = self._label + data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
        if data:
            self._write(data)


class Runner:
    def __init__(self) -> None:
        self._loop = Loop()
        self._launcher = Writer(self._loop, 1)
        self._frames = frames.Frames()
        self._has_plan = False
        # By process id.
        self._tasks: dict[int, tuple[int, subprocess.Popen[Any]]] = {}
        self._outputs: dict[int, _Output] = {}
        self._inputs: list[Writer] = []
        self._owes_taken = False
        self._files: dict[str, int] = {}
        self._terminal: tuple[int, int] | None = None
        self._pmi: Pmi | None = None
        self._pmix: Pmix | None = None
        self._signalled_at: dict[int, float] = {}

    def run(self) -> int:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._loop.readers |= {0: self._hear, woken: partial(self._reap, woken)}
        quiet_since = time.monotonic()
        while not self._has_plan or self._tasks or self._outputs or self._launcher.unwritten:
            is_behind = len(self._launcher.unwritten) > _MOST_UNSENT_BYTES
            if self._loop.turn(_TICK_SECONDS, self._outputs if is_behind else ()) or is_behind or self._tasks:
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since > _LINGER_SECONDS:
                for fd in list(self._outputs):
                    self._close_output(fd)
            self._note_signals()
            if self._owes_taken and not any(writer.unwritten for writer in self._inputs):
                self._owes_taken = False
                self._tell(frames.TAKEN, sum(not writer.is_broken for writer in self._inputs))
        if self._pmix and self._pmix.server:
            self._pmix.server.close()
        return 0

    def _tell(self, kind: int, number: int, data: bytes = b"") -> None:
        self._launcher.write(frames.frame(kind, number, data))

    def _hear(self) -> None:
        if (data := read(0)) == b"":
            del self._loop.readers[0]
            self._has_plan = True
        for kind, number, body in self._frames.take(data or b""):
            if kind == frames.PLAN:
                self._start_all(json.loads(body))
            elif kind == frames.INPUT:
                self._feed(body)
            elif kind == frames.SIGNAL:
                self._pass_on(number)
            elif kind == frames.RESIZE and self._terminal:
                termios.tcsetwinsize(self._terminal[0], json.loads(body))
            elif kind == frames.RELEASE and (server := self._server()):
                server.release(json.loads(body))

    def _server(self) -> Pmi | Server | None:
        """The one that the tasks use."""
        return (self._pmix and self._pmix.server) or self._pmi

    def _start_all(self, plan: Json) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = _DESCRIPTORS_FOR_EACH_TASK * len(plan["ranks"]) + 64
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, needed), hard), hard))
        # Python adds to its own environment as it starts.
        with open("/proc/self/environ", "rb") as file:
            entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry)
            env = {name: value for name, _, value in entries if not _OF_A_WORLD.fullmatch(name)} | plan["env"]
        if plan["pmi"]:
            from rmgr.frontend.steps.pmi import Pmi
            from rmgr.frontend.steps.pmix import Pmix

            self._pmi, self._pmix = Pmi(self._loop, plan, self._tell), Pmix(self._loop, plan, self._tell)
        for task in plan["ranks"]:
            try:
                self._start(
                    plan, task, {name: it for name, it in (env | task["env"]).items() if it is not None}
                )
            except OSError as error:
                what = (
                    f"cannot run {plan['command'][0]}"
                    if error.filename in (None, plan["command"][0])
                    else error.filename
                )
                ended = {"error": f"{what}: {error.strerror}", "errno": error.errno}
                self._tell(frames.EXIT, task["rank"], json.dumps(ended).encode())
        # Only now, since a child keeps what its parent has blocked.
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        self._has_plan = True

    def _start(self, plan: Json, task: Json, env: dict[str, str]) -> None:
        rank, has_terminal = task["rank"], bool(plan["terminal"]) and task["rank"] == 0
        if task["gpus"] is not None:
            for name in ("CUDA_VISIBLE_DEVICES", "RMGR_GPUS"):
                own = env.get(name, "").split(",")
                env[name] = ",".join(own[position] for position in task["gpus"] if position < len(own))
        with ExitStack() as theirs:
            if has_terminal:
                terminal, stdin = os.openpty()
                termios.tcsetwinsize(terminal, plan["terminal"])
                self._inputs.append(Writer(self._loop, os.dup(terminal)))
                self._watch(terminal, _Output(partial(self._tell, frames.STDOUT, rank), False, b""))
                theirs.callback(os.close, stdout := (stderr := stdin))
            else:
                theirs.callback(os.close, stdin := self._input_of(task))
                theirs.callback(os.close, stdout := self._output_of(plan, task, frames.STDOUT))
                theirs.callback(os.close, stderr := self._output_of(plan, task, frames.STDERR))
            inherited = []
            if self._pmi and self._pmix:
                fd, variables = self._pmi.connect(rank)
                theirs.callback(os.close, fd)
                served = variables | self._pmix.variables(rank)
                inherited, env = (
                    [fd],
                    env | {it: served[it] for it in served if task["env"].get(it, "") is not None},
                )
            spawn = partial(
                subprocess.Popen,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=env,
                pass_fds=inherited,
                preexec_fn=(lambda: os.login_tty(os.dup(0))) if has_terminal else None,
            )
            try:
                child = spawn(plan["command"])
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                child = spawn(["/bin/sh", "-c", '"$@"', "sh", *plan["command"]])
        self._tasks[child.pid] = rank, child
        if has_terminal:
            self._terminal = self._inputs[-1].fd, child.pid

    def _input_of(self, task: Json) -> int:
        if task["stdin"] is not True:
            return os.open(task["stdin"] or os.devnull, os.O_RDONLY)
        theirs, ours = os.pipe()
        self._inputs.append(Writer(self._loop, ours))
        return theirs

    def _output_of(self, plan: Json, task: Json, stream: int) -> int:
        write: Callable[[bytes], None] = partial(self._tell, stream, task["rank"])
        label = f"{task['rank']:{len(str(plan['size'] - 1))}}: ".encode() if plan["label"] else b""
        if path := task["outputs"][stream - 1]:
            if path not in self._files:
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if plan["append"] else os.O_TRUNC)
                self._files[path] = os.open(path, flags, 0o666)
            if not label:
                return os.dup(self._files[path])
            write = Writer(self._loop, self._files[path]).write
        ours, theirs = os.pipe()
        self._watch(ours, _Output(write, plan["by_lines"] or bool(label), label))
        return theirs

    def _watch(self, fd: int, output: _Output) -> None:
        os.set_blocking(fd, False)
        self._outputs[fd] = output
        self._loop.readers[fd] = partial(self._read_output, fd)

    def _read_output(self, fd: int) -> None:
        if data := read(fd):
            self._outputs[fd].take(data)
        elif data is not None:
            self._close_output(fd)

    def _close_output(self, fd: int) -> None:
        del self._loop.readers[fd]
        self._outputs.pop(fd).take(b"")
        os.close(fd)

    def _feed(self, data: bytes) -> None:
        """Nothing is the end of the input. It comes only once all before it has been written."""
        self._owes_taken = bool(data)
        for writer in self._inputs:
            if data or self._terminal:
                writer.write(data or b"\x04")
            else:
                writer.close()

    def _reap(self, woken: int) -> None:
        read(woken)
        while self._tasks and (ended := os.wait4(-1, os.WNOHANG))[0]:
            pid, status, usage = ended
            if pid not in self._tasks:
                continue
            rank, child = self._tasks.pop(pid)
            child.returncode = code = os.waitstatus_to_exitcode(status)
            told = {
                "exit_code" if code >= 0 else "signal": abs(code),
                "cpu_seconds": usage.ru_utime + usage.ru_stime,
                "peak_mem": usage.ru_maxrss * 1024,
                "joined": (server := self._server()) is not None and rank in server.joined,
            }
            self._tell(frames.EXIT, rank, json.dumps(told).encode())

    def _note_signals(self) -> None:
        while self._has_plan and (info := signal.sigtimedwait(_BLOCKED, 0)):
            if info.si_pid != os.getpid():
                self._signalled_at[info.si_signo] = time.monotonic()
            if self._terminal and info.si_signo in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
                # That task has a session of its own.
                with suppress(ProcessLookupError):
                    os.killpg(self._terminal[1], info.si_signo)

    def _pass_on(self, number: int) -> None:
        self._note_signals()
        if time.monotonic() - self._signalled_at.pop(number, -_ECHO_SECONDS) >= _ECHO_SECONDS:
            os.killpg(0, number)


def main() -> int:
    # At once, since the threads of a PMIx server may still call in.
    os._exit(Runner().run())
