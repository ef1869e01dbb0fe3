"""The configuration's schema. Durations are seconds and sizes bytes; `configfile` reads the TOML."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from rmgr.model.indices import BUILT_IN_FACTS, BUILT_IN_INDICES, Fact, Index, Kind, Unit
from rmgr.model.limits import OPEN_SLOTS

Duration = Annotated[float, Meta(extra={"reads": "duration"})]
Size = Annotated[int, Meta(extra={"reads": "size"})]
Signal = Annotated[int, Meta(extra={"reads": "signal"})]
# Names, ranges, globs and groups; a TOML list is joined with commas.
Hosts = Annotated[str, Meta(extra={"reads": "hosts"})]
# A value for each index, in that index's unit.
Thresholds = Annotated[dict[str, float], Meta(extra={"reads": "thresholds"})]
Count = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Load = Annotated[float, Meta(ge=0)]

# Of one job on one host, with their threads.
MAX_PROCESSES = 16384


class ClusterConfig(Struct, frozen=True):
    name: str = "rmgr"
    advertise: str | None = None
    agent_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    exchange_interval: Duration = 1.0
    inactivity_limit: Positive = 5
    retry_limit: Count = 2
    control_interval: Duration = 10.0
    default_queue: str = "normal"
    admins: tuple[str, ...] = ()
    allow_root_jobs: bool = False
    anonymous_read: bool = False
    max_open_requests: Positive = 10_000
    max_request_rate: Positive = 1000
    store: str = "sqlite"
    timezone: str | None = None
    fair_share: bool = True
    fair_share_half_life: Duration = 86400.0
    shares: dict[str, Annotated[float, Meta(gt=0)]] = field(default_factory=dict)
    backfill: bool = True
    lsf_reserve_per_slot: bool = False
    max_array_size: Positive = 10_000_000
    max_jobs_per_user: Positive = 250_000
    max_unfinished_bytes_per_user: Size = 2**30
    max_stored_bytes_per_user: Size = 20 * 2**30
    retention: Duration = 90 * 86400.0


class FilesConfig(Struct, frozen=True):
    # None: a folder in the master's directory.
    store: (
        Annotated[str, Meta(pattern="^(/|s3://[^/])", description="an absolute path or s3://BUCKET/PREFIX")]
        | None
    ) = None
    endpoint: Annotated[str, Meta(pattern="^https?://", description="an http:// or https:// URL")] | None = (
        None
    )
    quota: Size = 50 * 2**30
    cache: Size = 20 * 2**30
    retention: Duration = 14 * 86400.0


class MailConfig(Struct, frozen=True):
    url: str = "smtp://localhost:25"
    # Each of these two defaults from the other, as the file is read.
    sender: str | None = field(default=None, name="from")
    domain: str | None = None
    addresses: dict[str, str] = field(default_factory=dict)
    output_lines: Annotated[int, Meta(ge=0, le=200)] = 20
    timeout: Duration = 60.0


class NotifyConfig(Struct, frozen=True):
    """One `[[notify]]` table."""

    on: tuple[str, ...]
    to: str | None = None
    command: str | None = None
    timeout: Duration = 60.0


class HostConfig(Struct, frozen=True):
    slots: Count | None = None
    mem: Size | None = None
    # None: a share of the host's memory.
    keep_mem: Size | None = None
    # None: a share of each disk.
    keep_disk: Size | None = None
    scratch_dir: Annotated[str, Meta(pattern="^/", description="an absolute path")] | None = None
    scratch_volumes: bool = True
    private_shm: bool = True
    keep_awake: bool = True
    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None
    labels: tuple[str, ...] = ()
    facts: dict[str, Fact] = field(default_factory=dict)
    resources: dict[str, Count] = field(default_factory=dict)
    owners: tuple[str, ...] = ()
    submit_host: bool = False
    admin_host: bool = False
    sched: Thresholds = field(default_factory=dict)
    stop: Thresholds = field(default_factory=dict)
    ideal_load: Load | None = None
    max_load: Load | None = None
    run_window: str | None = None
    dispatch_window: str | None = None


class HostTable(Struct, frozen=True):
    """One `[hosts."..."]` table. `given` names the keys that it sets, which override earlier tables'."""

    selector: str
    settings: HostConfig
    given: tuple[str, ...]


class IndexConfig(Struct, frozen=True):
    # None: another index's probe prints this one too.
    command: str | None = None
    every: Duration | None = None
    hosts: Hosts | None = None
    worse: Literal["higher", "lower"] = "higher"
    unit: Unit = "number"
    driven_by_jobs: bool = False
    # None: a minute, or three times `every` if that is longer.
    ttl: Duration | None = None
    shared: bool = False
    required: bool = False


class Amounts(Struct, frozen=True):
    slots: Positive | None = None
    mem: Size | None = None
    time: Duration | None = None
    gpus: Count | None = None


class LimitsConfig(Struct, frozen=True):
    """Of one user, over all queues."""

    total: Amounts = Amounts()
    max_running: Count | None = None
    max_pending: Count | None = None


class ProjectConfig(LimitsConfig, frozen=True):
    """Its limits are on all of its jobs together."""

    description: str = ""
    members: tuple[str, ...] = ()
    share: Annotated[float, Meta(gt=0)] = 1.0


class QueueConfig(Struct, frozen=True):
    description: str = ""
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    hosts: Hosts | None = None
    users: tuple[str, ...] | None = None
    deny_users: tuple[str, ...] = ()
    # As the queue begins; `rmgr queue` overrides both.
    enabled: bool = True
    paused: bool = False
    max_running: Count | None = None
    max_running_per_user: Count | None = None
    max_pending: Count | None = None
    max_pending_per_user: Count | None = None
    min: Amounts = Amounts()
    max: Amounts = Amounts()
    default: Amounts = Amounts()
    total: Amounts = Amounts()
    cpus: str | None = None
    bind: bool = False
    nice: Annotated[int, Meta(ge=0, le=19)] = 0
    background: bool = True
    max_processes: Annotated[int, Meta(ge=1, le=2**22)] = MAX_PROCESSES
    release_gpus: bool = False
    pes: tuple[str, ...] | None = None
    preempts: tuple[str, ...] = ()
    preempt_by: Literal["suspend", "requeue"] = "suspend"
    load_balance: bool = False
    exclusive: bool = False
    exclusive_ignores_lock: bool = False
    rerunnable: bool = False
    sched: Thresholds = field(default_factory=dict)
    stop: Thresholds = field(default_factory=dict)
    stop_when: str | None = None
    resume_when: str | None = None
    stop_after: Duration = 0.0
    resume_after: Duration = 0.0
    spare_last_job: bool = True
    on_stop: Literal["suspend", "requeue", "kill"] = "suspend"
    requeue_after: Duration | None = None
    orphan_after: Duration | None = None
    lend_after: Duration = 30.0
    kill_grace: Duration = 10.0
    max_grace: Duration = 300.0
    run_window: str | None = None
    dispatch_window: str | None = None
    window_signal: Signal | None = None
    window_warning: Duration = 60.0
    suspend_signal: Signal | None = None
    pre_command: str | None = None
    post_command: str | None = None
    suspend_command: str | None = None
    resume_command: str | None = None
    command_timeout: Duration = 30.0


class PeConfig(Struct, frozen=True):
    slots: Annotated[int, Meta(ge=0, le=OPEN_SLOTS)] = OPEN_SLOTS
    users: tuple[str, ...] | None = None
    deny_users: tuple[str, ...] = ()
    allocation_rule: Literal["pe_slots", "fill_up", "round_robin"] | Positive = "pe_slots"
    start_command: str | None = None
    stop_command: str | None = None
    control_slaves: bool = True
    job_is_first_task: bool = True
    urgency_slots: Literal["min", "max", "avg"] | Positive = "min"
    accounting_summary: bool = True
    order_hosts: str | None = None


class ResourceConfig(Struct, frozen=True):
    count: Count


class ModeConfig(Struct, frozen=True):
    enter: str
    leave: str | None = None
    # None: `leave`.
    revoke: str | None = None
    hosts: Hosts | None = None
    timeout: Duration = 60.0
    retry_after: Duration = 60.0


DEFAULT_PES = {
    "smp": PeConfig(job_is_first_task=False),
    "mpi": PeConfig(allocation_rule="fill_up", job_is_first_task=False),
}


class Config(Struct, frozen=True):
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    files: FilesConfig = field(default_factory=FilesConfig)
    groups: dict[str, str] = field(default_factory=dict)
    hosts: tuple[HostTable, ...] = ()
    indices: dict[str, IndexConfig] = field(default_factory=dict)
    queues: dict[str, QueueConfig] = field(default_factory=dict)
    pes: dict[str, PeConfig] = field(default_factory=dict)
    resources: dict[str, ResourceConfig] = field(default_factory=dict)
    modes: dict[str, ModeConfig] = field(default_factory=dict)
    # By user, %group or *.
    limits: dict[str, LimitsConfig] = field(default_factory=dict)
    projects: dict[str, ProjectConfig] = field(default_factory=dict)
    mail: MailConfig | None = None
    notify: tuple[NotifyConfig, ...] = ()


def index_table(site: dict[str, IndexConfig]) -> dict[str, Index]:
    """Every index, in the order in which stop thresholds are tested."""
    table = dict(BUILT_IN_INDICES)
    for name, index in site.items():
        paced = table[name].paced if name in table else True
        table[name] = Index(
            name, index.unit, index.worse, index.driven_by_jobs, paced, index.required, index.shared
        )
    return table


def vocabulary(config: Config) -> dict[str, Kind]:
    """Every name that an expression may use."""
    kinds: dict[str, Kind] = {}
    for table in config.hosts:
        kinds.update(dict.fromkeys(table.settings.labels, "boolean"))
        kinds.update({name: kind_of(value) for name, value in table.settings.facts.items()})
    kinds.update(BUILT_IN_FACTS)
    kinds.update({name: index.unit for name, index in index_table(config.indices).items()})
    return kinds


def kind_of(fact: Fact) -> Kind:
    return "boolean" if isinstance(fact, bool) else "text" if isinstance(fact, str) else "number"
