"""The one place that books and releases slots, memory, scratch space, GPUs, CPUs and counted resources."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from functools import lru_cache

from rmgr.core.state.facts import State
from rmgr.core.state.fairshare import accounts_of
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job, Pool
from rmgr.core.state.leaving import Leaving
from rmgr.core.state.limits import holders
from rmgr.model.records import JobRecord, Needs, Part
from rmgr.policy.controlled import ControlledJob, JobOnHost
from rmgr.policy.jobcontrol import adopt_reasons


def draws(record: JobRecord, slots: int) -> tuple[tuple[Pool, int], ...]:
    """What a placed job takes from each pool, whether or not that pool has a limit today."""
    mem = gpus = 0
    for part in record.parts:
        mem, gpus = mem + part.mem, gpus + len(part.gpus)
    drawn = _draws(record.queue, record.user, record.project, record.needs, record.pe, slots, mem, gpus)
    return tuple(draw for draw in drawn if not is_yielded(draw[0])) if record.yielded else drawn


def is_yielded(pool: Pool) -> bool:
    """With its slots, a job gives up its part of the limits that others share and that hold no real thing."""
    return pool[0] == "pe" or (pool[0] in ("jobs", "slots", "time") and pool[1] in ("queue", "project"))


def set_yielded(state: State, job: Job, yielded: bool) -> None:
    draw_from_pools(state, job, -1)
    job.record.yielded = yielded
    draw_from_pools(state, job, 1)
    state.save(job)


@lru_cache(maxsize=1024)
def _draws(
    queue: str, user: str, project: str | None, needs: Needs, pe: str | None, slots: int, mem: int, gpus: int
) -> tuple[tuple[Pool, int], ...]:
    amounts = {
        "jobs": 1,
        "slots": slots,
        "mem": needs.mem or mem,
        "time": math.ceil(needs.time or 0),
        "gpus": gpus,
    }
    drawn: list[tuple[Pool, int]] = [
        ((what, *holder), amount)
        for holder in holders(queue, user, project)
        for what, amount in amounts.items()
        # A queue limits only the number of each user's jobs.
        if what == "jobs" or holder[0] != "queue_user"
    ]
    if pe:
        drawn.append((("pe", pe), slots))
    drawn += [(("resource", name), count) for name, count in needs.use]
    return tuple((pool, amount) for pool, amount in drawn if amount)


def draw_from_pools(state: State, job: Job, sign: int) -> None:
    if sign > 0:
        job.draws = draws(job.record, job.slots)
    for pool, amount in job.draws:
        state.pools[pool] += sign * amount


def hosts_of(state: State, job: Job) -> list[tuple[Host, Part]]:
    """A part that has ended may have no host any more."""
    found = []
    for part in job.record.parts:
        if (host := state.hosts.exactly(part.host)) and host.parts.get(job.id) is part:
            found.append((host, part))
    return found


def book(state: State, job: Job) -> None:
    record = job.record
    job.controlled = controlled = ControlledJob(job.id, age(record), record.needs.exclusive)
    controlled.urgent = record.urgent_by is not None
    follow_ending(state, job)
    # After a restart, a job may be booked whose slots and CPUs another has borrowed.
    if record.reasons and any(reason.code == "preempted" for reason in record.reasons):
        job.lent, state.lent[job.id] = True, job
    job.lent |= record.yielded
    job.slots, job.cost = 0, 0.0
    for part in record.parts:
        job.slots += part.slots
        # After a restart. The host of a part that has ended may be a new one of the same name.
        if part.stage != "ended" and (host := state.hosts.exactly(part.host)):
            host.jobs[job.id], host.parts[job.id] = job, part
            host.overbooked |= bool(record.displaces)
            job.cost += _cost(host, record.needs, part)
            JobOnHost(controlled, host.controlled, host.profile.rules[record.queue])
            _hold(host, job, part, 1)
            if not job.lent:
                _occupy(state, host, job, part, 1)
                state.open_hosts.update(host, state.now.mono)
    if record.reasons:
        adopt_reasons(controlled, record.reasons)
    draw_from_pools(state, job, 1)
    state.queues[record.queue].booked[job.id] = job
    if job.parent and job.parent.array:
        job.parent.array.active += 1
    state.changes.version += 1
    follow_timeline(state, job)


def follow_ending(state: State, job: Job) -> None:
    assert job.controlled
    ending = job.record.ending
    job.controlled.ending = ending is not None
    if ending and ending.then == "requeue":
        state.returning[job] = None
    else:
        state.returning.pop(job, None)


def _cost(host: Host, needs: Needs, part: Part) -> float:
    """The host's slots, times the largest share of it that the part takes: of its slots, memory or GPUs."""
    slots = host.slots_total
    if needs.exclusive:
        return max(slots, part.slots, len(part.gpus))
    if not (part.mem or part.gpus):
        return part.slots
    by_mem = slots * min(1.0, part.mem / host.mem_total) if host.mem_total else 0.0
    by_gpus = len(part.gpus) * max(1.0, slots / max(1, len(host.gpus)))
    # Sums of these are exact.
    return round(max(part.slots, by_mem, by_gpus) * 64) / 64


def release(state: State, job: Job) -> None:
    record = job.record
    for host, _ in hosts_of(state, job):
        vacate(state, host, job)
    job.controlled, job.lent = None, False
    follow_timeline(state, job)
    state.lent.pop(job.id, None)
    state.moving.pop(job, None)
    state.returning.pop(job, None)
    draw_from_pools(state, job, -1)
    del state.queues[record.queue].booked[job.id]
    if job.parent and job.parent.array:
        job.parent.array.active -= 1
    state.changes.pass_due = True


def vacate(state: State, host: Host, job: Job) -> None:
    part = host.parts.pop(job.id)
    del host.jobs[job.id]
    host.stopped.pop(job.id, None)
    host.controlled.jobs[job.id].leave()
    _hold(host, job, part, -1)
    if not job.lent:
        _occupy(state, host, job, part, -1)
    if host.overbooked:
        _recount(host)
    if host.record.modes:
        state.todo.to_switch[host] = None
    if host.stopped:
        state.todo.to_review[host] = None
    state.host_changed(host)


def _recount(host: Host) -> None:
    """What a job has given up may be booked by the one that displaces it too, or the other way round."""
    present = [job for job in host.jobs.values() if not job.lent]
    host.gpus_used = frozenset(uuid for part in host.parts.values() for uuid in part.gpus)
    host.cpus_used = frozenset(cpu for job in present for cpu in host.parts[job.id].cpus)
    host.exclusive_job = next((job.id for job in present if job.record.needs.exclusive), None)
    host.overbooked = any(job.record.ending for job in host.jobs.values())


def set_lent(state: State, job: Job, lent: bool) -> None:
    """A job that is preempted, or has yielded, lends its slots and CPUs and keeps all else."""
    job.lent = lent
    if lent:
        state.lent[job.id] = job
    else:
        del state.lent[job.id]
    for host, part in hosts_of(state, job):
        _occupy(state, host, job, part, -1 if lent else 1)
        if host.overbooked:
            _recount(host)
        state.open_hosts.update(host, state.now.mono)


def _hold(host: Host, job: Job, part: Part, sign: int) -> None:
    host.mem_used += sign * part.mem
    host.scratch_used += sign * (job.record.needs.scratch or 0)
    if job.record.orphan_after is not None:
        host.leases += sign
    if part.gpus:
        host.gpus_used = (host.gpus_used.union if sign > 0 else host.gpus_used.difference)(part.gpus)
    if use := job.record.needs.use:
        host.resources_used = host.resources_used.copy()
        host.resources_used.update({name: sign * count for name, count in use})


def _occupy(state: State, host: Host, job: Job, part: Part, sign: int) -> None:
    host.slots_used += sign * part.slots
    if job.record.needs.exclusive:
        host.exclusive_job = job.id if sign > 0 else None
    if part.cpus:
        host.cpus_used = (host.cpus_used.union if sign > 0 else host.cpus_used.difference)(part.cpus)
    host.unseen.add(sign * part.slots, job.booked_at, state.now.mono)
    if host.profile.max_load is not None:
        # Its projected load has changed with no vector.
        host.forget_admits()


def age(record: JobRecord) -> tuple[int, int]:
    return record.number, record.index or 0


def follow_timeline(state: State, job: Job, moved: bool = False) -> None:
    """The timeline has the jobs whose slots can be counted on to come free."""
    record = job.record
    advancing = job.controlled is not None and not record.reasons and record.state != "unknown"
    if job.timeline_key and (moved or not advancing):
        del state.timeline[bisect_left(state.timeline, job.timeline_key)]
        job.timeline_key = None
    if advancing and not job.timeline_key:
        left = math.inf if record.needs.time is None else record.needs.time - job.run_seconds(state.now.mono)
        if record.ending:
            left = min(left, Leaving.of(record).to_move(state.queues[record.queue].config))
        job.timeline_key = (state.now.mono + left, state.serial())
        insort(state.timeline, (*job.timeline_key, job))
    _follow_charge(state, job)


def is_paused(job: Job) -> bool:
    """Suspended by its own user."""
    record = job.record
    return any(reason.code == "user" and reason.by == record.user for reason in record.reasons)


def is_chargeable(job: Job) -> bool:
    """A user pays for what runs, and for what they themselves keep from running."""
    record = job.record
    return job.controlled is not None and record.state != "unknown" and (not record.reasons or is_paused(job))


def _follow_charge(state: State, job: Job) -> None:
    if job.charged != is_chargeable(job):
        job.charged = not job.charged
        _charge(state, job, 1 if job.charged else -1)


def _charge(state: State, job: Job, sign: int) -> None:
    record = job.record
    for account in accounts_of(record.user, record.project):
        state.share(account).slots += sign * job.cost
        # A first start needs no write: a master that starts again counts from the job's own record.
        if sign < 0 or record.started_at is not None:
            state.todo.shares_to_save.add(account)


def change_project(state: State, job: Job, project: str) -> None:
    """Of a job that is booked. What it has used so far stays with its earlier account."""
    draw_from_pools(state, job, -1)
    if job.charged:
        _charge(state, job, -1)
    job.record.project = project
    if job.charged:
        _charge(state, job, 1)
    draw_from_pools(state, job, 1)
