"""The fields of squeue. A job's row has `slurm_state`, and may have `expected_start`."""

from __future__ import annotations

import time

from rmgr.compat.columns import epoch
from rmgr.compat.listing import index_of, note_of, number_of, slots_of
from rmgr.compat.slurm import jobvalues as of
from rmgr.compat.slurm import notes
from rmgr.compat.slurm.ids import raw_id
from rmgr.compat.slurm.jobvalues import NULL, show_time
from rmgr.compat.slurm.spellings import show_duration
from rmgr.compat.slurm.states import code_of, reason_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from rmgr.client.messages import Json
    from rmgr.compat.slurm.formats import Fields

_NA = "N/A"
_FOR_EVER = float("inf")


def _noted(name: str, absent: str = NULL) -> Callable[[Json], str]:
    return lambda job: note_of(job, name) or absent


def _asked(name: str, absent: object = NULL) -> Callable[[Json], object]:
    return lambda job: job["request"][name] or absent


def _reason_or_nodes(job: Json) -> str:
    explained = job["slurm_state"] in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY")
    return f"({reason_of(job)})" if explained else of.node_list(job)


def _seconds_left(job: Json) -> float:
    return float(max(0, (job["request"]["time"] or _FOR_EVER) - _seconds_used(job)))


def _seconds_used(job: Json) -> int:
    return 0 if job["state"] == "pending" else int(job["run_seconds"])


def _time_left(job: Json) -> str:
    return show_duration(_seconds_left(job), short=True) if job["request"]["time"] else "UNLIMITED"


def _start_time(job: Json) -> Any:
    return (
        job["started_at"]
        or job.get("expected_start")
        or (job["request"]["begin"] if not job["finished"] else None)
    )


def _pending_seconds(job: Json) -> int:
    until = job["started_at"] or job["ended_at"]
    return int((epoch(until) if until else time.time()) - epoch(job["submitted_at"]))


def _gpus(name: str) -> Callable[[Json], str]:
    return lambda job: f"gres/gpu:{job['request'][name]}" if job["request"][name] else _NA


JOB_FIELDS: Fields = {
    "a account": ("ACCOUNT", lambda job: of.account(job) or NULL),
    "A jobid": ("JOBID", raw_id),
    "b tres-per-node gres": ("TRES_PER_NODE", lambda job: of.gres_per_node(job) or _NA),
    "B batchhost": ("EXEC_HOST", lambda job: job["hosts"][0]["name"] if of.has_started(job) else "n/a"),
    "c mincpus": ("MIN_CPUS", of.cpus_per_node),
    "C numcpus": ("CPUS", slots_of),
    "d mintmpdisk": ("MIN_TMP_DISK", lambda job: (job["request"]["scratch"] or 0) >> 20),
    "D numnodes": ("NODES", of.node_count),
    "e endtime": ("END_TIME", lambda job: show_time(of.end_time(job), _NA)),
    "E dependency": ("DEPENDENCY", lambda job: of.dependency(job) or NULL),
    "f feature": ("FEATURES", _noted(notes.CONSTRAINT)),
    "F arrayjobid": ("ARRAY_JOB_ID", number_of),
    "g groupname": ("GROUP", lambda job: of.group_of(job)[0]),
    "G groupid": ("GROUP", lambda job: of.group_of(job)[1]),
    "h oversubscribe": ("OVER_SUBSCRIBE", lambda job: "NO" if job["request"]["whole_hosts"] else "OK"),
    "H sockets": ("SOCKETS_PER_NODE", lambda _: "*"),
    "i jobarrayid": ("JOBID", of.job_id),
    "I cores": ("CORES_PER_SOCKET", lambda _: "*"),
    "j name": ("NAME", lambda job: job["name"]),
    "J threads": ("THREADS_PER_CORE", lambda _: "*"),
    "k comment": ("COMMENT", _noted(notes.COMMENT)),
    "K arraytaskid": ("ARRAY_TASK_ID", lambda job: of.array_tasks(job) or _NA),
    "l timelimit": ("TIME_LIMIT", lambda job: of.time_limit(job, short=True)),
    "L timeleft": ("TIME_LEFT", _time_left),
    "m minmemory": ("MIN_MEMORY", of.least_memory),
    "M timeused": ("TIME", lambda job: show_duration(_seconds_used(job), short=True)),
    "n reqnodes": ("REQ_NODES", _noted(notes.NODELIST, "")),
    "N nodelist": ("NODELIST", of.node_list),
    "o command": ("COMMAND", lambda job: of.command(job) or NULL),
    "O contiguous": ("CONTIGUOUS", lambda _: 0),
    "p priority": ("PRIORITY", lambda job: f"{of.priority(job) / (2**32 - 1):.14f}"),
    "P partition": ("PARTITION", of.partition),
    "q qos": ("QOS", of.qos),
    "Q prioritylong": ("PRIORITY", of.priority),
    "r reason": ("REASON", reason_of),
    "R reasonlist": ("NODELIST(REASON)", _reason_or_nodes),
    "S starttime": ("START_TIME", lambda job: show_time(_start_time(job), _NA)),
    "t statecompact": ("ST", lambda job: code_of(job["slurm_state"])),
    "T state": ("STATE", lambda job: job["slurm_state"]),
    "u username": ("USER", lambda job: job["user"]),
    "U userid": ("UID", lambda job: of.uid_text(job["user"])),
    "v reservation": ("RESERVATION", _asked("reservation")),
    "V submittime": ("SUBMIT_TIME", lambda job: show_time(job["submitted_at"], _NA)),
    "w wckey": ("WCKEY", _noted(notes.WCKEY)),
    "W licenses": ("LICENSES", lambda job: of.licenses(job) or NULL),
    "x": ("EXC_NODES", _noted(notes.EXCLUDE, "")),
    "X corespec": ("CORE_SPEC", lambda _: _NA),
    "y nice": ("NICE", lambda job: -job["request"]["priority"]),
    "Y schednodes": ("SCHEDNODES", lambda _: NULL),
    "z sct": ("S:C:T", lambda _: "*:*:*"),
    "Z workdir": ("WORK_DIR", _asked("cwd")),
    "allocnodes": ("ALLOC_NODES", _noted(notes.SUBMIT_HOST)),
    "batchflag": ("BATCH_FLAG", lambda job: int(of.is_batch(job))),
    "cluster": ("CLUSTER", lambda job: job["cluster"]),
    "cpus-per-task": ("CPUS_PER_TASK", _asked("cpus_per_task", 1)),
    "deadline": ("DEADLINE", lambda _: _NA),
    "eligibletime": (
        "ELIGIBLE_TIME",
        lambda job: show_time(job["request"]["begin"] or job["submitted_at"], _NA),
    ),
    "exit_code": ("EXIT_CODE", of.exit_code),
    "maxnodes": ("MAX_NODES", lambda job: job["request"]["max_hosts"] or of.node_count(job)),
    "mintime": ("TIME_MIN", _noted(notes.TIME_MIN, _NA)),
    "ntpernode": ("TASKS_PER_NODE", _asked("tasks_per_host", 0)),
    "numtasks": ("TASKS", of.task_count),
    "pendingtime": ("PENDING_TIME", _pending_seconds),
    "requeue": ("REQUEUE", lambda job: int(job["request"]["rerunnable"])),
    "restartcnt": ("RESTART_COUNT", lambda job: job["restarts"]),
    "stderr": ("STDERR", lambda job: of.stream_path(job, "stderr")),
    "stdin": ("STDIN", lambda job: of.stream_path(job, "stdin")),
    "stdout": ("STDOUT", lambda job: of.stream_path(job, "stdout")),
    "tres-alloc tres": ("TRES_ALLOC", lambda job: of.pairs(of.tres(job))),
    "tres-per-job": ("TRES_PER_JOB", _gpus("gpus_per_job")),
    "tres-per-task": ("TRES_PER_TASK", _gpus("gpus_per_task")),
}


def _by_id(job: Json) -> tuple[int, int]:
    index = index_of(job)
    return number_of(job), int(index) if index.isdigit() else -1


def _by_priority(job: Json) -> tuple[int, ...]:
    """Of held jobs, Slurm has the latest first."""
    return (0, number_of(job)) if job["held"] else (1, job["request"]["priority"], -number_of(job))


JOB_ORDERS: dict[str, Callable[[Json], Any]] = {
    "i": _by_id,
    "p": _by_priority,
    "Q": _by_priority,
    "l": lambda job: job["request"]["time"] or _FOR_EVER,
    "L": _seconds_left,
    "M": _seconds_used,
    "m": lambda job: job["request"]["mem"] or 0,
}


def step_nodes(step: Json) -> str:
    from rmgr.model.hostnames import fold_in_order

    return fold_in_order(host["name"] for host in step["hosts"])


def step_seconds(step: Json) -> float:
    return max(0, (epoch(step["ended_at"]) if step["ended_at"] else time.time()) - epoch(step["started_at"]))


def _of_its_job(key: str) -> tuple[str, Callable[[Json], object]]:
    heading, value = JOB_FIELDS[key]
    return heading, lambda step: value(step["of"])


# A step's row has its job as `of`.
STEP_FIELDS: Fields = {
    **{key: _of_its_job(key) for key in ("P partition", "u username", "U userid", "l timelimit", "cluster")},
    "jobid": _of_its_job("A jobid"),
    "A numtasks": ("TASKS", lambda step: sum(host["tasks"] for host in step["hosts"])),
    "i stepid": ("STEPID", lambda step: f"{of.job_id(step['of'])}.{step['number']}"),
    "j name stepname": ("NAME", lambda step: step["name"]),
    "M timeused": ("TIME", lambda step: show_duration(step_seconds(step), short=True)),
    "N nodes nodelist": ("NODELIST", step_nodes),
    "S starttime": ("START_TIME", lambda step: show_time(step["started_at"], _NA)),
    "numcpus": ("CPUS", lambda step: sum(host["slots"] for host in step["hosts"])),
    "stepstate": ("STATE", lambda step: step["of"]["slurm_state"]),
}
STEP_ORDERS: dict[str, Callable[[Json], Any]] = {
    "i": lambda step: (_by_id(step["of"]), _FOR_EVER if step["number"] == "batch" else step["number"]),
    "M": step_seconds,
}
