"""Finds room for a class's next job within a turn's allowance of looks at hosts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from rmgr.core import work
from rmgr.core.scheduler.allocate import Placement
from rmgr.core.scheduler.hold import BackfillHold
from rmgr.core.scheduler.memo import Memo
from rmgr.core.scheduler.place import open_hosts, place, place_by_preemption, possible_hosts, preference
from rmgr.core.scheduler.preempt import Victim
from rmgr.core.scheduler.shortlist import Shortlist
from rmgr.core.state.classes import JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.work import Task

T = TypeVar("T")
_LOOKS_PER_LENDING_HOST = 4


class OutOfLooks(Exception):
    """What has been learnt is kept, and the next turn carries on."""


class Finder:
    def __init__(self, state: State, memo: Memo) -> None:
        self.state, self.memo = state, memo
        self.looks = work.LOOKS_PER_TURN

    def complete(self, task: Task[T]) -> T:
        self.looks = task.advance(self.looks)
        if not task.done:
            raise OutOfLooks
        return task.result

    def free_room(self, klass: JobClass, holds: Sequence[BackfillHold] = ()) -> Placement | None:
        state, known = self.state, self.memo.of(klass)
        if klass.has_few_hosts() and not known.shortlist:
            return self._place(klass, open_hosts(state, klass), klass.host_count(), holds)
        if not known.shortlist:
            if found := self._on_the_first_few(klass, holds):
                return found
            known.shortlist = Shortlist(state, klass)
        return self._from_shortlist(klass, known.shortlist, holds)

    def borrowed_room(
        self, klass: JobClass, holds: Sequence[BackfillHold] = ()
    ) -> tuple[Placement | None, list[Victim]]:
        """After `free_room` has found none."""
        if not klass.queue.config.preempts:
            return None, []
        shortlist = self.memo.of(klass).shortlist
        hosts = shortlist.for_preemption() if shortlist else list(possible_hosts(self.state, klass))
        self.looks -= _LOOKS_PER_LENDING_HOST * len(hosts)
        return place_by_preemption(self.state, klass, hosts, holds)

    def note_placed(self, klass: JobClass, placement: Placement) -> None:
        if shortlist := self.memo.of(klass).shortlist:
            for host, _ in placement.layout:
                shortlist.look_at(host)

    def _place(
        self, klass: JobClass, hosts: Iterable[Host], count: int, holds: Sequence[BackfillHold]
    ) -> Placement | None:
        found = place(self.state, klass, hosts, holds)
        # One that succeeds has mostly looked no further than its own hosts.
        self.looks -= len(found.layout) if found and not klass.order else count
        return found

    def _on_the_first_few(self, klass: JobClass, holds: Sequence[BackfillHold]) -> Placement | None:
        """Only what a look at all hosts would come to as well."""
        if klass.order or klass.picks or klass.is_hooked:
            return None
        hosts: Iterable[Host] = self.state.open_hosts
        if holds or klass.is_choosy or not klass.is_plain:
            hosts = self._best(klass, hosts, work.FEW_HOSTS, holds)
        else:
            hosts = islice(hosts, work.FEW_HOSTS)
        found = self._place(klass, hosts, work.FEW_HOSTS, holds)
        if not found or klass.is_plain:
            return found
        whole = len(found.layout) if found.shape.rule == "round_robin" else found.slots
        return found if whole == klass.most_slots and found.shape is klass.shapes[0] else None

    def _from_shortlist(
        self, klass: JobClass, shortlist: Shortlist, holds: Sequence[BackfillHold]
    ) -> Placement | None:
        if klass.order and shortlist.sifting.done and shortlist.sifted_in_round != self.state.round:
            shortlist.sift_again()
        while True:
            self.complete(shortlist.sifting)
            if not shortlist.may_suffice():
                return None
            hosts = self._best(klass, shortlist.with_free_slots(), shortlist.window(), holds)
            found = self._place(klass, hosts, len(hosts), holds)
            if found:
                return found
            # Where it is too long for its front to be all, a failure there proves nothing unless it is up to date.
            if not (holds or shortlist.is_exact()):
                shortlist.sift_again()
            # A hold refuses most of these, in every pass, so only the front is brought up to date. Jobs may also
            # have started there between the turns of a sifting.
            elif not shortlist.drop_full(self._front(shortlist.with_free_slots(), shortlist.window(), holds)):
                return None
            elif self.looks <= 0:
                raise OutOfLooks

    def _front(self, hosts: Iterable[Host], count: int, holds: Sequence[BackfillHold]) -> list[Host]:
        for hold in holds:
            self.looks -= len(hold.spare) // 32
            hosts = filter(hold.leaves_room_on, hosts)
        return list(islice(hosts, count))

    def _best(
        self, klass: JobClass, hosts: Iterable[Host], count: int, holds: Sequence[BackfillHold]
    ) -> list[Host]:
        """Skipping, copying and sorting a host each cost a fraction of a look."""
        some = [host for host in self._front(hosts, count, holds) if host.rank is not None]
        self.looks -= len(some) // 8
        if klass.is_choosy or klass.picks or klass.queue.config.load_balance:
            self.looks -= len(some) // 2
            some.sort(key=partial(preference, self.state, klass))
        return some
