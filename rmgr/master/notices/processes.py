"""Running the process that delivers a message, away from the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from rmgr.master.notices import worker
from rmgr.master.notices.wording import one_line
from rmgr.model.redaction import hide_urls
from rmgr.model.units import format_duration

_WORKER = (sys.executable, "-P", "-m", worker.__name__)
_OF_SYSTEMD = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_LAST_BYTES, _PIPE_BYTES = 1000, 2**16
_POLL_SECONDS = 0.05


class Failure(NamedTuple):
    why: str
    # Another try would fare no better.
    for_good: bool = False


class Process:
    def __init__(
        self, argv: Sequence[str], stdin: bytes, timeout: float, variables: Mapping[str, str] | None = None
    ) -> None:
        self._argv, self._stdin, self._timeout = argv, stdin, timeout
        self._env = {name: value for name, value in os.environ.items() if name not in _OF_SYSTEMD}
        self._env |= variables or {}
        self._child: subprocess.Popen[bytes] | None = None
        self._unwanted = False

    @classmethod
    def of_worker(cls, order: worker.Order) -> Process:
        return cls(_WORKER, json.dumps(order).encode(), order["timeout"])

    async def run(self) -> Failure | None:
        """On a thread that nothing waits for: an executor's would hold up the master's exit."""
        outcome: Future[Failure | None] = Future()
        outcome.set_running_or_notify_cancel()
        threading.Thread(
            target=lambda: outcome.set_result(self.run_here()), name="notice", daemon=True
        ).start()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            self._unwanted = True
            self._kill()

    def run_here(self) -> Failure | None:
        try:
            child = self._child = subprocess.Popen(
                self._argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=self._env,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            return Failure(f"cannot run {self._argv[0]}: {error}")
        with child:
            said = self._converse(child)
            if child.returncode is None:
                self._kill()
                return Failure(f"it did not finish within {format_duration(self._timeout)}")
        return self._failure(child.returncode, said) if child.returncode else None

    def _converse(self, child: subprocess.Popen[bytes]) -> bytes:
        """Unlike `communicate`, it keeps only the end of stderr, and does not wait for a daemon that holds that."""
        assert child.stdin and child.stderr
        deadline, unsent, said = time.monotonic() + self._timeout, memoryview(self._stdin), b""
        with selectors.PollSelector() as pipes:
            for pipe, event in ((child.stdin, selectors.EVENT_WRITE), (child.stderr, selectors.EVENT_READ)):
                os.set_blocking(pipe.fileno(), False)
                pipes.register(pipe, event)
            while child.returncode is None and not self._unwanted and time.monotonic() < deadline:
                for key, _ in pipes.select(_POLL_SECONDS if child.poll() is None else 0):
                    if key.fileobj is child.stderr:
                        more = os.read(key.fd, _PIPE_BYTES)
                        said = (said + more)[-_LAST_BYTES:]
                        if not more:
                            pipes.unregister(child.stderr)
                        continue
                    try:
                        unsent = unsent[os.write(key.fd, unsent) :]
                    except BrokenPipeError:
                        unsent = unsent[:0]
                    if not unsent:
                        pipes.unregister(child.stdin)
                        child.stdin.close()
        return said

    def _failure(self, status: int, said: bytes) -> Failure:
        words = one_line(hide_urls(" ".join(said.decode(errors="replace").split())), _LAST_BYTES)
        if self._argv is _WORKER and words:
            return Failure(words, status == worker.REJECTED)
        ended = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        return Failure(f"it {ended}" + (f": {words}" if words else ""))

    def _kill(self) -> None:
        if self._child and self._child.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)
