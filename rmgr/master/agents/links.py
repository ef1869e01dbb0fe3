"""Agents' connections. The protocol is described in rmgr.wire.messages."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec

from rmgr import __version__
from rmgr.master.agents.port import News, Port
from rmgr.master.agents.relay import Relayed, RelayedTransport
from rmgr.model.errors import STATUS_BY_CODE, Refusal
from rmgr.system.daemon import Throttle
from rmgr.wire import messages as wire
from rmgr.wire.framing import (
    MAX_FIRST_FRAME_BYTES,
    MAX_FRAME_BYTES,
    FrameReader,
    MalformedFrame,
    OversizedFrame,
    frames,
)

# What connections that have shown no key may hold between them. Past it the oldest are closed.
MAX_UNAUTHENTICATED_BYTES = 64 * 2**20
MAX_UNSENT_BYTES = 256 * 2**20

_decoder: msgspec.msgpack.Decoder[wire.FromAgent] = msgspec.msgpack.Decoder(wire.FromAgent)
log = logging.getLogger(__name__)


class AgentLinks:
    """What all connections and the receiver of datagrams share."""

    def __init__(
        self,
        serving: Callable[[], Port],
        ca_pem: str,
        new_http: Callable[[], asyncio.Protocol],
        dropped: Counter[str],
        admit: Callable[[object], None],
    ) -> None:
        self.serving = serving
        self.ca_pem = ca_pem
        self.new_http = new_http
        self.dropped = dropped
        self.admit = admit
        self.unauthenticated: dict[AgentConnection, int] = {}
        self.unauthenticated_bytes = 0
        # By session: links whose agent has been asked for its load, and so sends it by TCP until told otherwise.
        self.by_tcp: dict[int, AgentConnection] = {}
        # Connections of `rmgr doctor`, by the datagram that each is to send. No datagram is answered by UDP.
        self.checks: dict[bytes, AgentConnection] = {}
        self.log_throttle = Throttle()

    def drop(self, what: str, cause: str, peer: object) -> None:
        self.dropped[f"{what}_{cause}"] += 1
        if self.log_throttle.allows(what + cause):
            log.warning("dropped a %s from %s: %s", what, peer, cause)

    def count_unauthenticated(self, connection: AgentConnection, size: int | None) -> None:
        """None: it has shown its key, or has gone."""
        self.unauthenticated_bytes += (size or 0) - self.unauthenticated.get(connection, 0)
        if size is None:
            self.unauthenticated.pop(connection, None)
            return
        self.unauthenticated[connection] = size
        while self.unauthenticated_bytes > MAX_UNAUTHENTICATED_BYTES:
            self.dropped["connection_crowded"] += 1
            next(iter(self.unauthenticated)).close()


class AgentConnection:
    __slots__ = (
        "_asked", "_http", "_is_behind", "_joining", "_link", "_links", "_nonce", "_questions", "_reader", "_transport",
        "_unhurried",
    )  # fmt: skip

    _transport: asyncio.Transport

    def __init__(self, links: AgentLinks) -> None:
        self._links = links
        self._reader = FrameReader(_decoder, MAX_FIRST_FRAME_BYTES)
        # With its host's name and its session's number.
        self._link: tuple[Port, str, int] | None = None
        self._http: asyncio.Protocol | None = None
        self._joining: asyncio.Task[None] | None = None
        self._questions: dict[int, asyncio.Future[wire.Reply]] = {}
        self._asked = 0
        self._nonce = b""
        self._unhurried = b""
        self._is_behind = False

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._links.count_unauthenticated(self, 0)

    @property
    def _peer(self) -> object:
        return (self._transport.get_extra_info("peername") or ("?",))[0]

    def connection_lost(self, exc: Exception | None) -> None:
        self._authenticated()
        self._links.checks.pop(self._nonce, None)
        if self._http:
            self._http.connection_lost(exc)
            self._http = None
        if self._link:
            port, name, number = self._link
            self._link = None
            self._links.by_tcp.pop(number, None)
            for answer in self._questions.values():
                if not answer.done():
                    answer.set_exception(Refusal("host_unavailable", f"the link to {name} broke"))
            port.link_closed(number)

    def pause_writing(self) -> None:
        self._is_behind = True
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self._is_behind = False
        if self._http:
            self._http.resume_writing()

    def data_received(self, data: memoryview) -> None:
        if self._http:
            self._http.data_received(bytes(data))
            return
        reader = self._reader
        reader.feed(data)
        while not self._transport.is_closing() and not self._http:
            try:
                if (message := reader.next()) is None:
                    break
                self._take(message) if self._link else self._greet(message)
                if not reader.buffered():
                    break
            except (MalformedFrame, OversizedFrame) as error:
                oversized = isinstance(error, OversizedFrame)
                self._links.drop("frame", "oversized" if oversized else "malformed", self._peer)
                if oversized or not self._link:
                    self.close()
            except Refusal as refusal:
                self._refuse(refusal)
        if self in self._links.unauthenticated:
            self._links.count_unauthenticated(self, self._reader.buffered())

    def send(self, messages: Iterable[wire.Message]) -> None:
        self._transport.write(frames(messages) + self._unhurried)
        self._unhurried = b""
        if self._is_behind and self._transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.close()

    def send_with_next(self, messages: Iterable[wire.Message]) -> None:
        self._unhurried += frames(messages)

    def close(self) -> None:
        self._authenticated()
        self._transport.abort()

    async def ask(self, question: wire.Question, seconds: float) -> wire.Reply:
        assert self._link
        name = self._link[1]
        self._asked = question.number = self._asked + 1
        answer: asyncio.Future[wire.Reply] = asyncio.get_running_loop().create_future()
        self._questions[question.number] = answer
        self.send([question])
        try:
            reply = await asyncio.wait_for(answer, seconds)
        except TimeoutError:
            raise Refusal("host_unavailable", f"{name} did not answer within {seconds:g}s") from None
        finally:
            del self._questions[question.number]
        if reply.error is not None:
            # An agent must not be able to make a client think that the master is down.
            known = STATUS_BY_CODE.get(reply.error_code or "", 500) < 500
            raise Refusal(
                reply.error_code if known and reply.error_code else "conflict", f"{name}: {reply.error}"
            )
        return reply

    def _authenticated(self) -> None:
        self._links.count_unauthenticated(self, None)
        self._links.admit(self._transport)

    def _refuse(self, refusal: Refusal) -> None:
        if refusal.status < 500 and self._links.log_throttle.allows(refusal.message):
            log.warning("refused an agent at %s: %s", self._peer, refusal.message)
        self.send([wire.Refused(refusal.code, refusal.message)])
        self._transport.close()

    def _greet(self, message: wire.FromAgent) -> None:
        greetings = wire.GetCa, wire.Check, wire.Join, wire.Relay, wire.Knock, wire.Hello
        if self._joining or self._nonce or not isinstance(message, greetings):
            self._links.drop("frame", "unsigned", self._peer)
            self.close()
        elif isinstance(message, wire.GetCa):
            self.send([wire.Ca(self._links.ca_pem)])
            self._transport.close()
        elif isinstance(message, wire.Check):
            self._check(message)
        elif isinstance(message, wire.Join):
            self._joining = asyncio.create_task(self._join(self._links.serving(), message))
        else:
            port = self._links.serving()
            name, key_digest = port.authenticate(message.name, message.key)
            if isinstance(message, wire.Relay):
                self._relay(Relayed(name, key_digest, message.user))
            elif isinstance(message, wire.Hello):
                self._hello(port, name, message)
            else:
                self._reader.limit = MAX_FRAME_BYTES

    def _check(self, request: wire.Check) -> None:
        """It stays unauthenticated, and so is closed in time."""
        self._nonce = os.urandom(16)
        self._links.checks[self._nonce] = self
        answer = wire.Checked(
            __version__, wire.WIRE_VERSION, wire.OLDEST_WIRE_VERSION, time.time(), self._nonce
        )
        try:
            port = self._links.serving()
            if request.secret is not None:
                answer.token_is_good = port.is_join_token(request.secret)
        except Refusal as refusal:
            answer.not_serving = refusal.message
        self.send([answer])

    def confirm_datagram(self) -> None:
        self.send([wire.DatagramsArrive()])
        self._transport.close()

    async def _join(self, port: Port, request: wire.Join) -> None:
        try:
            await port.join(request)
        except Refusal as refusal:
            self._refuse(refusal)
        else:
            self.send([wire.Joined()])
            self._transport.close()

    def _relay(self, relayed: Relayed) -> None:
        self._authenticated()
        self.send([wire.Joined()])
        self._http = self._links.new_http()
        self._http.connection_made(RelayedTransport(self._transport, relayed))

    def _hello(self, port: Port, name: str, hello: wire.Hello) -> None:
        wire.check_version(hello.wire_version, "the agent", "the master")
        self._authenticated()
        self._reader.limit = MAX_FRAME_BYTES
        # Random, so that a datagram from before a restart names no session.
        number, key = secrets.randbits(62), os.urandom(32)
        self._link = port, name, number
        port.open_link(self, number, key, hello)

    def _take(self, message: wire.FromAgent) -> None:
        assert self._link
        port, _, number = self._link
        if isinstance(message, News):
            if isinstance(message, wire.Vector):
                self._links.by_tcp[number] = self
            port.take(number, message)
        elif isinstance(message, wire.Reply):
            if (answer := self._questions.get(message.number)) and not answer.done():
                answer.set_result(message)
        else:
            self._links.drop("frame", "replayed", self._peer)
