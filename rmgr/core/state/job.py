"""A live job, and an array of them."""

from __future__ import annotations

import math
from collections import defaultdict
from hashlib import blake2b

from rmgr.model.ranges import ArrayIndices, RangeSet
from rmgr.model.reasons import Reason
from rmgr.model.records import ArrayRecord, JobRecord, Part
from rmgr.model.series import Series
from rmgr.model.views import JobState
from rmgr.policy.controlled import ControlledJob
from rmgr.wire.messages import Stamp

# Something counted over the whole cluster: its kind, then whose it is. See `limits`.
Pool = tuple[str, ...]


class Blob:
    """An environment, with any rows after it, or a script, shared by the live jobs that have it."""

    __slots__ = ("__weakref__", "data", "digest")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.digest = blake2b(data, digest_size=20).hexdigest()


class Array:
    """An array's elements by position. One is a job of its own from when it starts or is acted on."""

    __slots__ = (
        "active",
        "counts",
        "done",
        "dropped",
        "elements",
        "ended",
        "indices",
        "parked",
        "skipped",
        "started",
        "unstarted",
    )

    def __init__(self, record: ArrayRecord) -> None:
        self.indices = ArrayIndices(record.indices)
        # These three share their lists with the record, so that it is always current.
        self.unstarted, self.dropped, self.skipped = RangeSet(), RangeSet(), RangeSet()
        self.unstarted.bounds, self.dropped.bounds = record.unstarted, record.dropped
        self.skipped.bounds = record.skipped
        self.started = self.everything() - self.unstarted - self.dropped - self.skipped
        self.ended = self.everything() - self.unstarted
        self.done = RangeSet(record.done or ())
        self.elements: dict[int, Job] = {}
        # Of `elements`, by state; and how many of them hold slots.
        self.counts: defaultdict[str, int] = defaultdict(int)
        self.active = 0
        # Taken out of their class while the array is at its limit.
        self.parked: dict[str, Job] = {}

    def liveliest_state(self) -> JobState:
        for state in ("running", "unknown", "suspended"):
            if self.counts[state]:
                return state
        return "pending"

    def everything(self) -> RangeSet:
        return RangeSet((0, self.indices.size))


class Job:
    __slots__ = (
        "array",
        "barred",
        "begins_at",
        "booked_at",
        "charged",
        "controlled",
        "cost",
        "counted_at",
        "draws",
        "ended_series",
        "env",
        "frozen_under",
        "id",
        "lent",
        "lifted",
        "parent",
        "paused_at",
        "paused_seconds",
        "position",
        "ready",
        "record",
        "resumed_under",
        "script",
        "size",
        "slots",
        "stopped_at",
        "ticket",
        "timeline_key",
    )

    def __init__(self, record: JobRecord, env: Blob | None = None, script: Blob | None = None) -> None:
        self.record = record
        self.id = record.id
        self.env = env
        self.script = script
        self.array = Array(record.array) if record.array else None
        self.parent: Job | None = None
        self.position = 0
        # The bytes that it counts for in its user's quota.
        self.size = 0
        # The positions at which its dependency holds; None where it has none.
        self.ready: RangeSet | None = None
        # The hosts that it keeps away from, having failed there.
        self.barred: tuple[Reason, ...] = ()
        # While it waits for the scheduler.
        self.ticket = 0
        # While it has parts.
        self.controlled: ControlledJob | None = None
        self.slots = 0
        # What it counts for in fair share, in slots.
        self.cost = 0.0
        self.draws: tuple[tuple[Pool, int], ...] = ()
        self.lent = False
        # Its cost counts toward fair share.
        self.charged = False
        # Who last lifted its reasons, and what they were, for the event of its resume.
        self.lifted: tuple[str, str] | None = None
        # By stamps of orders: when it was last told to resume, and which order each host's `suspended` answered.
        self.resumed_under: Stamp | None = None
        self.frozen_under: dict[str, Stamp] | None = None
        # How many of this attempt's hosts have ended and given their use over time, and the sum of that.
        self.ended_series: tuple[int, Series] | None = None
        self.timeline_key: tuple[float, int] | None = None
        # On the monotonic clock.
        self.begins_at = -math.inf
        self.booked_at = 0.0
        self.counted_at = 0.0
        # Since when the system, and since when its own user, has had it suspended.
        self.stopped_at: float | None = None
        self.paused_at: float | None = None
        # The sum of this attempt's earlier suspensions by its own user.
        self.paused_seconds = 0.0

    def variables(self) -> bytes | None:
        """Its environment, as msgpack."""
        return (self.env.data[: self.record.launch.rows_at] or None) if self.env else None

    def weight(self) -> int:
        """How many jobs it counts as in its queue."""
        return len(self.array.unstarted) if self.array else 1

    def positions(self) -> RangeSet:
        return self.array.everything() if self.array else RangeSet.of(0)

    def members(self) -> list[Job]:
        """An array's live elements, or else the job itself."""
        return list(self.array.elements.values()) if self.array else [self]

    def run_seconds(self, mono: float) -> float:
        running = self.record.state == "running" and not self.array
        return self.record.run_seconds + (mono - self.counted_at if running else 0.0)

    def suspended_seconds(self, mono: float) -> float:
        suspended = self.record.state == "suspended" and not self.array
        return self.record.suspended_seconds + (mono - self.counted_at if suspended else 0.0)

    def unconfirmed_parts(self) -> list[Part]:
        """Those whose agent has not yet said that it did as it was told."""
        record = self.record
        wanted = "ended" if record.ending else "suspended" if record.reasons else "running"
        return [
            part
            for part in record.parts
            if part.stage not in (wanted, "ended", "booked") or self.may_have_resumed(part)
        ]

    def may_have_resumed(self, part: Part) -> bool:
        """Its `suspended` is from before an order to resume, which its agent obeys before any later one."""
        answered = self.frozen_under and part.stage == "suspended" and self.frozen_under.get(part.host)
        return bool(answered and self.resumed_under and answered < self.resumed_under)
