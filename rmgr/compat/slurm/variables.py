"""The `SLURM_*` variables of a job."""

from __future__ import annotations

import os
import re

from rmgr.compat.invocation import this_host
from rmgr.compat.options import split_list
from rmgr.frontend.origin import current_dir

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.compat.slurm.options import Options
    from rmgr.compat.slurm.shape import Shape

OF_THE_JOB = {
    "SLURM_JOB_ID": "%{numeric_id}",
    "SLURM_JOBID": "%{numeric_id}",
    "SLURM_JOB_NAME": "%x",
    "SLURM_JOB_PARTITION": "%q",
    "SLURM_JOB_USER": "%u",
    "SLURM_JOB_ACCOUNT": "%{project}",
    "SLURM_JOB_NODELIST": "%{host_list}",
    "SLURM_NODELIST": "%{host_list}",
    "SLURM_JOB_NUM_NODES": "%{host_count}",
    "SLURM_NNODES": "%{host_count}",
    "SLURM_JOB_CPUS_PER_NODE": "%{slots_by_host}",
    "SLURM_TASKS_PER_NODE": "%{ranks_by_host}",
}
TASK_COUNT = {"SLURM_NTASKS": "%{task_count}", "SLURM_NPROCS": "%{task_count}"}
OF_THE_SCRIPT = {
    "SLURMD_NODENAME": "%h",
    "HOSTNAME": "%h",
    "SLURM_TOPOLOGY_ADDR": "%h",
    "SLURM_NODEID": "%{host_rank}",
    "SLURM_CPUS_ON_NODE": "%{own_slots}",
    "SLURM_GPUS_ON_NODE": "%{own_gpus}",
    "SLURM_JOB_GPUS": "%{own_gpu_ids}",
    "SLURM_RESTART_COUNT": "%{restarts}",
}
# Set to the option's value, and only with it.
_OF_OPTIONS = {
    "account": "SLURM_JOB_ACCOUNT",
    "constraint": "SLURM_JOB_CONSTRAINTS",
    "dependency": "SLURM_JOB_DEPENDENCY",
    "export": "SLURM_EXPORT_ENV",
    "licenses": "SLURM_JOB_LICENSES",
    "qos": "SLURM_JOB_QOS",
    "reservation": "SLURM_JOB_RESERVATION",
}
_NAMED_ALIKE = (
    *("cpus-per-gpu", "cpus-per-task", "distribution", "gpu-bind", "gpus", "gpus-per-node", "gpus-per-task"),
    *("ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node", "ntasks-per-socket", "threads-per-core"),
)
# A job that is submitted from a job or a step must not take these for its own.
_OF_THE_PARENT = (
    r"SLURM_(JOB|STEP|ARRAY_|N?TASK|NNODES|NPROCS|NODE|[CG]PUS|MEM_PER_|PROCID|LOCALID|GTIDS|RESTART_COUNT|SRUN_"
    r"|LAUNCH_|DISTRIBUTION|GPU_BIND|EXPORT_ENV|OPEN_MODE|OVERCOMMIT|THREADS_PER_|TOPOLOGY_|UMASK)|SLURMD_"
)


def of_a_parent() -> set[str]:
    return {name for name in os.environ if name.startswith("SLURM") and re.match(_OF_THE_PARENT, name)}


def exported(text: str) -> tuple[bool, dict[str, str]]:
    """Whether `--export` passes everything on, and the variables that it names."""
    items = split_list(text)
    pairs = (item.partition("=") for item in items if item.upper() not in ("ALL", "NONE", "NIL"))
    named = {
        name: it if equals else os.environ[name] for name, equals, it in pairs if equals or name in os.environ
    }
    return "ALL" in map(str.upper, items), named


def of_request(options: Options, shape: Shape) -> dict[str, str]:
    """Those that are known when it is submitted."""
    names = _OF_OPTIONS | {name: f"SLURM_{name.upper().replace('-', '_')}" for name in _NAMED_ALIKE}
    memory = {"NODE": shape.mem, "CPU": shape.mem_per_cpu, "GPU": shape.mem_per_gpu}
    return {
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
        "SLURM_JOB_QOS": "normal",
        "SLURM_SUBMIT_DIR": current_dir(),
        "SLURM_SUBMIT_HOST": this_host(),
        **{variable: options[name] for name, variable in names.items() if options.get(name)},
        **{f"SLURM_MEM_PER_{unit}": str(size >> 20) for unit, size in memory.items() if size},
    }


def filled(patterns: dict[str, str], job: Json) -> dict[str, str]:
    """For a process that no agent starts, or one in a job that another command has submitted."""
    from rmgr.compat.slurm.ids import raw_id
    from rmgr.model.hostnames import fold_in_order
    from rmgr.model.patterns import fill_pattern
    from rmgr.model.placement import fold_counts, ranks_on

    hosts, request = job["hosts"], job["request"]
    has_tasks = bool(request["tasks"] or request["tasks_per_host"])
    ranks = (
        ranks_on(it["slots"], it["tasks"] if has_tasks else None, request["cpus_per_task"]) for it in hosts
    )
    known = {
        "numeric_id": raw_id(job),
        "x": job["name"],
        "q": job["queue"],
        "u": job["user"],
        "project": job["project"] or "",
        "host_list": fold_in_order(it["name"] for it in hosts),
        "host_count": len(hosts),
        "task_count": sum(it["tasks"] or it["slots"] for it in hosts),
        "slots_by_host": fold_counts(it["slots"] for it in hosts),
        "ranks_by_host": fold_counts(ranks),
    }
    texts = {name: fill_pattern(it, lambda word: str(known[word])) for name, it in patterns.items()}
    return {name: text for name, text in texts.items() if text}
