"""Routes that sign a browser in to the dashboard, by a link that is good once, and out again."""

from __future__ import annotations

from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from rmgr.api import credentials
from rmgr.api.call import Call, Paging
from rmgr.api.routing import Routes
from rmgr.core.ops import sessions
from rmgr.model import kinds, views
from rmgr.model.clock import instant
from rmgr.model.errors import Refusal
from rmgr.model.records import SessionRecord
from rmgr.model.views import Page

routes = Routes()
LINK_SECONDS = 300
SESSION_SECONDS = 24 * 3600
_MAX_USED_LINKS = 100_000
# When each would have expired, in order of use. A link dies with its epoch, so this need not be stored.
USED_LINKS = web.AppKey("used_links", dict[bytes, int])


class SessionRequest(kinds.Body):
    code: Annotated[kinds.Text, Meta(description="What follows `#sign-in=` in the link.")]


@routes.add("POST", "/v1/dashboard/links", status=201)
async def create_dashboard_link(call: Call) -> views.DashboardLink:
    """Make a link that signs a browser in as the caller.

    It is good once, for five minutes. Its secret is in the fragment, which a browser sends to no server.
    """
    credential = await credentials.credential_of(call.master, call.term, call.request)
    assert credential
    state = call.state
    expires_at = int(state.now.wall) + LINK_SECONDS
    code = credentials.seal(call.master, "link", credentials.Pass(credential, state.epoch, expires_at))
    identity = views.Identity(call.caller.user, call.caller.role)
    return views.DashboardLink(f"{call.master.url}/#sign-in={code}", instant(expires_at), identity)


@routes.add("POST", "/v1/dashboard/sessions", status=201, open=True)
async def create_dashboard_session(call: Call, body: SessionRequest) -> views.DashboardSession:
    """Trade a link's code for a session.

    The session is a bearer token for 24 hours. It has the rights that the link's maker has at each
    request, and only on the routes that the dashboard uses.
    """
    link = credentials.unseal(call.master, "link", body.code, call.state.now.wall)
    caller = await credentials.caller_of(call.master, call.term, link.credential)
    state, used = call.state, call.request.app[USED_LINKS]
    if link.epoch != state.epoch:
        raise credentials.spent("link", "is from before the master's restart")
    if link.nonce in used:
        raise credentials.spent("link", "has already been used")
    while used and used[oldest := next(iter(used))] < state.now.wall:
        del used[oldest]
    if len(used) >= _MAX_USED_LINKS:
        raise Refusal("too_many", "too many have signed in just now; try again in some minutes")
    used[link.nonce] = link.expires_at
    expires_at = int(state.now.wall) + SESSION_SECONDS
    session = credentials.Pass(link.credential, state.epoch, expires_at)
    digest = link.credential.digest if isinstance(link.credential, credentials.ByToken) else None
    record = SessionRecord(session.nonce.hex(), caller.user, state.now.wall, expires_at, caller.host, digest)
    call.term.apply(sessions.begin, record)
    token = credentials.seal(call.master, "session", session)
    return views.DashboardSession(token, instant(expires_at), views.Identity(caller.user, caller.role))


def _view(session: SessionRecord) -> views.SignIn:
    return views.SignIn(
        session.id, session.user, session.host, instant(session.created_at), instant(session.expires_at)
    )


@routes.add("GET", "/v1/dashboard/sessions")
async def list_dashboard_sessions(call: Call, query: Paging) -> Page[views.SignIn]:
    """List the caller's sessions, or for an admin everyone's."""
    page = call.page_of(sessions.visible_to(call.state, call.caller), query)
    return call.page([*map(_view, page.items)], page.next)


@routes.add("DELETE", "/v1/dashboard/sessions/{id}", dashboard=True)
async def revoke_dashboard_session(call: Call, id: str) -> views.SignIn:
    """Sign a browser out.

    For the session's user and admins.
    """
    if id == "-" and credentials.is_session(call.request):
        id = credentials.session_of(call.master, call.term, call.request).nonce.hex()

    def revoke() -> str:
        view = _view(sessions.find(call.state, call.caller, id))
        call.term.apply(sessions.revoke, call.caller, id)
        return msgspec.json.encode(view).decode()

    return msgspec.json.decode(call.once(revoke), type=views.SignIn)
