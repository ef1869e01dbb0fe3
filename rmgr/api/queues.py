"""Routes for queues and parallel environments."""

from __future__ import annotations

import math

from msgspec.structs import asdict

from rmgr.api.call import Call, Paging
from rmgr.api.jobviews import when
from rmgr.api.routing import Routes
from rmgr.core.ops import modify
from rmgr.core.ops.admission import find_queue
from rmgr.core.state.facts import State
from rmgr.core.state.queues import Queue
from rmgr.model import requests, views
from rmgr.model.config import PeConfig
from rmgr.model.views import Page

routes = Routes()
LIVE_STATES = ("pending", "running", "suspended", "unknown")


async def _empty_by(call: Call, queue: Queue) -> float | None:
    """If its pending jobs ran one after another, once the last running one has reached its limit."""
    if not any(queue.counts.values()) or queue.paused:
        return None
    state = call.state
    end = state.now.mono
    async for jobs in call.in_turns(list(queue.booked.values())):
        ends = [job.timeline_key[0] if job.timeline_key else math.inf for job in jobs if job.controlled]
        end = max([end, *ends])
        if end == math.inf:
            return None
    async for jobs in call.in_turns(list(state.jobs.values()) if queue.counts["pending"] else []):
        for job in jobs:
            record = job.record
            if record.queue == queue.name and not record.parts and not record.finished and job.weight():
                if record.needs.time is None or record.held_by or record.reasons:
                    return None
                end = max(end, job.begins_at) + record.needs.time * job.weight()
    # Past the year 9999 there is no way to write it.
    return state.now.to_wall(end) if end - state.now.mono < 1e11 else None


async def _queue_view(call: Call, queue: Queue) -> views.Queue:
    empty_by, in_reach = await _empty_by(call, queue), 0
    async for hosts in call.in_turns(list(queue.hosts)):
        in_reach += sum([host.in_reach for host in hosts])
    state, config = call.state, queue.config
    return views.Queue(
        name=queue.name,
        description=config.description,
        priority=config.priority,
        default=queue.name == state.compiled.cluster.default_queue,
        enabled=queue.enabled,
        paused=queue.paused,
        open=queue.is_open(state.compiled.book, state.now.wall),
        counts={name: queue.counts[name] for name in LIVE_STATES},
        slots=state.pools["slots", "queue", queue.name],
        mem=state.pools["mem", "queue", queue.name],
        hosts=len(queue.hosts),
        hosts_in_reach=in_reach,
        idle_since=when(queue.record.idle_since),
        empty_by=when(empty_by),
        max_running=config.max_running,
        max_running_per_user=config.max_running_per_user,
        limits={bound: asdict(getattr(config, bound)) for bound in ("min", "max", "default", "total")},
        kill_grace=config.kill_grace,
        preempts=list(config.preempts),
        preempt_by=config.preempt_by,
    )


@routes.add("GET", "/v1/queues", dashboard=True)
async def list_queues(call: Call, query: Paging) -> Page[views.Queue]:
    """List queues, by priority."""
    state = call.state
    page = call.page_of(sorted(state.queues.values(), key=lambda queue: -queue.config.priority), query)
    shown: Page[views.Queue] = call.page([], page.next)
    shown.items = [await _queue_view(call, queue) for queue in page.items]
    return shown


@routes.add("GET", "/v1/queues/{name}")
async def get_queue(call: Call, name: str) -> views.Queue:
    """One queue."""
    return await _queue_view(call, find_queue(call.state, name))


@routes.add("PATCH", "/v1/queues/{name}")
async def switch_queue(call: Call, name: str, body: requests.QueueChanges) -> views.Queue:
    """Enable, disable, pause or unpause a queue.

    For admins.
    """
    queue = find_queue(call.state, name)
    call.once(lambda: call.term.apply(modify.switch_queue, call.caller, queue, body))
    return await _queue_view(call, queue)


def _pe_view(state: State, name: str, pe: PeConfig) -> views.Pe:
    return views.Pe(
        name=name,
        slots=views.Use(pe.slots, state.pools["pe", name]),
        queues=[q.name for q in state.queues.values() if q.config.pes is None or name in q.config.pes],
        users=None if pe.users is None else list(pe.users),
        deny_users=list(pe.deny_users),
        allocation_rule=pe.allocation_rule,
        start_command=pe.start_command,
        stop_command=pe.stop_command,
        control_slaves=pe.control_slaves,
        job_is_first_task=pe.job_is_first_task,
        urgency_slots=pe.urgency_slots,
        accounting_summary=pe.accounting_summary,
    )


@routes.add("GET", "/v1/pes")
async def list_pes(call: Call, query: Paging) -> Page[views.Pe]:
    """List parallel environments."""
    state = call.state
    return call.page_of([_pe_view(state, name, pe) for name, pe in state.compiled.config.pes.items()], query)
