"""seff."""

from __future__ import annotations

from rmgr.client.messages import path_of
from rmgr.compat.invocation import Invocation, complain
from rmgr.compat.listing import find_job, index_of, slots_of
from rmgr.compat.slurm import jobvalues, readers
from rmgr.compat.slurm.finding import rows_of
from rmgr.compat.slurm.getopt import LongOptions
from rmgr.compat.slurm.ids import raw_id, read_id
from rmgr.compat.slurm.spellings import show_duration
from rmgr.compat.slurm.states import state_of
from rmgr.frontend.output import say
from rmgr.model.errors import invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_NOT_FOUND = 2


def seff(call: Invocation) -> int:
    _, words = LongOptions("").read(call.words)
    if len(words) != 1 or len(ids := read_id(words[0])) != 1:
        raise invalid("give one job's id")
    return readers.answering(lambda: _report(call, ids[0]), "seff: error")


def _size(amount: float) -> str:
    power = min(max(1, (int(amount).bit_length() - 1) // 10), 5) if amount else 2
    return f"{amount / 1024**power:.2f} {'KMGTP'[power - 1]}B"


def _report(call: Invocation, job_id: str) -> int:
    connection = call.connection
    if (job := find_job(connection, job_id)) is None:
        complain("Job not found.")
        return _NOT_FOUND
    # An array's number stands for its last element to start, as in Slurm.
    job = max(
        rows_of(connection, job, finished_too=True), key=lambda row: row["started_at"] or "", default=job
    )
    state, cpus, hosts = state_of(job, completing=False), slots_of(job), jobvalues.node_count(job)
    attempts = (
        connection.get(path_of("jobs", job["id"], "stats"))["attempts"] if jobvalues.has_started(job) else []
    )
    lines = [
        f"Job ID: {raw_id(job)}",
        *([f"Array Job ID: {jobvalues.job_id(job)}"] if index_of(job) else []),
        f"Cluster: {connection.get('/v1/cluster')['name']}",
        f"User/Group: {job['user']}/{jobvalues.group_of(job)[0]}",
        f"State: {state}" + (f" (exit code {job['exit_code'] or 0})" if job["finished"] else ""),
        *(["Cores: 1"] if cpus == 1 else [f"Nodes: {hosts}", f"Cores per node: {cpus // hosts}"]),
        *(
            _use(job, attempts[-1])
            if attempts
            else [f"Efficiency not available for jobs in the {state} state."]
        ),
    ]
    for line in lines:
        say(line)
    return 0


def _use(job: Json, attempt: Json) -> list[str]:
    cpus, seconds, booked, peak = (
        attempt["slots"],
        attempt["run_seconds"],
        attempt["mem"] or 0,
        attempt["peak_mem"] or 0,
    )
    cpu_seconds = attempt["cpu_seconds"] or 0
    parts, each = (cpus, "core") if job["request"]["mem_per_slot"] else (len(attempt["hosts"]), "node")
    return [
        f"CPU Utilized: {show_duration(round(cpu_seconds))}",
        f"CPU Efficiency: {cpu_seconds / (cpus * seconds) if cpus * seconds else 0:.2%} of "
        f"{show_duration(cpus * seconds)} core-walltime",
        f"Job Wall-clock time: {show_duration(seconds)}",
        f"Memory Utilized: {_size(peak)}",
        f"Memory Efficiency: {peak / booked if booked else 0:.2%} of {_size(booked)} ({_size(booked / parts)}/{each})",
        *([] if job["finished"] else ["WARNING: The job has not ended, so these are its figures so far."]),
    ]
