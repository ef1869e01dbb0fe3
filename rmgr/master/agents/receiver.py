"""Receives the agents' datagrams. The format is described in rmgr.wire.datagrams."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Iterator

from rmgr.core.ops import liveness
from rmgr.core.state.hosts import Host
from rmgr.master.agents.links import AgentLinks
from rmgr.master.term import Term
from rmgr.model.errors import Refusal
from rmgr.wire.datagrams import MAX_DATAGRAM_BYTES, Dropped, unseal
from rmgr.wire.messages import DatagramsArrive, Vector

# A turn of the loop reads for half as long as the rest of the last turn took. Then a busy master keeps up with its
# hosts, which it would not with the 32 of uvloop's own transport, and a backlog delays a lock by little.
_LEAST_PER_TURN, _MOST_PER_TURN, _SECONDS_EACH = 40, 400, 25e-6
# Waking for a datagram costs more than taking it, so with this many hosts they are left to gather.
_MANY_HOSTS, _GATHER_SECONDS = 2000, 0.005


class Receiver:
    def __init__(self, listener: socket.socket, board: AgentLinks) -> None:
        self._socket = listener
        self._board = board
        self._loop = asyncio.get_running_loop()
        self._read_at = 0.0
        listener.setblocking(False)
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket, self._read)

    def _read(self) -> None:
        checks, receive, arrived = self._board.checks, self._socket.recvfrom, []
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
        with contextlib.suppress(Refusal):
            term = self._board.serving()
            term.apply(liveness.take_vectors, self._open(term, arrived))
            if len(term.sessions) >= _MANY_HOSTS and len(arrived) < most:
                self._loop.remove_reader(self._socket)
                self._loop.call_later(_GATHER_SECONDS, self._listen)
        self._read_at = time.monotonic()

    def _open(
        self, term: Term, arrived: list[tuple[bytes, tuple[str, int]]]
    ) -> Iterator[tuple[Host, Vector]]:
        """One at a time, so that each is decoded into memory that the last has just freed."""
        board = self._board
        for data, peer in arrived:
            try:
                session, vector = unseal(data, term.sessions)
                if session.host.session != session.number:
                    raise Dropped("unsigned")
            except Dropped as dropped:
                board.drop("datagram", dropped.args[0], peer[0])
                continue
            yield session.host, vector
            if board.by_tcp and session.number in board.by_tcp and (link := term.links.get(session.number)):
                board.by_tcp.discard(session.number)
                link.send([DatagramsArrive()])
