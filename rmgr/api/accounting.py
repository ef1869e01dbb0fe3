"""Routes for what has been used."""

from __future__ import annotations

import re

from rmgr.api.call import Call, Paging, bad_cursor, comma_list
from rmgr.api.jobviews import attempt_view
from rmgr.api.routing import Routes
from rmgr.model import views
from rmgr.model.records import split_job_id
from rmgr.model.requests import Instant
from rmgr.model.views import Page
from rmgr.store.history import AttemptFilter, History
from rmgr.store.usage import GROUPINGS, sum_up

routes = Routes()


class _Period(Paging):
    # Only this user's.
    user: str | None = None
    # Only this queue's.
    queue: str | None = None
    # Only those that ended at or after this.
    since: Instant | None = None
    # Only those that ended before this.
    until: Instant | None = None

    def filter(self) -> AttemptFilter:
        since, until = (None if moment is None else moment.timestamp() for moment in (self.since, self.until))
        return AttemptFilter(None, self.user or None, self.queue or None, since, until)


class AttemptsQuery(_Period):
    # Only this job's.
    job: str | None = None


class UsageQuery(_Period):
    # Any of user, queue, host, name, day, week and month.
    by: str = "user"
    # Only what ran on this host.
    host: str | None = None


@routes.add("GET", "/v1/attempts")
async def list_attempts(call: Call, query: AttemptsQuery) -> Page[views.Attempt]:
    """List attempts that have ended, by when they ended."""
    cursor = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,20})?):([0-9]{1,18})", query.cursor or "0:0")
    if cursor is None:
        raise bad_cursor(query.cursor)
    wanted = query.filter()
    wanted.job = split_job_id(query.job) if query.job else None
    await call.term.committed()
    found, more = await call.master.read(
        History.attempts, wanted, (float(cursor[1]), int(cursor[2])), query.size
    )
    return call.page([attempt_view(attempt) for attempt in found], more and f"{more[0]!r}:{more[1]}")


@routes.add("GET", "/v1/usage")
async def usage(call: Call, query: UsageQuery) -> Page[views.Usage]:
    """Sum up what jobs have used."""
    by, zone = comma_list(query.by, GROUPINGS, "something to group by"), call.state.plan.book.zone
    known = call.state.hosts.look_up(query.host) if query.host else None
    host = known.name if known else query.host
    await call.term.committed()
    rows = await call.master.read_at_length(
        lambda history: sum_up(history.all_attempts(query.filter()), by, host, zone)
    )
    return call.page_of(rows, query)
