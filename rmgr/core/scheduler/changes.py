"""Tries the classes that found no room against the hosts that have changed since."""

from __future__ import annotations

from itertools import islice

from rmgr.core.scheduler import preempt
from rmgr.core.scheduler.fit import Free, capacity, obstacle
from rmgr.core.scheduler.memo import ClassMemo, Memo
from rmgr.core.state.classes import JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.work import Work

# In one pass, for classes that any vector may let start. The other hosts wait for the next vector's pass.
_RESAMPLED_LOOKS = 500


def look_again(state: State, memo: Memo) -> Work[None]:
    improved, state.changes.improved_hosts = list(state.changes.improved_hosts), {}
    queues = {name for host in improved for name in host.profile.queues}
    classes = {
        klass: known
        for name, of_queue in memo.classes.items()
        if name in queues or state.changes.resampled_hosts
        for klass, known in of_queue.items()
        if known.stuck or known.shortlist
    }
    watchers = sum(klass.watches_load for klass in classes)
    resampled = list(
        islice(state.changes.resampled_hosts, -(-_RESAMPLED_LOOKS // watchers) if watchers else None)
    )
    for host in resampled:
        del state.changes.resampled_hosts[host]
    with_a_free_slot = [host for host in improved if host.slots_used < host.slots_total] if classes else []
    for klass, known in classes.items():
        # A host that has no free slot can still change what a blocked class may hope for.
        hosts = improved if known.hopeless or klass.queue.config.preempts else with_a_free_slot
        for host in (*hosts, *resampled) if klass.watches_load else hosts:
            if not (klass.size and (known.stuck or known.shortlist)):
                break
            if not klass.picks or host.name in klass.picks:
                _look_at(state, memo, klass, known, host)
                yield


def _look_at(state: State, memo: Memo, klass: JobClass, known: ClassMemo, host: Host) -> None:
    one_host, preempts = klass.on_one_host, klass.queue.config.preempts
    least = klass.needs.slots if one_host else 1
    if known.hopeless and not obstacle(state, klass, host, with_reservations=False):
        known.hopeless = capacity(klass, Free(host, None), one_host) < least
    if shortlist := known.shortlist:
        may_start = shortlist.look_at(host) and shortlist.may_suffice()
    elif (not preempts and host.slots_total - host.slots_used < least) or obstacle(state, klass, host):
        may_start = False
    else:
        victims = preempt.victims_on(state, klass, host, preempts) if preempts else ()
        may_start = preempt.capacity_with(klass, host, victims, one_host) >= least
    if may_start:
        if known.stuck:
            memo.wake(state.line, klass)
        known.stuck = known.hopeless = False
