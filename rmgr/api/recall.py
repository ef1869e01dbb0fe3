"""What the routes for jobs share: finding the jobs that a dependency names, and showing a job after a change."""

from __future__ import annotations

from rmgr.api.call import Call, Serving
from rmgr.api.jobviews import job_view, learn_fits
from rmgr.api.rows import row_of
from rmgr.core.jobs import dependencies, lookup
from rmgr.core.state.job import Job
from rmgr.model import views
from rmgr.model.conditions import is_job_id, leaves, parse_condition
from rmgr.store.history import History


def latest(call: Serving, job: Job) -> Job:
    return lookup.in_memory(call.state, job.id) or job


async def shown(call: Call, job: Job) -> views.Job:
    """After the scheduler has had its turn."""
    await call.term.committed()
    await learn_fits(call, [job])
    row = await row_of(call, job.record)
    return job_view(call.state, latest(call, job), row)


async def recall_named(call: Call, user: str, depend: str | None) -> dict[str, list[Job]]:
    """The jobs that a dependency names. Live ones are included, since they may finish while others are read."""
    recalled: dict[str, list[Job]] = {}
    for reference in dict.fromkeys(leaf.job for leaf in leaves(parse_condition(depend))) if depend else ():
        if is_job_id(reference):
            recalled[reference] = [job] if (job := await call.job_or_none(reference)) else []
            continue
        live = dependencies.live_jobs_named(call.state, user, reference)
        since = min((job.record.live_since for job in live), default=None)
        # So that the store has any namesake that ended a moment ago.
        await call.term.committed()
        records = await call.master.read(History.namesakes, user, reference.replace("\0", ""), since)
        recalled[reference] = [*live, *map(Job, records)]
    return recalled
