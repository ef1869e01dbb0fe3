"""The bodies of HTTP requests. Sizes are bytes and durations seconds."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from rmgr.model.config import OPEN_SLOTS
from rmgr.model.limits import MAX_CHUNK_BYTES, MAX_HOSTS, MAX_NAME_CHARS, MAX_PAGE, MAX_TEXT_CHARS
from rmgr.model.units import MAX_BYTES, MAX_SECONDS

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARS)]
Selector = Annotated[str, Meta(min_length=1, max_length=2**20)]
Slots = Annotated[int, Meta(ge=1, le=OPEN_SLOTS)]
Bytes = Annotated[int, Meta(ge=1, le=MAX_BYTES)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Quantity = Annotated[int, Meta(ge=0, le=2**31)]
Priority = Annotated[int, Meta(ge=-(10**6), le=10**6)]
SignalNumber = Annotated[int, Meta(ge=1, le=64)]
Instant = Annotated[datetime, Meta(tz=True)]
Cells = Annotated[int, Meta(ge=1, le=10_000)]
MemLimit = Annotated[int, Meta(ge=0, le=MAX_BYTES)]
HostOrder = Annotated[list[Name], Meta(max_length=8)]
Ulimit = Literal["as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "stack"]
Role = Literal["viewer", "user", "operator", "admin"]


class Body(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class HostLimit(Body):
    name: Name
    slots: Annotated[
        Slots | None,
        Meta(
            description="The most that the job takes there, and the most tasks that `launch --oversubscribe` "
            "starts there."
        ),
    ] = None
    max_slots: Slots | None = None


class Terminal(Body):
    rows: Cells = 24
    columns: Cells = 80


class JobRequest(Body):
    command: Annotated[
        list[str], Meta(description="The program and its arguments; with a script, the script's arguments.")
    ] = field(default_factory=list)
    script: str | None = None
    script_base64: Annotated[bytes | None, Meta(description="For a script that is not UTF-8.")] = None
    programs: Annotated[
        list[Text],
        Meta(
            max_length=8,
            description="Paths of programs that the command will run. A host that lacks one cannot start the job.",
        ),
    ] = field(default_factory=list)
    name: Name | None = None
    queue: Name | None = None
    slots: Slots | None = None
    max_slots: Annotated[
        Slots | None,
        Meta(
            description="With `slots`, a range: the job gets the most that can be had. 9999999 leaves it open."
        ),
    ] = None
    slots_per_host: Annotated[
        Slots | None,
        Meta(description="Exactly this many on each host, whatever the parallel environment's rule."),
    ] = None
    pe: Name | None = None
    mem: Bytes | None = None
    mem_per_slot: Bytes | None = None
    mem_limit: Annotated[
        MemLimit | None,
        Meta(
            description="What the whole job is killed above. null: the memory that it books. 0: only the queue's "
            "`max.mem`."
        ),
    ] = None
    time: Seconds | None = None
    gpus: Annotated[Quantity | None, Meta(description="On each of the job's hosts.")] = None
    use: Annotated[dict[Name, Quantity], Meta(max_length=64)] = field(default_factory=dict)
    where: Text | None = None
    order: Annotated[
        HostOrder,
        Meta(
            description="Indices, or `slots` for free slots, by which the best hosts are taken first. A leading "
            "`-` reverses one."
        ),
    ] = field(default_factory=list)
    hosts: Annotated[
        list[Selector | HostLimit],
        Meta(
            max_length=MAX_HOSTS,
            description="A string may be a range, a glob or a group. Once a name repeats, each mention is one "
            "slot.",
        ),
    ] = field(default_factory=list)
    exclusive: bool = False
    mode: Name | None = None
    array: Annotated[str, Meta(max_length=2**16)] | None = None
    depend: Annotated[str, Meta(max_length=2**16)] | None = None
    begin: Instant | None = None
    hold: bool = False
    priority: Priority = 0
    rerunnable: Annotated[bool | None, Meta(description="null: as the queue says.")] = None
    retries: Annotated[int, Meta(ge=0, le=1000)] = 0
    cwd: Annotated[Text | None, Meta(description="null: the user's home.")] = None
    env: dict[str, str] | None = None
    env_base64: Annotated[
        list[bytes], Meta(description="More variables, each as NAME=VALUE, for those that are not UTF-8.")
    ] = field(default_factory=list)
    env_patterns: Annotated[
        dict[Name, Text],
        Meta(
            max_length=64,
            description="More variables, whose values are patterns filled in where the job starts.",
        ),
    ] = field(default_factory=dict)
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    ulimits: Annotated[
        dict[Ulimit, Annotated[int, Meta(ge=0, le=2**63 - 1)] | None],
        Meta(description="Soft limits, as far as the host's hard limits allow. null is unlimited."),
    ] = field(default_factory=dict)
    group: Annotated[
        Name | None, Meta(description="The job's primary group, one of the user's. null: the account's own.")
    ] = None
    stdin: Text | None = None
    stdout: Annotated[
        Text | None, Meta(description="null: rmgr-%j.out, and for stderr wherever stdout goes.")
    ] = None
    stderr: Text | None = None
    append: bool = False
    attach: Annotated[
        bool, Meta(description="Input, and output that has no file, go through the job's task `main`.")
    ] = False
    terminal: Terminal | None = None
    suspend_signal: SignalNumber | None = None
    kill_signal: Annotated[SignalNumber | None, Meta(description="Sent in place of SIGTERM.")] = None
    notes: Annotated[
        dict[Name, Text], Meta(max_length=64, description="Kept with the job and never acted on.")
    ] = field(default_factory=dict)


class JobChanges(Body):
    """What `modify` changes. Only `name`, `time`, `priority` and `rerunnable` once the job has started."""

    name: Name | None = None
    queue: Name | None = None
    slots: Slots | None = None
    max_slots: Slots | None = None
    mem: Bytes | None = None
    mem_per_slot: Bytes | None = None
    mem_limit: MemLimit | None = None
    time: Seconds | None = None
    gpus: Quantity | None = None
    order: HostOrder | None = None
    where: Annotated[Text | None, Meta(description='For these two, "" removes it.')] = None
    depend: Annotated[str, Meta(max_length=2**16)] | None = None
    begin: Instant | None = None
    priority: Priority | None = None
    rerunnable: bool | None = None
    array_limit: Quantity | None = None


class KillRequest(Body):
    signal: Annotated[
        SignalNumber | None, Meta(description="Only send this signal to the job's processes.")
    ] = None


class RequeueRequest(Body):
    failed: Annotated[
        bool,
        Meta(
            description="Only what failed, in these jobs and in their user's jobs that depend on them, and what "
            "that cancelled."
        ),
    ] = False
    ignore_dependency: Annotated[
        bool, Meta(description="Drop the dependency, so that a job runs although that cannot hold.")
    ] = False


class RequeueJobsRequest(RequeueRequest, kw_only=True):
    jobs: Annotated[list[Name], Meta(min_length=1, max_length=MAX_PAGE)]


class StartRequest(Body):
    urgent: bool = True
    host: Name | None = None


class TaskRequest(Body):
    host: Name
    command: list[str]
    env: Annotated[dict[str, str], Meta(description="Added to the job's environment.")] = field(
        default_factory=dict
    )
    cwd: Text | None = None
    oversubscribe: Annotated[
        bool, Meta(description="Start it even where the job's tasks already fill its slots.")
    ] = False


class TaskInput(Body):
    sequence: Annotated[
        int, Meta(ge=1, le=2**62, description="Counts from 1; a piece that was already taken is ignored.")
    ]
    data: Annotated[bytes, Meta(max_length=MAX_CHUNK_BYTES)] = b""
    eof: bool = False


class TaskControl(Body):
    signal: SignalNumber | None = None
    terminal: Terminal | None = None


class LockRequest(Body):
    reason: Text | None = None
    seconds: Seconds | None = None
    hard: bool = False
    evict: bool = False


class CloseRequest(Body):
    reason: Text | None = None


class HostsRequest(Body):
    hosts: Annotated[
        Selector | None,
        Meta(
            description="null: the caller's own host, which is the relaying agent's, or else those whose boot id "
            "is `boot_id`."
        ),
    ] = None
    boot_id: Name | None = None


class LockHostsRequest(HostsRequest):
    reason: Text | None = None
    seconds: Seconds | None = None
    hard: bool = False
    evict: bool = False


class UnlockHostsRequest(HostsRequest):
    all: bool = False


class CloseHostsRequest(HostsRequest):
    reason: Text | None = None


class QueueChanges(Body):
    enabled: bool | None = None
    paused: bool | None = None


class TokenRequest(Body):
    user: Name
    role: Role = "user"
    seconds: Seconds | None = None


class JoinTokenRequest(Body):
    seconds: Seconds = 3600
    host: Name | None = None
    replace: bool = False
