"""What reservations allow a job.

Until one begins, its hosts take only jobs that will have left by then: at their time limit, or by being moved. While
it is on, they take only the jobs that it admits. A job that names it runs nowhere else, and at no earlier time.
"""

from __future__ import annotations

import math

from rmgr.core.state.classes import JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.state.leaving import Leaving
from rmgr.core.state.reservations import Reservation
from rmgr.model.clock import format_instant
from rmgr.model.reasons import Reason
from rmgr.model.units import format_duration


def _admits(state: State, reservation: Reservation, klass: JobClass) -> bool:
    groups = state.groups.get(klass.user, ())
    return reservation.admits(klass.user, groups, klass.key.project, klass.needs.reservation)


def named_by(state: State, klass: JobClass) -> Reservation | None:
    """Once its reservation is over, a job waits like any other."""
    reservation = state.reservations.get(klass.needs.reservation or "")
    return reservation if reservation and _admits(state, reservation, klass) else None


def _ends_by(klass: JobClass, start: float, wall: float) -> bool:
    return start + (klass.needs.time or math.inf) + klass.key.leaving.past_limit(klass.queue.config) <= wall


def _time_to_move(state: State, leaving: Leaving, queue: str) -> float:
    # Evictions are ordered once in a round.
    return leaving.to_move(state.queues[queue].config) + state.compiled.cluster.exchange_interval


def bars(state: State, reservation: Reservation, klass: JobClass, wall: float) -> bool:
    """Whether it keeps a job of the class from starting on its hosts at that time."""
    if wall >= reservation.ends:
        return False
    if wall >= reservation.begins:
        return not _admits(state, reservation, klass)
    leaving = klass.key.leaving
    if _ends_by(klass, wall, reservation.begins):
        return False
    if leaving.movable and wall + _time_to_move(state, leaving, klass.queue.name) < reservation.begins:
        return False
    # A weekly class has a reservation for each week, and the next does not keep it out of this one.
    own = named_by(state, klass)
    return not (own and own is not reservation and _admits(state, reservation, klass))


def obstacle(state: State, klass: JobClass, host: Host) -> Reason | None:
    wall = state.now.wall
    if (own := named_by(state, klass)) and own not in host.reservations:
        return Reason("host_not_reserved", host.name, own.name)
    for reservation in host.reservations:
        if bars(state, reservation, klass, wall):
            if reservation.is_on(wall):
                return reservation.reason(host.name)
            left = reservation.begins - wall - klass.key.leaving.past_limit(klass.queue.config)
            ways = [f"a --time of at most {format_duration(left // 60 * 60 or left // 1)}"] * (left >= 1)
            ways += ["--rerunnable"] * (not klass.key.leaving.movable and left > 60)
            ways += [f"--reservation {reservation.name}"] * _admits(state, reservation, klass) * (not ways)
            note = f"{' or '.join(ways)} would let it start there" if ways else None
            begins = format_instant(reservation.begins)
            return Reason("host_reserved_soon", host.name, reservation.name, detail=begins, note=note)
    return None


def would_move(state: State, klass: JobClass, host: Host) -> bool:
    """A job that started there now might have to be moved."""
    wall = state.now.wall
    return any(
        wall < it.begins and not _ends_by(klass, wall, it.begins) and not _admits(state, it, klass)
        for it in host.reservations
    )


def is_in_the_way(state: State, job: Job, reservation: Reservation, later: float = 0.0) -> bool:
    """Of a job on one of its hosts, if it ends so much later. One that is suspended may never reach its time limit."""
    record = job.record
    if reservation.admits(
        record.user, state.groups.get(record.user, ()), record.project, record.needs.reservation
    ):
        return False
    if job.timeline_key is None or reservation.begins <= state.now.wall:
        return True
    past_limit = Leaving.of(record).past_limit(state.queues[record.queue].config)
    return state.now.to_wall(job.timeline_key[0]) + later + past_limit > reservation.begins


def moves_at(state: State, job: Job, reservation: Reservation) -> float | None:
    """When a job that is in its way is evicted, if it can be."""
    record = job.record
    if not record.rerunnable or record.urgent_by:
        return None
    return reservation.begins - _time_to_move(state, Leaving.of(record), record.queue)


def first_move(state: State, reservation: Reservation) -> float:
    """No job is evicted for it sooner."""
    slowest = Leaving(movable=True, grace=math.inf, warn=None, saves=True)
    return reservation.begins - max(_time_to_move(state, slowest, queue) for queue in state.queues)
