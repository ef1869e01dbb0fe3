"""Load vectors, rounds and control links: which hosts are in reach."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from itertools import chain, repeat

from rmgr.core.jobs import attempts, control, falsestarts, orders
from rmgr.core.ops import locks, modes, reports, reservations
from rmgr.core.state.effects import LinkWork
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import NOTHING, Host, Reach
from rmgr.model.reasons import Reason
from rmgr.model.records import RESTORE_HOLDER
from rmgr.policy.controlled import owners_objections, refusal
from rmgr.wire.messages import AskLoad, Hello, Ping, Vector, Welcome

# After a start or a stall, hosts with no link are not judged while others keep reconnecting.
PATIENCE_SECONDS = 3.0
MAX_PATIENCE_SECONDS = 120.0
_CLOCK_STEP_SECONDS = 1.0


def take_vectors(state: State, vectors: Iterable[tuple[Host, Vector]]) -> None:
    for host, vector in vectors:
        take_vector(state, host, vector)


def take_vector(state: State, host: Host, vector: Vector) -> None:
    if vector.sequence <= host.sequence:
        return
    host.sequence, host.clock, host.heard_round = vector.sequence, vector.clock, state.round
    if vector.cut_off and host.link is not None:
        close_link(state, host)
    if host.link is None:
        waited = state.round - host.unlinked_round >= state.compiled.cluster.inactivity_limit
        if waited or host.reach == "unavail":
            _set_reach(state, host, "unreach")
    was_calm = host.calm
    _take_load(state, host, vector)
    if host.stopped or host.controlled.locks or not (was_calm and host.calm):
        control.review_host(state, host, fresh_load=True)


def _take_load(state: State, host: Host, vector: Vector) -> None:
    load = vector.load
    if not math.isfinite(sum(load.values())):
        load = {name: value for name, value in load.items() if math.isfinite(value)}
    host.controlled.load, host.stale = load, vector.stale
    host.unready, host.gpus_withheld = (
        vector.unready,
        _withheld(host, vector) if vector.gpus_in_use else NOTHING,
    )
    if vector.scratch != host.scratch_total:
        host.scratch_total = vector.scratch
        host.forget_admits()
    if state.compiled.shared_indices:
        _share(state, host, load)
    follow_load(state, host)


def _withheld(host: Host, vector: Vector) -> dict[str, str]:
    uuids = host.machine.gpus or tuple(host.cards)
    whys = chain(vector.gpus_why, repeat("is in use outside rmgr"))
    return {uuids[n]: why for n, why in zip(vector.gpus_in_use, whys, strict=False) if 0 <= n < len(uuids)}


def follow_load(state: State, host: Host) -> None:
    profile = host.profile
    host.calm = profile.calm.holds(host.controlled.load, host.controlled.facts)
    if host.controlled.owner_rules:
        # So that every vector is reviewed.
        host.calm = False
        host.objections = tuple(owners_objections(host.controlled, state.compiled.book.zone, state.now.wall))
    if profile.max_load is None or profile.ideal_load is None:
        host.overloaded = False
    elif "r1m" in host.controlled.load:
        host.overloaded = host.load_average() >= (profile.ideal_load if host.overloaded else profile.max_load)
    refusals = host.refusals(state.now.wall) if not host.calm else ()
    if host.reach == "live" and host.told_busy != (host.is_held_back() or bool(refusals)):
        host.told_busy = not host.told_busy
        state.emit("host.busy" if host.told_busy else "host.ok", host.name, (*host.obstacles(), *refusals))
    if host.rank is not None or host.slots_used < host.slots_total:
        state.open_hosts.update(host, state.now.mono)
    # Blocked classes look at this host again only if the vector changes what it would admit.
    admits: object = None
    if host.rank is not None and host.calm and profile.max_load is None and not host.gpus_withheld:
        admits = "all"
    if not state.line.classes or (host.rank is None and not state.compiled.preempts):
        host.admits = admits
        return
    admits = admits or (
        host.takes_jobs(),
        tuple(host.gpus_withheld),
        profile.max_load is not None and host.projected_load(state.now.mono) < profile.max_load,
        host.calm
        or [refusal(host.controlled, rules, state.now.wall) is None for rules in profile.refusing_rules],
    )
    if admits != host.admits:
        host.admits = admits
        state.host_changed(host)
    elif state.line.watching_load:
        state.changes.resampled_hosts[host] = None
        state.changes.pass_due = True


def _share(state: State, host: Host, load: dict[str, float]) -> None:
    """A shared index has one reporter: the first to supply it, until that one stops."""
    for name in state.compiled.shared_indices:
        offered = load.pop(name, None) if name in host.profile.probes else None
        value, reporter = state.shared.get(name, (None, host))
        if reporter is host and offered != value:
            _set_shared(state, name, offered, host)
            value = offered
        if value is None:
            load.pop(name, None)
        else:
            load[name] = value


def _set_shared(state: State, name: str, value: float | None, reporter: Host) -> None:
    if value is None:
        del state.shared[name]
    else:
        state.shared[name] = (value, reporter)
    for host in state.hosts:
        if host is not reporter and host.controlled.load:
            if value is None:
                host.controlled.load.pop(name, None)
            else:
                host.controlled.load[name] = value
            host.calm = False
            if host.profile.refusing_rules or state.line.watching_load:
                state.defer(_follow_shared, host)


def _follow_shared(state: State, host: Host) -> None:
    if host.controlled.load:
        state.todo.to_review[host] = None
        follow_load(state, host)


def withdraw_shared(state: State, host: Host) -> None:
    for name in [name for name, (_, reporter) in state.shared.items() if reporter is host]:
        _set_shared(state, name, None, host)


def open_link(state: State, host: Host, link: int, hello: Hello) -> None:
    """The agent has shown its key. Both sides now say all that they know."""
    if host.link is not None:
        close_link(state, host)
    before = host.record.machine
    rebooted = before is not None and before.boot_id != hello.machine.boot_id
    if hello.machine != before:
        host.record.machine = hello.machine.shared()
        state.hosts.fit_out(host, host.profile)
        state.changes.hardware += 1
        state.save_host(host)
    if state.now.mono < state.patient_until:
        state.patient_until = max(
            state.patient_until, min(state.now.mono + _patience(state), state.patience_bound)
        )

    # Changes come before the link, so that the agent's first word of its locks already has them.
    for change in hello.lock_changes:
        locks.adopt_change(state, host, change)
    host.link, host.session, host.link_phase, host.heard_round = link, link, link % 240, state.round
    host.sequence, host.clock, host.cached = hello.vector.sequence, hello.vector.clock, ()
    state.send(host, Welcome(state.stamp(), orders.settings_of(state, host), orders.locks_of(host)))
    if orders.calm_rounds(state) > 1:
        # At once, since vectors cost most while all hosts are coming back.
        state.send(host, orders.ping(state, host))
    was, host.reach, host.controlled.live = host.reach, "live", True
    _take_load(state, host, hello.vector)
    host.strays = None if host.record.restored_below is None else {}
    for report in hello.reports:
        reports.take_report(state, host, report)
    if host.strays == {}:
        host.strays = host.record.restored_below = None
        state.save_host(host)
    reported = {(report.job, report.attempt) for report in hello.reports}
    for job in list(host.jobs.values()):
        stage = host.parts[job.id].stage
        # An order that never arrived is sent again, unless a reboot has wiped out the proof of that.
        missing = stage in ("running", "suspended") or (stage == "sent" and rebooted)
        if missing and (job.id, job.record.attempt) not in reported:
            detail = "it has rebooted" if rebooted else "its agent has no record of the job"
            if job.record.held_by == RESTORE_HOLDER:
                detail = "it ended after the backup that was restored, and may have succeeded"
            attempts.lose_part(state, job, host, Reason("host_lost", host.name, detail=detail))
    modes.resend(state, host, rebooted)
    _follow_reach(state, host, announce=was in ("unavail", "unreach") or before is None)
    state.todo.to_order.update(host.jobs)
    state.todo.to_review[host] = None


def close_link(state: State, host: Host) -> None:
    if host.link is not None:
        state.link_work.append(LinkWork(host.link, None))
        host.link, host.unlinked_round = None, state.round
        state.host_changed(host)


def _set_reach(state: State, host: Host, reach: Reach) -> None:
    if reach == host.reach:
        return
    host.reach, host.controlled.live = reach, False
    close_link(state, host)
    if reach == "unavail":
        host.controlled.load, host.stale, host.overloaded, host.calm = {}, (), False, False
        withdraw_shared(state, host)
    _follow_reach(state, host, announce=True)


def _follow_reach(state: State, host: Host, announce: bool) -> None:
    if host.record.unavail != (host.reach == "unavail"):
        host.record.unavail = not host.record.unavail
        state.save_host(host)
    if announce:
        status = host.reach if not host.in_reach else "busy" if host.told_busy else "ok"
        state.emit(f"host.{status}", host.name, (*host.obstacles(), *host.refusals(state.now.wall)))
    if host.in_reach:
        host.lost_at = None
    else:
        note_lost(state, host)
    for job in list(host.jobs.values()):
        if attempts.is_unordered(job) and not host.in_reach:
            attempts.take_back(state, job, Reason(f"host_{host.reach}", host.name))
        else:
            attempts.follow_parts(state, job)
    falsestarts.follow_reach(state, host)
    state.host_changed(host)


def orphan_margin(state: State, orphan_after: float) -> float:
    """For two clocks that run at different rates, and for the kill to take effect."""
    return max(1.0, 2 * state.compiled.cluster.exchange_interval) + orphan_after / 20


def note_lost(state: State, host: Host) -> None:
    """The host has no link from now on, so no lease there can reach past now plus `orphan_after`."""
    if host.lost_at is not None:
        return
    host.lost_at = state.now.mono
    for job in host.jobs.values():
        if (after := job.record.orphan_after) is not None:
            give_up = partial(_give_up, name=host.name, id=job.id, lost_at=host.lost_at)
            state.at(host.lost_at + after + orphan_margin(state, after), give_up)


def _give_up(state: State, name: str, id: str, lost_at: float) -> None:
    host = state.hosts.exactly(name)
    if host and host.lost_at == lost_at and (job := host.jobs.get(id)):
        attempts.lose_part(state, job, host, Reason("orphaned", host.name))


def _patience(state: State) -> float:
    return max(PATIENCE_SECONDS, 3 * state.compiled.cluster.exchange_interval)


def be_patient(state: State) -> None:
    # Agents that are linked to a frozen leader wait this much longer before they look for another.
    state.patient_until = state.now.mono + _patience(state) + orders.handshake_seconds(state)
    state.patience_bound = state.now.mono + max(MAX_PATIENCE_SECONDS, _patience(state))


def run_round(state: State, late_seconds: float = 0.0) -> None:
    cluster = state.compiled.cluster
    offset = state.now.wall - state.now.mono
    if abs(offset - state.wall_offset) > _CLOCK_STEP_SECONDS:
        state.wall_offset = offset
        locks.restate_deadlines(state)
    reservations.run_round(state)
    if late_seconds > cluster.exchange_interval:
        # The master slept: vectors may lie unread, and agents may have given up their links.
        be_patient(state)
        return
    state.round += 1
    state.changes.version += 1
    for queue in state.queues.values():
        was, queue.told_open = queue.told_open, queue.is_open(state.compiled.book, state.now.wall)
        if was not in (None, queue.told_open):
            state.emit("queue.opened" if queue.told_open else "queue.closed", queue.name, "by its window")
    if state.now.mono < state.patient_until:
        _wait_for_links(state)
    _sweep(state)


def _wait_for_links(state: State) -> None:
    awaited = [host for host in state.hosts if host.reach != "unavail" and host.link is None]
    for host in awaited:
        host.heard_round = host.unlinked_round = state.round
    if not awaited:
        state.patient_until = state.now.mono


def _sweep(state: State) -> None:
    """It looks at as little of a host as it can, since few of 10,000 are in the processor's cache."""
    cluster, round = state.compiled.cluster, state.round
    limit, rounds_between_pings = cluster.inactivity_limit, orders.rounds_between_pings(state)
    silence, calm, usage = (
        orders.silence_limit(state),
        orders.calm_rounds(state),
        orders.rounds_between_usage(state),
    )
    for host in state.hosts:
        if (silent := round - host.heard_round) > limit:
            if silent > limit + cluster.retry_limit:
                if host.reach != "unavail":
                    state.defer(_lose_if_silent, host)
            elif host.link is not None:
                state.link_work.append(LinkWork(host.link, AskLoad()))
        turn = round + host.link_phase
        if turn % (limit if host.leases else rounds_between_pings) == 0 and host.link is not None:
            ping = Ping(host.clock, silence, 1 if host.leases else calm, turn % usage == 0)
            state.link_work.append(LinkWork(host.link, ping))


def _lose_if_silent(state: State, host: Host) -> None:
    cluster = state.compiled.cluster
    if state.round - host.heard_round > cluster.inactivity_limit + cluster.retry_limit:
        _set_reach(state, host, "unavail")
