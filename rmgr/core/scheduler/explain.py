"""Why a job that is in line has not started."""

from __future__ import annotations

import math
from typing import NamedTuple

from rmgr.core.classes import JobClass, Shape
from rmgr.core.hosts import Host
from rmgr.core.scheduler.allocate import lay_out, usable_slots
from rmgr.core.scheduler.fit import Free, capacity, lasting_obstacle, load_room, obstacle, shortage
from rmgr.core.scheduler.passes import rank
from rmgr.core.scheduler.place import cap_in_the_way, open_hosts, place, possible_hosts, queue_obstacle
from rmgr.core.scheduler.reserve import reserve
from rmgr.core.state import State
from rmgr.model.reasons import Reason, word
from rmgr.model.units import format_value

# A listing words the nearest miss only where looking at every host is this cheap.
_BRIEF_HOSTS = 64


class HostTest(NamedTuple):
    code: str
    hosts: int
    nearest: Reason


class Explanation(NamedTuple):
    reason: Reason
    host_tests: list[HostTest]
    # On the monotonic clock.
    expected_start: float | None


def brief_reason(state: State, klass: JobClass) -> Reason:
    if klass.explained is None or klass.explained[0] != state.version:
        reason = _in_the_way(state, klass)
        if reason is None and len(klass.picks or klass.queue.hosts) <= _BRIEF_HOSTS:
            reason = _for_want_of_hosts(state, klass, _host_tests(state, klass))
        klass.explained = (state.version, reason or Reason("queued"))
    return klass.explained[1]


def explain(state: State, klass: JobClass, first: bool) -> Explanation:
    """`first`: of the job at the head of its class."""
    tests = _host_tests(state, klass)
    reason = _in_the_way(state, klass) or _for_want_of_hosts(state, klass, tests)
    own = rank(state, klass)
    ahead = sorted(
        (rank(state, k), n, k) for n, k in enumerate(state.classes.values()) if rank(state, k) < own
    )
    reserved = next(
        (
            reservation
            for _, _, other in ahead
            if not other.queue.paused
            and not (other.hopeless and other.stuck)
            and (reason is None or other.queue is klass.queue)
            and (reservation := reserve(state, other, open_hosts(state, other)))
        ),
        None,
    )
    if reason is None and reserved:
        reason = Reason("reserved" if state.plan.cluster.backfill else "behind", by=reserved.job.id)
    start = None
    if (
        first
        and not reserved
        and not klass.queue.paused
        and (ours := reserve(state, klass, open_hosts(state, klass)))
    ):
        start = ours.start if ours.start < math.inf else None
    return Explanation(reason or Reason("queued"), tests, start)


def _in_the_way(state: State, klass: JobClass) -> Reason | None:
    if not state.hosts:
        return Reason("no_hosts")
    if never := _never_fits(state, klass):
        return Reason("never_fits", detail=never)
    if paused := queue_obstacle(state, klass):
        return paused
    if cap := cap_in_the_way(state, klass):
        would_be = state.pools[cap.pool] + cap.per_job + cap.per_slot * klass.shapes[0].least
        return Reason("limit", None, None, would_be, cap.limit, cap.unit, detail=cap.setting)
    return None


def _least_per_host(klass: JobClass, shape: Shape) -> int:
    return klass.needs.slots if shape.rule == "pe_slots" else shape.rule if isinstance(shape.rule, int) else 1


def _never_fits(state: State, klass: JobClass) -> str | None:
    least, hosts = klass.needs.slots, possible_hosts(state, klass)
    for cap in klass.shapes[0].caps:
        if cap.pool[0] == "resource" and cap.per_job > cap.limit:
            return f"{cap.setting} is {cap.limit:g}, and it needs {cap.per_job:g}"
    for shape in klass.shapes:
        one_host = shape.rule == "pe_slots"
        offers = (
            (h, capacity(klass, Free(h, None), one_host)) for h in hosts if not lasting_obstacle(klass, h)
        )
        if lay_out(shape.rule, offers, shape.least, shape.least):
            return None
    shape = klass.shapes[0]
    one_host = shape.rule == "pe_slots"
    misses = [
        lasting_obstacle(klass, host)
        or shortage(klass, Free(host, None), _least_per_host(klass, shape), one_host)
        for host in hosts
    ]
    if not misses:
        return f"queue {klass.queue.name} has none of its hosts"
    if not all(misses):
        total = sum(
            usable_slots(shape.rule, capacity(klass, Free(h, None), False))
            for h, m in zip(hosts, misses, strict=True)
            if not m
        )
        return f"it needs {least} slots, and its hosts can give it {total}"
    best = min(filter(None, misses), key=_distance)
    if best.code != "host_short":
        return word(best)
    needed, there = (format_value(amount or 0, best.unit) for amount in (best.threshold, best.value))
    hint = (
        "; with --pe a job can span hosts"
        if best.detail == "slots" and not shape.pe and len(misses) > 1
        else ""
    )
    return f"it needs {needed} {best.detail} on one host, and the most is {there}, on {best.host}{hint}"


def _distance(reason: Reason) -> float:
    if reason.value is None or reason.threshold is None:
        return math.inf
    return abs(reason.value - reason.threshold) / max(abs(reason.value), abs(reason.threshold), 1e-9)


def _miss(state: State, klass: JobClass, host: Host) -> Reason | None:
    shape = klass.shapes[0]
    slots = _least_per_host(klass, shape)
    found = obstacle(state, klass, host) or shortage(
        klass, Free(host, klass), slots, shape.rule == "pe_slots"
    )
    if found is None and klass.queue.config.load_balance and load_room(state, host, ideal=False) < slots:
        limit = host.ncpus if host.profile.max_load is None else host.profile.max_load
        return Reason("host_projected", host.name, "r1m", host.projected_load(state.now.mono) + slots, limit)
    return found


def _host_tests(state: State, klass: JobClass) -> list[HostTest]:
    """Each host counts under the first test that it fails."""
    failed: dict[tuple[str, str | None], list[Reason]] = {}
    for host in possible_hosts(state, klass):
        if miss := _miss(state, klass, host):
            which = miss.detail if miss.code == "host_short" else miss.index
            failed.setdefault((miss.code, which), []).append(miss)
    tests = [HostTest(code, len(misses), min(misses, key=_distance)) for (code, _), misses in failed.items()]
    return sorted(tests, key=lambda test: (test.code != "mode_failed", _distance(test.nearest), -test.hosts))


def _for_want_of_hosts(state: State, klass: JobClass, tests: list[HostTest]) -> Reason | None:
    hosts = list(possible_hosts(state, klass))
    if sum(test.hosts for test in tests) == len(hosts):
        return tests[0].nearest
    shape = klass.shapes[0]
    if shape.rule == "pe_slots" or (shape.pe not in state.plan.hooks and place(state, klass)):
        return None
    passing = (host for host in hosts if not _miss(state, klass, host))
    free = sum(usable_slots(shape.rule, capacity(klass, Free(host, klass), False)) for host in passing)
    return (
        Reason("too_few_slots", value=free, threshold=klass.needs.slots) if free < klass.needs.slots else None
    )
