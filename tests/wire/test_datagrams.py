import struct

import msgpack
import pytest

from rmgr.model.indices import BUILT_IN_INDICES
from rmgr.wire.datagrams import MAX_DATAGRAM_BYTES, Dropped, Signer, unseal
from rmgr.wire.messages import Vector

KEY = b"k" * 32
AGENT = Signer(7, KEY)


@pytest.fixture
def signers():
    return {7: Signer(7, KEY), 8: Signer(8, b"o" * 32)}


def vector(sequence):
    return Vector(sequence, 1.0, dict.fromkeys(BUILT_IN_INDICES, 0.1))


def cause(data, signers):
    with pytest.raises(Dropped) as caught:
        unseal(data, signers)
    return caught.value.args[0]


def test_a_sealed_vector_is_read_as_its_hosts(signers):
    data = AGENT.seal(vector(1))
    signer, read = unseal(data, signers)
    assert (signer.number, read) == (7, vector(1))
    assert msgpack.unpackb(data[16:-16])["load"]["ut"] == 0.1


def test_a_change_to_any_byte_makes_it_unsigned(signers):
    data = AGENT.seal(vector(1))
    changed = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    assert {cause(wrong, signers) for wrong in changed} == {"unsigned"}
    assert unseal(data, signers)


def test_one_hosts_key_does_not_sign_for_another(signers):
    assert cause(Signer(8, KEY).seal(vector(1)), signers) == "unsigned"


def test_a_repeated_or_overtaken_datagram_is_replayed(signers):
    unseal(AGENT.seal(vector(5)), signers)
    assert [cause(AGENT.seal(vector(sequence)), signers) for sequence in (5, 4)] == ["replayed"] * 2
    assert unseal(AGENT.seal(vector(9)), signers)


def test_what_is_too_large_is_neither_sealed_nor_read(signers):
    assert AGENT.seal(Vector(1, 0.0, {f"index{n}": 0.0 for n in range(100)})) is None
    assert cause(bytes(MAX_DATAGRAM_BYTES + 1), signers) == "oversized"


@pytest.mark.parametrize("body", [b"", b"\xc1", msgpack.packb({"t": "Vector", "load": "high"})])
def test_a_signed_but_malformed_datagram_uses_up_no_sequence_number(body, signers):
    signed = struct.pack("!QQ", 7, 99) + body
    assert cause(signed + AGENT.mac(signed), signers) == cause(b"", signers) == "malformed"
    assert unseal(AGENT.seal(vector(1)), signers)
