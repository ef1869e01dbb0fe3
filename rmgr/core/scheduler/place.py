"""Finding hosts for one job of a class, as things stand now."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from rmgr.core.scheduler import calendar
from rmgr.core.scheduler.allocate import Placement, lay_out
from rmgr.core.scheduler.fit import (
    Free,
    capacity,
    hosts_within,
    load_room,
    obstacle,
    slots_within,
    whole_hosts_over,
)
from rmgr.core.scheduler.hold import BackfillHold, spare_slots
from rmgr.core.scheduler.preempt import Victim, plan_preemption
from rmgr.core.state.classes import FREE_SLOTS, Cap, JobClass, Shape
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.limits import is_private
from rmgr.model.clock import format_instant
from rmgr.model.reasons import Reason

_CPU_INDICES = ("r15s", "r1m", "r15m", "ut")


def queue_obstacle(state: State, klass: JobClass) -> Reason | None:
    """What keeps the class from every host."""
    if klass.queue.paused:
        return Reason("queue_paused", detail=klass.queue.name)
    if klass.needs.reservation and (own := calendar.named_by(state, klass)) and state.now.wall < own.begins:
        return Reason("reservation_ahead", index=own.name, detail=format_instant(own.begins))
    return None


def may_hold_hosts(state: State, klass: JobClass) -> bool:
    """A job that waits for its own user's or project's limit must not keep hosts idle for everyone else."""
    cap = cap_in_the_way(state, klass) if klass.private_pools else None
    return not (queue_obstacle(state, klass) or (cap and is_private(cap.pool)))


def cap_in_the_way(state: State, klass: JobClass) -> Cap | None:
    """A limit that leaves the class no shape."""
    cap = None
    for shape in klass.shapes:
        if not shape.caps:
            return None
        allowed = slots_within(shape.caps, state.pools, shape.least, klass.most_slots)
        if isinstance(allowed, int):
            return None
        cap = cap or allowed
    return cap


def limits_may_be_the_cause(state: State, klass: JobClass) -> bool:
    """Of a class that found no room although one of its shapes is within the limits."""
    if klass.host_caps or (klass.needs.whole_hosts and klass.shapes[0].caps):
        return True
    return len(klass.shapes) > 1 and any(
        isinstance(slots_within(shape.caps, state.pools, shape.least, klass.most_slots), Cap)
        for shape in klass.shapes
    )


def possible_hosts(state: State, klass: JobClass) -> Iterable[Host]:
    hosts: Iterable[Host] = klass.queue.hosts
    if klass.picks:
        hosts = [host for name in klass.picks if (host := state.hosts.exactly(name))]
    if klass.needs.reservation and (own := calendar.named_by(state, klass)):
        return [host for host in hosts if own in host.reservations]
    return hosts


def open_hosts(state: State, klass: JobClass) -> Iterable[Host]:
    """Best first: where it has not failed, by its `order`, then by its own list or else least loaded."""
    hosts: Iterable[Host] = state.open_hosts
    if klass.picks or len(klass.queue.hosts) * 8 < len(state.open_hosts):
        hosts = [host for host in possible_hosts(state, klass) if host.rank is not None]
    elif not (klass.is_choosy or klass.queue.config.load_balance):
        return hosts
    return sorted(hosts, key=partial(preference, state, klass))


def preference(state: State, klass: JobClass, host: Host) -> tuple[float, ...]:
    """The key by which `open_hosts` are in order."""
    mono = state.now.mono
    if klass.picks:
        usual: float = klass.pick_order.get(host.name, math.inf)
    else:
        usual = host.projected_load(mono) / host.ncpus if klass.queue.config.load_balance else host.rank or 0
    failed_on = klass.key.failed_on
    # Of the hosts on which it has failed, the one where that was longest ago is best.
    failed = failed_on.index(host.name) if host.name in failed_on else -1
    return (failed, *[_badness(name, sign, mono, host) for name, sign in klass.order], usual)


def _badness(name: str, sign: int, mono: float, host: Host) -> float:
    value = host.controlled.load.get(name)
    if value is None:
        return sign * (host.slots_total - host.slots_used) if name == FREE_SLOTS else math.inf
    # Or a burst of jobs would all go to the host that was idlest before it.
    if name in _CPU_INDICES:
        value += (host.unseen.in_15s if name == "r15s" else host.unseen.in_1m)(mono) / host.ncpus
    return sign * value


def place(
    state: State, klass: JobClass, hosts: Iterable[Host], holds: Sequence[BackfillHold] = ()
) -> Placement | None:
    """Of the job's shapes, the one that gives it the most. `hosts` may be read more than once."""
    if not (state.reservations and klass.key.leaving.movable):
        return _place(state, klass, hosts, holds)
    # Hosts that will soon be reserved are idle, and would otherwise draw every job that can be moved.
    hosts = list(hosts)
    lasting = _place(
        state, klass, [host for host in hosts if not calendar.would_move(state, klass, host)], holds
    )
    return lasting or _place(state, klass, hosts, holds)


def _place(
    state: State, klass: JobClass, hosts: Iterable[Host], holds: Sequence[BackfillHold]
) -> Placement | None:
    if klass.is_plain and not holds:
        return _on_first_host(state, klass, hosts)
    best = None
    for shape in klass.shapes:
        found = _place_shape(state, klass, shape, hosts, holds)
        if found and (best is None or found.slots > best.slots):
            best = found
    return best


def _on_first_host(state: State, klass: JobClass, hosts: Iterable[Host]) -> Placement | None:
    """What `_place_shape` comes to for most jobs, in a third of its time."""
    shape, slots = klass.shapes[0], klass.needs.slots
    if shape.caps and cap_in_the_way(state, klass):
        return None
    for host in hosts:
        if (
            host.slots_total - host.slots_used >= slots
            and not obstacle(state, klass, host)
            and capacity(klass, Free(host, klass), True) >= slots
        ):
            return Placement(shape, [(host, slots)])
    return None


def place_by_preemption(
    state: State, klass: JobClass, hosts: Iterable[Host], holds: Sequence[BackfillHold] = ()
) -> tuple[Placement | None, list[Victim]]:
    config = klass.queue.config
    for shape in klass.shapes if config.preempts else ():
        if _most_allowed(state, klass, shape, holds) is not None:
            in_the_way = partial(obstacle, state, klass)
            found = plan_preemption(state, klass, shape, hosts, config.preempts, in_the_way, True, holds)
            if found and found[1]:
                return found
    return None, []


def _most_allowed(state: State, klass: JobClass, shape: Shape, holds: Sequence[BackfillHold]) -> int | None:
    """The slots that limits leave it, now and at each hold's start, unless those are too few."""
    bounds = [slots_within(shape.caps, state.pools, shape.least, klass.most_slots)]
    bounds += [hold.slots_left(klass, shape) for hold in holds]
    allowed = [bound for bound in bounds if isinstance(bound, int)]
    return min(allowed) if len(allowed) == len(bounds) else None


def _place_shape(
    state: State, klass: JobClass, shape: Shape, hosts: Iterable[Host], holds: Sequence[BackfillHold]
) -> Placement | None:
    least, most = shape.least, _most_allowed(state, klass, shape, holds)
    if most is None:
        return None
    for ideal in (True, False) if klass.queue.config.load_balance else (None,):
        offers: Iterable[tuple[Host, int]] = _offers(state, klass, shape, hosts, holds, ideal)
        if shape.pe in state.compiled.hooks and not klass.picks:
            offers = list(offers)
            if lay_out(shape.rule, offers, least, most):
                offers = _ordered_by_hook(state, klass, shape.pe or "", offers)
        layout = lay_out(shape.rule, offers, least, most, hosts_within(klass, state.pools))
        if layout and not whole_hosts_over(klass, shape, dict(layout), state.pools):
            return Placement(shape, layout)
    return None


def _offers(
    state: State,
    klass: JobClass,
    shape: Shape,
    hosts: Iterable[Host],
    holds: Sequence[BackfillHold],
    ideal: bool | None,
) -> Iterator[tuple[Host, int]]:
    one_host = shape.rule == "pe_slots"
    least = klass.needs.slots if one_host else 1
    for host in hosts:
        if host.slots_total - host.slots_used < least or obstacle(state, klass, host):
            continue
        free, slots = Free(host, klass), host.slots_total
        for hold in holds:
            if spare := hold.spare.get(host):
                free.gpus &= spare.gpus
                slots = min(slots, spare_slots(state, klass, spare, one_host))
        slots = min(slots, capacity(klass, free, one_host))
        if ideal is not None:
            slots = min(slots, load_room(state, host, ideal))
        if slots >= least:
            yield host, slots


def _ordered_by_hook(
    state: State, klass: JobClass, pe: str, offers: list[tuple[Host, int]]
) -> list[tuple[Host, int]]:
    """The site's function returns names, best first. A host that it leaves out is not used."""
    record = klass.first().record
    job = {
        "id": record.id,
        "name": record.name,
        "user": record.user,
        "queue": record.queue,
        "pe": pe,
        "slots": record.needs.slots,
        "max_slots": klass.most_slots,
    }
    hosts = [
        {
            "name": host.name,
            "free_slots": slots,
            "load": dict(host.controlled.load),
            "facts": dict(host.controlled.facts),
        }
        for host, slots in offers
    ]
    by_name = {host.name: (host, slots) for host, slots in offers}
    try:
        names = [
            entry["name"] if isinstance(entry, dict) else entry
            for entry in state.compiled.hooks[pe](job, hosts)
        ]
        return [by_name[name] for name in dict.fromkeys(names)]
    except (Exception, SystemExit) as error:
        state.effects.warnings.append(f"pes.{pe}.order_hosts failed and is passed over: {error!r}")
        return offers
