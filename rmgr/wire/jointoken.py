"""The one string that lets a new host join: where the masters are, whom to trust, and a secret."""

from __future__ import annotations

import base64
from hashlib import sha256
from typing import NamedTuple

import msgspec

from rmgr.model.errors import invalid

_PREFIX = "rmgr-join-"


class JoinToken(NamedTuple):
    masters: tuple[str, ...]
    ca_fingerprint: bytes
    secret: str

    def encode(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")


def decode_join_token(text: str) -> JoinToken:
    text = "".join(text.split())
    if not text.startswith(_PREFIX):
        raise invalid(f"that is not a join token: one starts with {_PREFIX} and comes from rmgr join-token")
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(text[len(_PREFIX) :] + "=="), type=JoinToken)
    except (ValueError, msgspec.DecodeError):
        raise invalid("the join token is damaged or cut short; copy all of it") from None


def fingerprint(ca_pem: str) -> bytes:
    return sha256(ca_pem.encode()).digest()
