"""Whole hosts, set aside for a span of the wall clock."""

from __future__ import annotations

from collections.abc import Collection

from rmgr.model.clock import format_instant
from rmgr.model.reasons import Reason
from rmgr.model.records import ReservationRecord
from rmgr.model.users import is_listed


class Reservation:
    __slots__ = ("begins", "ends", "host_names", "name", "record")

    def __init__(self, record: ReservationRecord) -> None:
        self.record = record
        self.name, self.begins, self.ends = record.name, record.begins, record.ends
        # By name, so that a host which is removed and joins again is still in it.
        self.host_names = frozenset(name.lower() for name in record.hosts)

    @property
    def is_maintenance(self) -> bool:
        return not (self.record.users or self.record.projects)

    def is_on(self, wall: float) -> bool:
        return self.begins <= wall < self.ends

    def admits(self, user: str, groups: Collection[str], project: str | None, named: str | None) -> bool:
        """`named` is the reservation that the job asks for. Whoever does the maintenance may try the hosts so."""
        record = self.record
        if self.is_maintenance:
            return named == self.name and user == record.by
        return project in record.projects or is_listed(user, groups, record.users)

    def purpose(self) -> str:
        names = [*self.record.users, *(f"project {name}" for name in self.record.projects)]
        return f"for {', '.join(names) or 'maintenance'}"

    def reason(self, host: str) -> Reason:
        """Why the host takes no other job while it is on."""
        detail = f"{self.purpose()}, until {format_instant(self.ends)}"
        return Reason("host_reserved", host, self.name, detail=detail, note=self.record.reason)
