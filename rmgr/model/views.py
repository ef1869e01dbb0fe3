"""The objects that the HTTP API answers with. Sizes are bytes, durations seconds and times UTC."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta, Struct, field

from rmgr.model.fields import Placement, Process
from rmgr.model.indices import Fact
from rmgr.model.kinds import HostLimit, Terminal
from rmgr.model.structs import AsView

T = TypeVar("T")

HostStatus = Literal["unavail", "unreach", "locked", "closed", "reserved", "busy", "ok"]
JobState = Literal["pending", "running", "suspended", "unknown", "done", "failed", "cancelled"]
ModeState = Literal["off", "entering", "on", "leaving"]
CpuUse = Annotated[
    float | None, Meta(description="CPU time over slot time. 1 is every slot busy throughout.")
]
GpuSeconds = Annotated[float | None, Meta(description="Its GPUs times its run time. null: not recorded.")]
GpuUse = Annotated[
    float | None, Meta(description="The mean share of its run time in which its GPUs were busy, from 0 to 1.")
]
PeakGpuMem = Annotated[int | None, Meta(description="The most memory that was used on any one GPU.")]


class Page(Struct, Generic[T]):
    items: list[T]
    next: str | None
    event_id: Annotated[str, Meta(description="Events after this one are not yet in the listing.")]
    damaged: Annotated[
        int,
        Meta(
            description="Of usage and attempts: the records that were left out because they cannot be read."
        ),
    ] = 0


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


class Gpu(Struct):
    index: Annotated[int, Meta(description="Its position on the host.")]
    uuid: str
    model: str | None
    mem: int | None
    job: str | None
    withheld: Annotated[str | None, Meta(description="Why no job gets it just now.")]
    kept: Annotated[bool, Meta(description="An owner keeps it from jobs.")]
    user: Annotated[str | None, Meta(description="Its job's. Null too for a caller with no token.")] = None
    job_state: JobState | None = None


class OwnerRules(Struct):
    by: str
    hours: str | None
    idle: float | None
    keep_cpus: int
    keep_mem: int
    keep_gpus: int


class Host(Struct):
    name: str
    status: HostStatus
    inactivity: int
    locks: list[Lock]
    closed: Closure | None
    reasons: Annotated[
        list[Reason], Meta(description="Why it takes no job, or only some, whatever is free there.")
    ]
    slots: Use
    mem: Use
    gpus: Use
    resources: dict[str, Use]
    load: Annotated[
        dict[str, float | None],
        Meta(description="Every index, null where unknown; empty while the host is unavail."),
    ]
    facts: dict[str, Fact]
    labels: list[str]
    owners: list[str]
    sched: Annotated[
        dict[str, float],
        Meta(description="The host's own thresholds, and the strictest stop thresholds of any queue there."),
    ]
    stop: dict[str, float]
    queue_stop: dict[str, float]
    jobs: list[str]
    stopping: Annotated[
        list[str],
        Meta(description="Jobs here that were told to stop, which their agents have not yet confirmed."),
    ]
    agent_version: str | None
    features: Annotated[
        list[str],
        Meta(
            description="What its agent can do that one of an earlier release cannot, and how it protects the host."
        ),
    ] = field(default_factory=list)
    cards: list[Gpu] = field(default_factory=list)
    scratch: Use | None = None
    owner_rules: list[OwnerRules] = field(default_factory=list)
    may_lock: Annotated[
        bool | None,
        Meta(description="Whether the caller may lock it and set its rules. Only where one host is read."),
    ] = None
    queues: Annotated[list[str], Meta(description="Those that may use it.")] = field(default_factory=list)


class Guest(Struct):
    """A job as the owner of one of its hosts sees it."""

    id: str
    name: str
    user: str
    state: JobState
    slots: int
    gpus: list[str]
    cpus: Annotated[
        float | None, Meta(description="How many CPUs it keeps busy now. null if the agent cannot say.")
    ]
    mem: Annotated[int | None, Meta(description="The memory that it uses now.")]
    movable: bool
    reasons: list[str]


class Given(Struct):
    attempts: int
    slot_seconds: float
    cpu_seconds: float


class Owner(Struct):
    host: Host
    jobs: list[Guest]
    given: Annotated[
        Given | None,
        Meta(
            description="To the attempts that run now, and those that ended in the last seven days. null with "
            "no master, or where the cluster has run too many to add up at once."
        ),
    ]
    offline: Annotated[bool, Meta(description="The agent answered alone, with no master in reach.")] = False


class HostLoad(Struct):
    name: str
    status: HostStatus
    load: dict[str, float | None]
    stale: Annotated[list[str], Meta(description="Indices whose probe has stopped printing.")]


class HostsResult(Struct):
    items: list[Host]
    unconfirmed: Annotated[
        list[str], Meta(description="Hosts that have not confirmed that their jobs are suspended.")
    ]
    offline: Annotated[bool, Meta(description="The agent acted alone, with no master in reach.")] = False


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
    tasks: Annotated[int | None, Meta(description="null where the job's size was given in slots.")] = None


class Request(Placement, Process, Struct, metaclass=AsView):
    """What the job asked for, with its queue's defaults filled in."""

    command: list[str] = field(default_factory=list)
    script: bool = False
    slots: int = 1
    gpus: int = 0
    use: dict[str, int] = field(default_factory=dict)
    hosts: list[HostLimit] = field(default_factory=list)
    array: str | None = None
    array_limit: Annotated[
        int | None, Meta(description="How many of an array's elements may run at once.")
    ] = None
    each: Annotated[list[str], Meta(description="The columns of its rows.")] = field(default_factory=list)
    depend: str | None = None
    begin: datetime | None = None
    priority: int = 0
    rerunnable: bool = False
    notify: list[str] = field(default_factory=list)
    mail_to: list[str] = field(default_factory=list)
    retries: int = 0
    queues: Annotated[list[str], Meta(description="If it may run in several.")] = field(default_factory=list)
    singleton: bool = False
    ulimits: dict[str, int | None] = field(default_factory=dict)
    terminal: Terminal | None = None
    notes: dict[str, str] = field(default_factory=dict)
    requires: Annotated[list[str], Meta(description="The features that its hosts must have.")] = field(
        default_factory=list
    )


class Job(Struct):
    id: str
    name: str
    user: str
    queue: str
    state: JobState
    finished: bool
    held: bool
    urgent: bool
    reasons: Annotated[list[Reason], Meta(description="Why it is suspended, waits, or ended.")]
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
    counts: Annotated[
        dict[str, int] | None, Meta(description="An array's elements by state; null for any other job.")
    ]
    unstarted: Annotated[
        str | None, Meta(description="For an array: its elements that have not been started, as ranges.")
    ]
    row: Annotated[
        dict[str, str] | None,
        Meta(description="An element's values from `each`. Only for its user and admins."),
    ] = None
    port: Annotated[int | None, Meta(description="Its `RMGR_PORT`, which no other job on its hosts has.")] = (
        None
    )
    project: str | None = None
    steps: Annotated[int, Meta(description="How many it has started.")] = 0
    restarts: Annotated[int, Meta(description="How often it has gone back in line after it had started.")] = 0
    warnings: Annotated[
        list[str], Meta(description="What will not be as it asked, such as that no mail will come.")
    ] = field(default_factory=list)
    cpu_use: CpuUse = None
    gpu_seconds: GpuSeconds = None
    gpu_use: GpuUse = None
    peak_gpu_mem: PeakGpuMem = None


class NotRequeued(Struct):
    id: str
    code: str
    detail: str


class Matched(Struct):
    items: Annotated[list[Job], Meta(description="The first 1,000 of the jobs that were acted on.")]
    count: Annotated[int, Meta(description="How many those are. An array counts as one.")]
    refused: list[NotRequeued]


class Requeued(Struct):
    items: Annotated[
        list[Job],
        Meta(
            description="The first 1,000 of the jobs that run again, as a whole or in part; and how many those "
            "are."
        ),
    ]
    count: int
    refused: Annotated[
        list[NotRequeued],
        Meta(description="Of the jobs that were named, those of which nothing is repeated."),
    ]
    still_cancelled: Annotated[
        list[str], Meta(description="Jobs that were cancelled by their dependency on these, and stay so.")
    ]


class HostTest(Struct):
    code: str
    hosts: int
    nearest: Reason


class Why(Struct):
    id: str
    state: JobState
    summary: str
    reasons: list[Reason]
    resumes_when: Annotated[list[Reason], Meta(description="What must happen for a suspended job to resume.")]
    host_tests: Annotated[
        list[HostTest],
        Meta(
            description="For a pending job: how many hosts fail each test, with the one that comes nearest."
        ),
    ]
    expected_start: datetime | None
    row: Annotated[
        dict[str, str] | None,
        Meta(description="An element's values from `each`. Only for its user and admins."),
    ] = None


class Environment(Struct):
    """The parts of a request that only the job's user and admins may see."""

    env: dict[str, str] | None
    script: str | None
    script_base64: Annotated[
        bytes | None, Meta(description="The exact bytes of a script that is not UTF-8.")
    ] = None
    env_base64: list[bytes] = field(default_factory=list)
    env_patterns: dict[str, str] = field(default_factory=dict)
    programs: list[str] = field(default_factory=list)
    snapshot: str | None = None


class Missing(Struct):
    digests: list[str]
    room: Annotated[int, Meta(description="How many more bytes the user may store now.")]


class Blob(Struct):
    digest: str
    size: int


class Tree(Struct):
    """A snapshot of files."""

    snapshot: Annotated[str, Meta(description="The digest of its root.")]
    size: int
    entries: int


class SavedOutput(Struct):
    attempt: int
    stream: Literal["stdout", "stderr"]
    path: str
    tree: Tree


class JobFiles(Struct):
    id: str
    sent: Tree
    kept: Annotated[dict[str, Tree], Meta(description="By host, with the job's first host first.")]
    kept_by: Annotated[int | None, Meta(description="The attempt that saved `kept`.")]
    checkpoint: Tree | None
    checkpoint_at: datetime | None
    outputs: list[SavedOutput]
    notes: list[str]


class KeptFile(Struct):
    id: str
    host: str
    path: Annotated[str, Meta(description="Within the job's folder. What is not UTF-8 is shown as U+FFFD.")]
    size: int


class StoredJob(Struct):
    id: str
    name: str
    state: JobState
    size: Annotated[int, Meta(description="Of all its snapshots, though they may share content.")]
    expires_at: datetime | None


class StoredFiles(Struct):
    used: int
    quota: int
    jobs: Annotated[list[StoredJob], Meta(description="The 1,000 that have most, largest first.")]


class Task(Struct):
    id: str
    host: str


class TaskOutput(Struct):
    sequence: Annotated[
        int, Meta(description="Ask for what comes after this; equal to `after` where nothing came in time.")
    ]
    stdout: bytes
    stderr: bytes
    finished: Annotated[bool, Meta(description="The task has ended and all its output has been given.")]
    exit_code: int | None
    signal: int | None
    error: str | None
    error_code: Annotated[
        str | None,
        Meta(
            description="The code of the reason for `error`, such as `status_lost`. An older agent gives none."
        ),
    ] = None


class InputTaken(Struct):
    taken: Annotated[
        bool, Meta(description="False: the task has not yet read enough; send the same piece again.")
    ]
    closed: Annotated[bool, Meta(description="The task no longer reads its input.")]


class Queue(Struct):
    name: str
    description: str
    priority: int
    default: bool
    enabled: bool
    paused: bool
    open: Annotated[bool, Meta(description="Whether its windows let jobs start now.")]
    counts: dict[str, int]
    slots: int
    mem: int
    hosts: int
    hosts_in_reach: int
    idle_since: datetime | None
    empty_by: Annotated[
        datetime | None,
        Meta(
            description="Null where it has no jobs, or one with no time limit, or one that is suspended or "
            "unknown."
        ),
    ]
    max_running: int | None
    max_running_per_user: int | None
    limits: Annotated[
        dict[str, dict[str, float | None]],
        Meta(description="min, max, default and total, each with slots, mem, time and gpus."),
    ]
    kill_grace: float | None = None
    preempts: list[str] = field(default_factory=list)
    preempt_by: Literal["suspend", "requeue"] = "suspend"


class Limit(Struct):
    scope: Literal["user", "project", "queue"]
    name: Annotated[str, Meta(description="Of the user, project or queue.")]
    user: Annotated[str | None, Meta(description="Set where a queue limits each user.")]
    what: Annotated[str, Meta(description="running, pending, slots, mem, time or gpus.")]
    limit: float
    used: float
    setting: Annotated[str, Meta(description="Its key in the configuration.")]


class Project(Struct):
    name: str
    description: str
    members: list[str]
    share: float
    recent_slot_seconds: Annotated[float, Meta(description="Its decaying usage, by which fair share goes.")]
    running: Annotated[int, Meta(description="Its jobs that have hosts.")]
    pending: int
    slots: int
    mem: int
    gpus: int


class JobInTheWay(Struct):
    id: str
    name: str
    user: str
    hosts: list[str]
    moves_at: Annotated[
        datetime | None, Meta(description="When it is evicted. null: it cannot be moved, and runs on.")
    ]


class Reservation(Struct):
    name: str
    hosts: list[str]
    begins_at: datetime
    ends_at: datetime
    active: bool
    users: list[str]
    projects: list[str]
    maintenance: bool
    by: str
    reason: str | None
    in_the_way: Annotated[
        list[JobInTheWay],
        Meta(
            description="The first 1,000 of the jobs there that it is not for, and that may not have ended by then."
        ),
    ]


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
    value: Annotated[
        float | None, Meta(description="For a shared index: its one value and the host that supplies it.")
    ]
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
    dropped: Annotated[dict[str, int], Meta(description="Datagrams and frames that were dropped, by cause.")]
    you: Identity
    lsf_reserve_per_slot: Annotated[
        bool, Meta(description="Whether bsub counts rusage[mem] for each slot.")
    ] = False
    projects: list[str] = field(default_factory=list)
    max_array_size: int | None = None


class Token(Struct):
    id: str
    user: Annotated[str | None, Meta(description='A join token has the role "join" and no user.')]
    role: str
    host: str | None
    by: str
    created_at: datetime
    expires_at: datetime | None
    token: Annotated[str | None, Meta(description="The secret, only in the reply that creates it.")] = None
    warning: str | None = None


class Configuration(Struct):
    text: Annotated[str, Meta(description="The file's text, less any password.")]
    settings: Annotated[dict[str, Any], Meta(description="Every setting with its default filled in.")]
    path: str | None
    warnings: list[str]


class Destination(Struct):
    """Its counts are since the master began to lead."""

    name: Annotated[str, Meta(description="With any password or token hidden.")]
    kind: Literal["mail", "webhook", "command"]
    user: Annotated[str | None, Meta(description="For the mail that a user's jobs ask for.")]
    on: list[str]
    waiting: int
    sent: int
    dropped: int
    sent_at: datetime | None
    error: Annotated[str | None, Meta(description="Why the last try failed.")]


class NoticeTest(Struct):
    name: str
    error: Annotated[str | None, Meta(description="Null if it was sent.")]


class NoticeTests(Struct):
    items: list[NoticeTest]


class Event(Struct):
    id: str
    type: Annotated[str, Meta(description="Like `job.suspended` or `host.unavail`.")]
    at: datetime
    subject: Annotated[str, Meta(description="The job's id, or the host's or queue's name.")]
    by: Annotated[str, Meta(description="A user's name, or `rmgr`.")]
    text: str


class Threshold(Struct):
    index: str
    kind: Annotated[
        Literal["sched", "stop"],
        Meta(description="Jobs start and resume within `sched`, and are suspended at `stop`."),
    ]
    value: float
    queue: Annotated[str | None, Meta(description="Null for the host's own.")]


class ChangeOfReasons(Struct):
    at: datetime
    reasons: Annotated[list[Reason], Meta(description="All that held from then on.")]


class Suspension(Struct):
    job: str
    since: datetime
    until: Annotated[datetime | None, Meta(description="Null while it lasts.")]
    reasons: Annotated[list[Reason], Meta(description="Why it began.")]
    changes: Annotated[list[ChangeOfReasons], Meta(description="The latest 20.")] = field(
        default_factory=list
    )
    changes_left_out: int = 0
    began_earlier: Annotated[
        bool, Meta(description="The master did not see it begin, so it may be older than `since`.")
    ] = False


class HostHistory(Struct):
    name: str
    step: Annotated[float, Meta(description="Between samples. It grows with the cluster.")]
    times: list[datetime]
    load: Annotated[
        dict[str, list[float | None]],
        Meta(description="For each index, its value at each of `times`; null where it was unknown."),
    ]
    thresholds: list[Threshold]
    suspensions: Annotated[list[Suspension], Meta(description="The latest 1,000.")]
    suspensions_left_out: int = 0
    complete_since: Annotated[
        datetime | None,
        Meta(description="Set where the master's record began, or began again, within the hour."),
    ] = None


class DashboardLink(Struct):
    url: str
    expires_at: datetime
    you: Identity


class DashboardSession(Struct):
    token: str
    expires_at: datetime
    you: Identity


class SignIn(Struct):
    """A session of the dashboard, without its secret."""

    id: str
    user: str
    host: Annotated[str | None, Meta(description="The host whose agent asked for its link.")]
    created_at: datetime
    expires_at: datetime
