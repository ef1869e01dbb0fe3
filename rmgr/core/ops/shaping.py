"""Works a job's slots out from its tasks and hosts."""

from __future__ import annotations

from msgspec.structs import replace

from rmgr.core.state.classes import host_bounds
from rmgr.model.errors import invalid
from rmgr.model.limits import OPEN_SLOTS
from rmgr.model.records import Needs
from rmgr.model.requests import JobRequest


def shaped(request: JobRequest, needs: Needs, may_span: bool) -> Needs:
    """`needs` has the request's fields as they were given. `may_span`: its queue offers the environment `mpi`."""
    if needs.max_hosts and not needs.min_hosts:
        needs = replace(needs, min_hosts=1)
    if not needs.has_tasks:
        return needs
    if request.max_slots or request.slots_per_host or (request.slots and request.tasks):
        raise invalid("give the job's size either in slots, or in tasks and hosts")
    if request.slots and request.slots % needs.task_slots:
        raise invalid(f"{request.slots} slots are not a whole number of tasks of {needs.task_slots}")
    if request.slots:
        # Slots are on one host, unless the job says otherwise.
        spans = needs.pe or needs.min_hosts or needs.tasks_per_host
        needs = replace(
            needs, tasks=request.slots // needs.task_slots, min_hosts=needs.min_hosts if spans else 1
        )
    fewest, most = host_bounds(needs)
    if fewest > most:
        raise invalid(_why_no_hosts_fit(needs))
    if fewest == 1 and not (may_span or needs.pe):
        most = 1
    needs = _with_gpus(needs, fewest, most, asked=request.gpus or 0)
    if needs.slots > OPEN_SLOTS:
        raise invalid(f"its tasks come to {needs.slots} slots, and the most is {OPEN_SLOTS}")
    return needs


def _why_no_hosts_fit(needs: Needs) -> str:
    if needs.min_hosts and needs.max_hosts and needs.max_hosts < needs.min_hosts:
        return f"the range of hosts {needs.min_hosts}-{needs.max_hosts} ends before it begins"
    if (needs.min_hosts or 1) > (needs.tasks or 0):
        return f"{needs.tasks} tasks are too few for {needs.min_hosts} hosts"
    hosts = needs.max_hosts or needs.min_hosts
    return f"{needs.tasks} tasks do not fit {hosts} hosts, with {needs.tasks_per_host} on each"


def _with_slots(needs: Needs, fewest: int, most: int) -> tuple[Needs, int | None]:
    """With the tasks on each host, if all have the same number."""
    size, tasks = needs.task_slots, needs.tasks
    if most == 1:
        tasks = tasks or needs.tasks_per_host or 1
        return replace(needs, slots=tasks * size, pe=None if needs.pe == "mpi" else needs.pe), tasks
    needs = replace(needs, pe=needs.pe or "mpi")
    if tasks and tasks != fewest * (needs.tasks_per_host or 1):
        return replace(needs, slots=tasks * size), None
    each = needs.tasks_per_host or 1
    widest = None if tasks or most == fewest else min(most * each * size, OPEN_SLOTS)
    return replace(needs, slots=fewest * each * size, max_slots=widest, slots_per_host=each * size), each


def _with_gpus(given: Needs, fewest: int, most: int, asked: int) -> Needs:
    needs, each = _with_slots(given, fewest, most)
    in_all, tasks = needs.gpus_per_job, needs.tasks
    if per_task := needs.gpus_per_task:
        if each:
            return replace(needs, gpus=max(asked, per_task * each))
        if asked:
            raise invalid(
                "its hosts may get different numbers of tasks, so give GPUs for each task or each host"
            )
        return replace(needs, gpus=0, task_gpus=per_task)
    if not in_all or asked:
        return needs
    if (fewest == most or (each and not needs.max_slots)) and in_all % fewest == 0:
        return replace(needs, gpus=in_all // fewest)
    if tasks and not each and in_all % tasks == 0:
        return replace(needs, gpus=0, task_gpus=in_all // tasks)
    if fewest == 1:
        return _with_gpus(given, 1, 1, asked)
    raise invalid(
        f"{in_all} GPUs cannot be shared evenly among its hosts or its tasks; give GPUs for each host"
    )
