"""How a job's state may change. `jobs.lifecycle.move` is the one function that changes it, and follows this table.

Users see `waiting` and `starting` both as `pending`. An array follows the same table, as its liveliest element moves.

There are two exceptions. A pending array counts as `starting`, because it is never placed itself. And an element that
has no record yet makes no move: it is a position in its array's sets, and `lookup.unborn_element` makes up its record.
"""

from __future__ import annotations

from typing import Literal

from rmgr.model.records import JobRecord
from rmgr.model.views import JobState

InternalState = Literal[
    "waiting", "starting", "running", "suspended", "unknown", "done", "failed", "cancelled"
]
JobEvent = Literal[
    # The scheduler gives it hosts.
    "place",
    # Its agents say that its command runs, that it is suspended, or that it is neither yet.
    "run",
    "suspend",
    "prepare",
    # One of its hosts is out of reach.
    "lose",
    # Its attempt is over, and it is to have another.
    "put_back",
    "succeed",
    "fail",
    "cancel",
    # A user wants a finished job to run again.
    "requeue",
]

TRANSITIONS: dict[InternalState, dict[JobEvent, InternalState]] = {
    # It fails here when no host can start it.
    "waiting": {"place": "starting", "fail": "failed", "cancel": "cancelled"},
    # An agent's first report may be that the job has ended.
    "starting": {
        "run": "running", "suspend": "suspended", "lose": "unknown",
        "put_back": "waiting", "succeed": "done", "fail": "failed", "cancel": "cancelled",
    },
    "running": {
        "suspend": "suspended", "lose": "unknown",
        "put_back": "waiting", "succeed": "done", "fail": "failed", "cancel": "cancelled",
    },
    "suspended": {
        "run": "running", "prepare": "starting", "lose": "unknown",
        "put_back": "waiting", "succeed": "done", "fail": "failed", "cancel": "cancelled",
    },
    "unknown": {
        "run": "running", "suspend": "suspended", "prepare": "starting",
        "put_back": "waiting", "succeed": "done", "fail": "failed", "cancel": "cancelled",
    },
    "done": {"requeue": "waiting"},
    "failed": {"requeue": "waiting"},
    "cancelled": {"requeue": "waiting"},
}  # fmt: skip


class InvalidTransition(Exception):
    pass


def internal_state(record: JobRecord) -> InternalState:
    if record.state == "pending":
        return "starting" if record.parts or record.array else "waiting"
    return record.state


def shown_as(current: InternalState) -> JobState:
    return "pending" if current == "waiting" or current == "starting" else current


def after(record: JobRecord, event: JobEvent) -> JobState:
    current = internal_state(record)
    if event not in TRANSITIONS[current]:
        raise InvalidTransition(f"job {record.id} is {current}, so it cannot {event}")
    return shown_as(TRANSITIONS[current][event])
