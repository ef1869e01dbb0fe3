"""The core's single entry. The daemon, the tests and the simulators all drive it the same way:

    cluster.apply(now, operation, ...)     any number of times
    effects = cluster.settle(now)          then commit, and only then send and reply
    cluster.committed(effects)

An operation is a function of the state. It checks first and changes after, so one that raises a
Refusal has changed nothing. After any other exception the state must be thrown away.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import islice
from typing import Concatenate, ParamSpec, TypeVar

from rmgr.core.jobs import control, dependencies, notices, orders, pending
from rmgr.core.ops import configure, modes
from rmgr.core.ops.access import Caller
from rmgr.core.ops.restore import Snapshot, restore
from rmgr.core.scheduler import moving, prospects
from rmgr.core.scheduler.memo import Memo
from rmgr.core.scheduler.passes import run_pass
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.effects import Effects, LinkWork
from rmgr.core.state.facts import SYSTEM, MasterSettings, State
from rmgr.model.clock import Now
from rmgr.model.records import ShareRecord

P = ParamSpec("P")
R = TypeVar("R")
_DEFERRED_PER_TURN, _CLASSES_PER_TURN = 100, 200


class Cluster:
    def __init__(
        self,
        compiled: CompiledConfig,
        now: Now,
        snapshot: Snapshot | None = None,
        epoch: int = 1,
        master_settings: MasterSettings | None = None,
    ) -> None:
        self.state = State(compiled, epoch, now, master_settings or MasterSettings())
        self.memo = Memo()
        restore(self.state, snapshot or Snapshot())

    def apply(
        self, now: Now, operation: Callable[Concatenate[State, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        state = self.state
        state.now = now
        state.actor = args[0].user if args and isinstance(args[0], Caller) else SYSTEM
        return operation(state, *args, **kwargs)

    def has_work(self) -> bool:
        """Whether `settle` would do anything, timers apart."""
        state = self.state
        return (
            bool(
                state.changes.pass_due
                or state.todo
                or state.line.outdated
                or self.memo.unfinished_pass
                or state.start_faults.to_review
            )
            or state.watchlist.is_behind()
            or not state.effects.is_empty()
        )

    def next_timer(self) -> float | None:
        return self.state.todo.timers[0][0] if self.state.todo.timers else None

    def take_link_work(self) -> list[LinkWork]:
        work, self.state.link_work = self.state.link_work, []
        return work

    def settle(self, now: Now) -> Effects:
        """Draws the consequences of what was applied. A pass is bounded, so repeat while `has_work`."""
        state = self.state
        state.now, state.actor = now, SYSTEM
        while state.todo.timers and state.todo.timers[0][0] <= now.mono:
            heapq.heappop(state.todo.timers)[2](state)
        for action, host in (
            list(islice(state.todo.deferred, _DEFERRED_PER_TURN)) if state.todo.deferred else ()
        ):
            del state.todo.deferred[action, host]
            if state.hosts.exactly(host.name) is host:
                action(state, host)
        if state.todo.to_refit:
            configure.refit_some(state)
        if state.line.outdated:
            state.line.catch_up(_CLASSES_PER_TURN)
            state.changes.forget_all()
        self._review_hosts()
        if not (state.todo.to_refit or state.line.outdated):
            self._schedule()
        while state.todo.to_switch:
            modes.switch_as_needed(state, state.todo.to_switch.popitem()[0])
        # Orders must not leave before the locks and stops that apply to them.
        self._review_hosts()
        orders.send_orders(state)
        if state.compiled.destinations.of_site:
            notices.route_events(state)
        effects, state.effects = state.effects, Effects()
        while state.todo.shares_to_save:
            account = state.todo.shares_to_save.pop()
            effects.records["share", account] = ShareRecord(state.share(account).slot_seconds, now.wall)
        while state.watchlist.outcomes:
            id, outcome = state.watchlist.outcomes.popitem()
            effects.records["outcome", id] = outcome
        return effects

    def _schedule(self) -> None:
        state = self.state
        prospects.weigh_retries(state)
        prospects.review(state)
        dependencies.tell_dependents(state)
        while state.todo.namesakes:
            pending.follow_namesakes(state, *state.todo.namesakes.popitem()[0])
        if state.changes.pass_due or self.memo.unfinished_pass:
            run_pass(state, self.memo)
        if state.todo.to_move and not self.memo.unfinished_pass:
            moving.move_one(state)

    def _review_hosts(self) -> None:
        state = self.state
        while state.todo.to_review:
            control.review_host(state, state.todo.to_review.popitem()[0], fresh_load=False)

    def committed(self, effects: Effects) -> None:
        """Finished jobs are read from the store from now on."""
        state = self.state
        for id, job in effects.jobs.items():
            if job.record.finished and id not in state.effects.jobs and state.jobs.get(id) is job:
                del state.jobs[id]
