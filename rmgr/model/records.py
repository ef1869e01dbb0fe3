"""What the master stores. Times are seconds since 1970 in UTC.

These are a stored format: a field may be added with a default, but a field's name, meaning and
default never change without a migration. That holds for the groups of `fields` that `Needs` and `Launch` carry, too.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from functools import lru_cache
from itertools import chain
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from rmgr.model import views
from rmgr.model.errors import invalid, quoted
from rmgr.model.fields import Placement, Process
from rmgr.model.indices import Fact
from rmgr.model.measures import Measures
from rmgr.model.reasons import Reason
from rmgr.model.series import Series
from rmgr.model.structs import AsRecord
from rmgr.model.views import JobState, ModeState

FINAL_STATES = ("done", "failed", "cancelled")
# Who holds the jobs of a restored backup. It is no job's owner, so only an admin can release them.
RESTORE_HOLDER = "rmgr restore"
# The key of the configuration's whole text, where `config` has had secrets taken out.
SECRET_CONFIG = "config with secrets"


def job_id(number: int, index: int | None) -> str:
    return str(number) if index is None else f"{number}.{index}"


def split_job_id(text: str) -> tuple[int, int | None]:
    match = re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?", text)
    if not match:
        raise invalid(f"{quoted(text)} is not a job id; ids look like 41, or 41.7 in an array")
    return int(match[1]), None if match[2] is None else int(match[2])


class HostPick(Struct, frozen=True, omit_defaults=True):
    name: str
    slots: int | None = None
    max_slots: int | None = None


class Needs(Placement, Struct, metaclass=AsRecord, frozen=True, omit_defaults=True, cache_hash=True):  # type: ignore[misc]
    """All of a request that bears on where and when it can start, with its queue's defaults filled in."""

    slots: int = 1
    gpus: int = 0
    use: tuple[tuple[str, int], ...] = ()
    hosts: tuple[HostPick, ...] = ()
    # The features that its hosts' agents must have.
    requires: tuple[str, ...] = ()

    # In place of `gpus`, where its hosts may get different numbers of tasks.
    task_gpus: int = 0

    @property
    def has_tasks(self) -> bool:
        """Its size was given in tasks and hosts, from which its slots were worked out."""
        return bool(
            self.tasks or self.cpus_per_task or self.tasks_per_host or self.min_hosts
            or self.gpus_per_task or self.gpus_per_job
        )  # fmt: skip

    @property
    def task_slots(self) -> int:
        return self.cpus_per_task or 1

    def mem_for(self, slots: int, hosts: int = 1) -> int:
        """The whole job's memory at that size; 0 where it asked for none."""
        return self.mem or (self.mem_per_host or 0) * hosts or (self.mem_per_slot or 0) * slots

    def gpus_for(self, slots: int, hosts: int = 1) -> int:
        return self.gpus * hosts or self.task_gpus * (slots // self.task_slots)


class SnapshotRef(Struct, frozen=True):
    digest: str
    # Of its files' contents, and how many entries it has.
    size: int
    entries: int


class Launch(Process, Struct, metaclass=AsRecord, frozen=True, omit_defaults=True):  # type: ignore[misc]
    """How a job's process is started."""

    command: tuple[str, ...] = ()
    # Digests of blobs, which equal jobs share.
    script: str | None = None
    env: str | None = None
    env_patterns: tuple[tuple[str, str], ...] = ()
    # Rows and columns.
    terminal: tuple[int, int] | None = None
    # Soft limits by name. None is unlimited.
    ulimits: tuple[tuple[str, int | None], ...] = ()
    # NAME=VALUE, for the variables that are not UTF-8.
    env_bytes: tuple[bytes, ...] = ()
    # Paths of programs that the command goes on to run.
    programs: tuple[str, ...] = ()
    # The files that were sent. With them, the job runs in a folder of its own.
    snapshot: SnapshotRef | None = None
    # An array's rows follow the environment in its blob, from that offset, so that they are kept just as it is.
    columns: tuple[str, ...] = ()
    rows_at: int | None = None


class Part(Struct, omit_defaults=True):
    """An attempt's share of one host. The first part runs the job's command."""

    host: str
    slots: int
    mem: int = 0
    # By UUID. Store format 2 had their positions instead, which a live job's part trades in when it is loaded.
    gpus: tuple[str, ...] = field(default=(), name="gpu_ids")
    gpu_positions: tuple[int, ...] = field(default=(), name="gpus")
    cpus: tuple[int, ...] = ()
    # `booked` waits for a mode; `sent` is ordered; the agent reports the rest.
    stage: Literal["booked", "sent", "running", "suspended", "ended"] = "booked"
    cpu_seconds: float = 0.0
    peak_mem: int = 0
    # What its agent has to say of it, such as why it cannot resume yet.
    notices: tuple[Reason, ...] = ()
    # Why what the job keeps on this host is lost.
    unsaved: str | None = None
    # Of a job whose size was given in tasks.
    tasks: int = 0
    # The time limit of which the job's other hosts have been told to warn it.
    warned_of: float | None = None
    measures: Measures | None = None
    # Of the tasks that have records of their own, which `cpu_seconds` leaves out.
    task_cpu_seconds: float = 0.0


class Ending(Struct, frozen=True, omit_defaults=True):
    """The master's decision to end an attempt, and what becomes of the job."""

    reason: Reason
    then: Literal["cancel", "fail", "requeue"]
    # For a job on several hosts, when it was decided: from then on its command may fail for want of its tasks.
    at: float | None = None
    # The job itself has asked to run again, so it does however its command ends.
    is_own: bool = False


class Result(Struct, frozen=True, omit_defaults=True):
    """How an attempt ended on one host."""

    reason: Reason
    exit_code: int | None = None
    signal: int | None = None
    # The command was never run, so that another attempt is still the first.
    unstarted: bool = False
    # Of a `host_fault`: the host will get over it by itself, and says that it is unready until then.
    passing: bool = False
    # Why its files could not be saved.
    unsaved: str | None = None


class Condition(Struct, omit_defaults=True):
    """A node of a dependency."""

    test: Literal["and", "or", "not", "done", "failed", "ended", "started"]
    operands: list[Condition] = field(default_factory=list)
    job: str = ""
    # Element by element.
    each: bool = False
    # Where that job had already finished: the bounds of the positions at which the test holds.
    settled: list[int] | None = None


class OutcomeRecord(Struct, omit_defaults=True):
    """How a job ended, for as long as an unfinished job's dependency names it."""

    started: bool
    done: bool
    in_doubt: bool = False
    # Of an array: the bounds of the positions that started, ended, and are done.
    elements: tuple[list[int], list[int], list[int]] | None = None


class ArrayRecord(Struct, omit_defaults=True):
    indices: str
    limit: int | None = None
    # Bounds of positions. Every other element has a record of its own.
    unstarted: list[int] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    dropped_for: Reason | None = None
    finished: dict[str, int] = field(default_factory=dict)
    # Filled in when the array finishes. Until then the elements' records say it.
    done: list[int] | None = None
    lowest_failure: tuple[int, Result] | None = None
    # Bounds of the positions of elements that have a record, and finished without having started.
    skipped: list[int] = field(default_factory=list)
    suspension_mailed: bool = False


class Output(Struct, frozen=True):
    """What one attempt wrote to one of its output files."""

    attempt: int
    stream: Literal["stdout", "stderr"]
    # As the job opened it: mostly relative to its folder.
    path: str
    snapshot: SnapshotRef


class Saved(Struct, frozen=True, omit_defaults=True):
    """What has been saved from a job's own folder."""

    checkpoint: SnapshotRef | None = None
    checkpoint_at: float | None = None
    # The attempt and the sequence of the newest save from the first host, so that no older one replaces it.
    mark: tuple[int, int] = (0, 0)
    # By host, and all from one attempt.
    kept: dict[str, SnapshotRef] = field(default_factory=dict)
    kept_by: int = 0
    outputs: tuple[Output, ...] = ()
    # What its user should know, each with its attempt.
    notes: tuple[tuple[int, str], ...] = ()


class Choice(Struct, frozen=True):
    """One of a job's several queues, with what the job needs there."""

    queue: str
    needs: Needs
    pes: tuple[str, ...]


class StepPart(Struct, omit_defaults=True):
    host: str
    tasks: int
    # Only while the step runs.
    ranks: tuple[int, ...] = ()
    slots: int = 0
    mem: int = 0
    # By their positions among the job's GPUs on that host.
    gpus: tuple[int, ...] = ()


class StepRecord(Struct, omit_defaults=True):
    """Tasks that were started together inside a job."""

    job: str
    number: int
    attempt: int
    name: str
    parts: tuple[StepPart, ...]
    started_at: float
    # Other steps wait for what it has, unless one of the two overlaps.
    overlaps: bool = False
    gpus_per_task: int | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    cpu_seconds: float | None = None
    peak_mem: int | None = None


class Revision(Struct, frozen=True, omit_defaults=True):
    """What a requeue changes of a job's record. None leaves a field as it is."""

    queue: str | None = None
    needs: Needs | None = None
    pes: tuple[str, ...] | None = None
    name: str | None = None
    priority: int | None = None
    rerunnable: bool | None = None
    begin: float | None = None
    from_start: bool = False
    project: str | None = None
    choices: tuple[Choice, ...] | None = None
    notify: tuple[str, ...] | None = None
    mail_to: tuple[str, ...] | None = None


class JobRecord(Struct, omit_defaults=True):
    number: int
    name: str
    user: str
    queue: str
    needs: Needs
    launch: Launch
    submitted_at: float
    index: int | None = None
    array: ArrayRecord | None = None
    # The parallel environments that it may use, and the one that this attempt does.
    pes: tuple[str, ...] = ()
    pe: str | None = None
    priority: int = 0
    rerunnable: bool = False
    retries: int = 0
    retried: int = 0
    notes: tuple[tuple[str, str], ...] = ()
    held_by: str | None = None
    urgent_by: str | None = None
    begin: float | None = None
    depend: str | None = None
    condition: Condition | None = None
    state: JobState = "pending"
    # Why it is, or is to be, suspended.
    reasons: tuple[Reason, ...] = ()
    suspended_at: float | None = None
    attempt: int = 0
    parts: tuple[Part, ...] = ()
    orphan_after: float | None = None
    ending: Ending | None = None
    result: Result | None = None
    # Why the last attempt was not the last.
    requeued: Reason | None = None
    started_at: float | None = None
    ended_at: float | None = None
    run_seconds: float = 0.0
    suspended_seconds: float = 0.0
    # When a user last put it back in line after it had finished.
    requeued_at: float | None = None
    # It has started since it was submitted or requeued, or was told not to wait. None: if it has been placed.
    dependency_met: bool | None = None
    # How many of its attempts ended without running its command.
    unstarted_attempts: int = 0
    # How many were killed because their host ran out of memory or disk.
    crowded_out: int = 0
    # The latest hosts on which it failed, which a retry avoids.
    failed_on: tuple[str, ...] = ()
    # The name under which this attempt opened its files, if it has been changed since.
    started_as: str | None = None
    # Its own user has kept it suspended for so long that others may have its slots.
    yielded: bool = False
    # It was submitted after the backup that was restored, so all that is known of it came from its agent.
    adopted: bool = False
    saved: Saved | None = None
    # It is made when the attempt that is being ended has given up its hosts.
    revision: Revision | None = None
    # No other job on its hosts has it.
    port: int | None = None
    project: str | None = None
    # It has booked what these jobs still hold, and is not ordered until they have left its hosts.
    displaces: tuple[str, ...] = ()
    # If it may run in several queues. `queue` is the first, or the one that it last started in.
    choices: tuple[Choice, ...] = ()
    singleton: bool = False
    # Those that run now, and how many it has had in all of its attempts.
    steps: tuple[StepRecord, ...] = ()
    step_count: int = 0
    notify: tuple[str, ...] = ()
    mail_to: tuple[str, ...] = ()

    def snapshots(self) -> list[SnapshotRef]:
        saved = self.saved or Saved()
        outputs = (output.snapshot for output in saved.outputs)
        return list(filter(None, (self.launch.snapshot, saved.checkpoint, *saved.kept.values(), *outputs)))

    @property
    def id(self) -> str:
        return job_id(self.number, self.index)

    @property
    def finished(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def awaits_dependency(self) -> bool:
        """A job that is only repeated, after a failure or an eviction, has had its dependency met."""
        return not (self.attempt if self.dependency_met is None else self.dependency_met)

    @property
    def live_since(self) -> float:
        return self.requeued_at or self.submitted_at


class AttemptRecord(Struct, omit_defaults=True):
    job: str
    attempt: int
    name: str
    user: str
    queue: str
    hosts: dict[str, int]
    # What usage is charged for.
    slots: int
    submitted_at: float
    ended_at: float
    result: Result
    task: str | None = None
    time_limit: float | None = None
    started_at: float | None = None
    run_seconds: float = 0.0
    suspended_seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_mem: int = 0
    project: str | None = None
    # What it had booked on all of its hosts. Store format 2 did not say.
    mem: int | None = None
    gpus: int | None = None
    # In the order of `hosts`, unless each had as many as any other.
    uneven_gpus: tuple[int, ...] = ()
    measures: Measures | None = None
    # On several hosts: the highest share of its memory there that it used on any.
    fullest: float | None = None
    series: Series | None = None
    # Of the tasks that have records of their own, which `cpu_seconds` leaves out.
    task_cpu_seconds: float = 0.0

    @property
    def gpu_seconds(self) -> float | None:
        return None if self.gpus is None else round(self.gpus * self.run_seconds, 3)

    @property
    def gpu_use(self) -> float | None:
        return self.measures.gpu_use if self.measures else None

    @property
    def peak_gpu_mem(self) -> int | None:
        return self.measures.peak_gpu_mem if self.measures else None


class LockRecord(Struct, frozen=True, omit_defaults=True):
    by: str
    since: float
    reason: str | None = None
    until: float | None = None
    hard: bool = False


class ClosureRecord(Struct, frozen=True, omit_defaults=True):
    by: str
    since: float
    reason: str | None = None


class ModeRecord(Struct, omit_defaults=True):
    state: ModeState = "off"
    # Each switch has a number, so that a repeated order runs its command once.
    switch: int = 0
    command: str | None = None
    timeout: float = 60.0
    error: str | None = None
    # After a failure or a revocation, no job gets this mode here for a while.
    barred_until: float | None = None
    barred_for: str | None = None


class OwnerRules(Struct, frozen=True, omit_defaults=True):
    """What one of a host's owners has added to the site's rules."""

    by: str
    # Jobs run only within this window, and only once nobody has touched the host for `idle` seconds.
    hours: str = ""
    idle: float = 0.0
    keep_cpus: int = 0
    keep_mem: int = 0
    keep_gpus: int = 0

    def view(self) -> views.OwnerRules:
        hours, idle = self.hours or None, self.idle or None
        return views.OwnerRules(self.by, hours, idle, self.keep_cpus, self.keep_mem, self.keep_gpus)


class Card(Struct, frozen=True, omit_defaults=True):
    """A GPU, or a MIG instance."""

    uuid: str
    model: str = ""
    mem: int = 0


class Machine(Struct, frozen=True, omit_defaults=True):
    """What an agent says of its host at each connection."""

    boot_id: str
    version: str
    facts: dict[str, Fact] = field(default_factory=dict)
    cpus: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()
    # None where the agent is root.
    only_user: str | None = None
    # What its agent can do that an older one cannot, and how it protects the host.
    features: tuple[str, ...] = ()
    # One for each of `gpus`. An older agent gives none.
    cards: tuple[Card, ...] = ()
    # The most that jobs could ever have of the disk that holds their temporary directories.
    scratch: int = 0

    def shared(self) -> Machine:
        """The same, with one copy of what thousands of hosts say alike."""
        facts = _shared_facts(*chain.from_iterable(self.facts.items()))
        return replace(
            self,
            facts=facts,
            **{name: _shared(getattr(self, name)) for name in ("version", "cpus", "features")},
        )


@lru_cache(maxsize=256)
def _shared(value: Hashable) -> Hashable:
    return value


@lru_cache(maxsize=256, typed=True)
def _shared_facts(*names_and_values: Fact) -> dict[Fact, Fact]:
    return dict(zip(names_and_values[::2], names_and_values[1::2], strict=True))


class HostRecord(Struct, omit_defaults=True):
    name: str
    key_digest: str
    machine: Machine | None = None
    locks: tuple[LockRecord, ...] = ()
    closed: ClosureRecord | None = None
    modes: dict[str, ModeRecord] = field(default_factory=dict)
    unavail: bool = False
    # The last lock change, of those that the agent made while cut off, that is adopted.
    adopted: int = 0
    # From a restore until its agent has said what it runs: jobs numbered below this may be unknown to the store.
    restored_below: int | None = None
    owner_rules: tuple[OwnerRules, ...] = ()


class TokenRecord(Struct, omit_defaults=True):
    id: str
    digest: str
    # "join" for a join token.
    role: str
    by: str
    created_at: float
    user: str | None = None
    host: str | None = None
    replace: bool = False
    expires_at: float | None = None


class SessionRecord(Struct, omit_defaults=True):
    """A browser that is signed in to the dashboard."""

    id: str
    user: str
    created_at: float
    expires_at: float
    # What asked for its link: a host's agent, or the token with this digest.
    host: str | None = None
    token: str | None = None


class QueueRecord(Struct, omit_defaults=True):
    # None: as configured.
    enabled: bool | None = None
    paused: bool | None = None
    idle_since: float | None = None


class ReservationRecord(Struct, omit_defaults=True):
    """With neither users nor projects, it is for maintenance."""

    name: str
    hosts: tuple[str, ...]
    begins: float
    ends: float
    by: str
    users: tuple[str, ...] = ()
    projects: tuple[str, ...] = ()
    reason: str | None = None
    # Its beginning has been announced.
    begun: bool = False


class NoticeRecord(Struct, frozen=True, omit_defaults=True):
    """An event that has yet to be sent to one destination. With no subject, it only counts such events."""

    destination: str
    type: str
    at: float
    subject: str = ""
    by: str = ""
    text: str = ""
    # Of the job that it is about.
    name: str | None = None
    user: str | None = None
    count: int = 1
    # The rest is for mail that a job asked for.
    address: str | None = None
    details: tuple[tuple[str, str], ...] = ()
    # The job, or the element, whose output goes with it.
    output_of: str | None = None


class UserRecord(Struct):
    groups: frozenset[str]


class ShareRecord(Struct):
    slot_seconds: float
    at: float


class StoredRecord(Struct):
    """The bytes that a user's jobs have added to the store, by days since 1970."""

    by_day: dict[int, int] = field(default_factory=dict)


class ReplyRecord(Struct, array_like=True):
    """What a request with an idempotency key did, so that a repeat need not do it again."""

    fingerprint: bytes
    subject: str
    at: float
