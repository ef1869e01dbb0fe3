"""What must hold of a settled state, worked out the slow way. Tests and the fault simulator call this."""

from __future__ import annotations

from collections import Counter
from functools import reduce
from operator import and_, or_

from rmgr.core.jobs import attempts, ledger, lookup, pending
from rmgr.core.state.facts import State
from rmgr.core.state.fairshare import accounts_of
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job, Pool
from rmgr.core.state.limits import holders, is_private
from rmgr.core.state.watchlist import Progress, verdict_of
from rmgr.model.conditions import leaves
from rmgr.model.ranges import RangeSet
from rmgr.model.records import Condition


class BrokenInvariant(Exception):
    pass


def _same(what: str, kept: object, true: object) -> None:
    if kept != true:
        raise BrokenInvariant(f"{what}: kept as {kept!r}, but is {true!r}")


def check_invariants(state: State, within_limits: bool = True) -> None:
    """A reload may shrink a host or a limit under its running jobs; pass `within_limits=False` after one."""
    live = [job for job in state.jobs.values() if not job.record.finished]
    placed = [job for job in live if job.record.parts]
    pools: Counter[Pool] = Counter()
    for job in placed:
        pools.update(dict(ledger.draws(job.record, sum(part.slots for part in job.record.parts))))
    for job in (job for job in live if job.array or job.record.state == "pending"):
        record = job.record
        pools.update(
            {("pending", *it): job.weight() for it in holders(record.queue, record.user, record.project)}
        )
    _same("the pools", {pool: n for pool, n in state.pools.items() if n}, dict(+pools))
    for job in placed if within_limits else ():
        _check_limits(state, job, placed)
    returning = {job for job in placed if job.record.ending and job.record.ending.then == "requeue"}
    _same("the jobs that return", set(state.returning), returning)
    for job in placed if not state.todo.deferred else ():
        _same(f"job {job.id} displacing", bool(job.record.displaces), bool(attempts.yet_to_leave(state, job)))
    for host in state.hosts:
        _check_host(state, host, within_limits)
    for name, resource in state.compiled.config.resources.items():
        _same(
            f"{name} within its count", not within_limits or pools["resource", name] <= resource.count, True
        )
    for name, queue in state.queues.items():
        counts: Counter[str] = Counter()
        for job in (job for job in live if job.record.queue == name):
            counts["pending" if job.array else job.record.state] += job.weight()
        _same(f"the counts of {name}", {key: n for key, n in queue.counts.items() if n}, dict(+counts))
        _same(
            f"the placed jobs of {name}", set(queue.booked), {j.id for j in placed if j.record.queue == name}
        )
    advancing = [job for job in placed if not job.record.reasons and job.record.state != "unknown"]
    _same("the timeline", sorted(job.id for _, _, job in state.timeline), sorted(job.id for job in advancing))
    for account, share in state.shares.items():
        charged = (job for job in placed if account in accounts_of(job.record.user, job.record.project))
        _same(
            f"the slots of {account}",
            share.slots,
            sum(job.cost for job in charged if ledger.is_chargeable(job)),
        )
    for user, held in state.holdings.items():
        own = [job for job in live if job.record.user == user]
        blobs = {blob.digest: len(blob.data) for job in own for blob in (job.env, job.script) if blob}
        _same(f"the jobs of {user}", held.jobs, len(own))
        _same(f"the bytes of {user}", held.bytes, sum(job.size for job in own) + sum(blobs.values()))
    if not state.watchlist.is_behind():
        _check_dependencies(state, live)
    _same(
        "the classes",
        sum(k.size for k in state.line.classes.values()),
        sum(len(job.record.choices) or 1 for job in live if job in state.line.class_of),
    )
    for job in live:
        array = (job.parent or job).array
        in_line = job in state.line.class_of or (array is not None and job.id in array.parked)
        if pending.is_waiting(job) and not pending.own_obstacles(state, job):
            _same(f"job {job.id} in line", in_line, True)
        else:
            _same(f"the class of job {job.id}", state.line.class_of.get(job), None)
        _same(f"job {job.id} placed", job.controlled is not None, bool(job.record.parts))
        if job.controlled:
            _same(f"the reasons of job {job.id}", job.record.reasons, job.controlled.reasons)
            _same(
                f"job {job.id} lent",
                job.lent,
                job.record.yielded or any(reason.code == "preempted" for reason in job.record.reasons),
            )
        if job.array and (totals := job.record.array):
            elements = job.array.elements.values()
            _same(
                f"array {job.id}",
                job.weight() + len(elements) + sum(totals.finished.values()),
                job.array.indices.size,
            )
            _same(
                f"the active elements of {job.id}",
                job.array.active,
                sum(bool(e.controlled) for e in elements),
            )
            _same(
                f"the counts of {job.id}",
                +Counter(job.array.counts),
                Counter(e.record.state for e in elements),
            )


def _check_limits(state: State, job: Job, placed: list[Job]) -> None:
    """Urgent jobs pass limits, and an admin may give a job more time. A project's may be waited for by a resume."""
    record = job.record
    for limit in state.compiled.limits.on(
        record.queue, record.user, state.groups.get(record.user, ()), record.project
    ):
        if is_private(limit.pool) and limit.pool[0] not in ("pending", "time"):
            counted = (other for other in placed if not other.record.urgent_by and not other.lent)
            used = sum(dict(other.draws).get(limit.pool, 0) for other in counted)
            _same(f"the use of {limit.setting} within it", used <= limit.most, True)


def _check_dependencies(state: State, live: list[Job]) -> None:
    named = set()
    for job in live:
        if condition := job.record.condition:
            named |= {leaf.job for leaf in leaves(condition)}
            _same(f"where job {job.id} may start", job.ready, _holds(state, condition, job.positions()))
    _same("the jobs that others wait for", set(state.watchlist.watched), named)


def _holds(state: State, node: Condition, scope: RangeSet) -> RangeSet:
    if not node.operands:
        target = lookup.in_memory(state, node.job) if node.job else None
        return verdict_of(
            node, Progress.of(target) if target else state.watchlist.known(node.job), scope
        ).holds
    each = [_holds(state, operand, scope) for operand in node.operands]
    return scope - each[0] if node.test == "not" else reduce(and_ if node.test == "and" else or_, each)


def _check_host(state: State, host: Host, within_limits: bool) -> None:
    for id, job in host.jobs.items():
        _same(
            f"job {id} on {host.name}", state.jobs.get(id) is job and host.parts[id] in job.record.parts, True
        )
    holding = [host.parts[id] for id, job in host.jobs.items() if not job.lent]
    resources: Counter[str] = Counter()
    for job in host.jobs.values():
        resources.update(dict(job.record.needs.use))
    _same(f"the slots of {host.name}", host.slots_used, sum(part.slots for part in holding))
    _same(f"the memory of {host.name}", host.mem_used, sum(part.mem for part in host.parts.values()))
    scratch = sum(job.record.needs.scratch or 0 for job in host.jobs.values())
    _same(f"the scratch space of {host.name}", host.scratch_used, scratch)
    # While a job is displaced, what it holds is booked twice. Still no two may be running with it.
    present = {id: part for id, part in host.parts.items() if not host.jobs[id].record.displaces}
    present = {id: part for id, part in present.items() if not (host.overbooked and part.stage == "ended")}
    running = [part for id, part in present.items() if not host.jobs[id].lent]
    _same(f"the GPUs of {host.name}", host.gpus_used, {n for part in host.parts.values() for n in part.gpus})
    _same(f"the CPUs of {host.name}", host.cpus_used, {n for part in holding for n in part.cpus})
    for what, taken in (
        ("GPUs", [n for part in present.values() for n in part.gpus]),
        ("CPUs", [n for part in running for n in part.cpus]),
    ):
        _same(f"the {what} of {host.name} each in one job", len(taken), len(set(taken)))
    own_reservations = [it for it in state.reservations.values() if host.name.lower() in it.host_names]
    _same(f"the reservations of {host.name}", set(host.reservations), set(own_reservations))
    _same(
        f"the resources of {host.name}", {k: n for k, n in host.resources_used.items() if n}, dict(resources)
    )
    leased = sum(job.record.orphan_after is not None for job in host.jobs.values())
    _same(f"the leases of {host.name}", host.leases, leased)
    _same(f"the controlled jobs of {host.name}", set(host.controlled.jobs), set(host.jobs))
    _same(
        f"{host.name} open", host.rank is not None, host.takes_jobs() and host.slots_used < host.slots_total
    )
    if host.exclusive_job and not host.overbooked:
        _same(
            f"the jobs of {host.name}",
            [id for id, job in host.jobs.items() if not job.lent],
            [host.exclusive_job],
        )
    if within_limits:
        own = host.profile.settings.resources
        fits = sum(part.slots for part in running) <= host.slots_total
        fits = fits and sum(part.mem for part in present.values()) <= host.mem_total
        resources = sum((Counter(dict(host.jobs[id].record.needs.use)) for id in present), Counter())
        fits = fits and host.gpus_used <= host.gpus.keys()
        fits = fits and all(resources[name] <= own.get(name, 0) for name in state.compiled.host_resources)
        _same(f"{host.name} within its size", fits, True)
