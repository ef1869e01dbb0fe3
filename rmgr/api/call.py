"""One request: who is asking, and what its handler may use."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from rmgr.api.connections import connection_of
from rmgr.core.ops import tokens
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.state.status import status_of
from rmgr.core.work import Task, Work
from rmgr.master.master import Master
from rmgr.master.recall import find_job
from rmgr.master.term import Term
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import MAX_PAGE, MAX_PAGE_BYTES, MAX_WAIT_SECONDS
from rmgr.model.reasons import word
from rmgr.model.views import HostStatus, Page
from rmgr.wire.messages import Question, Reply

T = TypeVar("T")
V = TypeVar("V")
Wait = Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)]
ANSWER_SECONDS = 10.0
MAX_KEY_CHARS = 255
# Of looks at one host or job: about a millisecond, so that a lock's several turns are quick beside a listing.
_LOOKS_PER_TURN = 250
_LOOKS_PER_CHANGE = 2
CHANGES_PER_TURN = _LOOKS_PER_TURN // _LOOKS_PER_CHANGE
_LOOKS_PER_VIEW = 10
_encode = msgspec.json.Encoder().encode


class Query(Struct, forbid_unknown_fields=True):
    pass


class Paging(Query):
    limit: Annotated[
        int,
        Meta(
            ge=1,
            description="The most items to give. More than 1,000 is read as 1,000, and a page of large items ends"
            " at 4 MiB.",
        ),
    ] = MAX_PAGE
    cursor: Annotated[str | None, Meta(description="The `next` of the page before.")] = None

    @property
    def size(self) -> int:
        return min(self.limit, MAX_PAGE)


def bad_cursor(cursor: str | None) -> Refusal:
    return invalid(f"{quoted(cursor)} is not a cursor of this listing")


def comma_list(text: str | None, known: Sequence[str], what: str) -> list[str]:
    words = list(dict.fromkeys(entry.strip() for entry in (text or "").split(",") if entry.strip()))
    for entry in words:
        if entry not in known:
            raise invalid(f"{quoted(entry)} is not {what}; there are {', '.join(known)}")
    return words


class Serving:
    """What needs no request, and so can serve the master's own tasks too."""

    def __init__(self, master: Master, term: Term) -> None:
        self.master = master
        self.term = term

    @property
    def state(self) -> State:
        return self.term.current()

    async def job(self, id: str) -> Job:
        job = await self.job_or_none(id)
        if job is None:
            raise Refusal("not_found", f"there is no job {id}")
        return job

    async def job_or_none(self, id: str) -> Job | None:
        """Act on the result before the next await: a job can finish, or be requeued, in between."""
        return await find_job(self.term, self.master.read, id)

    async def ask(self, host: Host, question: Question, wait: float = 0.0) -> Reply:
        # The orders that the question builds on go first.
        await self.term.committed()
        link = self.term.links.get(host.link or 0)
        if link is None:
            reason = host.reach_obstacle()
            raise Refusal("host_unavailable", word(reason) if reason else f"{host.name} is not connected")
        return await link.ask(question, wait + ANSWER_SECONDS)


class Call(Serving):
    def __init__(self, master: Master, term: Term, caller: Caller, request: web.Request, body: bytes) -> None:
        super().__init__(master, term)
        self.caller = caller
        self.request = request
        self._body = body
        self._has_begun = False
        # A bad key is refused even where the change is safe to repeat without one.
        self.idempotency_key = None if request.method == "GET" else self._read_key()
        self._deadline = math.inf if request.method == "GET" else self._read_deadline()
        if self.idempotency_key not in term.state.replies:
            self._require_in_time()

    def _read_key(self) -> str | None:
        key = self.request.headers.get("Idempotency-Key")
        if not key:
            return None
        if len(key) > MAX_KEY_CHARS:
            raise invalid(f"the Idempotency-Key is longer than {MAX_KEY_CHARS} characters")
        return blake2b(f"{self.caller.user}\0{key}".encode(errors="replace"), digest_size=16).hexdigest()

    def _read_deadline(self) -> float:
        text = self.request.headers.get("Rmgr-Deadline")
        if text and not (text.isascii() and text.isdigit() and len(text) <= 12):
            raise invalid(f"the Rmgr-Deadline {quoted(text)} is not a whole number of seconds since 1970")
        return int(text) if text else math.inf

    def _require_in_time(self) -> None:
        """Behind a proxy or a tunnel, a client that has given up does not seem to have gone."""
        if self._deadline < math.inf and self.state.now.wall > self._deadline:
            raise Refusal("too_late", "the master got the request too late, so nothing was changed")

    def _fingerprint(self) -> bytes:
        request = f"{self.request.method} {self.request.raw_path}\0".encode(errors="replace")
        return blake2b(request + self._body, digest_size=8).digest()

    def repeated(self, step: str = "") -> str | None:
        """What this same request, or that step of it, acted on, if it has been carried out before."""
        key = self.idempotency_key and self.idempotency_key + step
        earlier = self.term.state.replies.get(key) if key else None
        if earlier and earlier.fingerprint != self._fingerprint():
            raise Refusal("idempotency_mismatch", "this Idempotency-Key was already used for another request")
        return earlier.subject if earlier else None

    def once(self, change: Callable[[], str | None], step: str = "") -> str:
        """Makes the change unless this request is a repeat. Returns what the change named, then or now."""
        subject = self.repeated(step)
        if subject is None:
            subject = self._change(change) or ""
            if key := self.idempotency_key:
                self.term.apply(tokens.remember_reply, key + step, self._fingerprint(), subject)
        return subject

    def _change(self, change: Callable[[], str | None]) -> str | None:
        """A request of several steps is not left half done."""
        if not self._has_begun:
            connection_of(self.request).require_client()
            self._require_in_time()
        self._has_begun = True
        return change()

    async def once_in_turns(
        self, items: Sequence[T], change: Callable[[Sequence[T]], None], step: str = ""
    ) -> None:
        """For a change that is safe to repeat. It counts as made only with its last slice."""
        if self.repeated(step) is None:
            last = max(len(items) - CHANGES_PER_TURN, 0)
            async for some in self.in_turns(items[:last], _LOOKS_PER_CHANGE):
                self._change(partial(change, some))
            if last:
                await self._let_go()
            self.once(partial(change, items[last:]), step)

    async def in_turns(self, items: Sequence[T], cost: int = 1) -> AsyncIterator[Sequence[T]]:
        """Slices of a long list, with the event loop let go between them. Read `state` again for each."""
        size = _LOOKS_PER_TURN // cost
        for start in range(0, len(items), size):
            if start:
                await self._let_go()
            yield items[start : start + size]

    async def views(self, items: Sequence[T], view: Callable[[State, T], V | None]) -> list[V]:
        return (await self.page_views(items, view, math.inf))[0]

    async def page_views(
        self, items: Sequence[T], view: Callable[[State, T], V | None], room: float = MAX_PAGE_BYTES
    ) -> tuple[list[V], int]:
        """As many as fill a page, and the number of items that went into them.

        Each is encoded at once, or a whole page would be in one turn. So the list is only good for a reply.
        """
        shown: list[Any] = []
        count = 0
        async for some in self.in_turns(items, _LOOKS_PER_VIEW):
            state = self.state
            for item in some:
                count += 1
                if (found := view(state, item)) is not None:
                    shown.append(msgspec.Raw(_encode(found)))
                    if (room := room - len(shown[-1])) < 0:
                        return shown, count
        return shown, count

    async def work(self, work: Work[T], wanted: Callable[[], object]) -> T | None:
        """None if it was given up, being no longer `wanted`."""
        task = Task(work)
        while self.state and wanted():
            task.advance(_LOOKS_PER_TURN)
            if task.done:
                return task.result
            await self._let_go()
        return None

    async def _let_go(self) -> None:
        # The thread that commits would have to win the interpreter from us at each of its steps.
        await self.term.committed()
        await asyncio.sleep(0)

    async def statuses(self) -> Counter[str]:
        counts: Counter[str] = Counter(dict.fromkeys(get_args(HostStatus), 0))
        async for hosts in self.in_turns(self.state.hosts.in_order()):
            state = self.state
            counts.update([status_of(state, host) for host in hosts])
        return counts

    def page(self, items: list[T], next: str | None = None) -> Page[T]:
        return Page(items, next, self.term.events.id_of(self.term.events.last))

    def page_of(self, items: Sequence[T], paging: Paging) -> Page[T]:
        """For listings that are short and seldom change."""
        cursor = paging.cursor or "0"
        if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
            raise bad_cursor(cursor)
        end = int(cursor) + paging.size
        return self.page(list(items[int(cursor) : end]), str(end) if end < len(items) else None)
