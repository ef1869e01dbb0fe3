"""`scontrol update`."""

from __future__ import annotations

from rmgr.client.messages import path_of
from rmgr.compat import values
from rmgr.compat.slurm.hostlists import expand
from rmgr.compat.slurm.nodes import PARTITION_STATES
from rmgr.compat.slurm.spellings import read_instant, read_memory, read_time
from rmgr.model.errors import Refusal, invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection


def _depend(text: str) -> str:
    from rmgr.compat.slurm.dependencies import read_dependency

    depend, singleton = read_dependency("" if text == "0" else text)
    if singleton:
        raise invalid("singleton can be asked for only when a job is submitted")
    return depend or ""


# Slurm's key, rmgr's field, and how its value is read.
_OF_JOBS: dict[str, tuple[str, Callable[[str], object]]] = {
    "Account": ("project", str),
    "ArrayTaskThrottle": ("array_limit", lambda text: values.whole(text, 0)),
    "Dependency": ("depend", _depend),
    "EligibleTime": ("begin", read_instant),
    "JobName": ("name", str),
    "MinMemoryCPU": ("mem_per_slot", read_memory),
    "MinMemoryNode": ("mem_per_host", read_memory),
    "Name": ("name", str),
    "Nice": ("priority", lambda text: -values.whole(text or "100", None)),
    "NumCPUs": ("slots", values.whole),
    "Partition": ("queue", str),
    "Priority": ("priority", values.whole),
    "Requeue": ("rerunnable", lambda text: bool(values.whole(text, 0))),
    "ReservationName": ("reservation", str),
    "StartTime": ("begin", read_instant),
}
JOB_KEYS = ("JobId", "TimeLimit", *_OF_JOBS)


def read_settings(words: Iterable[str], keys: Iterable[str]) -> dict[str, str]:
    """Keys are read in any letter case, and may be cut short. `Key+=1` gives `+1`."""
    settings, names = {}, {key.lower(): key for key in keys}
    for word in words:
        typed, equals, value = word.partition("=")
        sign, typed = (typed[-1], typed[:-1]) if typed.endswith(("+", "-")) else ("", typed)
        matches = [names[name] for name in names if name == typed.lower()]
        matches = matches or [
            names[name] for name in names if len(typed) > 2 and name.startswith(typed.lower())
        ]
        if not (equals and matches) or (sign and matches[0] != "TimeLimit"):
            raise invalid(
                f"Update of this parameter is not supported: {word}; give {', '.join(names.values())}"
            )
        settings[matches[0]] = sign + value
    return settings


def job_changes(settings: dict[str, str]) -> Json:
    """All but the time limit, which may depend on the job. Priority=0 is a hold."""
    changes = {}
    for key, text in settings.items():
        if key in _OF_JOBS and (key, text) != ("Priority", "0"):
            try:
                changes[_OF_JOBS[key][0]] = _OF_JOBS[key][1](text)
            except Refusal as refusal:
                raise invalid(f"Invalid {key} value: {refusal.message}") from None
    if len(settings) < 2:
        raise invalid("No changes specified")
    return changes


def new_time_limit(job: Json, text: str) -> float:
    sign = {"+": 1, "-": -1}.get(text[:1], 0)
    seconds = read_time(text[abs(sign) :])
    if seconds is None:
        raise invalid("a time limit cannot be taken away; give a long one")
    if sign and not job["request"]["time"]:
        raise invalid("it has no time limit to add to")
    return float(job["request"]["time"] + sign * seconds if sign else seconds)


def update_nodes(connection: Connection, words: list[str]) -> None:
    settings = read_settings(words, ("NodeName", "State", "Reason"))
    state, reason = settings.get("State", "").upper(), settings.get("Reason")
    if not (names := expand(settings["NodeName"])):
        raise invalid("Invalid node name specified")
    hosts = "*" if settings["NodeName"].upper() == "ALL" else ",".join(names)
    if state in ("RESUME", "UNDRAIN", "IDLE"):
        connection.post("/v1/hosts/-/open", {"hosts": hosts})
        return
    if state not in ("DRAIN", "DOWN", "FAIL"):
        raise invalid(
            f"Invalid node state specified: {quoted(state)}; give DRAIN, DOWN, RESUME, UNDRAIN or IDLE"
        )
    closed = connection.post("/v1/hosts/-/close", {"hosts": hosts, "reason": reason})["items"]
    for job_id in dict.fromkeys(job for host in closed for job in host["jobs"]) if state == "DOWN" else ():
        _move_or_kill(connection, job_id)


def _move_or_kill(connection: Connection, job_id: str) -> None:
    try:
        job = connection.get(path_of("jobs", job_id))
        if job["hosts"] and not job["finished"]:
            connection.post(
                path_of("jobs", job_id, "requeue" if job["request"]["rerunnable"] else "kill"), {}
            )
    except Refusal as refusal:
        # It is ending already.
        if refusal.code not in ("conflict", "not_found"):
            raise


def update_partition(connection: Connection, words: list[str]) -> None:
    settings = read_settings(words, ("PartitionName", "State"))
    switches = {state: switches for switches, state in PARTITION_STATES.items()}
    if (state := settings.get("State", "").lower()) not in switches:
        raise invalid(f"Invalid partition state specified: {quoted(state)}; give UP, DOWN, DRAIN or INACTIVE")
    enabled, paused = switches[state]
    connection.change(
        "PATCH", path_of("queues", settings["PartitionName"]), {"enabled": enabled, "paused": paused}
    )
