"""The far end of a connection that a daemon serves."""

from __future__ import annotations

import asyncio
import select
from http import HTTPStatus
from typing import Protocol

import msgspec

from rmgr.model.errors import Refusal
from rmgr.model.views import Problem

_LINGER_SECONDS = 0.1


class _Socket(Protocol):
    def fileno(self) -> int: ...


def has_hung_up(connection: _Socket) -> bool:
    """The kernel knows at once. A reader learns it only after all that was sent before."""
    if connection.fileno() < 0:
        return True
    poll = select.poll()
    poll.register(connection.fileno(), select.POLLRDHUP)
    return bool(poll.poll(0))


def problem_of(refusal: Refusal) -> Problem:
    detail = refusal.message.encode(errors="replace").decode()
    return Problem("about:blank", HTTPStatus(refusal.status).phrase, refusal.status, detail, refusal.code)


def last_answer(document: object, retry_seconds: int | None = None) -> bytes:
    """A whole HTTP response, after which the connection closes."""
    status, kind = 200, "json"
    if isinstance(document, Refusal):
        status, kind, document = document.status, "problem+json", problem_of(document)
    body = msgspec.json.encode(document)
    head = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        f"Content-Type: application/{kind}",
        f"Content-Length: {len(body)}",
        *([f"Retry-After: {retry_seconds}"] if retry_seconds else []),
        "Connection: close",
    ]
    return "\r\n".join([*head, "", ""]).encode() + body


def turn_away(transport: asyncio.WriteTransport, refusal: Refusal, retry_seconds: int) -> None:
    """Its descriptor is soon free, even if the client reads nothing."""
    if not transport.is_closing():
        transport.write(last_answer(refusal, retry_seconds))
        transport.close()
    asyncio.get_running_loop().call_later(_LINGER_SECONDS, transport.abort)
