"""What squeue, sacct and scontrol all say of a job."""

from __future__ import annotations

import os
import time

from rmgr.compat.columns import epoch
from rmgr.compat.listing import index_of, note_of, number_of, slots_of
from rmgr.compat.slurm import notes
from rmgr.compat.slurm.ids import raw_id, shown_id
from rmgr.compat.slurm.spellings import show_duration, show_memory
from rmgr.compat.slurm.states import LAUNCH_FAILURES, final_state
from rmgr.model.patterns import PADDED, fill_pattern

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

NULL = "(null)"
# Slurm counts down from here, so that an earlier job has the higher priority.
_FIRST_PRIORITY = 4294901760


def show_time(instant: str | float | None, absent: str) -> str:
    if instant is None:
        return absent
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    seconds = epoch(instant) if isinstance(instant, str) else instant
    return time.strftime(form if "%" in form else "%Y-%m-%dT%H:%M:%S", time.localtime(seconds))


def array_tasks(job: Json) -> str:
    """`7`, or for a row of several elements `2,4-5%2`."""
    index, limit = index_of(job), job["request"]["array_limit"]
    return f"{index}%{limit}" if limit and index and not index.isdigit() else index


def job_id(job: Json) -> str:
    index = index_of(job)
    return f"{number_of(job)}_[{array_tasks(job)}]" if index and not index.isdigit() else shown_id(job)


def has_started(job: Json) -> bool:
    return job["state"] != "pending" and bool(job["hosts"])


def node_list(job: Json) -> str:
    names = [host["name"] for host in job["hosts"]] if has_started(job) else []
    if len(names) < 2:
        return "".join(names)
    from rmgr.model.hostnames import fold_in_order

    return fold_in_order(names)


def node_count(job: Json) -> int:
    request = job["request"]
    each = request["slots_per_host"] or (request["tasks_per_host"] or 0) * (request["cpus_per_task"] or 1)
    return len(job["hosts"]) or max(request["min_hosts"] or 1, -(-request["slots"] // each) if each else 1)


def task_count(job: Json) -> int:
    request = job["request"]
    placed = sum(host["tasks"] or 0 for host in job["hosts"])
    return int(request["tasks"] or placed or max(1, request["slots"] // (request["cpus_per_task"] or 1)))


def cpus_per_node(job: Json) -> int:
    request = job["request"]
    return int((request["cpus_per_task"] or 1) * (request["tasks_per_host"] or 1))


def gpu_count(job: Json) -> int:
    request = job["request"]
    asked = request["gpus"] * node_count(job) or (request["gpus_per_task"] or 0) * task_count(job)
    return int(sum(len(host["gpus"]) for host in job["hosts"]) or asked or request["gpus_per_job"] or 0)


def least_memory(job: Json) -> str:
    """On each node, or for each CPU where it was asked for so."""
    request = job["request"]
    return show_memory(
        request["mem_per_slot"] or request["mem_per_host"] or (request["mem"] or 0) // node_count(job)
    )


def tres(job: Json) -> dict[str, object]:
    memory = job["request"]["mem"]
    amounts = {"cpu": slots_of(job), "mem": memory and show_memory(memory), "node": node_count(job)}
    amounts |= {"billing": slots_of(job), "gres/gpu": gpu_count(job)}
    return {name: amount for name, amount in amounts.items() if amount}


def pairs(values: dict[str, object]) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())


def gres_per_node(job: Json) -> str:
    gpus = job["request"]["gpus"]
    written = note_of(job, notes.GRES) or (f"gpu:{gpus}" if gpus else "")
    return ",".join(f"gres/{it}" for it in written.split(",") if it)


def licenses(job: Json) -> str:
    return note_of(job, notes.LICENSES)


def account(job: Json) -> str:
    return str(job["project"] or note_of(job, notes.ACCOUNT))


def qos(job: Json) -> str:
    return note_of(job, notes.QOS) or "normal"


def partition(job: Json) -> str:
    return ",".join(job["request"]["queues"] if job["state"] == "pending" else ()) or str(job["queue"])


def command(job: Json) -> str:
    request = job["request"]
    return note_of(job, notes.COMMAND) or ("" if request["script"] else " ".join(request["command"]))


def is_batch(job: Json) -> bool:
    return note_of(job, notes.SUBMITTED_BY) not in ("srun", "salloc")


def dependency(job: Json) -> str:
    """From the request and not its note, which an update leaves as it was."""
    request = job["request"]
    if job["state"] != "pending" or not (request["depend"] or request["singleton"]):
        return ""
    from rmgr.compat.slurm.dependencies import show_dependency

    return show_dependency(request["depend"] or "", request["singleton"])


def priority(job: Json) -> int:
    usual = _FIRST_PRIORITY - number_of(job) + int(job["request"]["priority"])
    return 0 if job["held"] else max(1, min(usual, 2**32 - 2))


def time_limit(job: Json, short: bool = False) -> str:
    return show_duration(limit, short) if (limit := job["request"]["time"]) else "UNLIMITED"


def end_time(job: Json) -> float | None:
    """When it ended, or when it would reach its limit."""
    limit = job["request"]["time"]
    if job["finished"] or not (limit and job["started_at"]):
        return epoch(job["ended_at"]) if job["finished"] else None
    return float(epoch(job["started_at"]) + job["suspended_seconds"] + limit)


def exit_code(job: Json, of_script: bool = False) -> str:
    """`STATUS:SIGNAL`. The signal that ends a job for Slurm is charged to the script alone."""
    state = final_state(job["end_reason"], job["state"]) if job["finished"] else None
    if job["end_reason"] in LAUNCH_FAILURES:
        return "0:53"
    if state == "OUT_OF_MEMORY":
        return "0:125"
    return f"{job['exit_code'] or 0}:{job['signal'] or 0}" if of_script or state == "FAILED" else "0:0"


def stream_path(job: Json, stream: str) -> str:
    request = job["request"]
    pattern = request[stream] or (os.devnull if stream == "stdin" else request["stdout"])
    if not pattern:
        return "" if request["attach"] else os.path.join(request["cwd"] or "", f"rmgr-{job['id']}.out")
    index = index_of(job)
    known = {"j": job["id"], "A": number_of(job), "x": job["name"], "u": job["user"], "q": job["queue"]}
    known |= {"numeric_id": raw_id(job), "host_rank": 0, "restarts": job["restarts"]}
    known |= {"a": index or 0} if index.isdigit() or not index else {}
    known |= {"h": job["hosts"][0]["name"]} if job["hosts"] else {}

    def value_of(word: str) -> str:
        width, name = padded.groups() if (padded := PADDED.fullmatch(word)) else ("0", word)
        return str(known[name]).zfill(int(width)) if name in known else f"%{name}"

    return os.path.join(request["cwd"] or "", fill_pattern(pattern, value_of))


def uid_of(user: str) -> int | None:
    """None where this host does not know the user."""
    import pwd

    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return None


def uid_text(user: str) -> str:
    return "" if (uid := uid_of(user)) is None else str(uid)


def group_of(job: Json) -> tuple[str, str]:
    """Its name and number, as far as this host knows them."""
    import grp
    import pwd

    named = job["request"]["group"]
    try:
        group = grp.getgrnam(named) if named else grp.getgrgid(pwd.getpwnam(job["user"]).pw_gid)
    except KeyError:
        return named or "", ""
    return group.gr_name, str(group.gr_gid)
