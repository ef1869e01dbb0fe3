"""The notices that have yet to be sent."""

from __future__ import annotations

from collections import Counter

from rmgr.model.records import NoticeRecord


class Backlog:
    """Of one destination. It is never empty."""

    def __init__(self, mono: float) -> None:
        # By key in the store, oldest first.
        self.notices: dict[str, NoticeRecord] = {}
        # How many rows there are of each type of event.
        self.rows: Counter[str] = Counter()
        self.added_at = mono

    def put(self, key: str, notice: NoticeRecord) -> None:
        self.rows[notice.type] += key not in self.notices
        self.notices[key] = notice

    def remove(self, key: str) -> None:
        self.rows[self.notices.pop(key).type] -= 1

    def count(self) -> int:
        return sum(notice.count for notice in self.notices.values())
