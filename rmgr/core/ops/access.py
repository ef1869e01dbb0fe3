"""Who may do what."""

from __future__ import annotations

from typing import Literal, NamedTuple

from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.model.errors import Refusal
from rmgr.model.records import JobRecord
from rmgr.model.users import is_listed

Rights = Literal["anonymous", "viewer", "user", "operator", "admin"]


class Caller(NamedTuple):
    user: str
    role: Rights
    groups: frozenset[str] = frozenset()
    # The host whose agent vouches for the user.
    host: str | None = None
    # How to get more rights, for a refusal to end with.
    advice: str = ""
    # They are an admin by name, on a host that is not trusted to say so.
    doubted_admin: bool = False


def is_admin(state: State, user: str, groups: frozenset[str]) -> bool:
    return user in ("root", state.master_settings.user) or is_listed(
        user, groups, state.compiled.cluster.admins
    )


def local_caller(state: State, user: str, groups: frozenset[str]) -> Caller:
    """Someone on the master's own socket."""
    role: Rights = "admin" if is_admin(state, user, groups) else "user"
    return Caller(user, role, groups, advice="admins are named by `admins` in [cluster]")


def relayed_caller(state: State, host: Host, user: str, groups: frozenset[str]) -> Caller:
    """Whoever is root on a host can claim any name there, so its agent is trusted only as configured."""
    settings = host.profile.settings
    if settings.admin_host or host.name in state.master_settings.own_hosts:
        return local_caller(state, user, groups)._replace(host=host.name)
    role: Rights = "user" if settings.submit_host and user != "root" else "viewer"
    setting = "an admin_host" if user == "root" else "a submit_host"
    advice = f"{host.name} is not {setting}; set that, or use a token"
    return Caller(user, role, groups, host.name, advice, is_admin(state, user, groups))


def owner_of(state: State, caller: Caller, record: JobRecord) -> Caller:
    """The job's user, for when an admin acts on it."""
    if caller.user == record.user:
        return caller
    return Caller(record.user, "user", state.groups.get(record.user, frozenset()))


def forbid(caller: Caller, what: str) -> Refusal:
    if caller.role == "anonymous":
        return Refusal("unauthenticated", f"a token is needed to {what}")
    advice = caller.advice or f"the token's role is {caller.role}"
    return Refusal("forbidden", f"{caller.user} may not {what}: {advice}")


def require(caller: Caller, what: str, *roles: Rights) -> None:
    if caller.role == "admin" or caller.role in roles:
        return
    if caller.advice and "user" not in roles:
        needed = f"that takes {'an operator or ' if roles else ''}an admin; see `admins` in [cluster]"
        doubted = f"{caller.host} is not an admin_host; set that, or use a token"
        caller = caller._replace(advice=doubted if caller.doubted_admin else needed)
    raise forbid(caller, what)


def require_owner(caller: Caller, record: JobRecord, verb: str) -> None:
    if caller.role == "admin":
        return
    if caller.role != "anonymous" and caller.user != record.user:
        raise Refusal("forbidden", f"{caller.user} may not {verb} job {record.id}: it is {record.user}'s")
    require(caller, f"{verb} job {record.id}", "user")


def require_launcher(caller: Caller, record: JobRecord) -> None:
    """An agent is trusted to name the user of a job that it runs."""
    if caller.user != record.user or not any(part.host == caller.host for part in record.parts):
        require_owner(caller, record, "run tasks in")


def require_own_user(caller: Caller, record: JobRecord) -> None:
    """Not even an admin."""
    if caller.role != "anonymous" and caller.user != record.user:
        raise Refusal("forbidden", f"{caller.user} may not get inside job {record.id}: it is {record.user}'s")
    require_launcher(caller, record)


def require_locker(state: State, caller: Caller, host: Host, verb: str) -> None:
    if caller.role in ("operator", "admin"):
        return
    owner = is_listed(caller.user, caller.groups, host.profile.settings.owners)
    if caller.host == host.name and (owner or is_admin(state, caller.user, caller.groups)):
        return
    if owner or caller.role == "anonymous":
        require(caller, f"{verb} {host.name}", "user")
        return
    raise Refusal(
        "forbidden", f"{caller.user} may not {verb} {host.name}: its `owners` setting does not name them"
    )


def admits(caller: Caller, users: tuple[str, ...] | None, deny_users: tuple[str, ...]) -> bool:
    if is_listed(caller.user, caller.groups, deny_users):
        return False
    return users is None or is_listed(caller.user, caller.groups, users)
