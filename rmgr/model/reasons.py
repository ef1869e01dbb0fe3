"""Why a job waits, is suspended or ended: data first, and worded here alone."""

from __future__ import annotations

from msgspec import Struct

from rmgr.model.units import format_value


class Reason(Struct, frozen=True, omit_defaults=True):
    code: str
    host: str | None = None
    index: str | None = None
    value: float | None = None
    threshold: float | None = None
    # The unit of `value` and `threshold`.
    unit: str = "number"
    by: str | None = None
    detail: str | None = None
    # One more thing to know, which follows its words.
    note: str | None = None


# In the order in which a job lists them.
SUSPENSION_CODES = (
    "user",
    "host_lock",
    "hard_lock",
    "load",
    "stop_condition",
    "window",
    "owner_hours",
    "owner_idle",
    "owner_cpus",
    "preempted",
)
# The agent ended the job because its host ran out, whoever took the memory or the disk.
CROWDED_OUT_CODES = ("host_memory", "host_disk")
# The agent evicted it by itself, for the sake of its host's owner.
EVICTION_CODES = ("memory_pressure", "gpu_state_lost", "owner_killed")

_WORDS = {
    # Suspended
    "user": "suspended by {by}",
    "host_lock": "{host} is locked by {by}{colon_detail}",
    "hard_lock": "{host} is hard-locked by {by}{colon_detail}",
    "load": "{index} on {host} reached {value}; its stop threshold is {threshold}",
    "stop_condition": "the queue's stop_when is true on {host}: {detail}",
    "window": "the run window is closed on {host}: {detail}",
    "owner_hours": "{by} lets jobs run on {host} only during {detail}",
    "owner_idle": "{by} lets jobs run on {host} only once nobody has touched it for {threshold}",
    "owner_cpus": "{by} keeps all of the CPUs of {host}",
    "preempted": "its slots are lent to job {by}",
    "yielded": "other jobs may use its slots until it is resumed",
    # What must happen for a suspended job to resume
    "needs_resume": "rmgr resume must be run for it",
    "needs_unlock": "{by} must unlock {host}{comma_detail}",
    "needs_window": "the run window must open on {host}: {detail}",
    "needs_idle": "{host} must be untouched for {threshold}; it has been for {value}",
    "needs_cpus": "{by} must lend a CPU of {host}",
    "needs_slots": "its slots on {host} must be free again",
    "needs_value": "{index} on {host} must be known",
    "needs_below_stop": "{index} on {host} is {value} and must be back from its stop threshold, {threshold}",
    "needs_sched": "{index} on {host} is {value} and must be within its sched threshold, {threshold}",
    "needs_condition_false": "stop_when must stop being true on {host}: {detail}",
    "needs_condition_true": "resume_when must be true on {host}: {detail}",
    "needs_calm": "the load on {host} must stay clear for {threshold}; it has for {value}",
    "needs_turn": "it resumes in its turn on {host}, one job every {threshold}",
    # Its GPU memory, with release_gpus
    "gpus_releasing": "its GPU memory is moving to the RAM of {host}",
    "gpus_released": "{value} of its GPU memory is in the RAM of {host}",
    "gpus_kept": "it keeps GPU memory on {host}: {detail}",
    "gpus_restoring": "its GPU memory is moving back on {host}",
    "gpus_stuck": "its GPU memory has not come back on {host}, and is tried again: {detail}",
    "needs_gpu_room": "GPU {index} on {host} must have {threshold} free for it to resume; it has {value}",
    # Running although a stop test matches
    "spared": "spared as the last running job on {host}, although {detail}",
    "urgent": "started as urgent by {by}, so the system never stops it",
    "stop_due": "will be stopped if this holds: {detail}",
    # Running
    "in_the_way": "it is in the way of reservation {index} on {host}, {detail}",
    "starved": "it gets little CPU time, because other programs keep {host} busy",
    "fetching_image": "its image is being fetched and unpacked on {host}",
    "fetching": "its files are being copied to {host}{colon_detail}",
    "saving": "its files are being saved from {host}{colon_detail}",
    # Ordered, but not yet confirmed by the agent
    "starting": "starting on {host}",
    "suspending": "suspend pending: {host} has not confirmed",
    "resuming": "resume pending: {host} has not confirmed",
    "ending": "being ended{colon_detail}; {host} has not confirmed",
    "finishing": "running its post-execution step on {host}",
    # Pending
    "held": "held by {by}{colon_detail}",
    "begin": "not before {detail}",
    "dependency": "waits for {detail}",
    "singleton": "waits for job {detail}, which has the same name",
    "too_few_hosts": "it needs {threshold} hosts, and {value} have room",
    "array_limit": "the array may run {threshold} elements at once",
    "queue_paused": "queue {detail} is paused",
    "queue_window": "the queue's window is closed: {detail}",
    "limit": "{detail} is {threshold}, and {value} would be in use",
    "no_hosts": "no host has joined the cluster",
    "never_fits": "no known host can ever hold it: {detail}",
    "too_few_slots": "it needs {threshold} slots, and its hosts have {value} free",
    "reserved": "the free resources are reserved for job {by}",
    "behind": "job {by} is ahead of it, and backfill is off",
    "queued": "waiting for its turn",
    "displacing": "waits for job {detail} to make room on {host}",
    "reservation_ahead": "its reservation {index} begins at {detail}",
    "entering_mode": "waits for {host} to enter mode {detail}",
    "requeue_hint": "rmgr requeue --failed {by} repeats what failed from there on",
    "requeued": "requeued: {detail}",
    "trying_hosts": "looking for a host that can start it; it could not start {detail}",
    "in_doubt": "a restore lost the result of job {detail}; releasing this job takes that to have succeeded",
    # A host that takes no job, or not this one
    "host_unavail": "{host} is unavail: it has sent no load",
    "host_unreach": "{host} is unreach: its load arrives but its control link is down",
    "host_reconnecting": "{host} is reconnecting",
    "host_closed": "{host} is closed by {by}{colon_detail}",
    "host_reserved": "{host} is in reservation {index}, {detail}",
    "host_reserved_soon": "it would not have left {host} when reservation {index} begins, at {detail}",
    "host_not_reserved": "{host} is not in its reservation {index}",
    "host_unready": "{host} cannot start jobs now: {detail}",
    "host_window": "the window of {host} is closed: {detail}",
    "host_load": "{index} on {host} is {value}; jobs start within {threshold}",
    "host_stop": "{index} on {host} is {value}, at its stop threshold of {threshold}",
    "host_max_load": "the load of {host} is {value} and must fall under {threshold}",
    "host_projected": "the load of {host} would be {value}, over its max_load of {threshold}",
    "index_unknown": "{index} is required, and unknown on {host}",
    "host_suspended_job": "{host} holds suspended job {by}, which resumes first",
    "host_exclusive": "{host} is taken by exclusive job {by}",
    "host_too_large": "{host} has {value} {detail}, and limits let a job have {threshold} there",
    "host_not_empty": "{host} has other jobs, and this one is exclusive",
    "host_other_user": "the agent on {host} is not root and runs only the jobs of {detail}",
    "host_no_queue": "{host} is in no queue",
    "host_not_in_queue": "{host} is not one of the queue's hosts",
    "host_where": "{host} does not satisfy --where {detail}",
    "host_no_runtime": "{host} cannot run containers: it needs Apptainer on its agent's PATH, and a current agent",
    "host_lacks": "the agent on {host} is too old to {detail}; upgrade it",
    "host_no_mode": "{host} does not offer mode {detail}",
    "host_failed_job": "it could not start on {host}: {detail}",
    "host_failed_alike": "it cannot start on {host}: {detail}",
    "host_retry": "it has just failed on {host}, so it waits a little for another host",
    "mode_failed": "{host} is barred from mode {index} for now: {detail}",
    "host_short": "{host} has {value} {detail} free, and it needs {threshold}",
    # Ended
    "exit": "exited with status {value}",
    "signal": "killed by signal {value}",
    "killed": "killed by {by}",
    "time_limit": "reached its time limit of {threshold}",
    "memory_limit": "went over its memory limit of {threshold}",
    "scratch_limit": "went over its scratch space of {threshold}",
    "process_limit": "failed after it reached its limit of {threshold} processes and threads",
    "host_memory": "killed because {host} ran out of memory",
    "host_disk": "killed because it was filling a disk of {host}{colon_detail}",
    "unsaved": "its files could not be saved from {host}: {detail}",
    "files": "{detail}",
    "cannot_start": "could not start{on_host}: {detail}",
    "pre_command": "could not start on {host}: {detail}",
    "host_fault": "{host} could not start it: {detail}",
    "host_lost": "lost with {host}: {detail}",
    "status_lost": "ended on {host}, but its exit status was lost",
    "orphaned": "ended because {host} was out of reach for orphan_after",
    "dependency_never": "its dependency can never hold: {detail}{after_job}",
    "stopped": "ended by the queue's on_stop: {detail}",
    "evicted": "evicted from {host} by {by}",
    "owner_killed": "ended by {by}, who took {host} back{colon_detail}",
    "memory_pressure": "evicted while suspended, because {host} needed its memory",
    "gpu_state_lost": "lost its GPU memory on {host} while suspended: {detail}",
    "moved": "moved after being suspended for {threshold}",
    "own_requeue": "requeued by itself",
    "displaced": "evicted to make room for job {detail}",
    "made_way": "evicted from {host} for reservation {index}",
    "requeue": "requeued by {by}",
    "mode_revoked": "mode {detail} was revoked on {host} by {by}",
    "elements": "{detail}",
}


# For a job that still runs, whose `threshold` is its grace.
_IN_GRACE = "being ended{colon_detail}; it runs on {host} until it exits, for at most {threshold}"


def word(reason: Reason) -> str:
    def amount(value: float | None) -> str:
        return "unknown" if value is None else format_value(value, reason.unit)

    in_grace = reason.code == "ending" and reason.threshold is not None
    words = (_IN_GRACE if in_grace else _WORDS.get(reason.code, reason.code)).format(
        host=reason.host,
        index=reason.index,
        value=amount(reason.value),
        threshold=amount(reason.threshold),
        by=reason.by,
        detail=reason.detail,
        on_host=f" on {reason.host}" if reason.host else "",
        after_job=f", since job {reason.by} {reason.index}" if reason.by else "",
        colon_detail=f": {reason.detail}" if reason.detail else "",
        comma_detail=f", {reason.detail}" if reason.detail else "",
    )
    return f"{words}; {reason.note}" if reason.note else words
