"""Tokens, of which only digests are kept, and the replies that idempotency keys remember."""

from __future__ import annotations

from hashlib import sha256

from rmgr.core.ops import access
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.hostnames import check_host_name
from rmgr.model.records import ReplyRecord, TokenRecord
from rmgr.model.requests import JoinTokenRequest, TokenRequest
from rmgr.model.users import check_user_name

MAX_REPLIES = 100_000
REPLY_SECONDS = 86400.0


def digest_of(secret: str) -> str:
    """Secrets are long and random, so a plain hash is enough."""
    return sha256(secret.encode(errors="replace")).hexdigest()


def create(state: State, caller: Caller, request: TokenRequest, secret: str) -> TokenRecord:
    access.require(caller, "create tokens")
    check_user_name(request.user)
    token = _add(state, caller, request.role, request.seconds, secret)
    token.user = request.user
    return token


def create_for_joining(state: State, caller: Caller, request: JoinTokenRequest, secret: str) -> TokenRecord:
    access.require(caller, "create join tokens")
    if request.host is not None:
        check_host_name(request.host)
        if state.hosts.exactly(request.host) and not request.replace:
            raise Refusal(
                "conflict", f"{request.host} has already joined; --replace lets another agent take its name"
            )
    elif request.replace:
        raise invalid("--replace needs --host, the name to be replaced")
    token = _add(state, caller, "join", request.seconds, secret)
    token.host, token.replace = request.host, request.replace
    return token


def _add(state: State, caller: Caller, role: str, seconds: float | None, secret: str) -> TokenRecord:
    for token in list(state.tokens.values()):
        if is_expired(state, token):
            discard(state, token)
    digest = digest_of(secret)
    expires_at = None if seconds is None else state.now.wall + seconds
    token = TokenRecord(digest[:12], digest, role, caller.user, state.now.wall, expires_at=expires_at)
    state.tokens[digest] = state.effects.records["token", token.id] = token
    return token


def revoke(state: State, caller: Caller, id: str) -> TokenRecord:
    access.require(caller, "revoke tokens")
    for token in state.tokens.values():
        if token.id == id:
            discard(state, token)
            return token
    raise Refusal("not_found", f"there is no token with the id {quoted(id[:12])}; rmgr token list shows them")


def discard(state: State, token: TokenRecord) -> None:
    del state.tokens[token.digest]
    state.effects.records["token", token.id] = None


def is_expired(state: State, token: TokenRecord) -> bool:
    return token.expires_at is not None and state.now.wall >= token.expires_at


def look_up(state: State, secret: str) -> TokenRecord | None:
    token = state.tokens.get(digest_of(secret))
    return None if token is None or is_expired(state, token) else token


def remember_reply(state: State, key: str, fingerprint: bytes, subject: str) -> None:
    """Committed with the change itself, so that a retry after any crash finds both or neither."""
    replies, records = state.replies, state.effects.records
    replies[key] = records["reply", key] = ReplyRecord(fingerprint, subject, state.now.wall)
    # At most two go for each that comes, so that none of these calls takes long.
    for _ in range(2):
        oldest = next(iter(replies))
        if len(replies) > MAX_REPLIES or state.now.wall - replies[oldest].at > REPLY_SECONDS:
            del replies[oldest]
            records["reply", oldest] = None
