"""A queue's switches and tallies."""

from __future__ import annotations

from collections import defaultdict

from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.model.config import QueueConfig
from rmgr.model.records import QueueRecord
from rmgr.policy.rules import Rulebook


class Queue:
    __slots__ = ("booked", "config", "counts", "hosts", "name", "record", "told_open")

    def __init__(self, name: str, config: QueueConfig, record: QueueRecord) -> None:
        self.name = name
        self.config = config
        self.record = record
        self.hosts: dict[Host, None] = {}
        # Unfinished jobs, in which each element of an array counts.
        self.counts: defaultdict[str, int] = defaultdict(int)
        self.booked: dict[str, Job] = {}
        self.told_open: bool | None = None

    @property
    def enabled(self) -> bool:
        return self.config.enabled if self.record.enabled is None else self.record.enabled

    @property
    def paused(self) -> bool:
        return self.config.paused if self.record.paused is None else self.record.paused

    def is_open(self, book: Rulebook, wall: float) -> bool:
        """Whether its own windows let jobs start."""
        windows = book.windows(self.config.run_window, self.config.dispatch_window)
        return all(window.is_open(wall, book.zone) for window in windows)
