"""The master's UDP socket, on loopback."""

import asyncio
import socket
from collections import Counter

import pytest

from rmgr.master.agents import receiver
from rmgr.master.agents.links import AgentLinks
from rmgr.wire.datagrams import Signer
from rmgr.wire.messages import Vector


class Port:
    def __init__(self):
        self.signers, self.batches = {1: Signer(1, b"key")}, asyncio.Queue()

    def take_vectors(self, vectors):
        if batch := [vector.sequence for _, vector in vectors]:
            self.batches.put_nowait(batch)
        return []


@pytest.mark.parametrize("gathers", [False, True])
def test_every_vector_arrives_while_a_cluster_grows_large_and_shrinks_again(monkeypatch, gathers):
    async def story(listener, sender):
        port, signer = Port(), Signer(1, b"key")
        reading = receiver.Receiver(listener, AgentLinks(lambda: port, "", None, Counter(), None))
        for sequence, many in enumerate([gathers] * 3 + [False] * 3, 1):
            monkeypatch.setattr(receiver, "_MANY_HOSTS", 1 if many else 2)
            sender.sendto(signer.seal(Vector(sequence, 0.0, {})), listener.getsockname())
            assert await port.batches.get() == [sequence]
            assert reading._is_gathering == (many and sequence > 1)
        reading.close()

    with socket.socket(type=socket.SOCK_DGRAM) as listener, socket.socket(type=socket.SOCK_DGRAM) as sender:
        listener.bind(("127.0.0.1", 0))
        asyncio.run(asyncio.wait_for(story(listener, sender), 30))
