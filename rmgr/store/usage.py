"""Attempts summed up. Each counts in the period in which it ended."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, tzinfo

from rmgr.model.limits import MAX_PAGE
from rmgr.model.records import AttemptRecord
from rmgr.model.usageviews import Booked, Usage
from rmgr.store.history import AttemptFilter, History

_PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
GROUPINGS = ("user", "project", "queue", "host", "name", *_PERIODS)
# Someone, or the queue's policy, ended it on purpose.
_CANCELLING = frozenset(
    {
        "killed",
        "stopped",
        "evicted",
        "moved",
        "requeue",
        "own_requeue",
        "owner_killed",
        "memory_pressure",
        "displaced",
        "made_way",
    }
)


class Tally:
    def __init__(self, wanted: AttemptFilter, by: Sequence[str], only_host: str | None, zone: tzinfo) -> None:
        self._wanted, self._by, self._only_host, self._zone = wanted, by, only_host, zone
        self._totals: dict[tuple[str, ...], Usage] = {}
        self._after = (0.0, 0)
        self.damaged = 0

    def step(self, history: History) -> bool:
        """Adds some more. False once it has them all."""
        attempts, after, damaged = history.attempts(self._wanted, self._after, MAX_PAGE)
        self.damaged += damaged
        for attempt in attempts:
            self._add(attempt)
        self._after = after or self._after
        return after is not None

    def rows(self) -> list[Usage]:
        for usage in self._totals.values():
            if usage.gpus_unknown:
                # A sum that leaves some out is a lower bound, and one of 0 says nothing.
                usage.gpu_seconds = usage.gpu_seconds or None
                usage.suspended_gpu_seconds = usage.suspended_gpu_seconds or None
        return [self._totals[key] for key in sorted(self._totals)]

    def _shares(self, attempt: AttemptRecord) -> dict[str, float]:
        """By host, a job on several is split between them in proportion to its slots."""
        if not self._only_host and "host" not in self._by:
            return {"": 1.0}
        slots, only = sum(attempt.hosts.values()) or 1, self._only_host
        return {
            host: n / slots for host, n in attempt.hosts.items() if not only or host.lower() == only.lower()
        }

    def _add(self, attempt: AttemptRecord) -> None:
        for host, share in self._shares(attempt).items():
            key = tuple(host if field == "host" else self._value(attempt, field) for field in self._by)
            usage = self._totals.get(key)
            if usage is None:
                group = dict(zip(self._by, key, strict=True))
                usage = self._totals[key] = Usage(group, 0, 0, 0.0, 0.0, 0.0, 0.0, 0)
            usage.cpu_seconds += attempt.cpu_seconds * share
            usage.peak_mem = max(usage.peak_mem, attempt.peak_mem)
            if attempt.task is None:
                _count(usage, attempt)
                usage.slot_seconds += attempt.run_seconds * attempt.slots * share
                usage.run_seconds += attempt.run_seconds
                usage.suspended_seconds += attempt.suspended_seconds
            _add_gpus(usage, attempt, host)
            _add_waste(usage, attempt, share)

    def _value(self, attempt: AttemptRecord, field: str) -> str:
        if field in _PERIODS:
            return datetime.fromtimestamp(attempt.ended_at, self._zone).strftime(_PERIODS[field])
        return str(getattr(attempt, field) or "")


def _plus(sum_so_far: Booked | None, booked: float, used: float) -> Booked:
    total = sum_so_far or Booked()
    total.attempts += 1
    total.booked += booked
    total.used += min(used, booked)
    return total


def _add_gpus(usage: Usage, attempt: AttemptRecord, host: str) -> None:
    if attempt.gpus is None and attempt.task is None and not attempt.result.unstarted:
        usage.gpus_unknown += 1
        return
    gpus = (attempt.gpus or 0) / (len(attempt.hosts) if host else 1)
    if host and attempt.uneven_gpus:
        gpus = dict(zip(attempt.hosts, attempt.uneven_gpus, strict=False)).get(host, 0)
    seconds = gpus * attempt.run_seconds
    usage.gpu_seconds = (usage.gpu_seconds or 0.0) + seconds
    usage.suspended_gpu_seconds = (usage.suspended_gpu_seconds or 0.0) + gpus * attempt.suspended_seconds
    if seconds and (peak := attempt.peak_gpu_mem) is not None:
        usage.peak_gpu_mem = max(usage.peak_gpu_mem or 0, peak)
    if seconds and (use := attempt.gpu_use) is not None:
        usage.waste.gpu = _plus(usage.waste.gpu, seconds, seconds * use)


def _add_waste(usage: Usage, attempt: AttemptRecord, share: float) -> None:
    """An attempt with no peak was never measured, as when its host was lost at once."""
    waste, seconds = usage.waste, attempt.run_seconds * share
    if attempt.task is not None or not (seconds and attempt.peak_mem):
        return
    used = (attempt.cpu_seconds + attempt.task_cpu_seconds) * share
    waste.cpu = _plus(waste.cpu, attempt.slots * seconds, used)
    if attempt.mem:
        waste.mem = _plus(waste.mem, attempt.mem * seconds, attempt.peak_mem * seconds)


def _count(usage: Usage, attempt: AttemptRecord) -> None:
    result = attempt.result
    if result.reason.code in _CANCELLING:
        usage.attempts += 1
        usage.cancelled += 1
    elif result.unstarted:
        # A job that went on to run elsewhere has not failed, and has not run twice.
        usage.unstarted += 1
    else:
        usage.attempts += 1
        usage.failed += result.reason.code != "exit" or result.exit_code != 0
