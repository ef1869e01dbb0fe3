"""Routes for notices, and the task that sends them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from rmgr.api.call import Call, Paging, Serving
from rmgr.api.jobviews import when
from rmgr.api.logs import Stream, read_output
from rmgr.api.routing import Routes
from rmgr.core.ops import access
from rmgr.master.master import Master
from rmgr.master.notices.sender import Progress, Sender
from rmgr.master.notices.wording import Excerpt, last_lines
from rmgr.master.term import Term
from rmgr.model import requests, views
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.notices import Destination, address_of
from rmgr.model.records import NoticeRecord
from rmgr.model.views import Page

routes = Routes()
_OUTPUT_BYTES, _OUTPUT_SECONDS = 32 * 1024, 5.0
# Less than a client waits for a reply.
_TRIAL_SECONDS = 20.0
_LOOK_AGAIN_SECONDS = 0.1


async def _end_of_output(serving: Serving, id: str, user: str, count: int) -> list[Excerpt]:
    """It is read as for `rmgr logs`: by the job's host, with the rights of the job's user."""
    excerpts = []
    try:
        async with asyncio.timeout(_OUTPUT_SECONDS):
            job = await serving.job(id)
            launch = job.record.launch
            # It may have been requeued since.
            if not job.record.finished or job.record.user != user:
                return []
            streams: dict[Stream, str] = {"stdout": "output"} if launch.stdout or not launch.attach else {}
            if launch.stderr not in (None, launch.stdout):
                streams["stderr"] = "errors"
            for stream, what in streams.items():
                chunk = await read_output(serving, job, stream, -_OUTPUT_BYTES)
                if lines := last_lines(chunk.data, count):
                    excerpts.append(Excerpt(f"The last lines of the {what} of job {id}:", lines))
    except (Refusal, TimeoutError, OSError) as error:
        excerpts.append(Excerpt(f"Its output could not be read: {str(error) or 'its host did not answer'}"))
    return excerpts


class Notifier:
    """Gives each term its sender."""

    def __init__(self, master: Master) -> None:
        self._master = master
        self._sender: Sender | None = None
        # Notices since the master started.
        self.totals = Counter(sent=0, dropped=0)

    def sender_of(self, term: Term) -> Sender:
        if term.failure:
            raise term.unavailable()
        if not self._sender or self._sender.term is not term:
            self._sender = Sender(term, partial(_end_of_output, Serving(self._master, term)), self.totals)
        return self._sender

    async def running(self, _: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self._follow_terms())
        yield
        task.cancel()

    async def _follow_terms(self) -> None:
        while True:
            with contextlib.suppress(Refusal):
                await self.sender_of(self._master.serving()).run()
            if self._sender and self._sender.term.failure:
                self._sender = None
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)


NOTIFIER = web.AppKey("notifier", Notifier)


def sender_for(call: Call) -> Sender:
    return call.request.app[NOTIFIER].sender_of(call.term)


@routes.add("GET", "/v1/notices")
async def list_destinations(call: Call, query: Paging) -> Page[views.Destination]:
    """List where notices go, with what waits for each and why.

    For admins: each destination of `[[notify]]`, and each user who has had mail. Anyone else gets their own mail.
    """
    state, progress = call.state, sender_for(call).progress
    known = state.compiled.destinations
    shown = []
    for key in dict.fromkeys([*known.of_site, *sorted({*state.outbox, *progress})]):
        if (each := known.get(key)) and (call.caller.role == "admin" or each.user == call.caller.user):
            backlog, done = state.outbox.get(key), progress.get(key) or Progress()
            shown.append(
                views.Destination(
                    name=each.name,
                    kind=each.kind,
                    user=each.user,
                    on=list(each.on),
                    waiting=backlog.count() if backlog else 0,
                    sent=done.sent,
                    dropped=done.dropped,
                    sent_at=when(done.sent_at),
                    error=done.error,
                )
            )
    return call.page_of(shown, query)


@routes.add("POST", "/v1/notices/test")
async def test_destinations(call: Call, body: requests.NoticeTestRequest) -> views.NoticeTests:
    """Send a trial notice to each destination of `[[notify]]`, and to a user's address.

    For admins. The reply comes when all have answered, or after 20 seconds.
    """
    access.require(call.caller, "send trial notices")
    state, sender = call.state, sender_for(call)
    mail, user = state.compiled.config.mail, body.user or call.caller.user
    destinations = [] if body.user else list(state.compiled.destinations.of_site.values())
    if mail and (address := address_of(mail, user)):
        if not any(each.target == address for each in destinations):
            destinations.append(Destination("mail", address, mail.timeout))
    elif mail and not destinations:
        raise invalid(f"{quoted(user)} has no address; set one in mail.addresses")
    if not destinations:
        raise Refusal(
            "conflict", f"the configuration has no [mail]{'' if body.user else ' and no [[notify]]'}"
        )
    cluster, text = state.compiled.cluster.name, "this trial shows that notices arrive here"
    notice = NoticeRecord("", "cluster.tested", state.now.wall, cluster, call.caller.user, text)

    async def trial(each: Destination) -> views.NoticeTest:
        failure = await sender.try_out(each._replace(timeout=min(each.timeout, _TRIAL_SECONDS)), notice)
        return views.NoticeTest(each.name, failure.why if failure else None)

    return views.NoticeTests(await asyncio.gather(*map(trial, destinations)))
