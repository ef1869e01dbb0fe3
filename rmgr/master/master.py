"""The master: opens the store, leads while it has the lease and can commit, and then tries to again."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from rmgr.core.cluster import Cluster
from rmgr.core.jobs import orders
from rmgr.core.ops import configure, projects
from rmgr.core.state.config import CompiledConfig
from rmgr.core.state.facts import SYSTEM, MasterSettings, State
from rmgr.master.acceptor import Acceptor
from rmgr.master.certificates import Certificates, Edition, full_names, own_addresses, read_editions
from rmgr.master.configuration import Loaded, load_file, load_text
from rmgr.master.files.collection import Collector
from rmgr.master.files.store import FileStore
from rmgr.master.identity import Authority, new_authority
from rmgr.master.leadership import Leadership, Lease
from rmgr.master.listeners import Listeners
from rmgr.master.loading import load_cluster
from rmgr.master.readers import Reader
from rmgr.master.term import Term
from rmgr.master.upkeep import Upkeep
from rmgr.master.writer import Writer
from rmgr.model.addresses import is_loopback, join_address
from rmgr.model.configfile import redact, sets_only_store
from rmgr.model.errors import Refusal
from rmgr.model.snapshots import digest_of
from rmgr.store.batch import Batch
from rmgr.store.database import StoreError, UnusableStore
from rmgr.store.history import History
from rmgr.store.lease import MasterRow
from rmgr.store.opening import open_database
from rmgr.store.store import Store
from rmgr.system.accounts import Accounts, own_name
from rmgr.system.daemon import Throttle, system_now
from rmgr.system.timezone import local_zone_name

P = ParamSpec("P")
R = TypeVar("R")

CA_FILE = "ca.pem"
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.1, 5.0
_NAMES_EVERY_SECONDS = 60.0
_GROUPS_EVERY_SECONDS = 600.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    directory: str
    config_path: str | None = None
    personal: bool = False
    own_hosts: frozenset[str] = frozenset()
    # The name or address at which others find this master.
    advertise: str | None = None


def _announce_masters(state: State, masters: tuple[str, ...]) -> None:
    state.master_settings = replace(state.master_settings, masters=masters)
    for host in state.hosts:
        state.send(host, orders.settings_of(state, host))


class Master:
    authority: Authority
    certificates: Certificates
    listeners: Listeners
    files: FileStore
    collector: Collector

    def __init__(self, options: Options) -> None:
        self.options = options
        self.accounts = Accounts()
        self.started_at = time.time()
        self.term: Term | None = None
        self.acceptors: list[Acceptor] = []
        # Datagrams, frames and connections, by cause.
        self.dropped: Counter[str] = Counter()
        self._file = load_file(options.config_path) if options.config_path else None
        self._store_setting = self._file.config.cluster.store if self._file else "sqlite"
        database = self.database = open_database(self._store_setting, options.directory)
        # The CA's file is written after the store is made, so it shows that there must be one.
        self._ca_path = os.path.join(options.directory, CA_FILE)
        self._has_run = os.path.exists(self._ca_path)
        self._store = Store(database, must_exist=self._has_run)
        self._leadership: Leadership | None = None
        self._standing_by = False
        self._writer = Writer()
        self._reader = Reader(database, "store-reader")
        self._reporter = Reader(database, "store-reporter")
        self._trouble = "it is starting"
        self.loaded = self._file or load_text("")

    async def open(self) -> None:
        """Reads what is needed before any socket is bound."""
        stored = await self._write(self._store.meta, "authority", Authority)
        if self._has_run and not stored:
            raise UnusableStore(f"{self.database.name} is damaged: it has lost the cluster's CA")
        self.authority = stored or await self._write(
            lambda: self._store.meta_or_set("authority", new_authority())
        )
        self.certificates = Certificates(self.authority, self._ca_path, self._read_editions)
        await self._choose_configuration()
        self.files = self._open_files()

    def _open_files(self) -> FileStore:
        cluster = digest_of(self.authority.key.encode())[:16]
        return FileStore(self.loaded.config.files, self.options.directory, cluster)

    async def _follow_files(self) -> None:
        """A standby learns of a change when it takes over."""
        wanted, known = self.loaded.config.files, self.files.config
        if (wanted.store, wanted.endpoint) != (known.store, known.endpoint):
            self.files = self._open_files()
        self.files.config = wanted
        await self.files.begin_term()

    async def _read_editions(self, known: list[Edition], names: list[str]) -> list[Edition]:
        try:
            return await self._write(read_editions, self._store, self.authority, known, names)
        finally:
            if self._leadership and not self.term:
                # A standby takes over on a new connection, which cannot have broken while it waited.
                await self._write(self._store.close)

    async def update_certificates(self) -> None:
        machine, listened = socket.gethostname(), self.listeners.host
        names = [machine, machine.partition(".")[0]]
        names += own_addresses() if self._listens_everywhere else [listened]
        if self.uses_tls:
            names += await full_names()
        # Where masters share a store, that is a name for whichever of them leads.
        if (common := self.loaded.config.cluster.advertise) not in (None, self.advertised_host):
            names.append(str(common))
        await self.certificates.update(names, self.advertised_host)

    async def keep_certificates(self) -> None:
        """Addresses come and go, and another master may have added its names."""
        complaints, seen, due = Throttle(3600), None, time.monotonic() + _NAMES_EVERY_SECONDS
        while True:
            now = self.urls, self.loaded.config.cluster.advertise
            if now != seen or time.monotonic() > due:
                seen, due = now, time.monotonic() + _NAMES_EVERY_SECONDS
                try:
                    await self.update_certificates()
                except (StoreError, Refusal, OSError) as error:
                    if complaints.allows(str(error)):
                        log.warning("the certificate's names could not be brought up to date: %s", error)
            await asyncio.sleep(1)

    async def take_place(self) -> None:
        """Returns as the leader, or as a standby that has seen another lead."""
        lease = None
        if self.database.shared:
            await self.files.sign(self.url)
            self._leadership = Leadership(self.database, MasterRow(self.agent_address, self.url))
            lease = await self._leadership.acquire(or_stand_by=True)
            self._standing_by = lease is None
        if self._standing_by:
            # By the time it takes over, its file may be older than the cluster's configuration.
            self._file = None
            return
        try:
            await self._begin_term(lease, wary=False)
        except Refusal:
            if not (self.term and self.term.faulted):
                raise
            await self._begin_term(lease, wary=True)

    async def step_down(self) -> None:
        if self.term:
            with contextlib.suppress(Refusal, TimeoutError):
                await asyncio.wait_for(self.term.committed(), 5)
            self.term.end("it is stopping")

    async def close(self) -> None:
        await self.step_down()
        if self._leadership:
            await self._leadership.close()
        await self._disconnect()

    async def _disconnect(self) -> None:
        self._reporter.disconnect_soon()
        await self._reader.disconnect()
        await self._write(self._store.close)

    def admit(self, connection: object) -> None:
        """It has shown a key or a token, or needs none."""
        for acceptor in self.acceptors:
            acceptor.admit(connection)

    def serving(self) -> Term:
        if self.term and not self.term.failure:
            return self.term
        trouble = self.term.failure if self.term else self._trouble
        if leadership := self._leadership:
            if leader := leadership.leader_url:
                raise Refusal("not_leader", f"this master is a standby; the leader is at {leader}")
            trouble = leadership.trouble or trouble
        raise Refusal("store_unavailable", f"the master is not serving: {trouble}")

    @property
    def leader_url(self) -> str | None:
        """Of another master, while this one stands by."""
        return self._leadership.leader_url if self._leadership else None

    @property
    def urls(self) -> list[str]:
        """Of all the masters that share the store."""
        return [row.url for row in self._leadership.rows] if self._leadership else []

    @property
    def _listens_everywhere(self) -> bool:
        return ipaddress.ip_address(self.listeners.host.partition("%")[0]).is_unspecified

    @property
    def advertised_host(self) -> str:
        listened, everywhere = self.listeners.host, self._listens_everywhere
        # Masters that share a store share that setting, so it cannot name one of them.
        configured = None if self.database.shared else self.loaded.config.cluster.advertise
        return self.options.advertise or configured or (socket.gethostname() if everywhere else listened)

    @property
    def agent_address(self) -> str:
        return join_address(self.advertised_host, self.listeners.agent_port)

    @property
    def uses_tls(self) -> bool:
        return not is_loopback(self.listeners.host)

    @property
    def url(self) -> str:
        if self.uses_tls:
            return f"https://{join_address(self.advertised_host, self.listeners.port)}"
        return f"http://{join_address(self.listeners.host, self.listeners.port)}"

    def _write(self, action: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[R]:
        return self._writer.run(partial(action, *args, **kwargs))

    async def read(
        self, search: Callable[Concatenate[History, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return await self._reader.read(lambda history: search(history, *args, **kwargs))

    async def read_at_length(self, search: Callable[[History], R]) -> R:
        """On a connection and a thread apart, so that a long report holds up no listing."""
        return await self._reporter.read(search)

    async def _choose_configuration(self) -> None:
        """A file replaces the stored configuration, unless it only says where the store is."""
        if self._file and not sets_only_store(self._file.text):
            self.loaded = self._file
        elif (text := await self._write(self._store.configuration)) is not None:
            try:
                self.loaded = load_text(text)
            except Refusal as refusal:
                raise Refusal(
                    refusal.code, f"the stored configuration: {refusal}; give another with --config"
                ) from None

    def _compiled(self, loaded: Loaded) -> CompiledConfig:
        for warning in loaded.warnings:
            log.warning("configuration: %s", warning)
        # The text is stored, where no master needs this password.
        store = loaded.config.cluster.store
        return CompiledConfig(
            loaded.config, loaded.text.replace(store, redact(store)), local_zone_name(), loaded.hooks
        )

    def _masters(self) -> tuple[str, ...]:
        masters = [self.agent_address]
        if self._leadership:
            if common := self.loaded.config.cluster.advertise:
                masters.insert(0, join_address(common, self.listeners.agent_port))
            masters += [row.agents for row in self._leadership.rows]
        return tuple(dict.fromkeys(masters))

    async def _begin_term(self, lease: Lease | None, wary: bool) -> None:
        epoch = await self._write(self._store.raise_epoch, lease.holder if lease else None)
        await self._choose_configuration()
        await self._follow_files()
        compiled = self._compiled(self.loaded)
        master_settings = MasterSettings(
            own_name(), self._masters(), self.options.personal, self.options.own_hosts
        )
        cluster = await self._write(
            load_cluster,
            self._store.load,
            lambda snapshot: Cluster(compiled, system_now(), snapshot, epoch, master_settings),
            wary,
        )
        self.term = Term(cluster, self._commit, lease)
        self.collector = Collector(self.files, self.term, self.read_at_length)
        await self.term.committed()
        # From here on the store has the configuration, with any reload.
        self._file = None

    def _commit(self, batch: Batch) -> asyncio.Future[None]:
        return self._write(self._store.commit, batch)

    async def keep_leading(self) -> None:
        delay, wary = _FIRST_RETRY_SECONDS, False
        while True:
            if term := self.term:
                began = time.monotonic()
                await self._see_out(term)
                self.term, self._trouble, wary = None, term.failure or "", term.faulted
                log.warning("no longer serving: %s", self._trouble)
                if time.monotonic() - began > 2 * _LAST_RETRY_SECONDS:
                    delay = _FIRST_RETRY_SECONDS
            if not self._standing_by:
                if self._leadership:
                    self._leadership.resign()
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LAST_RETRY_SECONDS)
            # Before the lease is asked for: a master whose commit still hangs is no use as the leader.
            await self._disconnect()
            lease = await self._leadership.acquire() if self._leadership else None
            self._standing_by = False
            try:
                await self._begin_term(lease, wary)
                log.info("serving, in epoch %d", self.serving().state.epoch)
            except (StoreError, Refusal) as error:
                self._trouble = str(error)
                log.error("cannot serve yet: %s", error)
            except Exception as error:
                self._trouble = repr(error)
                log.exception("a fault while loading the store")

    async def _see_out(self, term: Term) -> None:
        upkeep = Upkeep(term, self._store, self._writer, self._reporter)
        chores = upkeep.purge_now_and_then(), upkeep.sum_up_now_and_then(), self.collector.run()
        tasks = [asyncio.create_task(chore) for chore in (*chores, self._follow_groups(term))]
        try:
            while self._leadership and not term.failure:
                if (masters := self._masters()) != term.state.master_settings.masters:
                    with contextlib.suppress(Refusal):
                        term.apply(_announce_masters, masters)
                await self._leadership.stepped()
            await term.over.wait()
        finally:
            for task in tasks:
                task.cancel()

    async def reload(self, by: str = SYSTEM) -> None:
        path = self.options.config_path
        if path is None:
            raise Refusal(
                "conflict", "the master was started with no --config, so there is no file to read again"
            )
        loaded = await asyncio.to_thread(load_file, path)
        cluster = loaded.config.cluster
        if cluster.store != self._store_setting:
            raise Refusal("invalid_config", "cluster.store changes only when the master is started again")
        if sets_only_store(loaded.text):
            return
        if cluster.agent_port not in (self.loaded.config.cluster.agent_port, self.listeners.agent_port):
            raise Refusal(
                "invalid_config", "cluster.agent_port changes only when the master is started again"
            )
        files, known = loaded.config.files, self.files.config
        if (files.store, files.endpoint) != (known.store, known.endpoint):
            raise Refusal(
                "invalid_config",
                "files.store and files.endpoint change only when the master is started again",
            )
        await self._learn_groups(self.serving())
        term = self.serving()
        before, master_settings = self.loaded, term.state.master_settings
        self.loaded = loaded
        term.state.master_settings = replace(master_settings, masters=self._masters())
        try:
            term.apply(configure.reload, self._compiled(loaded), by)
        except Refusal:
            self.loaded, term.state.master_settings = before, master_settings
            raise
        self.files.config = files
        await term.committed()
        while term.state.todo.to_refit or term.state.line.outdated:
            await term.committed()
            # It frees as much as it makes, so none would be due until all that it has made had to be gone through.
            gc.collect(1)

    async def _learn_groups(self, term: Term) -> None:
        """Of the users who have unfinished jobs. Each submission brings its own user's."""
        users = [user for user, held in term.state.holdings.items() if held.jobs]
        found = await asyncio.gather(*map(self.accounts.groups, users), return_exceptions=True)
        known = {
            user: groups for user, groups in zip(users, found, strict=True) if isinstance(groups, frozenset)
        }
        with contextlib.suppress(Refusal):
            term.apply(projects.learn_groups, known)

    async def _follow_groups(self, term: Term) -> None:
        while True:
            await self._learn_groups(term)
            await asyncio.sleep(_GROUPS_EVERY_SECONDS)
