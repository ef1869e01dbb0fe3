"""The master's three network sockets: HTTP, and TCP and UDP for agents."""

from __future__ import annotations

import contextlib
import errno
import socket
from typing import NamedTuple

from rmgr.model.addresses import join_address
from rmgr.model.errors import Refusal

DEFAULT_ADDRESS = "127.0.0.1:7460"
# A round of vectors from 10,000 hosts.
_RECEIVE_BUFFER_BYTES = 16 * 2**20
_SO_RCVBUFFORCE = 33
_FREE_PORT_TRIES = 50


class AddressInUse(Refusal):
    pass


class Listeners(NamedTuple):
    http: socket.socket
    agents: socket.socket
    datagrams: socket.socket

    @property
    def host(self) -> str:
        return str(self.http.getsockname()[0])

    @property
    def port(self) -> int:
        return int(self.http.getsockname()[1])

    @property
    def agent_port(self) -> int:
        return int(self.agents.getsockname()[1])


def bind_listeners(host: str, port: int, agent_port: int | None) -> Listeners:
    """Port 0 takes any free pair."""
    for _ in range(0 if port else _FREE_PORT_TRIES):
        with contextlib.suppress(AddressInUse):
            return _bind_all(host, port, agent_port)
    return _bind_all(host, port, agent_port)


def _bind_all(host: str, port: int, agent_port: int | None) -> Listeners:
    with contextlib.ExitStack() as on_failure:
        http = on_failure.enter_context(_bind(host, port, socket.SOCK_STREAM))
        host, port = http.getsockname()[:2]
        agents = on_failure.enter_context(_bind(host, agent_port or port + 1, socket.SOCK_STREAM))
        datagrams = _bind(host, agent_port or port + 1, socket.SOCK_DGRAM)
        on_failure.pop_all()
    datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
    with contextlib.suppress(PermissionError):
        datagrams.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _RECEIVE_BUFFER_BYTES)
    return Listeners(http, agents, datagrams)


def _bind(host: str, port: int, kind: socket.SocketKind) -> socket.socket:
    where = f"cannot listen on {join_address(host, port)}{' (UDP)' if kind == socket.SOCK_DGRAM else ''}"
    if port > 65535:
        raise AddressInUse("conflict", f"{where}: there is no such port; set agent_port")
    listener = None
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=kind), key=lambda found: found[0])
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
        listener.bind(address)
        if kind == socket.SOCK_STREAM:
            listener.listen(socket.SOMAXCONN)
    except OSError as error:
        if listener:
            listener.close()
        failure = AddressInUse if error.errno == errno.EADDRINUSE else Refusal
        raise failure("conflict", f"{where}: {error.strerror}") from None
    return listener
