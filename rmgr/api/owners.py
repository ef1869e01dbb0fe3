"""Routes for a host's owners: their rules, and what jobs take of their machine."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Annotated

from msgspec import Meta

from rmgr.api.call import Call, Query
from rmgr.api.hosts import selected
from rmgr.api.hostviews import host_view
from rmgr.api.reports import work_out
from rmgr.api.routing import Routes
from rmgr.core.ops import owners
from rmgr.core.state.hosts import Host
from rmgr.model import requests, views
from rmgr.model.errors import Refusal, invalid
from rmgr.model.reasons import word
from rmgr.store.history import AttemptFilter
from rmgr.store.usage import Tally
from rmgr.wire import messages as wire

routes = Routes()
_WEEK = 7 * 86400
# The sum reads a week of the whole cluster's attempts, and an owner who wants to see what runs is not kept for it.
_SUM_SECONDS = 3.0


class OwnHostQuery(Query):
    boot_id: Annotated[
        str | None, Meta(description="With the name `-`, the caller's own host: the one with this boot id.")
    ] = None


class ResetQuery(OwnHostQuery):
    all: Annotated[bool, Meta(description="Drop every owner's rules, not only the caller's.")] = False


def _host(call: Call, name: str, query: OwnHostQuery) -> Host:
    if name != "-":
        return call.state.hosts.find(name)
    first, *others = selected(call, requests.HostsRequest(boot_id=query.boot_id))
    if others:
        raise invalid(f"this machine is several hosts, such as {first.name} and {others[0].name}; name one")
    return first


async def _given_to_ended(call: Call, host: Host) -> views.Given | None:
    await call.term.committed()
    since, zone = call.state.now.wall - _WEEK, call.state.compiled.book.zone
    try:
        async with asyncio.timeout(_SUM_SECONDS):
            rows = (await work_out(call.master, Tally(AttemptFilter(since=since), (), host.name, zone))).rows
    except TimeoutError:
        return None
    return views.Given(
        attempts=sum(row.attempts for row in rows),
        slot_seconds=sum(row.slot_seconds for row in rows),
        cpu_seconds=sum(row.cpu_seconds for row in rows),
    )


@routes.add("GET", "/v1/hosts/{name}/owner", dashboard=True)
async def owner(call: Call, name: str, query: OwnHostQuery) -> views.Owner:
    """What jobs take of a host now, what it has given in the last seven days, and its owners' rules."""
    host = _host(call, name, query)
    uses: dict[str, wire.JobUse] = {}
    if host.jobs and "owner_rules" in host.machine.features:
        # What is booked can be shown without the agent.
        with contextlib.suppress(Refusal):
            uses = {use.job: use for use in (await call.ask(host, wire.AskUse())).uses or ()}
    given = await _given_to_ended(call, host)
    guests, mono = [], call.state.now.mono
    for id, job in host.jobs.items():
        record, part, use = job.record, host.parts[id], uses.get(id)
        guests.append(
            views.Guest(
                id=id,
                name=record.name,
                user=record.user,
                state=record.state,
                slots=part.slots,
                gpus=list(part.gpus),
                cpus=use.cpus if use else None,
                mem=use.mem if use else None,
                movable=record.rerunnable,
                reasons=[word(reason) for reason in (*record.reasons, *part.notices)],
            )
        )
        if given:
            ran = job.run_seconds(mono)
            given.attempts += 1
            given.slot_seconds += min(ran, _WEEK) * part.slots
            given.cpu_seconds += (use.cpu_seconds if use else part.cpu_seconds) * _WEEK / max(ran, _WEEK)
    return views.Owner(host_view(call.state, host), guests, given)


@routes.add("PATCH", "/v1/hosts/{name}/owner", dashboard=True)
async def set_owner_rules(
    call: Call, name: str, query: OwnHostQuery, body: requests.OwnerChanges
) -> views.Host:
    """Change the caller's own rules for a host.

    For the host's owners, operators and admins. The rules can only add to the site's.
    """
    host = _host(call, name, query)
    call.once(lambda: call.term.apply(owners.set_rules, call.caller, host, body))
    await call.term.committed()
    return host_view(call.state, host)


@routes.add("DELETE", "/v1/hosts/{name}/owner", dashboard=True)
async def reset_owner_rules(call: Call, name: str, query: ResetQuery) -> views.Host:
    """Drop the caller's own rules for a host."""
    host = _host(call, name, query)
    call.once(lambda: call.term.apply(owners.reset_rules, call.caller, host, query.all))
    await call.term.committed()
    return host_view(call.state, host)
