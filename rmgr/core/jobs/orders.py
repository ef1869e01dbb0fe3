"""What agents are told: their settings, and what is wanted of each attempt."""

from __future__ import annotations

from msgspec.structs import replace

from rmgr.core.jobs import falsestarts, filling, ledger
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.state.leaving import Leaving
from rmgr.model.config import FilesConfig, PeConfig
from rmgr.model.errors import Refusal
from rmgr.model.records import Ending, JobRecord, Launch, Part
from rmgr.model.rows import Packed
from rmgr.wire.messages import Locks, Order, Ping, Settings, Share, Start, Want

# A stall of the master that is shorter than the handshakes it would cause should break no link.
_SILENCE_SECONDS_PER_HOST = 0.003
# Until an agent has noticed, nobody applies the thresholds. With the defaults this makes it within 15 s.
_MOST_ADDED_SILENCE_SECONDS = 5.5
_LEAST_SILENCE_SECONDS = 2.0
# In hosts. Below it, their vectors cost the master too little to leave any out.
LARGE_CLUSTER = 1000
_MOST_CALM_ROUNDS = _PINGS_PER_USAGE = 3
_NO_PE = PeConfig(job_is_first_task=False)


def send_orders(state: State) -> None:
    for job in state.todo.to_order.values():
        if job.controlled:
            for host, part in ledger.hosts_of(state, job):
                send_order(state, host, job, part)
    state.todo.to_order.clear()


def send_order(state: State, host: Host, job: Job, part: Part) -> None:
    if host.link is None or part.stage in ("booked", "ended"):
        return
    record = job.record
    if record.orphan_after is not None and part.stage == "sent":
        # Its lease counts from the last Ping, which may be long ago on a host that had no lease.
        state.send(host, ping(state, host))
    want: Want = "gone" if record.ending else "suspended" if record.reasons else "running"
    order = Order(
        state.stamp(),
        job.id,
        record.attempt,
        want,
        record.reasons,
        urgent=record.urgent_by is not None,
        movable=record.rerunnable,
        time_limit=record.needs.time,
        kill_grace=grace_of(state, record),
        unwarned=_asked_for_it(record),
        evicts=is_eviction(record.ending),
        cancels=record.ending is not None and record.ending.then == "cancel",
        start=start_of(state, host, job, part) if part.stage == "sent" and want != "gone" else None,
    )
    state.send(host, order)


def is_eviction(ending: Ending | None) -> bool:
    return ending is not None and (ending.then == "requeue" or ending.reason.code == "owner_killed")


def grace_of(state: State, record: JobRecord) -> float:
    leaving = Leaving.of(record)
    if _asked_for_it(record):
        leaving = leaving._replace(warn=None)
    return leaving.grace_in(state.queues[record.queue].config)


def _asked_for_it(record: JobRecord) -> bool:
    return record.ending is not None and record.ending.reason.code == "own_requeue"


def may_run_as_root(state: State) -> bool:
    return state.compiled.cluster.allow_root_jobs or (
        state.master_settings.personal and state.master_settings.user == "root"
    )


def require_may_run(state: State, user: str) -> None:
    if user == "root" and not may_run_as_root(state):
        raise Refusal("forbidden", "root may not run jobs: allow_root_jobs in [cluster] is false")


def outline_of(job: Job, part: Part | None = None) -> Start:
    """As much as names the job's files: on its first host, or where it has that part."""
    record = job.record
    most = {pick.name: pick.max_slots for pick in record.needs.hosts} if record.needs.hosts else {}
    return Start(
        user=record.user,
        name=record.started_as or record.name,
        queue=record.queue,
        launch=filling.filled(record, part),
        allocation=tuple(
            [
                Share(
                    it.host, it.slots, most.get(it.host), filling.ranks_of(record, it) if it.tasks else None
                )
                for it in record.parts
            ]
        ),
        age=ledger.age(record),
        pe=record.pe,
    )


def start_of(state: State, host: Host, job: Job, part: Part) -> Start:
    record = job.record
    queue = state.queues[record.queue].config
    pe = state.compiled.config.pes[record.pe] if record.pe else _NO_PE
    start = outline_of(job, part)
    start.env = job.variables()
    if job.env and record.launch.rows_at is not None and record.index:
        start.launch = _with_row(start.launch, Packed(job.env.data, record.launch.rows_at), record.index)
    start.first_run = record.attempt == record.unstarted_attempts + 1
    start.allow_root = may_run_as_root(state)
    start.exclusive = record.needs.exclusive
    start.mem = _memory_limit(record, part, queue.max.mem)
    start.gpus, start.release_gpus = part.gpus, queue.release_gpus and bool(part.gpus)
    start.background, start.max_processes, start.scratch = (
        queue.background,
        queue.max_processes,
        record.needs.scratch,
    )
    start.cpus = part.cpus or state.compiled.cpus.get(record.queue, ())
    start.nice = queue.nice
    start.port, start.project = record.port, record.project
    start.checkpoint = record.saved.checkpoint if record.saved else None
    start.orphan_after = record.orphan_after
    start.max_tasks = part.slots
    start.account_tasks = pe.control_slaves and not pe.accounting_summary
    start.suspend_signal = record.launch.suspend_signal or queue.suspend_signal
    if part is record.parts[0]:
        start.script = job.script.data if job.script else None
        start.max_tasks -= pe.job_is_first_task
        start.pe_start, start.pe_stop = pe.start_command, pe.stop_command
        start.pre_command, start.post_command = queue.pre_command, queue.post_command
        start.suspend_command, start.resume_command = queue.suspend_command, queue.resume_command
        start.command_timeout = queue.command_timeout
    else:
        has_directory = pe.control_slaves and not record.launch.snapshot
        start.check_directory = has_directory and falsestarts.has_trials(state, job)
    return start


def _with_row(launch: Launch, rows: Packed, number: int) -> Launch:
    """An agent is told nothing of rows, so one of any release can run it."""
    variables = [(name, value.replace("%", "%%")) for name, value in rows.variables(number).items()]
    patterns = (*launch.env_patterns, *variables)
    return replace(launch, command=rows.command(number), env_patterns=patterns, columns=(), rows_at=None)


def _memory_limit(record: JobRecord, part: Part, queue_most: int | None) -> int | None:
    """This host's share of the job's limit."""
    if record.needs.mem_limit is None and (part.mem or not queue_most):
        return part.mem or None
    whole = min(filter(None, (record.needs.mem_limit, queue_most)), default=None)
    return whole and max(1, whole * part.slots // sum(each.slots for each in record.parts))


def handshake_seconds(state: State) -> float:
    """For every host to connect again."""
    return len(state.hosts) * _SILENCE_SECONDS_PER_HOST


def rounds_between_pings(state: State) -> int:
    """For a host with no lease. It doubles as a growing cluster's silence limit allows, so no gap is longer."""
    cluster = state.compiled.cluster
    rounds = cluster.inactivity_limit
    most = rounds + min(handshake_seconds(state) / 2, _MOST_ADDED_SILENCE_SECONDS) / cluster.exchange_interval
    while 2 * rounds <= most:
        rounds *= 2
    return rounds


def calm_rounds(state: State) -> int:
    """For a host with no lease, which would count from its last vector. Few enough that one can be late, or lost."""
    if len(state.hosts) < LARGE_CLUSTER:
        return 1
    cluster = state.compiled.cluster
    until_lost = cluster.inactivity_limit + cluster.retry_limit
    return max(min(cluster.inactivity_limit - 2, until_lost // 2, _MOST_CALM_ROUNDS), 1)


def rounds_between_usage(state: State) -> int:
    """A multiple of any host's rounds between pings."""
    return rounds_between_pings(state) * (_PINGS_PER_USAGE if len(state.hosts) >= LARGE_CLUSTER else 1)


def ping(state: State, host: Host) -> Ping:
    return Ping(host.clock, silence_limit(state), 1 if host.leases else calm_rounds(state))


def silence_limit(state: State) -> float:
    """At least three rounds more than lie between two pings."""
    cluster = state.compiled.cluster
    rounds = (cluster.inactivity_limit + 3) * cluster.exchange_interval
    return max(rounds, _LEAST_SILENCE_SECONDS) + min(handshake_seconds(state), _MOST_ADDED_SILENCE_SECONDS)


def settings_of(state: State, host: Host) -> Settings:
    compiled, profile = state.compiled, host.profile
    return Settings(
        exchange_interval=compiled.cluster.exchange_interval,
        control_interval=compiled.cluster.control_interval,
        silence_limit=silence_limit(state),
        timezone=compiled.timezone,
        masters=state.master_settings.masters,
        indices=tuple(compiled.book.indices.values()),
        kinds=dict(compiled.book.kinds),
        probes={name: compiled.config.indices[name] for name in profile.probes},
        host=profile.settings,
        facts=dict(host.controlled.facts),
        queues=compiled.config.queues,
        lockers=(*profile.settings.owners, *compiled.cluster.admins, "root", state.master_settings.user),
        owner_rules=host.record.owner_rules,
        files=FilesConfig(cache=compiled.config.files.cache, retention=compiled.config.files.retention),
    )


def locks_of(host: Host) -> Locks:
    return Locks(host.record.locks, host.record.adopted)
