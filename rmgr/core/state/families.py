"""Classes that differ only in time and memory. Where one finds no room, neither does one that asks for more."""

from __future__ import annotations

from bisect import bisect_left

from msgspec.structs import replace

from rmgr.core.state.classes import ClassKey, JobClass


def _stands_alone(klass: JobClass) -> bool:
    """A site's function, or the hosts that it avoids, may favour a larger request or another user's."""
    return klass.is_hooked or bool(klass.key.troubled)


def family_key(klass: JobClass) -> ClassKey:
    if _stands_alone(klass):
        return klass.key
    needs = klass.needs
    # A bound on its hosts may favour the larger too, where those that come first have little memory.
    if klass.most_hosts is not None and not klass.on_one_host:
        return klass.key._replace(needs=replace(needs, time=None))
    forms = {name: 1 for name in ("mem", "mem_per_host", "mem_per_slot") if getattr(needs, name)}
    return klass.key._replace(needs=replace(needs, time=None, mem_limit=None, **forms))


class Family:
    __slots__ = ("_by_mem", "_by_time", "key", "of_anyone")

    def __init__(self, key: ClassKey, first: JobClass) -> None:
        self.key = key
        # What it has in common with the like families of other users.
        self.of_anyone = key if _stands_alone(first) else key._replace(user="", project=None)
        self._by_time: list[tuple[float, float, int, JobClass]] = []
        self._by_mem: list[tuple[float, float, int, JobClass]] = []

    def __bool__(self) -> bool:
        return bool(self._by_time)

    def count(self, klass: JobClass, is_in: bool) -> None:
        time, mem = klass.demand
        for members, one, other in ((self._by_time, time, mem), (self._by_mem, mem, time)):
            at = bisect_left(members, (one, other, id(klass)))
            if is_in:
                members.insert(at, (one, other, id(klass), klass))
            else:
                del members[at]

    def smallest(self) -> tuple[JobClass, JobClass]:
        """By time, and by memory."""
        return self._by_time[0][3], self._by_mem[0][3]

    def least(self) -> tuple[float, float]:
        """The time and the memory of those two."""
        return self._by_time[0][0], self._by_mem[0][0]
