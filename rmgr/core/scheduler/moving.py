"""Evicting a job that has been suspended for its `move_after`, if another host could take it now."""

from __future__ import annotations

import math
from collections import Counter

from rmgr.core.jobs import attempts, control, ledger, pending
from rmgr.core.scheduler.allocate import parts_of
from rmgr.core.scheduler.backfill import reserve
from rmgr.core.scheduler.fit import Free
from rmgr.core.scheduler.hold import BackfillHold
from rmgr.core.scheduler.place import may_hold_hosts, open_hosts, place, queue_obstacle
from rmgr.core.scheduler.ranking import Ranking, claim
from rmgr.core.state.classes import JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.work import at_once
from rmgr.model.reasons import Reason
from rmgr.model.records import Ending


def move_one(state: State) -> None:
    """After a pass, so that the room which it looks at is wanted by no job that could start now."""
    job = state.todo.to_move.popitem()[0]
    after = control.move_after(state, job)
    if after is None or not control.is_overdue(state, job, after):
        return
    klass = pending.class_for(state, job)
    if queue_obstacle(state, klass):
        return
    # Its own hosts will not do, and the limits will have its share back.
    hosts = [host for host in open_hosts(state, klass) if job.id not in host.jobs]
    ledger.draw_from_pools(state, job, -1)
    holds = [_taken_by_those_on_their_way(state, job)]
    found = place(state, klass, hosts, holds)
    if found and (reserved := _reserved_ahead(state, klass, job)):
        found = place(state, klass, hosts, holds := [*holds, *reserved])
    ledger.draw_from_pools(state, job, 1)
    if found:
        state.moving[job] = parts_of(klass, found, [hold.spare for hold in holds])
        attempts.end(state, job, Ending(Reason("moved", threshold=after, unit="seconds"), "requeue"))


def _taken_by_those_on_their_way(state: State, job: Job) -> BackfillHold:
    """Or one free slot would make every suspended job give up its place."""
    spare: dict[Host, Free] = {}
    for other, parts in state.moving.items():
        for part in parts:
            if host := state.hosts.exactly(part.host):
                free = spare.get(host) or spare.setdefault(host, Free(host, pending.class_for(state, other)))
                free.take(other.record.needs, part)
    return BackfillHold(job, math.inf, spare, Counter(), set())


def _reserved_ahead(state: State, klass: JobClass, job: Job) -> list[BackfillHold]:
    """For the first waiting job of each queue that would stand before this one."""
    own = (-klass.queue.config.priority, claim(state, klass), job.record.number)
    firsts: dict[str, JobClass] = {}
    for rank, other in Ranking(state).in_order():
        if (*rank[:2], other.first().record.number) < own and may_hold_hosts(state, other):
            firsts.setdefault(other.queue.name, other)
    holds = (at_once(reserve(state, other)) for other in firsts.values() if other.has_few_hosts())
    return [hold for hold in holds if hold and hold.binds(state, klass)]
