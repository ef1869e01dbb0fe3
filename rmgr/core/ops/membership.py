"""Hosts joining and leaving the cluster."""

from __future__ import annotations

from hmac import compare_digest

from rmgr.core.jobs import attempts, ledger, orders
from rmgr.core.ops import access, liveness, reservations, tokens
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.model.errors import Refusal
from rmgr.model.hostnames import check_host_name, short_name
from rmgr.model.limits import MAX_HOSTS
from rmgr.model.reasons import Reason
from rmgr.model.records import HostRecord
from rmgr.wire.messages import Join


def host_with_key(state: State, name: str, key: str) -> Host | None:
    host = state.hosts.exactly(name)
    return host if host and compare_digest(host.record.key_digest, tokens.digest_of(key)) else None


def authenticate(state: State, name: str, key: str) -> Host:
    if host := host_with_key(state, name, key):
        return host
    if tokens.digest_of(key) in state.retired_keys:
        raise Refusal("forbidden", f"host {name!r} was removed or replaced")
    raise Refusal("unauthenticated", f"the cluster knows no host {name!r} with that key")


def join(state: State, request: Join) -> None:
    name = request.name
    if host_with_key(state, name, request.key):
        return
    token = tokens.look_up(state, request.secret)
    if token is None or token.role != "join":
        raise Refusal("unauthenticated", "the join token has expired, been revoked or been used; get another")
    check_host_name(name)
    if token.host is not None and token.host.lower() != name.lower():
        raise Refusal("forbidden", f"the join token is for {token.host}, not {name}")
    replaced = state.hosts.exactly(name)
    if replaced and not token.replace:
        raise Refusal(
            "conflict",
            f"another agent has joined as {replaced.name}; choose another --name, remove that host, "
            f"or use a token from rmgr join-token --host {replaced.name} --replace",
        )
    if not replaced:
        _check_new_name(state, name, named_by_token=token.host is not None)
    if token.host is not None:
        tokens.discard(state, token)

    if replaced:
        _abandon(state, replaced, "its agent was replaced")
        record = replaced.record
        record.key_digest, record.machine, record.adopted = tokens.digest_of(request.key), None, 0
        host = replaced
    else:
        host = Host(HostRecord(name, tokens.digest_of(request.key)), state.round)
        add(state, host)
    state.retired_keys.discard(host.record.key_digest)
    state.effects.records["retired", host.record.key_digest] = None
    state.save_host(host)
    state.emit("host.joined", host.name, by=token.by)


def _check_new_name(state: State, name: str, named_by_token: bool) -> None:
    if len(state.hosts) >= MAX_HOSTS:
        raise Refusal("over_limit", f"the cluster has {MAX_HOSTS} hosts, which is the limit")
    short, namesakes = short_name(name), state.hosts.namesakes(name)
    for other in namesakes:
        if short in state.compiled.named_hosts and short in other.aliases[1:]:
            raise Refusal("conflict", f"{short} in the configuration would mean both {other.name} and {name}")
    # It goes by the short name too once its namesakes have been removed.
    futures = ((name.lower(),), (name.lower(), short))
    if any(state.compiled.profile(aliases).settings.admin_host for aliases in futures) and not named_by_token:
        raise Refusal(
            "forbidden", f"{name} is an admin_host, so it needs a token from rmgr join-token --host {name}"
        )


def add(state: State, host: Host) -> None:
    state.hosts.add(host)
    reservations.mark(state, host)
    for namesake in state.hosts.namesakes(host.name):
        configure(state, namesake)


def configure(state: State, host: Host) -> None:
    state.hosts.fit_out(host, state.compiled.profile(host.aliases))
    if host.controlled.owner_rules:
        liveness.follow_load(state, host)
    state.changes.hardware += 1
    for name, queue in state.queues.items():
        if name in host.profile.queues:
            queue.hosts[host] = None
        else:
            queue.hosts.pop(host, None)
    if host.link is not None:
        state.send(host, orders.settings_of(state, host))
    if host.jobs:
        state.todo.to_review[host] = None
    state.host_changed(host)


def remove(state: State, caller: Caller, hosts: list[Host]) -> None:
    """This tells rmgr that the hosts' jobs are dead."""
    access.require(caller, "remove hosts")
    for host in hosts:
        if host.link is not None and host.jobs:
            raise Refusal(
                "conflict",
                f"{host.name} is connected and has jobs ({', '.join(list(host.jobs)[:5])}); "
                f"kill them, or drain it with rmgr close {host.name} --wait",
            )
    for host in hosts:
        _abandon(state, host, f"it was removed by {caller.user}")
        state.hosts.remove(host)
        state.changes.hardware += 1
        for queue in state.queues.values():
            queue.hosts.pop(host, None)
        for namesake in state.hosts.namesakes(host.name):
            configure(state, namesake)
        state.todo.to_switch.pop(host, None)
        state.todo.to_refit.pop(host, None)
        state.effects.records["host", host.name] = None
        state.emit("host.removed", host.name)


def _abandon(state: State, host: Host, detail: str) -> None:
    liveness.close_link(state, host)
    host.session = None
    liveness.withdraw_shared(state, host)
    for job in list(host.jobs.values()):
        attempts.lose_part(state, job, host, Reason("host_lost", host.name, detail=detail))
        if job.id in host.jobs:
            # Its other parts have yet to end.
            ledger.vacate(state, host, job)
    host.record.modes.clear()
    # If its agent comes back, it learns by this that it must end what it still runs.
    state.retired_keys.add(host.record.key_digest)
    state.effects.records["retired", host.record.key_digest] = host.name
