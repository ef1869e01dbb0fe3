"""The attempts on this host: which orders to obey, and what to report. No I/O."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from rmgr.model.reasons import Reason
from rmgr.model.records import Result
from rmgr.wire.messages import Order, Report, Stamp, Start
from rmgr_agent.jobs.attempt.attempt import Attempt
from rmgr_agent.jobs.attempt.progress import attempt_name
from rmgr_agent.jobs.attempt.report import report_of

_OUTLINE_WORDS, _OUTLINE_CHARS = 16, 256


def _outline(start: Start) -> Start:
    """Small enough for a Hello, whatever the job's command and environment."""
    command = tuple(word[:_OUTLINE_CHARS] for word in start.launch.command[:_OUTLINE_WORDS])
    launch = replace(start.launch, command=command, env_patterns=(), env_bytes=())
    return replace(start, launch=launch, env=None, script=None)


class AttemptTable:
    def __init__(self, create: Callable[[Order], Attempt]) -> None:
        """`create` records the intent to run an order's attempt."""
        self._create = create
        self.attempts: dict[str, Attempt] = {}
        self.stamp: Stamp = (0, 0)
        # What the master was last told of each.
        self._told: dict[str, tuple[object, ...]] = {}

    def find(self, job: str, attempt: int) -> Attempt | None:
        return self.attempts.get(attempt_name(job, attempt))

    def obey(self, order: Order, now: float) -> Attempt | Report | None:
        """The attempt that must now take a step, or the report of one that was never here."""
        # A late order must not bring back an attempt that has run and been forgotten.
        if order.stamp <= self.stamp:
            return None
        self.stamp = order.stamp
        attempt = self.find(order.job, order.attempt)
        if attempt is None and order.start is None:
            gone = order.want == "gone"
            reason = (
                Reason("killed") if gone else Reason("host_lost", detail="its agent has no record of the job")
            )
            return Report(order.job, order.attempt, "ended", result=Result(reason, unstarted=gone))
        if attempt is None:
            attempt = self._create(order)
            self.attempts[attempt.name] = attempt
        attempt.obey(order, now)
        return attempt

    def news(self, attempt: Attempt, now: float) -> Report | None:
        """Its report, if that says anything that the last did not."""
        report = report_of(attempt, now)
        gist = (
            report.stage,
            report.started,
            report.finishing,
            report.obeyed,
            report.notices,
            report.warned_of,
        )
        if self._told.get(attempt.name, ("starting", False, False, None, (), None)) == gist:
            return None
        self._told[attempt.name] = gist
        return report

    def everything(self, now: float) -> tuple[Report, ...]:
        """For a Hello."""
        reports = []
        for attempt in self.attempts.values():
            report = self.news(attempt, now) or report_of(attempt, now)
            report.reasons = attempt.progress.local_reasons
            report.order = replace(attempt.progress.order, start=_outline(attempt.start))
            reports.append(report)
        return tuple(reports)

    def forget(self, job: str, number: int) -> Attempt | None:
        """The master has committed its end."""
        attempt = self.find(job, number)
        if attempt is None or attempt.progress.result is None:
            return None
        self._told.pop(attempt.name, None)
        return self.attempts.pop(attempt.name)
