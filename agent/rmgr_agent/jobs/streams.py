"""A task's input and output. Output is read only when it is asked for, so a slow reader holds the task back."""

from __future__ import annotations

import asyncio
import contextlib
import os
import termios
from collections.abc import Callable, Iterable

from rmgr.model.limits import MAX_CHUNK_BYTES
from rmgr.model.records import Result
from rmgr.model.views import InputTaken, TaskOutput
from rmgr.wire.messages import WriteTask
from rmgr_agent.keeper.channel import Line
from rmgr_agent.keeper.streams import set_size

_LOST = b"rmgr: a piece of this task's %s was lost when its agent was killed\n"


class Streams:
    def __init__(self, tell_keeper: Callable[[Line], object]) -> None:
        self._tell_keeper = tell_keeper
        self._loop = asyncio.get_running_loop()
        # Those that are still open. A terminal is stdin and stdout, each with a descriptor of its own.
        self._ends: dict[str, int] = {}
        self._terminal = False
        self._size: tuple[int, int] | None = None
        self.connected = False
        # Set once its process has ended, and `abandoned` once nothing else can be writing either.
        self.result: Result | None = None
        self.abandoned = False
        self.delivered = False
        self.used_at = self._loop.time()
        self._last_output: TaskOutput | None = None
        # Of the last piece of output that was read, and of input that was taken.
        self._read_up_to = self._sequence = 0
        self._notice = b""
        self._unwritten = b""
        self._eof = False
        self._change = asyncio.Event()

    def connect(self, ends: dict[str, int], mark: list[int] | None) -> None:
        if self.connected:
            for fd in ends.values():
                os.close(fd)
            return
        if mark:
            self._read_up_to, self._sequence, unwritten = mark
            self._notice = _LOST % b"input" if unwritten else b""
        if "terminal" in ends:
            self._terminal, ends = True, {"stdout": ends["terminal"], "stdin": os.dup(ends["terminal"])}
        for fd in ends.values():
            os.set_blocking(fd, False)
        self._ends, self.connected = ends, True
        if self._size:
            self.resize(self._size)
        self._write_more()
        self.wake()

    def _mark(self) -> None:
        """So that the next agent takes no piece twice, and can say that one was lost."""
        self._tell_keeper({"do": "mark", "mark": [self._read_up_to, self._sequence, len(self._unwritten)]})

    def wake(self) -> None:
        self._change.set()
        self._change.clear()

    async def _changed(self, deadline: float, readable: Iterable[int] = ()) -> bool:
        """False once the deadline has passed."""
        if self._loop.time() >= deadline:
            return False
        for fd in readable:
            self._loop.add_reader(fd, self._on_readable, fd)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._change.wait()
        return True

    def _on_readable(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        self.wake()

    def _close(self, name: str) -> None:
        if (fd := self._ends.pop(name, None)) is not None:
            self._loop.remove_reader(fd)
            self._loop.remove_writer(fd)
            os.close(fd)

    def close(self) -> None:
        for name in list(self._ends):
            self._close(name)
        self.wake()

    def _read(self, name: str) -> bytes:
        data = b""
        while name in self._ends and len(data) < MAX_CHUNK_BYTES // 2:
            try:
                piece = os.read(self._ends[name], MAX_CHUNK_BYTES // 2 - len(data))
            except BlockingIOError:
                if not self.abandoned:
                    break
                piece = b""
            except OSError:
                # A terminal whose other side has closed.
                piece = b""
            if not piece:
                self._close(name)
            data += piece
        return data

    async def read(self, after: int, wait: float) -> TaskOutput:
        deadline = self._loop.time() + wait
        while True:
            self.used_at = self._loop.time()
            if self._last_output and self._last_output.sequence > after:
                return self._last_output
            notice, self._notice = (
                self._notice + (_LOST % b"output" if self._read_up_to > after else b""),
                b"",
            )
            stdout, stderr = self._read("stdout"), notice + self._read("stderr")
            outputs = [fd for name, fd in self._ends.items() if name != "stdin"]
            result = None if outputs else self.result
            if stdout or stderr or result:
                output = self._last_output = TaskOutput(
                    after + 1, stdout, stderr, result is not None, None, None, None
                )
                self._read_up_to = after + 1
                self._mark()
                if result:
                    self.delivered = True
                    output.exit_code, output.signal = result.exit_code, result.signal
                    if result.exit_code is None and result.signal is None:
                        output.error = result.reason.detail or result.reason.code.replace("_", " ")
                return output
            if not await self._changed(deadline, outputs):
                return TaskOutput(after, b"", b"", False, None, None, None)

    def _is_closed(self) -> bool:
        return self.result is not None or (self.connected and "stdin" not in self._ends)

    async def write(self, piece: WriteTask) -> InputTaken:
        """A piece is taken once the one before it has been written whole."""
        deadline = self._loop.time() + piece.wait
        while piece.sequence > self._sequence and self._unwritten and not self._is_closed():
            if not await self._changed(deadline):
                return InputTaken(False, False)
        if piece.sequence > self._sequence:
            self._sequence, self._unwritten, self._eof = piece.sequence, piece.data, self._eof or piece.eof
            self._write_more()
        return InputTaken(True, self._is_closed())

    def _write_more(self) -> None:
        fd = self._ends.get("stdin")
        if fd is None:
            return
        try:
            if self._eof and self._terminal:
                # A terminal has no end but its EOF character, which ends an unfinished line first.
                twice = bool(self._unwritten) and not self._unwritten.endswith(b"\n")
                self._unwritten += termios.tcgetattr(fd)[6][termios.VEOF] * (1 + twice)
                self._eof = False
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(fd, self._unwritten) :]
        except BlockingIOError:
            self._loop.add_writer(fd, self._write_more)
            self._mark()
            return
        except (OSError, termios.error):
            self._unwritten, self._eof = b"", True
        self._loop.remove_writer(fd)
        self._mark()
        if self._eof:
            self._close("stdin")
            self._tell_keeper({"do": "close_input"})
        self.wake()

    def resize(self, size: tuple[int, int]) -> None:
        self._size = size
        if self._terminal and "stdout" in self._ends:
            set_size(self._ends["stdout"], *size)
