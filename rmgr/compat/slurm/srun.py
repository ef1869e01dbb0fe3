"""srun: a step of the job that it is in, or of one that it makes."""

from __future__ import annotations

import os

from rmgr.client.messages import path_of
from rmgr.compat.invocation import Invocation
from rmgr.compat.slurm import Failure
from rmgr.compat.slurm.allocating import allocate, tell
from rmgr.compat.slurm.ids import read_id
from rmgr.compat.slurm.options import Options, bad_option, from_variables, grammar
from rmgr.compat.slurm.request import SlurmSubmission
from rmgr.compat.slurm.share import OF_A_SIZE, step_request
from rmgr.compat.slurm.step import Step, serves_mpi
from rmgr.frontend.following import Follower
from rmgr.frontend.launcher import this_job
from rmgr.frontend.origin import utf8
from rmgr.frontend.outage import ride_out_restarts
from rmgr.frontend.output import reasons_text, write
from rmgr.frontend.tasks import GONE
from rmgr.model.errors import Refusal, invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.compat.options import Given

_DAEMONS_OF_MPIRUN = ("orted", "prted", "hydra_pmi_proxy")
# A job's own variables have these, and the master knows its memory and GPUs better.
_OF_THE_JOB = (
    *("mem", "mem-per-cpu", "mem-per-gpu", "gpus", "gpus-per-node", "gres"),
    *("cpus-per-gpu", "ntasks-per-gpu", "job-name", "exclusive", "time"),
)


def srun(call: Invocation) -> int:
    given, words = grammar("srun").read(call.words)
    flags = Options(given)
    if flags.get("mpi") == "list":
        write("MPI plugin types are...\n\tnone\n\tpmi2\n\tpmix")
        return 0
    if not words:
        raise Failure("fatal: No command given to execute.")
    if words[0] == ":":
        raise bad_option("heterogeneous steps cannot be honoured: all of a step's tasks are alike")
    command = [utf8(word, "the argument") for word in words]
    own = os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    inherited = from_variables("srun")
    if not (wanted := flags.get("jobid") or own):
        return _in_a_new_job(call, inherited, given, command)
    ids = read_id(wanted)
    if len(ids) != 1:
        raise bad_option("--jobid names one job")
    # The variables of one job say nothing of another's size.
    ignored = _OF_THE_JOB if own and read_id(own) == ids else (*_OF_THE_JOB, *OF_A_SIZE)
    inherited = [(name, value) for name, value in inherited if name not in ignored]
    return _in_job(call, ids[0], inherited, given, command)


def _in_job(call: Invocation, id: str, inherited: Given, given: Given, command: list[str]) -> int:
    options = Options(inherited, given)
    if os.path.basename(command[0]) in _DAEMONS_OF_MPIRUN:
        options["external-launcher"] = ""
    if "test-only" in options:
        raise bad_option("--test-only cannot be honoured inside a job")
    connection = this_job("srun")[0] if os.environ.get("RMGR_JOB_ID") == id else call.connection
    try:
        job = connection.get(path_of("jobs", id))
        if job["counts"] is not None:
            raise invalid(f"it is an array; name one of its elements, like {id}_1")
        if job["state"] == "pending" and os.environ.get("RMGR_JOB_ID") == id:
            # Its script can get here before the master has heard that it has started.
            job = Follower(connection, job).await_start() if job["hosts"] else job
        if job["finished"] or not job["hosts"]:
            raise invalid("it has ended" if job["finished"] else "it is pending")
    except Refusal as refusal:
        raise Refusal(refusal.code, f"Unable to confirm allocation for job {id}: {refusal.message}") from None
    request, warning = step_request(job, options, set(dict(given)))
    if warning:
        tell(call, options, warning)
    return Step(call, ride_out_restarts(connection), job, options, request, command).run()


def _in_a_new_job(call: Invocation, inherited: Given, given: Given, command: list[str]) -> int:
    options = Options(inherited, given)
    options.read("mpi", serves_mpi)
    job = SlurmSubmission(call, options)
    job.name_by_default(os.path.basename(command[0]))
    if "test-only" in options:
        job.draft.command = command
        return job.test_only()
    allocation = allocate(job, command)
    allocation.hold()
    # The job has its size, its time limit and its name from these.
    for name in ("time", "job-name", "immediate"):
        options.pop(name, None)
    try:
        hosts = allocation.job["hosts"]
        tasks = job.shape.tasks or (job.shape.tasks_per_host or 1) * len(hosts)
        whole = Options(
            [(name, value) for name, value in options.items() if name not in (*_OF_THE_JOB, *OF_A_SIZE)]
        )
        whole |= {"ntasks": str(tasks), "overlap": ""}
        whole |= {name: options[name] for name in ("cpus-per-task", "ntasks-per-node") if name in options}
        request, _ = step_request(allocation.job, whole, {"ntasks"})
        step = Step(call, call.connection, allocation.job, options, request, command)
        status = step.run()
    except Refusal as refusal:
        ended = allocation.release(1)
        if refusal.code not in GONE:
            raise
        raise invalid(f"job {ended['id']} has ended: {reasons_text(ended)}") from None
    except (OSError, SystemExit):
        allocation.cancel()
        raise
    ended = allocation.release(status, step.decisive().signal)
    if ended["finished"] and ended["end_reason"] not in ("exit", "signal"):
        tell(call, options, f"error: job {ended['id']} has ended: {reasons_text(ended)}")
        return status or 1
    return status
