"""The routes for limits, projects and reservations."""

from __future__ import annotations

from rmgr.client.messages import path_of
from rmgr.client.steps import Steps, fetch, fetch_all, route
from rmgr.model import views
from rmgr.model.requests import ReservationRequest


class SharingRoutes:
    @route
    def limits(self, *, user: str | None = None, project: str | None = None) -> Steps[list[views.Limit]]:
        """With neither, those that bear on your own jobs."""
        return fetch_all(views.Page[views.Limit], "/v1/limits", user=user, project=project)

    @route
    def projects(self) -> Steps[list[views.Project]]:
        return fetch_all(views.Page[views.Project], "/v1/projects")

    @route
    def reservations(self) -> Steps[list[views.Reservation]]:
        return fetch_all(views.Page[views.Reservation], "/v1/reservations")

    @route
    def reservation(self, name: str) -> Steps[views.Reservation]:
        return fetch(views.Reservation, "GET", path_of("reservations", name))

    @route
    def reserve(self, request: ReservationRequest) -> Steps[views.Reservation]:
        return fetch(views.Reservation, "POST", "/v1/reservations", request)

    @route
    def unreserve(self, name: str) -> Steps[views.Reservation]:
        return fetch(views.Reservation, "DELETE", path_of("reservations", name))
