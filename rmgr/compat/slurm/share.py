"""The share of its job that srun's options ask for."""

from __future__ import annotations

import os

from rmgr.compat import values
from rmgr.compat.slurm.options import Options
from rmgr.compat.slurm.request import map_by
from rmgr.compat.slurm.shape import Shape, ceiling
from rmgr.model.errors import invalid, quoted
from rmgr.model.hostnames import short_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

OF_A_SIZE = (
    *("ntasks", "nodes", "ntasks-per-node", "cpus-per-task", "gpus-per-task"),
    *("nodelist", "nodefile", "exclude", "mincpus"),
)


def step_request(job: Json, options: Options, flags: set[str]) -> tuple[Json, str | None]:
    """With Slurm's warning, if any. `flags` are the options that were typed: the others give way to them."""
    shape = Shape(options)
    hosts = _usable_hosts(job, shape, options)
    if "nodes" not in flags and (shape.hosts or shape.excluded or "relative" in options):
        shape.fewest_hosts = shape.most_hosts = None
    warning = shape.fit_hosts_to_tasks() if {"nodes", "ntasks"} <= flags else None
    if (shape.fewest_hosts or 0) > len(hosts):
        raise invalid(f"Only allocated {len(hosts)} nodes asked for {shape.fewest_hosts}")
    count = min(shape.most_hosts or len(hosts), len(hosts))
    tasks, count = _tasks_and_hosts(shape, flags, hosts, count)
    shape.tasks = tasks
    size = shape.cpus_of_a_task(count) or 1
    if not flags & {"cpus-per-task", "cpus-per-gpu"} and _room(hosts, count, size) < tasks:
        size = 1
    request = {
        "name": options.get("job-name") or None,
        "tasks": tasks,
        "host_count": count,
        "cpus_per_task": size,
        "tasks_per_host": shape.tasks_per_host,
        "hosts": [host["name"] for host in hosts] if hosts != job["hosts"] else None,
        "map_by": options.read("distribution", map_by) or "block",
        "oversubscribe": "overcommit" in options,
        "share": _share(options, flags),
    }
    each = shape.tasks_per_host or ceiling(tasks, count)
    request |= _gpus(job, shape, options, count, each)
    gpus = request.get("gpus") or (shape.gpus_per_task or 0) * each
    mem = shape.mem or (shape.mem_per_cpu or 0) * size * each or (shape.mem_per_gpu or 0) * gpus
    in_all = None if job["request"]["mem_per_host"] else job["request"]["mem"]
    if in_all and shape.mem is None and not mem and request["share"] == "exact":
        # Memory for the whole job, such as a queue's default, goes with the slots as Slurm's default does.
        mem = in_all * size * each // sum(host["slots"] for host in job["hosts"])
    return request | {"mem_per_host": mem or None}, warning


def _usable_hosts(job: Json, shape: Shape, options: Options) -> list[Json]:
    def named(name: str) -> Json | None:
        return next((it for it in job["hosts"] if name in (it["name"].lower(), short_name(it["name"]))), None)

    hosts = job["hosts"][options.read("relative", lambda text: values.whole(text, 0)) :]
    unavailable = f"Unable to create step for job {job['id']}: Requested node configuration is not available"
    for name in shape.hosts:
        if not named(name):
            raise invalid(f"{unavailable}: {quoted(name)} is not one of its hosts")
    wanted, unwanted = list(map(named, shape.hosts)) or hosts, list(map(named, shape.excluded))
    if not (hosts := [host for host in hosts if host in wanted and host not in unwanted]):
        raise invalid(f"{unavailable}: none of its hosts is left")
    return hosts


def _room(hosts: list[Json], count: int, size: int, each: int | None = None) -> int:
    """For tasks of that size, on the largest hosts, with at most `each` on one."""
    rooms = sorted((host["slots"] // size for host in hosts), reverse=True)[:count]
    return sum(min(room, each or room) for room in rooms)


def _tasks_and_hosts(shape: Shape, flags: set[str], hosts: list[Json], count: int) -> tuple[int, int]:
    tasks, each = shape.tasks, shape.tasks_per_host
    if (
        tasks
        and "ntasks" not in flags
        and flags & {"nodes", "nodelist", "exclude", "relative", "ntasks-per-node"}
    ):
        # The job's count of tasks is for all of its hosts.
        room = _room(hosts, count, shape.cpus_per_task or 1)
        tasks = each * count if each else max(count if "nodes" in flags else 1, min(tasks, room))
        if each and tasks > (fitting := _room(hosts, count, 1, each)) >= (shape.tasks or 0):
            tasks = fitting
    if not (tasks or each) and shape.cpus_per_task:
        # As in Slurm, with no count the tasks fill the job's CPUs.
        tasks = _room(hosts, count, shape.cpus_per_task)
    tasks = tasks or (each or 1) * count
    if each and "ntasks-per-node" in flags and "nodes" not in flags:
        count = min(count, ceiling(tasks, each))
    count = min(count, tasks)
    if (each and tasks > each * count) or (each and "ntasks-per-node" not in flags and tasks != each * count):
        shape.tasks_per_host = None
    return tasks, count


def _share(options: Options, flags: set[str]) -> str:
    if options.keys() & {"overlap", "external-launcher"}:
        return "overlap"
    if "whole" not in options and (options.keys() & {"exact", "exclusive"} or "cpus-per-task" in flags):
        return "exact"
    # It would wait for ever for the step that it is in.
    return "overlap" if "SLURM_STEP_ID" in os.environ else "hosts"


def _gpus(job: Json, shape: Shape, options: Options, count: int, each: int) -> Json:
    binding = options.get("gpu-bind", "").removeprefix("verbose").lstrip(",")
    kind, _, number = binding.partition(":")
    if kind not in ("", "none", "closest", "per_task") and binding != "single:1":
        raise invalid(f"--gpu-bind={binding} cannot be honoured: use none, single:1 or per_task:N")
    per_task = values.whole(number) if kind in ("per_task", "single") else shape.gpus_per_task or None
    gpus = ceiling(shape.gpus_in_all, count) if shape.gpus_in_all is not None else shape.gpus
    # A launcher's daemon starts all of the ranks on its host.
    if "external-launcher" in options:
        return (
            {"gpus": min(len(host["gpus"]) for host in job["hosts"])}
            if job["request"]["gpus_per_task"]
            else {}
        )
    if kind == "none" and (per_task := per_task or job["request"]["gpus_per_task"]):
        return {"gpus": gpus or per_task * each}
    if gpus is not None and per_task and gpus < per_task * each:
        per_task = None
    return {"gpus": gpus, "gpus_per_task": per_task}
