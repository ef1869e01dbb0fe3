"""A scheduler that remembers nothing and looks at every host, for the real one to be compared with."""

from rmgr.core.jobs import pending
from rmgr.core.scheduler.backfill import reserve
from rmgr.core.scheduler.place import cap_in_the_way, open_hosts, place
from rmgr.core.scheduler.ranking import Ranking
from rmgr.core.work import at_once


def verdicts(state):
    """Each class in its turn, with whether its first job may start now. It supposes that no queue preempts."""
    holds = {}
    for klass in sorted(state.line.classes.values(), key=Ranking(state).rank):
        if klass.queue.paused or pending.array_limit(klass.first()):
            continue
        cap = cap_in_the_way(state, klass)
        binding = [hold for hold in holds.values() if hold.binds(state, klass)]
        may_start = not cap and place(state, klass, open_hosts(state, klass), binding) is not None
        yield klass, may_start
        worth_a_hold = not may_start and (not cap or state.pools[cap.pool] < cap.limit)
        if worth_a_hold and klass.queue.name not in holds and (hold := at_once(reserve(state, klass))):
            holds[klass.queue.name] = hold


def next_to_start(state):
    return next((klass.first() for klass, may_start in verdicts(state) if may_start), None)
