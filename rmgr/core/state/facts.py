"""Everything that the core knows. Work that is yet to be done is in `todo`, and news for the scheduler in `changes`."""

from __future__ import annotations

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from rmgr.core.state.agenda import Agenda, Changes
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.effects import Effects, Event, LinkWork
from rmgr.core.state.fairshare import Share
from rmgr.core.state.holdings import Holdings
from rmgr.core.state.hosts import Host, HostTable, OpenHosts
from rmgr.core.state.job import Blob, Job, Pool
from rmgr.core.state.line import Line
from rmgr.core.state.outbox import Backlog
from rmgr.core.state.queues import Queue
from rmgr.core.state.reservations import Reservation
from rmgr.core.state.startfaults import FaultTable
from rmgr.core.state.watchlist import Watchlist
from rmgr.model.clock import Now
from rmgr.model.reasons import Reason
from rmgr.model.records import Part, ReplyRecord, SessionRecord, TokenRecord
from rmgr.wire.messages import Message, Stamp

# The author of what no user did.
SYSTEM = "rmgr"


@dataclass(frozen=True)
class MasterSettings:
    """How this master was started."""

    user: str = "root"
    # The addresses at which agents find the masters.
    masters: tuple[str, ...] = ()
    # `rmgr up` runs its own user's jobs, root's too, and trusts the hosts that it started.
    personal: bool = False
    own_hosts: frozenset[str] = frozenset()


class State:
    def __init__(
        self, compiled: CompiledConfig, epoch: int, now: Now, master_settings: MasterSettings
    ) -> None:
        self.compiled = compiled
        self.epoch = epoch
        self.now = now
        self.master_settings = master_settings
        self.actor = SYSTEM
        self._serial = 0

        self.hosts = HostTable()
        self.queues: dict[str, Queue] = {}
        # Live jobs, and finished ones until their end is committed.
        self.jobs: dict[str, Job] = {}
        self.next_number = 1
        self.blobs: WeakValueDictionary[str, Blob] = WeakValueDictionary()
        self.tokens: dict[str, TokenRecord] = {}
        self.sessions: dict[str, SessionRecord] = {}
        # Digests of the keys of hosts that were removed or replaced.
        self.retired_keys: set[str] = set()
        self.replies: OrderedDict[str, ReplyRecord] = OrderedDict()
        # For each shared index that is known: its value and its reporter.
        self.shared: dict[str, tuple[float, Host]] = {}

        # Of each user who has submitted a job, as they were last looked up.
        self.groups: dict[str, frozenset[str]] = {}
        self.reservations: dict[str, Reservation] = {}
        # By the key of their destination.
        self.outbox: dict[str, Backlog] = {}

        self.round = 0
        self.wall_offset = now.wall - now.mono
        # Until then, a host that has no link is not judged. Reconnections move it, up to the bound.
        self.patient_until = self.patience_bound = now.mono

        self.line = Line()
        self.open_hosts = OpenHosts()
        self.pools: defaultdict[Pool, int] = defaultdict(int)
        self.shares: dict[str, Share] = {}
        # Running jobs by the latest time at which they end.
        self.timeline: list[tuple[float, int, Job]] = []
        self.lent: dict[str, Job] = {}
        # Jobs that are being evicted because other hosts have room, each with what it would take there.
        self.moving: dict[Job, tuple[Part, ...]] = {}
        # Jobs that are being ended so that they can start again.
        self.returning: dict[Job, None] = {}
        # By user, then name.
        self.named: dict[str, dict[str, dict[str, Job]]] = {}
        # Each user and name that a singleton may have.
        self.singleton_names: set[tuple[str, str]] = set()
        self.watchlist = Watchlist()
        self.holdings: defaultdict[str, Holdings] = defaultdict(Holdings)
        self.start_faults = FaultTable()
        self.todo: Agenda[State] = Agenda()
        self.changes = Changes()
        self.effects = Effects()
        self.link_work: list[LinkWork] = []

    def serial(self) -> int:
        self._serial += 1
        return self._serial

    def stamp(self) -> Stamp:
        return self.epoch, self.serial()

    def at(self, mono: float, action: Callable[[State], None]) -> None:
        """Timers are never cancelled, so an action first checks that it is still wanted."""
        heapq.heappush(self.todo.timers, (mono, self.serial(), action))

    def save(self, job: Job) -> None:
        self.effects.jobs[job.id] = job

    def save_host(self, host: Host) -> None:
        self.effects.records["host", host.name] = host.record

    def send(self, host: Host, message: Message) -> None:
        """With no link it is dropped: the next link begins with all that is wanted."""
        if host.link is not None:
            self.effects.messages.setdefault(host.link, []).append(message)

    def emit(
        self, type: str, subject: str, why: str | tuple[Reason, ...] = "", by: str | None = None
    ) -> None:
        self.effects.events.append(Event(type, subject, by or self.actor, why, self.now.wall))

    def host_changed(self, host: Host) -> None:
        """Something has changed that may let a job start there."""
        self.open_hosts.update(host, self.now.mono)
        self.changes.version += 1
        if self.line.classes or self.lent:
            self.changes.improved_hosts[host] = None
            self.changes.pass_due = True

    def defer(self, action: Callable[[State, Host], None], host: Host) -> None:
        """For what may be due on every host at once. `Cluster.settle` does a few at a time."""
        self.todo.deferred[action, host] = None

    def intern(self, blob: Blob) -> Blob:
        if known := self.blobs.get(blob.digest):
            return known
        self.blobs[blob.digest] = blob
        self.effects.blobs.append(blob)
        return blob

    def share(self, account: str) -> Share:
        share = self.shares.get(account)
        if share is None:
            share = self.shares[account] = Share(0.0, self.now.mono)
        if self.now.mono > share.at:
            share.advance(self.now.mono, self.compiled.cluster.fair_share_half_life)
        return share
