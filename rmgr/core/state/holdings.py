"""What one user's jobs take of the master. `jobs.quotas` keeps it, and sets it against the limits."""

from __future__ import annotations

from collections import Counter

from rmgr.model.records import StoredRecord


class Holdings:
    __slots__ = ("blobs", "bytes", "jobs", "paid_for", "stored", "unsaved")

    def __init__(self) -> None:
        self.jobs = self.bytes = self.unsaved = 0
        # How many of their unfinished jobs have each.
        self.blobs: Counter[str] = Counter()
        self.paid_for: dict[str, None] = {}
        self.stored = StoredRecord()
