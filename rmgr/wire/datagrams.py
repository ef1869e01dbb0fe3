"""A load vector in one signed datagram: session number, sequence number, msgpack, MAC."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from hashlib import blake2b
from hmac import compare_digest
from typing import TypeVar

import msgspec

from rmgr.wire.messages import Vector

# The most that IPv6 carries unfragmented on any link. A larger vector goes by TCP.
MAX_DATAGRAM_BYTES = 1232
_MAC_BYTES = 16
_HEADER = struct.Struct("!QQ")
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Vector).decode


class Dropped(Exception):
    """Its one argument is the cause: oversized, malformed, unsigned or replayed."""


class Signer:
    """One end of a session. The key is agreed on a connection and holds until the next."""

    __slots__ = ("_key", "last_sequence", "number")

    def __init__(self, number: int, key: bytes) -> None:
        self.number = number
        self.last_sequence = 0
        self._key = key

    def mac(self, signed: bytes) -> bytes:
        return blake2b(signed, key=self._key, digest_size=_MAC_BYTES).digest()

    def seal(self, vector: Vector) -> bytes | None:
        """None where the vector is too large for a datagram."""
        signed = _HEADER.pack(self.number, vector.sequence) + _encode(vector)
        return signed + self.mac(signed) if len(signed) + _MAC_BYTES <= MAX_DATAGRAM_BYTES else None


S = TypeVar("S", bound=Signer)


def unseal(data: bytes, signers: Mapping[int, S]) -> tuple[S, Vector]:
    """Nothing is decoded before the MAC has been checked."""
    if len(data) > MAX_DATAGRAM_BYTES:
        raise Dropped("oversized")
    if len(data) <= _HEADER.size + _MAC_BYTES:
        raise Dropped("malformed")
    number, sequence = _HEADER.unpack_from(data)
    signer = signers.get(number)
    if signer is None or not compare_digest(signer.mac(data[:-_MAC_BYTES]), data[-_MAC_BYTES:]):
        raise Dropped("unsigned")
    if sequence <= signer.last_sequence:
        raise Dropped("replayed")
    try:
        vector = _decode(data[_HEADER.size : -_MAC_BYTES])
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise Dropped("malformed") from None
    signer.last_sequence = sequence
    return signer, vector
