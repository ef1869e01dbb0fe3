"""What the two clients share: their arguments and their methods."""

from __future__ import annotations

from abc import ABC, abstractmethod

from rmgr.client.discovery import Endpoint, discover
from rmgr.client.retry import RETRY_SECONDS
from rmgr.client.routes import HostRoutes, JobRoutes, SiteRoutes
from rmgr.client.sharing import SharingRoutes
from rmgr.client.stepping import StepRoutes


class BaseClient(HostRoutes, JobRoutes, SharingRoutes, SiteRoutes, StepRoutes, ABC):
    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca: str | None = None,
        directory: str | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self._prepare(discover(url, token, ca, directory), retry_seconds)

    @abstractmethod
    def _prepare(self, endpoints: list[Endpoint], retry_seconds: float) -> None: ...
