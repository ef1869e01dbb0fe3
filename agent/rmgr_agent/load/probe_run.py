"""One run of a probe's command: its process group and its pipes."""

from __future__ import annotations

import asyncio
import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

_PIPE_BYTES = 128 * 1024
_GRACE_SECONDS = 0.5
# Leads the probe's process group, and kills it once the agent's end of its stdin closes, as on kill -9.
_WATCHDOG = "trap '' HUP INT TERM; read _; kill -s KILL 0"


class Allowance:
    """A token bucket."""

    def __init__(self, burst: float, per_second: float) -> None:
        self._burst = self._tokens = burst
        self.per_second = per_second
        self._counted_at = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self.per_second)
        self._counted_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class _Pipe:
    """Hands on what arrives at once. A flood is read at intervals instead, a pipeful at a time."""

    def __init__(self, file: IO[bytes] | None, on_data: Callable[[bytes], None], reads: Allowance) -> None:
        assert file is not None
        self._file = file
        self._descriptor = file.fileno()
        self._on_data = on_data
        self._reads = reads
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self.ended = asyncio.Event()
        os.set_blocking(self._descriptor, False)
        with suppress(OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._listen()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._descriptor)
        self._file.close()

    def read(self) -> None:
        with suppress(BlockingIOError):
            if data := os.read(self._descriptor, _PIPE_BYTES):
                self._on_data(data)
            else:
                self._loop.remove_reader(self._descriptor)
                self.ended.set()

    def _listen(self) -> None:
        self._loop.add_reader(self._descriptor, self._readable)

    def _readable(self) -> None:
        if self._reads.take():
            self.read()
        else:
            self._loop.remove_reader(self._descriptor)
            self._pause = self._loop.call_later(1 / self._reads.per_second, self._listen)


async def run_command(
    command: str,
    environment: dict[str, str],
    on_output: Callable[[bytes], None],
    on_error_output: Callable[[bytes], None],
) -> int:
    """Run until the output ends, and give the exit status. However it ends, the process group is killed."""
    quiet = subprocess.DEVNULL
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG],
        stdin=subprocess.PIPE,
        stdout=quiet,
        stderr=quiet,
        env={},
        process_group=0,
    )
    processes, pipes = [watchdog], []
    try:
        probe = subprocess.Popen(
            ["/bin/sh", "-c", command],
            stdin=quiet,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            process_group=watchdog.pid,
        )
        processes.append(probe)
        pipes.append(output := _Pipe(probe.stdout, on_output, Allowance(burst=100, per_second=50)))
        pipes.append(errors := _Pipe(probe.stderr, on_error_output, Allowance(burst=100, per_second=10)))
        try:
            await output.ended.wait()
        except asyncio.CancelledError:
            os.killpg(watchdog.pid, signal.SIGTERM)
            await _reap(probe)
            raise
        await _reap(probe)
        errors.read()
    finally:
        # The watchdog is not reaped yet, so the group's id cannot have passed to a stranger.
        os.killpg(watchdog.pid, signal.SIGKILL)
        for pipe in pipes:
            pipe.close()
        assert watchdog.stdin is not None
        watchdog.stdin.close()
        for process in processes:
            with suppress(PermissionError):
                process.kill()
            await _reap(process)
    return -signal.SIGKILL if probe.returncode is None else probe.returncode


async def _reap(process: subprocess.Popen[bytes]) -> None:
    """Gives up on one that is stuck in the kernel; `subprocess` reaps that whenever it does end."""
    deadline, pause = time.monotonic() + _GRACE_SECONDS, 0.001
    while process.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
