"""Routes, declared by their handlers' annotations, and the one way that a request goes through them."""

from __future__ import annotations

import logging
import re
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar, get_type_hints

import msgspec
from aiohttp import web
from msgspec import inspect

from rmgr.api.call import Call
from rmgr.api.connections import connection_of
from rmgr.api.credentials import identify, is_session
from rmgr.api.quotas import Holder, Passing, holder_of
from rmgr.core.ops import access
from rmgr.core.ops.access import Caller
from rmgr.master.master import Master
from rmgr.master.readers import ASKER
from rmgr.master.term import Term
from rmgr.model.errors import Refusal, invalid, nearest
from rmgr.model.limits import MAX_BODY_BYTES
from rmgr.system.peers import problem_of

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)
_encode = msgspec.json.Encoder().encode
BYTES = "application/octet-stream"
_FIRST_YEAR, _LAST_YEAR = 1900, 2999
_CLIENT_GONE = 499
# Where the caller has shown no token.
_MAX_OPEN_BODY_BYTES = 8192
# Less than this fits the kernel's buffers, and is not worth counting.
_LARGE_BYTES = 64 * 1024
# What someone must be able to do whose own programs have used up their share.
_URGENT_PATHS = ("/lock", "/unlock", "/kill")
log = logging.getLogger(__name__)


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    status: int
    # Open to callers with no token where `anonymous_read` is set.
    public: bool
    query: type[msgspec.Struct] | None
    body: type[msgspec.Struct] | None
    reply: Any
    media: str
    # Open to everyone.
    open: bool
    # A browser's session may use it.
    dashboard: bool
    # The media type of a body that the handler reads itself.
    takes: str | None


class Routes(list[Route]):
    def add(
        self,
        method: str,
        path: str,
        status: int = 200,
        public: bool = False,
        *,
        media: str = "application/json",
        open: bool = False,
        dashboard: bool = False,
        takes: str | None = None,
    ) -> Callable[[H], H]:
        """The handler takes `call`, then the path's names, `query` and `body` as it needs them.

        Its docstring, and the comments above the fields of its types, go into the OpenAPI description.
        """

        def declare(handler: H) -> H:
            hints = get_type_hints(handler)
            self.append(
                Route(
                    method,
                    path,
                    handler,
                    status,
                    public,
                    hints.get("query"),
                    hints.get("body"),
                    hints["return"],
                    media,
                    open,
                    dashboard,
                    takes,
                )
            )
            return handler

        return declare


def json_response(value: object, status: int = 200, content_type: str = "application/json") -> web.Response:
    return web.Response(body=_encode(value), status=status, content_type=content_type)


def problem(refusal: Refusal) -> web.Response:
    status = refusal.status
    response = json_response(problem_of(refusal), status, "application/problem+json")
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status == 503:
        response.headers["Retry-After"] = "1"
    if isinstance(refusal, Passing):
        response.headers["Retry-After"] = str(refusal.seconds)
    return response


def _misfit(where: str, error: Exception, kind: type[msgspec.Struct]) -> Refusal:
    unknown = re.match(r"Object contains unknown field `(.*)`$", str(error), re.DOTALL)
    return invalid(
        f"{where}: {str(error)[:300]}{nearest(unknown[1], kind.__struct_fields__) if unknown else ''}"
    )


def _read_query(request: web.Request, kind: type[msgspec.Struct]) -> msgspec.Struct:
    # A name that is given twice is a list.
    given = {name: ",".join(request.query.getall(name)) for name in request.query}
    try:
        if b"\0" in "".join(given.values()).encode():
            raise ValueError("it holds a NUL character")
        query = msgspec.convert(given, kind, strict=False)
        # What msgspec also takes when it is not strict: the word null, and a number for a time.
        for name, text in given.items():
            if (value := getattr(query, name)) is None:
                raise ValueError(f"null is not a value of `{name}`; leave it out")
            if isinstance(value, datetime) and ":" not in text:
                raise ValueError(f"`{name}` is a time, like 2030-01-31T08:00:00Z")
        return query
    except (msgspec.ValidationError, ValueError) as error:
        raise _misfit("the query", error, kind) from None


def _time_fields(kind: type[msgspec.Struct]) -> list[str]:
    def is_time(of: inspect.Type) -> bool:
        if isinstance(of, inspect.Metadata):
            return is_time(of.type)
        return isinstance(of, inspect.DateTimeType) or any(map(is_time, getattr(of, "types", ())))

    described = inspect.type_info(kind)
    assert isinstance(described, inspect.StructType)
    return [field.name for field in described.fields if is_time(field.type)]


def _check_years(body: msgspec.Struct, fields: list[str]) -> None:
    """A time near either end of the calendar could be read, but not written back in UTC."""
    for name in fields:
        if isinstance(value := getattr(body, name), datetime) and not _FIRST_YEAR <= value.year <= _LAST_YEAR:
            raise ValueError(f"`{name}` must be in the years {_FIRST_YEAR} to {_LAST_YEAR}")


class InParts(web.StreamResponse):
    """A reply of bytes whose parts are sent one by one, since to join them would cost as much as to send them."""

    def __init__(self, *parts: bytes) -> None:
        super().__init__()
        self.parts = parts
        self.content_type, self.content_length = BYTES, sum(map(len, parts))


async def _send(request: web.Request, response: web.StreamResponse, holder: Holder) -> web.StreamResponse:
    """A reply that nobody reads stays in memory, so it counts against its user until it has left."""
    parts = response.parts if isinstance(response, InParts) else None
    body = response.body if isinstance(response, web.Response) else None
    size = len(body) if isinstance(body, bytes) else sum(map(len, parts or ()))
    if parts and size <= _LARGE_BYTES:
        return web.Response(body=b"".join(parts), content_type=BYTES)
    if request.method == "GET" and size > _LARGE_BYTES:
        with connection_of(request).quotas.carrying(holder, size):
            await response.prepare(request)
            for part in filter(None, parts or ()):
                await response.write(part)
            await response.write_eof()
    return response


async def _read_bytes(request: web.Request, holder: Holder) -> bytes:
    too_large = Refusal("too_large", f"the request's body is over the limit of {MAX_BODY_BYTES} bytes")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    size = (request.content_length or MAX_BODY_BYTES) if request.body_exists else 0
    try:
        if size <= _LARGE_BYTES:
            return await request.read()
        with connection_of(request).quotas.carrying(holder, size):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise invalid(f"the request's body cannot be read: {error}") from None


def serve(master: Master, route: Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    decode = msgspec.json.Decoder(route.body).decode if route.body else None
    time_fields = _time_fields(route.body) if route.body else []
    is_urgent = route.path.endswith(_URGENT_PATHS)

    async def admit(request: web.Request) -> web.StreamResponse:
        term = master.serving()
        caller = await identify(master, term, request)
        for_anyone = route.open or (route.public and term.state.compiled.cluster.anonymous_read)
        if caller.role == "anonymous" and not for_anyone:
            raise access.forbid(caller, "use the API")
        if not (route.dashboard or for_anyone) and is_session(request):
            raise Refusal("forbidden", "a dashboard's session cannot be used for this; use a token")
        connection, holder = connection_of(request), holder_of(caller)
        if route.open:
            return await answer(request, term, caller, holder)
        ASKER.set(holder)
        with connection.serving(caller, route.method == "GET", is_urgent, "wait" in request.query):
            connection.quotas.count_request(Holder(holder.name, is_urgent))
            return await _send(request, await answer(request, term, caller, holder), holder)

    async def answer(request: web.Request, term: Term, caller: Caller, holder: Holder) -> web.StreamResponse:
        arguments: dict[str, Any] = dict(request.match_info)
        if route.query:
            arguments["query"] = _read_query(request, route.query)
        if (
            route.open
            and request.body_exists
            and not 0 < (request.content_length or 0) <= _MAX_OPEN_BODY_BYTES
        ):
            raise Refusal(
                "too_large", f"this route takes a body of a stated length, up to {_MAX_OPEN_BODY_BYTES} bytes"
            )
        raw = await _read_bytes(request, holder) if route.body else b""
        if decode and route.body:
            try:
                arguments["body"] = decode(raw.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
                _check_years(arguments["body"], time_fields)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                raise _misfit("the body", error, route.body) from None
        if route.method != "GET":
            connection_of(request).require_client()
        call = Call(master, term, caller, request, raw)
        try:
            reply = await route.handler(call, **arguments)
        finally:
            # A refusal too may rest on a change that is not yet on disk.
            if not term.failure:
                await term.committed()
        if isinstance(reply, web.StreamResponse):
            return reply
        if term.failure:
            raise term.unavailable()
        return json_response(reply, route.status)

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            response = await admit(request)
        except Refusal as refusal:
            response = problem(refusal)
        except ConnectionError:
            # Nobody will read it.
            return web.Response(status=_CLIENT_GONE)
        except Exception as error:
            log.exception("a fault in %s %s", route.method, route.path)
            return problem(Refusal("internal", f"the master met a fault: {error!r}"))
        if (is_urgent or response.status == 429) and not connection_of(request).may_stay:
            response.force_close()
        return response

    return handle
