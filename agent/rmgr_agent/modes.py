"""Running the commands that switch this host's modes, as the agent's own user."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import tempfile
from collections.abc import Callable

from rmgr.model.units import format_duration
from rmgr.wire.messages import ModeReport, SwitchMode
from rmgr_agent.statefiles import StateFile

_KEPT_OUTPUT_BYTES = 1000
log = logging.getLogger(__name__)


class Modes:
    def __init__(self, directory: str, host: str, send: Callable[[list[ModeReport]], None]) -> None:
        self._host = host
        self._send = send
        # The last switch of each mode that ran to its end. One that a crash cut short is run again.
        self._file = StateFile(directory, "modes.json", dict[str, ModeReport])
        self._done = self._file.read() or {}
        self._running: dict[str, tuple[int, asyncio.Task[None]]] = {}

    def switch(self, order: SwitchMode) -> None:
        done, (running, earlier) = self._done.get(order.name), self._running.get(order.name, (None, None))
        if done and done.switch == order.switch:
            self._send([done])
        elif running != order.switch:
            self._running[order.name] = order.switch, asyncio.create_task(self._switch(order, earlier))

    async def _switch(self, order: SwitchMode, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            earlier.cancel()
            await asyncio.wait([earlier])
        error = await self._run(order.command, order) if order.command else None
        if error:
            log.warning("mode %s: %s", order.name, error)
        report = self._done[order.name] = ModeReport(order.name, order.switch, error)
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self._file.write, dict(self._done))
        self._send([report])

    async def _run(self, command: str, order: SwitchMode) -> str | None:
        env = {**os.environ, "RMGR_HOST": self._host, "RMGR_MODE": order.name}
        with contextlib.ExitStack() as stack:
            try:
                # A file, not a pipe: the command may leave a daemon behind that keeps it open.
                output = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir="/dev/shm"))
                process = await asyncio.create_subprocess_exec(
                    *("/bin/sh", "-c", command),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=env,
                    start_new_session=True,
                )
            except OSError as error:
                return f"its command cannot be run: {error.strerror}"
            try:
                status = await asyncio.wait_for(process.wait(), order.timeout)
            except TimeoutError:
                return f"its command did not end within {format_duration(order.timeout)}"
            finally:
                if process.returncode is None:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
            output.seek(max(0, output.seek(0, os.SEEK_END) - _KEPT_OUTPUT_BYTES))
            said = " ".join(output.read(_KEPT_OUTPUT_BYTES).decode(errors="replace").split())
        return f"{said} (status {status})".lstrip() if status else None
