"""A scheduler that remembers nothing and looks at every host, for the real one to be compared with.

It reads only facts, such as the records of jobs and what each host has booked, and none of the core's derived values.
"""

import math
from collections import defaultdict

from rmgr.core.jobs import pending
from rmgr.core.scheduler.backfill import reserve
from rmgr.core.scheduler.place import cap_in_the_way, place
from rmgr.core.state.classes import JobClass
from rmgr.core.work import at_once


def fresh_classes(state):
    """Classes made anew from the jobs in line, so that they have nothing cached."""
    members = defaultdict(list)
    for job, klass in state.line.class_of.items():
        members[klass].append(job)
    for klass, jobs in members.items():
        fresh = JobClass(klass.key, state.queues[klass.key.queue], state.compiled, state.groups)
        fresh.avoided = klass.avoided
        first = min(jobs, key=lambda job: (-job.record.priority, *age(job)))
        fresh.first = lambda first=first: first
        assert klass.standing() == fresh.standing(), "the class has a stale standing"
        yield fresh


def age(job):
    return job.record.number, math.inf if job.record.index is None else job.record.index


def in_turn(state):
    """By queue priority, fair share and place in line. A job stands behind its user's jobs of a higher priority."""
    cluster, classes = state.compiled.cluster, list(fresh_classes(state))

    def own_place(klass):
        return klass.shapes[0].least - klass.shapes[0].urgency, *age(klass.first())

    def rank(klass):
        level, priority = klass.queue.config.priority, klass.first().record.priority
        ahead = [
            own_place(other)
            for other in classes
            if (other.user, other.queue.config.priority) == (klass.user, level)
            and other.first().record.priority > priority
        ]
        share = (
            state.share(klass.user).claim() / cluster.shares.get(klass.user, 1) if cluster.fair_share else 0
        )
        return -level, share, max([own_place(klass), *ahead]), -priority, own_place(klass)

    return sorted(classes, key=rank)


def verdicts(state):
    """Each class in its turn, with whether its first job may start now. It supposes that no queue preempts."""
    hosts = [host for host in state.hosts if host.takes_jobs() and host.slots_used < host.slots_total]
    # `reserve` reads the core's own list.
    assert set(hosts) == set(state.open_hosts) == {host for host in state.hosts if host.rank is not None}
    holds = {}
    for klass in in_turn(state):
        if klass.queue.paused or pending.array_limit(klass.first()):
            continue
        cap = cap_in_the_way(state, klass)
        binding = [hold for hold in holds.values() if hold.binds(state, klass)]
        allowed = [host for host in hosts if not klass.picks or host.name in klass.picks]
        may_start = not cap and place(state, klass, allowed, binding) is not None
        yield klass, may_start
        worth_a_hold = not may_start and (not cap or state.pools[cap.pool] < cap.limit)
        if worth_a_hold and klass.queue.name not in holds and (hold := at_once(reserve(state, klass))):
            holds[klass.queue.name] = hold


def next_to_start(state):
    return next((klass.first() for klass, may_start in verdicts(state) if may_start), None)
