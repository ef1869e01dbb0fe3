"""The entry of every installed command: finds its module, and imports only that."""

from __future__ import annotations

import os
import sys

from rmgr import __version__
from rmgr.compat.invocation import Invocation, complain
from rmgr.model.errors import Refusal

# Not 255, which some tools read as "no jobs".
NO_MASTER = 3
_REFUSED = {"lsf": 255, "sge": 1, "pbs": 1, "slurm": 1}
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_LSF_JOBS = "[-J NAME] [-q QUEUE] [-m HOST] [-u USER|all] [0 | ID | ID[INDICES]]..."
_SLURM_JOB = (
    "[-J NAME] [-p PARTITIONS] [-A ACCOUNT] [-t TIME] [-N NODES] [-n TASKS] [-c CPUS]\n"
    "  [--ntasks-per-node=N] [--mem|--mem-per-cpu|--mem-per-gpu=SIZE] [--gres=gpu:[TYPE:]N] [-G N]\n"
    "  [--gpus-per-task=N] [-C FEATURES] [-w|-x HOSTS] [--exclusive] [-d DEPENDENCY] [-b TIME] [-D DIR] [-H]"
)

# Dialect -> command -> (the module below rmgr.compat that has a function of that name, usage).
COMMANDS: dict[str, dict[str, tuple[str, str]]] = {
    "lsf": {
        "bsub": (
            "lsf.bsub",
            "[-J NAME[INDICES]%LIMIT] [-q QUEUE] [-n MIN[,MAX]] [-M MEM] [-W [H:]M] [-R REQUIREMENT]\n"
            "  [-m HOSTS] [-w DEPENDENCY] [-b TIME] [-o|-oo FILE] [-e|-eo FILE] [-i FILE] [-cwd DIR]\n"
            "  [-env LIST] [-gpu num=N] [-H] [-x] [-r|-rn] [-K|-I|-Is] [SCRIPT | COMMAND...]",
        ),
        "bmod": ("lsf.bsub", "[-J NAME|%LIMIT] [-q|-n|-M|-W|-R|-w|-b|-sp VALUE] [-Rn|-wn|-bn|-r|-rn] ID"),
        "bjobs": (
            "lsf.bjobs",
            "[-a|-d|-p|-r|-s] [-w|-W|-l|-A|-o FIELDS [-json]] [-noheader]\n"
            "  [-J NAME] [-q QUEUE] [-m HOST] [-P PROJECT] [-u USER|all] [ID | ID[INDICES]]...",
        ),
        "bhist": ("lsf.bjobs", "[-a|-d|-e|-p|-r|-s] [-l|-w] [-J NAME] [-q QUEUE] [-u USER|all] [ID]..."),
        "bkill": ("lsf.control", f"[-s SIGNAL] {_LSF_JOBS}"),
        "bstop": ("lsf.control", _LSF_JOBS),
        "bresume": ("lsf.control", _LSF_JOBS),
        "brequeue": ("lsf.control", f"[-e] {_LSF_JOBS}"),
        "bpeek": ("lsf.control", "[-f] [-J NAME] [-q QUEUE] [-m HOST] [ID]"),
        "bhosts": ("lsf.bhosts", "[-w|-l] [-noheader] [-R REQUIREMENT] [HOST]..."),
        "lsload": ("lsf.bhosts", "[-w|-l] [-E|-N] [-R REQUIREMENT] [HOST]..."),
        "lshosts": ("lsf.bhosts", "[-w|-l] [-R REQUIREMENT] [HOST]..."),
        "bqueues": ("lsf.cluster", "[-w|-l] [-noheader] [QUEUE]..."),
        "lsid": ("lsf.cluster", ""),
        "lsclusters": ("lsf.cluster", "[-w]"),
        "bparams": ("lsf.cluster", "[-a|-l]"),
        "lsadmin": ("lsf.cluster", "limlock [-l SECONDS] | limunlock | showconf lim"),
        "badmin": (
            "lsf.cluster",
            "hclose|hopen [-C TEXT] [HOST|all]... | qclose|qopen|qact|qinact [QUEUE|all]... | showconf mbd",
        ),
        "blaunch": ("inside", "[-n] [HOST | -z HOSTS | -u FILE] COMMAND..."),
    },
    "sge": {
        "qsub": (
            "sge.qsub",
            "[-N NAME] [-q QUEUE] [-l RESOURCES] [-pe NAME SLOTS] [-t RANGE] [-tc N] [-hold_jid JOBS]\n"
            "  [-cwd|-wd DIR] [-o|-e|-i PATH] [-j y] [-V] [-v LIST] [-S SHELL] [-a TIME] [-p PRIORITY]\n"
            "  [-h] [-r y] [-notify] [-sync y] [-terse] [SCRIPT [ARG...] | -b y COMMAND...]",
        ),
        "qstat": ("sge.qstat", "[-f] [-g t|d] [-s p|r|s|h|z|a] [-u USERS] [-q QUEUE] [-xml] [-j JOBS]"),
        "qacct": ("sge.details", "-j ID|NAME [-t TASKS] [-o OWNER]"),
        "qdel": ("sge.control", "[-u USERS] [JOB[.TASKS]]... [-t TASKS]"),
        "qhold": ("sge.control", "[-u USERS] [JOB[.TASKS]]..."),
        "qrls": ("sge.control", "[-u USERS] [JOB[.TASKS]]..."),
        "qmod": ("sge.control", "-sj|-usj JOB..."),
        "qsig": ("sge.control", "[-s SIGNAL] JOB..."),
        "qhost": ("sge.cluster", "[-h HOSTS] [-F] [-xml]"),
        "qconf": ("sge.cluster", "-sp NAME | -spl | -sql"),
        "qrsh": ("inside", "-inherit [-nostdin] [-V] HOST COMMAND..."),
    },
    "pbs": {
        "qsub": (
            "pbs.qsub",
            "[-N NAME] [-q QUEUE] [-l RESOURCES] [-t|-J RANGE] [-W depend=LIST|block=true] [-d DIR]\n"
            "  [-o|-e PATH] [-j oe] [-V] [-v LIST] [-S SHELL] [-a TIME] [-p PRIORITY] [-r y|n] [-h] [-I]\n"
            "  [-F ARGUMENTS] [SCRIPT | -- COMMAND...]",
        ),
        "qstat": ("pbs.qstat", "[-f [-F json]] [-x] [-t] [-r|-i] [-u USERS] [ID|QUEUE]... | -Q|-B [-f]"),
        "qselect": ("pbs.qstat", "[-u USERS] [-s STATES] [-q QUEUE] [-N NAME] [-x]"),
        "qdel": ("pbs.control", "[-t INDICES] ID... | all"),
        "qhold": ("pbs.control", "ID..."),
        "qrls": ("pbs.control", "ID..."),
        "qsig": ("pbs.control", "[-s SIGNAL|suspend|resume] ID..."),
        "pbsnodes": ("pbs.pbsnodes", "[-a] [-l [STATE]] [-F json] [NODE]... | -o|-c|-r [-N NOTE] NODE..."),
    },
    "slurm": {
        "sbatch": (
            "slurm.sbatch",
            f"{_SLURM_JOB}\n"
            "  [-a INDICES] [-o|-e|-i FILE] [--export=LIST] [--signal=[B:]SIGNAL@SECONDS] [--mail-type=TYPES]\n"
            "  [--no-requeue] [--parsable] [-W] [SCRIPT [ARG...] | --wrap=COMMAND]",
        ),
        "srun": (
            "slurm.srun",
            f"{_SLURM_JOB}\n"
            "  [--jobid=ID] [--exact|--overlap] [-m block|cyclic] [-l] [-u] [-K] [-I] [--pty] [-o|-e|-i FILE]\n"
            "  [--export=LIST] [--mpi=none] COMMAND...",
        ),
        "salloc": ("slurm.allocating", f"{_SLURM_JOB} [-I] [COMMAND...]"),
        "squeue": (
            "slurm.squeue",
            "[-j IDS] [-u USERS|--me] [-n NAMES] [-t STATES|all] [-p PARTITIONS] [-A ACCOUNTS] [-w NODES]\n"
            "  [-l|-s|--start|-o FORMAT|-O FIELDS] [-h] [-r] [-S ORDER] [-i SECONDS]",
        ),
        "sacct": (
            "slurm.sacct",
            "[-j IDS] [-u USERS|-a] [--name=NAMES] [-s STATES] [-S TIME] [-E TIME] [-r PARTITIONS]\n"
            "  [-A ACCOUNTS] [-N NODES] [-b|-l|-o FIELDS] [-X] [-D] [-n] [-p|-P] [--units=K|M|G] | -e",
        ),
        "scancel": (
            "slurm.scancel",
            "[-s SIGNAL [-b|-f]] [-u USER|--me] [-n NAME] [-t STATE] [-p PARTITION] [-A ACCOUNT] [-w NODES]\n"
            "  [-i] [-v|-Q] [ID[_INDEX][.STEP]]...",
        ),
        "sinfo": (
            "slurm.sinfo",
            "[-p PARTITIONS] [-n NODES] [-t STATES] [-N] [-l|-s|-R|-T|-o FORMAT|-O FIELDS] [-e] [-h] [-S ORDER]",
        ),
        "scontrol": (
            "slurm.scontrol",
            "[-o] show job|node|partition|reservation|config|hostnames|hostlist [NAME]\n"
            "  | hold|release|requeue|suspend|resume IDS | update JobId=ID KEY=VALUE...\n"
            "  | update NodeName=NODES|PartitionName=NAME State=STATE [Reason=TEXT]\n"
            "  | write batch_script ID [FILE|-] | ping | reconfigure",
        ),
        "seff": ("slurm.seff", "ID"),
        "sacctmgr": ("slurm.accounts", "[-n] [-p|-P] list user|account|associations [NAME] [format=FIELDS]"),
        "sshare": ("slurm.accounts", "[-U] [-a|-u USERS] [-A ACCOUNTS] [-o FIELDS] [-n] [-p|-P]"),
    },
}


def main(dialect: str, command: str, home: str) -> int:
    """`home` is the directory that the command was installed in."""
    try:
        status = _dispatch(dialect, Invocation(command, sys.argv[1:], home))
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except Refusal as refusal:
        own: int | None = getattr(refusal, "exit_status", None)
        complain(f"{command}: {'error: ' if dialect == 'slurm' and own is None else ''}{refusal.message}")
        return NO_MASTER if refusal.status == 503 else own or _REFUSED[dialect]
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Or the interpreter's last flush would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return _PIPE_CLOSED


def _dispatch(dialect: str, call: Invocation) -> int:
    module, usage = COMMANDS[dialect][call.command]
    asked = call.words[0] if len(call.words) == 1 else None
    # To Slurm's other commands, -h means no header.
    has_short_help = dialect == "lsf" or call.command in ("sbatch", "srun", "salloc")
    if asked in ("--help", "-help", "--usage") or (asked == "-h" and has_short_help):
        print(f"usage: {call.command} {usage}".rstrip())
        return 0
    if dialect == "slurm" and asked in ("--version", "-V"):
        from rmgr.compat.slurm import VERSION

        print(f"slurm {VERSION} (rmgr {__version__})")
        return 0
    if asked == "--version" or (dialect, asked) == ("lsf", "-V"):
        print(f"Version: rmgr {__version__}")
        return 0
    module = f"rmgr.compat.{module}"
    __import__(module)
    status: int = getattr(sys.modules[module], call.command)(call)
    return status
