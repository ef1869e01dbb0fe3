"""Routes for reservations."""

from __future__ import annotations

from operator import attrgetter

import msgspec

from rmgr.api.call import Call, Paging
from rmgr.api.jobviews import when
from rmgr.api.routing import Routes
from rmgr.core.ops import access, reservations
from rmgr.core.scheduler import calendar
from rmgr.core.state.reservations import Reservation
from rmgr.model import requests, views
from rmgr.model.clock import instant
from rmgr.model.limits import MAX_PAGE
from rmgr.model.views import Page

routes = Routes()


async def _in_the_way(call: Call, reservation: Reservation) -> list[views.JobInTheWay]:
    found: dict[str, views.JobInTheWay] = {}
    async for names in call.in_turns(reservation.record.hosts, cost=10):
        state = call.state
        for host in filter(None, map(state.hosts.exactly, names)):
            for id, job in host.jobs.items():
                if calendar.is_in_the_way(state, job, reservation):
                    at = calendar.moves_at(state, job, reservation)
                    shown = views.JobInTheWay(
                        id, job.record.name, job.record.user, [], when(at and max(at, state.now.wall))
                    )
                    found.setdefault(id, shown).hosts.append(host.name)
        if len(found) >= MAX_PAGE:
            break
    return list(found.values())[:MAX_PAGE]


def _view(call: Call, reservation: Reservation, in_the_way: list[views.JobInTheWay]) -> views.Reservation:
    record = reservation.record
    return views.Reservation(
        name=record.name,
        hosts=list(record.hosts),
        begins_at=instant(record.begins),
        ends_at=instant(record.ends),
        active=reservation.is_on(call.state.now.wall),
        users=list(record.users),
        projects=list(record.projects),
        maintenance=reservation.is_maintenance,
        by=record.by,
        reason=record.reason,
        in_the_way=in_the_way,
    )


@routes.add("GET", "/v1/reservations", dashboard=True)
async def list_reservations(call: Call, query: Paging) -> Page[views.Reservation]:
    """List the reservations that have not ended, the earliest first."""
    page = call.page_of(sorted(call.state.reservations.values(), key=attrgetter("begins", "name")), query)
    shown: Page[views.Reservation] = call.page([], page.next)
    shown.items = [_view(call, it, await _in_the_way(call, it)) for it in page.items]
    return shown


@routes.add("GET", "/v1/reservations/{name}")
async def get_reservation(call: Call, name: str) -> views.Reservation:
    """One reservation."""
    reservation = reservations.find(call.state, name)
    return _view(call, reservation, await _in_the_way(call, reservation))


@routes.add("POST", "/v1/reservations", status=201)
async def reserve(call: Call, body: requests.ReservationRequest) -> views.Reservation:
    """Reserve whole hosts for a span of time.

    For operators and admins.
    """
    return await get_reservation(
        call, call.once(lambda: call.term.apply(reservations.reserve, call.caller, body))
    )


@routes.add("DELETE", "/v1/reservations/{name}")
async def unreserve(call: Call, name: str) -> views.Reservation:
    """End a reservation, or call it off.

    For operators and admins.
    """

    def end() -> str:
        view = _view(call, reservations.find(call.state, name), [])
        call.term.apply(reservations.unreserve, call.caller, name)
        return msgspec.json.encode(view).decode()

    access.require(call.caller, "end reservations", "operator")
    return msgspec.json.decode(call.once(end), type=views.Reservation)
