"""Submit commands that stay: until the job has ended, or with its input and output."""

from __future__ import annotations

import sys

from rmgr.cli.run import Session, window_size
from rmgr.cli.wait import exit_status, first_failure, ride_out_restarts
from rmgr.client.messages import path_of
from rmgr.model.limits import MAX_WAIT_SECONDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection


def wait_for(connection: Connection, job: Json, announce: Callable[[], None]) -> int:
    """The job's exit status. Once the user has been told of the job, Ctrl-C kills it."""
    path = path_of("jobs", job["id"])
    ride_out_restarts(connection)
    try:
        announce()
        sys.stdout.flush()
        while not job["finished"]:
            job = connection.get(path, wait=MAX_WAIT_SECONDS)
    except KeyboardInterrupt:
        connection.post(path + "/kill", {})
        raise
    return 0 if job["state"] == "done" else exit_status(first_failure(connection, job))


class Attached(Session):
    """`rmgr run`, with a dialect's words at the submission and at the start."""

    def __init__(
        self,
        connection: Connection,
        request: Json,
        terminal: bool,
        submitted: Callable[[Json], None],
        started: Callable[[Json], None],
    ) -> None:
        size = window_size() if terminal else None
        super().__init__(connection, request | {"attach": True, "terminal": size})
        self._submitted: Callable[[Json], None] | None = submitted
        self._started = started

    def _await_start(self, job: Json, path: str) -> Json:
        if self._submitted:
            self._submitted(job)
            self._submitted = None
        job = super()._await_start(job, path)
        if job["started_at"]:
            self._started(job)
        return job
