"""A host's status as users see it: its own, and what its queues and its jobs add to that."""

from __future__ import annotations

from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.model.reasons import Reason
from rmgr.model.views import HostStatus
from rmgr.policy.controlled import refusal


def _refusal_of(state: State, host: Host, name: str) -> Reason | None:
    """Why no job of that queue starts there."""
    queue, rules = state.queues[name], host.profile.rules[name]
    if queue.paused:
        return Reason("queue_paused", detail=name)
    for job in host.stopped.values():
        if state.queues[job.record.queue].config.priority >= queue.config.priority:
            return Reason("host_suspended_job", host.name, by=job.id)
    if rules.can_refuse and not host.calm and host.reach == "live":
        return refusal(host.controlled, rules, state.now.wall)
    return None


def status_of(state: State, host: Host) -> HostStatus:
    status, queues = host.status(state.now.wall), host.profile.queues
    if status == "ok" and queues and all(_refusal_of(state, host, name) for name in queues):
        return "busy"
    return status


def reasons_of(state: State, host: Host) -> list[Reason]:
    """Why it takes no job. One that is `ok` may have reasons too, where free slots would mislead."""
    wall = state.now.wall
    reserved = [it.reason(host.name) for it in host.reservations if it.is_on(wall)]
    if own := [*host.obstacles(), *reserved, *host.refusals(wall)]:
        return own
    refusals = {name: _refusal_of(state, host, name) for name in sorted(host.profile.queues)}
    found = list(dict.fromkeys(filter(None, refusals.values())))
    if not refusals:
        return [Reason("host_no_queue", host.name)]
    if all(refusals.values()):
        return found
    if host.exclusive_job:
        return [Reason("host_exclusive", host.name, by=host.exclusive_job)]
    note = f"until then it takes only jobs of {', '.join(name for name in refusals if not refusals[name])}"
    return [Reason(it.code, it.host, by=it.by, note=note) for it in found if it.code == "host_suspended_job"]
