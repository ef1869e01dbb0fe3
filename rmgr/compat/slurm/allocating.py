"""salloc, and the job that srun makes when it is in none."""

from __future__ import annotations

import os
import signal
import subprocess
import time

from rmgr.compat import values
from rmgr.compat.invocation import Invocation, complain
from rmgr.compat.listing import has_reason
from rmgr.compat.slurm import notes, variables
from rmgr.compat.slurm.options import Options, from_variables, grammar
from rmgr.compat.slurm.request import SlurmSubmission, failed
from rmgr.compat.submission import kept_settings
from rmgr.frontend.allocation import Allocation
from rmgr.frontend.outcome import never_ran
from rmgr.frontend.output import reasons_text
from rmgr.frontend.tasks import ENDING_SIGNALS, supervise
from rmgr.model.errors import Refusal, invalid
from rmgr.model.units import parse_signal

_MOMENT_SECONDS = 1


def tell(call: Invocation, options: Options, news: str) -> None:
    if "quiet" not in options:
        complain(f"{call.command}: {news}")


def patience(options: Options) -> int | None:
    """How many seconds --immediate allows."""
    return options.read("immediate", lambda text: values.whole(text or "1", 0))


def allocate(job: SlurmSubmission, command: list[str]) -> Allocation:
    """Returns once the job has its hosts."""
    call, seconds = job.call, patience(job.options)
    job.note(notes.COMMAND, " ".join(command))
    job.env = kept_settings(call.home) | job.env
    try:
        allocation = Allocation(call.connection, job.finished(), job.send)
        try:
            _await_start(job, allocation, seconds)
        except (KeyboardInterrupt, Refusal):
            allocation.cancel()
            raise
    except Refusal as refusal:
        raise failed("Unable to allocate resources", refusal) from None
    return allocation


def _await_start(job: SlurmSubmission, allocation: Allocation, seconds: int | None) -> None:
    follower, id, began, queued = allocation.follower, allocation.job["id"], time.monotonic(), False
    while follower.job["state"] == "pending":
        waited = time.monotonic() - began
        if waited >= _MOMENT_SECONDS and not has_reason(follower.job, "starting"):
            if seconds is not None and waited >= seconds:
                raise invalid(f"Requested nodes are busy: {reasons_text(follower.job)}")
            if seconds is None and not queued:
                queued = True
                tell(job.call, job.options, f"job {id} queued and waiting for resources")
        if queued and "quiet" not in job.options:
            follower.watch(until="started")
        else:
            follower.refresh(_MOMENT_SECONDS, "started")
    if follower.job["finished"]:
        how = "did not start" if never_ran(follower.job) else "has ended"
        raise invalid(f"job {id} {how}: {reasons_text(follower.job)}")
    if queued:
        tell(job.call, job.options, f"job {id} has been allocated resources")


def salloc(call: Invocation) -> int:
    given, command = grammar("salloc").read(call.words)
    options = Options(from_variables("salloc"), given)
    on_loss = options.read("kill-command", lambda text: parse_signal(text or "TERM"))
    job = SlurmSubmission(call, options)
    job.name_by_default("interactive")
    command = command or [os.environ.get("SHELL") or "/bin/sh"]
    allocation = allocate(job, command)
    id = allocation.job["id"]
    tell(call, options, f"Granted job allocation {id}")
    env = {name: value for name, value in os.environ.items() if name not in job.withheld}
    env |= {name: value for name, value in job.env.items() if name.startswith("SLURM_")}
    try:
        child = subprocess.Popen(
            command, env=env | variables.filled(job.patterns, allocation.job), cwd=job.draft.cwd
        )
    except OSError as error:
        allocation.hold()
        allocation.release(1)
        raise invalid(f"Unable to exec command {command[0]}: {error.strerror}") from None

    def on_lost() -> None:
        complain(f"salloc: Job allocation {id} has been revoked.")
        if on_loss:
            child.send_signal(on_loss)

    def react(number: int) -> None:
        # The terminal gives the command its own Ctrl-C.
        if number not in (signal.SIGINT, signal.SIGQUIT) or not os.isatty(0):
            child.send_signal(number)

    allocation.hold(on_lost)
    code = supervise(child.wait, (*ENDING_SIGNALS, signal.SIGQUIT), react)
    status = code if code >= 0 else 128 - code
    tell(call, options, f"Relinquishing job allocation {id}")
    allocation.release(status, -code if code < 0 else None)
    return status
