"""A term as leader: a core loaded from the store, and the commits that follow it.

No reply and no order leaves before the change behind it is on disk. Whatever is applied during one
commit goes into the next. After a failed commit, or a fault in the core, the term is over: its state is
thrown away, its links are closed, and the master loads the store again. It is also over the moment its
lease lapses, which is why all that answers or sends looks at `failure` first.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from rmgr.core.cluster import Cluster
from rmgr.core.ops import liveness
from rmgr.core.state.effects import Effects, LinkWork
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.master.agents.port import Link
from rmgr.master.events import EventLog
from rmgr.master.leadership import Lease
from rmgr.master.timings import COMMITS
from rmgr.model.clock import Now
from rmgr.model.errors import Refusal
from rmgr.store.batch import Batch, encode_effects
from rmgr.store.database import StoreError
from rmgr.system.daemon import Throttle, system_now
from rmgr.wire.datagrams import Signer
from rmgr.wire.messages import Forget, Ping

P = ParamSpec("P")
R = TypeVar("R")
_LINKS_PER_TURN = 50
log = logging.getLogger(__name__)


class Session(Signer):
    __slots__ = ("host",)

    def __init__(self, number: int, key: bytes, host: Host) -> None:
        super().__init__(number, key)
        self.host = host


class Term:
    def __init__(
        self,
        cluster: Cluster,
        commit: Callable[[Batch], Awaitable[None]],
        lease: Lease | None = None,
        clock: Callable[[], Now] = system_now,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.cluster = cluster
        self.state = cluster.state
        self.events = EventLog(self.state.epoch)
        self.links: dict[int, Link] = {}
        self.sessions: dict[int, Session] = {}
        self._failure: str | None = None
        self._lease = lease
        # It ended because the core met what it could not handle.
        self.faulted = False
        self.over = asyncio.Event()
        self.notices_due = asyncio.Event()
        self.requeuing = asyncio.Lock()
        self._commit = commit
        self._clock = clock
        self._loop = loop or asyncio.get_running_loop()
        self._link_work: deque[LinkWork] = deque()
        self._flush_due = False
        self._commit_began = 0.0
        # Those who wait for the commit under way, if there is one, and for the next.
        self._committing: list[asyncio.Future[None]] | None = None
        self._next_commit: list[asyncio.Future[None]] = []
        self._watchers: dict[Hashable, set[asyncio.Future[None]]] = {}
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._warnings = Throttle()
        self._round_timer = self._schedule_round(self._clock().mono)
        self._kick()

    @property
    def failure(self) -> str | None:
        """Why the term ended. No timer would do for the lease: after a freeze, anything may run first."""
        if self._lease and (why := self._lease.why_over()):
            self.end(why)
        return self._failure

    def unavailable(self) -> Refusal:
        return Refusal("store_unavailable", f"the master is not serving: {self.failure}")

    def apply(self, operation: Callable[Concatenate[State, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.failure:
            raise self.unavailable()
        try:
            return self.cluster.apply(self._clock(), operation, *args, **kwargs)
        except Refusal:
            raise
        except Exception as error:
            self._fault(error)
            raise Refusal(
                "internal", f"the master met a fault and is loading its state again: {error!r}"
            ) from None
        finally:
            if self.state.link_work:
                self._work_links()
            if not self._flush_due and self.cluster.has_work():
                self._kick()

    def current(self) -> State:
        """For reading. Await `committed` before telling anyone what was read."""
        if self.failure:
            raise self.unavailable()
        self.state.now = self._clock()
        return self.state

    async def committed(self) -> None:
        """Returns once all that has been applied so far is on disk."""
        if self.failure:
            raise self.unavailable()
        waiters = self._next_commit if self.cluster.has_work() else self._committing
        if waiters is not None:
            waiters.append(waiter := self._loop.create_future())
            self._kick()
            await waiter

    async def until(self, awaited: Callable[[], Iterable[Hashable]], seconds: float) -> None:
        """Waits while `awaited` names anything: the ids of jobs, or the keys of records, that have yet to change."""
        await self.committed()
        deadline = self._loop.time() + seconds
        while (keys := list(awaited())) and self._loop.time() < deadline:
            change: asyncio.Future[None] = self._loop.create_future()
            self._watchers.setdefault(keys[0], set()).add(change)
            try:
                async with asyncio.timeout_at(deadline):
                    await change
            except TimeoutError:
                break
            finally:
                self._watchers[keys[0]].discard(change)
                if not self._watchers[keys[0]]:
                    del self._watchers[keys[0]]
            if self.failure:
                raise self.unavailable()

    def end(self, why: str) -> None:
        if self._failure:
            return
        self._failure = why
        self._round_timer.cancel()
        if self._timer:
            self._timer[1].cancel()
        for waiter in (*(self._committing or ()), *self._next_commit):
            if not waiter.done():
                waiter.set_exception(self.unavailable())
        self._wake(list(self._watchers))
        for link in list(self.links.values()):
            link.close()
        self.events.wake()
        self.notices_due.set()
        self.over.set()

    def _fault(self, error: BaseException) -> None:
        if isinstance(error, StoreError):
            log.error("a commit failed: %s", error)
        else:
            log.error("a fault in the master", exc_info=error)
            self.faulted = True
        self.end(str(error) if isinstance(error, StoreError) else repr(error))

    def _work_links(self) -> None:
        idle = not self._link_work
        self._link_work.extend(self.cluster.take_link_work())
        if idle and self._link_work:
            self._work_some_links()

    def _work_some_links(self) -> None:
        cluster = self.state.compiled.cluster
        patience = cluster.inactivity_limit * cluster.exchange_interval
        # While a commit hangs no order can leave, and agents that hear nothing protect their owners themselves.
        stuck = self._committing is not None and self._clock().mono - self._commit_began > patience
        for _ in range(min(len(self._link_work), _LINKS_PER_TURN)):
            number, message = self._link_work.popleft()
            if stuck and isinstance(message, Ping):
                continue
            if not self.failure and (link := self.links.get(number)):
                link.close() if message is None else link.send([message])
        if self._link_work:
            self._loop.call_soon(self._work_some_links)

    def _schedule_round(self, last: float) -> asyncio.TimerHandle:
        due = last + self.state.compiled.cluster.exchange_interval
        return self._loop.call_later(due - self._clock().mono, self._round, due)

    def _round(self, due: float) -> None:
        # Rounds that were slept through are not made up for.
        now = self._clock().mono
        with contextlib.suppress(Refusal):
            self.apply(liveness.run_round, now - due)
            self._round_timer = self._schedule_round(now)

    def _kick(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            if self._committing is None:
                self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self.failure:
            return
        self._committing, self._next_commit = self._next_commit, []
        self._commit_began = self._clock().mono
        try:
            effects = self.cluster.settle(self._clock())
            self._work_links()
            if effects.needs_commit():
                commit = asyncio.ensure_future(self._commit(encode_effects(effects)), loop=self._loop)
                self._commit_began = self._clock().mono
                commit.add_done_callback(partial(self._after_commit, effects))
            else:
                self._act(effects)
        except Exception as error:
            self._fault(error)

    def _after_commit(self, effects: Effects, commit: asyncio.Future[None]) -> None:
        try:
            took = self._clock().mono - self._commit_began
            commit.result()
            if not self.failure:
                self._act(effects)
            COMMITS.observe(took)
        except Exception as error:
            self._fault(error)

    def _act(self, effects: Effects) -> None:
        for number, messages in effects.messages.items():
            if not self.failure and (link := self.links.get(number)):
                # A write costs both ends more than all else about a Forget, and the next Ping is soon enough.
                can_wait = isinstance(messages[-1], Forget) and all(isinstance(m, Forget) for m in messages)
                link.send_with_next(messages) if can_wait else link.send(messages)
        waiters, self._committing = self._committing or [], None
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        if self._watchers:
            self._wake([*effects.jobs, *effects.records])
        self.cluster.committed(effects)
        if effects.events:
            self.events.add(effects.events)
        if effects.has_notices:
            self.notices_due.set()
        for warning in filter(self._warnings.allows, effects.warnings):
            log.warning("%s", warning)
        self._arm_timer()
        if self._flush_due or self.cluster.has_work():
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _wake(self, keys: list[Hashable]) -> None:
        for key in keys:
            for change in self._watchers.get(key, ()):
                if not change.done():
                    change.set_result(None)

    def _arm_timer(self) -> None:
        due = self.cluster.next_timer()
        if due is None or (self._timer and self._timer[0] == due):
            return
        if self._timer:
            self._timer[1].cancel()
        self._timer = due, self._loop.call_later(min(due - self._clock().mono, 3600) + 0.001, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._kick()
