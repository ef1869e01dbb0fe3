"""Routes for what has been used."""

from __future__ import annotations

import re
from dataclasses import astuple
from typing import Annotated

from msgspec import Meta

from rmgr.api.call import Call, Paging, bad_cursor, comma_list
from rmgr.api.reports import SHELF, work_out
from rmgr.api.routing import Routes
from rmgr.api.statsviews import attempt_view
from rmgr.model import usageviews
from rmgr.model.kinds import Instant
from rmgr.model.records import split_job_id
from rmgr.model.views import Page
from rmgr.store.history import AttemptFilter, History
from rmgr.store.usage import GROUPINGS, Tally

routes = Routes()


class _Period(Paging):
    user: Annotated[str | None, Meta(description="Only this user's.")] = None
    queue: Annotated[str | None, Meta(description="Only this queue's.")] = None
    project: Annotated[str | None, Meta(description="Only this project's.")] = None
    since: Annotated[Instant | None, Meta(description="Only those that ended at or after this.")] = None
    until: Annotated[Instant | None, Meta(description="Only those that ended before this.")] = None

    def filter(self) -> AttemptFilter:
        since, until = (None if moment is None else moment.timestamp() for moment in (self.since, self.until))
        return AttemptFilter(
            None, self.user or None, self.queue or None, since, until, project=self.project or None
        )


class AttemptsQuery(_Period):
    job: Annotated[str | None, Meta(description="Only this job's.")] = None


class UsageQuery(_Period):
    by: Annotated[str, Meta(description="Any of user, project, queue, host, name, day, week and month.")] = (
        "user"
    )
    host: Annotated[str | None, Meta(description="Only what ran on this host.")] = None


@routes.add("GET", "/v1/attempts")
async def list_attempts(call: Call, query: AttemptsQuery) -> Page[usageviews.Attempt]:
    """List attempts that have ended, by when they ended."""
    cursor = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,20})?):([0-9]{1,18})", query.cursor or "0:0")
    if cursor is None:
        raise bad_cursor(query.cursor)
    wanted = query.filter()
    wanted.job = split_job_id(query.job) if query.job else None
    await call.term.committed()
    found, more, damaged = await call.master.read(
        History.attempts, wanted, (float(cursor[1]), int(cursor[2])), query.size
    )
    page = call.page([attempt_view(attempt) for attempt in found], more and f"{more[0]!r}:{more[1]}")
    page.damaged = damaged
    return page


@routes.add("GET", "/v1/usage", dashboard=True)
async def usage(call: Call, query: UsageQuery) -> Page[usageviews.Usage]:
    """Sum up what jobs have used."""
    by, zone = comma_list(query.by, GROUPINGS, "something to group by"), call.state.compiled.book.zone
    known = call.state.hosts.look_up(query.host) if query.host else None
    host = known.name if known else query.host
    cursor = re.fullmatch("([0-9]{1,18}):([0-9]{1,9})", query.cursor or "0:0")
    if cursor is None:
        raise bad_cursor(query.cursor)
    await call.term.committed()
    # Every page is of the attempts that had ended before the first.
    wanted, start, shelf = query.filter(), int(cursor[2]), call.request.app[SHELF]
    wanted.up_to = int(cursor[1]) if query.cursor else await call.master.read(History.last_attempt)
    key = (call.caller.user, astuple(wanted), tuple(by), host, zone)
    kept = shelf.get(key) if query.cursor else None
    report = kept or await work_out(call.master, Tally(wanted, by, host, zone))
    rows = report.rows[start : start + query.size]
    page: Page[usageviews.Usage] = call.page([])
    page.items, count = await call.page_views(rows, lambda _, row: row)
    page.damaged = 0 if start else report.damaged
    if start + count < len(report.rows):
        page.next = f"{wanted.up_to}:{start + count}"
        shelf.put(key, report)
    return page
