"""A task's input and output. Output is read only when it is asked for, so a slow reader holds the task back."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import termios
from collections.abc import Callable, Iterable

from rmgr.model.errors import invalid
from rmgr.model.records import Result
from rmgr.model.views import InputTaken, TaskOutput
from rmgr.wire.messages import WriteTask
from rmgr_agent.jobs.tasks.held import HeldInput, HeldOutput
from rmgr_agent.keeper.protocol import Request
from rmgr_agent.keeper.streams import open_holds, set_size

_LOST = b"rmgr: a piece of this task's %s was lost when its agent was killed\n"
# Input that comes just before its task is forked waits this long, whatever its sender asks.
_FORK_SECONDS = 2.0
# Anyone may make a pipe that large.
_USUAL_PIPE_BYTES, _LARGE_PIPE_BYTES = 2**16, 2**20
# For a task to fill its pipe again. A piece that is asked for ahead has time, and each costs a request.
_REFILL_SECONDS = 0.001


def _nothing(after: int) -> TaskOutput:
    return TaskOutput(after, b"", b"", False, None, None, None)


class Streams:
    def __init__(self, attempt: str, process: str, tell_keeper: Callable[[Request], object]) -> None:
        self._attempt, self._process = attempt, process
        self._tell_keeper = tell_keeper
        self._loop = asyncio.get_running_loop()
        # Those that are still open, by the keeper's names.
        self.ends: dict[str, int] = {}
        # Which of them have yet to reach their end, by stream.
        self._open: dict[str, int] = {}
        self._output: HeldOutput | None = None
        self._input: HeldInput | None = None
        self._size: tuple[int, int] | None = None
        # Set once its process has ended, and `abandoned` once nothing else can be writing either.
        self.result: Result | None = None
        self.abandoned = False
        # The last piece has been sent, and its reader has said that it has it.
        self.delivered = self.acknowledged = False
        self.used_at = self._loop.time()
        # The pieces that are on their way, for a request that is repeated.
        self._given: list[TaskOutput] = []
        # A keeper from before an upgrade holds no pieces, but only a mark of how far they have got.
        self._marks = False
        self._read_up_to = self._released = 0
        self._notice = b""
        self._change = asyncio.Event()

    @property
    def connected(self) -> bool:
        return bool(self.ends)

    def connect(self, ends: dict[str, int], mark: list[int] | None) -> None:
        """Raises OSError if it needs more descriptors, and there are none."""
        self._marks = "held_output" not in ends
        if self._marks:
            open_holds(ends)
        self.ends = ends
        self._output, self._input = HeldOutput(ends["held_output"], self._fill), HeldInput(ends["held_input"])
        if mark:
            self._read_up_to, sequence, unwritten = mark
            self._input.put(sequence, b"", False)
            self._notice = _LOST % b"input" if unwritten else b""
        if "terminal" in self.ends:
            self._open = dict.fromkeys(("stdin", "stdout"), self.ends["terminal"])
        else:
            self._open = {name: fd for name, fd in self.ends.items() if name.startswith("std")}
        for fd in self._open.values():
            os.set_blocking(fd, False)
        if self._size:
            self.resize(self._size)
        self._write_more()
        self.wake()

    def _mark(self) -> None:
        if self._marks and self._input:
            mark = [self._read_up_to, self._input.sequence, self._input.unwritten()]
            self._tell_keeper(
                {"do": "mark", "mark": mark, "attempt": self._attempt, "process": self._process}
            )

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

    def _finish(self, name: str) -> None:
        if (fd := self._open.pop(name, None)) is not None:
            self._loop.remove_writer(fd) if name == "stdin" else self._loop.remove_reader(fd)
            if name in self.ends:
                os.close(self.ends.pop(name))
            self.wake()

    def close(self) -> None:
        for name in list(self._open):
            self._finish(name)
        while self.ends:
            os.close(self.ends.popitem()[1])
        self._output = self._input = None
        self.wake()

    def _move(self, source: int, count: int) -> int:
        """To the held output."""
        held, flags = self.ends["held_output"], os.SPLICE_F_NONBLOCK
        if "terminal" not in self.ends:
            return os.splice(source, held, count, flags=flags)
        while True:
            with contextlib.suppress(BlockingIOError):
                return os.splice(self.ends["relay_out"], held, count, flags=flags)
            if not os.splice(source, self.ends["relay_in"], count, flags=flags):
                return 0

    def _fill(self, name: str, room: int) -> None:
        while name in self._open and room > 0:
            try:
                moved = self._move(self._open[name], room)
            except BlockingIOError:
                if not self.abandoned:
                    break
                moved = 0
            except OSError:
                # A terminal whose other side has closed.
                moved = 0
            if not moved:
                self._finish(name)
            elif moved >= _USUAL_PIPE_BYTES // 2:
                # The task then writes the next piece while this one is on its way. Pipes' memory is rationed.
                with contextlib.suppress(OSError):
                    fcntl.fcntl(self._open[name], fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
            room -= moved

    def _give(self, output: TaskOutput) -> TaskOutput:
        self._given = [*(it for it in self._given if it.sequence > self._released), output]
        self._read_up_to = output.sequence
        self._mark()
        self.wake()
        return output

    def _release(self, up_to: int) -> None:
        # A new agent that holds nothing does not know how far the last one had got.
        newest = max(
            self._given[-1].sequence if self._given else 0, self._output.newest if self._output else 0
        )
        if newest and up_to > max(newest, self._released):
            raise invalid(f"`after` is {up_to}, and the last piece that was given is {newest}")
        self.used_at, self._released = self._loop.time(), max(self._released, up_to)
        if self._output:
            self._output.release(up_to)
        # The last stays, or a request that its own repetition has overtaken would take new bytes under an old number.
        self._given = [it for it in self._given if it.sequence > self._released] or self._given[-1:]

    def _outputs(self) -> list[int]:
        return [fd for name, fd in self._open.items() if name != "stdin"]

    async def read_ahead(self, after: int, ahead: int, wait: float) -> TaskOutput:
        """The piece behind that many, once those are on their way. A task's end is told only by `read`."""
        deadline, before, has_paused = self._loop.time() + wait, after + ahead, False
        self._release(after)
        # An agent that has just started cannot tell which are on their way.
        while self._given and self._output and not self._marks and self._read_up_to <= before:
            is_its_turn = self._read_up_to == before
            if is_its_turn and not has_paused:
                self._output.gather()
                await asyncio.sleep(_REFILL_SECONDS)
                has_paused = True
            elif is_its_turn and (piece := self._output.piece(before)):
                return self._give(TaskOutput(*piece, False, None, None, None))
            elif not (
                self._outputs() and await self._changed(deadline, self._outputs() if is_its_turn else ())
            ):
                break
        return next((output for output in self._given if output.sequence == before + 1), _nothing(after))

    async def read(self, after: int, wait: float) -> TaskOutput:
        deadline = self._loop.time() + wait
        while True:
            self._release(after)
            if again := next((it for it in self._given if it.sequence > after), None):
                return again
            self.acknowledged = self.delivered
            notice, self._notice = (
                self._notice + (_LOST % b"output" if self._read_up_to > after else b""),
                b"",
            )
            piece = self._output and self._output.piece(after)
            sequence, stdout, stderr = piece or (after + 1, b"", b"")
            outputs = self._outputs()
            result = None if outputs or (self._output and self._output.has_after(sequence)) else self.result
            if piece or notice or result:
                output = TaskOutput(sequence, stdout, notice + stderr, result is not None, None, None, None)
                self._give(output)
                if result:
                    self.delivered = True
                    output.exit_code, output.signal = result.exit_code, result.signal
                    if result.exit_code is None and result.signal is None:
                        output.error = result.reason.detail or result.reason.code.replace("_", " ")
                        output.error_code = result.reason.code
                return output
            if not await self._changed(deadline, outputs):
                return _nothing(after)

    def _is_closed(self) -> bool:
        return self.result is not None or (self.connected and "stdin" not in self._open)

    async def write(self, piece: WriteTask) -> InputTaken:
        """A piece is taken once there is a process for it, and the one before it has been written whole."""
        began = self._loop.time()
        while not self._is_closed() and not (self._input and piece.sequence <= self._input.sequence):
            if self._input and not self._input.unwritten():
                self._input.put(piece.sequence, piece.data + self._terminals_end(piece), piece.eof)
                self._write_more()
                break
            if not await self._changed(
                began + (piece.wait if self._input else max(piece.wait, _FORK_SECONDS))
            ):
                return InputTaken(False, False)
        return InputTaken(True, self._is_closed())

    def _terminals_end(self, piece: WriteTask) -> bytes:
        """A terminal has no end but its EOF character, which ends an unfinished line first."""
        if piece.eof and "terminal" in self.ends:
            with contextlib.suppress(termios.error):
                twice = bool(piece.data) and not piece.data.endswith(b"\n")
                return bytes(termios.tcgetattr(self.ends["terminal"])[6][termios.VEOF] * (1 + twice))
        return b""

    def _write_more(self) -> None:
        fd, terminal = self._open.get("stdin"), "terminal" in self.ends
        if fd is None or self._input is None:
            return
        over = self._input.is_last and not terminal
        try:
            self._input.write_to(fd, terminal)
        except BlockingIOError:
            self._loop.add_writer(fd, self._write_more)
            self._mark()
            return
        except OSError:
            over = True
        self._loop.remove_writer(fd)
        self._mark()
        if over:
            self._finish("stdin")
            self._tell_keeper({"do": "close_input", "attempt": self._attempt, "process": self._process})
        self.wake()

    def resize(self, size: tuple[int, int]) -> None:
        self._size = size
        if "terminal" in self.ends:
            set_size(self.ends["terminal"], *size)
