"""Times taken at a job's own process."""

from __future__ import annotations

import mmap
import os
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.stack import until

_TICKER = """
import mmap, struct, sys, time
page = mmap.mmap((file := open(sys.argv[1], "r+b")).fileno(), 8)
while True:
    page[:] = struct.pack("d", time.time())
    time.sleep(0.0001)
"""
_QUIET_SECONDS = 0.15


class Ticker:
    """A job that writes the time to shared memory about every 0.2 ms, so its last tick is when it stopped."""

    def __init__(self, directory: Path) -> None:
        path = directory / "ticks"
        path.write_bytes(bytes(8))
        with open(path, "r+b") as file:
            self._page = mmap.mmap(file.fileno(), 8)
        (directory / "ticker.py").write_text(_TICKER)
        self.command = [sys.executable, "-I", "-S", str(directory / "ticker.py"), str(path)]

    def _last(self) -> float:
        return float(struct.unpack("d", self._page[:])[0])

    def stop_delays(
        self, stop: Callable[[], object], resume: Callable[[], object], trials: int
    ) -> list[float]:
        delays = []
        for _ in range(trials):
            until(lambda: time.time() - self._last() < 0.01)
            time.sleep(_QUIET_SECONDS)
            began = time.time()
            stop()
            until(lambda: time.time() - self._last() > _QUIET_SECONDS, pause=0.05)
            delays.append(self._last() - began)
            resume()
        return delays


def start_delays(directory: Path, submit: Callable[[list[str], str], object], trials: int) -> list[float]:
    """`submit` takes a command and its output file. The job is `date`, so its own loading counts against us."""
    delays = []
    for _ in range(trials):
        output = directory / f"started-{time.time_ns()}"
        time.sleep(_QUIET_SECONDS)
        began = time.time()
        submit(["/bin/date", "+%s.%N"], str(output))
        delays.append(float(until(lambda: output.exists() and output.read_text(), pause=0.05)) - began)  # noqa: B023
    return delays


MORE_RANKS, OUTPUT_BYTES = 63, 200_000_000


def more_ranks_script(launcher: str) -> str:
    """For bash. It prints the time before and after one rank, and after all; `launcher` has {} for their number."""
    one, every = launcher.format(1), launcher.format(MORE_RANKS + 1)
    return f"set -e; echo $EPOCHREALTIME; {one}; echo $EPOCHREALTIME; {every}; echo $EPOCHREALTIME"


def more_ranks_seconds(printed: str) -> float:
    before, one, every = map(float, printed.replace(",", ".").split())
    return (every - one) - (one - before)


def output_seconds(launcher: list[str], size: int, env: dict[str, str] | None = None) -> float:
    """From a job's first byte to its last, as they come out of the command that waits for it."""
    command = [*launcher, "head", "-c", str(size), "/dev/zero"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env, cwd="/") as job:
        assert job.stdout
        count, began = len(os.read(job.stdout.fileno(), 1)), time.perf_counter()
        buffers = [bytearray(2**20)]
        while count < size and (more := os.readv(job.stdout.fileno(), buffers)):
            count += more
        seconds = time.perf_counter() - began
    if count != size:
        raise RuntimeError(f"{count} bytes of {size} came through {launcher}")
    return seconds
