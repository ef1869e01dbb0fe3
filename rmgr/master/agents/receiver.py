"""Receives the agents' datagrams. The format is described in rmgr.wire.datagrams."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterator

from rmgr.master.agents.links import AgentLinks
from rmgr.master.agents.port import Port
from rmgr.model.errors import Refusal
from rmgr.wire.datagrams import MAX_DATAGRAM_BYTES, Dropped, unseal
from rmgr.wire.messages import DatagramsArrive, Vector

# A turn of the loop reads for half as long as the rest of the last turn took. Then a busy master keeps up with its
# hosts, which it would not with the 32 of uvloop's own transport, and a backlog delays a lock by little.
_LEAST_PER_TURN, _MOST_PER_TURN, _SECONDS_EACH = 40, 400, 25e-6
# Waking for a datagram costs more than taking it, so with this many hosts they are left to gather.
_MANY_HOSTS, _GATHER_SECONDS = 2000, 0.02


class Receiver:
    def __init__(self, listener: socket.socket, links: AgentLinks) -> None:
        self._socket = listener
        self._links = links
        self._loop = asyncio.get_running_loop()
        self._read_at, self._hosts, self._is_gathering = 0.0, 0, False
        listener.setblocking(False)
        self._loop.add_reader(listener, self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _wait(self, gather: bool) -> None:
        if gather:
            if not self._is_gathering:
                self._loop.remove_reader(self._socket)
            self._loop.call_later(_GATHER_SECONDS, self._read)
        elif self._is_gathering:
            self._loop.add_reader(self._socket, self._read)
        self._is_gathering = gather

    def _read(self) -> None:
        if self._socket.fileno() < 0:
            return
        checks, receive, arrived = self._links.checks, self._socket.recvfrom, []
        away = time.monotonic() - self._read_at
        most = min(_LEAST_PER_TURN + int(away / 2 / _SECONDS_EACH), _MOST_PER_TURN)
        with contextlib.suppress(OSError):
            for _ in range(most):
                # One byte more, to tell one that is too large.
                datagram = receive(MAX_DATAGRAM_BYTES + 1)
                if checks and (checking := checks.get(datagram[0])):
                    checking.confirm_datagram()
                else:
                    arrived.append(datagram)
        self._wait(gather=self._hosts >= _MANY_HOSTS and len(arrived) < most)
        self._hosts = 0
        with contextlib.suppress(Refusal):
            port = self._links.serving()
            self._hosts = len(port.signers)
            for number in port.take_vectors(self._open(port, arrived)):
                self._links.drop("datagram", "unsigned", f"session {number}")
        self._read_at = time.monotonic()

    def _open(self, port: Port, arrived: list[tuple[bytes, tuple[str, int]]]) -> Iterator[tuple[int, Vector]]:
        """One at a time, so that each is decoded into memory that the last has just freed."""
        links, signers = self._links, port.signers
        for data, peer in arrived:
            try:
                session, vector = unseal(data, signers)
            except Dropped as dropped:
                links.drop("datagram", dropped.args[0], peer[0])
                continue
            yield session.number, vector
            if links.by_tcp and (link := links.by_tcp.pop(session.number, None)):
                link.send([DatagramsArrive()])
