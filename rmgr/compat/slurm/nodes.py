"""Hosts as Slurm's nodes, and queues as its partitions."""

from __future__ import annotations

from rmgr.compat.slurm.hostlists import expand, is_named
from rmgr.compat.slurm.spellings import feature_of, show_duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection

_FIELDS = (
    "name,status,locks,closed,reasons,jobs,queues,"
    "slots,mem,gpus,resources,scratch,load,facts,labels,agent_version"
)
# Each state's long name and its short one, in the order in which sinfo lists them.
STATES = {
    "down*": "down*",
    "draining": "drng",
    "drained": "drain",
    "reserved": "resv",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
}
PARTITION_STATES = {
    (True, False): "up",
    (True, True): "down",
    (False, False): "drain",
    (False, True): "inactive",
}


def find_nodes(connection: Connection, named: str | None = None) -> list[Json]:
    hosts = list(connection.items("/v1/hosts", fields=_FIELDS))
    names = {name.lower() for name in expand(named or "")}
    return [host for host in hosts if not names or is_named(host["name"], names)]


def is_down(host: Json) -> bool:
    return host["status"] in ("unavail", "unreach")


def is_drained(host: Json) -> bool:
    """It takes no job, by someone's order or for its load. A paused queue is the partition's matter."""
    own = any(reason["code"] != "queue_paused" for reason in host["reasons"])
    return bool(host["locks"] or host["closed"] or (host["status"] == "busy" and own))


def use_of(host: Json) -> str:
    slots = host["slots"]
    whole = slots["used"] >= slots["total"] or any(it["code"] == "host_exclusive" for it in host["reasons"])
    return "idle" if not (slots["used"] or host["jobs"]) else "allocated" if whole else "mixed"


def node_state(host: Json) -> str:
    if is_down(host):
        return "down*"
    if is_drained(host):
        return "draining" if host["jobs"] else "drained"
    return "reserved" if host["status"] == "reserved" and not host["jobs"] else use_of(host)


def state_flags(host: Json) -> list[str]:
    flags = ["drain"] * is_drained(host) + ["reserved"] * (host["status"] == "reserved")
    return ["down", *flags, "not_responding"] if is_down(host) else [use_of(host), *flags]


def node_reason(host: Json) -> tuple[str, str, str | None]:
    """Why it is down or drained, who said so, and when."""
    if closed := host["closed"]:
        return closed["reason"] or "closed", closed["by"], closed["since"]
    for lock in host["locks"]:
        return f"locked: {lock['reason']}" if lock["reason"] else "locked", lock["by"], lock["since"]
    if is_down(host):
        return "Not responding", "rmgr", None
    return (host["reasons"][0]["text"], "rmgr", None) if is_drained(host) else ("none", "Unknown", None)


def gres(host: Json, part: str = "total") -> str:
    amounts = {"gpu": host["gpus"], **host["resources"]}
    return ",".join(f"{name}:{use[part]}" for name, use in amounts.items() if use["total"]) or "(null)"


def features(host: Json) -> str:
    return ",".join(map(feature_of, host["labels"])) or "(null)"


def cpu_load(host: Json) -> float | None:
    """rmgr's is for each CPU."""
    load = host["load"].get("r1m")
    return None if load is None else load * host["facts"].get("ncpus", 1)


def free_mib(host: Json) -> int | None:
    return None if host["load"].get("mem") is None else int(host["load"]["mem"]) >> 20


def disk_mib(host: Json) -> int:
    return host["scratch"]["total"] >> 20 if host["scratch"] else 0


def partition_state(queue: Json) -> str:
    return PARTITION_STATES[queue["enabled"], queue["paused"] or not queue["open"]]


def time_bound(queue: Json, bound: str, absent: str, short: bool = False) -> str:
    return show_duration(seconds, short) if (seconds := queue["limits"][bound]["time"]) else absent


def preempt_mode(queue: Json, queues: list[Json]) -> str:
    """What happens to its jobs."""
    ways = {other["preempt_by"] for other in queues if queue["name"] in other["preempts"]}
    return "OFF" if not ways else "REQUEUE" if "requeue" in (*ways, queue["preempt_by"]) else "SUSPEND"
