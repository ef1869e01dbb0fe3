"""Who this agent is, how it reaches a master, and how it first joins."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import ssl
from functools import lru_cache

import msgspec
from msgspec import Struct

from rmgr.model.addresses import split_address
from rmgr.model.errors import Refusal
from rmgr.system.sockets import MASTER_TLS_NAME
from rmgr.wire import messages as wire
from rmgr.wire.framing import MAX_FIRST_FRAME_BYTES, frames
from rmgr.wire.jointoken import JoinToken, fingerprint

CONNECT_SECONDS = 10.0
DECODER: msgspec.msgpack.Decoder[wire.FromMaster] = msgspec.msgpack.Decoder(wire.FromMaster)
# What trying again may fix.
CONNECTION_ERRORS = (OSError, EOFError, msgspec.DecodeError)


class Identity(Struct):
    name: str
    key: str
    ca: str
    masters: tuple[str, ...]
    joined: bool = False
    # The highest that any master has shown. One with a lower epoch has been replaced.
    epoch: int = 0


def new_identity(name: str, ca: str, masters: tuple[str, ...]) -> Identity:
    return Identity(name, secrets.token_hex(32), ca, masters)


@lru_cache(maxsize=2)
def tls_context(ca: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The curve of the cluster's certificates. A system that prefers P-384 makes each handshake cost the master
    # eight times as much. From 3.5 on the default also resists quantum computers, and is left alone.
    if ssl.OPENSSL_VERSION_INFO[:2] < (3, 5):
        context.set_ecdh_curve("prime256v1")
    if ca is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_verify_locations(cadata=ca)
    return context


async def greet(
    address: str, ca: str | None, greeting: wire.Message, seconds: float = CONNECT_SECONDS
) -> tuple[wire.FromMaster, asyncio.StreamReader, asyncio.StreamWriter]:
    """Opens a connection and gives the master's first answer, unless that is a refusal."""
    async with asyncio.timeout(seconds):
        reader, writer = await asyncio.open_connection(
            *split_address(address), ssl=tls_context(ca), server_hostname=MASTER_TLS_NAME
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(writer.transport.abort)
            writer.write(frames([greeting]))
            size = int.from_bytes(await reader.readexactly(4))
            if size > MAX_FIRST_FRAME_BYTES:
                raise ConnectionError("what answered is not an rmgr master")
            answer = DECODER.decode(await reader.readexactly(size))
            if isinstance(answer, wire.Refused):
                raise Refusal(answer.code, answer.message)
            on_failure.pop_all()
    return answer, reader, writer


async def fetch_ca(address: str, token: JoinToken) -> str:
    """Nothing secret is sent until the answer has matched the token's fingerprint."""
    answer, _, writer = await greet(address, None, wire.GetCa())
    writer.transport.abort()
    if not isinstance(answer, wire.Ca) or fingerprint(answer.pem) != token.ca_fingerprint:
        raise Refusal(
            "unauthenticated", f"the master at {address} is not of the cluster that made the join token"
        )
    return answer.pem


async def join(address: str, identity: Identity, token: JoinToken) -> None:
    _, _, writer = await greet(address, identity.ca, wire.Join(identity.name, token.secret, identity.key))
    writer.transport.abort()
