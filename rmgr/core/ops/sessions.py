"""The browsers that are signed in to the dashboard. A session works only while its record is here."""

from __future__ import annotations

from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.model.errors import Refusal, quoted
from rmgr.model.records import SessionRecord

MOST_OF_A_USER = 50
# Root on a host can claim any number of names.
MOST_OF_A_HOST = 2000


def begin(state: State, session: SessionRecord) -> None:
    """A user's oldest makes room, but only among those that were asked for in the same place."""
    for stale in [each for each in state.sessions.values() if not _is_live(state, each)]:
        _discard(state, stale)
    alike = [each for each in state.sessions.values() if each.host == session.host]
    own = [each for each in alike if each.user == session.user]
    if len(own) >= MOST_OF_A_USER:
        _discard(state, min(own, key=lambda each: each.created_at))
    elif session.host and len(alike) >= MOST_OF_A_HOST:
        raise Refusal(
            "too_many", f"the users of {session.host} have {MOST_OF_A_HOST} sessions, which is the limit"
        )
    state.sessions[session.id] = state.effects.records["session", session.id] = session


def visible_to(state: State, caller: Caller) -> list[SessionRecord]:
    found = [each for each in state.sessions.values() if _may_revoke(caller, each) and _is_live(state, each)]
    return sorted(found, key=lambda each: each.created_at)


def find(state: State, caller: Caller, id: str) -> SessionRecord:
    session = state.sessions.get(id)
    if session is None or not _may_revoke(caller, session):
        raise Refusal(
            "not_found",
            f"{caller.user} has no session with the id {quoted(id)}; rmgr dashboard --sessions shows them",
        )
    return session


def revoke(state: State, caller: Caller, id: str) -> None:
    _discard(state, find(state, caller, id))


def _may_revoke(caller: Caller, session: SessionRecord) -> bool:
    # A host that is not trusted to name its users speaks only for the sessions that it asked for.
    is_doubted = caller.host is not None and caller.role == "viewer"
    is_own = session.user == caller.user and (not is_doubted or session.host == caller.host)
    return is_own or caller.role == "admin"


def _is_live(state: State, session: SessionRecord) -> bool:
    return (
        state.now.wall < session.expires_at
        and (session.token is None or session.token in state.tokens)
        and (session.host is None or state.hosts.exactly(session.host) is not None)
    )


def _discard(state: State, session: SessionRecord) -> None:
    del state.sessions[session.id]
    state.effects.records["session", session.id] = None
