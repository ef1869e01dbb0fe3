"""Making and ending reservations, and moving jobs out of their way. Each round looks at the wall clock."""

from __future__ import annotations

from operator import attrgetter

from rmgr.core.jobs import attempts
from rmgr.core.ops import access
from rmgr.core.ops.access import Caller
from rmgr.core.scheduler import calendar
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.state.reservations import Reservation
from rmgr.model.clock import format_instant
from rmgr.model.confignames import check_name, check_user
from rmgr.model.errors import Refusal, invalid, nearest, quoted
from rmgr.model.hostnames import fold_names
from rmgr.model.reasons import Reason
from rmgr.model.records import Ending, ReservationRecord
from rmgr.model.requests import ReservationRequest
from rmgr.model.units import MAX_SECONDS

MAX_RESERVATIONS = 1000
# A start this far back was meant as "now". An earlier one has the wrong day or year.
_LATE_SECONDS = 86400.0
# Once it is on, a job is rarely new in its way: only if it has been made rerunnable, say.
_ROUNDS_BETWEEN_LOOKS = 10
_HOSTS_NAMED = 64


def find(state: State, name: str) -> Reservation:
    if name not in state.reservations:
        raise Refusal(
            "not_found", f"there is no reservation {quoted(name)}{nearest(name, state.reservations)}"
        )
    return state.reservations[name]


def hosts_of(state: State, reservation: Reservation) -> list[Host]:
    return [host for name in reservation.record.hosts if (host := state.hosts.exactly(name))]


def reserve(state: State, caller: Caller, request: ReservationRequest) -> str:
    access.require(caller, "reserve hosts", "operator")
    _check_names(state, request)
    begins, ends = _span(state, request)
    hosts = state.hosts.select(state.compiled.selector(request.hosts))
    for other in state.reservations.values():
        overlaps = other.begins < ends and begins < other.ends
        if overlaps and (shared := [host.name for host in hosts if host.name.lower() in other.host_names]):
            raise Refusal(
                "conflict",
                f"it would overlap reservation {other.name}, which has {fold_names(shared[:_HOSTS_NAMED])} from "
                f"{format_instant(other.begins)} until {format_instant(other.ends)}",
            )
    names, users, projects = (host.name for host in hosts), request.users, request.projects
    record = ReservationRecord(
        request.name, tuple(names), begins, ends, caller.user, tuple(users), tuple(projects), request.reason
    )
    reservation = state.reservations[record.name] = Reservation(record)
    state.effects.records["reservation", record.name] = record
    _changed(state, reservation)
    span = f"from {format_instant(begins)} until {format_instant(ends)}"
    state.emit("reservation.made", record.name, f"{reservation.purpose()}, {span}")
    _follow(state, reservation, at_once=True)
    return record.name


def _check_names(state: State, request: ReservationRequest) -> None:
    check_name(request.name)
    if request.name in state.reservations:
        raise Refusal("conflict", f"there is already a reservation {request.name}")
    if len(state.reservations) >= MAX_RESERVATIONS:
        raise Refusal("over_limit", f"there are {MAX_RESERVATIONS} reservations, which is the limit")
    if request.maintenance == bool(request.users or request.projects):
        raise invalid("a reservation is either for users and projects, or for maintenance")
    for user in request.users:
        check_user(user)
    known = state.compiled.config.projects
    for name in request.projects:
        if name not in known:
            raise Refusal("not_found", f"there is no project {quoted(name)}{nearest(name, known)}")


def _span(state: State, request: ReservationRequest) -> tuple[float, float]:
    wall = state.now.wall
    begins = request.begins_at.timestamp() if request.begins_at else wall
    if (request.seconds is None) == (request.ends_at is None):
        raise invalid("give either how long the reservation lasts, or when it ends")
    ends = request.ends_at.timestamp() if request.ends_at else begins + (request.seconds or 0.0)
    if ends <= begins:
        raise invalid("the reservation would end before it begins")
    if ends <= wall or begins < wall - _LATE_SECONDS:
        raise invalid(f"the reservation would have begun in the past, at {format_instant(max(begins, 0.0))}")
    if ends > wall + MAX_SECONDS:
        raise invalid("the reservation ends too far ahead")
    return max(begins, wall), ends


def unreserve(state: State, caller: Caller, name: str) -> None:
    access.require(caller, "end reservations", "operator")
    _end(state, find(state, name), "before its time")


def _end(state: State, reservation: Reservation, why: str) -> None:
    del state.reservations[reservation.name]
    state.effects.records["reservation", reservation.name] = None
    _changed(state, reservation)
    state.emit("reservation.ended", reservation.name, why)


def mark(state: State, host: Host) -> None:
    name = host.name.lower()
    own = (it for it in state.reservations.values() if name in it.host_names)
    host.reservations = tuple(sorted(own, key=attrgetter("begins")))


def _changed(state: State, reservation: Reservation) -> None:
    for host in hosts_of(state, reservation):
        others = [it for it in host.reservations if it is not reservation]
        own = [reservation] if reservation.name in state.reservations else []
        host.reservations = tuple(sorted(others + own, key=attrgetter("begins")))
    state.changes.forget_all()


def run_round(state: State) -> None:
    for reservation in list(state.reservations.values()):
        _follow(state, reservation, at_once=False)


def _follow(state: State, reservation: Reservation, at_once: bool) -> None:
    wall, record = state.now.wall, reservation.record
    if wall >= reservation.ends:
        _end(state, reservation, "its time is over")
        return
    if wall >= reservation.begins and not record.begun:
        record.begun = at_once = True
        state.effects.records["reservation", record.name] = record
        state.changes.forget_all()
        staying = [
            job.id
            for job in in_the_way(state, reservation)
            if calendar.moves_at(state, job, reservation) is None
        ]
        text = f"; still in its way: job {', '.join(staying[:_HOSTS_NAMED])}" if staying else ""
        state.emit("reservation.begun", record.name, reservation.purpose() + text)
    is_due = (
        state.round % _ROUNDS_BETWEEN_LOOKS == 0
        if record.begun
        else wall >= calendar.first_move(state, reservation)
    )
    if at_once or is_due:
        for host in hosts_of(state, reservation):
            if host.jobs:
                state.defer(_make_way, host)


def _make_way(state: State, host: Host) -> None:
    for reservation in host.reservations:
        for job in list(host.jobs.values()):
            at = None if job.record.ending else calendar.moves_at(state, job, reservation)
            if at is not None and at <= state.now.wall and calendar.is_in_the_way(state, job, reservation):
                attempts.end(state, job, Ending(Reason("made_way", host.name, reservation.name), "requeue"))


def in_the_way(state: State, reservation: Reservation) -> list[Job]:
    jobs = dict.fromkeys(job for host in hosts_of(state, reservation) for job in host.jobs.values())
    return [job for job in jobs if calendar.is_in_the_way(state, job, reservation)]
