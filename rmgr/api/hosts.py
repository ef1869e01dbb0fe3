"""Routes for hosts, their load, locks and modes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Annotated, Any, TypeVar, cast, get_args

from msgspec import Meta, Struct

from rmgr.api.call import CHANGES_PER_TURN, Call, Paging, Query, Wait, bad_cursor, comma_list
from rmgr.api.hostviews import host_view, load_view, mode_view, still_moving
from rmgr.api.routing import Routes
from rmgr.core.jobs import orders
from rmgr.core.ops import access, locks, membership, modes
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.status import status_of
from rmgr.model import requests, views
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.hostnames import natural_key
from rmgr.model.views import Page
from rmgr.policy.expression import compile_expression
from rmgr.wire import messages as wire

V = TypeVar("V", bound=Struct)
routes = Routes()
_STATUSES: tuple[str, ...] = get_args(views.HostStatus)
_MAX_QUERY_NAMES = 256
_CONFIRM_SECONDS = 5.0
# A client that has asked for no wait gives up on a reply after 30 seconds.
_MOST_UNASKED_SECONDS = 25.0


class HostsQuery(Paging):
    hosts: Annotated[
        str | None, Meta(description="Names, ranges, globs and groups, like `node[01-16],@gpu`.")
    ] = None
    where: Annotated[
        str | None,
        Meta(description="An expression over load indices and facts, like `mem > 4G && it > 10m`."),
    ] = None
    status: Annotated[
        str | None, Meta(description="Any of unavail, unreach, locked, closed, reserved, busy and ok.")
    ] = None
    sort: Annotated[
        str, Meta(description="`name`, `status` or an index; a leading `-` reverses. Unknown values go last.")
    ] = "name"
    fields: Annotated[str | None, Meta(description="Only these fields of each item.")] = None


class LoadQuery(HostsQuery):
    indices: Annotated[str | None, Meta(description="Only these indices.")] = None


class WaitQuery(Query):
    wait: Annotated[Wait, Meta(description="The most seconds for which to hold the reply.")] = 0.0


class ConfirmQuery(Query):
    wait: Annotated[Wait, Meta(description="The most seconds to wait for the agents to confirm.")] = (
        _CONFIRM_SECONDS
    )


class LockQuery(Query):
    wait: Annotated[
        Wait | None,
        Meta(
            description="The most seconds to wait for the agents to confirm. Default: 5 more than the jobs' "
            "grace, up to 25."
        ),
    ] = None


class UnlockQuery(Query):
    all: Annotated[bool, Meta(description="Lift everyone's locks, not only the caller's.")] = False


class NamesQuery(Query):
    names: Annotated[str, Meta(description="Indices and facts.")]


async def _in_order(call: Call, hosts: list[Host], sort: str) -> list[Host]:
    """`hosts` come by name. Unknown values go last in either direction."""
    field, reverse = sort.removeprefix("-"), sort.startswith("-")
    if field not in (keys := ["name", "status", *call.state.compiled.book.indices]):
        raise invalid(f"{quoted(field)} is not something to sort by; give one of {', '.join(keys)}")
    if field == "name":
        return hosts[::-1] if reverse else hosts
    values: dict[Host, float] = {}
    async for some in call.in_turns(hosts):
        if field == "status":
            state = call.state
            values |= {host: _STATUSES.index(status_of(state, host)) for host in some}
        else:
            values |= {host: host.controlled.load[field] for host in some if field in host.controlled.load}
    return sorted(values, key=values.__getitem__, reverse=reverse) + [h for h in hosts if h not in values]


async def _listing(call: Call, query: HostsQuery, kind: type[V], view: Callable[[State, Host], V]) -> Page[V]:
    state = call.state
    statuses = comma_list(query.status, _STATUSES, "a status")
    fields = comma_list(query.fields, kind.__struct_fields__, "a field")
    where = compile_expression(query.where, state.compiled.book.kinds) if query.where else None
    # Its `event_id` is from before the first look at a host, so a client that follows from it misses nothing.
    page = call.page(cast(list[V], []))
    hosts = state.hosts.in_order()
    if query.hosts:
        named = set(state.hosts.select(state.compiled.selector(query.hosts)))
        hosts = [host for host in hosts if host in named]
    hosts = await _in_order(call, hosts, query.sort)
    # By name a cursor is a name, so that hosts which come and go shift no page.
    by_name, cursor = query.sort == "name", query.cursor or ""
    if by_name:
        start = bisect_right(hosts, natural_key(cursor), key=lambda host: host.sort_key) if cursor else 0
    elif not cursor or (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        start = int(cursor or 0)
    else:
        raise bad_cursor(cursor)
    found: list[Host] = []
    async for some in call.in_turns(hosts[start:]):
        state = call.state
        found += [
            host
            for host in some
            if (not statuses or status_of(state, host) in statuses)
            and (not where or where.evaluate(host.controlled.load, host.controlled.facts))
        ]
        if len(found) > query.size:
            break

    def some_fields(state: State, host: Host) -> Any:
        whole = view(state, host)
        return {field: getattr(whole, field) for field in fields}

    page.items, count = await call.page_views(found[: query.size], some_fields if fields else view)
    if count < len(found):
        page.next = found[count - 1].name if by_name else str(hosts.index(found[count], start))
    return page


@routes.add("GET", "/v1/hosts", public=True, dashboard=True)
async def list_hosts(call: Call, query: HostsQuery) -> Page[views.Host]:
    """List hosts."""
    return await _listing(call, query, views.Host, partial(host_view, anonymous=not call.caller.user))


@routes.add("GET", "/v1/load", public=True, dashboard=True)
async def list_load(call: Call, query: LoadQuery) -> Page[views.HostLoad]:
    """List the hosts' load indices."""
    indices = comma_list(query.indices, list(call.state.compiled.book.indices), "an index")
    return await _listing(call, query, views.HostLoad, partial(load_view, only=indices))


@routes.add("GET", "/v1/hosts/{name}", public=True, dashboard=True)
async def get_host(call: Call, name: str, query: WaitQuery) -> views.Host:
    """One host.

    With `wait`, the reply is held until it has no jobs.
    """
    host = call.state.hosts.find(name)
    if query.wait:
        await call.term.until(
            lambda: [*islice(host.jobs, 1), *([("host", host.name)] if host.strays else ())], query.wait
        )
    view = host_view(call.state, host, anonymous=not call.caller.user)
    view.may_lock = _may_lock(call, host)
    return view


def _may_lock(call: Call, host: Host) -> bool:
    try:
        access.require_locker(call.state, call.caller, host, "lock")
    except Refusal:
        return False
    return True


@routes.add("GET", "/v1/hosts/{name}/query")
async def query_host(call: Call, name: str, query: NamesQuery) -> Page[views.Answer]:
    """Ask a host's agent for values now."""
    host = call.state.hosts.find(name)
    names = [entry.strip() for entry in query.names.split(",") if entry.strip()]
    if not 0 < len(names) <= _MAX_QUERY_NAMES:
        raise invalid(f"give from 1 to {_MAX_QUERY_NAMES} names to ask for")
    answers = (await call.ask(host, wire.Query(names))).answers or []
    shared = call.state.shared
    for answer in answers:
        if answer.name in shared:
            answer.value, answer.error = shared[answer.name][0], None
    return call.page(answers)


def selected(call: Call, body: requests.HostsRequest) -> list[Host]:
    state = call.state
    if body.hosts is not None:
        return state.hosts.select(state.compiled.selector(body.hosts))
    if call.caller.host is not None:
        return [state.hosts.find(call.caller.host)]
    if here := [
        host for host in state.hosts.in_order() if body.boot_id and host.machine.boot_id == body.boot_id
    ]:
        return here
    raise Refusal("not_found", "this machine is not a host of the cluster, so name the hosts")


async def _result(call: Call, hosts: list[Host], unconfirmed: list[str] | None = None) -> views.HostsResult:
    return views.HostsResult(await call.views(hosts, host_view), unconfirmed or [])


async def _change(
    call: Call,
    hosts: list[Host],
    operation: Callable[..., None],
    *args: object,
    check: Callable[..., None] | None = None,
    step: str = "",
) -> None:
    """`check` refuses it for all of them, before any is changed. With one slice, the operation itself does."""

    def change(some: Sequence[Host]) -> None:
        table = call.state.hosts
        call.term.apply(operation, call.caller, [it for it in some if table.exactly(it.name) is it], *args)

    if check and len(hosts) > CHANGES_PER_TURN and call.repeated() is None:
        async for some in call.in_turns(hosts):
            check(call.state, call.caller, some, *args)
    await call.once_in_turns(hosts, change, step)


async def _lock(
    call: Call, hosts: list[Host], request: requests.LockRequest, wait: float | None
) -> list[str]:
    """Returns the hosts that have not confirmed."""
    if (request.evict or request.kill) and len(hosts) > CHANGES_PER_TURN:
        # Or jobs could start on the hosts of a later slice, only to be ended there.
        plain = requests.LockRequest(request.reason, request.seconds, request.hard)
        await _change(call, hosts, locks.lock, plain, check=locks.check_lock, step=" locked")
    await _change(call, hosts, locks.lock, request, check=locks.check_lock)

    def moving(some: Sequence[Host]) -> dict[str, list[str]]:
        return {id: names for host in some for id, names in still_moving(host).items()}

    def worth_waiting_for(some: Sequence[Host]) -> list[str]:
        table = call.term.state.hosts
        return [id for id, names in moving(some).items() if any(table[name].in_reach for name in names)]

    if wait is None:
        # A job that is being ended runs for its grace.
        grace = 0.0
        async for some in call.in_turns(hosts):
            records = (job.record for host in some for job in host.jobs.values())
            grace = max(grace, *(orders.grace_of(call.state, record) for record in records), 0.0)
        wait = min(_CONFIRM_SECONDS + grace, _MOST_UNASKED_SECONDS)
    deadline, unconfirmed = call.state.now.mono + wait, set[str]()
    async for some in call.in_turns(hosts):
        await call.term.until(partial(worth_waiting_for, some), deadline - call.state.now.mono)
        unconfirmed.update(*moving(some).values())
    return sorted(unconfirmed, key=natural_key)


@routes.add("PUT", "/v1/hosts/{name}/lock", dashboard=True)
async def lock_host(call: Call, name: str, query: LockQuery, body: requests.LockRequest) -> views.Host:
    """Lock a host: suspend its jobs and start no more.

    Sets or replaces the caller's own lock. For the host's owners, operators and admins.
    """
    host = call.state.hosts.find(name)
    await _lock(call, [host], body, query.wait)
    return host_view(call.state, host)


@routes.add("POST", "/v1/hosts/-/lock")
async def lock_hosts(call: Call, query: LockQuery, body: requests.LockHostsRequest) -> views.HostsResult:
    """Lock several hosts.

    If one is refused, none is locked. A master that dies before its answer may have locked only some of over 125.
    """
    hosts = selected(call, body)
    request = requests.LockRequest(body.reason, body.seconds, body.hard, body.evict, body.kill)
    return await _result(call, hosts, await _lock(call, hosts, request, query.wait))


async def _unlock(call: Call, hosts: list[Host], everyones: bool) -> None:
    await _change(call, hosts, locks.unlock, everyones, check=locks.check_unlock)
    await call.term.committed()


@routes.add("DELETE", "/v1/hosts/{name}/lock", dashboard=True)
async def unlock_host(call: Call, name: str, query: UnlockQuery) -> views.Host:
    """Lift the caller's lock on a host."""
    host = call.state.hosts.find(name)
    await _unlock(call, [host], query.all)
    return host_view(call.state, host)


@routes.add("POST", "/v1/hosts/-/unlock")
async def unlock_hosts(call: Call, body: requests.UnlockHostsRequest) -> views.HostsResult:
    """Lift the caller's locks on several hosts."""
    hosts = selected(call, body)
    await _unlock(call, hosts, body.all)
    return await _result(call, hosts)


@routes.add("PUT", "/v1/hosts/{name}/closed")
async def close_host(call: Call, name: str, body: requests.CloseRequest) -> views.Host:
    """Close a host: let its jobs run on, and start no more.

    For operators and admins.
    """
    host = call.state.hosts.find(name)
    call.once(lambda: call.term.apply(locks.close, call.caller, [host], body.reason))
    return host_view(call.state, host)


@routes.add("POST", "/v1/hosts/-/close")
async def close_hosts(call: Call, body: requests.CloseHostsRequest) -> views.HostsResult:
    """Close several hosts."""
    hosts = selected(call, body)
    await _change(call, hosts, locks.close, body.reason)
    return await _result(call, hosts)


@routes.add("DELETE", "/v1/hosts/{name}/closed")
async def open_host(call: Call, name: str) -> views.Host:
    """Let a closed host take jobs again."""
    host = call.state.hosts.find(name)
    call.once(lambda: call.term.apply(locks.reopen, call.caller, [host]))
    return host_view(call.state, host)


@routes.add("POST", "/v1/hosts/-/open")
async def open_hosts(call: Call, body: requests.HostsRequest) -> views.HostsResult:
    """Open several hosts."""
    hosts = selected(call, body)
    await _change(call, hosts, locks.reopen)
    return await _result(call, hosts)


def _remove(call: Call, hosts: list[Host]) -> list[views.Host]:
    before = [host_view(call.state, host) for host in hosts]
    call.once(lambda: call.term.apply(membership.remove, call.caller, hosts))
    return before


@routes.add("DELETE", "/v1/hosts/{name}")
async def remove_host(call: Call, name: str) -> views.Host:
    """Forget a host and its key.

    For admins. The reply is the host as it was.
    """
    return _remove(call, [call.state.hosts.find(name)])[0]


@routes.add("POST", "/v1/hosts/-/remove")
async def remove_hosts(call: Call, body: requests.HostsRequest) -> views.HostsResult:
    """Forget several hosts and their keys."""
    if body.hosts is None:
        raise invalid("name the hosts to remove")
    return views.HostsResult([] if call.repeated() is not None else _remove(call, selected(call, body)), [])


@routes.add("GET", "/v1/modes")
async def list_modes(call: Call, query: Paging) -> Page[views.Mode]:
    """List the hosts' modes."""
    state = call.state
    pairs = [
        (host, name)
        for host in state.hosts.in_order()
        for name in state.compiled.config.modes
        if name in host.profile.modes or name in host.record.modes
    ]
    page = call.page_of(pairs, query)
    return call.page([mode_view(host, name) for host, name in page.items], page.next)


@routes.add("POST", "/v1/hosts/{name}/modes/{mode}/revoke")
async def revoke_mode(call: Call, name: str, mode: str, query: ConfirmQuery) -> views.Mode:
    """Take a mode back by force."""
    host = call.state.hosts.find(name)
    call.once(lambda: call.term.apply(modes.revoke, call.caller, host, mode))
    await call.term.until(
        lambda: [("host", host.name)] * (mode_view(host, mode).state == "leaving"), query.wait
    )
    return mode_view(host, mode)
