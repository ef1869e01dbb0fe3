"""A queue's and a host's settings, merged and compiled into what job control tests."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from datetime import tzinfo

from msgspec import Struct

from rmgr.model.config import HostConfig, QueueConfig
from rmgr.model.indices import HELD_BY_SUSPENDED_JOBS, Fact, Index, Kind
from rmgr.model.reasons import Reason
from rmgr.policy.expression import Expression, compile_expression
from rmgr.policy.windows import Window, parse_window


class Limit(Struct, frozen=True):
    index: Index
    threshold: float

    def reached_by(self, value: float) -> bool:
        return value >= self.threshold if self.index.worse == "higher" else value <= self.threshold

    def allows(self, value: float) -> bool:
        return value <= self.threshold if self.index.worse == "higher" else value >= self.threshold

    def reason(self, code: str, host: str, value: float) -> Reason:
        return Reason(code, host, self.index.name, value, self.threshold, self.index.unit)


class Rulebook:
    """What is the same for the whole cluster. Each expression and window is parsed once."""

    def __init__(
        self, indices: Mapping[str, Index], kinds: Mapping[str, Kind], zone: tzinfo, control_interval: float
    ) -> None:
        self.indices = indices
        self.kinds = kinds
        self.zone = zone
        self.control_interval = control_interval
        self.required = tuple(name for name, index in indices.items() if index.required)
        self.held_by_jobs = frozenset(
            name for name in HELD_BY_SUSPENDED_JOBS if name in indices and indices[name].driven_by_jobs
        )
        self.in_bytes = tuple(name for name, index in indices.items() if index.unit == "bytes")
        self.order = {name: position for position, name in enumerate(indices)}
        self._expressions: dict[str, Expression] = {}
        self._windows: dict[str, Window] = {}

    def expression(self, text: str | None) -> Expression | None:
        if text is None:
            return None
        if text not in self._expressions:
            self._expressions[text] = compile_expression(text, self.kinds)
        return self._expressions[text]

    def windows(self, *texts: str | None) -> tuple[Window, ...]:
        for text in texts:
            if text is not None and text not in self._windows:
                self._windows[text] = parse_window(text)
        return tuple(self._windows[text] for text in texts if text is not None)

    def strictest(self, *tables: Mapping[str, float]) -> tuple[Limit, ...]:
        limits = []
        for name, index in self.indices.items():
            if thresholds := [table[name] for table in tables if name in table]:
                limits.append(Limit(index, min(thresholds) if index.worse == "higher" else max(thresholds)))
        return tuple(limits)


class Rules:
    """The rules for one queue's jobs on one kind of host."""

    def __init__(self, book: Rulebook, queue: QueueConfig, host: HostConfig) -> None:
        self.book = book
        self.queue = queue
        self.stop = book.strictest(queue.stop, host.stop)
        self.sched = book.strictest(queue.sched, host.sched)
        self.stop_when = book.expression(queue.stop_when)
        self.resume_when = book.expression(queue.resume_when)
        self.run_windows = book.windows(queue.run_window, host.run_window)
        self.start_windows = self.run_windows + book.windows(queue.dispatch_window, host.dispatch_window)
        # Static facts in a condition change nothing about who drives it.
        named = [
            book.indices[n] for n in (self.stop_when.names if self.stop_when else ()) if n in book.indices
        ]
        self.jobs_drive_stop_when = bool(named) and all(index.driven_by_jobs for index in named)
        self.can_stop = bool(self.stop or self.stop_when or self.run_windows)
        self.can_refuse = bool(self.can_stop or self.sched or self.start_windows or book.required)

    def closed_window(self, windows: tuple[Window, ...], wall: float) -> Window | None:
        for window in windows:
            if not window.is_open(wall, self.book.zone):
                return window
        return None


class Calm:
    """One quick test that none of several rules has anything to say about a load. Most vectors pass it."""

    def __init__(self, every: Collection[Rules]) -> None:
        self._can_tell = not any(rules.start_windows or rules.book.required for rules in every)
        self._conditions = tuple({rules.stop_when: None for rules in every if rules.stop_when})
        bounds: dict[str, tuple[float, float]] = {}
        for limit in (limit for rules in every for limit in (*rules.stop, *rules.sched)):
            low, high = bounds.get(limit.index.name, (-math.inf, math.inf))
            if limit.index.worse == "higher":
                bounds[limit.index.name] = low, min(high, limit.threshold)
            else:
                bounds[limit.index.name] = max(low, limit.threshold), high
        self._bounds = tuple((name, low, high) for name, (low, high) in bounds.items())

    def holds(self, load: Mapping[str, float], facts: Mapping[str, Fact]) -> bool:
        for name, low, high in self._bounds:
            if name in load and not low < load[name] < high:
                return False
        for condition in self._conditions:
            if condition.evaluate(load, facts):
                return False
        return self._can_tell
