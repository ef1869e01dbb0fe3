"""Attempts summed up. Each counts in the period in which it ended."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime, tzinfo

from rmgr.model.records import AttemptRecord
from rmgr.model.views import Usage

_PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
GROUPINGS = ("user", "queue", "host", "name", *_PERIODS)


def sum_up(
    attempts: Iterable[AttemptRecord], by: Sequence[str], only_host: str | None, zone: tzinfo
) -> list[Usage]:
    """By host, a job on several is split between them in proportion to its slots."""
    totals: dict[tuple[str, ...], Usage] = {}
    for attempt in attempts:
        shares = {"": 1.0}
        if only_host or "host" in by:
            slots = sum(attempt.hosts.values())
            shares = {
                h: n / slots
                for h, n in attempt.hosts.items()
                if not only_host or h.lower() == only_host.lower()
            }
        for host, share in shares.items():
            key = tuple(host if field == "host" else _value(attempt, field, zone) for field in by)
            usage = totals.get(key)
            if usage is None:
                usage = totals[key] = Usage(dict(zip(by, key, strict=True)), 0, 0, 0.0, 0.0, 0.0, 0.0, 0)
            usage.cpu_seconds += attempt.cpu_seconds * share
            usage.peak_mem = max(usage.peak_mem, attempt.peak_mem)
            if attempt.task is None:
                usage.attempts += 1
                usage.failed += attempt.result.reason.code != "exit" or attempt.result.exit_code != 0
                usage.slot_seconds += attempt.run_seconds * attempt.slots * share
                usage.run_seconds += attempt.run_seconds
                usage.suspended_seconds += attempt.suspended_seconds
    return [totals[key] for key in sorted(totals)]


def _value(attempt: AttemptRecord, field: str, zone: tzinfo) -> str:
    if field in _PERIODS:
        return datetime.fromtimestamp(attempt.ended_at, zone).strftime(_PERIODS[field])
    return str(getattr(attempt, field))
