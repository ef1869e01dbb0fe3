"""The HTTP application: every route, and problem documents for what matches none."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import cache

import msgspec
from aiohttp import web

from rmgr.api import (
    accounting,
    backup,
    events,
    files,
    history,
    hosts,
    inside,
    jobs,
    kept,
    limits,
    logs,
    matching,
    metrics,
    notices,
    openapi,
    owners,
    pages,
    queues,
    requeue,
    reservations,
    signin,
    site,
    stats,
    steps,
    tasks,
)
from rmgr.api.reports import SHELF, Shelf
from rmgr.api.routing import json_response, problem, serve
from rmgr.api.watch import WATCH, Watch
from rmgr.master.master import Master
from rmgr.model.errors import Refusal, quoted
from rmgr.model.limits import MAX_BODY_BYTES

ROUTES = [
    route
    for module in (
        site,
        hosts,
        owners,
        history,
        matching,
        requeue,
        jobs,
        logs,
        files,
        kept,
        tasks,
        steps,
        inside,
        queues,
        limits,
        reservations,
        notices,
        accounting,
        stats,
        backup,
        events,
        metrics,
        signin,
    )
    for route in module.routes
]


@web.middleware
async def _as_problems(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return problem(Refusal("not_found", f"there is no route {quoted(request.path)}"))
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        response = problem(Refusal("method_not_allowed", f"{quoted(request.path)} takes {allowed}"))
        response.headers["Allow"] = allowed
        return response


async def _count(request: web.Request, response: web.StreamResponse) -> None:
    # By the route's pattern, and not at all where none matches, so that callers cannot add labels.
    if resource := request.match_info.route.resource:
        request.app[WATCH].requests[request.method, resource.canonical, response.status] += 1


@cache
def _description() -> bytes:
    return msgspec.json.encode(openapi.describe(ROUTES))


async def _describe(_: web.Request) -> web.Response:
    return web.Response(body=_description(), content_type="application/json")


def make_runner(master: Master) -> web.AppRunner:
    async def health(_: web.Request) -> web.Response:
        try:
            master.serving()
        except Refusal as refusal:
            return problem(refusal)
        return json_response({"status": "ok"})

    app = web.Application(middlewares=[_as_problems], client_max_size=MAX_BODY_BYTES)
    app[WATCH] = Watch(master)
    app[SHELF] = Shelf()
    app[signin.USED_LINKS] = {}
    app.cleanup_ctx.append(app[WATCH].running)
    app[notices.NOTIFIER] = notices.Notifier(master)
    app.cleanup_ctx.append(app[notices.NOTIFIER].running)
    app.on_response_prepare.append(_count)
    app.router.add_get("/healthz", health)
    app.router.add_get("/openapi.json", _describe)
    pages.add_dashboard(app)
    for route in ROUTES:
        # `-` in a host's place stands for the hosts that the body names, or before `owner` for the caller's own.
        path = route.path.replace("/hosts/{name}", "/hosts/{name:(?!-/(?!owner))[^/]+}")
        app.router.add_route(route.method, path, serve(master, route))
    return web.AppRunner(app, shutdown_timeout=1.0)
