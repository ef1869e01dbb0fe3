"""The host table."""

from __future__ import annotations

from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Literal

from rmgr.core.state.config import Profile
from rmgr.core.state.job import Job
from rmgr.core.state.reservations import Reservation
from rmgr.core.state.unseen import Unseen
from rmgr.model.errors import Refusal, nearest, quoted
from rmgr.model.hostnames import Selector, natural_key, short_name
from rmgr.model.reasons import Reason
from rmgr.model.records import Card, HostRecord, Machine, Part
from rmgr.model.views import HostStatus
from rmgr.policy.controlled import ControlledHost, refusal, timed_rules
from rmgr.policy.kept import kept_by_owners, kept_from_jobs
from rmgr.wire.messages import Report

Reach = Literal["live", "reconnecting", "unreach", "unavail"]
_NO_MACHINE = Machine(boot_id="", version="")
# For the many hosts that have no GPU.
NOTHING: Mapping[str, Any] = MappingProxyType({})
NONE_USED: frozenset[Any] = frozenset()
NO_RESOURCES: Counter[str] = Counter()
RANKS_PER_UNIT_OF_LOAD = 50
_WORST_RANK = 1000


def _cards(machine: Machine, configured: int | None) -> Mapping[str, Card]:
    """Where the agent finds none, a configured number of GPUs go by their positions."""
    described = {card.uuid: card for card in machine.cards}
    uuids = machine.gpus[:configured] if machine.gpus else map(str, range(configured or 0))
    return {uuid: described.get(uuid) or Card(uuid) for uuid in uuids} or NOTHING


def _one_copy(name: str, kept: str) -> str:
    """Most names are short and in lower case already."""
    return kept if name == kept else name


class Host:
    __slots__ = (
        "admits",
        "aliases",
        "cached",
        "calm",
        "cards",
        "clock",
        "controlled",
        "cpus",
        "cpus_used",
        "exclusive_job",
        "gpus",
        "gpus_used",
        "gpus_withheld",
        "heard_round",
        "jobs",
        "leases",
        "link",
        "link_phase",
        "lock_deadlines",
        "lost_at",
        "machine",
        "mem_total",
        "mem_used",
        "name",
        "ncpus",
        "objections",
        "overbooked",
        "overloaded",
        "parts",
        "physmem",
        "profile",
        "rank",
        "reach",
        "record",
        "reservations",
        "resources_used",
        "scratch_total",
        "scratch_used",
        "sequence",
        "session",
        "slots_total",
        "slots_used",
        "sort_key",
        "stale",
        "stopped",
        "strays",
        "told_busy",
        "unlinked_round",
        "unready",
        "unseen",
    )  # fmt: skip

    profile: Profile

    def __init__(self, record: HostRecord, round: int) -> None:
        self.record = record
        record.machine = record.machine and record.machine.shared()
        self.name = record.name
        self.sort_key = natural_key(record.name)
        self.aliases: tuple[str, ...] = (_one_copy(record.name.lower(), record.name),)
        self.controlled = ControlledHost(record.name)
        self.controlled.locks = record.locks
        self.lock_deadlines: dict[str, float] = {}

        self.reach: Reach = "unavail" if record.unavail else "reconnecting"
        # The control link's number, while there is one.
        self.link: int | None = None
        # Spreads the pings over the rounds.
        self.link_phase = 0
        # That of its last link, under whose key datagrams still count once the link has closed.
        self.session: int | None = None
        self.heard_round = self.unlinked_round = round
        self.lost_at: float | None = None
        self.sequence = 0
        self.clock = 0.0
        self.stale: tuple[str, ...] = ()
        self.unready: str | None = None
        self.overloaded = self.told_busy = False
        # Why its owners' rules let no job start, as of the last vector.
        self.objections: tuple[Reason, ...] = ()
        # What the last vector said about which queues may start jobs here.
        self.admits: object = None

        self.jobs: dict[str, Job] = {}
        self.parts: dict[str, Part] = {}
        # Of `jobs`, those that the system has suspended.
        self.stopped: dict[str, Job] = {}
        # After a restore: what its agent runs and the store does not have, until that has been adopted.
        self.strays: dict[str, Report] | None = None
        self.exclusive_job: str | None = None
        # A job may have booked what another still holds, which is being evicted for it.
        self.overbooked = False
        # Those that have not ended, the earliest first.
        self.reservations: tuple[Reservation, ...] = ()
        # How many of `jobs` have an `orphan_after`.
        self.leases = 0
        self.slots_used = self.mem_used = 0
        self.scratch_total = self.scratch_used = 0
        self.gpus_used: frozenset[str] = NONE_USED
        # Those that its agent says no job may be given, each with why.
        self.gpus_withheld: Mapping[str, str] = NOTHING
        self.cpus_used: frozenset[int] = NONE_USED
        # Shared until a job uses one.
        self.resources_used = NO_RESOURCES
        # The snapshots that its agent has said it has.
        self.cached: tuple[str, ...] = ()
        self.unseen = Unseen()
        self.rank: int | None = None

    def forget_admits(self) -> None:
        """Makes the next vector count as news for the scheduler, even if it says the same as the last.

        Call it when what the host would admit changes in a way that `liveness.follow_load` does not compare.
        """
        self.admits = None

    def fit_out(self, profile: Profile) -> None:
        """Takes its sizes and facts from the configuration, and else from its agent."""
        self.profile = profile
        self.forget_admits()
        # No rule had anything to say about its last load.
        self.calm = False
        self.machine = machine = self.record.machine or _NO_MACHINE
        settings = profile.settings

        def amount(fact: str) -> int:
            value = machine.facts.get(fact)
            return int(value) if isinstance(value, int | float) and 0 <= value < 2**62 else 0

        self.ncpus = amount("ncpus") or 1
        self.physmem = amount("physmem")
        self.slots_total = amount("ncpus") if settings.slots is None else settings.slots
        self.mem_total = self.physmem if settings.mem is None else settings.mem
        # All of its GPUs; and those of them, and of its CPUs, that jobs may have.
        self.cards = _cards(machine, settings.gpus)
        self.gpus, self.cpus = self.cards, machine.cpus
        self._keep_from_jobs()
        self.controlled.owner_rules = timed_rules(self.record.owner_rules, self.ncpus)
        self.objections = ()
        self.controlled.facts = {
            **machine.facts,
            **dict.fromkeys(settings.labels, True),
            **settings.facts,
            "name": self.name,
            "ngpus": len(self.cards),
        }
        for id, on_host in self.controlled.jobs.items():
            on_host.rules = profile.rules[self.jobs[id].record.queue]

    def _keep_from_jobs(self) -> None:
        settings, rules = self.profile.settings, self.record.owner_rules
        owners = kept_by_owners(rules)
        # A site that says how much memory jobs may book has allowed for a reserve itself.
        if "reserve" in self.machine.features and (settings.mem is None or settings.keep_mem or owners.mem):
            self.mem_total = min(
                self.mem_total, self.physmem - kept_from_jobs(settings, rules, self.physmem).mem
            )
        if owners.cpus:
            self.cpus = self.cpus[owners.cpus :]
            slots_per_cpu = max(1.0, self.slots_total / self.ncpus)
            self.slots_total = min(self.slots_total, int(max(0, self.ncpus - owners.cpus) * slots_per_cpu))
        if owners.gpus:
            self.gpus = dict(islice(self.cards.items(), owners.gpus, None))

    def keeper_of(self, rule: Literal["keep_cpus", "keep_mem", "keep_gpus"]) -> str | None:
        """The owner who keeps the most of that from jobs."""
        rules = [each for each in self.record.owner_rules if getattr(each, rule)]
        return max(rules, key=attrgetter(rule)).by if rules else None

    @property
    def in_reach(self) -> bool:
        """The reported states of its jobs can be relied on."""
        return self.reach in ("live", "reconnecting")

    def load_average(self) -> float:
        """Runnable processes over the last minute, as `ideal_load` and `max_load` count them."""
        return self.controlled.load.get("r1m", 0.0) * self.ncpus

    def projected_load(self, mono: float) -> float:
        return self.load_average() + self.unseen.in_1m(mono)

    def reach_obstacle(self) -> Reason | None:
        if not self.in_reach:
            return Reason(f"host_{self.reach}", self.name)
        if self.link is None or self.strays:
            return Reason("host_reconnecting", self.name)
        return Reason("host_unready", self.name, detail=self.unready) if self.unready else None

    def obstacles(self) -> Iterator[Reason]:
        """Why it takes no job of any queue."""
        if unreached := self.reach_obstacle():
            yield unreached
        for lock in self.record.locks:
            yield Reason("hard_lock" if lock.hard else "host_lock", self.name, by=lock.by, detail=lock.reason)
        if closed := self.record.closed:
            yield Reason("host_closed", self.name, by=closed.by, detail=closed.reason)
        yield from self.objections
        if self.overloaded:
            yield Reason("host_max_load", self.name, "r1m", self.load_average(), self.profile.ideal_load)

    def takes_jobs(self) -> bool:
        record = self.record
        return self.link is not None and not (
            record.locks or record.closed or self.unready or self.overloaded or self.strays or self.objections
        )

    def is_held_back(self) -> bool:
        return bool(self.overloaded or self.unready or self.objections)

    def refusals(self, wall: float) -> list[Reason]:
        """Why load or a window keeps jobs away: the host's own settings, or else those of all its queues."""
        if self.calm or self.reach != "live":
            return []
        profile = self.profile
        if profile.own_rules.can_refuse and (own := refusal(self.controlled, profile.own_rules, wall)):
            return [own]
        if len(profile.refusing_rules) < len(profile.queues):
            return []
        found = []
        for rules in profile.refusing_rules:
            if not (reason := refusal(self.controlled, rules, wall)):
                return []
            found.append(reason)
        return list(dict.fromkeys(found))

    def reservation_at(self, wall: float) -> Reservation | None:
        return next((it for it in self.reservations if it.is_on(wall)), None)

    def status(self, wall: float) -> HostStatus:
        if self.reach == "unavail" or self.record.machine is None:
            return "unavail"
        if self.reach == "unreach":
            return "unreach"
        if self.record.locks:
            return "locked"
        if self.record.closed:
            return "closed"
        if self.reservations and self.reservation_at(wall):
            return "reserved"
        return "busy" if self.is_held_back() or self.refusals(wall) else "ok"


class HostTable:
    """Hosts by name. A name means the host called exactly that, or else the one whose first label it is."""

    def __init__(self) -> None:
        self._by_name: dict[str, Host] = {}
        self._by_short_name: dict[str, list[Host]] = {}
        self._ordered: list[Host] = []
        # A copy, which never changes, so that a listing can keep it between turns.
        self._sorted: list[Host] | None = None
        # Those who have had a host that runs only their jobs.
        self.sole_users: set[str] = set()

    def __len__(self) -> int:
        return len(self._by_name)

    def __iter__(self) -> Iterator[Host]:
        return iter(self._by_name.values())

    def __getitem__(self, name: str) -> Host:
        return self._by_name[name.lower()]

    def exactly(self, name: str) -> Host | None:
        return self._by_name.get(name.lower())

    def fit_out(self, host: Host, profile: Profile) -> None:
        host.fit_out(profile)
        if host.machine.only_user:
            self.sole_users.add(host.machine.only_user)

    def in_order(self) -> list[Host]:
        if self._sorted is None:
            self._sorted = list(self._ordered)
        return self._sorted

    def namesakes(self, name: str) -> list[Host]:
        return self._by_short_name.get(short_name(name), [])

    def add(self, host: Host) -> None:
        self._by_name[host.aliases[0]] = host
        insort(self._ordered, host, key=lambda each: each.sort_key)
        self._by_short_name.setdefault(_one_copy(short_name(host.name), host.aliases[0]), []).append(host)
        self._renamed(host.name)

    def remove(self, host: Host) -> None:
        del self._by_name[host.name.lower()]
        self._ordered.remove(host)
        self.namesakes(host.name).remove(host)
        self._renamed(host.name)

    def _renamed(self, name: str) -> None:
        self._sorted = None
        namesakes = self.namesakes(name)
        for host in namesakes:
            short = (short_name(name),) if len(namesakes) == 1 else ()
            host.aliases = tuple(dict.fromkeys((host.aliases[0], *short)))

    def look_up(self, name: str) -> Host | None:
        if host := self.exactly(name):
            return host
        matches = self._by_short_name.get(name.lower(), [])
        if len(matches) > 1:
            raise Refusal("invalid", f"{name} could mean {' or '.join(sorted(h.name for h in matches))}")
        return matches[0] if matches else None

    def find(self, name: str) -> Host:
        if host := self.look_up(name):
            return host
        similar = self.namesakes(name) or (self if len(self) <= 1000 else ())
        hint = f"; did you mean {self.namesakes(name)[0].name!r}?" if self.namesakes(name) else ""
        raise Refusal(
            "not_found", f"there is no host {quoted(name)}{hint or nearest(name, (h.name for h in similar))}"
        )

    def check_left_out(self, selector: Selector) -> None:
        """A misspelt name would leave in the very host that was to be spared."""
        if selector.left_out and "@" not in selector.left_out.text:
            for name in selector.left_out.names:
                self.find(name)

    def select(self, selector: Selector) -> list[Host]:
        """A name that is spelt out must exist; a group or a glob stands for those of its hosts that do."""
        find = self.look_up if "@" in selector.text.replace("!@", "") else self.find
        hosts = [host for name in selector.names if (host := find(name)) and selector.matches(host.aliases)]
        self.check_left_out(selector)
        if selector.globs:
            hosts += [host for host in self.in_order() if selector.matches(host.aliases)]
        if not hosts:
            raise Refusal("not_found", f"no host that has joined matches {quoted(selector.text)}")
        return list(dict.fromkeys(hosts))


class OpenHosts:
    """The hosts that take jobs and have a free slot, least loaded first."""

    def __init__(self) -> None:
        # Hosts leave from the front, and a plain dict would step over all that have left to find the first.
        self._by_rank: dict[int, OrderedDict[Host, None]] = {}
        self._ranks: list[int] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Host]:
        return chain.from_iterable(map(self._by_rank.__getitem__, self._ranks))

    def update(self, host: Host, mono: float) -> None:
        rank = None
        if host.slots_used < host.slots_total and host.takes_jobs():
            load = host.controlled.load
            unseen = host.unseen.in_both(mono) / host.ncpus
            per_cpu = (load.get("r15s", 0.0) + load.get("r1m", 0.0) + unseen) / 2
            # Slots count a little, so that jobs which use no CPU are spread too.
            worth = (per_cpu + host.slots_used / host.slots_total / 4) * RANKS_PER_UNIT_OF_LOAD
            rank = _WORST_RANK if worth > _WORST_RANK else int(worth) if worth > 0 else 0
        if rank == host.rank:
            return
        if host.rank is not None:
            peers = self._by_rank[host.rank]
            del peers[host]
            self._count -= 1
            if not peers:
                del self._by_rank[host.rank]
                self._ranks.remove(host.rank)
        if rank is not None:
            if rank not in self._by_rank:
                self._by_rank[rank] = OrderedDict()
                insort(self._ranks, rank)
            self._by_rank[rank][host] = None
            self._count += 1
        host.rank = rank
