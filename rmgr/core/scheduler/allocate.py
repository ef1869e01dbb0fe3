"""Laying a job's slots out over hosts by an allocation rule. All or nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from rmgr.core.scheduler import gpus
from rmgr.core.scheduler.fit import Free
from rmgr.core.state.classes import JobClass, Rule, Shape, Tasks
from rmgr.core.state.hosts import Host
from rmgr.model.records import Part

Layout = list[tuple[Host, int]]


class Placement(NamedTuple):
    shape: Shape
    layout: Layout

    @property
    def slots(self) -> int:
        return sum(slots for _, slots in self.layout)


def lay_out(
    rule: Rule, offers: Iterable[tuple[Host, int]], least: int, most: int, most_hosts: int | None = None
) -> Layout | None:
    """`offers` are hosts, best first, with the slots that each could give. It reads no more than it needs."""
    if most_hosts is not None:
        offers = list(offers)
        if len(lay_out(rule, offers, least, most) or ()) > most_hosts:
            largest = dict(sorted(offers, key=lambda offer: -offer[1])[:most_hosts])
            offers = [offer for offer in offers if offer[0] in largest]
    if rule == "pe_slots":
        layout = _on_one_host(offers, most)
    elif isinstance(rule, Tasks):
        layout = _in_tasks(offers, most, rule)
    elif rule == "round_robin":
        layout = _round_robin(offers, most)
    else:
        layout = _fill_up(offers, most, rule if isinstance(rule, int) else None)
    return layout if sum(slots for _, slots in layout) >= least else None


def usable_slots(rule: Rule, offered: int) -> int:
    """What one host's offer adds to a job on several."""
    return offered if not isinstance(rule, int) else rule if offered >= rule else 0


def _on_one_host(offers: Iterable[tuple[Host, int]], most: int) -> Layout:
    best: Layout = []
    for host, offered in offers:
        if offered >= most:
            return [(host, most)]
        if not best or offered > best[0][1]:
            best = [(host, offered)]
    return best


def _fill_up(offers: Iterable[tuple[Host, int]], most: int, each: int | None) -> Layout:
    layout = []
    for host, offered in offers:
        if offered >= (each or 1) <= most:
            layout.append((host, each or min(offered, most)))
            most -= layout[-1][1]
        if most < (each or 1):
            break
    return layout


def _in_tasks(offers: Iterable[tuple[Host, int]], slots: int, rule: Tasks) -> Layout:
    """On as few hosts as can be. Where the job says how many, they get as nearly equal numbers as they can."""
    size, fewest = rule
    even = -(-slots // size // fewest) * size
    ample: Layout = []
    others: Layout = []
    for host, offered in offers:
        (ample if offered >= even else others).append((host, offered))
        if len(ample) == fewest:
            break
    else:
        ample = sorted((offer for offer in ample + others if offer[1]), key=lambda offer: -offer[1])
    if len(ample) < fewest:
        return []
    spills = sum(offered for _, offered in ample[:fewest]) < slots
    chosen = ample[: len(_fill_up(ample, slots, None)) if spills else fewest]
    # So that the hosts with fewer tasks come last in its list.
    by_name = sorted(((host, offered // size) for host, offered in chosen), key=lambda it: it[0].sort_key)
    tasks = dict(_fill_up(by_name, slots // size, None) if spills else _round_robin(by_name, slots // size))
    return [(host, tasks[host] * size) for host, _ in chosen if host in tasks]


def _round_robin(offers: Iterable[tuple[Host, int]], most: int) -> Layout:
    offered: Layout = []
    for offer in offers:
        if offer[1]:
            offered.append(offer)
        if len(offered) == most:
            break
    taken = [0] * len(offered)
    while most and (
        turn := [which for which, (_, slots) in enumerate(offered) if taken[which] < slots][:most]
    ):
        for which in turn:
            taken[which] += 1
        most -= len(turn)
    return [(host, slots) for (host, _), slots in zip(offered, taken, strict=True)]


def part_on(
    klass: JobClass,
    host: Host,
    slots: int,
    total: int,
    free: Free | None = None,
    preferred: Sequence[Set[str]] = (),
) -> Part:
    """Of what is free there now, unless `free` says otherwise. `preferred` are sets of GPUs."""
    needs = klass.needs
    # Rounded down, so that the parts together never take more than the job asked for.
    mem = max(1, needs.mem * slots // total) if needs.mem else needs.mem_for(slots)
    part = Part(host.name, host.slots_total if needs.whole_hosts else slots, mem)
    if needs.has_tasks or needs.whole_hosts:
        part.tasks = slots // needs.task_slots
    if count := needs.gpus_for(slots):
        part.gpus = gpus.choose(needs, count, host, (free or Free(host, klass)).gpus, preferred)
    if needs.whole_hosts:
        part.gpus = gpus.choose(needs, len(host.gpus), host, (free or Free(host, klass)).gpus)
    if klass.queue.config.bind:
        part.cpus = tuple((free or Free(host, klass)).cpus(klass)[: part.slots])
    return part


def parts_of(
    klass: JobClass,
    placement: Placement,
    spares: Sequence[Mapping[Host, Free]] = (),
    rooms: Mapping[Host, Free] | None = None,
) -> tuple[Part, ...]:
    """`spares` are what backfill's holds leave to this job, and `rooms` what its victims will."""
    layout = placement.layout
    if len(layout) == 1 and not (spares or rooms):
        host, slots = layout[0]
        return (part_on(klass, host, slots, slots),)
    if klass.needs.has_tasks and not klass.picks:
        # So that its hosts fold into ranges, and keep their order.
        layout = sorted(layout, key=lambda share: share[0].sort_key)
    total = placement.slots
    return tuple(
        part_on(
            klass,
            host,
            slots,
            total,
            rooms[host] if rooms else None,
            [it[host].gpus for it in spares if host in it],
        )
        for host, slots in layout
    )
