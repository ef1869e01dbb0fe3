"""Which of the masters on one PostgreSQL store leads.

The holder counts its lease from before each renewal is sent. A standby counts, for longer, from after it
first saw the last renewal. So the holder knows that it has lapsed before anyone can take over, and no two
clocks are ever compared. What a holder that does not know might still do, the epoch stops.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import threading
import time

from rmgr.store.database import Database, StoreError
from rmgr.store.lease import LeaseRow, LeaseTable, MasterRow
from rmgr.system.daemon import Throttle

BEAT_SECONDS = 0.2
HOLD_SECONDS = 2.75
TAKE_OVER_SECONDS = 3.0
# Renewals have a thread, so that a long piece of work costs no lease. One that is this long is a hang.
_HUNG_SECONDS = 30.0
_ENROL_EVERY_SECONDS = 3600.0
log = logging.getLogger(__name__)


def _clock() -> float:
    """It runs on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    """One holding of the lease. Once over, it stays over."""

    def __init__(self, holder: str, asked_at: float) -> None:
        self.holder = holder
        self._until = asked_at + HOLD_SECONDS
        self._ended: str | None = None

    def why_over(self) -> str | None:
        if _clock() >= self._until:
            self.end("its lease has lapsed")
        return self._ended

    def extend(self, asked_at: float) -> None:
        if not self.why_over():
            self._until = asked_at + HOLD_SECONDS

    def end(self, why: str) -> None:
        self._ended = self._ended or why


class Leadership:
    """The thread writes the public attributes, and the event loop reads them."""

    def __init__(self, database: Database, row: MasterRow) -> None:
        self.rows: tuple[MasterRow, ...] = (row,)
        self.lease: Lease | None = None
        # The other master that has the lease, and whether it has been seen to renew it.
        self.leader_url: str | None = None
        self.leader_lives = False
        # Why the store cannot be reached.
        self.trouble: str | None = None
        self._database, self._row = database, row
        self._name = secrets.token_hex(8)
        self._table: LeaseTable | None = None
        self._seen: tuple[LeaseRow, float] | None = None
        self._enrol_at = 0.0
        self._wanted = False
        self._loop = asyncio.get_running_loop()
        self._loop_alive_at = _clock()
        self._stepped = asyncio.Event()
        self._hurry = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        self._thread.start()

    async def stepped(self) -> None:
        """Returns when there may be news, and soon also if the database hangs."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * BEAT_SECONDS):
                await self._stepped.wait()

    async def acquire(self, or_stand_by: bool = False) -> Lease | None:
        """With `or_stand_by`, None as soon as another is seen to lead, and an error if the store is away."""
        self._wanted = True
        self._hurry.set()
        while not (lease := self.lease):
            if or_stand_by and self.trouble:
                raise StoreError(self.trouble)
            if or_stand_by and self.leader_lives:
                return None
            await self.stepped()
        return lease

    def resign(self) -> None:
        """Call it only once the term has ended: a standby takes over at once."""
        self._wanted = False
        self.lease = None
        self._hurry.set()

    async def close(self) -> None:
        self._stopping = True
        self.resign()
        await asyncio.to_thread(self._thread.join, TAKE_OVER_SECONDS)

    def _note_step(self) -> None:
        self._loop_alive_at = _clock()
        self._stepped.set()
        self._stepped.clear()

    def _run(self) -> None:
        complaints, last = Throttle(), False
        while not last:
            last = self._stopping
            self._hurry.clear()
            try:
                self._step()
                self.trouble = None
            except StoreError as error:
                self.trouble = str(error)
                if complaints.allows(self.trouble):
                    log.error("cannot reach the lease: %s", error)
                if lease := self.lease:
                    lease.end(self.trouble)
                self._disconnect()
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._note_step)
            if not self._stopping:
                self._hurry.wait(BEAT_SECONDS)
        self._disconnect()

    def _disconnect(self) -> None:
        if self._table:
            self._table.close()
        self._table, self._seen, self._enrol_at = None, None, 0.0
        self.leader_url, self.leader_lives = None, False

    def _step(self) -> None:
        table = self._table = self._table or LeaseTable(self._database)
        if _clock() >= self._enrol_at:
            table.enrol(self._row)
            self._enrol_at = _clock() + _ENROL_EVERY_SECONDS
        self.rows = table.rows()
        asked_at, lease = _clock(), self.lease
        if asked_at - self._loop_alive_at > _HUNG_SECONDS:
            return
        if lease is None or lease.why_over():
            self._watch(table)
        elif table.renew(lease.holder):
            lease.extend(asked_at)
        else:
            lease.end("another master has taken the lease")

    def _watch(self, table: LeaseTable) -> None:
        lease_row = table.read()
        own = lease_row.holder.startswith(self._name)
        free = own or not lease_row.holder
        self.leader_url = None if free else lease_row.url
        if self._seen is None or self._seen[0] != lease_row:
            self.leader_lives = self._seen is not None and not free
            self._seen = lease_row, _clock()
        if not self._wanted:
            if own:
                table.release(lease_row.holder)
        elif self.lease is None and (free or _clock() - self._seen[1] >= TAKE_OVER_SECONDS):
            lease = Lease(f"{self._name}-{lease_row.beat}", _clock())
            if table.take(lease_row, lease.holder, self._row.url):
                self.lease, self.leader_url, self.leader_lives = lease, None, False
