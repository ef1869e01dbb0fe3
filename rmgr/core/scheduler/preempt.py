"""Suspending or evicting just enough jobs to make room for another, and giving lent slots back.

A job that evicts others is booked at once, so that nothing else can take what they free. Its hosts are overbooked
until they have left, and it is not ordered before then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rmgr.core.jobs import attempts, control, ledger, pending
from rmgr.core.scheduler.allocate import Placement, lay_out, parts_of
from rmgr.core.scheduler.fit import Free, capacity, hosts_within, load_room, whole_hosts_over
from rmgr.core.scheduler.hold import BackfillHold, spare_slots
from rmgr.core.state.classes import JobClass, Shape
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.model.reasons import Reason
from rmgr.model.records import Ending
from rmgr.policy.jobcontrol import is_exempt


class Victim(NamedTuple):
    job: Job
    # It gives up all that it holds. Otherwise it is suspended, and lends its slots.
    leaves: bool


def victims_on(state: State, klass: JobClass, host: Host, queues: Iterable[str]) -> list[Victim]:
    """In the order in which they are asked: those already ending or suspended, then lowest priority, then newest."""
    ranked = []
    for id, on_host in host.controlled.jobs.items():
        job = host.jobs[id]
        record = job.record
        if record.queue not in queues:
            continue
        requeues = "requeue" in (klass.queue.config.preempt_by, on_host.rules.queue.preempt_by)
        leaves = requeues and (record.rerunnable or record.ending is not None)
        is_spared = (job.lent and not leaves) or is_exempt(on_host, state.now)
        if leaves if record.ending else not is_spared:
            ranked.append(
                ((record.ending is not None, bool(record.reasons), on_host.rank()), Victim(job, leaves))
            )
    ranked.sort(key=lambda entry: entry[0], reverse=True)
    return [victim for _, victim in ranked]


def _free_with(klass: JobClass, host: Host, victims: Iterable[Victim]) -> Free:
    free = Free(host, klass)
    for job, leaves in victims:
        if job.id in host.parts:
            free.give_back(job, host.parts[job.id], only_slots=not leaves)
    return free


def capacity_with(klass: JobClass, host: Host, victims: Iterable[Victim], one_host: bool) -> int:
    return capacity(klass, _free_with(klass, host, victims), one_host)


def slots_running(host: Host, victims: Iterable[Victim]) -> int:
    return sum(host.parts[job.id].slots for job, _ in victims if not job.record.reasons)


def plan_preemption(
    state: State,
    klass: JobClass,
    shape: Shape,
    hosts: Iterable[Host],
    queues: Iterable[str],
    obstacle: Callable[[Host], Reason | None],
    limited: bool = False,
    holds: Sequence[BackfillHold] = (),
) -> tuple[Placement, list[Victim]] | None:
    """A range gets its least this way: no job is stopped to make another larger.

    `limited`: the queue's limits on load and on GPUs apply.
    """

    def offer(host: Host, jobs: list[Victim]) -> int:
        slots = capacity_with(klass, host, jobs, shape.rule == "pe_slots")
        for spare in (hold.spare[host] for hold in holds if host in hold.spare):
            slots = min(slots, spare_slots(state, klass, spare, shape.rule == "pe_slots"))
        if not (limited and klass.queue.config.load_balance):
            return slots
        return min(slots, load_room(state, host, ideal=False, stopping=slots_running(host, jobs)))

    def cost(host: Host) -> tuple[bool, int]:
        """Room that is coming free anyway is taken before any more jobs are disturbed."""
        leaving = [victim for victim in candidates[host] if victim.job.record.ending]
        return not (leaving and offer(host, leaving) >= shape.least), host.slots_used - host.slots_total

    candidates = {host: victims_on(state, klass, host, queues) for host in hosts if not obstacle(host)}
    order = list(candidates) if klass.picks else sorted(candidates, key=cost)
    offers = ((host, offer(host, candidates[host])) for host in order)
    most_hosts = (
        hosts_within(klass, state.pools) if limited else klass.most_hosts if klass.needs.has_tasks else None
    )
    layout = lay_out(shape.rule, offers, shape.least, shape.least, most_hosts)
    if layout is None or (limited and whole_hosts_over(klass, shape, dict(layout), state.pools)):
        return None
    victims: dict[Victim, None] = {}
    for host, slots in layout:
        given = [victim for victim in victims if victim.job.id in host.jobs]
        asked: list[Victim] = []
        for victim in candidates[host]:
            if victim not in victims and offer(host, given + asked) < slots:
                asked.append(victim)
        # A wide job at the end may make the narrow ones before it needless.
        for victim in reversed(asked[:-1]):
            rest = [other for other in asked if other is not victim]
            if offer(host, given + rest) >= slots:
                asked = rest
        victims.update(dict.fromkeys(asked))
    return Placement(shape, layout), list(victims)


def start_over(state: State, klass: JobClass, job: Job, placement: Placement, victims: list[Victim]) -> None:
    """Begins the job's attempt in the room that the victims make."""
    rooms = {host: _free_with(klass, host, victims) for host, _ in placement.layout}
    parts = parts_of(klass, placement, rooms=rooms)
    # A victim that has not been ordered yet may itself be waiting for others, which are then in this job's way too.
    in_the_way = {
        id: None for victim, leaves in victims if leaves for id in (*victim.record.displaces, victim.id)
    }
    for victim, leaves in victims:
        if leaves:
            attempts.end(state, victim, Ending(Reason("displaced", detail=job.id), "requeue"))
        else:
            in_the_way.update(dict.fromkeys(victim.record.displaces))
            ledger.set_lent(state, victim, True)
            control.change_reasons(state, victim, add=Reason("preempted", by=job.id))
    still_there = [id for id in in_the_way if any(id in host.jobs for host, _ in placement.layout)]
    attempts.begin(state, job, parts, placement.shape.pe, tuple(still_there))
    for host, _ in placement.layout if still_there else ():
        state.defer(attempts.follow_displaced, host)


def borrower_of(state: State, job: Job) -> Job | None:
    """A job that uses what this one has lent, if any of that is in use."""
    record = job.record
    for host, part in ledger.hosts_of(state, job):
        # A reload may have left the host fewer slots than the job has. It then runs there alone.
        full = host.slots_used + part.slots > host.slots_total or record.needs.exclusive or host.exclusive_job
        if host.slots_used and (full or not host.cpus_used.isdisjoint(part.cpus)):
            return max((other for other in host.jobs.values() if not other.lent), key=lambda x: x.booked_at)
    # One that had yielded counts in its queue's limits again, which keeps new jobs out until it is within them.
    klass = pending.class_for(state, job)
    for cap in next(shape for shape in klass.shapes if shape.pe == record.pe or not record.pe).caps:
        if ledger.is_yielded(cap.pool) and state.pools[cap.pool] > cap.limit:
            placed = (other for queue in state.queues.values() for other in queue.booked.values())
            users = {x: n for x in placed if not x.lent for pool, n in x.draws if pool == cap.pool}
            if users and sum(users.values()) + dict(job.draws).get(cap.pool, 0) > cap.limit:
                return next(reversed(users))
    return None


def take_slots_back(state: State, job: Job) -> None:
    """If every one of them is free."""
    if borrower_of(state, job) is None:
        ledger.set_lent(state, job, False)
        control.change_reasons(state, job, drop=("preempted",))
