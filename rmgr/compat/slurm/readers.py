"""Who reads a query's answer, and what it is told when no master answers."""

from __future__ import annotations

import os

from rmgr.compat.invocation import complain
from rmgr.compat.slurm import Failure
from rmgr.model.errors import Refusal, invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from rmgr.compat.invocation import Invocation

SUBMITIT, SNAKEMAKE, PARSL, NEXTFLOW = "submitit", "snakemake", "parsl", "nextflow"
NO_CONTROLLER = "Unable to contact slurm controller (connect failure)"
# With the time that a silent master is given, this stays within the 10 s for which some tools listen.
BRIEFLY = 3.0
_PATIENCE = {SUBMITIT: 30.0, SNAKEMAKE: 20.0, PARSL: BRIEFLY, NEXTFLOW: 40.0}


def read_by(call: Invocation, tool: str | None) -> str | None:
    """The tool whose query this is, unless a person typed it. Only stdout tells: submitit leaves stderr alone."""
    if tool is None or os.isatty(1):
        return None
    call.give_up_after(_PATIENCE[tool])
    return tool


def answering(work: Callable[[], int], prefix: str, tool: str | None = None, status: int = 1) -> int:
    """Does the work, and reports an outage in Slurm's words before rmgr's."""
    try:
        return work()
    except Refusal as refusal:
        if refusal.status != 503:
            raise
        complain(f"{prefix}: {NO_CONTROLLER}: {refusal.message}")
        # Five failures in a row make Snakemake forget its jobs and hang. It waits for one that has no row.
        return 0 if tool == SNAKEMAKE else status


def from_environment(**variables: str) -> dict[str, str]:
    """The options that variables give, by the options' names."""
    return {option: os.environ[name] for name, option in variables.items() if os.environ.get(name)}


def check_common(call: Invocation, options: Mapping[str, str]) -> None:
    for name in options.keys() & {"json", "yaml"}:
        raise invalid(f"--{name} is not supported; rmgr's own commands take --json")
    named = set(options.get("clusters", "all").split(","))
    if named.isdisjoint(("all", "-1")) and (own := call.connection.get("/v1/cluster")["name"]) not in named:
        raise invalid(f"No cluster '{options['clusters']}' known by database; this one is '{own}'")


def refuse_operands(words: list[str]) -> None:
    if words:
        raise Failure(f"error: Unrecognized option: {words[0]}")


def repeatedly(options: Mapping[str, str], show: Callable[[], int]) -> int:
    """Once, or for ever with --iterate."""
    if "iterate" not in options:
        return show()
    import time

    from rmgr.compat.values import whole

    seconds = whole(options["iterate"])
    while not (status := show()):
        print(flush=True)
        time.sleep(seconds)
    return status
