"""The little of HTTP/1.1 and server-sent events that a client needs, as bytes in and bytes out.

http.client alone takes longer to import than the rest of a command takes to run.
"""

from __future__ import annotations

import json
import os

from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import MAX_BODY_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from rmgr.client.discovery import Endpoint

    Json = dict[str, Any]

_UNRESERVED = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~")
_MAX_HEAD_BYTES = 2**16
_LARGE_BYTES, _MOST_FILLED_BYTES = 2**16, 2**23


class NotHttp(OSError):
    """What answered is no rmgr daemon."""


def escape(text: str) -> str:
    raw = text.encode("utf-8", "surrogateescape")
    return "".join(chr(byte) if byte in _UNRESERVED else f"%{byte:02X}" for byte in raw)


def path_of(*segments: str) -> str:
    """A path under /v1, in which each of a user's names stays one segment."""
    for segment in segments:
        if segment in ("", ".", ".."):
            raise invalid(f"{quoted(segment)} is not a name or an id")
    return "/v1/" + "/".join(map(escape, segments))


class Call:
    """One request. Sent again, it carries the same idempotency key."""

    def __init__(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: Mapping[str, object] | bytes | None = None,
        key: str | None = None,
    ) -> None:
        self.method = method
        self.path = path
        self.accepts: str | None = None
        self.query = {name: value for name, value in (query or {}).items() if value is not None}
        self.body = b"" if body is None else body if isinstance(body, bytes) else _encode(body)
        if len(self.body) > MAX_BODY_BYTES:
            raise Refusal("too_large", f"the request is over the limit of {MAX_BODY_BYTES // 2**20}M")
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise invalid(f"the idempotency key {quoted(key)} must be printable ASCII")
        self.key = None if method == "GET" else key or os.urandom(16).hex()

    @property
    def held_seconds(self) -> float:
        """How long the master was asked to hold the reply."""
        wait = self.query.get("wait")
        return wait if isinstance(wait, int | float) and wait > 0 else 0

    def encode(self, endpoint: Endpoint) -> bytes:
        query = "&".join(f"{name}={escape(_query_text(value))}" for name, value in self.query.items())
        lines = [f"{self.method} {self.path}{'?' if query else ''}{query} HTTP/1.1"]
        lines.append(f"Host: {endpoint.authority}")
        if endpoint.token:
            lines.append(f"Authorization: Bearer {endpoint.token}")
        if self.accepts:
            lines.append(f"Accept: {self.accepts}")
        if self.key:
            lines += [f"Idempotency-Key: {self.key}", f"Content-Length: {len(self.body)}"]
        if self.body:
            lines.append(f"Content-Type: application/{'octet-stream' if '/blobs/' in self.path else 'json'}")
        return "\r\n".join([*lines, "", ""]).encode() + self.body


def _encode(body: Mapping[str, object]) -> bytes:
    fields = {name: value for name, value in body.items() if value is not None}
    try:
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        from rmgr.client.wording import not_utf8

        raise invalid(not_utf8(fields) or "the request is not UTF-8") from None


def _query_text(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return f"{value:.3f}".rstrip("0").removesuffix(".")
    if isinstance(value, list | tuple):
        return ",".join(value)
    return str(value)


class Reply:
    """A response, filled in by `feed` as its bytes arrive."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = bytearray()
        self.complete = False
        self.reusable = False
        self._unread = bytearray()
        self._length: int | None = None
        self._chunked = False

    def feed(self, data: bytes) -> None:
        """Take the next bytes; none means that the peer has closed."""
        if not data:
            if not self.status or self._chunked or self._length is not None:
                raise ConnectionResetError(0, "the connection closed before the reply had come")
            self.complete, self.reusable = True, False
            return
        (self.body if self.status and not self._chunked else self._unread).extend(data)
        try:
            if not self.status:
                self._read_head()
            if self._chunked:
                self._read_chunks()
            elif self.status:
                self.body += self._unread
                self._unread.clear()
                self.complete = self._length is not None and len(self.body) >= self._length
        except (ValueError, IndexError):
            raise NotHttp(0, "its answer is not HTTP") from None

    def fill(self, read_into: Callable[[memoryview], int]) -> None:
        """Reads the rest of a large body straight into its place, where its length is known."""
        start, length = len(self.body), self._length
        if length and not self._chunked and start + _LARGE_BYTES < length <= _MOST_FILLED_BYTES:
            body = bytearray(length)
            body[:start] = self.body
            rest = memoryview(body)[start:]
            while rest and (count := read_into(rest)):
                rest = rest[count:]
            if rest:
                self.feed(b"")
            self.body, self.complete = body, True

    def _read_head(self) -> None:
        end = self._unread.find(b"\r\n\r\n")
        if not b"HTTP/1.".startswith(self._unread[:7]) or (end < 0 and len(self._unread) > _MAX_HEAD_BYTES):
            raise ValueError
        if end < 0:
            return
        first, *lines = self._unread[:end].decode("latin-1").split("\r\n")
        del self._unread[: end + 4]
        self.status = int(first.split()[1])
        self.headers = {name.lower(): text.strip() for name, _, text in (x.partition(":") for x in lines)}
        self._chunked = self.headers.get("transfer-encoding", "").lower() == "chunked"
        if "content-length" in self.headers:
            self._length = int(self.headers["content-length"])
        closing = self.headers.get("connection", "").lower() == "close"
        self.reusable = first.startswith("HTTP/1.1") and not closing

    def _read_chunks(self) -> None:
        while not self.complete and (line_end := self._unread.find(b"\r\n")) >= 0:
            size = int(self._unread[:line_end].partition(b";")[0], 16)
            end = line_end + 2 + size
            if len(self._unread) < end + 2:
                return
            self.body += self._unread[line_end + 2 : end]
            del self._unread[: end + 2]
            self.complete = size == 0

    def take_body(self) -> bytes:
        taken = bytes(self.body)
        self.body.clear()
        if self._length is not None:
            self._length -= len(taken)
        return taken

    def json(self) -> Json:
        try:
            value = json.loads(self.body)
        except ValueError:
            value = None
        if not isinstance(value, dict):
            raise Refusal("internal", f"the reply is not an rmgr master's: {quoted(bytes(self.body[:80]))}")
        return value

    def refusal(self) -> Refusal | None:
        if 200 <= self.status < 300:
            return None
        from rmgr.client.wording import plainly

        try:
            problem = self.json()
            return Refusal(str(problem["code"]), plainly(str(problem["detail"])))
        except (Refusal, KeyError):
            # A proxy in front of a master that is down answers so.
            code = "no_master" if self.status in (502, 503, 504) else "internal"
            return Refusal(code, f"the answer was HTTP {self.status}: {quoted(bytes(self.body[:80]))}")


class EventFeed:
    """Server-sent events, and the request that goes on after the last of them."""

    def __init__(self, after: str | None, follow: bool) -> None:
        self.follow = follow
        self._after = after
        self._unread = b""

    def reopen(self) -> Call:
        self._unread = b""
        return Call("GET", "/v1/events", {"after": self._after, "follow": self.follow})

    def feed(self, data: bytes) -> list[bytes]:
        """The JSON of each event that these bytes complete."""
        *blocks, self._unread = (self._unread + data).replace(b"\r\n", b"\n").split(b"\n\n")
        events = []
        for block in blocks:
            fields = [line.partition(b":") for line in block.split(b"\n")]
            for name, _, value in fields:
                if name == b"id":
                    self._after = value.strip().decode()
            if lines := [value.removeprefix(b" ") for name, _, value in fields if name == b"data"]:
                events.append(b"\n".join(lines))
        return events
