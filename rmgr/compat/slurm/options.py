"""The options of sbatch, srun and salloc, and the variables that stand for them."""

from __future__ import annotations

import os

from rmgr.compat.slurm import Failure
from rmgr.compat.slurm.getopt import LongOptions
from rmgr.model.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from rmgr.compat.options import Given

    T = TypeVar("T")

BAD_OPTION = 255

_HONOURED = """
    account|A= begin|b= chdir|workdir|D= clusters|cluster|M= constraint|C= cpus-per-gpu= cpus-per-task|cpus|c=
    dependency|d= distribution|m= exclude|x= exclusive? gpu-bind= gpus|G= gpus-per-node= gpus-per-task= gres= hold|H
    job-name|J= licenses|L= mail-type= mail-user= mem= mem-per-cpu= mem-per-gpu= mincpus= nice? nodefile|F=
    nodelist|w= nodes|N= ntasks|n= ntasks-per-gpu= ntasks-per-node|tasks-per-node= overcommit|O partition|p=
    priority= quiet|Q reservation= signal= time|t= tmp=
"""
_OF_OUTPUT = "error|e= export= input|i= open-mode= output|o= propagate? test-only"
_NOTED = """
    acctg-freq= comment= contiguous core-spec|S= cores-per-socket= cpu-freq= delay-boot= extra= extra-node-info|B=
    gpu-freq= gres-flags= hint= mcs-label= mem-bind|mem_bind= network= no-kill|k? ntasks-per-core= ntasks-per-socket=
    oversubscribe|share|s power= prefer= profile= qos|q= sockets-per-node= spread-job switches= thread-spec=
    threads-per-core= time-min= use-min-nodes verbose|v wckey=
"""
# Command -> those that only it honours, and those that only it notes.
_OWN = {
    "sbatch": (
        f"{_OF_OUTPUT} array|a= ignore-pbs no-requeue parsable requeue wait|W wrap=",
        "get-user-env? kill-on-invalid-dep= wait-all-nodes=",
    ),
    "srun": (
        f"{_OF_OUTPUT} exact external-launcher immediate|I? jobid= kill-on-bad-exit|K? label|l mpi= overlap "
        "preserve-env|E pty? relative|r= unbuffered|u wait|W= whole",
        "accel-bind= cpu-bind|cpu_bind= disable-status|X msg-timeout= quit-on-interrupt resv-ports? slurmd-debug= "
        "threads|T=",
    ),
    "salloc": ("immediate|I? kill-command|K?", "bell no-bell wait-all-nodes="),
}
_REFUSED = {
    "bb= bbf=": "there are no burst buffers",
    "batch=": "use --constraint",
    "bcast? compress?": "the program must be at the same path on each host",
    "cluster-constraint=": "there is one cluster",
    "container= container-id=": "use `rmgr submit --image`",
    "deadline=": "a job has a time limit, and no deadline",
    "epilog= prolog= task-epilog= task-prolog=": "put its commands in the script",
    "export-file=": "use --export",
    "gid= uid=": "a job runs as its submitter",
    "gpus-per-socket= tres-per-task=": "use --gpus-per-node, --gpus-per-task or --cpus-per-task",
    "het-group= multi-prog": "all of a step's tasks run one command",
    "no-shell": "an allocation ends with the command that made it",
    "reboot": "hosts are not rebooted",
    "x11?": "there is no X11 forwarding",
}
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# One of these replaces the others.
_RIVALS = (MEMORY, ("requeue", "no-requeue"), ("cpus-per-task", "cpus-per-gpu"), ("nodelist", "nodefile"))
# Each follows SBATCH_, SALLOC_ or SLURM_. With no `=`, the option's name is the same.
_INPUTS = """
    ACCOUNT CLUSTERS CONSTRAINT CPUS_PER_GPU EXCLUSIVE GPUS GPUS_PER_NODE GPUS_PER_TASK GPU_BIND GRES MEM_PER_CPU
    MEM_PER_GPU MEM_PER_NODE=mem OVERCOMMIT PARTITION QOS RESERVATION SIGNAL TIMELIMIT=time WCKEY
"""
_OWN_INPUTS = {
    "sbatch": "ARRAY_INX=array DISTRIBUTION ERROR EXPORT IGNORE_PBS INPUT JOB_NAME NO_REQUEUE OPEN_MODE OUTPUT "
    "REQUEUE WAIT",
    "salloc": "IMMEDIATE KILL_CMD=kill-command",
    "srun": "NPROCS=ntasks NTASKS NNODES=nodes NTASKS_PER_NODE NTASKS_PER_GPU CPUS_PER_TASK DEPENDENCY DISTRIBUTION "
    "EXACT EXPORT_ENV=export IMMEDIATE JOB_NAME KILL_BAD_EXIT=kill-on-bad-exit LABELIO=label MPI_TYPE=mpi OPEN_MODE "
    "OVERLAP UNBUFFEREDIO=unbuffered WAIT WORKING_DIR=chdir",
}
_SRUN_INPUTS = "CPUS_PER_TASK ERROR EXPORT_ENV=export INPUT OUTPUT"


def _names(options: str) -> list[str]:
    return [option.rstrip("=?").partition("|")[0] for option in options.split()]


def grammar(command: str) -> LongOptions:
    return LongOptions(" ".join((_HONOURED, _NOTED, *_OWN[command], *_REFUSED)), BAD_OPTION)


def noted(command: str) -> list[str]:
    return _names(f"{_NOTED} {_OWN[command][1]}")


def bad_option(message: str) -> Failure:
    return Failure(f"error: {message}", BAD_OPTION)


def from_variables(command: str) -> Given:
    given: Given = []
    inputs = [("SLURM" if command == "srun" else command.upper(), f"{_INPUTS} {_OWN_INPUTS[command]}")]
    switches = f"{_HONOURED} {_OWN[command][0]}".split()
    for prefix, listed in inputs + [("SRUN", _SRUN_INPUTS)] * (command == "srun"):
        for suffix, _, name in (entry.partition("=") for entry in listed.split()):
            if (value := os.environ.get(f"{prefix}_{suffix}")) is None:
                continue
            name = name or suffix.lower().replace("_", "-")
            declared = next(option for option in switches if _names(option) == [name])
            if declared.endswith("="):
                given += [(name, value)] * bool(value)
            elif value.lower() not in ("0", "no"):
                given.append((name, value if declared.endswith("?") and value not in ("1", "yes") else ""))
    return given


class Options(dict[str, str]):
    """The value in force of each option, by its long name. A switch's is empty."""

    def __init__(self, *layers: Given) -> None:
        """Each layer beats those before it."""
        for layer in layers:
            if len({name for name, _ in layer}.intersection(MEMORY)) > 1:
                raise Failure("fatal: --mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
            for name, value in layer:
                for rival in next((group for group in _RIVALS if name in group), ()):
                    self.pop(rival, None)
                self[name] = value
            if events := [value for name, value in layer if name == "mail-type"]:
                self["mail-type"] = ",".join(events)
        for options, why in _REFUSED.items():
            for name in filter(self.__contains__, _names(options)):
                raise bad_option(f"--{name} cannot be honoured: {why}")

    def read(self, name: str, reader: Callable[[str], T]) -> T | None:
        """None if it was not given. A refusal names the option."""
        try:
            return reader(self[name]) if name in self else None
        except Refusal as refusal:
            raise bad_option(f"Invalid --{name} specification: {refusal.message}") from None
