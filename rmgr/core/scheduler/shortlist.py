"""For a class that may use many hosts: those that have room for it, so that no placement looks at them all.

Most jobs find room on the first few open hosts and need none. Otherwise all of the class's hosts are sifted
once, and from then on only those that improve. An entry may have filled up since; a host with room is never missing.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable
from itertools import islice
from operator import itemgetter

from rmgr.core import work
from rmgr.core.scheduler import preempt
from rmgr.core.scheduler.allocate import usable_slots
from rmgr.core.scheduler.fit import Free, capacity, load_room, obstacle
from rmgr.core.scheduler.place import possible_hosts, preference
from rmgr.core.state.classes import JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.work import Task, Work

_FIRST = itemgetter(0)


class Shortlist:
    def __init__(self, state: State, klass: JobClass) -> None:
        self._state, self._klass = state, klass
        # With the slots that each had for the class: free, or else once jobs there have lent theirs.
        self._free: dict[Host, int] = {}
        self._lending: dict[Host, int] = {}
        self._slots = 0
        self.sifting = Task(self._sift(list(possible_hosts(state, klass))))
        self._sifted_at_version = -1
        self.sifted_in_round = state.round

    def may_suffice(self) -> bool:
        return self._slots >= min(shape.least for shape in self._klass.shapes)

    def is_exact(self) -> bool:
        return self._sifted_at_version == self._state.changes.version

    def sift_again(self) -> None:
        self.sifting = Task(self._sift([*self._free, *self._lending]))

    def _sift(self, hosts: list[Host]) -> Work[None]:
        state, klass = self._state, self._klass
        ranked: list[tuple[tuple[float, ...], Host]] = []
        widest_first = klass.on_one_host and klass.most_slots > klass.needs.slots
        for host in hosts:
            if self.look_at(host) and host in self._free:
                slots = min(self._free[host], klass.most_slots) if widest_first else 0
                # A sort at the end could not be spread over turns.
                insort(ranked, ((-slots, *preference(state, klass, host)), host), key=_FIRST)
            yield
        self._free = {host: self._free[host] for _, host in ranked if host in self._free} | self._free
        self._sifted_at_version, self.sifted_in_round = state.changes.version, state.round

    def look_at(self, host: Host) -> bool:
        """Whether it has room."""
        state, klass = self._state, self._klass
        preempts = klass.queue.config.preempts
        free = lending = 0
        if (host.rank is not None or preempts) and not obstacle(state, klass, host):
            free = self._usable(host, capacity(klass, Free(host, klass), klass.on_one_host), 0)
            if preempts and (victims := preempt.victims_on(state, klass, host, preempts)):
                slots = preempt.capacity_with(klass, host, victims, klass.on_one_host)
                lending = self._usable(host, slots, preempt.slots_running(host, victims))
        self._slots += max(free, lending) - max(self._free.get(host, 0), self._lending.get(host, 0))
        for hosts, slots in ((self._free, free), (self._lending, lending)):
            if slots:
                hosts[host] = slots
            else:
                hosts.pop(host, None)
        return bool(free or lending)

    def drop_full(self, hosts: list[Host]) -> bool:
        """Whether any of them has no free room any more."""
        for host in hosts:
            self.look_at(host)
        return any(host not in self._free for host in hosts)

    def _usable(self, host: Host, slots: int, stopping: int) -> int:
        klass = self._klass
        if klass.queue.config.load_balance:
            slots = min(slots, load_room(self._state, host, ideal=False, stopping=stopping))
        if klass.on_one_host:
            return slots if slots >= klass.needs.slots else 0
        return slots and max(usable_slots(shape.rule, slots) for shape in klass.shapes)

    def with_free_slots(self) -> Iterable[Host]:
        return self._free

    def for_preemption(self) -> list[Host]:
        most = self.window()
        return list(dict.fromkeys((*islice(self._free, most), *islice(self._lending, most))))

    def window(self) -> int:
        """How many of the best a placement looks at."""
        return work.FEW_HOSTS + (0 if self._klass.on_one_host else self._klass.most_slots)
