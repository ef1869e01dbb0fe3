"""The blocking connection under every command. Imports are most of a command's run time: keep them few."""

from __future__ import annotations

# The wrapper module `socket` builds four enums on import, which a local socket has no use for.
import _socket
import sys
import time

from rmgr.client.discovery import discover
from rmgr.client.messages import Call, EventFeed, Reply
from rmgr.client.retry import CONNECT_SECONDS, REPLY_SECONDS, RETRY_SECONDS, Masters, Tries
from rmgr.model.errors import Refusal
from rmgr.system.sockets import ShortPath

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Protocol, TypeVar

    from rmgr.client.discovery import Endpoint
    from rmgr.client.messages import Json

    class _Closable(Protocol):
        def close(self) -> None: ...

    Link = TypeVar("Link", bound=_Closable)

READ_BYTES = 2**17
REOPEN_SECONDS = 0.1
_HANDSHAKE_SECONDS = 1.0
_GLANCE_SECONDS = 0.1


class Connection:
    """Requests to a cluster over kept-alive sockets. Threads may share one."""

    def __init__(self, endpoints: list[Endpoint] | None = None, retry_seconds: float = RETRY_SECONDS) -> None:
        self.masters = Masters(endpoints or discover(), retry_seconds)
        self._idle: dict[Endpoint, list[_socket.socket]] = {}

    def close(self) -> None:
        idle, self._idle = self._idle, {}
        for sockets in idle.values():
            for link in sockets:
                link.close()

    def get(self, path: str, **query: object) -> Json:
        return self.send(Call("GET", path, query)).json()

    def change(
        self, method: str, path: str, body: Mapping[str, object] | None = None, **query: object
    ) -> Json:
        """Fields and parameters that are None are left out."""
        return self.send(Call(method, path, query, body)).json()

    def post(self, path: str, body: Mapping[str, object] | None = None, **query: object) -> Json:
        return self.change("POST", path, body, **query)

    def items(self, path: str, **query: object) -> Iterator[Json]:
        """Every item of a listing, fetched a page at a time."""
        cursor = None
        while True:
            page = self.get(path, **query, cursor=cursor)
            yield from page["items"]
            if (cursor := page["next"]) is None:
                return

    def send(self, call: Call) -> Reply:
        """The successful reply; any other is raised as a Refusal."""
        return self._exchange(call, streaming=False)[0]

    def open(self, call: Call) -> tuple[Reply, _socket.socket]:
        """Returns after a successful reply's head, with the socket, which the caller then owns."""
        return self._exchange(call, streaming=True)

    def events(self, after: str | None = None, follow: bool = True) -> Iterator[bytes]:
        """Each event's JSON, going on after the last one wherever the stream breaks."""
        feed = EventFeed(after, follow)
        while True:
            reply, link = self._exchange(feed.reopen(), streaming=True)
            try:
                if follow:
                    link.settimeout(None)
                yield from feed.feed(reply.take_body())
                while not reply.complete:
                    reply.feed(link.recv(READ_BYTES))
                    yield from feed.feed(reply.take_body())
                if not follow:
                    return
            except OSError:
                pass
            finally:
                link.close()
            time.sleep(REOPEN_SECONDS)

    def download(self, path: str) -> Iterator[bytes]:
        """A large reply, in pieces. If it breaks off, that is raised."""
        reply, link = self._exchange(Call("GET", path), streaming=True)
        try:
            yield reply.take_body()
            while not reply.complete:
                reply.feed(link.recv(READ_BYTES))
                yield reply.take_body()
        except OSError as error:
            raise Refusal("no_master", f"the master's reply broke off: {error.strerror or error}") from None
        finally:
            link.close()

    def _exchange(self, call: Call, streaming: bool) -> tuple[Reply, _socket.socket]:
        """With `streaming`, returns after a successful reply's head, and the caller owns the socket."""
        tries = Tries(self.masters)
        while True:
            endpoint, link = tries.endpoint, None
            tries.delayed(call.held_seconds)
            try:
                link = self._take_idle(endpoint) or _connect(endpoint)
                tries.connected()
                reply = _converse(link, call, tries, streaming)
            except BaseException as error:
                if link is not None:
                    link.close()
                time.sleep(tries.broke(error, sent=link is not None))
                if tries.suspects(endpoint) and speaks_tls(endpoint):
                    tries.rule_out(endpoint)
                continue
            if not (streaming and reply.status == 200):
                put_away(link, reply, self._idle.setdefault(endpoint, []))
            if (pause := tries.answered(reply.refusal(), reply.headers)) is None:
                return reply, link
            time.sleep(pause)

    def _take_idle(self, endpoint: Endpoint) -> _socket.socket | None:
        """A kept socket that the peer has not closed meanwhile."""
        while True:
            try:
                link = self._idle[endpoint].pop()
            except LookupError:
                return None
            try:
                link.settimeout(0)
                # The base method looks under any TLS layer, where nothing may be waiting either.
                _socket.socket.recv(link, 1, _socket.MSG_PEEK)
            except BlockingIOError:
                return link
            except OSError:
                pass
            link.close()


def put_away(link: Link, reply: Reply, idle: list[Link]) -> None:
    """Keep it for the next request, unless the peer may be closing it."""
    if reply.reusable and reply.refusal() is None:
        idle.append(link)
    else:
        link.close()


def _converse(link: _socket.socket, call: Call, tries: Tries, streaming: bool) -> Reply:
    link.settimeout(call.held_seconds + REPLY_SECONDS)
    # A refusal of a large request may come, and the socket close, before all of it has been sent.
    try:  # noqa: SIM105
        link.sendall(call.encode(tries.endpoint))
    except ConnectionError:
        pass
    reply = Reply()
    reply.feed(_first_bytes(link, call.held_seconds, tries))
    link.settimeout(call.held_seconds + REPLY_SECONDS)
    if not streaming:
        reply.fill(link.recv_into)
    while not (reply.complete or (streaming and reply.status == 200)):
        reply.feed(link.recv(READ_BYTES))
    return reply


def _first_bytes(link: _socket.socket, held_seconds: float, tries: Tries) -> bytes:
    due = time.monotonic() + held_seconds
    link.settimeout(held_seconds + _GLANCE_SECONDS)
    while True:
        try:
            return link.recv(READ_BYTES)
        except TimeoutError as error:
            late = time.monotonic() - due
            # With a number, it is the kernel that has given the connection up.
            if error.errno or late >= REPLY_SECONDS:
                raise
        tries.unanswered(late, held_seconds)
        link.settimeout(_GLANCE_SECONDS)


def _connect(endpoint: Endpoint) -> _socket.socket:
    if endpoint.dial:
        return endpoint.dial()
    return _connect_tcp(endpoint) if endpoint.directory is None else connect_local(endpoint.directory)


def connect_local(directory: str) -> _socket.socket:
    link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        # With a Python time-out a full backlog fails at once; the kernel's own waits for room.
        limit = int(CONNECT_SECONDS).to_bytes(8, sys.byteorder) + bytes(8)
        link.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, limit)
        with ShortPath(directory) as path:
            link.connect(path)
    except BaseException:
        link.close()
        raise
    return link


def _connect_tcp(endpoint: Endpoint) -> _socket.socket:
    import socket

    link = socket.create_connection((endpoint.host, endpoint.port), CONNECT_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return endpoint.tls.wrap_socket(link, server_hostname=endpoint.tls_name) if endpoint.tls else link


def speaks_tls(endpoint: Endpoint) -> bool:
    import socket
    import ssl

    # Nothing is sent after the handshake, so it does not matter who answers.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        with socket.create_connection((endpoint.host, endpoint.port), _HANDSHAKE_SECONDS) as link:
            (endpoint.tls or context).wrap_socket(link, server_hostname=endpoint.host).close()
    except OSError:
        return False
    return True
