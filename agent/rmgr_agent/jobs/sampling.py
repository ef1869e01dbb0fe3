"""Samples what each attempt uses, says when that is worth a report, and keeps it for the next agent."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from rmgr_agent.gpus.use import sample_gpus
from rmgr_agent.jobs.attempt.attempt import Attempt
from rmgr_agent.jobs.attempt.uselog import FIRST_STEP, UseLog
from rmgr_agent.jobs.executor import LocalExecutor
from rmgr_agent.jobs.services import HostServices

_SAVE_EVERY_SECONDS = 60.0
# A young attempt is reported only when its peak has grown by this factor, or its CPU time by a second.
_GROWTH = 1.25
# One that is younger may well end before anyone looks.
_FIRST_REPORT_SECONDS = 0.5
_LENGTH_BYTES = 4


@dataclass(slots=True)
class _Pace:
    due_at: float = 0.0
    saved_at: float | None = None
    told_mem: int = 0
    told_cpu_seconds: float = 0.0


class Sampling:
    """An attempt that begins and ends between two rounds costs nothing here."""

    def __init__(self, services: HostServices) -> None:
        self._services = services
        # Apart from the journals, which only grow.
        self._directory = os.path.join(services.files.agent_directory, "use")
        self._paces: dict[str, _Pace] = {}
        # To report when the master next asks; and at the end of this round, since it has a peak of 0 or far too low.
        self.unreported: set[str] = set()
        self.urgent: set[str] = set()

    def look(self, attempt: Attempt, executor: LocalExecutor, now: float) -> int | None:
        """Each round. Returns the memory that it uses, where no cgroup limits that and it was sampled."""
        progress, start, began = attempt.progress, attempt.start, attempt.began_at()
        if attempt.rebooted or (began is None and attempt.first_host):
            return None
        log = attempt.use = attempt.use or UseLog(began or now, len(start.gpus))
        pace = self._paces.get(attempt.name) or self._paces.setdefault(attempt.name, _Pace())
        due, running = now >= pace.due_at, progress.pause != "frozen"
        sampled = self._look_at_memory(attempt, executor, log, now, due)
        stock = self._services.gpus.watch.stock
        if start.gpus and stock.taken_at > log.began + log.gpu_at + 0.001:
            log.take_gpus(stock.taken_at, sample_gpus(stock, start.gpus), running)
        if due:
            self.look_at_cpu(attempt, now)
            age = now - log.began
            pace.due_at = now + (FIRST_STEP if age >= FIRST_STEP else min(age, FIRST_STEP - age))
            grown = _FIRST_REPORT_SECONDS <= age < FIRST_STEP and progress.peak_mem > _GROWTH * pace.told_mem
            if running and (age >= FIRST_STEP or grown or progress.cpu_seconds > pace.told_cpu_seconds + 1):
                pace.told_mem, pace.told_cpu_seconds = progress.peak_mem, progress.cpu_seconds
                (self.urgent if grown else self.unreported).add(attempt.name)
            if age >= FIRST_STEP and (pace.saved_at is None or now - pace.saved_at >= _SAVE_EVERY_SECONDS):
                self.save(attempt, now)
        return None if executor.tracker.counts_memory else sampled

    def _look_at_memory(
        self, attempt: Attempt, executor: LocalExecutor, log: UseLog, now: float, due: bool
    ) -> int | None:
        """With a limit it is sampled each round: to enforce that, and so that a lower one can be suggested."""
        progress, limit, tracker = attempt.progress, attempt.start.mem, executor.tracker
        if progress.pause == "frozen":
            log.take_mem(now, log.mem, running=False)
            return None
        charged = tracker.charged_bytes() if limit else None
        if due or not progress.peak_mem or (limit and charged is None):
            used = max(executor.sample_memory(), charged or 0)
        elif charged is None:
            return None
        else:
            used = charged
        progress.peak_mem = max(progress.peak_mem, used)
        log.take_mem(now, used)
        return used

    def look_at_cpu(self, attempt: Attempt, now: float) -> None:
        progress = attempt.progress
        if attempt.use and not (progress.result or attempt.rebooted):
            progress.cpu_seconds = max(progress.cpu_seconds, attempt.executor.cpu_seconds())
            attempt.use.take_cpu(now, progress.cpu_seconds)

    def save(self, attempt: Attempt, now: float) -> None:
        """Written in place: truncating or renaming makes ext4 write to the disk at once."""
        if attempt.use and (pace := self._paces.get(attempt.name)):
            pace.saved_at, body = now, msgspec.msgpack.encode(attempt.use)
            # Without it, the next agent only knows less.
            with contextlib.suppress(OSError):
                os.makedirs(self._directory, 0o700, exist_ok=True)
                fd = os.open(os.path.join(self._directory, attempt.name), os.O_WRONLY | os.O_CREAT, 0o600)
                try:
                    os.write(fd, len(body).to_bytes(_LENGTH_BYTES) + body)
                finally:
                    os.close(fd)

    def recover(self, attempt: Attempt) -> None:
        progress = attempt.progress
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            with open(os.path.join(self._directory, attempt.name), "rb") as file:
                self._paces[attempt.name] = _Pace(saved_at=0.0)
                length = int.from_bytes(file.read(_LENGTH_BYTES))
                log = attempt.use = msgspec.msgpack.decode(file.read()[:length], type=UseLog)
            progress.peak_mem = max(progress.peak_mem, log.peak_mem)
            progress.cpu_seconds = max(progress.cpu_seconds, log.cpu_seconds)

    def forget(self, name: str) -> None:
        if (pace := self._paces.pop(name, None)) and pace.saved_at is not None:
            self._remove(name)

    def sweep(self, live: Collection[str]) -> None:
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._directory)).difference(live):
                self._remove(name)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._directory, name))
