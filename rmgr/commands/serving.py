"""A master with all of its sockets open, for `rmgr master` and `rmgr up`."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

import uvloop
from aiohttp import web

from rmgr.api.app import make_runner
from rmgr.api.connections import Connections
from rmgr.master.acceptor import Acceptor
from rmgr.master.agents.links import AgentConnection, AgentLinks
from rmgr.master.agents.receiver import Receiver
from rmgr.master.agents.tls import ServerTls
from rmgr.master.listeners import Listeners
from rmgr.master.master import Master, Options
from rmgr.master.termport import TermPort
from rmgr.model.errors import Refusal
from rmgr.model.hostnames import Selector
from rmgr.policy import syntax
from rmgr.store.database import StoreError
from rmgr.system import daemon, heap
from rmgr.system.sockets import SOCKET_NAME

_COLLECT_EVERY_SECONDS, _LOOK_EVERY_SECONDS = 6 * 3600.0, 5.0
log = logging.getLogger(__name__)


def run_master(main: Coroutine[Any, Any, int]) -> int:
    daemon.become_daemon("master", "master")
    daemon.allow_many_files()
    # A commit waits this long, at each of its steps, for a busy event loop to let it run.
    sys.setswitchinterval(0.0005)
    # Young objects are collected in small batches. The old are left to `_collect_now_and_then`.
    gc.set_threshold(2000, 3, 2**31 - 1)
    try:
        return uvloop.run(main)
    except StoreError as error:
        raise Refusal("conflict", str(error)) from None


@contextlib.asynccontextmanager
async def serving(options: Options, bind: Callable[[int | None], Listeners]) -> AsyncIterator[Master]:
    """`bind` takes the configured port for agents. The caller has claimed the directory."""
    loop = asyncio.get_running_loop()
    master = Master(options)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(master.close)
        _load_parsers()
        await master.open()
        listeners = master.listeners = bind(master.loaded.config.cluster.agent_port)
        await master.update_certificates()
        await master.take_place()

        runner = make_runner(master)
        if master.database.shared:
            runner.app.on_response_prepare.append(partial(_name_the_masters, master))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        # Before the runner, so that it has no long poll to wait for.
        stack.push_async_callback(master.step_down)
        assert runner.server
        new_http = Connections(master, runner.server).new
        tls, read = master.certificates.context, master.read
        links = AgentLinks(
            lambda: TermPort(master.serving(), read),
            master.authority.certificate,
            new_http,
            master.dropped,
            master.admit,
        )
        master.acceptors = [
            Acceptor(listeners.http, new_http, tls if master.uses_tls else None, master.dropped),
            Acceptor(listeners.agents, lambda: ServerTls(AgentConnection(links), tls), None, master.dropped),
        ]
        local = daemon.listen_locally(options.directory)
        servers: list[asyncio.Server | Receiver | Acceptor] = [
            *master.acceptors,
            await loop.create_unix_server(new_http, sock=local, backlog=socket.SOMAXCONN),
            Receiver(listeners.datagrams, links),
        ]
        stack.callback(_remove_socket, options.directory)
        for server in servers:
            stack.callback(server.close)
        stack.callback(asyncio.create_task(master.keep_leading()).cancel)
        stack.callback(asyncio.create_task(master.keep_certificates()).cancel)
        stack.callback(asyncio.create_task(_collect_now_and_then(master)).cancel)
        stack.callback(asyncio.create_task(heap.trim_now_and_then()).cancel)
        yield master


def _load_parsers() -> None:
    """They load at their first use, which would hold up the event loop for a tenth of a second."""
    syntax.parse("1", ())
    Selector("host[1-2]", {})


async def _collect_now_and_then(master: Master) -> None:
    """A full collection walks every host and job, and finds little unless a term's state has been thrown away."""
    epoch, collected_at = None, time.monotonic()
    while True:
        last, epoch = epoch, master.term.state.epoch if master.term else None
        if last not in (None, epoch) or time.monotonic() - collected_at > _COLLECT_EVERY_SECONDS:
            gc.collect()
            collected_at = time.monotonic()
        await asyncio.sleep(_LOOK_EVERY_SECONDS)


async def _name_the_masters(master: Master, _: web.Request, response: web.StreamResponse) -> None:
    response.headers["Rmgr-Masters"] = ",".join(master.urls)


def _remove_socket(directory: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(directory, SOCKET_NAME))


async def reload_and_log(master: Master) -> None:
    try:
        await master.reload()
    except Refusal as refusal:
        log.error("the configuration was not reloaded: %s", refusal)
