"""The bodies of HTTP requests. Sizes are bytes and durations seconds."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, field

from rmgr.model.fields import Changeable, JobFields
from rmgr.model.kinds import (
    Audience,
    Body,
    Digest,
    Instant,
    Name,
    Quantity,
    Role,
    Seconds,
    Selector,
    SignalNumber,
    Terminal,
    Text,
)
from rmgr.model.limits import MAX_CHUNK_BYTES, MAX_PAGE
from rmgr.model.spelling import converter
from rmgr.model.structs import AsChanges, AsRequest
from rmgr.model.units import MAX_BYTES, MAX_SECONDS

_convert_request, _convert_changes = converter(JobFields, ("command",)), converter(Changeable)


class JobRequest(JobFields, Body, metaclass=AsRequest):
    command: Annotated[
        list[str], Meta(description="The program and its arguments; with a script, the script's arguments.")
    ] = field(default_factory=list)

    def __post_init__(self) -> None:
        _convert_request(self)


class JobChanges(Changeable, Body, metaclass=AsChanges):
    """What `modify` changes. Only `name`, `time`, `priority`, `rerunnable` and its mail once the job has started."""

    array_limit: Quantity | None = None

    def __post_init__(self) -> None:
        _convert_changes(self)


class NoticeTestRequest(Body):
    user: Annotated[
        Name | None, Meta(description="Only mail this user. null: every destination, and the caller.")
    ] = None


class MissingRequest(Body):
    digests: Annotated[list[Digest], Meta(max_length=10_000)] = field(default_factory=list)
    needs: Annotated[
        int,
        Meta(
            ge=0,
            le=MAX_BYTES,
            description="Refuse the request unless there is room for this many more bytes.",
        ),
    ] = 0


class OutputSave(Body):
    stream: Literal["stdout", "stderr"]
    path: Text
    snapshot: Digest


class SaveRequest(Body):
    """Snapshots from the folder of a job that is running."""

    attempt: Quantity
    host: Name
    sequence: Annotated[
        Annotated[int, Meta(ge=0, lt=2**62)] | None,
        Meta(
            description="Of two saves in one attempt, the lower never replaces the higher. null: the attempt's last."
        ),
    ] = None
    checkpoint: Digest | None = None
    kept: Digest | None = None
    outputs: Annotated[list[OutputSave], Meta(max_length=2)] = field(default_factory=list)
    notes: Annotated[list[Text], Meta(max_length=20)] = field(default_factory=list)


class Matching(Body):
    """Jobs by the filters of a listing. It takes at least one."""

    user: Annotated[Name | None, Meta(description="`*` is everyone. null: the caller.")] = None
    name: Annotated[Name | None, Meta(description="`*` and `?` are wildcards.")] = None
    queue: Name | None = None
    state: Annotated[
        list[Literal["pending", "running", "suspended", "unknown", "done", "failed", "cancelled"]],
        Meta(description="Any of these. Of an array, only the elements that are in one."),
    ] = field(default_factory=list)


class KillRequest(Body):
    signal: Annotated[
        SignalNumber | None, Meta(description="Only send this signal to the job's processes.")
    ] = None
    to: Annotated[
        Audience | None, Meta(description="With `signal`: only to the job's script, or only to its tasks.")
    ] = None

    def __post_init__(self) -> None:
        if self.to and not self.signal:
            raise ValueError("`to` needs a `signal`")


class MatchingRequest(Body):
    matching: Matching


class KillMatchingRequest(KillRequest, kw_only=True):
    matching: Matching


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
    from_start: Annotated[bool, Meta(description="Drop the checkpoint that was saved.")] = False
    changes: Annotated[
        JobChanges | None,
        Meta(
            description="Made before they start again. Jobs that only depend on those named are not changed."
        ),
    ] = None


class RequeueJobsRequest(RequeueRequest, kw_only=True):
    jobs: Annotated[list[Name], Meta(max_length=MAX_PAGE)] = field(default_factory=list)
    matching: Annotated[Matching | None, Meta(description="In place of `jobs`.")] = None


class StartRequest(Body):
    urgent: bool = True
    host: Name | None = None


class TaskRequest(Body):
    host: Name
    command: list[str] = field(default_factory=list)
    env: Annotated[dict[str, str], Meta(description="Added to the job's environment.")] = field(
        default_factory=dict
    )
    cwd: Text | None = None
    oversubscribe: Annotated[
        bool, Meta(description="Start it even where the job's tasks already fill its slots.")
    ] = False
    step: Annotated[
        Quantity | None,
        Meta(description="In place of a command: rmgr's own, which starts that step's tasks there."),
    ] = None


class ShellRequest(Body):
    host: Annotated[Name | None, Meta(description="null: the job's first host.")] = None
    command: Annotated[list[str], Meta(description="With none, the user's shell.")] = field(
        default_factory=list
    )
    env: Annotated[dict[str, str], Meta(description="Added to the job's environment.")] = field(
        default_factory=dict
    )
    terminal: Terminal | None = None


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
    kill: Annotated[bool, Meta(description="`evict`, and also end the jobs that cannot be moved.")] = False


class OwnerChanges(Body):
    """null leaves a rule as it is, and "" or 0 drops it."""

    hours: Annotated[Text | None, Meta(description="Jobs run only within this window.")] = None
    idle: Annotated[
        Annotated[float, Meta(ge=0, le=MAX_SECONDS)] | None,
        Meta(description="Jobs run only once nobody has touched the host for this long."),
    ] = None
    keep_cpus: Quantity | None = None
    keep_mem: Annotated[int, Meta(ge=0, le=MAX_BYTES)] | None = None
    keep_gpus: Quantity | None = None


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
    kill: Annotated[bool, Meta(description="`evict`, and also end the jobs that cannot be moved.")] = False


class UnlockHostsRequest(HostsRequest):
    all: bool = False


class CloseHostsRequest(HostsRequest):
    reason: Text | None = None


class ReservationRequest(Body):
    name: Name
    hosts: Selector
    begins_at: Annotated[Instant | None, Meta(description="null: now.")] = None
    seconds: Annotated[Seconds | None, Meta(description="How long it lasts.")] = None
    ends_at: Annotated[Instant | None, Meta(description="In place of `seconds`.")] = None
    users: Annotated[
        list[Name], Meta(max_length=1000, description="Users, and Unix groups like `%staff`.")
    ] = field(default_factory=list)
    projects: Annotated[list[Name], Meta(max_length=1000)] = field(default_factory=list)
    maintenance: Annotated[
        bool, Meta(description="In place of users and projects: it is for nobody's jobs.")
    ] = False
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
