"""Ends an attached job, or a step, whose command was killed outright, and so could not do that itself.

A shell in a session of its own waits for the end of a pipe. Unless it was told that all is well, it then runs
this module.
"""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress

from rmgr.client.discovery import local_endpoints
from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.outage import OUTAGE_SECONDS
from rmgr.model.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.frontend.draft import Draft

# In the background, so that it is no descendant for whoever kills a whole tree of processes.
_SHELL = """exec 3<&0
{ while IFS= read -r line; do told=$line; done <&3; [ "$told" = over ] || exec "$@" "$told"; } &"""
_NOTE = "attached_by"
_LATEST_JOBS = 1000


class Watchdog:
    def __init__(self) -> None:
        self._mark = os.urandom(8).hex()
        reader, self._pipe = os.pipe()
        command = ["/bin/sh", "-c", _SHELL, "watchdog", sys.executable, "-P", "-m", __name__, self._mark]
        # It must not keep open a pipe whose end the command's caller waits for.
        quiet, env = subprocess.DEVNULL, os.environ | {"told": ""}
        # Not posix_spawn, which cannot start a session on conda's Python.
        subprocess.run(command, stdin=reader, stdout=quiet, stderr=quiet, env=env, start_new_session=True)
        os.close(reader)

    def mark(self, draft: Draft) -> None:
        """Adds a note by which the job can be found if the command is killed before it learns the job's id."""
        draft.notes = {**draft.notes, _NOTE: self._mark}

    def watch(self, connection: Connection, job: str) -> None:
        """A step is `JOB/NUMBER`."""
        self._tell(f"{job} {connection.masters.endpoints[0].directory or ''}")

    def dismiss(self) -> None:
        self._tell("over")
        os.close(self._pipe)

    def _tell(self, line: str) -> None:
        with suppress(BrokenPipeError):
            os.write(self._pipe, os.fsencode(line) + b"\n")


def _end_job(mark: str, told: str) -> None:
    job, _, directory = told.partition(" ")
    connection = Connection(local_endpoints(directory) if directory else None, OUTAGE_SECONDS)
    connection.masters.expected = True
    latest = () if job else connection.items("/v1/jobs", last=_LATEST_JOBS)
    job = next((each["id"] for each in latest if each["request"]["notes"].get(_NOTE) == mark), job)
    job, _, step = job.partition("/")
    if job:
        connection.post(path_of("jobs", job, *(("steps", step) if step else ()), "kill"), {})


if __name__ == "__main__":
    with suppress(Refusal):
        _end_job(*sys.argv[1:])
