"""The agent: its rounds, its link, and what it does with each message."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterable
from itertools import chain
from typing import NoReturn

from rmgr import __version__
from rmgr.model import views
from rmgr.model.config import HostConfig
from rmgr.model.errors import Refusal
from rmgr.model.features import FEATURES
from rmgr.model.records import Machine
from rmgr.model.requests import LockHostsRequest, UnlockHostsRequest
from rmgr.system import daemon, heap
from rmgr.system.accounts import Account, Accounts, own_name
from rmgr.system.sockets import SOCKET_NAME, boot_id
from rmgr.wire import messages as wire
from rmgr_agent.answers import reply_to
from rmgr_agent.awake import Awake, find_inhibit
from rmgr_agent.condition import Condition
from rmgr_agent.dialer import Dialer
from rmgr_agent.gpus.access import Access
from rmgr_agent.jobs.containers.images import Images
from rmgr_agent.jobs.disk.tmpdirs import TmpDirs
from rmgr_agent.jobs.files.cache import Cache
from rmgr_agent.jobs.files.transfers import Transfers
from rmgr_agent.jobs.guards.enforcement import Enforcement
from rmgr_agent.jobs.guards.reserve import DiskReserve
from rmgr_agent.jobs.guards.watch import Watch
from rmgr_agent.jobs.keeperlink import KeeperLink
from rmgr_agent.jobs.ports.forwarders import Forwarders
from rmgr_agent.jobs.processes.pools import Pools
from rmgr_agent.jobs.programs.jobfiles import JobFiles
from rmgr_agent.jobs.runner import Runner
from rmgr_agent.jobs.services import HostServices
from rmgr_agent.jobs.shm import Shm
from rmgr_agent.jobs.spool import Spool
from rmgr_agent.jobs.trial import run_trial
from rmgr_agent.joining import Identity
from rmgr_agent.keeper.main import SPOOL
from rmgr_agent.link import Datagrams, Link
from rmgr_agent.load.facts import static_facts, usable_cpus
from rmgr_agent.local import LocalSocket, Pipe
from rmgr_agent.membership import Membership, Options
from rmgr_agent.meter import Meter
from rmgr_agent.modes import Modes
from rmgr_agent.owner import Owner
from rmgr_agent.pace import Pace
from rmgr_agent.protection import Protection

# Until the master has said how long it may be silent.
_FIRST_SILENCE_SECONDS = 30.0
log = logging.getLogger(__name__)


class Agent:
    def __init__(self, options: Options, identity: Identity | None) -> None:
        directory = options.directory
        self.name = options.name
        self._options = options
        self._link: Link | None = None
        self._dialer = Dialer(self._take)
        self._datagrams = Datagrams()
        self._accounts = Accounts()
        self._keeper = KeeperLink(directory, options.cgroup)
        spool = Spool(os.path.join(directory, SPOOL), boot_id())
        tmpdirs = TmpDirs(directory, self.name)
        pools, self._cache = Pools(), Cache(directory, spool.boot_id, tmpdirs.discard, self._tell_cached)
        transfers = Transfers(pools, lambda: (self._membership.identity, self._membership.addresses()))
        self._services = HostServices(
            self.name,
            spool,
            JobFiles(directory),
            tmpdirs,
            self._keeper,
            Shm(self._keeper),
            self._cache,
            transfers,
            pools,
            Images(directory, self._cache, tmpdirs.discard),
        )
        self._runner = Runner(self._services, self._accounts, self._send, self._push)
        self._forwarders = Forwarders(self._runner)
        self._watch = Watch(self._runner, self._push)
        self._enforcement = Enforcement(self._services)
        self._meter = Meter(self.name, self._push)
        self._services.gpus = Access(self._meter.sampler.gpus)
        self._owner = Owner(directory, self.name, self._runner, self._meter)
        self._membership: Membership = Membership(options, identity, self._dialer, self._runner, self._owner)
        host = self._owner.settings.host if self._owner.settings else HostConfig()
        self._disks, self._awake = DiskReserve(self._runner, host), Awake(find_inhibit())
        self._configure_host(host)
        self._cache.config = self._owner.settings.files if self._owner.settings else self._cache.config
        self._modes = Modes(directory, self.name, self._send)
        self._local = LocalSocket(self, self._accounts)
        self._answering: set[asyncio.Task[None]] = set()
        self._new_interval = asyncio.Event()
        self._pace: Pace | None = None
        self._hello_clock = 0.0
        self._told_machine: Machine | None = None
        self._ready = False
        self._measuring = False

    async def run(self) -> None:
        """Until it is cancelled, or the master refuses it for good."""
        directory = self._options.directory
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keeper.run(self._runner.on_event, self._on_keeper_change))
                await self._meter.sampler.start()
                await self._runner.recovered.wait()
                if self._owner.settings:
                    self._meter.configure(self._owner.settings)
                self._meter.sample()
                self._measuring = True
                server = await asyncio.start_unix_server(
                    self._local.serve, sock=daemon.listen_locally(directory), backlog=1024
                )
                daemon.tell_systemd_started()
                tasks.create_task(self._run_rounds())
                tasks.create_task(self._disks.run())
                tasks.create_task(heap.trim_now_and_then())
                try:
                    await self._membership.stay_linked(self._hold_link)
                finally:
                    server.close()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(directory, SOCKET_NAME))
            if self._runner.recovered.is_set() and all(
                a.progress.result for a in self._runner.attempts.values()
            ):
                self._services.files.remove_all()
            self._runner.save_samples()
            await self._meter.close()

    # Load.

    async def _run_rounds(self) -> NoReturn:
        due = time.monotonic()
        while True:
            settings = self._owner.settings
            due = max(due + (settings.exchange_interval if settings else 1.0), time.monotonic() + 0.005)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._new_interval.wait()
                    self._new_interval.clear()
                    due = time.monotonic()
            usual = settings.silence_limit if settings else _FIRST_SILENCE_SECONDS
            limit = (self._link and self._link.silence_limit) or usual
            if self._link and time.monotonic() - self._link.heard_at > limit:
                self._link.close(TimeoutError(f"the master has been silent for {limit:.0f}s"))
                self._owner.take_over()
            self._meter.sample()
            if self._link and self._machine() != self._told_machine:
                # Only a Hello describes the machine.
                self._link.close(ConnectionError("this host has changed, and must be described again"))
            self._push(is_round=True)
            self._runner.tick()
            self._watch.look(self._meter.load().get("ut_other", 0.0))
            self._awake.follow(self._runner.is_working(), self._meter.sampler.away_seconds())
            self._owner.save_again()

    def _push(self, is_round: bool = False) -> None:
        if not self._measuring:
            return
        link = self._link
        vector = self._meter.vector(self._unready(), link is None, self._disks.scratch)
        if link and (link.by_tcp or not link.welcomed):
            self._datagrams.send(vector)
            link.send([vector])
        elif (not is_round or self._is_due(vector)) and not self._datagrams.send(vector) and link:
            link.send([vector])
        self._owner.review()

    def _is_due(self, vector: wire.Vector) -> bool:
        rounds = self._link.calm_rounds if self._link else 1
        has_suspended_job = any(attempt.reasons for attempt in self._runner.attempts.values())
        return self._pace is None or self._pace.is_due(vector, rounds, has_suspended_job)

    def _unready(self) -> str | None:
        return self._runner.unready() or self._watch.unready() or self._disks.unready

    def _on_keeper_change(self) -> None:
        self._runner.on_keeper_change()
        self._push()

    # The link.

    def _send(self, messages: list[wire.Report] | list[wire.ModeReport] | list[wire.Reply]) -> None:
        """With no link they are dropped: the next Hello says all that is so."""
        if self._link:
            self._link.send(messages)

    def _tell_cached(self) -> None:
        if self._link and self._link.welcomed:
            self._link.send([wire.Cached(self._cache.keys())])

    def _machine(self) -> Machine:
        cards = self._meter.sampler.gpus.stock.cards
        return Machine(
            self._services.spool.boot_id,
            __version__,
            static_facts(),
            tuple(usable_cpus()),
            tuple(card.uuid for card in cards),
            None if os.geteuid() == 0 else own_name(),
            (*self._features(), *(protection.feature for protection in self._protections())),
            scratch=self._disks.most_scratch,
            cards=cards,
        )

    def _features(self) -> list[str]:
        """A job's limits are set by the keeper, which an upgrade leaves running."""
        has = {"ulimits": self._keeper.honours("ulimits"), "image": self._services.images.runtime is not None}
        return [name for name in FEATURES if has.get(name, True)]

    def _protections(self) -> tuple[Protection, ...]:
        """Asked each round, so each source keeps its answer."""
        sources: list[Iterable[Protection]] = [
            self._enforcement.protections(),
            self._disks.protections(),
            (self._services.shm.protection(), self._awake.protection()),
            self._services.gpus.protections(has_cgroups=bool(self._services.pools.all())),
        ]
        return tuple(chain.from_iterable(sources))

    async def _hold_link(self, address: str) -> tuple[Exception, bool]:
        identity = self._membership.identity
        assert identity
        link = await self._dialer.dial(address, identity.ca, has_others=len(self._membership.addresses()) > 1)
        vector = self._meter.vector(self._unready(), False, self._disks.scratch)
        machine = self._told_machine = self._machine()
        reports = self._runner.table.everything(time.monotonic())
        link.send(
            [
                wire.Knock(self.name, identity.key),
                wire.Hello(
                    self.name,
                    identity.key,
                    wire.WIRE_VERSION,
                    machine,
                    vector,
                    reports,
                    self._owner.book.changes,
                ),
            ]
        )
        self._link, self._hello_clock = link, vector.clock
        try:
            return await asyncio.shield(link.closed), link.welcomed
        finally:
            link.close(ConnectionError("the agent is stopping"))
            self._link = None
            daemon.notify_systemd("STATUS=looking for the master")
            self._local.drop_relays()

    def _take(self, message: wire.FromMaster) -> None:
        link, runner = self._link, self._runner
        assert link
        match message:
            case wire.Order():
                runner.obey(message)
            case wire.Forget():
                runner.forget(message)
            case wire.Ping():
                link.silence_limit, link.calm_rounds = message.silence_limit, message.calm_rounds
                runner.renew_leases(message.clock)
                if message.wants_usage:
                    runner.report_usage()
            case wire.Locks():
                self._owner.take_locks(message)
                self._owner.review()
            case wire.SendSignal():
                runner.send_signal(message)
            case wire.SwitchMode():
                self._modes.switch(message)
            case wire.AskLoad():
                link.by_tcp = True
                self._push()
            case wire.DatagramsArrive():
                link.by_tcp = False
            case wire.Settings():
                self._take_settings(message)
            case wire.Session():
                self._take_session(link, message)
            case wire.Welcome():
                self._take_welcome(link, message)
            case wire.Refused():
                raise Refusal(message.code, message.message)
            case wire.Question() | wire.Trial():
                answering = asyncio.create_task(self._answer(link, message))
                self._answering.add(answering)
                answering.add_done_callback(self._answering.discard)

    def _take_session(self, link: Link, session: wire.Session) -> None:
        identity = self._membership.identity
        assert identity
        wire.check_version(session.wire_version, "the master", "this agent")
        if session.epoch < identity.epoch:
            raise Refusal(
                "not_leader", f"its epoch is {session.epoch}, and this host has obeyed epoch {identity.epoch}"
            )
        self._dialer.hang_up()
        self._datagrams.begin(session, link.peer)
        self._membership.remember(
            epoch=session.epoch, masters=tuple(dict.fromkeys((link.address, *identity.masters)))
        )

    def _take_welcome(self, link: Link, welcome: wire.Welcome) -> None:
        self._take_settings(welcome.settings)
        self._owner.take_locks(welcome.locks)
        if self._owner.book.changes:
            raise ConnectionError("a lock was changed here while the link was being made")
        self._owner.hand_back(welcome.stamp)
        self._runner.table.stamp = max(self._runner.table.stamp, welcome.stamp)
        self._runner.renew_leases(self._hello_clock)
        link.welcomed = True
        self._membership.forget_token()
        if self._cache.keys():
            self._tell_cached()
        daemon.notify_systemd(f"STATUS=linked to the master at {link.address} as {self.name}")
        if self._ready:
            log.info("linked to the master at %s again", link.address)
        else:
            daemon.say(f"ready: {self.name} is linked to the master at {link.address}")
        self._ready = True

    def _take_settings(self, settings: wire.Settings) -> None:
        before, link = self._owner.settings, self._link
        assert self._membership.identity and link
        self._owner.take_settings(settings)
        link.silence_limit, link.calm_rounds, self._pace = None, 1, Pace(settings)
        self._meter.configure(settings)
        self._configure_host(settings.host)
        self._cache.config = settings.files
        # The address that works stays first, whatever the master calls itself.
        self._membership.remember(
            self._membership.identity.epoch, tuple(dict.fromkeys((link.address, *settings.masters)))
        )
        if before is None or before.exchange_interval != settings.exchange_interval:
            self._new_interval.set()

    def _configure_host(self, host: HostConfig) -> None:
        self._disks.configure(host)
        self._cache.keep_disk = host.keep_disk
        self._services.shm.wanted, self._awake.wanted = host.private_shm, host.keep_awake

    async def _answer(self, link: Link, question: wire.Question | wire.Trial) -> None:
        if isinstance(question, wire.Trial):
            link.send([await run_trial(question, self._accounts, self._keeper.honours("folders"))])
        else:
            link.send(
                [await reply_to(question, self._runner, self._forwarders, self._meter, self._owner.settings)]
            )

    # For the local socket.

    def is_linked(self) -> bool:
        return self._linked_to() is not None

    def condition(self) -> Condition:
        keeper = self._keeper.hello
        return Condition(
            name=self.name,
            version=__version__,
            only_user=None if os.geteuid() == 0 else own_name(),
            masters=self._membership.addresses(),
            ca=self._membership.identity.ca if self._membership.identity else None,
            linked_to=self._linked_to(),
            unready=self._unready(),
            cgroup=keeper["cgroup"] if keeper else None,
            why_no_cgroup=keeper["why_no_cgroup"] if keeper else None,
            sources=self._meter.sampler.sources(),
            protections=self._protections(),
        )

    def is_locked_by(self, user: str) -> bool:
        return any(lock.by == user for lock in self._owner.book.in_force())

    def _linked_to(self) -> str | None:
        return self._link.address if self._link and self._link.welcomed else None

    async def open_relay(self, user: str) -> Pipe:
        return await self._membership.open_relay(user, self._linked_to)

    async def report_alone(self) -> views.Owner:
        return await self._owner.report()

    async def lock_alone(
        self, account: Account, request: LockHostsRequest | UnlockHostsRequest
    ) -> views.HostsResult:
        self._owner.check(account, request)
        if self._link:
            # Only a Hello carries such a change, and until then no order may undo it.
            self._link.close(ConnectionError("it did not answer a user of this host"))
        self._owner.take_over()
        return await self._owner.lock(account, request)
