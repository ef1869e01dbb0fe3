"""The objects that the HTTP API answers with. Sizes are bytes, durations seconds and times UTC."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct, field

from rmgr.model.indices import Fact
from rmgr.model.requests import HostLimit

T = TypeVar("T")

HostStatus = Literal["unavail", "unreach", "locked", "closed", "busy", "ok"]
JobState = Literal["pending", "running", "suspended", "unknown", "done", "failed", "cancelled"]
ModeState = Literal["off", "entering", "on", "leaving"]


class Page(Struct, Generic[T]):
    items: list[T]
    next: str | None
    # Events after this one are not yet in the listing.
    event_id: str
    # Of usage and attempts: the records that were left out because they cannot be read.
    damaged: int = 0


class Problem(Struct):
    type: str
    title: str
    status: int
    detail: str
    code: str


class Reason(Struct):
    code: str
    host: str | None
    index: str | None
    value: float | None
    threshold: float | None
    text: str


class Lock(Struct):
    by: str
    reason: str | None
    since: datetime
    until: datetime | None
    hard: bool


class Closure(Struct):
    by: str
    reason: str | None
    since: datetime


class Use(Struct):
    total: int
    used: int


class Host(Struct):
    name: str
    status: HostStatus
    inactivity: int
    locks: list[Lock]
    closed: Closure | None
    # Why it takes no job.
    reasons: list[Reason]
    slots: Use
    mem: Use
    gpus: Use
    resources: dict[str, Use]
    # Every index, null where unknown; empty while the host is unavail.
    load: dict[str, float | None]
    facts: dict[str, Fact]
    labels: list[str]
    owners: list[str]
    # The host's own thresholds, and the strictest stop thresholds of any queue there.
    sched: dict[str, float]
    stop: dict[str, float]
    queue_stop: dict[str, float]
    jobs: list[str]
    # Jobs here that were told to stop, which their agents have not yet confirmed.
    stopping: list[str]
    agent_version: str | None
    # What its agent can do that one of an earlier release cannot.
    features: list[str] = field(default_factory=list)


class HostLoad(Struct):
    name: str
    status: HostStatus
    load: dict[str, float | None]
    # Indices whose probe has stopped printing.
    stale: list[str]


class HostsResult(Struct):
    items: list[Host]
    # Hosts that have not confirmed that their jobs stand still.
    unconfirmed: list[str]
    # The agent acted alone, with no master in reach.
    offline: bool = False


class Answer(Struct):
    name: str
    value: Fact | None
    error: str | None


class Allocation(Struct):
    name: str
    slots: int
    max_slots: int | None
    gpus: list[str]
    cpus: list[int]


class Request(Struct):
    """What the job asked for, with its queue's defaults filled in."""

    command: list[str]
    script: bool
    slots: int
    max_slots: int | None
    slots_per_host: int | None
    pe: str | None
    mem: int | None
    mem_per_slot: int | None
    time: float | None
    gpus: int
    use: dict[str, int]
    where: str | None
    hosts: list[HostLimit]
    exclusive: bool
    mode: str | None
    array: str | None
    depend: str | None
    begin: datetime | None
    priority: int
    rerunnable: bool
    retries: int
    cwd: str | None
    stdout: str | None
    stderr: str | None
    attach: bool
    notes: dict[str, str]
    order: list[str] = field(default_factory=list)
    # None: `mem` is the limit. 0: it has none of its own.
    mem_limit: int | None = None
    # The features that its hosts must have.
    requires: list[str] = field(default_factory=list)
    stdin: str | None = None
    append: bool = False
    umask: int = 0o022
    ulimits: dict[str, int | None] = field(default_factory=dict)
    group: str | None = None
    suspend_signal: int | None = None
    kill_signal: int | None = None


class Job(Struct):
    id: str
    name: str
    user: str
    queue: str
    state: JobState
    finished: bool
    held: bool
    urgent: bool
    # Why it is suspended, waits, or ended.
    reasons: list[Reason]
    request: Request
    hosts: list[Allocation]
    attempt: int
    exit_code: int | None
    signal: int | None
    end_reason: str | None
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    run_seconds: float
    suspended_seconds: float
    cpu_seconds: float
    peak_mem: int
    # An array's elements by state; null for any other job.
    counts: dict[str, int] | None
    # For an array: its elements that have not been started, as ranges.
    unstarted: str | None


class NotRequeued(Struct):
    id: str
    code: str
    detail: str


class Requeued(Struct):
    # The first 1,000 of the jobs that run again, as a whole or in part; and how many those are.
    items: list[Job]
    count: int
    # Of the jobs that were named, those of which nothing is repeated.
    refused: list[NotRequeued]
    # Jobs that were cancelled by their dependency on these, and stay so.
    still_cancelled: list[str]


class HostTest(Struct):
    code: str
    hosts: int
    nearest: Reason


class Why(Struct):
    id: str
    state: JobState
    summary: str
    reasons: list[Reason]
    # What must happen for a suspended job to resume.
    resumes_when: list[Reason]
    # For a pending job: how many hosts fail each test, with the one that comes nearest.
    host_tests: list[HostTest]
    expected_start: datetime | None


class Attempt(Struct):
    job: str
    attempt: int
    # Set where a parallel environment accounts for each task.
    task: str | None
    name: str
    user: str
    queue: str
    hosts: dict[str, int]
    slots: int
    time_limit: float | None
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime
    run_seconds: float
    suspended_seconds: float
    cpu_seconds: float
    peak_mem: int
    exit_code: int | None
    signal: int | None
    end_reason: str
    end_text: str


class Usage(Struct):
    # The values of what was grouped by: user, queue, host, name, day, week or month.
    group: dict[str, str]
    # With those that failed or were cancelled.
    attempts: int
    failed: int
    slot_seconds: float
    cpu_seconds: float
    run_seconds: float
    suspended_seconds: float
    peak_mem: int
    # Killed, or ended or requeued by a person or by the queue's policy.
    cancelled: int = 0
    # Times that a host could not start the command. These are not among the attempts.
    unstarted: int = 0


class Environment(Struct):
    env: dict[str, str] | None
    script: str | None


class Task(Struct):
    id: str
    host: str


class TaskOutput(Struct):
    # Ask for what comes after this; equal to `after` where nothing came in time.
    sequence: int
    stdout: bytes
    stderr: bytes
    # The task has ended and all its output has been given.
    finished: bool
    exit_code: int | None
    signal: int | None
    error: str | None


class InputTaken(Struct):
    # False: the task has not yet read enough; send the same piece again.
    taken: bool
    # The task no longer reads its input.
    closed: bool


class Queue(Struct):
    name: str
    description: str
    priority: int
    default: bool
    enabled: bool
    paused: bool
    # Whether its windows let jobs start now.
    open: bool
    counts: dict[str, int]
    slots: int
    mem: int
    hosts: int
    hosts_in_reach: int
    idle_since: datetime | None
    # Null where it has no jobs, or one with no time limit, or one that is suspended or unknown.
    empty_by: datetime | None
    max_running: int | None
    max_running_per_user: int | None
    # min, max, default and total, each with slots, mem, time and gpus.
    limits: dict[str, dict[str, float | None]]


class Pe(Struct):
    name: str
    slots: Use
    queues: list[str]
    users: list[str] | None
    deny_users: list[str]
    allocation_rule: str | int
    start_command: str | None
    stop_command: str | None
    control_slaves: bool
    job_is_first_task: bool
    urgency_slots: str | int
    accounting_summary: bool


class Mode(Struct):
    host: str
    name: str
    state: ModeState
    jobs: list[str]
    error: str | None


class IndexInfo(Struct):
    name: str
    unit: str
    worse: str
    built_in: bool
    shared: bool
    # For a shared index: its one value and the host that supplies it.
    value: float | None
    reporter: str | None


class Identity(Struct):
    user: str | None
    role: str


class Cluster(Struct):
    name: str
    version: str
    epoch: int
    now: datetime
    started_at: datetime
    url: str
    default_queue: str
    exchange_interval: float
    hosts: dict[str, int]
    jobs: dict[str, int]
    slots: Use
    resources: dict[str, Use]
    indices: list[IndexInfo]
    # Datagrams and frames that were dropped, by cause.
    dropped: dict[str, int]
    you: Identity
    # Whether bsub counts rusage[mem] for each slot.
    lsf_reserve_per_slot: bool = False


class Token(Struct):
    id: str
    # A join token has the role "join" and no user.
    user: str | None
    role: str
    host: str | None
    by: str
    created_at: datetime
    expires_at: datetime | None
    # The secret, only in the reply that creates it.
    token: str | None = None
    warning: str | None = None


class Configuration(Struct):
    # The file's text, less any password.
    text: str
    # Every setting with its default filled in.
    settings: dict[str, Any]
    path: str | None
    warnings: list[str]


class Event(Struct):
    id: str
    # Like `job.suspended` or `host.unavail`.
    type: str
    at: datetime
    # The job's id, or the host's or queue's name.
    subject: str
    # A user's name, or `rmgr`.
    by: str
    text: str


class Threshold(Struct):
    index: str
    # Jobs start and resume within `sched`, and are suspended at `stop`.
    kind: Literal["sched", "stop"]
    value: float
    # Null for the host's own.
    queue: str | None


class Suspension(Struct):
    job: str
    since: datetime
    # Null while it lasts.
    until: datetime | None
    # Why it began.
    reasons: list[Reason]


class HostHistory(Struct):
    name: str
    # Between samples. It grows with the cluster.
    step: float
    times: list[datetime]
    # For each index, its value at each of `times`; null where it was unknown.
    load: dict[str, list[float | None]]
    thresholds: list[Threshold]
    suspensions: list[Suspension]


class DashboardLink(Struct):
    url: str
    expires_at: datetime
    you: Identity


class DashboardSession(Struct):
    token: str
    expires_at: datetime
    you: Identity
