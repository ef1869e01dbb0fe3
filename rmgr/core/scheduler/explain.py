"""Why a job that is in line has not started."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from rmgr.core.scheduler import calendar
from rmgr.core.scheduler.allocate import usable_slots
from rmgr.core.scheduler.backfill import reserve
from rmgr.core.scheduler.fit import (
    Free,
    capacity,
    drawn_by_whole,
    hosts_within,
    lasting_obstacle,
    load_room,
    obstacle,
    shortage,
    slots_on,
    whole_hosts_over,
)
from rmgr.core.scheduler.hold import BackfillHold
from rmgr.core.scheduler.memo import Memo
from rmgr.core.scheduler.place import (
    cap_in_the_way,
    may_hold_hosts,
    open_hosts,
    place,
    possible_hosts,
    queue_obstacle,
)
from rmgr.core.scheduler.ranking import Ranking
from rmgr.core.state.classes import Cap, JobClass, Shape, smallest_shape
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.limits import is_private
from rmgr.core.work import Work, at_once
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


@dataclass(slots=True)
class _Answers:
    """Each with the count in `State.changes` for which it holds: `version`, and `hardware`."""

    explained: tuple[int, Reason] | None = None
    # Why no host could ever take the class, if none could.
    never_fits: tuple[int, str | None] | None = None


# A listing asks the same of each job in a class. An entry goes with its class.
_answers: WeakKeyDictionary[JobClass, _Answers] = WeakKeyDictionary()


def _known(klass: JobClass) -> _Answers:
    return _answers.get(klass) or _answers.setdefault(klass, _Answers())


def brief_reason(state: State, klass: JobClass) -> Reason:
    """Where the class has many hosts, `learn_fit` comes first."""
    known = _known(klass)
    if known.explained is None or known.explained[0] != state.changes.version:
        if klass.has_few_hosts():
            at_once(learn_fit(state, klass))
        reason = _in_the_way(state, klass)
        if reason is None and klass.host_count() <= _BRIEF_HOSTS:
            reason = at_once(_test_hosts(state, klass))[1]
        known.explained = (state.changes.version, reason or Reason("queued"))
    return known.explained[1]


def learn_fit(state: State, klass: JobClass) -> Work[None]:
    """Whether any host could ever take the class."""
    hardware, known = state.changes.hardware, _known(klass)
    if known.never_fits is None or known.never_fits[0] != hardware:
        known.never_fits, known.explained = (hardware, (yield from why_never(state, klass))), None


def explain(state: State, memo: Memo, klass: JobClass, first: bool) -> Work[Explanation]:
    """`first`: of the job at the head of its class. Give it up if the class empties."""
    ranking = Ranking(state)
    own = ranking.rank(klass)
    ahead = takewhile(lambda entry: entry[0] < own, ranking.in_order())
    yield from learn_fit(state, klass)
    tests, for_want_of_hosts = yield from _test_hosts(state, klass)
    reason = _in_the_way(state, klass) or for_want_of_hosts
    reserved = None
    for _, other in ahead:
        yield
        if not other.size or memo.is_hopeless(other) or not (reason is None or other.queue is klass.queue):
            continue
        if reserved := (yield from _hold_against(state, other, klass)):
            break
    if reason is None and reserved:
        reason = Reason("reserved" if state.compiled.cluster.backfill else "behind", by=reserved.job.id)
    start = None
    if first and not reserved and not klass.queue.paused and (ours := (yield from reserve(state, klass))):
        start = ours.start if ours.start < math.inf else None
    return Explanation(reason or Reason("queued"), tests, start)


def _hold_against(state: State, ahead: JobClass, klass: JobClass) -> Work[BackfillHold | None]:
    if not may_hold_hosts(state, ahead):
        cap = None if queue_obstacle(state, ahead) else cap_in_the_way(state, ahead)
        if cap is None or cap.pool not in klass.private_pools:
            return None
    hold = yield from reserve(state, ahead)
    return hold if hold and hold.keeps_anything() else None


def _over(state: State, cap: Cap, more: float) -> Reason:
    used = state.pools[cap.pool]
    whose = f"{'project ' * (cap.pool[1] == 'project')}{cap.pool[-1]}"
    note = f"{whose} has {format_value(used, cap.unit)} in use" if is_private(cap.pool) else None
    return Reason("limit", None, None, used + more, cap.limit, cap.unit, detail=cap.setting, note=note)


def _in_the_way(state: State, klass: JobClass) -> Reason | None:
    known = _known(klass)
    if not state.hosts:
        return Reason("no_hosts")
    if known.never_fits and (never := known.never_fits[1]):
        return Reason("never_fits", detail=never)
    if paused := queue_obstacle(state, klass):
        return paused
    if cap := cap_in_the_way(state, klass):
        return _over(state, cap, cap.per_job + cap.per_slot * klass.shapes[0].least)
    return None


def _least_per_host(klass: JobClass, shape: Shape) -> int:
    if shape.rule == "pe_slots":
        return klass.needs.slots
    return shape.rule if isinstance(shape.rule, int) else klass.needs.task_slots


def why_never(state: State, klass: JobClass) -> Work[str | None]:
    least, hosts = klass.needs.slots, list(possible_hosts(state, klass))
    for cap in klass.shapes[0].caps:
        # A reload may have lowered a limit below what a job that waits asks for.
        if cap.pool[0] in ("resource", "gpus") and cap.per_job > cap.limit:
            return f"{cap.setting} is {cap.limit:g}, and it needs {cap.per_job:g}"
    totals, most_hosts = [], hosts_within(klass, Counter())
    for shape in klass.shapes:
        one_host, total, offers = shape.rule == "pe_slots", 0, []
        for host in hosts:
            if not lasting_obstacle(klass, host):
                slots = usable_slots(shape.rule, capacity(klass, Free(host, None), one_host))
                total = max(total, slots) if one_host else total + slots
                offers.append(slots)
                if total >= shape.least and (one_host or most_hosts is None):
                    return None
            yield
        if total >= shape.least:
            if slots_on(offers, most_hosts, shape.fewest_hosts) >= shape.least:
                return None
            return _wrong_number_of_hosts(klass, shape, offers)
        totals.append(total)
    shape, best = klass.shapes[0], None
    for host in hosts:
        miss = lasting_obstacle(klass, host) or shortage(
            klass, Free(host, None), _least_per_host(klass, shape), shape.rule == "pe_slots"
        )
        if miss is None:
            return f"it needs {least} slots, and its hosts can give it {totals[0]}"
        best = min(best or miss, miss, key=_distance)
        yield
    if best is None and (own := calendar.named_by(state, klass)):
        return f"reservation {own.name} has none of the hosts that it may use"
    if best is None:
        return f"queue {klass.queue.name} has none of its hosts"
    if best.code != "host_short":
        return word(best)
    needed, there = (format_value(amount or 0, best.unit) for amount in (best.threshold, best.value))
    hint = (
        "; with --pe a job can span hosts"
        if best.detail == "slots" and not (shape.pe or klass.needs.has_tasks) and len(hosts) > 1
        else ""
    )
    hint += f"; {best.note}" if best.note else ""
    return f"it needs {needed} {best.detail} on one host, and the most is {there}, on {best.host}{hint}"


def _hosts_needed(offers: list[int], slots: int) -> int:
    return bisect_left(list(accumulate(sorted(offers, reverse=True))), slots) + 1


def _wrong_number_of_hosts(klass: JobClass, shape: Shape, offers: list[int]) -> str:
    needs, hosts = klass.needs, max(_hosts_needed(offers, shape.least), shape.fewest_hosts)
    if (usable := sum(map(bool, offers))) < shape.fewest_hosts:
        return f"it needs {shape.fewest_hosts} hosts, and only {usable} could take a task"
    bounds = [(cap.limit // each, each, cap.limit, cap.setting, cap.unit) for cap, each in klass.host_caps]
    for what, each, unit in (("gpus", needs.gpus, "number"), ("mem", needs.mem_per_host, "bytes")):
        if each and (most := getattr(klass.queue.config.max, what)) is not None:
            bounds.append((most // each, each, most, f"queues.{klass.queue.name}.max.{what}", unit))
    if not bounds or min(bounds)[0] >= hosts:
        return f"its tasks need {hosts} hosts, and it asks for at most {klass.most_hosts}"
    _, each, limit, setting, unit = min(bounds)
    amount = f"{format_value(hosts * each, unit)} {'of memory' if unit == 'bytes' else 'GPUs'}"
    return f"it needs {hosts} hosts and so {amount}, and {setting} is {format_value(limit, unit)}"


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


def _test_hosts(state: State, klass: JobClass) -> Work[tuple[list[HostTest], Reason | None]]:
    """Each host counts under the first test that it fails. With them, the reason if it is for want of hosts."""
    failed: dict[tuple[str, str | None], HostTest] = {}
    shape, offers, roomy = klass.shapes[0], [], []
    for host in list(possible_hosts(state, klass)):
        if miss := _miss(state, klass, host):
            key = miss.code, miss.detail if miss.code == "host_short" else miss.index
            _, count, nearest = failed.get(key) or HostTest(miss.code, 0, miss)
            failed[key] = HostTest(miss.code, count + 1, min(nearest, miss, key=_distance))
        else:
            offers.append(usable_slots(shape.rule, capacity(klass, Free(host, klass), False)))
            roomy += [host] * klass.needs.whole_hosts
        yield
    tests = sorted(
        failed.values(), key=lambda test: (test.code != "mode_failed", _distance(test.nearest), -test.hosts)
    )
    if not offers:
        return tests, tests[0].nearest if tests else None
    smallest = sorted(roomy, key=lambda host: host.slots_total)[: smallest_shape(klass.needs, shape.rule)[1]]
    if over := whole_hosts_over(klass, shape, smallest, state.pools):
        return tests, _over(state, over, drawn_by_whole(over, smallest))
    if len(offers) < shape.fewest_hosts:
        return tests, Reason("too_few_hosts", value=len(offers), threshold=shape.fewest_hosts)
    free = slots_on(offers, hosts_within(klass, state.pools))
    if shape.rule == "pe_slots" or free >= shape.least or _fits_another_way(state, klass):
        return tests, None
    if klass.host_caps and slots_on(offers, klass.most_hosts) >= shape.least:
        cap, each = min(klass.host_caps, key=lambda it: (it[0].limit - state.pools[it[0].pool]) // it[1])
        return tests, _over(state, cap, _hosts_needed(offers, shape.least) * each)
    return tests, Reason("too_few_slots", value=free, threshold=klass.needs.slots)


def _fits_another_way(state: State, klass: JobClass) -> bool:
    return (
        klass.has_few_hosts()
        and len(klass.shapes) > 1
        and not klass.is_hooked
        and bool(place(state, klass, open_hosts(state, klass)))
    )
