"""Locking and closing hosts. Each author's lock is a record of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from rmgr.core.jobs import attempts, orders
from rmgr.core.ops import access
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.model.limits import MAX_TEXT_CHARS
from rmgr.model.reasons import Reason
from rmgr.model.records import ClosureRecord, Ending, LockRecord
from rmgr.model.requests import LockRequest
from rmgr.model.units import MAX_SECONDS
from rmgr.wire.messages import LockChange

_MAX_ADOPTED_LOCKS = 100


def check_lock(state: State, caller: Caller, hosts: Sequence[Host], request: LockRequest) -> None:
    if request.hard:
        access.require(caller, "set a hard lock")
    for host in hosts:
        access.require_locker(state, caller, host, "lock")
        _require_right_to_replace(caller, host)


def lock(state: State, caller: Caller, hosts: Sequence[Host], request: LockRequest) -> None:
    check_lock(state, caller, hosts, request)
    wall = state.now.wall
    until = None if request.seconds is None else wall + request.seconds
    for host in hosts:
        record = LockRecord(caller.user, wall, request.reason, until, request.hard)
        _set_lock(state, host, record)
        if request.evict or request.kill:
            _clear_out(state, host, record, request.kill)


def check_unlock(state: State, caller: Caller, hosts: Sequence[Host], everyones: bool) -> None:
    if everyones:
        access.require(caller, "lift other users' locks")
    for host in hosts:
        # An author who is no longer an owner may still lift their own lock.
        if not (_lock_of(host, caller.user) and (caller.role == "user" or caller.host == host.name)):
            access.require_locker(state, caller, host, "unlock")
        _require_right_to_replace(caller, host)


def unlock(state: State, caller: Caller, hosts: Sequence[Host], everyones: bool = False) -> None:
    check_unlock(state, caller, hosts, everyones)
    for host in hosts:
        for author in [lock.by for lock in host.record.locks if everyones or lock.by == caller.user]:
            _lift(state, host, author, f"the lock of {author} is lifted")


def adopt_change(state: State, host: Host, change: LockChange) -> None:
    """The agent has checked the user. It cannot set or lift a hard lock."""
    if change.number <= host.record.adopted:
        return
    host.record.adopted = change.number
    state.save_host(host)
    held = _lock_of(host, change.by)
    if held and held.hard:
        return
    if change.lock:
        if held or len(host.record.locks) < _MAX_ADOPTED_LOCKS:
            record = _within_bounds(change.by, change.lock, state.now.wall)
            _set_lock(state, host, record)
            if change.evict or change.kill:
                _clear_out(state, host, record, change.kill)
    elif held:
        _lift(state, host, change.by, f"the lock of {change.by} was lifted on the host", change.by)


def _within_bounds(author: str, lock: LockRecord, wall: float) -> LockRecord:
    """Bounds the lock's times and text, since root on the host wrote it, by a clock that may be far off."""
    since = lock.since if wall - MAX_SECONDS / 10 < lock.since < wall else wall
    until = None if lock.until is None or not lock.until < wall + MAX_SECONDS else max(lock.until, wall)
    return LockRecord(author, since, lock.reason and lock.reason[:MAX_TEXT_CHARS], until)


def _lock_of(host: Host, author: str) -> LockRecord | None:
    return next((lock for lock in host.record.locks if lock.by == author), None)


def _require_right_to_replace(caller: Caller, host: Host) -> None:
    if (held := _lock_of(host, caller.user)) and held.hard:
        access.require(caller, "change a hard lock")


def _set_lock(state: State, host: Host, lock: LockRecord) -> None:
    if held := _lock_of(host, lock.by):
        lock = replace(lock, since=held.since)
    _set_locks(state, host, (*(other for other in host.record.locks if other.by != lock.by), lock))
    time_lock(state, host, lock)
    code = "hard_lock" if lock.hard else "host_lock"
    state.emit("host.locked", host.name, (Reason(code, host.name, by=lock.by, detail=lock.reason),), lock.by)


def _clear_out(state: State, host: Host, lock: LockRecord, kill: bool) -> None:
    """Evicts the jobs that the lock stops and that can be moved. With `kill`, ends the others too."""
    for job in list(host.jobs.values()):
        controlled = job.controlled
        assert controlled
        exempt = controlled.exclusive and state.queues[job.record.queue].config.exclusive_ignores_lock
        if controlled.urgent or controlled.finishing or (exempt and not lock.hard):
            continue
        if job.record.rerunnable:
            attempts.end(state, job, Ending(Reason("evicted", host.name, by=lock.by), "requeue"))
        elif kill:
            ended = Reason("owner_killed", host.name, by=lock.by, detail=lock.reason)
            # It ends as cancelled, unless its command turns out not to have run.
            attempts.end(state, job, Ending(ended, "fail"))


def _lift(state: State, host: Host, author: str, why: str, by: str | None = None) -> None:
    host.lock_deadlines.pop(author, None)
    _set_locks(state, host, tuple(lock for lock in host.record.locks if lock.by != author))
    state.emit("host.unlocked", host.name, why, by)


def _set_locks(state: State, host: Host, locks: tuple[LockRecord, ...]) -> None:
    host.record.locks = host.controlled.locks = locks
    state.save_host(host)
    state.send(host, orders.locks_of(host))
    state.todo.to_review[host] = None
    state.host_changed(host)


def time_lock(state: State, host: Host, lock: LockRecord) -> None:
    host.lock_deadlines.pop(lock.by, None)
    if lock.until is not None:
        deadline = host.lock_deadlines[lock.by] = state.now.to_mono(lock.until)
        state.at(deadline, partial(_expire, name=host.name, author=lock.by, deadline=deadline))


def _expire(state: State, name: str, author: str, deadline: float) -> None:
    host = state.hosts.exactly(name)
    if host and host.lock_deadlines.get(author) == deadline:
        _lift(state, host, author, f"the lock of {author} has run out")


def restate_deadlines(state: State) -> None:
    """After a step of the wall clock, so that the next start reads the time that is really left."""
    for host in state.hosts:
        if deadlines := host.lock_deadlines:
            locks = tuple(
                replace(lock, until=state.now.to_wall(deadlines[lock.by])) if lock.by in deadlines else lock
                for lock in host.record.locks
            )
            _set_locks(state, host, locks)


def close(state: State, caller: Caller, hosts: Sequence[Host], reason: str | None) -> None:
    access.require(caller, "close hosts", "operator")
    for host in hosts:
        # Closing again, to wait for the host to drain, must not wipe out why it was closed.
        if reason is not None or not host.record.closed:
            set_closed(state, host, caller.user, reason)


def set_closed(state: State, host: Host, by: str, reason: str | None) -> None:
    host.record.closed = ClosureRecord(by, state.now.wall, reason)
    state.save_host(host)
    state.host_changed(host)
    state.emit("host.closed", host.name, (Reason("host_closed", host.name, by=by, detail=reason),), by)


def reopen(state: State, caller: Caller, hosts: Sequence[Host]) -> None:
    access.require(caller, "open hosts", "operator")
    for host in hosts:
        if host.record.closed:
            host.record.closed = None
            state.save_host(host)
            state.host_changed(host)
            state.emit("host.opened", host.name)
