"""A job's state and its reason in Slurm's words."""

from __future__ import annotations

import os

from rmgr.compat.listing import has_reason, suspended_as_running
from rmgr.compat.slurm.readers import NEXTFLOW, PARSL, SNAKEMAKE, SUBMITIT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

# In the order in which Slurm lists them.
CODES = {
    "PENDING": "PD", "RUNNING": "R", "SUSPENDED": "S", "COMPLETED": "CD", "CANCELLED": "CA", "FAILED": "F",
    "TIMEOUT": "TO", "NODE_FAIL": "NF", "PREEMPTED": "PR", "BOOT_FAIL": "BF", "DEADLINE": "DL",
    "OUT_OF_MEMORY": "OOM", "COMPLETING": "CG", "CONFIGURING": "CF", "RESIZING": "RS", "RESV_DEL_HOLD": "RD",
    "REQUEUED": "RQ", "REQUEUE_FED": "RF", "REQUEUE_HOLD": "RH", "REVOKED": "RV", "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE", "STAGE_OUT": "SO", "STOPPED": "ST",
}  # fmt: skip
# Slurm has no word for a job whose host is out of reach, so only a terminal gets this one.
UNKNOWN = "UNKNOWN"
LIVE = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING", UNKNOWN)
_EVICTIONS = (
    "evicted owner_killed memory_pressure gpu_state_lost moved displaced made_way stopped mode_revoked"
)
_ENDS = {
    "time_limit": "TIMEOUT",
    **dict.fromkeys(("memory_limit", "host_memory"), "OUT_OF_MEMORY"),
    **dict.fromkeys(("host_lost", "status_lost", "orphaned"), "NODE_FAIL"),
    **dict.fromkeys(("requeue", "own_requeue"), "REQUEUED"),
    **dict.fromkeys(_EVICTIONS.split(), "PREEMPTED"),
}
LAUNCH_FAILURES = ("cannot_start", "host_fault", "pre_command")
_REASONS = {
    **dict.fromkeys(("dependency", "singleton"), "Dependency"),
    **dict.fromkeys(("queued", "behind", "reserved"), "Priority"),
    **dict.fromkeys(("starting", "entering_mode", "fetching", "fetching_image"), "Prolog"),
    **dict.fromkeys(("host_unavail", "host_unreach", "host_reconnecting"), "NodeDown"),
    **dict.fromkeys(
        ("host_lock", "hard_lock", "host_closed", "host_reserved", "no_hosts"), "ReqNodeNotAvail"
    ),
    **dict.fromkeys(LAUNCH_FAILURES, "JobLaunchFailure"),
    "begin": "BeginTime",
    "array_limit": "JobArrayTaskLimit",
    "queue_paused": "PartitionDown",
    "queue_window": "PartitionInactive",
    "limit": "AssociationResourceLimit",
    "never_fits": "PartitionConfig",
    "reservation_ahead": "Reservation",
    "dependency_never": "DependencyNeverSatisfied",
}
_FINAL_REASONS = {
    "FAILED": "NonZeroExitCode",
    "TIMEOUT": "TimeLimit",
    "OUT_OF_MEMORY": "OutOfMemory",
    "NODE_FAIL": "NodeDown",
}


def read_state(word: str) -> str | None:
    """By its name or its code, in any letter case."""
    return next((name for name, code in CODES.items() if word.upper() in (name, code)), None)


def code_of(state: str) -> str:
    return CODES.get(state, "UN")


def final_state(end_reason: str, state: str) -> str:
    if state == "done":
        return "COMPLETED"
    return _ENDS.get(end_reason, "CANCELLED" if state == "cancelled" else "FAILED")


def state_of(job: Json, tool: str | None = None, completing: bool = True) -> str:
    """A tool gets no word that would make it give up on a live job, or wait for ever for one that has ended."""
    state = job["state"]
    if job["finished"]:
        final = final_state(job["end_reason"], state)
        if tool in (SUBMITIT, SNAKEMAKE):
            # Both expect these to be followed by another run.
            return {"PREEMPTED": "CANCELLED", "NODE_FAIL": "FAILED", "REQUEUED": "CANCELLED"}.get(
                final, final
            )
        return "CANCELLED" if final == "REQUEUED" else final
    if state == "pending":
        # Nextflow fails a task that goes back to PD, and waits for a suspended one.
        return "SUSPENDED" if tool == NEXTFLOW and job["restarts"] else "PENDING"
    if state == "unknown":
        return UNKNOWN if os.isatty(1) and not suspended_as_running() else "RUNNING"
    if completing and (has_reason(job, "ending") or has_reason(job, "finishing")):
        return "COMPLETING"
    if state == "running" or (masked := suspended_as_running()):
        return "RUNNING"
    # submitit takes a suspended job for a finished one, and Parsl submits another in its place.
    gives_up = tool == SUBMITIT or (tool == PARSL and not has_reason(job, "user"))
    return "RUNNING" if gives_up and masked is None else "SUSPENDED"


def is_among(state: str, wanted: set[str]) -> bool:
    return ("RUNNING" if state == UNKNOWN else state) in wanted


def reason_of(job: Json) -> str:
    codes = [reason["code"] for reason in job["reasons"]]
    if job["finished"]:
        final = final_state(job["end_reason"], job["state"])
        return _REASONS.get(job["end_reason"]) or _FINAL_REASONS.get(final, "None")
    if job["state"] != "pending":
        return "NodeDown" if job["state"] == "unknown" else "None"
    if job["held"] or "user" in codes:
        holder = author(job, "held") or author(job, "user") or job["user"]
        return "JobHeldUser" if holder == job["user"] else "JobHeldAdmin"
    return _REASONS.get(codes[0], "Resources") if codes else "None"


def author(job: Json, code: str) -> str | None:
    """Who held, suspended or killed it."""
    texts = (reason["text"] for reason in job["reasons"] if reason["code"] == code)
    return next((text.partition(" by ")[2].partition(" ")[0].rstrip(":;") for text in texts), None)
