"""The master: opens the store, leads for as long as it can commit, and starts again when it cannot."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from rmgr.core import configure
from rmgr.core.cluster import Cluster
from rmgr.core.plan import Plan
from rmgr.core.state import Seating
from rmgr.master.configuration import Loaded, load_file, load_text
from rmgr.master.identity import Authority, new_authority
from rmgr.master.listeners import Listeners
from rmgr.master.term import Term
from rmgr.model.addresses import is_loopback, join_address
from rmgr.model.configfile import sets_only_store
from rmgr.model.errors import Refusal
from rmgr.store.batch import Batch
from rmgr.store.database import Database, StoreError
from rmgr.store.history import History
from rmgr.store.sqlite import Sqlite
from rmgr.store.store import Store
from rmgr.system.accounts import Accounts, own_name
from rmgr.system.daemon import system_now, write_durably
from rmgr.system.timezone import local_zone_name

P = ParamSpec("P")
R = TypeVar("R")

STORE_FILE = "state.db"
CA_FILE = "ca.pem"
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.1, 5.0
_PURGE_EVERY_SECONDS = 3600.0
_BLOBS_PER_DELETE = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    directory: str
    config_path: str | None = None
    personal: bool = False
    own_hosts: frozenset[str] = frozenset()


def open_database(store: str, directory: str) -> Database:
    if store != "sqlite":
        raise Refusal("invalid_config", 'cluster.store: this version keeps its state only in "sqlite"')
    return Sqlite(os.path.join(directory, STORE_FILE))


class Master:
    authority: Authority
    listeners: Listeners

    def __init__(self, options: Options) -> None:
        self.options = options
        self.accounts = Accounts()
        self.started_at = time.time()
        self.term: Term | None = None
        # Datagrams, frames and connections, by cause.
        self.dropped: Counter[str] = Counter()
        self._file = load_file(options.config_path) if options.config_path else None
        self._store_setting = self._file.config.cluster.store if self._file else "sqlite"
        database = open_database(self._store_setting, options.directory)
        # The CA's file is written after the store is made, so it shows that there must be one.
        self._ca_path = os.path.join(options.directory, CA_FILE)
        self._store = Store(database, must_exist=os.path.exists(self._ca_path))
        self._history = History(database)
        self._writer = ThreadPoolExecutor(1, "store-writer")
        self._reader = ThreadPoolExecutor(1, "store-reader")
        self._reporter = ThreadPoolExecutor(1, "store-reporter")
        self._trouble = "it is starting"
        self.loaded = self._file or load_text("")

    async def open(self) -> None:
        """Reads what is needed before any socket is bound."""
        stored = await self._write(self._store.meta, "authority", Authority)
        self.authority = stored or await self._write(
            lambda: self._store.meta_or_set("authority", new_authority())
        )
        write_durably(self._ca_path, self.authority.certificate.encode(), 0o644)
        await self._choose_configuration()

    async def step_down(self) -> None:
        if self.term:
            with contextlib.suppress(Refusal, TimeoutError):
                await asyncio.wait_for(self.term.committed(), 5)
            self.term.end("it is stopping")

    async def close(self) -> None:
        await self.step_down()
        await asyncio.get_running_loop().run_in_executor(self._reader, self._history.close)
        await self._write(self._store.close)

    def serving(self) -> Term:
        if self.term is None:
            raise Refusal("store_unavailable", f"the master is not serving: {self._trouble}")
        if self.term.failure:
            raise self.term.unavailable()
        return self.term

    @property
    def advertised_host(self) -> str:
        listened = self.listeners.host
        everywhere = ipaddress.ip_address(listened.partition("%")[0]).is_unspecified
        return self.loaded.config.cluster.advertise or (socket.gethostname() if everywhere else listened)

    @property
    def uses_tls(self) -> bool:
        return not is_loopback(self.listeners.host)

    @property
    def url(self) -> str:
        if self.uses_tls:
            return f"https://{join_address(self.advertised_host, self.listeners.port)}"
        return f"http://{join_address(self.listeners.host, self.listeners.port)}"

    def _write(self, action: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[R]:
        return asyncio.get_running_loop().run_in_executor(self._writer, partial(action, *args, **kwargs))

    async def read(
        self, search: Callable[Concatenate[History, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        try:
            call = partial(search, self._history, *args, **kwargs)
            return await asyncio.get_running_loop().run_in_executor(self._reader, call)
        except StoreError as error:
            raise Refusal("store_unavailable", str(error)) from None

    async def read_at_length(self, search: Callable[[History], R]) -> R:
        """On a connection and a thread apart, so that a long report holds up no listing."""

        def read() -> R:
            with contextlib.closing(History(self._store.database)) as history:
                return search(history)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._reporter, read)
        except StoreError as error:
            raise Refusal("store_unavailable", str(error)) from None

    async def _choose_configuration(self) -> None:
        """A file replaces the stored configuration, unless it only says where the store is."""
        if self._file and not sets_only_store(self._file.text):
            self.loaded = self._file
        elif (text := await self._write(self._store.meta, "config", str)) is not None:
            try:
                self.loaded = load_text(text)
            except Refusal as refusal:
                raise Refusal(
                    refusal.code, f"the stored configuration: {refusal}; give another with --config"
                ) from None

    def _plan(self, loaded: Loaded) -> Plan:
        for warning in loaded.warnings:
            log.warning("configuration: %s", warning)
        return Plan(loaded.config, loaded.text, local_zone_name(), loaded.hooks)

    def _masters(self) -> tuple[str, ...]:
        return (join_address(self.advertised_host, self.listeners.agent_port),)

    async def begin_term(self) -> None:
        await self._choose_configuration()
        epoch = await self._write(self._store.raise_epoch)
        snapshot = await self._write(self._store.load)
        seating = Seating(own_name(), self._masters(), self.options.personal, self.options.own_hosts)
        cluster = Cluster(self._plan(self.loaded), system_now(), snapshot, epoch, seating)
        self.term = Term(cluster, self._commit)
        await self.term.committed()
        # From here on the store has the configuration, with any reload.
        self._file = None

    def _commit(self, batch: Batch) -> asyncio.Future[None]:
        return self._write(self._store.commit, batch)

    async def keep_leading(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            if term := self.term:
                began = time.monotonic()
                purging = asyncio.create_task(self._purge_now_and_then(term))
                try:
                    await term.over.wait()
                finally:
                    purging.cancel()
                self.term, self._trouble = None, term.failure or ""
                if time.monotonic() - began > 2 * _LAST_RETRY_SECONDS:
                    delay = _FIRST_RETRY_SECONDS
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LAST_RETRY_SECONDS)
            try:
                await self._write(self._store.close)
                await self.begin_term()
                log.info("serving again")
            except (StoreError, Refusal) as error:
                self._trouble = str(error)
                log.error("cannot serve yet: %s", error)

    async def reload(self) -> None:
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
        term = self.serving()
        before, seating = self.loaded, term.state.seating
        self.loaded = loaded
        term.state.seating = replace(seating, masters=self._masters())
        try:
            term.apply(configure.reload, self._plan(loaded))
        except Refusal:
            self.loaded, term.state.seating = before, seating
            raise
        await term.committed()

    async def _purge_now_and_then(self, term: Term) -> None:
        while True:
            retention = term.state.plan.cluster.retention
            try:
                await self._purge(term, time.time() - retention)
            except (StoreError, Refusal) as error:
                log.warning("old jobs could not be deleted: %s", error)
            await asyncio.sleep(min(max(retention / 4, 1.0), _PURGE_EVERY_SECONDS))

    async def _purge(self, term: Term, before: float) -> None:
        purged = False
        while await self._write(self._store.purge, before):
            purged = True
        if not purged:
            return
        unused_below = term.state.next_number
        await term.committed()
        digests = await self.read_at_length(History.unused_blobs)
        for start in range(0, len(digests), _BLOBS_PER_DELETE):
            # One that a job in memory has may not have reached the store yet.
            some = [
                digest
                for digest in digests[start : start + _BLOBS_PER_DELETE]
                if digest not in term.state.blobs
            ]
            await self._write(self._store.drop_blobs, some, unused_below)
