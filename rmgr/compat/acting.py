"""What bkill, qdel, qsig and their kin do to a job, whatever they call it."""

from __future__ import annotations

from rmgr.client.messages import path_of
from rmgr.compat.listing import find_job
from rmgr.model.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection

FINISHED, MISSING = "finished", "not_found"
_HUP, _INT, _KILL, _TERM, _CONT, _STOP = 1, 2, 9, 15, 18, 19


def act_on(
    connection: Connection, ids: Iterable[str], action: str, signal: str | None = None
) -> Iterator[tuple[str, Json, Refusal | None]]:
    """Each id, the job as it was before, and why nothing was done, if so. An outage is raised.

    `action` is a route, `signal`, `requeue_failed`, or `continue`, which lifts both a hold and a suspend.
    """
    number = None
    if signal is not None:
        from rmgr.model.units import parse_signal

        number = parse_signal(signal)
        # A stop behind the agent's back would leave the job reported as running.
        action = {_KILL: "kill", _STOP: "suspend", _CONT: "resume"}.get(number, "signal")
    for job_id in dict.fromkeys(ids):
        job = find_job(connection, job_id)
        problem = None
        try:
            if job is None:
                problem = Refusal(MISSING, "there is no such job")
            elif job["finished"] and not action.startswith("requeue"):
                problem = Refusal(FINISHED, "it has already finished")
            else:
                _act(connection, job, action, number)
        except Refusal as refusal:
            if refusal.status == 503:
                raise
            problem = refusal
        yield job_id, job or {}, problem


def _act(connection: Connection, job: Json, action: str, number: int | None) -> None:
    path = path_of("jobs", job["id"]) + "/"
    if action == "signal":
        # Tools send these to end a job, whether or not it has started.
        ends_it = number in (_HUP, _INT, _TERM) and job["state"] == "pending"
        connection.post(path + "kill", {"signal": None if ends_it else number})
    elif action == "continue":
        connection.post(path + "resume")
        if job["held"] or job["counts"]:
            connection.post(path + "release")
    elif action.startswith("requeue"):
        # To ask for a requeue by hand is to say that the job may start twice.
        if (
            action == "requeue"
            and job["started_at"]
            and not (job["finished"] or job["request"]["rerunnable"])
        ):
            connection.change("PATCH", path.rstrip("/"), {"rerunnable": True})
        connection.post(path + "requeue", {"failed": action == "requeue_failed"})
    else:
        connection.post(path + action, {} if action == "kill" else None)
