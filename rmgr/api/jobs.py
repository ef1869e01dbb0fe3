"""Routes that submit, show and act on jobs."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from rmgr.api.call import Call, Paging, Query, Wait, bad_cursor, comma_list
from rmgr.api.files import committing
from rmgr.api.hosts import ConfirmQuery, WaitQuery
from rmgr.api.jobviews import JOB_STATES, is_in, job_view, learn_fits, why_view
from rmgr.api.matching import kill_in_turns
from rmgr.api.recall import latest, recall_named, shown
from rmgr.api.routing import Routes
from rmgr.api.rows import row_of, rows_of
from rmgr.core.jobs import lookup
from rmgr.core.ops import access, actions, modify, submission
from rmgr.core.ops.access import Caller
from rmgr.core.ops.urgent import start_urgent
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.master.recall import fetch_blobs
from rmgr.model import kinds, requests, views
from rmgr.model.errors import invalid
from rmgr.model.records import FINAL_STATES, JobRecord, SnapshotRef, split_job_id
from rmgr.model.views import Page
from rmgr.store.history import History, JobFilter

routes = Routes()


class JobsQuery(Paging):
    user: Annotated[str | None, Meta(description="Only this user's.")] = None
    queue: Annotated[str | None, Meta(description="Only this queue's.")] = None
    project: Annotated[str | None, Meta(description="Only this project's.")] = None
    state: Annotated[
        str | None,
        Meta(description="Any of pending, running, suspended, unknown, done, failed and cancelled."),
    ] = None
    name: Annotated[
        str | None, Meta(description="Only those of this name, in which `*` and `?` are wildcards.")
    ] = None
    host: Annotated[str | None, Meta(description="Only those on this host, elements of arrays included.")] = (
        None
    )
    all: Annotated[bool, Meta(description="Finished jobs too.")] = False
    since: Annotated[
        kinds.Instant | None,
        Meta(description="Finished jobs too, but only those that ended at or after this."),
    ] = None
    elements: Annotated[bool, Meta(description="The started elements of arrays too.")] = False
    by_element: Annotated[
        bool, Meta(description="For `state`, an array is in each state that one of its elements is in.")
    ] = False
    array: Annotated[str | None, Meta(description="Only the started elements of this array.")] = None
    last: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Only among this many of the latest submissions.")
    ] = None


class JobQuery(Query):
    wait: Annotated[Wait, Meta(description="The most seconds for which to hold the reply.")] = 0.0
    until: Annotated[Literal["finished", "started"], Meta(description="What `wait` waits for.")] = "finished"


@routes.add("POST", "/v1/jobs", status=201)
async def submit(call: Call, body: requests.JobRequest) -> views.Job:
    """Submit a job, which runs as the caller."""
    access.require(call.caller, "submit jobs", "user")
    recalled = await recall_named(call, call.caller.user, body.depend) if body.depend else {}

    def enter(sent: SnapshotRef | None = None) -> str:
        return call.once(lambda: call.term.apply(submission.submit, call.caller, body, recalled, sent).id)

    if body.snapshot and call.repeated() is None:
        async with committing(call, call.caller.user, [body.snapshot]) as refs:
            id = enter(refs[body.snapshot])
    else:
        id = enter()
    return await shown(call, await call.job(id))


@routes.add("GET", "/v1/jobs", dashboard=True)
async def list_jobs(call: Call, query: JobsQuery) -> Page[views.Job]:
    """List jobs, by id.

    Finished jobs are left out unless `all`, `since` or `state` asks for them.
    """
    states = comma_list(query.state, JOB_STATES, "a job's state")
    host = query.host and call.state.hosts.look_up(query.host)
    wanted = JobFilter(
        user=query.user or None,
        queue=query.queue or None,
        project=query.project or None,
        name=query.name or None,
        host=host.name if host else query.host or None,
        states=states,
        finished_too=query.all or bool(query.since) or any(state in FINAL_STATES for state in states),
        since=query.since.timestamp() if query.since else None,
        any_array=query.by_element,
        elements_too=query.elements or bool(query.host),
        array=split_job_id(query.array)[0] if query.array else None,
    )
    first = max(call.state.next_number - query.last, 1) if query.last else 1
    cursor = re.fullmatch("([0-9]{1,18}):(-1|[0-9]{1,18})", query.cursor or f"{first - 1}:{'9' * 18}")
    if cursor is None:
        raise bad_cursor(query.cursor)
    await call.term.committed()
    page: Page[views.Job] = call.page([])
    records, more = await call.master.read(History.jobs, wanted, (int(cursor[1]), int(cursor[2])), query.size)
    rows = await rows_of(call, records)

    def view(state: State, record: JobRecord) -> views.Job | None:
        job = state.jobs.get(record.id) or Job(record)
        passes = is_in(job, states) if query.by_element else job.record.state in states
        return job_view(state, job, rows.get(job.id)) if passes or not states else None

    await learn_fits(call, map(call.state.jobs.get, [record.id for record in records]))
    page.items, count = await call.page_views(records, view)
    if count < len(records):
        last = records[count - 1]
        more = last.number, -1 if last.index is None else last.index
    page.next = more and f"{more[0]}:{more[1]}"
    return page


async def _wait_while(call: Call, id: str, awaited: Callable[[Job], list[Job]], seconds: float) -> views.Job:
    """`awaited` gives the jobs that have yet to change."""

    def keys() -> list[str]:
        job = lookup.in_memory(call.state, id)
        jobs = awaited(job) if job and not job.record.finished else []
        # An element that is not yet a job of its own changes with its array.
        return [j.id if j.id in call.term.state.jobs or not j.parent else j.parent.id for j in jobs]

    job = await call.job(id)
    row = await row_of(call, job.record)
    await call.term.until(keys, seconds)
    job = latest(call, job)
    return job_view(call.state, job if job.record.finished else await call.job(id), row)


@routes.add("GET", "/v1/jobs/{id}", dashboard=True)
async def get_job(call: Call, id: str, query: JobQuery) -> views.Job:
    """One job.

    With `wait`, the reply is held until it has finished or started.
    """
    if not query.wait:
        job = await call.job(id)
        await learn_fits(call, [job])
        row = await row_of(call, job.record)
        return job_view(call.state, job, row)
    started = query.until == "started"
    return await _wait_while(
        call, id, lambda job: [] if started and job.record.started_at else [job], query.wait
    )


@routes.add("GET", "/v1/jobs/{id}/why", dashboard=True)
async def why(call: Call, id: str) -> views.Why:
    """Why a job waits, is suspended or ended."""
    await call.term.committed()
    job = await call.job(id)
    return await why_view(call, job)


@routes.add("GET", "/v1/jobs/{id}/environment")
async def environment(call: Call, id: str) -> views.Environment:
    """A job's environment and script.

    For its user and admins.
    """
    job = await call.job(id)
    access.require_owner(call.caller, job.record, "read the environment of")
    await fetch_blobs(call.master.read, job)
    env = msgspec.msgpack.decode(data, type=dict[str, str]) if (data := job.variables()) else None
    launch, exact = job.record.launch, job.script.data if job.script else None
    script = exact.decode(errors="replace") if exact else None
    return views.Environment(
        env,
        script,
        script_base64=exact if script and script.encode() != exact else None,
        env_base64=list(launch.env_bytes),
        env_patterns=dict(launch.env_patterns),
        programs=list(launch.programs),
        snapshot=launch.snapshot.digest if launch.snapshot else None,
    )


async def _act(call: Call, id: str, action: Callable[[State, Caller, Job], None]) -> Job:
    job = await call.job(id)
    call.once(lambda: call.term.apply(action, call.caller, job))
    return latest(call, job)


def _unconfirmed(call: Call, job: Job) -> list[Job]:
    hosts = call.term.state.hosts
    return [m for m in job.members() if any(hosts[part.host].in_reach for part in m.unconfirmed_parts())][:1]


@routes.add("POST", "/v1/jobs/{id}/kill", dashboard=True)
async def kill(call: Call, id: str, query: WaitQuery, body: requests.KillRequest) -> views.Job:
    """End a job, or send it a signal.

    With `wait`, the reply is held until it has ended.
    """
    if (number := body.signal) is None:
        await kill_in_turns(call, await call.job(id))
    else:
        await _act(call, id, lambda s, c, job: actions.signal(s, c, job, number, to=body.to))
    return await _wait_while(call, id, lambda job: [job], query.wait)


@routes.add("POST", "/v1/jobs/{id}/suspend", dashboard=True)
async def suspend(call: Call, id: str, query: ConfirmQuery) -> views.Job:
    """Suspend a job."""
    await _act(call, id, actions.suspend)
    return await _wait_while(call, id, lambda job: _unconfirmed(call, job), query.wait)


@routes.add("POST", "/v1/jobs/{id}/resume", dashboard=True)
async def resume(call: Call, id: str, query: ConfirmQuery) -> views.Job:
    """Lift a user's suspension of a job."""
    await _act(call, id, actions.resume)
    return await _wait_while(call, id, lambda job: _unconfirmed(call, job), query.wait)


@routes.add("POST", "/v1/jobs/{id}/hold", dashboard=True)
async def hold(call: Call, id: str) -> views.Job:
    """Keep a pending job from starting."""
    return await shown(call, await _act(call, id, actions.hold))


@routes.add("POST", "/v1/jobs/{id}/release", dashboard=True)
async def release(call: Call, id: str) -> views.Job:
    """Lift a hold."""
    return await shown(call, await _act(call, id, actions.release))


@routes.add("POST", "/v1/jobs/{id}/start")
async def start(call: Call, id: str, body: requests.StartRequest) -> views.Job:
    """Start a pending job now, as urgent."""
    if not body.urgent:
        raise invalid("a job can be started by hand only as urgent")
    host = call.state.hosts.find(body.host) if body.host else None
    return await shown(
        call, await _act(call, id, lambda state, caller, job: start_urgent(state, caller, job, host))
    )


@routes.add("PATCH", "/v1/jobs/{id}")
async def modify_job(call: Call, id: str, body: requests.JobChanges) -> views.Job:
    """Change what a job asks for."""
    job = await call.job(id)
    access.require_owner(call.caller, job.record, "modify")
    recalled = await recall_named(call, job.record.user, body.depend)
    call.once(lambda: call.term.apply(modify.modify, call.caller, latest(call, job), body, recalled))
    return await shown(call, job)
