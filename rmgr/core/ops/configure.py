"""Taking a new configuration while jobs run. The cluster has it at once, and its hosts some at a time."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import islice

from msgspec.structs import asdict

from rmgr.core.jobs import notices, revisions
from rmgr.core.ops import membership, projects
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.facts import SYSTEM, State
from rmgr.core.state.queues import Queue
from rmgr.model.errors import Refusal
from rmgr.model.records import SECRET_CONFIG, HostRecord, JobRecord, QueueRecord
from rmgr.model.redaction import hide_destinations
from rmgr.policy.expression import compile_expression

HOSTS_PER_TURN = 100


def check_in_use(compiled: CompiledConfig, jobs: Iterable[JobRecord], hosts: Iterable[HostRecord]) -> None:
    """Refuses a configuration that lacks what an unfinished job or a host still needs."""
    config = compiled.config

    def lacks(what: str, user: str) -> Refusal:
        return Refusal("invalid_config", f"the configuration drops {what}, which {user} still uses")

    checked: set[str] = set()
    for job in (form for record in jobs for form in revisions.present_and_next(record)):
        needs = job.needs
        if job.queue not in config.queues:
            raise lacks(f"queue {job.queue}", f"job {job.id}")
        for pe in job.pes:
            if pe not in config.pes:
                raise lacks(f"the parallel environment {pe}", f"job {job.id}")
        if needs.mode and needs.mode not in config.modes:
            raise lacks(f"mode {needs.mode}", f"job {job.id}")
        for name, _ in needs.use:
            if name not in config.resources and name not in compiled.host_resources:
                raise lacks(f"resource {name}", f"job {job.id}")
        if needs.where and needs.where not in checked:
            checked.add(needs.where)
            try:
                compile_expression(needs.where, compiled.book.kinds)
            except Refusal as error:
                raise Refusal(
                    "invalid_config", f"the --where of job {job.id} would be wrong: {error}"
                ) from None
    for host in hosts:
        for name, mode in host.modes.items():
            if mode.state != "off" and name not in config.modes:
                raise lacks(f"mode {name}", f"host {host.name}")


def _offers(compiled: CompiledConfig) -> set[tuple[str, str]]:
    """All that `check_in_use` looks for."""
    config = compiled.config
    tables: dict[str, Iterable[str]] = {
        "queue": config.queues,
        "pe": config.pes,
        "mode": config.modes,
        "resource": (*config.resources, *compiled.host_resources),
    }
    named = {(what, name) for what, names in tables.items() for name in names}
    return named | {(kind, name) for name, kind in compiled.book.kinds.items()}


def reload(state: State, compiled: CompiledConfig, by: str = SYSTEM) -> None:
    if not _offers(state.compiled) <= _offers(compiled):
        live = (job.record for job in state.jobs.values() if not job.record.finished)
        check_in_use(compiled, live, (host.record for host in state.hosts))
    try:
        for name in compiled.named_hosts:
            state.hosts.look_up(name)
    except Refusal as error:
        raise Refusal("invalid_config", f"a host name in the configuration is ambiguous: {error}") from None

    for name in state.queues.keys() - compiled.config.queues.keys():
        del state.queues[name]
        state.effects.records["queue", name] = None
        state.emit("queue.removed", name, by=by)
    for name, config in compiled.config.queues.items():
        if name not in state.queues:
            state.emit("queue.added", name, by=by)
        elif changed := [
            key for key, value in asdict(config).items() if value != getattr(state.queues[name].config, key)
        ]:
            state.emit("queue.modified", name, ", ".join(changed), by)
    state.compiled = compiled
    make_queues(state, {})
    state.shared = {name: known for name, known in state.shared.items() if name in compiled.shared_indices}
    carried_over = cache(compiled.carried_over)
    for host in state.hosts:
        host.profile = carried_over(host.profile)
    state.todo.to_refit = dict.fromkeys(state.hosts)
    refit_some(state)
    state.line.outdate(compiled, state.groups)
    projects.charge_loose_jobs(state)
    notices.drop_unconfigured(state)
    save_text(state)
    state.emit("config.reloaded", compiled.cluster.name, by=by)


def refit_some(state: State) -> None:
    waiting = state.todo.to_refit
    for host in list(islice(waiting, HOSTS_PER_TURN)):
        del waiting[host]
        membership.configure(state, host)
    # Every class is tried afresh, so none need look at each of these hosts first.
    state.changes.improved_hosts.clear()
    state.changes.forget_all()


def save_text(state: State) -> None:
    """A standby needs the secrets in it, and a backup must not have them."""
    text = state.compiled.text
    public = state.effects.records["meta", "config"] = hide_destinations(text, state.compiled.config)
    state.effects.records["meta", SECRET_CONFIG] = None if public == text else text


def make_queues(state: State, records: dict[str, QueueRecord]) -> None:
    queues = {}
    for name, config in state.compiled.config.queues.items():
        if name not in records and name not in state.queues:
            records[name] = state.effects.records["queue", name] = QueueRecord(idle_since=state.now.wall)
        queues[name] = state.queues.get(name) or Queue(name, config, records[name])
        queues[name].config = config
    state.queues = queues
