"""Jobs as the API shows them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from datetime import datetime
from functools import partial
from typing import get_args

from msgspec.structs import replace

from rmgr.api.call import Call
from rmgr.api.rows import Row, row_of
from rmgr.core.jobs import attempts, dependencies, falsestarts, ledger, orders, pending, use
from rmgr.core.ops import modes, requeue, saves
from rmgr.core.scheduler import calendar
from rmgr.core.scheduler.explain import HostTest, brief_reason, explain, learn_fit, why_never
from rmgr.core.state.classes import JobClass, rule_of, smallest_shape
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model import views
from rmgr.model.clock import format_instant, instant
from rmgr.model.config import DEFAULT_PES
from rmgr.model.fields import Placement, Process
from rmgr.model.hostnames import fold_names
from rmgr.model.kinds import HostLimit, Terminal
from rmgr.model.measures import cpu_use
from rmgr.model.notices import mail_warnings
from rmgr.model.reasons import Reason, word
from rmgr.model.records import FINAL_STATES, RESTORE_HOLDER, JobRecord, Part
from rmgr.model.structs import carried
from rmgr.model.units import format_duration
from rmgr.policy import jobcontrol

JOB_STATES: tuple[str, ...] = get_args(views.JobState)
_MAX_RANGES_SHOWN = 1000
_MAX_BARS_SHOWN = 20
_SPANNING = DEFAULT_PES["mpi"]


def when(wall: float | None) -> datetime | None:
    return None if wall is None else instant(wall)


def reason_view(reason: Reason) -> views.Reason:
    return views.Reason(reason.code, reason.host, reason.index, reason.value, reason.threshold, word(reason))


def job_view(state: State, job: Job, row: Row | None = None) -> views.Job:
    record, mono = job.record, state.now.mono
    result = record.result if record.finished else None
    # One that was read from the store has no running clock.
    live = state.jobs.get(job.id) is job
    counts = unstarted = None
    if job.array and record.array:
        counts = _counts(job)
        few = len(job.array.unstarted.bounds) <= 2 * _MAX_RANGES_SHOWN
        unstarted = job.array.indices.describe(job.array.unstarted) if few else None
    parts = record.parts
    run_seconds = job.run_seconds(mono) if live else record.run_seconds
    cpu_seconds, peak_mem = (
        sum((part.cpu_seconds for part in parts), 0.0),
        sum(part.peak_mem for part in parts),
    )
    of_tasks = sum(part.task_cpu_seconds for part in parts)
    measures = use.measures_of(parts)
    return views.Job(
        id=job.id,
        name=record.name,
        user=record.user,
        queue=record.queue,
        state=record.state,
        finished=record.finished,
        held=record.held_by is not None and not record.finished,
        urgent=record.urgent_by is not None,
        reasons=[reason_view(reason) for reason in _reasons(state, job)],
        request=_request_view(record),
        hosts=[_allocation(state, record, part) for part in record.parts],
        attempt=record.attempt,
        exit_code=result.exit_code if result else None,
        signal=result.signal if result else None,
        end_reason=result.reason.code if result else None,
        submitted_at=instant(record.submitted_at),
        started_at=when(record.started_at),
        ended_at=when(record.ended_at),
        run_seconds=round(run_seconds, 3),
        suspended_seconds=round(job.suspended_seconds(mono) if live else record.suspended_seconds, 3),
        cpu_seconds=round(cpu_seconds, 3),
        peak_mem=peak_mem,
        counts=counts,
        unstarted=unstarted,
        row=row,
        port=record.port,
        steps=record.step_count,
        restarts=max(0, record.attempt - record.unstarted_attempts - bool(parts)),
        project=record.project,
        warnings=mail_warnings(state.compiled.config.mail, record),
        # With the run time of the same report.
        cpu_use=cpu_use(
            cpu_seconds + of_tasks, peak_mem, record.run_seconds, sum(part.slots for part in parts)
        ),
        gpu_seconds=None if job.array else round(use.count_gpus(parts) * run_seconds, 3),
        gpu_use=measures.gpu_use if measures else None,
        peak_gpu_mem=measures.peak_gpu_mem if measures else None,
    )


def _counts(job: Job) -> dict[str, int]:
    array, totals = job.array, job.record.array
    assert array and totals
    counts = {name: array.counts[name] + totals.finished.get(name, 0) for name in JOB_STATES}
    counts["pending"] += len(array.unstarted)
    return counts


def is_in(job: Job, states: Collection[str]) -> bool:
    """An array is in each state that one of its elements is in."""
    array, totals = job.array, job.record.array
    if not (array and totals):
        return job.record.state in states
    return any(array.counts.get(state) or totals.finished.get(state) for state in states) or (
        "pending" in states and bool(array.unstarted)
    )


def _allocation(state: State, record: JobRecord, part: Part) -> views.Allocation:
    gpus = list(part.gpus)
    if part.gpu_positions:
        uuids = list(host.cards) if (host := state.hosts.exactly(part.host)) else []
        gpus = [uuids[n] if n < len(uuids) else str(n) for n in part.gpu_positions]
    most = next((pick.max_slots for pick in record.needs.hosts if pick.name == part.host), None)
    return views.Allocation(part.host, part.slots, most, gpus, list(part.cpus), part.tasks or None)


def _request_view(record: JobRecord) -> views.Request:
    needs, launch = record.needs, record.launch
    hosts = len(record.parts) or smallest_shape(needs, rule_of(needs, _SPANNING if needs.pe else None))[1]
    slots = sum(part.tasks * needs.task_slots or part.slots for part in record.parts)
    mem = needs.mem_for(slots or needs.slots, hosts)
    return views.Request(
        **carried(Placement, needs, pe=record.pe or needs.pe, mem=mem or None),
        **carried(Process, launch),
        command=list(launch.command),
        script=launch.script is not None,
        use=dict(needs.use),
        hosts=[HostLimit(pick.name, pick.slots, pick.max_slots) for pick in needs.hosts],
        array=record.array.indices if record.array else None,
        array_limit=record.array.limit if record.array else None,
        each=list(launch.columns),
        depend=record.depend,
        begin=when(record.begin),
        priority=record.priority,
        rerunnable=record.rerunnable,
        notify=list(record.notify),
        mail_to=list(record.mail_to),
        retries=record.retries,
        queues=[choice.queue for choice in record.choices],
        singleton=record.singleton,
        ulimits=dict(launch.ulimits),
        terminal=Terminal(*launch.terminal) if launch.terminal else None,
        notes=dict(record.notes),
        requires=list(needs.requires),
    )


def _class_of(state: State, job: Job) -> JobClass | None:
    """Of a job with several queues, the first that could ever take it."""
    line = state.line
    if job not in line.class_of and job.parent and pending.is_waiting(job):
        job = job.parent
    first = line.class_of.get(job)
    if not first or job not in line.also_in:
        return first
    return next(
        (it for it in (first, *line.also_in[job]) if brief_reason(state, it).code != "never_fits"), first
    )


def _reasons(state: State, job: Job) -> list[Reason]:
    record = job.record
    if record.finished:
        notes = [Reason("files", detail=note) for note in saves.notes_of(record)]
        if record.result and record.result.unsaved and record.result.reason.code != "unsaved":
            notes.append(Reason("unsaved", record.parts[0].host, detail=record.result.unsaved))
        return [record.result.reason, *notes] if record.result else []
    if record.parts:
        in_between = _in_between(state, job) if job.controlled else []
        # What would keep it suspended no longer does.
        thawed = record.ending is not None and record.state == "running"
        return in_between if thawed else [*record.reasons, *in_between]
    if job.array and record.state != "pending":
        alike = next((m for m in job.array.elements.values() if m.record.state == record.state), None)
        return _reasons(state, alike) if alike else []
    if job.array and not job.array.unstarted:
        return _reasons(state, next(iter(job.array.elements.values()))) if job.array.elements else []
    if own := pending.own_obstacles(state, job):
        return own
    klass = _class_of(state, job)
    return [pending.array_limit(job) or (brief_reason(state, klass) if klass else Reason("queued"))]


def _in_between(state: State, job: Job) -> list[Reason]:
    """What has been ordered or lost sight of, as opposed to what is so."""
    record = job.record
    reasons = [
        Reason(f"host_{host.reach}", host.name)
        for part in record.parts
        if part.stage != "ended" and (host := state.hosts.exactly(part.host)) and not host.in_reach
    ]
    reasons += [notice for part in record.parts if part.stage != "ended" for notice in part.notices]
    reasons += [
        Reason("displacing", host.name, detail=other.id) for other, host in attempts.yet_to_leave(state, job)
    ]
    if record.needs.mode and record.parts[0].stage == "booked":
        reasons += [
            Reason("entering_mode", h.name, detail=record.needs.mode)
            for h in modes.hosts_not_in_mode(state, job)
        ]
    for part in job.unconfirmed_parts()[:1]:
        if record.ending and (host := state.hosts.exactly(part.host)) and not host.in_reach:
            held = f"it counts against limits until the host is back, or an admin runs rmgr host remove {host.name}"
            reasons.append(Reason("ending", part.host, detail=word(record.ending.reason), note=held))
        elif record.ending and part.stage == "running" and not (job.controlled and job.controlled.finishing):
            grace, detail = orders.grace_of(state, record), word(record.ending.reason)
            reasons.append(Reason("ending", part.host, threshold=grace, unit="seconds", detail=detail))
        elif record.ending:
            reasons.append(Reason("ending", part.host, detail=word(record.ending.reason)))
        else:
            code = "suspending" if record.reasons else "starting" if part.stage == "sent" else "resuming"
            reasons.append(Reason(code, part.host))
    return reasons


async def learn_fits(call: Call, jobs: Iterable[Job | None]) -> None:
    """So that views can say which of them no host could ever take."""
    for job in jobs:
        if job and (klass := _class_of(call.state, job)) and not klass.has_few_hosts():
            await call.work(learn_fit(call.state, klass), partial(getattr, klass, "size"))


async def _why_never(call: Call, job: Job) -> str | None:
    """Of a job that is held, or waits for a time or for others, and that no host could take afterwards."""
    state, compiled, why = call.state, call.state.compiled, None
    for key in pending.class_keys(state, job) if state.hosts else ():
        klass = JobClass(key, state.queues[key.queue], compiled, state.groups)
        if not (why := await call.work(why_never(state, klass), lambda: state.compiled is compiled)):
            return None
    return why


async def why_view(call: Call, job: Job) -> views.Why:
    row = await row_of(call, job.record)
    klass, explanation = _class_of(call.state, job), None
    if klass and not pending.own_obstacles(call.state, job) and not pending.array_limit(job):
        work = explain(call.state, call.term.cluster.memo, klass, first=klass.first() is job)
        explanation = await call.work(work, lambda: _class_of(call.state, job) is klass)
    never = None if klass or not pending.is_waiting(job) else await _why_never(call, job)
    state, record, controlled = call.state, job.record, job.controlled
    reasons, needed = _reasons(state, job), []
    reasons += [Reason("never_fits", detail=never)] if never else []
    tests: list[HostTest] = []
    start = None
    if controlled:
        if not record.ending:
            needed = [*_lifted_by(state, job), *jobcontrol.what_must_happen(controlled, state.now)]
        if record.yielded:
            reasons.append(Reason("yielded"))
        if record.urgent_by:
            reasons.append(Reason("urgent", by=record.urgent_by))
        if controlled.finishing and not any(reason.code == "saving" for reason in reasons):
            reasons.append(Reason("finishing", record.parts[0].host))
        if not record.reasons and not record.ending:
            reasons += jobcontrol.why_not_stopped(controlled)
        reasons += [] if record.ending else _in_the_way(state, job)[:1]
    elif record.array and job.array and record.finished and record.state != "done":
        counts = ", ".join(f"{count} {final}" for final, count in record.array.finished.items() if count)
        lowest = record.array.lowest_failure
        first = (
            f"; the first that did not succeed is {job.id}.{job.array.indices.index_at(lowest[0])}"
            if lowest
            else ""
        )
        reasons.insert(0, Reason("elements", detail=f"of its elements, {counts}{first}"))
    elif not record.finished:
        if explanation:
            reason, tests, start = explanation
            reasons = [reason]
        reasons += [bar for bar in job.barred[-_MAX_BARS_SHOWN:] if bar not in reasons]
        if record.held_by == RESTORE_HOLDER:
            in_doubt = dependencies.jobs_in_doubt(state, job.parent or job)
            reasons += [Reason("in_doubt", detail=id) for id in in_doubt[:_MAX_BARS_SHOWN]]
        if record.requeued and not (
            job in state.start_faults.own and record.requeued.code in falsestarts.CAUSES
        ):
            reasons.append(Reason("requeued", detail=word(record.requeued)))
    if record.finished and record.result and (hint := requeue.advice(record.result.reason)):
        reasons.append(hint)
    return views.Why(
        id=job.id,
        state=record.state,
        summary=_summary(state, job, reasons, of_pending=bool(explanation)),
        reasons=[reason_view(reason) for reason in reasons],
        resumes_when=[reason_view(reason) for reason in needed],
        host_tests=[views.HostTest(test.code, test.hosts, reason_view(test.nearest)) for test in tests],
        expected_start=None if start is None else instant(state.now.to_wall(start)),
        row=row,
    )


def _in_the_way(state: State, job: Job) -> list[Reason]:
    reasons = []
    for host, _ in ledger.hosts_of(state, job):
        for reservation in (it for it in host.reservations if calendar.is_in_the_way(state, job, it)):
            at = calendar.moves_at(state, job, reservation)
            fate = "and cannot be moved" if at is None else f"and is evicted at {format_instant(at)}"
            reasons.append(Reason("in_the_way", host.name, reservation.name, detail=fate))
    return reasons


def _summary(state: State, job: Job, reasons: list[Reason], of_pending: bool) -> str:
    record = job.record
    parts = [part for member in job.members() for part in member.record.parts]
    # A job that could not start was on no host, and its reason names those that it tried.
    nowhere = not parts or (record.finished and record.result is not None and record.result.unstarted)
    where = "" if nowhere else f" on {fold_names({part.host for part in parts})}"
    details = [word(reasons[0])] if reasons else []
    if job.array and record.array and not record.finished:
        counts = _counts(job)
        ended = sum(counts[name] for name in FINAL_STATES)
        each = ", ".join(f"{n} {name}" for name, n in counts.items() if n)
        progress = f"{ended} of {sum(counts.values())} finished ({each})"
        if details and of_pending and record.state != "pending":
            details = [f"the next one waits: {details[0]}"]
        return "; ".join([f"array {job.id} is {record.state}{where}, with {progress}", *details])
    if record.state == "running" and not reasons:
        limit = f" of its {format_duration(record.needs.time)}" if record.needs.time else ""
        details.append(f"it has run for {format_duration(round(job.run_seconds(state.now.mono)))}{limit}")
    return f"job {job.id} is {record.state}{where}" + (f": {'; '.join(details)}" if details else "")


def _lifted_by(state: State, job: Job) -> list[Reason]:
    needed = []
    for reason in job.record.reasons:
        if reason.code == "user":
            needed.append(Reason("needs_resume"))
        elif reason.code in ("host_lock", "hard_lock"):
            host = state.hosts.exactly(reason.host or "")
            deadline = host.lock_deadlines.get(reason.by or "") if host else None
            expiry = (
                None
                if deadline is None
                else f"or the lock runs out in {format_duration(deadline - state.now.mono)}"
            )
            needed.append(Reason("needs_unlock", reason.host, by=reason.by, detail=expiry))
        elif reason.code == "owner_idle":
            host = state.hosts.exactly(reason.host or "")
            needed.append(replace(reason, code="needs_idle", value=host and host.controlled.load.get("it")))
        elif reason.code == "owner_cpus":
            needed.append(replace(reason, code="needs_cpus"))
        elif reason.code in ("window", "owner_hours"):
            needed.append(Reason("needs_window", reason.host, detail=reason.detail))
        elif reason.code == "preempted":
            needed.append(Reason("needs_slots", ", ".join(part.host for part in job.record.parts)))
    return needed
