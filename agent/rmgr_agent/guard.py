"""Protecting the host's owner while there is no master: the same job control, applied to this host alone.

It only ever suspends and resumes. What it has decided, and the locks that users set meanwhile, go into
the next Hello, and the master adopts them. No I/O.
"""

from __future__ import annotations

from collections.abc import Iterable
from zoneinfo import ZoneInfo

from msgspec import Struct

from rmgr.model.clock import Now
from rmgr.model.config import QueueConfig
from rmgr.model.reasons import Reason
from rmgr.model.records import LockRecord
from rmgr.policy import jobcontrol
from rmgr.policy.controlled import ControlledHost, ControlledJob, JobOnHost, timed_rules
from rmgr.policy.rules import Rulebook, Rules
from rmgr.wire.messages import LockChange, Locks, Settings
from rmgr_agent.jobs.attempt.attempt import Attempt

# Stands in for the reasons that are not this host's to lift.
_HELD_ELSEWHERE = Reason("user")


class LockBook(Struct):
    """The master's last word on this host's locks, and what has been done here since."""

    locks: tuple[LockRecord, ...] = ()
    changes: tuple[LockChange, ...] = ()
    last_change: int = 0

    def told(self, word: Locks) -> LockBook:
        pending = tuple(change for change in self.changes if change.number > word.adopted)
        return LockBook(word.locks, pending, max(self.last_change, word.adopted))

    def changed(self, by: str, lock: LockRecord | None, evict: bool = False, kill: bool = False) -> LockBook:
        change = LockChange(self.last_change + 1, by, lock, evict, kill)
        return LockBook(
            self.locks, (*(other for other in self.changes if other.by != by), change), change.number
        )

    def in_force(self) -> tuple[LockRecord, ...]:
        by_author: dict[str, LockRecord | None] = {lock.by: lock for lock in self.locks}
        for change in self.changes:
            if not ((held := by_author.get(change.by)) and held.hard):
                by_author[change.by] = change.lock
        return tuple(filter(None, by_author.values()))


def rulebook_of(settings: Settings) -> Rulebook:
    indices = {index.name: index for index in settings.indices}
    return Rulebook(indices, settings.kinds, ZoneInfo(settings.timezone), settings.control_interval)


class Guard:
    """Made when the link is lost, and dropped when it is back."""

    def __init__(self, host: str, settings: Settings) -> None:
        self._settings = settings
        self._book = rulebook_of(settings)
        self._shared = [index.name for index in settings.indices if index.shared]
        self._host = ControlledHost(host)
        self._host.facts, self._host.live = settings.facts, True
        self._host.owner_rules = timed_rules(settings.owner_rules, float(settings.facts.get("ncpus", 1)))
        self._deadlines: dict[LockRecord, float] = {}

    def locks(self, book: LockBook, now: Now) -> tuple[LockRecord, ...]:
        """Those that have not run out, timed from when they were first seen here."""
        return tuple(
            lock
            for lock in book.in_force()
            if lock.until is None or now.mono < self._deadlines.setdefault(lock, now.to_mono(lock.until))
        )

    def review(
        self, attempts: Iterable[Attempt], book: LockBook, load: dict[str, float], now: Now
    ) -> list[Attempt]:
        """Sets the attempts' local reasons, and returns those for which they have changed."""
        host = self._host
        host.locks = self.locks(book, now)
        # This host's own reading of a shared index is not the cluster's value.
        host.load = {name: value for name, value in load.items() if name not in self._shared}
        live = {attempt.name: attempt for attempt in attempts if not attempt.progress.result}
        for name in host.jobs.keys() - live.keys():
            host.jobs[name].leave()
        for name, attempt in live.items():
            controlled = (host.jobs.get(name) or self._take_in(attempt)).job
            controlled.finishing, controlled.ending = attempt.finishing, attempt.progress.ending is not None
        outcome = jobcontrol.review(host, now, fresh_load=True)
        for controlled in outcome.warned:
            if signal := controlled.on_hosts[0].rules.queue.window_signal:
                live[controlled.id].executor.signal(signal)
        for name, controlled in outcome.changed.items():
            kept = [reason for reason in live[name].reasons if not self._is_local(reason)]
            live[name].progress.local_reasons = (*kept, *filter(self._is_local, controlled.reasons))
        return [live[name] for name in outcome.changed]

    def _is_local(self, reason: Reason) -> bool:
        return reason.code in jobcontrol.JOB_CONTROL_CODES and reason.host == self._host.name

    def _take_in(self, attempt: Attempt) -> JobOnHost:
        start, settings = attempt.start, self._settings
        controlled = ControlledJob(attempt.name, start.age, start.exclusive)
        controlled.urgent = attempt.progress.order.urgent
        on_host = JobOnHost(
            controlled,
            self._host,
            Rules(self._book, settings.queues.get(start.queue) or QueueConfig(), settings.host),
        )
        jobcontrol.adopt_reasons(
            controlled, {r if self._is_local(r) else _HELD_ELSEWHERE for r in attempt.reasons}
        )
        return on_host
