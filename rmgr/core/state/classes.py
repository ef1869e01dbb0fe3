"""Pending jobs with the same request share a class, so that a scheduling pass costs by classes."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rmgr.core import work
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.fairshare import accounts_of
from rmgr.core.state.job import Job, Pool
from rmgr.core.state.leaving import Leaving
from rmgr.core.state.limits import Limit, is_private
from rmgr.core.state.queues import Queue
from rmgr.model.config import PeConfig
from rmgr.model.limits import OPEN_SLOTS
from rmgr.model.reasons import Reason
from rmgr.model.records import Needs
from rmgr.policy.expression import compile_expression
from rmgr.wire.messages import TrialLaunch

# A job's place in line, by its size and age. Lower goes first.
Place = tuple[int, int, float]
# Of a class's first job: its negated priority, and its place.
Standing = tuple[int, Place]
# What a job may order hosts by besides the indices.
FREE_SLOTS = "slots"
# By user.
Groups = Mapping[str, frozenset[str]]


class ClassKey(NamedTuple):
    queue: str
    user: str
    needs: Needs
    pes: tuple[str, ...]
    barred: tuple[Reason, ...]
    failed_on: tuple[str, ...]
    # What its jobs need of a host to be started, if jobs that need the same have failed to start somewhere.
    troubled: TrialLaunch | None
    project: str | None
    leaving: Leaving
    # Its queue's place among those of its jobs.
    choice: int = 0

    @classmethod
    def of(cls, job: Job, troubled: TrialLaunch | None = None) -> ClassKey:
        record = job.record
        return cls(
            record.queue,
            record.user,
            record.needs,
            record.pes,
            job.barred,
            record.failed_on,
            troubled,
            record.project,
            Leaving.of(record),
        )


class Cap(NamedTuple):
    """A limit on a pool, and what one job of a class draws from it."""

    pool: Pool
    limit: float
    setting: str
    unit: str
    per_job: float = 0
    per_slot: float = 0


class Size(NamedTuple):
    """The least that a job needs of each of its hosts."""

    slots: int
    gpus: int
    mem: int


class Tasks(NamedTuple):
    """The allocation rule of a job whose hosts may get different numbers of tasks."""

    slots_each: int
    fewest_hosts: int


# A parallel environment's rule, or the slots on each host.
Rule = str | int | Tasks


class Shape(NamedTuple):
    """One way to lay a job out over hosts."""

    pe: str | None
    rule: Rule
    caps: tuple[Cap, ...]
    # The fewest slots that the rule can give it.
    least: int
    # The size at which a range is ranked and reserved for.
    urgency: int

    @property
    def fewest_hosts(self) -> int:
        """Beyond what its slots need."""
        return self.rule.fewest_hosts if isinstance(self.rule, Tasks) else 1


def host_bounds(needs: Needs) -> tuple[int, int]:
    """Of a job whose size was given in tasks."""
    fewest, most = needs.min_hosts or 1, needs.max_hosts or needs.min_hosts
    if needs.tasks is None:
        return fewest, most or 1
    if needs.tasks_per_host:
        fewest = max(fewest, -(-needs.tasks // needs.tasks_per_host))
    return fewest, min(most or needs.tasks, needs.tasks)


def rule_of(needs: Needs, pe: PeConfig | None) -> Rule:
    if pe is None or needs.slots_per_host:
        return (pe and needs.slots_per_host) or "pe_slots"
    if needs.has_tasks and pe.allocation_rule != "pe_slots":
        return Tasks(needs.task_slots, host_bounds(needs)[0])
    return pe.allocation_rule


def smallest_shape(needs: Needs, rule: Rule) -> tuple[int, int]:
    """The fewest slots, and the fewest hosts, that an allocation rule can give the job."""
    if not isinstance(rule, int):
        return needs.slots, rule.fewest_hosts if isinstance(rule, Tasks) else 1
    hosts = -(-needs.slots // rule)
    return hosts * rule, hosts


def caps_of(limits: list[Limit], needs: Needs, hosts: int) -> list[Cap]:
    """Of the limits, those that a job on so many hosts draws from."""
    draws = {
        "jobs": (1, 0),
        "pending": (0, 0),
        "slots": (0, 1),
        "mem": (needs.mem_for(0, hosts), needs.mem_per_slot or 0),
        "time": (math.ceil(needs.time or 0), 0),
        "gpus": (needs.gpus_for(needs.slots, hosts), 0),
    }
    return [
        Cap(limit.pool, limit.most, limit.setting, limit.unit, *drawn)
        for limit in limits
        # A whole host comes with whatever GPUs it has.
        if any(drawn := draws[limit.pool[0]]) or (needs.whole_hosts and limit.pool[0] == "gpus")
    ]


def _sort_keys(order: Sequence[str], compiled: CompiledConfig) -> list[tuple[str, int]]:
    """Each name with the sign that puts the best lowest. An index that a reload has dropped is passed over."""
    keys = []
    for key in order:
        name = key.removeprefix("-")
        index = compiled.book.indices.get(name)
        if index or name == FREE_SLOTS:
            more_is_better = index is None or index.worse == "lower"
            keys.append((name, -1 if more_is_better == (name == key) else 1))
    return keys


class JobClass:
    def __init__(self, key: ClassKey, queue: Queue, compiled: CompiledConfig, groups: Groups) -> None:
        self.key = key
        self.queue = queue
        self.user = key.user
        self.needs = key.needs
        # Its time, and its memory in whichever form it was asked for.
        self.demand = key.needs.time or math.inf, key.needs.mem_for(1)
        self.picks = {pick.name: pick for pick in key.needs.hosts}
        self.pick_order = {name: position for position, name in enumerate(self.picks)}
        self.barred = {reason.host: reason for reason in key.barred}
        # The hosts on which jobs like these could not start, unless that leaves them none.
        self.avoided: Mapping[str, Reason] = {}
        # Negated priority, number, index, ticket. A job whose ticket has changed has left.
        self._waiting: list[tuple[int, int, float, int, Job]] = []
        self.size = 0
        self.accounts = accounts_of(key.user, key.project)
        self.compile(compiled, groups)

    def compile(self, compiled: CompiledConfig, groups: Groups) -> None:
        needs, config = self.needs, self.queue.config
        limits = compiled.limits.on(self.queue.name, self.user, groups.get(self.user, ()), self.key.project)
        self.where = compile_expression(needs.where, compiled.book.kinds) if needs.where else None
        self.where_reads_load = self.where is not None and not self.where.names.isdisjoint(
            compiled.book.indices
        )
        self.order = _sort_keys(needs.order, compiled)
        # It does not just take the least loaded host.
        self.is_choosy = bool(self.order or self.key.failed_on)
        self.cpus = compiled.cpus.get(self.queue.name)
        self.host_use = tuple((name, n) for name, n in needs.use if name not in compiled.config.resources)
        most = min(needs.max_slots or needs.slots, config.max.slots or OPEN_SLOTS)
        if needs.mem_per_slot and config.max.mem:
            most = min(most, config.max.mem // needs.mem_per_slot)
        self.most_slots = max(most, needs.slots)
        self.shapes = tuple(self._shape(compiled, limits, pe) for pe in self.key.pes or (None,))
        caps = self.shapes[0].caps
        self.private_pools = [cap.pool for cap in caps if is_private(cap.pool)]
        self._bound_hosts()
        gpu_limits = (config.max.gpus, *(limit.most for limit in limits if limit.pool[0] == "gpus"))
        self.most_whole_gpus = min((most for most in gpu_limits if most is not None), default=math.inf)
        slot_limits = [cap.limit for cap in caps if cap.pool[0] in ("slots", "pe")]
        self.most_whole_slots = min([config.max.slots or OPEN_SLOTS, *slot_limits])
        self.on_one_host = all(shape.rule == "pe_slots" for shape in self.shapes)
        self.least_size = (
            Size(needs.slots, needs.gpus, needs.mem_for(needs.slots))
            if self.on_one_host
            else Size(1, needs.gpus, needs.mem_per_host or 0)
        )
        self.is_hooked = any(pe in compiled.hooks for pe in self.key.pes)
        self.watches_load = self.where_reads_load or config.load_balance or self.is_hooked
        # It takes a fixed number of slots on whichever host comes first.
        self.is_plain = not (
            self.key.pes or needs.gpus or needs.whole_hosts or config.load_balance or most > needs.slots
        )
        self._standing: Standing | None = None

    def _bound_hosts(self) -> None:
        """What is asked for on each host bounds the job's hosts, by the queue's `max` and by every total of it."""
        needs, config, shape = self.needs, self.queue.config, self.shapes[0]
        on_each = {"gpus": needs.gpus, "mem": needs.mem_per_host or 0}
        self.host_caps = [(cap, each) for cap in shape.caps if (each := on_each.get(cap.pool[0]))]
        bounds = [host_bounds(needs)[1]] if isinstance(shape.rule, Tasks) else []
        for what, each in on_each.items():
            if each and (most := getattr(config.max, what)) is not None:
                bounds.append(max(most // each, min(smallest_shape(needs, it.rule)[1] for it in self.shapes)))
        self.most_hosts = min(bounds, default=None)

    def _shape(self, compiled: CompiledConfig, limits: list[Limit], pe: str | None) -> Shape:
        needs, environment = self.needs, compiled.config.pes[pe] if pe else None
        rule = rule_of(needs, environment)
        least, hosts = smallest_shape(needs, rule)
        caps = caps_of(limits, needs, hosts)
        for name, count in needs.use:
            if resource := compiled.config.resources.get(name):
                caps.append(
                    Cap(("resource", name), resource.count, f"resources.{name}.count", "number", count)
                )
        if pe is None or environment is None:
            return Shape(None, rule, tuple(caps), least, least)
        caps.append(Cap(("pe", pe), environment.slots, f"pes.{pe}.slots", "number", per_slot=1))
        each = rule if isinstance(rule, int) else 1
        most = max(least, min(self.most_slots, environment.slots) // each * each)
        named: dict[str | int, int] = {"min": least, "max": most, "avg": (least + most) // 2}
        urgency = named.get(environment.urgency_slots) or int(environment.urgency_slots)
        return Shape(pe, rule, tuple(caps), least, min(max(urgency, least), most))

    def host_count(self) -> int:
        return len(self.picks or self.queue.hosts)

    def has_few_hosts(self) -> bool:
        return self.host_count() <= work.FEW_HOSTS

    def add(self, job: Job, ticket: int) -> None:
        record = job.record
        job.ticket, self._standing = ticket, None
        # An element that has been put back goes before those that have never started.
        index = math.inf if record.index is None else record.index
        heapq.heappush(self._waiting, (-record.priority, record.number, index, ticket, job))
        self.size += 1

    def remove(self, job: Job) -> None:
        job.ticket, self._standing = 0, None
        self.size -= 1
        if len(self._waiting) > 2 * self.size + 64:
            self._waiting = [entry for entry in self._waiting if entry[4].ticket == entry[3]]
            heapq.heapify(self._waiting)

    def first(self) -> Job:
        while (entry := self._waiting[0])[4].ticket != entry[3]:
            heapq.heappop(self._waiting)
        return entry[4]

    def standing(self) -> Standing:
        if self._standing is None:
            job, shape = self.first(), self.shapes[0]
            index = math.inf if job.record.index is None else job.record.index
            self._standing = (-job.record.priority, (shape.least - shape.urgency, job.record.number, index))
        return self._standing
