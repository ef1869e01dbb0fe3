"""One scheduling pass.

Classes are taken by queue priority, then fair share, then job priority, then age. A class that found
no room is `stuck`, and is afterwards tried only against the hosts that have changed, so a backlog that
cannot run costs next to nothing. A reservation is worked out only when some later job has found room.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from itertools import chain

from rmgr.core import attempts, ledger, lifecycle, pending
from rmgr.core.classes import JobClass
from rmgr.core.hosts import Host
from rmgr.core.jobs import Job
from rmgr.core.scheduler import preempt
from rmgr.core.scheduler.allocate import Placement, parts_of
from rmgr.core.scheduler.fit import Free, capacity, obstacle
from rmgr.core.scheduler.place import (
    cap_in_the_way,
    limits_may_be_the_cause,
    open_hosts,
    place,
    place_by_preemption,
    queue_obstacle,
)
from rmgr.core.scheduler.reserve import Reservation, reserve
from rmgr.core.state import State

# So that a pass never holds up the event loop for long. The next one carries on.
MAX_STARTS_PER_PASS = 100

Rank = tuple[float, ...]


def rank(state: State, klass: JobClass) -> Rank:
    """Lower goes first."""
    cluster = state.plan.cluster
    share = (
        state.share(klass.user).claim() / cluster.shares.get(klass.user, 1.0) if cluster.fair_share else 0.0
    )
    return (-klass.queue.config.priority, share, *klass.standing())


def run_pass(state: State) -> None:
    _Pass(state).run()


class _Pass:
    def __init__(self, state: State) -> None:
        self.state = state
        self.improved, state.improved_hosts = state.improved_hosts, {}
        self.resampled, state.resampled_hosts = state.resampled_hosts, {}
        self.lent = sorted(state.lent.values(), key=self._seniority, reverse=True)
        self.blocked: list[JobClass] = []
        self.reservations: dict[str, Reservation] = {}
        self.starts = 0

    def _seniority(self, job: Job) -> Rank:
        return (-self.state.queues[job.record.queue].config.priority, *ledger.age(job.record))

    def run(self) -> None:
        state = self.state
        # A host that has no free slot can still change what a blocked class may hope for.
        for klass in state.classes.values() if self.improved or self.resampled else ():
            if klass.stuck:
                self._look_again(klass)
        more = self._start_jobs() if state.open_hosts or state.plan.preempts else False
        if not more:
            self._return_slots(None)
        state.watching_load = any(klass.watches_load for klass in state.classes.values())
        state.pass_due = more or bool(state.improved_hosts)

    def _look_again(self, klass: JobClass) -> None:
        state = self.state
        hosts: Iterable[Host] = chain(self.improved, self.resampled) if klass.watches_load else self.improved
        one_host = all(shape.rule == "pe_slots" for shape in klass.shapes)
        least = klass.needs.slots if one_host else 1
        preempts = klass.queue.config.preempts
        for host in hosts:
            if not (preempts or klass.hopeless) and host.slots_total - host.slots_used < least:
                continue
            if (klass.picks and host.name not in klass.picks) or obstacle(state, klass, host):
                continue
            if klass.hopeless and capacity(klass, Free(host, None), one_host) >= least:
                klass.hopeless = False
            lenders = preempt.lenders_on(state, host, preempts) if preempts else ()
            if preempt.capacity_with(klass, host, lenders, one_host) >= least:
                klass.stuck = klass.hopeless = False
                return

    def _start_jobs(self) -> bool:
        """Whether it stopped with work left."""
        state = self.state
        if all(klass.stuck for klass in state.classes.values()):
            return False
        line = [(rank(state, klass), which, klass) for which, klass in enumerate(state.classes.values())]
        heapq.heapify(line)
        while line and (state.open_hosts or state.plan.preempts):
            was, which, klass = heapq.heappop(line)
            # Its user's share has grown if another of their jobs has just started.
            if self.starts and line and (now := rank(state, klass)) > was:
                heapq.heappush(line, (now, which, klass))
                continue
            if self.lent:
                self._return_slots(klass.queue.config.priority)
            if self._try_first(klass) and klass.size:
                heapq.heappush(line, (rank(state, klass) if line else was, which, klass))
            if self.starts >= MAX_STARTS_PER_PASS:
                return True
            if self.reservations and self._all_is_promised():
                break
        return False

    def _all_is_promised(self) -> bool:
        """Without backfill, a host that is reserved takes no later job."""
        plan = self.state.plan
        if plan.cluster.backfill or plan.preempts:
            return False
        promised = [reservation.spare for reservation in self.reservations.values()]
        return all(any(host in spare for spare in promised) for host in self.state.open_hosts)

    def _return_slots(self, down_to_priority: int | None) -> None:
        """Preempted jobs come before all that waits at their own priority or below."""
        while self.lent and (
            down_to_priority is None or -self._seniority(self.lent[-1])[0] >= down_to_priority
        ):
            preempt.take_slots_back(self.state, self.lent.pop())

    def _try_first(self, klass: JobClass) -> bool:
        """Whether the class's next job is worth trying too."""
        state = self.state
        if queue_obstacle(state, klass):
            return False
        job = klass.first()
        if pending.array_limit(job):
            pending.park(state, job)
            return True
        if cap := cap_in_the_way(state, klass):
            # Where some of the pool is free, smaller jobs could keep taking it for ever.
            if state.pools[cap.pool] < cap.limit:
                self.blocked.append(klass)
            return False
        placement = None if klass.stuck else place(state, klass)
        victims: list[Job] = []
        if placement:
            if (self.blocked or self.reservations) and (binding := self._reservations_against(klass)):
                placement = place(state, klass, binding)
        elif not klass.stuck:
            placement, victims = place_by_preemption(state, klass)
            # What limits allow can change with no host changing.
            klass.stuck = placement is None and not limits_may_be_the_cause(state, klass)
        if placement is None:
            self.blocked.append(klass)
            return False
        self._start(klass, job, placement, victims)
        return True

    def _reservations_against(self, klass: JobClass) -> list[Reservation]:
        state = self.state
        for blocked in self.blocked:
            if blocked.queue.name in self.reservations or (blocked.hopeless and blocked.stuck):
                continue
            if reservation := reserve(state, blocked, open_hosts(state, blocked)):
                self.reservations[blocked.queue.name] = reservation
            else:
                blocked.hopeless = blocked.stuck and not blocked.queue.config.load_balance
        self.blocked.clear()
        return [reservation for reservation in self.reservations.values() if reservation.binds(state, klass)]

    def _start(self, klass: JobClass, job: Job, placement: Placement, victims: list[Job]) -> None:
        state = self.state
        if job.array:
            position = pending.next_position(job)
            assert position is not None
            job = lifecycle.split_off(state, job, position)
        if victims:
            preempt.lend(state, victims, job)
        attempts.begin(state, job, parts_of(klass, placement), placement.shape.pe)
        self.starts += 1
        for reservation in self.reservations.values():
            if reservation.binds(state, klass):
                reservation.give_away(job)
