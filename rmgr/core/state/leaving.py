"""How long a job takes to leave its hosts."""

from __future__ import annotations

from typing import NamedTuple

from rmgr.model.config import QueueConfig
from rmgr.model.records import JobRecord
from rmgr.model.warning import parse_warning

# For a checkpoint to reach the file store, once the job has exited.
_SAVING_SECONDS = 60.0


class Leaving(NamedTuple):
    movable: bool
    grace: float | None
    warn: str | None
    saves: bool

    @classmethod
    def of(cls, record: JobRecord) -> Leaving:
        launch = record.launch
        return cls(record.rerunnable, launch.grace, launch.warn, bool(launch.snapshot and launch.checkpoint))

    def grace_in(self, queue: QueueConfig) -> float:
        """A job that takes minutes to save its work before its time limit takes as long when it is evicted."""
        if self.grace is None and self.warn is None:
            return queue.kill_grace
        wanted = self.grace or max(parse_warning(self.warn or "")[1], queue.kill_grace)
        return min(wanted, max(queue.max_grace, queue.kill_grace))

    def to_move(self, queue: QueueConfig) -> float:
        return self.grace_in(queue) + _SAVING_SECONDS * self.saves

    def past_limit(self, queue: QueueConfig) -> float:
        """A job that has asked for no grace is taken to end at the signal."""
        return self.grace_in(queue) if self.grace else 0.0
