"""Empties the outbox during a term. Each destination has a task of its own, so that none waits for another."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rmgr.core.jobs import notices
from rmgr.master.notices.delivery import deliver
from rmgr.master.notices.pace import Pace
from rmgr.master.notices.processes import Failure
from rmgr.master.notices.wording import Excerpt, reported
from rmgr.master.term import Term
from rmgr.model.errors import Refusal
from rmgr.model.notices import Destination, address_of
from rmgr.model.records import NoticeRecord

# From a job's id, its user and a number of lines.
ReadOutput = Callable[[str, str, int], Awaitable[Sequence[Excerpt]]]
GIVE_UP_SECONDS = 3 * 86400.0
_USERS_AT_ONCE = 4
_LOOK_AGAIN_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """Of one destination, in this term."""

    pace: Pace = field(default_factory=Pace)
    sent: int = 0
    dropped: int = 0
    sent_at: float | None = None
    # Of the last try.
    error: str | None = None
    # A user's addresses that have failed, and so come after the others.
    failing: set[str | None] = field(default_factory=set)


class Sender:
    def __init__(self, term: Term, read_output: ReadOutput, totals: Counter[str]) -> None:
        self.term = term
        self.progress: defaultdict[str, Progress] = defaultdict(Progress)
        self._read_output = read_output
        self._totals = totals
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._users_turn = asyncio.Semaphore(_USERS_AT_ONCE)

    async def run(self) -> None:
        """Until the term is over."""
        term = self.term
        try:
            while not term.failure:
                term.notices_due.clear()
                for key in term.state.outbox.keys() - self._tasks.keys():
                    self._tasks[key] = asyncio.create_task(self._serve(key))
                await term.notices_due.wait()
        finally:
            for task in self._tasks.values():
                task.cancel()

    async def _serve(self, key: str) -> None:
        pace, state = self.progress[key].pace, self.term.state
        with contextlib.suppress(Refusal):
            first_at, compiled = self.term.current().now.mono, state.compiled
            while backlog := self.term.current().outbox.get(key):
                if compiled is not state.compiled:
                    compiled = state.compiled
                    pace.retry_now()
                if (wait := pace.due(first_at, backlog.added_at) - state.now.mono) > 0:
                    await asyncio.sleep(min(wait, _LOOK_AGAIN_SECONDS))
                elif await self._send_next(key, backlog.notices):
                    first_at = self.term.current().now.mono
        del self._tasks[key]

    async def _send_next(self, key: str, waiting: Mapping[str, NoticeRecord]) -> bool:
        progress, destination = self.progress[key], self.term.state.compiled.destinations.get(key)
        assert destination
        address = min(waiting.values(), key=lambda notice: notice.address in progress.failing).address
        taken = {row: notice for row, notice in waiting.items() if notice.address == address}
        # Nobody may hear of what a crash could still undo.
        await self.term.committed()
        try:
            failure = await self._send(destination, list(taken.values()))
        except Refusal:
            raise
        except Exception as error:
            log.exception("a fault while sending a notice")
            failure = Failure(f"the master met a fault: {error!r}")
        now = self.term.current().now
        self._note(destination, failure)
        if failure and not failure.for_good:
            progress.pace.failed(now.mono)
            progress.failing = {address} if address in progress.failing else progress.failing | {address}
            taken = {row: notice for row, notice in taken.items() if now.wall - notice.at > GIVE_UP_SECONDS}
        else:
            progress.pace.sent(now.mono)
            progress.failing.discard(address)
        count = sum(notice.count for notice in taken.values())
        self._totals["dropped" if failure else "sent"] += count
        if not failure:
            progress.sent, progress.sent_at = progress.sent + count, now.wall
        elif count:
            progress.dropped += count
            log.warning("%d notices for %s are dropped: %s", count, destination.name, failure.why)
        self.term.apply(notices.remove, key, taken)
        return failure is None

    def _note(self, destination: Destination, failure: Failure | None) -> None:
        progress = self.progress[destination.key]
        if failure and not failure.for_good and failure.why != progress.error:
            log.warning("notices for %s cannot be sent: %s", destination.name, failure.why)
        elif progress.error and not failure:
            log.info("notices for %s can be sent again", destination.name)
        progress.error = failure.why if failure else None

    async def _send(self, destination: Destination, batch: list[NoticeRecord]) -> Failure | None:
        compiled = self.term.state.compiled
        mail, user = compiled.config.mail, destination.user
        if destination.kind == "mail" and not mail:
            return Failure("the configuration no longer has [mail]")
        if not (mail and user):
            return await deliver(compiled, destination, batch, {})
        ids = []
        if mail.output_lines and batch[0].address == address_of(mail, user):
            ids = [notice.output_of for notice in reported(batch) if notice.output_of]
        outputs = await asyncio.gather(*(self._read_output(id, user, mail.output_lines) for id in ids))
        async with self._users_turn:
            return await deliver(compiled, destination, batch, dict(zip(ids, outputs, strict=True)))

    async def try_out(self, destination: Destination, notice: NoticeRecord) -> Failure | None:
        """Sends it now, past the outbox. If it arrives, what waits is tried again at once."""
        failure = await deliver(self.term.state.compiled, destination, [notice], {})
        for progress in self.progress.values() if failure is None else ():
            progress.pace.retry_now()
        return failure
