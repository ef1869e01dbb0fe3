"""Whether one host would take a job of a class, and how many of its slots."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from rmgr.core.scheduler import calendar, gpus
from rmgr.core.state.classes import Cap, JobClass, Shape, smallest_shape
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job, Pool
from rmgr.model.features import FEATURES
from rmgr.model.reasons import Reason
from rmgr.model.records import Needs, Part
from rmgr.model.units import format_size
from rmgr.policy.controlled import refusal
from rmgr.policy.kept import kept_by_owners


def lasting_obstacle(klass: JobClass, host: Host) -> Reason | None:
    """What only a new configuration or an upgrade could change."""
    if klass.queue.name not in host.profile.queues:
        return Reason("host_not_in_queue", host.name)
    if host.machine.only_user not in (None, klass.user):
        return Reason("host_other_user", host.name, detail=host.machine.only_user)
    for feature in klass.needs.requires:
        if feature not in host.machine.features:
            code = "host_no_runtime" if feature == "image" else "host_lacks"
            return Reason(code, host.name, feature, detail=FEATURES.get(feature, feature))
    if klass.needs.mode and klass.needs.mode not in host.profile.modes:
        return Reason("host_no_mode", host.name, detail=klass.needs.mode)
    if klass.where and not klass.where_reads_load and not klass.where.evaluate({}, host.controlled.facts):
        return Reason("host_where", host.name, detail=klass.where.text)
    return None


def obstacle(state: State, klass: JobClass, host: Host, with_reservations: bool = True) -> Reason | None:
    """What keeps the class off the host, whatever is free there."""
    if lasting := lasting_obstacle(klass, host):
        return lasting
    if state.reservations and with_reservations and (reserved := calendar.obstacle(state, klass, host)):
        return reserved
    if not host.takes_jobs():
        return next(host.obstacles())
    rules = host.profile.rules[klass.queue.name]
    if rules.can_refuse and (refused := refusal(host.controlled, rules, state.now.wall)):
        return refused
    if (
        klass.where
        and klass.where_reads_load
        and not klass.where.evaluate(host.controlled.load, host.controlled.facts)
    ):
        return Reason("host_where", host.name, detail=klass.where.text)
    if klass.barred and host.name in klass.barred:
        return klass.barred[host.name]
    if klass.avoided and host.name in klass.avoided:
        return klass.avoided[host.name]
    if (mode := host.record.modes.get(klass.needs.mode or "")) and mode.barred_until is not None:
        return Reason("mode_failed", host.name, klass.needs.mode, detail=mode.barred_for)
    for job in host.stopped.values():
        if state.queues[job.record.queue].config.priority >= klass.queue.config.priority:
            return Reason("host_suspended_job", host.name, by=job.id)
    most = host.profile.max_load
    if most is not None and (projected := host.projected_load(state.now.mono)) >= most:
        return Reason("host_projected", host.name, "r1m", projected + klass.needs.slots, most)
    return None


class Free:
    """What is free on a host, now or at a time that a reservation looks ahead to."""

    __slots__ = (
        "cpus_used",
        "exclusive",
        "gone",
        "gpus",
        "host",
        "jobs",
        "mem",
        "resources_used",
        "scratch",
        "slots",
    )

    def __init__(self, host: Host, klass: JobClass | None) -> None:
        """With no class, what the host would have with no job at all."""
        self.host = host
        self.slots, self.mem = host.slots_total, host.mem_total
        self.jobs, self.exclusive = 0, False
        # Kept only on a host that is overbooked: the jobs that have been given back.
        self.gone: tuple[str, ...] = ()
        # Shared with the host until `change` copies them.
        self.cpus_used: frozenset[int] = host.cpus_used if klass else frozenset()
        self.resources_used: Counter[str] = host.resources_used if klass else Counter()
        if klass is None:
            self.gpus, self.scratch = frozenset(host.gpus), host.machine.scratch
            return
        self.gpus, self.scratch = gpus.free_gpus(host), host.scratch_total - host.scratch_used
        self.slots -= host.slots_used
        self.mem -= host.mem_used
        self.jobs, self.exclusive = len(host.jobs), host.exclusive_job is not None
        for id, job in host.stopped.items():
            # Lent slots are for the queues that may preempt their owner, and go back to it before any other.
            if job.lent and job.record.queue not in klass.queue.config.preempts:
                self.slots -= host.parts[id].slots

    def give_back(self, job: Job, part: Part, only_slots: bool = False) -> None:
        host, cpus, cards = self.host, part.cpus, part.gpus
        if not job.lent:
            self.slots += part.slots
        if not only_slots:
            self._change(job.record.needs, part.mem, 1)
        if host.overbooked:
            self.gone += () if only_slots else (job.id,)
            staying = [id for id in host.jobs if id != job.id and id not in self.gone]
            cpus = tuple(set(cpus).difference(*(host.parts[id].cpus for id in staying)))
            cards = tuple(set(cards).difference(*(host.parts[id].gpus for id in staying)))
            self.exclusive |= any(host.jobs[id].record.needs.exclusive for id in staying)
        if cpus and not job.lent:
            self.cpus_used = self.cpus_used.difference(cpus)
        if not only_slots:
            self.gpus |= {uuid for uuid in cards if uuid in host.gpus and uuid not in host.gpus_withheld}

    def take(self, needs: Needs, part: Part) -> None:
        self.slots -= part.slots
        if part.cpus:
            self.cpus_used = self.cpus_used.union(part.cpus)
        self._change(needs, part.mem, -1)
        self.gpus -= set(part.gpus)

    def _change(self, needs: Needs, mem: int, sign: int) -> None:
        self.mem += sign * mem
        self.scratch += sign * (needs.scratch or 0)
        self.jobs -= sign
        if needs.exclusive:
            self.exclusive = sign < 0
        if needs.use:
            self.resources_used = self.resources_used.copy()
            self.resources_used.subtract({name: sign * count for name, count in needs.use})

    def cpus(self, klass: JobClass) -> list[int]:
        """The queue's CPUs on this host, less those that are bound if the queue binds."""
        own = self.host.cpus
        allowed = own if klass.cpus is None else sorted(set(own).intersection(klass.cpus))
        return [cpu for cpu in allowed if not (klass.queue.config.bind and cpu in self.cpus_used)]

    def resource(self, name: str) -> int:
        return self.host.profile.settings.resources.get(name, 0) - self.resources_used[name]


def mem_per_slot(needs: Needs) -> int:
    """For a job that may span hosts. Its memory is split by slots, so this is the most that one can need."""
    return needs.mem_per_slot or math.ceil((needs.mem or 0) / needs.slots)


def capacity(klass: JobClass, free: Free, one_host: bool) -> int:
    needs, slots = klass.needs, free.slots
    if slots <= 0 or free.exclusive or (needs.exclusive and free.jobs):
        return 0
    if needs.gpus and needs.gpus > gpus.count_suitable(needs, free.host, free.gpus):
        return 0
    if needs.scratch and needs.scratch > free.scratch:
        return 0
    if needs.whole_hosts and (slots < free.host.slots_total or _too_large(klass, free.host)):
        return 0
    if needs.task_gpus:
        slots = min(
            slots, gpus.count_suitable(needs, free.host, free.gpus) // needs.task_gpus * needs.task_slots
        )
    for name, count in klass.host_use:
        if free.resource(name) < count:
            return 0
    if needs.mem_per_host or (needs.mem and one_host):
        if needs.mem_for(0) > free.mem:
            return 0
    elif each := mem_per_slot(needs):
        slots = min(slots, free.mem // each)
    if klass.queue.config.bind:
        slots = min(slots, len(free.cpus(klass)))
    elif klass.cpus is not None and not free.cpus(klass):
        return 0
    if klass.picks:
        pick = klass.picks.get(free.host.name)
        slots = min(slots, pick.slots or slots) if pick else 0
    if needs.tasks_per_host:
        slots = min(slots, needs.tasks_per_host * needs.task_slots)
    return max(slots - slots % needs.task_slots, 0)


def _too_large(klass: JobClass, host: Host) -> Reason | None:
    """To be taken whole."""
    hosts = smallest_shape(klass.needs, klass.shapes[0].rule)[1]
    for what, there, most in (
        ("slots", host.slots_total, klass.most_whole_slots),
        ("GPUs", len(host.gpus), klass.most_whole_gpus),
    ):
        if there * hosts > most:
            return Reason("host_too_large", host.name, value=there, threshold=most // hosts, detail=what)
    return None


def drawn_by_whole(cap: Cap, hosts: Iterable[Host]) -> int:
    """A job that takes whole hosts counts for all of their slots and GPUs."""
    if cap.pool[0] == "gpus":
        return sum(len(host.gpus) for host in hosts)
    return sum(host.slots_total for host in hosts) if cap.pool[0] in ("slots", "pe") else 0


def whole_hosts_over(
    klass: JobClass, shape: Shape, hosts: Iterable[Host], used: Mapping[Pool, int]
) -> Cap | None:
    for cap in shape.caps if klass.needs.whole_hosts else ():
        if (drawn := drawn_by_whole(cap, hosts)) and used[cap.pool] + drawn > cap.limit:
            return cap
    return None


def shortage(klass: JobClass, free: Free, slots: int, one_host: bool) -> Reason | None:
    """In words, why `capacity` is less than `slots`."""
    needs, host = klass.needs, free.host
    if free.exclusive:
        return Reason("host_exclusive", host.name, by=host.exclusive_job)
    if needs.exclusive and free.jobs:
        return Reason("host_not_empty", host.name)
    if needs.whole_hosts and (too_large := _too_large(klass, host)):
        return too_large
    mem = needs.mem_per_host or (needs.mem if needs.mem and one_host else mem_per_slot(needs) * slots)
    amounts = [
        ("slots", free.slots, max(slots, host.slots_total * needs.whole_hosts)),
        ("memory", free.mem, mem),
    ]
    amounts.append((gpus.wanted(needs), gpus.count_suitable(needs, host, free.gpus), needs.gpus_for(slots)))
    amounts.append(("scratch space", free.scratch, needs.scratch or 0))
    amounts += [(name, free.resource(name), count) for name, count in klass.host_use]
    if klass.queue.config.bind or klass.cpus is not None:
        amounts.append(("CPUs", len(free.cpus(klass)), slots if klass.queue.config.bind else 1))
    if (pick := klass.picks.get(host.name)) and pick.slots:
        amounts.append(("slots of the host list", pick.slots, slots))
    for what, there, needed in amounts:
        if needed and there < needed:
            unit = "bytes" if what in ("memory", "scratch space") else "number"
            note = gpus.why_short(needs, host) if what == gpus.wanted(needs) else _kept(host, what)
            return Reason("host_short", host.name, None, max(there, 0), needed, unit, detail=what, note=note)
    return None


def _kept(host: Host, what: str) -> str | None:
    kept = kept_by_owners(host.record.owner_rules)
    if what in ("slots", "CPUs") and kept.cpus:
        return f"{host.keeper_of('keep_cpus')} keeps {kept.cpus} of its CPUs"
    if what == "memory" and kept.mem:
        return f"{host.keeper_of('keep_mem')} keeps {format_size(kept.mem)} of its memory"
    if what == "memory" and host.profile.settings.mem is None and host.mem_total < host.physmem:
        return f"it keeps a reserve of {format_size(host.physmem - host.mem_total)} from jobs"
    return None


def load_room(state: State, host: Host, ideal: bool, stopping: int = 0) -> int:
    """For a queue that balances load: the slots that keep the projected load within the host's limit."""
    limit = host.profile.ideal_load if ideal else host.profile.max_load
    load = max(0.0, host.projected_load(state.now.mono) - stopping)
    return max(0, math.floor((host.ncpus if limit is None else limit) - load + 1e-9))


def lasting_load_room(host: Host) -> int:
    """`load_room` once rmgr's own jobs have ended and faded from the load average."""
    limit = host.ncpus if host.profile.max_load is None else host.profile.max_load
    others = host.controlled.load.get("ut_other")
    load = max(0.0, host.load_average() - host.slots_used) if others is None else others * host.ncpus
    return max(0, math.floor(limit - load + 1e-9))


def hosts_within(klass: JobClass, used: Mapping[Pool, int]) -> int | None:
    most = klass.most_hosts
    for cap, each in klass.host_caps:
        room = int(max(0, cap.limit - used[cap.pool]) // each)
        most = room if most is None else min(room, most)
    return most


def slots_on(offers: Iterable[int], most_hosts: int | None, fewest_hosts: int = 1) -> int:
    """The most that a job on several hosts can have of those offers."""
    some = (
        list(filter(None, offers)) if most_hosts is None else heapq.nlargest(most_hosts, filter(None, offers))
    )
    return sum(some) if len(some) >= fewest_hosts else 0


def slots_within(caps: tuple[Cap, ...], used: Mapping[Pool, int], least: int, most: int) -> int | Cap:
    """The most slots that the pools allow one more job, or the cap that allows it too few."""
    for cap in caps:
        room = cap.limit - used[cap.pool] - cap.per_job
        if room < cap.per_slot * least:
            return cap
        if cap.per_slot:
            most = min(most, int(room // cap.per_slot))
    return most
