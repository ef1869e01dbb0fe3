"""Routes by which a job's user gets inside it: a shell, and connections to the ports of its hosts."""

from __future__ import annotations

import asyncio
import re
import secrets
from typing import Annotated, NamedTuple

from aiohttp import web
from msgspec import Meta

from rmgr.api.call import Call, Query
from rmgr.api.routing import BYTES, Routes
from rmgr.core.ops import access
from rmgr.core.ops.submission import check_strings, check_variables
from rmgr.core.state.hosts import Host
from rmgr.model import requests, views
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.features import FEATURES
from rmgr.model.limits import MAX_COMMAND_BYTES
from rmgr.model.reasons import Reason, word
from rmgr.model.records import JobRecord
from rmgr.wire import messages as wire

routes = Routes()
# TLS encrypts each write at once, and a lock must not wait for that.
_SLICE_BYTES = 64 * 2**10
_CALL_BACK_SECONDS, _LOOK_SECONDS = 15.0, 1.0
# An account that only runs jobs may have no shell, and a container may lack the user's.
_ANY_SHELL = """for shell in "$SHELL" bash; do
  case $shell in */nologin | */false) continue; esac
  command -v "$shell" >/dev/null && exec "$shell"
done; exec /bin/sh"""


class HostQuery(Query):
    host: Annotated[str | None, Meta(description="One of the job's hosts. The first by default.")] = None


class TunnelQuery(Query):
    error: Annotated[str | None, Meta(description="Why the port could not be reached.")] = None


class _End(NamedTuple):
    request: web.Request
    response: web.StreamResponse


class _Tunnel(NamedTuple):
    host: str
    # Its end on the job's host, or why there is none.
    far: asyncio.Future[_End | str]
    over: asyncio.Event


# Those whose host has yet to call back, by their secrets.
_awaited: dict[str, _Tunnel] = {}


async def _enter(call: Call, id: str, name: str | None) -> tuple[JobRecord, Host]:
    job = await call.job(id)
    record = job.record
    access.require_own_user(call.caller, record)
    if record.array:
        raise invalid(f"job {id} is an array; name one of its elements, like {id}.7")
    if record.finished:
        raise Refusal("conflict", f"job {id} has finished")
    if record.ending:
        raise Refusal("conflict", f"job {id} is being ended: {word(record.ending.reason)}")
    if record.started_at is None:
        since = f" since it was {word(record.requeued)}" if record.requeued else " yet"
        raise Refusal("conflict", f"job {id} has not started{since}")
    if record.reasons:
        raise Refusal("conflict", f"job {id} is suspended: {'; '.join(map(word, record.reasons))}")
    names = [part.host for part in record.parts]
    host = call.state.hosts.look_up(name or names[0])
    if host is None or host.name not in names:
        raise invalid(f"{quoted(name)} is not one of the hosts of job {id}: {', '.join(names[:20])}")
    if "inside" not in host.machine.features:
        raise Refusal("conflict", word(Reason("host_lacks", host.name, detail=FEATURES["inside"])))
    return record, host


@routes.add("POST", "/v1/jobs/{id}/shells", status=201)
async def start_shell(call: Call, id: str, body: requests.ShellRequest) -> views.Task:
    """Start a shell or a command inside a running job.

    It is a task that takes none of the job's slots. For the job's own user.
    """
    record, host = await _enter(call, id, body.host)
    check_strings(body.command, "the command", MAX_COMMAND_BYTES)
    check_variables(body.env)
    place = [part.host for part in record.parts].index(host.name)
    task = (
        f"{record.attempt}-{place}-{(call.idempotency_key or secrets.token_hex(8))[:16]}{wire.SHELL_SUFFIX}"
    )
    command = body.command or ["/bin/sh", "-c", _ANY_SHELL]
    size = (body.terminal.rows, body.terminal.columns) if body.terminal else None
    await call.ask(host, wire.StartTask(record.id, record.attempt, task, command, body.env, terminal=size))
    return views.Task(task, host.name)


@routes.add("POST", "/v1/jobs/{id}/ports/{port}", media=BYTES, takes=BYTES)
async def connect_to_port(call: Call, id: str, port: str, query: HostQuery) -> web.StreamResponse:
    """Connect to a port on the loopback of a running job's host.

    The request's body goes to the port while the reply's comes from it. Send it in chunks: the last chunk of either
    shuts down that direction. The master closes the connection once both have ended. For the job's own user.
    """
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 2**16:
        raise invalid(f"{quoted(port)} is not a port")
    record, host = await _enter(call, id, query.host)
    secret = secrets.token_hex(16)
    tunnel = _awaited[secret] = _Tunnel(
        host.name, asyncio.get_running_loop().create_future(), asyncio.Event()
    )
    try:
        await call.ask(host, wire.OpenPort(record.id, record.attempt, int(port), secret))
        await asyncio.wait([tunnel.far], timeout=_CALL_BACK_SECONDS)
        if not tunnel.far.done():
            raise Refusal("host_unavailable", f"{host.name} did not connect within {_CALL_BACK_SECONDS:g}s")
        if isinstance(far := tunnel.far.result(), str):
            raise Refusal("conflict", f"cannot connect to port {port} on {host.name}: {far}")
        near = _End(call.request, _new_response())
        await _join(near, far)
        return near.response
    finally:
        _awaited.pop(secret, None)
        tunnel.over.set()


@routes.add("POST", "/v1/tunnels/{secret}", media=BYTES, takes=BYTES)
async def call_back(call: Call, secret: str, query: TunnelQuery) -> web.StreamResponse:
    """The other end of a connection to a port.

    Only the job's host calls it, when it is asked to.
    """
    tunnel = _awaited.get(secret)
    if tunnel is None or tunnel.host != call.caller.host:
        raise Refusal("not_found", "nobody waits for this connection")
    del _awaited[secret]
    far = _End(call.request, _new_response())
    tunnel.far.set_result(far if query.error is None else query.error[:200])
    await tunnel.over.wait()
    if query.error is None and not far.response.prepared:
        _abort(far)
    return far.response


def _new_response() -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": BYTES, "Cache-Control": "no-store"})
    response.force_close()
    return response


def _abort(end: _End) -> None:
    """With no last chunk, so that its reader knows that something is missing."""
    if transport := end.request.transport:
        transport.abort()


async def _copy(source: _End, sink: _End) -> bool:
    """Whether it has reached the end."""
    try:
        await sink.response.prepare(sink.request)
        while data := await source.request.content.read(_SLICE_BYTES):
            await sink.response.write(data)
            await asyncio.sleep(0)
        await sink.response.write_eof()
    except (OSError, web.RequestPayloadError):
        return False
    return True


async def _join(near: _End, far: _End) -> None:
    copies = {asyncio.create_task(_copy(near, far)), asyncio.create_task(_copy(far, near))}
    try:
        while copies:
            done, copies = await asyncio.wait(copies, timeout=_LOOK_SECONDS, return_when="FIRST_COMPLETED")
            # Nothing reads from an end that has sent its last chunk, so nothing else would see it go.
            if not all(copy.result() for copy in done) or not (
                near.request.transport and far.request.transport
            ):
                _abort(near)
                _abort(far)
                raise ConnectionResetError("one end has gone")
    finally:
        for copy in copies:
            copy.cancel()
