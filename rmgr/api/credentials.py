"""How a caller is known, and the signed passes that carry that into a browser.

A pass holds no rights. It names the credential that asked for it, and each request is judged as that
credential would be now: revoking the token, removing the host or changing `admins` acts at once.
Passes are signed with a key derived from the cluster's own, so a session outlives a master's restart.
A session also has a record in the store, and is revoked by deleting that.
"""

from __future__ import annotations

import base64
import hmac
import secrets
from collections.abc import Callable
from functools import partial
from typing import Literal, cast

import msgspec
from aiohttp import web
from msgspec import Struct, field

from rmgr.api.connections import connection_of
from rmgr.core.ops import access, tokens
from rmgr.core.ops.access import Caller
from rmgr.master.agents.relay import RELAYED, Relayed
from rmgr.master.master import Master
from rmgr.master.term import Term
from rmgr.model.errors import Refusal
from rmgr.system.accounts import LookupFailed

Purpose = Literal["link", "session"]
_SESSION_PREFIX = "rmgr-session."
_MAC_BYTES = 20


class ByToken(Struct, array_like=True, tag=0):
    digest: str


class ByAgent(Struct, array_like=True, tag=1):
    host: str
    key_digest: str
    user: str


class BySocket(Struct, array_like=True, tag=2):
    user: str


Credential = ByToken | ByAgent | BySocket


class Pass(Struct, array_like=True):
    credential: Credential
    epoch: int
    expires_at: int
    # In hex, it is a session's id.
    nonce: bytes = field(default_factory=lambda: secrets.token_bytes(8))


def _mac(master: Master, purpose: Purpose, body: bytes) -> bytes:
    key = hmac.digest(master.authority.key.encode(), f"dashboard {purpose}".encode(), "sha256")
    return hmac.digest(key, body, "sha256")[:_MAC_BYTES]


def seal(master: Master, purpose: Purpose, what: Pass) -> str:
    body = msgspec.msgpack.encode(what)
    text = base64.urlsafe_b64encode(_mac(master, purpose, body) + body).decode().rstrip("=")
    return _SESSION_PREFIX + text if purpose == "session" else text


def unseal(master: Master, purpose: Purpose, text: str, wall: float) -> Pass:
    try:
        data = base64.urlsafe_b64decode(text.removeprefix(_SESSION_PREFIX) + "==")
    except ValueError:
        data = b""
    mac, body = data[:_MAC_BYTES], data[_MAC_BYTES:]
    if not hmac.compare_digest(mac, _mac(master, purpose, body)):
        raise spent(purpose, "is damaged, or is another cluster's")
    found = msgspec.msgpack.decode(body, type=Pass)
    if wall >= found.expires_at:
        raise spent(purpose, "has expired")
    return found


def spent(purpose: Purpose, why: str) -> Refusal:
    return Refusal("unauthenticated", f"the {purpose} {why}; rmgr dashboard prints a new link")


def _bearer(request: web.Request) -> str | None:
    if (header := request.headers.get("Authorization")) is None:
        return None
    scheme, _, secret = header.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def is_session(request: web.Request) -> bool:
    return (_bearer(request) or "").startswith(_SESSION_PREFIX)


def session_of(master: Master, term: Term, request: web.Request) -> Pass:
    state = term.current()
    found = unseal(master, "session", _bearer(request) or "", state.now.wall)
    if found.nonce.hex() not in state.sessions:
        raise spent("session", "has been signed out")
    return found


async def credential_of(master: Master, term: Term, request: web.Request) -> Credential | None:
    if (secret := _bearer(request)) is not None:
        if secret.startswith(_SESSION_PREFIX):
            return session_of(master, term, request).credential
        return ByToken(tokens.digest_of(secret))
    transport = request.transport
    relayed: Relayed | None = transport.get_extra_info(RELAYED) if transport else None
    if relayed:
        return ByAgent(relayed.host, relayed.key_digest, relayed.user)
    if (uid := connection_of(request).local_uid) is None:
        return None
    try:
        account = await master.accounts.get(uid)
    except LookupFailed as failure:
        raise Refusal("lookup_failed", str(failure)) from None
    return BySocket(account.name) if account else None


class _UnknownGroups(frozenset[str]):
    """Those of a user whose look-up failed. Only a request that a rule about groups decides is refused."""

    failure = ""

    def __contains__(self, group: object) -> bool:
        raise Refusal("lookup_failed", self.failure)


async def _with_groups(master: Master, user: str, judge: Callable[[frozenset[str]], Caller]) -> Caller:
    try:
        groups = await master.accounts.groups(user)
    except LookupFailed as failure:
        unknown = _UnknownGroups()
        unknown.failure = str(failure)
        return judge(frozenset())._replace(groups=unknown)
    return judge(groups)


async def caller_of(master: Master, term: Term, credential: Credential | None) -> Caller:
    if credential is None:
        return Caller("", "anonymous")
    if isinstance(credential, ByToken):
        state = term.current()
        token = state.tokens.get(credential.digest)
        if token is None or token.user is None or tokens.is_expired(state, token):
            raise Refusal("unauthenticated", "the token is unknown, expired or revoked")
        return await _with_groups(
            master, token.user, partial(Caller, token.user, cast(access.Rights, token.role))
        )
    user = credential.user
    if isinstance(credential, BySocket):
        return await _with_groups(master, user, partial(access.local_caller, term.state, user))
    host = term.state.hosts.exactly(credential.host)
    if host is None or host.record.key_digest != credential.key_digest:
        raise Refusal("unauthenticated", f"{credential.host} is no longer a host of the cluster")
    return await _with_groups(master, user, partial(access.relayed_caller, term.state, host, user))


async def identify(master: Master, term: Term, request: web.Request) -> Caller:
    return await caller_of(master, term, await credential_of(master, term, request))
