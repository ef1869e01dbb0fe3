"""Attempts summed up. Each counts in the period in which it ended.

An attempt never changes once it is stored. So the sums of each full block of them are stored too, and a report reads
attempts only in the blocks at the ends of its period. Sums that are missing or no longer hold are passed over.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from datetime import date, datetime, tzinfo

import msgspec

from rmgr.model.limits import MAX_PAGE
from rmgr.model.records import AttemptRecord
from rmgr.model.usageviews import Booked, Usage, Waste
from rmgr.store.history import AttemptFilter, Extent, History

_PERIODS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
GROUPINGS = ("user", "project", "queue", "host", "name", *_PERIODS)
# All other groupings but by host and name can be worked out from these.
_OF_A_BLOCK = ("user", "project", "queue", "day")
BLOCK_ATTEMPTS = 10_000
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


class _Block(msgspec.Struct, array_like=True):
    # The sums hold for as long as these do. The extent changes when some of the block is purged.
    extent: Extent
    zone: str
    fields: tuple[str, ...]
    # Read only if they do.
    sums: msgspec.Raw


_FIELDS = (*Usage.__struct_fields__, *Waste.__struct_fields__)
_decode_block = msgspec.msgpack.Decoder(_Block).decode
_decode_sums = msgspec.msgpack.Decoder(list[Usage]).decode


def stored_sums(history: History, after: int, extent: Extent, zone: tzinfo) -> list[Usage] | None:
    """Of the block that follows that id."""
    with contextlib.suppress(msgspec.DecodeError, ValueError, TypeError):
        block = _decode_block(history.sums(after) or b"")
        if (block.extent, block.zone, block.fields) == (extent, str(zone), _FIELDS):
            return _decode_sums(block.sums)
    return None


def sum_up_block(history: History, after: int, zone: tzinfo) -> bytes | None:
    """What to store for it, unless it has that already or a damaged attempt, of which each report is to tell."""
    last = after + BLOCK_ATTEMPTS
    extent = history.extent_of_attempts(after, last)
    if not extent.attempts or stored_sums(history, after, extent, zone) is not None:
        return None
    tally = Tally(AttemptFilter(), _OF_A_BLOCK, None, zone)
    for _ in tally._read_each(history, after, last):
        pass
    sums = msgspec.Raw(msgspec.msgpack.encode(list(tally._totals.values())))
    return None if tally.damaged else msgspec.msgpack.encode(_Block(extent, str(zone), _FIELDS, sums))


class Tally:
    def __init__(self, wanted: AttemptFilter, by: Sequence[str], only_host: str | None, zone: tzinfo) -> None:
        self._wanted, self._by, self._only_host, self._zone = wanted, by, only_host, zone
        self._totals: dict[tuple[str, ...], Usage] = {}
        self._steps: Iterator[bool] | None = None
        self.damaged = 0

    def step(self, history: History) -> bool:
        """Adds some more. False once it has them all."""
        self._steps = self._steps or self._read(history)
        return next(self._steps, False)

    def _read(self, history: History) -> Iterator[bool]:
        ids, up_to = history.ids_of_attempts(self._wanted), self._wanted.up_to
        last = ids.stop - 1 if up_to is None else min(ids.stop - 1, up_to)
        by_blocks = not (self._only_host or {"host", "name"}.intersection(self._by))
        read = self._read_block if by_blocks else self._read_each
        for after in range(max(ids.start - 1, 0) // BLOCK_ATTEMPTS * BLOCK_ATTEMPTS, last, BLOCK_ATTEMPTS):
            yield from read(history, after, min(after + BLOCK_ATTEMPTS, last))
            if after + BLOCK_ATTEMPTS < last:
                yield True

    def _read_each(self, history: History, after: int, last: int) -> Iterator[bool]:
        while True:
            attempts, more, damaged = history.attempts_by_id(self._wanted, after, last, MAX_PAGE)
            self.damaged += damaged
            for attempt in attempts:
                self._add(attempt)
            if not more:
                return
            after = more[1]
            yield True

    def _read_block(self, history: History, after: int, last: int) -> Iterator[bool]:
        wanted, extent = self._wanted, history.extent_of_attempts(after, last)
        if not extent.attempts:
            return
        is_inside = (wanted.since or 0) <= extent.first_end and (
            wanted.until is None or extent.last_end < wanted.until
        )
        if is_inside and (sums := stored_sums(history, after, extent, self._zone)) is not None:
            self._add_sums(sums)
        else:
            yield from self._read_each(history, after, last)

    def _add_sums(self, sums: list[Usage]) -> None:
        wanted = {field: it for field in ("user", "project", "queue") if (it := getattr(self._wanted, field))}
        for part in sums:
            if wanted.items() <= (group := part.group).items():
                day = date.fromisoformat(group["day"])
                key = tuple(day.strftime(_PERIODS[it]) if it in _PERIODS else group[it] for it in self._by)
                _merge(self._total(key), part)

    def _total(self, key: tuple[str, ...]) -> Usage:
        if key not in self._totals:
            self._totals[key] = Usage(dict(zip(self._by, key, strict=True)), 0, 0, 0.0, 0.0, 0.0, 0.0, 0)
        return self._totals[key]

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
            usage = self._total(key)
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


def _merge(total: Usage, part: Usage) -> None:
    for field in Usage.__struct_fields__:
        if isinstance(more := getattr(part, field), int | float):
            so_far = getattr(total, field) or 0
            setattr(total, field, max(so_far, more) if field.startswith("peak_") else so_far + more)
    for field in Waste.__struct_fields__:
        if more := getattr(part.waste, field):
            so_far = getattr(total.waste, field) or Booked()
            summed = Booked(
                so_far.attempts + more.attempts, so_far.booked + more.booked, so_far.used + more.used
            )
            setattr(total.waste, field, summed)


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
