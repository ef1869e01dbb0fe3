"""Jobs and hosts as job control sees them, and the tests that it applies to them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rmgr.model.indices import Fact
from rmgr.model.reasons import Reason
from rmgr.model.records import LockRecord
from rmgr.policy.rules import Rules

LOAD_CODES = ("load", "stop_condition")
SOMEONE_THERE_SECONDS = 60.0
_NONE_HELD: Mapping[str | None, float] = {}


class Subject:
    """One attempt of a job. It is to be suspended exactly while `reasons` is not empty."""

    __slots__ = (
        "age", "calm_needed", "ending", "exclusive", "finishing", "id", "paced", "reasons",
        "relapses", "resumed_at", "seats", "urgent", "warned_at",
    )  # fmt: skip

    def __init__(self, id: str, age: tuple[float, ...], exclusive: bool = False) -> None:
        self.id = id
        # Lower is older.
        self.age = age
        self.exclusive = exclusive
        self.seats: list[Seat] = []
        self.reasons: tuple[Reason, ...] = ()
        self.urgent = False
        self.finishing = False
        self.ending = False
        self.warned_at: float | None = None
        # How load last stopped it, and how long it must therefore wait.
        self.paced = False
        self.calm_needed = 0.0
        self.relapses = 0
        self.resumed_at = -math.inf

    def stopped_by_load(self) -> bool:
        return any(reason.code in LOAD_CODES for reason in self.reasons)

    def stopped_by_system(self) -> bool:
        return any(reason.code != "user" for reason in self.reasons)


class Site:
    """One host."""

    __slots__ = ("facts", "last_resume_at", "last_stop_at", "live", "load", "locks", "name", "seats")

    def __init__(self, name: str) -> None:
        self.name = name
        self.live = False
        self.load: dict[str, float] = {}
        self.facts: Mapping[str, Fact] = {}
        self.locks: tuple[LockRecord, ...] = ()
        self.seats: dict[str, Seat] = {}
        self.last_stop_at = -math.inf
        self.last_resume_at = -math.inf

    def someone_there(self) -> bool:
        return self.load.get("it", math.inf) < SOMEONE_THERE_SECONDS

    def running(self) -> list[Seat]:
        return [seat for seat in self.seats.values() if not seat.subject.reasons and not seat.subject.ending]


class Seat:
    """An attempt on one of its hosts."""

    __slots__ = ("clear_since", "held_since", "rules", "site", "subject")

    def __init__(self, subject: Subject, site: Site, rules: Rules) -> None:
        self.subject = subject
        self.site = site
        self.rules = rules
        # By index, or None for the condition.
        self.held_since: Mapping[str | None, float] = _NONE_HELD
        self.clear_since: float | None = None
        subject.seats.append(self)
        site.seats[subject.id] = self

    def leave(self) -> None:
        self.subject.seats.remove(self)
        del self.site.seats[self.subject.id]

    def rank(self) -> tuple[float, ...]:
        """Lower resumes first and stops last."""
        return (-self.rules.queue.priority, *self.subject.age)


class Match(NamedTuple):
    reason: Reason
    paced: bool
    driven_by_jobs: bool


def stop_matches(site: Site, rules: Rules, load: Mapping[str, float]) -> list[Match]:
    matches = []
    for limit in rules.stop:
        value = load.get(limit.index.name)
        if value is not None and limit.reached_by(value):
            reason = limit.reason("load", site.name, value)
            matches.append(Match(reason, limit.index.paced, limit.index.driven_by_jobs))
    if rules.stop_when and rules.stop_when.evaluate(load, site.facts):
        reason = Reason("stop_condition", site.name, detail=rules.stop_when.text)
        matches.append(Match(reason, True, rules.jobs_drive_stop_when or _rests_on_held(site, rules, load)))
    return matches


def _rests_on_held(site: Site, rules: Rules, load: Mapping[str, float]) -> bool:
    """The condition is true by what a suspended job would still hold, and by nothing else."""
    condition, held = rules.stop_when, rules.book.held_by_jobs
    if condition is None or condition.names.isdisjoint(held):
        return False
    alone = condition.evaluate({name: load[name] for name in held if name in load}, site.facts)
    return bool(alone) and not condition.evaluate(_without(load, held), site.facts)


def _without(load: Mapping[str, float], names: frozenset[str]) -> dict[str, float]:
    return {name: value for name, value in load.items() if name not in names}


def refusal(site: Site, rules: Rules, wall: float) -> Reason | None:
    """Why these rules let no job start here now."""
    if window := rules.closed_window(rules.start_windows, wall):
        return Reason("host_window", site.name, detail=window.text)
    for name in rules.book.required:
        if name not in site.load:
            return Reason("index_unknown", site.name, name)
    for limit in rules.sched:
        value = site.load.get(limit.index.name)
        if value is not None and not limit.allows(value):
            return limit.reason("host_load", site.name, value)
    for match in stop_matches(site, rules, site.load):
        found = match.reason
        if found.code == "load":
            return Reason("host_stop", site.name, found.index, found.value, found.threshold, found.unit)
        return found
    return None


def resume_obstacles(seat: Seat, first_on_idle_host: bool) -> Iterator[Reason]:
    """What keeps this host from letting the job's load reasons lift."""
    site, rules = seat.site, seat.rules
    if not site.live:
        yield Reason("needs_value", site.name, "the load")
        return
    tested = {limit.index.name for limit in rules.stop}
    own = [reason for reason in seat.subject.reasons if reason.host == site.name]
    # A threshold that a reload removed holds nothing back.
    stopped_by = [reason.index for reason in own if reason.code == "load" and reason.index in tested]
    for name in dict.fromkeys((*stopped_by, *rules.book.required)):
        if name not in site.load:
            yield Reason("needs_value", site.name, name)
    condition = rules.stop_when
    by_condition = any(reason.code == "stop_condition" for reason in own)
    if condition and by_condition and condition.evaluate(site.load, site.facts) is None:
        yield Reason("needs_value", site.name, f"the value of {condition.text}")

    load = site.load
    if first_on_idle_host and rules.queue.spare_last_job and not site.someone_there():
        load = _without(load, rules.book.held_by_jobs)
    matched = {match.reason.index: match.reason for match in stop_matches(site, rules, load)}
    # What would stop the job again at once is never waived: only what the last running job is spared from.
    for match in stop_matches(site, rules, site.load) if load is not site.load else ():
        if not match.driven_by_jobs:
            matched[match.reason.index] = match.reason
    if None in matched:
        yield Reason("needs_condition_false", site.name, detail=matched.pop(None).detail)
    if rules.resume_when:
        holds = rules.resume_when.evaluate(load, site.facts)
        only_waived = holds is None and rules.resume_when.evaluate(site.load, site.facts) is not None
        if not holds and not only_waived:
            yield Reason("needs_condition_true", site.name, detail=rules.resume_when.text)
    else:
        for limit in rules.sched:
            value = load.get(limit.index.name)
            if value is not None and not limit.allows(value):
                matched.pop(limit.index.name, None)
                yield limit.reason("needs_sched", site.name, value)
    for found in matched.values():
        yield Reason("needs_below_stop", site.name, found.index, found.value, found.threshold, found.unit)
