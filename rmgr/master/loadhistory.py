"""The last hour of each host's load, and the spans in which its jobs were suspended. In memory only.

Load is sampled from the host table on a timer, so a vector costs nothing more. The step is the finest
at which the whole cluster's hour fits in `BUDGET_BYTES`.
"""

from __future__ import annotations

import asyncio
import math
from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import repeat

from rmgr.core.state.effects import Event
from rmgr.core.state.facts import State
from rmgr.model.reasons import Reason

WINDOW_SECONDS = 3600
BUDGET_BYTES = 64 * 2**20
MAX_ENDED_SPANS = 50_000
MAX_CHANGES = 20
_STEPS_SECONDS = (5, 10, 15, 30, 60, 120, 300, 600, 1200, 3600)
_HOSTS_PER_TURN = 250
_ENDS_A_SPAN = frozenset(
    f"job.{kind}" for kind in ("resumed", "running", "pending", "unknown", "done", "failed", "cancelled")
)


def step_for(hosts: int, indices: int) -> int:
    row_bytes = 8 + 4 * indices
    fitting = (step for step in _STEPS_SECONDS if hosts * row_bytes * WINDOW_SECONDS / step <= BUDGET_BYTES)
    return next(fitting, WINDOW_SECONDS)


class Series:
    """One host's samples, oldest first: a row of 32-bit floats for each monotonic time. NaN is unknown."""

    __slots__ = ("names", "times", "values")

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.times = array("d")
        self.values = array("f")

    def add(self, mono: float, names: tuple[str, ...], load: Mapping[str, float], step: int) -> None:
        if names != self.names:
            columns = [self.column(name) for name in names]
            self.values = array("f", (value for row in zip(*columns, strict=True) for value in row))
            self.names = names
        width = len(names)
        while self.times and self.times[0] <= mono - WINDOW_SECONDS:
            del self.times[0], self.values[:width]
        # The cluster has grown, and the step with it.
        while len(self.times) > WINDOW_SECONDS // step + 1:
            kept = range(0, len(self.times), 2)
            self.values = array(
                "f", (v for row in kept for v in self.values[row * width : (row + 1) * width])
            )
            self.times = self.times[::2]
        self.times.append(mono)
        self.values.fromlist(list(map(load.get, names, repeat(math.nan))))

    def column(self, name: str) -> array[float]:
        if name not in self.names:
            return array("f", [math.nan]) * len(self.times)
        return self.values[self.names.index(name) :: len(self.names)]


@dataclass(slots=True)
class Span:
    job: str
    hosts: tuple[str, ...]
    reasons: tuple[Reason, ...]
    # Monotonic.
    since: float
    until: float | None = None
    began_earlier: bool = False
    # The latest times at which its reasons changed, each with all that held from then on.
    changes: tuple[tuple[float, tuple[Reason, ...]], ...] = ()
    changes_left_out: int = 0

    def follow(self, mono: float, reasons: tuple[Reason, ...]) -> None:
        if not self.reasons:
            self.reasons = reasons
        elif reasons and reasons != (self.changes[-1][1] if self.changes else self.reasons):
            self.changes_left_out += len(self.changes) == MAX_CHANGES
            self.changes = (*self.changes, (mono, reasons))[-MAX_CHANGES:]


class LoadHistory:
    def __init__(self) -> None:
        self.step = _STEPS_SECONDS[0]
        self.series: dict[str, Series] = {}
        self._open: dict[str, Span] = {}
        self._ended: deque[Span] = deque(maxlen=MAX_ENDED_SPANS)
        # Monotonic. Of what came before, anything may be missing.
        self.complete_since = -math.inf

    async def sample(self, state: State) -> None:
        hosts, names, mono = list(state.hosts), tuple(state.compiled.book.indices), state.now.mono
        self.step = step_for(len(hosts), len(names))
        # Built anew, so that a host that was removed is forgotten.
        sampled = {}
        for position, host in enumerate(hosts, 1):
            series = sampled[host.name] = self.series.get(host.name) or Series(names)
            series.add(mono, names, host.controlled.load, self.step)
            if position % _HOSTS_PER_TURN == 0:
                await asyncio.sleep(0)
        self.series = sampled

    def note(self, state: State, event: Event) -> None:
        id = event.subject
        if event.type == "job.suspended" and (job := state.jobs.get(id)) and job.record.parts:
            hosts = tuple(part.host for part in job.record.parts)
            reasons = () if isinstance(event.why, str) else event.why
            mono = state.now.to_mono(event.at)
            self._open.setdefault(id, Span(id, hosts, reasons, mono)).follow(mono, reasons)
        elif event.type in _ENDS_A_SPAN and id in self._open:
            self._end(id, state.now.to_mono(event.at))

    def catch_up(self, state: State) -> None:
        """Where events were not seen: makes the open spans those of the jobs that are suspended now."""
        self.complete_since = state.now.mono
        suspended = {
            job.id: job.record
            for queue in state.queues.values()
            for job in queue.booked.values()
            if job.record.state == "suspended"
        }
        for id in self._open.keys() - suspended.keys():
            self._end(id, state.now.mono)
        for id, record in suspended.items():
            since = state.now.to_mono(record.suspended_at or state.now.wall)
            hosts = tuple(part.host for part in record.parts)
            unseen = Span(id, hosts, record.reasons, since, began_earlier=record.suspended_at is None)
            self._open.setdefault(id, unseen).follow(state.now.mono, record.reasons)

    def _end(self, id: str, mono: float) -> None:
        span = self._open.pop(id)
        span.until = max(mono, span.since)
        if len(self._ended) == MAX_ENDED_SPANS:
            self.complete_since = max(self.complete_since, self._ended[0].until or 0.0)
        self._ended.append(span)

    def spans(self, host: str, mono: float) -> list[Span]:
        found = [
            span
            for span in (*self._ended, *self._open.values())
            if host in span.hosts and (span.until is None or span.until > mono - WINDOW_SECONDS)
        ]
        return sorted(found, key=lambda span: span.since)
