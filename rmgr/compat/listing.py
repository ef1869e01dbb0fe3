"""Finding jobs, with an array as its elements, and the few states that every dialect has a word for."""

from __future__ import annotations

import os
import time

from rmgr.client.messages import path_of
from rmgr.model.errors import Refusal, invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection
    from rmgr.compat.invocation import Invocation

# Past this, an array's unstarted elements share a row, and a list of indices is refused.
MAX_ELEMENTS = 100_000
_NOT_RUN: Json = {
    "hosts": [],
    "counts": None,
    "attempt": 0,
    "started_at": None,
    "exit_code": None,
    "signal": None,
    **dict.fromkeys(("run_seconds", "suspended_seconds", "cpu_seconds", "peak_mem"), 0),
}


def find_job(connection: Connection, job_id: str) -> Json | None:
    """None only where the master says that there is no such job."""
    try:
        return connection.get(path_of("jobs", job_id))
    except Refusal as refusal:
        if refusal.code != "not_found":
            raise
        return None


def search(
    connection: Connection, users: Iterable[str | None], name: str | None = None, **query: object
) -> list[Json]:
    """Jobs and whole arrays, by id. A user of None is everyone; the name may hold * and ?."""
    jobs = [job for user in users for job in connection.items("/v1/jobs", user=user, name=name, **query)]
    if name:
        from fnmatch import fnmatchcase

        # The store's search may ignore letter case, and `qdel Run` must spare a job named run.
        jobs = [job for job in jobs if fnmatchcase(job["name"], name.replace("[", "[[]"))]
    return sorted(jobs, key=number_of)


def check_users(call: Invocation, users: Iterable[str | None]) -> None:
    """For a search that found nothing. Tools ask for their own user, by whatever name they have for it."""
    from rmgr.frontend.filters import check_names

    own = (call.user, os.environ.get("USER"), os.environ.get("LOGNAME"), "$USER", "$user")
    for user in users:
        if user not in own:
            check_names(call.connection, user)


def recently(usual_seconds: float) -> str:
    """The start of the period whose finished jobs a list shows."""
    seconds = usual_seconds
    if text := os.environ.get("RMGR_LIST_FINISHED"):
        from rmgr.model.units import parse_duration

        try:
            seconds = parse_duration(text)
        except Refusal as refusal:
            raise invalid(f"RMGR_LIST_FINISHED: {refusal.message}") from None
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(max(0, time.time() - seconds)))


def number_of(job: Json) -> int:
    return int(job["id"].partition(".")[0])


def index_of(job: Json) -> str:
    """Empty outside arrays. For a row that stands for several elements, their ranges."""
    return str(job["id"].partition(".")[2])


def indices_in(ranges: str) -> list[int]:
    from rmgr.model.ranges import ArrayIndices

    indices = ArrayIndices(ranges)
    if indices.size > MAX_ELEMENTS:
        raise Refusal("over_limit", f"{ranges} is over {MAX_ELEMENTS} elements; name the whole array")
    return [index for span in indices.ranges for index in span]


def element_ids(number: str, ranges: str | None) -> list[str]:
    return [f"{number}.{index}" for index in indices_in(ranges)] if ranges else [number]


def elements(
    connection: Connection, jobs: Iterable[Json], finished_too: bool, fold: bool = False
) -> Iterator[Json]:
    """Each job, and in place of an array its elements. With `fold`, the unstarted ones share a row."""
    for job in jobs:
        if job["counts"] is None:
            yield job
            continue
        # Read after the array, so that an element which starts in between is seen twice and not never.
        own = list(connection.items("/v1/jobs", array=job["id"], all=finished_too))
        seen = {index_of(element) for element in own}
        yield from own
        waiting = job["counts"]["pending"]
        unstarted = job["unstarted"] or ""
        if unstarted and job["state"] != "pending":
            # The array's own reasons are those of its started elements.
            last = unstarted.rpartition(",")[2].partition("-")[0]
            job = job | {"reasons": (find_job(connection, f"{job['id']}.{last}") or job)["reasons"]}
        if (unstarted and (fold or waiting > MAX_ELEMENTS)) or (waiting and job["unstarted"] is None):
            yield _stand_in(job, unstarted or "*", "pending")
            continue
        for index in map(str, indices_in(unstarted) if unstarted else ()):
            if index not in seen:
                seen.add(index)
                yield _stand_in(job, index, "pending")
        # Elements that were cancelled before they started have no record.
        if finished_too and job["counts"]["cancelled"]:
            if sum(job["counts"].values()) > MAX_ELEMENTS:
                yield _stand_in(job, "*", "cancelled")
                continue
            every = map(str, indices_in(job["request"]["array"]))
            yield from (_stand_in(job, index, "cancelled") for index in every if index not in seen)


def _stand_in(array: Json, index: str, state: str) -> Json:
    ended = state != "pending"
    return {
        **array,
        **_NOT_RUN,
        "id": f"{array['id']}.{index}",
        "state": state,
        "finished": ended,
        "reasons": [] if ended else array["reasons"],
        "end_reason": "killed" if ended else None,
        "ended_at": (array["ended_at"] or array["submitted_at"]) if ended else None,
    }


def has_reason(job: Json, code: str) -> bool:
    return any(reason["code"] == code for reason in job["reasons"])


def phase(job: Json) -> str:
    """The job's state, with `held` apart from `pending`, and `stopped` (by a user) from `suspended`."""
    state: str = job["state"]
    if suspended_as_running():
        return "running" if state in ("suspended", "unknown") else state
    if state == "pending" and (job["held"] or has_reason(job, "user")):
        return "held"
    return "stopped" if state == "suspended" and has_reason(job, "user") else state


def suspended_as_running() -> bool | None:
    text = os.environ.get("RMGR_SUSPENDED_AS_RUNNING", "").lower()
    return text in ("1", "y", "yes", "true") if text else None


def read_by_a_tool() -> bool:
    return not (os.isatty(1) or os.isatty(2) or suspended_as_running() is False)


def as_tools_need(jobs: list[Json], held_too: bool = True) -> list[Json]:
    """For the queries of tools that take a suspended or held job for a lost one. A terminal gets the truth."""
    if not read_by_a_tool():
        return jobs
    return [
        job
        | {
            "state": "running" if job["state"] == "suspended" else job["state"],
            "held": job["held"] and not held_too,
            "reasons": [reason for reason in job["reasons"] if reason["code"] != "user"],
        }
        for job in jobs
    ]


def slots_of(job: Json) -> int:
    return int(sum(host["slots"] for host in job["hosts"]) or job["request"]["slots"])


def memory_limit(job: Json) -> int | None:
    request = job["request"]
    return (request["mem"] if request["mem_limit"] is None else request["mem_limit"]) or None


def note_of(job: Json, name: str) -> str:
    return str((name == "project" and job.get("project")) or job["request"]["notes"].get(name, ""))


def shell_status(job: Json) -> int:
    """Of a finished job; never 0 for one that did not succeed."""
    from rmgr.frontend.outcome import exit_status

    return exit_status(job)


def slots_by_host(connection: Connection) -> dict[tuple[str, str, str], int]:
    """The slots in use, by host, queue and phase."""
    slots: dict[tuple[str, str, str], int] = {}
    for job in connection.items("/v1/jobs", elements=True, state="running,suspended,unknown"):
        for host in job["hosts"]:
            key = (host["name"], job["queue"], phase(job))
            slots[key] = slots.get(key, 0) + host["slots"]
    return slots
