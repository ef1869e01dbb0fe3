"""The messages between an agent and the master.

A connection is TLS, and its first message says what it is for:

    GetCa  -> Ca                 the agent checks it against the join token's fingerprint
    Check  -> Checked, and DatagramsArrive once its nonce has come as a datagram     for `rmgr doctor`
    Join   -> Joined | Refused
    Relay  -> Joined | Refused   and then a local user's HTTP, byte for byte
    Knock, then
    Hello  -> Session, Welcome, an Order for each attempt | Refused     the control link

Orders state what is wanted and reports what is; both are safe to repeat. A link delivers in order or
breaks, and each new link exchanges the whole of both, so an agent ignores whatever is stamped no later
than what it has already obeyed. It keeps an ended attempt until Forget, which follows the commit.

Fields that a reader does not know are ignored, and a new field needs a default.
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from rmgr.model.config import MAX_PROCESSES, FilesConfig, HostConfig, IndexConfig, QueueConfig
from rmgr.model.errors import Refusal
from rmgr.model.indices import Fact, Index, Kind
from rmgr.model.measures import Measures
from rmgr.model.reasons import Reason
from rmgr.model.records import Launch, LockRecord, Machine, OwnerRules, Result, SnapshotRef
from rmgr.model.series import Series
from rmgr.model.views import Answer, InputTaken, TaskOutput

WIRE_VERSION = 1
OLDEST_WIRE_VERSION = 1
MAX_INDICES = 512
MAX_CACHE_KEYS, CACHE_KEY_CHARS = 64, 16
# Ends the name of a task that is a user's shell, and no part of the job's work.
SHELL_SUFFIX = "-shell"

Short = Annotated[str, Meta(max_length=256)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
ByteCount = Annotated[int, Meta(ge=0, le=2**62)]
# The master's epoch, and a sequence number within it.
Stamp = tuple[int, int]
Want = Literal["running", "suspended", "gone"]


def check_version(theirs: int, they: str, we: str) -> None:
    """The version rises only for a change that an older reader would misread, so a newer one is refused."""
    if not OLDEST_WIRE_VERSION <= theirs <= WIRE_VERSION:
        ours = f"{we} reads {OLDEST_WIRE_VERSION} to {WIRE_VERSION}"
        older = they if theirs < WIRE_VERSION else we
        raise Refusal("conflict", f"{they} speaks wire format {theirs}, and {ours}; upgrade {older}")


class Message(Struct, tag=True, tag_field="t", omit_defaults=True):
    pass


# From the agent.


class GetCa(Message):
    pass


class Check(Message):
    # A join token's, to learn whether it is still good. It is not used up.
    secret: Short | None = None


class Join(Message):
    name: Short
    secret: Short
    # The agent makes and saves its key first, so that a join whose answer was lost can be repeated.
    key: Annotated[str, Meta(min_length=32, max_length=256)]


class Relay(Message):
    name: Short
    key: Short
    user: Short


class Vector(Message):
    sequence: ByteCount
    # The agent's CLOCK_BOOTTIME, which Ping returns to it.
    clock: float
    load: Annotated[dict[str, float], Meta(max_length=MAX_INDICES)]
    stale: Annotated[tuple[Short, ...], Meta(max_length=MAX_INDICES)] = ()
    # Positions in the Hello's list of those that no job may be given. An agent whose list changes links again.
    gpus_in_use: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    # Why no job can start just now.
    unready: str | None = None
    # The agent has given up the control link, which the master may still think is open.
    cut_off: bool = False
    # For each of `gpus_in_use`, words that follow "GPU 0", such as "is lost".
    gpus_why: Annotated[tuple[Short, ...], Meta(max_length=1024)] = ()
    # The scratch space that jobs can have now, with what those that booked some have filled. It is rounded down.
    scratch: ByteCount = 0


class TaskUsage(Struct, omit_defaults=True):
    task: Short
    result: Result
    run_seconds: Amount = 0.0
    cpu_seconds: Amount = 0.0
    peak_mem: ByteCount = 0


class Report(Message):
    job: Short
    attempt: int
    stage: Literal["starting", "running", "suspended", "ended"]
    # The job's command has been run here.
    started: bool = False
    finishing: bool = False
    run_seconds: Amount = 0.0
    suspended_seconds: Amount = 0.0
    cpu_seconds: Amount = 0.0
    peak_mem: ByteCount = 0
    result: Result | None = None
    # How long ago it ended.
    ended_ago: Amount = 0.0
    tasks: tuple[TaskUsage, ...] = ()
    # In a Hello: the job's reasons, where the agent changed them while it was cut off.
    reasons: tuple[Reason, ...] | None = None
    # In a Hello: its last order, with as much of its Start as a master that has lost the job can use.
    order: Order | None = None
    # With `suspended`: the stamp of the order that this answers. An older agent does not say.
    obeyed: Stamp | None = None
    # The time limit of which it has been warned.
    warned_of: Amount | None = None
    # What its user should know for as long as it lasts.
    notices: Annotated[tuple[Reason, ...], Meta(max_length=8)] = ()
    measures: Measures | None = None
    # Only with `ended`, and in the answer to AskStats.
    series: Series | None = None


class LockChange(Struct, omit_defaults=True):
    """What a user did on the host while its agent was cut off."""

    number: int
    by: Short
    # None: unlocked.
    lock: LockRecord | None = None
    evict: bool = False
    kill: bool = False


class ModeReport(Message):
    name: Short
    switch: int
    error: str | None = None


class TrialReport(Message):
    number: int
    # Why the command could not be started here; None if it could.
    error: Annotated[str, Meta(max_length=4096)] | None = None


class Cached(Message):
    """The snapshots that the host has, newest first, each by the start of its digest."""

    keys: Annotated[tuple[Short, ...], Meta(max_length=MAX_CACHE_KEYS)]


class Knock(Message):
    """Shows the key in a small frame, so that the Hello after it may be as large as any."""

    name: Short
    key: Short


class Hello(Message):
    name: Short
    key: Short
    wire_version: int
    machine: Machine
    vector: Vector
    reports: tuple[Report, ...] = ()
    lock_changes: tuple[LockChange, ...] = ()


class LogChunk(Struct):
    data: bytes
    offset: int
    size: int


class JobUse(Struct):
    job: Short
    # How many CPUs it keeps busy now.
    cpus: Amount
    cpu_seconds: Amount
    mem: ByteCount


class Reply(Message):
    """The answer to a Question: one of its fields, or an error."""

    number: int
    error_code: Short | None = None
    error: str | None = None
    answers: list[Answer] | None = None
    log: LogChunk | None = None
    output: TaskOutput | None = None
    taken: InputTaken | None = None
    uses: list[JobUse] | None = None
    report: Report | None = None


# From the master.


class Ca(Message):
    pem: str


class Checked(Message):
    version: str
    wire_version: int
    oldest_wire_version: int
    wall: float
    nonce: bytes
    # Why this master takes no agent just now.
    not_serving: str | None = None
    token_is_good: bool | None = None


class Joined(Message):
    pass


class Refused(Message):
    code: str
    message: str


class Session(Message):
    """Sent without waiting for a commit, so that a slow disk holds up no load vector."""

    wire_version: int
    epoch: int
    number: int
    key: bytes


class Settings(Message):
    """The host's part of the configuration, with all that it needs to apply job control alone."""

    exchange_interval: float
    control_interval: float
    # The link is dead after this long without a message.
    silence_limit: float
    timezone: str
    masters: tuple[str, ...]
    indices: tuple[Index, ...]
    kinds: dict[str, Kind]
    probes: dict[str, IndexConfig]
    host: HostConfig
    facts: dict[str, Fact]
    queues: dict[str, QueueConfig]
    # Users who may lock this host; % marks a group.
    lockers: tuple[str, ...]
    owner_rules: tuple[OwnerRules, ...] = ()
    # Without the store's address.
    files: FilesConfig = FilesConfig()


class Locks(Message):
    locks: tuple[LockRecord, ...]
    # The agent may drop its own lock changes up to this one.
    adopted: int


class Welcome(Message):
    stamp: Stamp
    settings: Settings
    locks: Locks


class Share(Struct, omit_defaults=True):
    host: str
    slots: int
    max_slots: int | None = None
    # What MPI's host files say in place of `slots`, for a job whose size was given in tasks.
    ranks: int | None = None


class Start(Struct, omit_defaults=True):
    """All that an agent needs to run its part of an attempt."""

    user: str
    name: str
    queue: str
    launch: Launch
    allocation: tuple[Share, ...]
    # Lower is older.
    age: tuple[float, ...]
    # The environment, as msgpack.
    env: bytes | None = None
    script: bytes | None = None
    allow_root: bool = False
    exclusive: bool = False
    mem: int | None = None
    gpus: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()
    nice: int = 0
    orphan_after: float | None = None
    pe: str | None = None
    pe_start: str | None = None
    pe_stop: str | None = None
    max_tasks: int = 0
    account_tasks: bool = False
    pre_command: str | None = None
    post_command: str | None = None
    suspend_command: str | None = None
    resume_command: str | None = None
    command_timeout: float = 30.0
    suspend_signal: int | None = None
    # No earlier attempt has run the command, so its output starts empty whatever this one's number.
    first_run: bool = False
    # On a host that only runs tasks: the part is refused if the job's directory cannot be entered there.
    check_directory: bool = False
    # It gets only the CPU and disk time that nothing else wants.
    background: bool = True
    max_processes: int = MAX_PROCESSES
    scratch: int | None = None
    release_gpus: bool = False
    # What is put over the files that were sent.
    checkpoint: SnapshotRef | None = None
    port: int | None = None
    project: str | None = None


class Order(Message):
    stamp: Stamp
    job: str
    attempt: int
    want: Want
    reasons: tuple[Reason, ...] = ()
    urgent: bool = False
    time_limit: float | None = None
    kill_grace: float = 10.0
    # Until the agent has reported the attempt.
    start: Start | None = None
    # It can start again elsewhere, so its agent may evict it to get the host's memory back.
    movable: bool = False
    # With `gone`: it is to run again, or its host's owner has ended it, so it gets its warning and may save its work.
    evicts: bool = False
    # With `gone`: its user waits for its end, so files that cannot be saved at once are given up.
    cancels: bool = False
    # With `evicts`: it has asked for this itself, so it gets SIGTERM and not its warning.
    unwarned: bool = False


class Forget(Message):
    job: str
    attempt: int


class SendSignal(Message):
    job: str
    attempt: int
    signal: int
    # These two are only for an agent with the feature `steps`. A warning goes to whom the job's `warn_to` says.
    to: Literal["script", "tasks"] | None = None
    warns: bool = False


class SwitchMode(Message):
    name: str
    switch: int
    command: str | None
    timeout: float


class TrialLaunch(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What a start needs of its host and is the same for many jobs, such as the elements of an array."""

    user: str
    program: str
    # None: the user's home, and the default PATH.
    cwd: str | None = None
    path: str | None = None
    group: str | None = None
    stdin: str | None = None
    # Those of its output files, each with whether a file must be made there.
    output_directories: tuple[tuple[str, bool], ...] = ()
    # No trial looks at it, but a job that cannot get one image says nothing of those with another.
    image: str | None = None


class Trial(Message):
    """Asks whether a command could be started, without starting it. Only for an agent with the feature `trial`."""

    number: int
    launch: TrialLaunch


class AskLoad(Message):
    pass


class DatagramsArrive(Message):
    pass


class Ping(Message):
    # From the newest vector that the master has. Leases count from it, so a late Ping extends none.
    clock: float
    # Replaces that of the Settings, since it grows with the cluster.
    silence_limit: float | None = None
    # In a large cluster, a host whose load concerns no rule sends it only once in this many rounds.
    calm_rounds: int = 1
    # The agent answers with what its jobs have used.
    wants_usage: bool = True


class Question(Message, kw_only=True):
    number: int = 0


class Query(Question):
    names: list[str]


class AskUse(Question):
    """What each job uses now. Only for an agent with the feature `owner_rules`."""


class AskStats(Question):
    """An attempt's report, with its use over time. Only for an agent with the feature `stats`."""

    job: str
    attempt: int


class ReadLog(Question):
    job: str
    attempt: int
    start: Start
    stream: Literal["stdout", "stderr"]
    offset: int


class OpenPort(Question):
    """Connect to a port of the loopback, and call the master back. Only for an agent with the feature `inside`."""

    job: str
    attempt: int
    port: int
    secret: str


class TaskQuestion(Question):
    job: str
    attempt: int
    task: str


class StartTask(TaskQuestion):
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    oversubscribe: bool = False
    # Rows and columns.
    terminal: tuple[int, int] | None = None
    # In place of a command: rmgr's own, which starts a step's tasks here. Only with the feature `steps`.
    is_step: bool = False


class ReadTask(TaskQuestion):
    after: int
    wait: float
    # An older agent ignores it, and gives the next piece again.
    ahead: int = 0


class WriteTask(TaskQuestion):
    sequence: int
    data: bytes
    eof: bool
    wait: float


class ControlTask(TaskQuestion):
    signal: int | None = None
    # Rows and columns.
    size: tuple[int, int] | None = None


FromAgent = (
    GetCa | Join | Relay | Knock | Hello | Vector | Report | ModeReport | Reply | Check | TrialReport | Cached
)
FromMaster = (
    Ca | Joined | Refused | Session | Welcome | Settings | Locks | Order | Forget | SendSignal | SwitchMode
    | AskLoad | DatagramsArrive | Ping | Query | ReadLog | StartTask | ReadTask | WriteTask | ControlTask
    | Checked | Trial | AskUse | OpenPort | AskStats
)  # fmt: skip
