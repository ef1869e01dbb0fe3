"""The agents' connections share their TLS buffers, and must never show it."""

import asyncio
import contextlib
import os
import random
import socket
import ssl

import uvloop

from rmgr.master.agents.tls import ServerTls
from rmgr.master.identity import new_authority, server_context
from rmgr_agent.joining import tls_context

CONTEXT = server_context(new_authority(), [])


class Echo(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.transport.write(data)
        if data[:6] == b"refuse":
            self.transport.close()


@contextlib.asynccontextmanager
async def listening(new_protocol):
    server = await asyncio.get_running_loop().create_server(new_protocol, "127.0.0.1", 0)
    try:
        async with asyncio.timeout(60):
            yield server.sockets[0].getsockname()
    finally:
        server.close()


class Wire(asyncio.Transport):
    """In place of a socket, so that the test says where the bytes are cut."""

    def __init__(self):
        super().__init__({"sockname": ("127.0.0.1", 0)})
        self.to_client, self.to_server, self.closed = ssl.MemoryBIO(), ssl.MemoryBIO(), False
        self.client = tls_context(None).wrap_bio(self.to_client, self.to_server)
        self.server = ServerTls(Echo(), lambda _: CONTEXT)
        self.server.connection_made(self)
        self.unsent = self.message = os.urandom(40_000)
        self.echoed = b""

    def write(self, data):
        self.to_client.write(data)

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def arrive(self, data):
        self.server.get_buffer(-1)[: len(data)] = data
        self.server.buffer_updated(len(data))

    def step(self, size):
        with contextlib.suppress(ssl.SSLWantReadError):
            if self.unsent:
                self.unsent = self.unsent[self.client.write(self.unsent) :]
            self.echoed += self.client.read(2**16)
        if data := self.to_server.read(size):
            self.arrive(data)


def test_records_cut_anywhere_and_interleaved_with_rubbish_reach_only_their_own_connection():
    dice, wires, spoilt = random.Random(0), [Wire() for _ in range(4)], []
    for _ in range(3000):
        dice.choice(wires).step(dice.choice([1, 4, 7, 300, 5000]))
        if dice.random() < 0.01:
            spoilt.append(bad := Wire())
            for _ in range(dice.choice([0, 2])):
                bad.step(5000)
            bad.arrive(dice.randbytes(40_000))
    assert all(wire.echoed == wire.message and not wire.closed for wire in wires)
    assert spoilt and all(wire.closed for wire in spoilt)


def test_a_large_write_goes_whole():
    wire = Wire()
    for _ in range(30):
        wire.step(5000)
    wire.server.write(large := os.urandom(2**20))
    for _ in range(70):
        wire.step(5000)
    assert wire.echoed == wire.message + large


def test_last_words_reach_a_peer_that_is_still_sending():
    async def converse():
        async with listening(lambda: ServerTls(Echo(), lambda _: CONTEXT)) as address:
            return await asyncio.to_thread(send_much, address)

    def send_much(address):
        with tls_context(None).wrap_socket(socket.create_connection(address, 30)) as link:
            link.sendall(b"refuse")
            link.sendall(bytes(20 * 2**20))
            return link.recv(6)

    assert uvloop.run(converse()) == b"refuse"
