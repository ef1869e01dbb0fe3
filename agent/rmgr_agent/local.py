"""The agent's local socket. It relays a user's HTTP to the master, tagged with who they are.

With no master in reach it answers by itself: it can lock and unlock this host, and nothing else.
It always answers for its own condition.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections import Counter
from http import HTTPStatus
from typing import Protocol

import msgspec

from rmgr.model import views
from rmgr.model.errors import Refusal, invalid
from rmgr.model.hostnames import short_name
from rmgr.model.requests import LockHostsRequest, UnlockHostsRequest
from rmgr.system.accounts import Account, Accounts, LookupFailed, peer_uid
from rmgr_agent.condition import CONDITION_REQUEST, Condition
from rmgr_agent.joining import CONNECTION_ERRORS

MAX_CONNECTIONS_PER_USER = 2500
_REQUEST_SECONDS = 10.0
_MASTER_SECONDS = 3.0
_MAX_OFFLINE_BODY_BYTES = 64 * 1024
_LOCK_ROUTE = re.compile(rb"POST /v1/hosts/-/(lock|unlock)[ ?]")

Pipe = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Host(Protocol):
    name: str

    def is_linked(self) -> bool: ...

    def condition(self) -> Condition: ...

    def is_locked_by(self, user: str) -> bool: ...

    async def open_relay(self, user: str) -> Pipe: ...

    async def lock_alone(
        self, account: Account, request: LockHostsRequest | UnlockHostsRequest
    ) -> views.HostsResult: ...


class LocalSocket:
    def __init__(self, host: Host, accounts: Accounts) -> None:
        self._host = host
        self._accounts = accounts
        self._open: Counter[int] = Counter()
        self._relays: set[asyncio.StreamWriter] = set()

    def drop_relays(self) -> None:
        """Their master is gone or deaf. The clients will try again."""
        for relay in self._relays:
            relay.transport.abort()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        uid = peer_uid(writer.get_extra_info("socket"))
        self._open[uid] += 1
        try:
            account = await self._account(uid)
            if account and self._open[uid] <= MAX_CONNECTIONS_PER_USER:
                await self._serve(account, reader, writer)
        except Refusal as refusal:
            title = HTTPStatus(refusal.status).phrase
            _answer(
                writer,
                refusal.status,
                views.Problem("about:blank", title, refusal.status, refusal.message, refusal.code),
            )
            # Closing with a request unread would reset the connection, and lose the answer.
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_REQUEST_SECONDS):
                    while await reader.read(65536):
                        pass
        except (OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
            pass
        finally:
            self._open[uid] -= 1
            writer.close()

    async def _account(self, uid: int) -> Account | None:
        try:
            return await self._accounts.get(uid)
        except LookupFailed as failure:
            raise Refusal("lookup_failed", f"on {self._host.name}, {failure}") from None

    async def _serve(
        self, account: Account, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        async with asyncio.timeout(_REQUEST_SECONDS):
            request = await reader.readuntil(b"\r\n\r\n")
            if request.startswith(CONDITION_REQUEST):
                _answer(writer, 200, self._host.condition())
                return
            own_lock = None
            if route := _LOCK_ROUTE.match(request):
                length = re.search(rb"\r\ncontent-length: *([0-9]{1,9})\r\n", request, re.IGNORECASE)
                if (
                    length
                    and int(length[1]) <= _MAX_OFFLINE_BODY_BYTES
                    and b"\r\nauthorization:" not in request.lower()
                ):
                    body = await reader.readexactly(int(length[1]))
                    request, own_lock = request + body, self._own_lock(route[1], body)
        relay = None
        if own_lock is None or self._host.is_linked():
            try:
                relay = await self._host.open_relay(account.name)
            except (*CONNECTION_ERRORS, Refusal) as error:
                if isinstance(error, Refusal) and error.status != 503:
                    raise
                if own_lock is None:
                    raise Refusal(
                        "no_master",
                        f"the agent on {self._host.name} has no master in reach: {error or 'no answer'}",
                    ) from None
        if relay:
            relay[1].write(request)
            if own_lock and not await self._is_acted_on(account, own_lock, relay[0], writer):
                relay[1].transport.abort()
                relay = None
        if relay:
            await self._splice((reader, writer), relay)
        elif own_lock:
            _answer(writer, 200, await self._host.lock_alone(account, own_lock))

    async def _is_acted_on(
        self,
        account: Account,
        request: LockHostsRequest | UnlockHostsRequest,
        master: asyncio.StreamReader,
        client: asyncio.StreamWriter,
    ) -> bool:
        """A master whose disk hangs takes a request and never answers. An owner does not wait for that."""
        try:
            client.write(await asyncio.wait_for(master.readexactly(1), _MASTER_SECONDS))
        except (OSError, EOFError) as error:
            waits_for_jobs = isinstance(request, LockHostsRequest) and self._host.is_locked_by(account.name)
            return isinstance(error, TimeoutError) and waits_for_jobs
        return True

    def _own_lock(self, verb: bytes, body: bytes) -> LockHostsRequest | UnlockHostsRequest | None:
        request: LockHostsRequest | UnlockHostsRequest
        try:
            request = (
                msgspec.json.decode(body, type=LockHostsRequest)
                if verb == b"lock"
                else msgspec.json.decode(body, type=UnlockHostsRequest)
            )
        except (msgspec.DecodeError, ValueError) as error:
            raise invalid(f"the body: {error}") from None
        name = self._host.name
        return (
            request
            if request.hosts is None or request.hosts.lower() in (name.lower(), short_name(name))
            else None
        )

    async def _splice(self, client: Pipe, master: Pipe) -> None:
        self._relays.add(master[1])
        copies = [
            asyncio.create_task(_copy(client[0], master[1])),
            asyncio.create_task(_copy(master[0], client[1])),
        ]
        try:
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._relays.discard(master[1])
            master[1].transport.abort()
            for copy in copies:
                copy.cancel()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while (data := await reader.read(256 * 1024)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()


def _answer(writer: asyncio.StreamWriter, status: int, document: object) -> None:
    body, kind = msgspec.json.encode(document), "json" if status == 200 else "problem+json"
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: application/{kind}\r\n"
    if not writer.is_closing():
        writer.write(f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body)
