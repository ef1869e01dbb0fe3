"""Routes for the cluster as a whole: its summary, tokens and configuration."""

from __future__ import annotations

import hmac
import secrets
from collections.abc import Callable
from typing import Any

import msgspec

from rmgr import __version__
from rmgr.api.call import Call, Paging
from rmgr.api.jobviews import when
from rmgr.api.queues import LIVE_STATES
from rmgr.api.routing import Routes
from rmgr.core.ops import access, tokens
from rmgr.model import requests, views
from rmgr.model.addresses import is_loopback
from rmgr.model.clock import instant
from rmgr.model.configfile import redact
from rmgr.model.errors import Refusal
from rmgr.model.indices import BUILT_IN_INDICES
from rmgr.model.records import TokenRecord
from rmgr.model.redaction import hide_destinations, hide_urls
from rmgr.model.views import Page
from rmgr.wire.jointoken import JoinToken, fingerprint

routes = Routes()
# Known to this process alone, so that only it can answer a repeated request with the same secret.
_SECRET_SEED = secrets.token_bytes(32)


@routes.add("GET", "/v1/cluster", public=True, dashboard=True)
async def cluster(call: Call) -> views.Cluster:
    """The cluster's summary, its load indices, and who the caller is."""
    statuses = await call.statuses()
    state, compiled = call.state, call.state.compiled
    indices = []
    for name, index in compiled.book.indices.items():
        value, reporter = state.shared.get(name, (None, None))
        built_in = name in BUILT_IN_INDICES
        indices.append(
            views.IndexInfo(
                name,
                index.unit,
                index.worse,
                built_in,
                index.shared,
                value,
                reporter.name if reporter else None,
            )
        )
    return views.Cluster(
        name=compiled.cluster.name,
        version=__version__,
        epoch=state.epoch,
        now=instant(state.now.wall),
        started_at=instant(call.master.started_at),
        url=call.master.url,
        default_queue=compiled.cluster.default_queue,
        exchange_interval=compiled.cluster.exchange_interval,
        hosts=dict(statuses),
        jobs={name: sum(queue.counts[name] for queue in state.queues.values()) for name in LIVE_STATES},
        slots=views.Use(sum(h.slots_total for h in state.hosts), sum(h.slots_used for h in state.hosts)),
        resources={
            n: views.Use(r.count, state.pools["resource", n]) for n, r in compiled.config.resources.items()
        },
        indices=indices,
        dropped=dict(call.master.dropped),
        you=views.Identity(call.caller.user or None, call.caller.role),
        lsf_reserve_per_slot=compiled.cluster.lsf_reserve_per_slot,
        projects=list(compiled.config.projects),
        max_array_size=compiled.cluster.max_array_size,
    )


def _token_view(token: TokenRecord) -> views.Token:
    created_at, expires_at = instant(token.created_at), when(token.expires_at)
    return views.Token(token.id, token.user, token.role, token.host, token.by, created_at, expires_at)


def _create(call: Call, create: Callable[[str], TokenRecord]) -> views.Token:
    key = call.idempotency_key
    fresh = call.repeated() is None
    nonce = secrets.token_hex(16) if fresh else (call.repeated() or "").partition(" ")[2]
    secret = "rmgr_" + hmac.digest(_SECRET_SEED, f"{key} {nonce}".encode(), "sha256").hex()[:40]
    id = call.once(lambda: f"{create(secret).id} {nonce}").partition(" ")[0]
    token = tokens.look_up(call.state, secret)
    if token is None:
        raise Refusal("conflict", f"this request already made token {id}, whose secret cannot be shown again")
    view = _token_view(token)
    view.token = secret
    return view


@routes.add("POST", "/v1/tokens", status=201)
async def create_token(call: Call, body: requests.TokenRequest) -> views.Token:
    """Create a token.

    For admins. Its secret is in this reply alone.
    """
    access.require(call.caller, "create tokens")
    return _create(call, lambda secret: call.term.apply(tokens.create, call.caller, body, secret))


@routes.add("POST", "/v1/join-tokens", status=201)
async def create_join_token(call: Call, body: requests.JoinTokenRequest) -> views.Token:
    """Create a token with which agents join.

    For admins.
    """
    access.require(call.caller, "create join tokens")
    view = _create(call, lambda secret: call.term.apply(tokens.create_for_joining, call.caller, body, secret))
    master = call.master
    view.token = JoinToken(
        call.state.master_settings.masters, fingerprint(master.authority.certificate), view.token or ""
    ).encode()
    if is_loopback(master.advertised_host) or not master.uses_tls:
        view.warning = (
            "the master listens on loopback or advertises it, so only agents on this machine can join; "
            "start it with --listen 0.0.0.0:7460 for others"
        )
    return view


@routes.add("GET", "/v1/tokens")
async def list_tokens(call: Call, query: Paging) -> Page[views.Token]:
    """List tokens, without their secrets.

    For admins.
    """
    access.require(call.caller, "list tokens")
    state = call.state
    valid = [token for token in state.tokens.values() if not tokens.is_expired(state, token)]
    return call.page_of(
        [_token_view(token) for token in sorted(valid, key=lambda token: token.created_at)], query
    )


@routes.add("DELETE", "/v1/tokens/{id}")
async def revoke_token(call: Call, id: str) -> views.Token:
    """Revoke a token.

    For admins.
    """

    def revoke() -> str:
        return msgspec.json.encode(_token_view(call.term.apply(tokens.revoke, call.caller, id))).decode()

    access.require(call.caller, "revoke tokens")
    return msgspec.json.decode(call.once(revoke), type=views.Token)


def _configuration(call: Call) -> views.Configuration:
    loaded = call.master.loaded
    settings: dict[str, Any] = msgspec.to_builtins(loaded.config)
    settings["cluster"]["store"] = redact(settings["cluster"]["store"])
    settings["hosts"] = {
        table["selector"]: {key: table["settings"][key] for key in table["given"]}
        for table in settings["hosts"]
    }
    for table in filter(None, (settings["mail"], *settings["notify"])):
        table |= {key: hide_urls(table[key]) for key in ("url", "to", "command") if table.get(key)}
    text = redact(hide_destinations(loaded.text, loaded.config))
    return views.Configuration(text, settings, call.master.options.config_path, loaded.warnings)


@routes.add("GET", "/v1/config")
async def show_config(call: Call) -> views.Configuration:
    """The active configuration.

    For admins.
    """
    access.require(call.caller, "read the configuration")
    return _configuration(call)


@routes.add("POST", "/v1/config/reload")
async def reload_config(call: Call) -> views.Configuration:
    """Make the master read its configuration file again.

    For admins. A file that is refused changes nothing.
    """
    access.require(call.caller, "reload the configuration")
    await call.master.reload(call.caller.user)
    return _configuration(call)
