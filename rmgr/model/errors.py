"""The one error that users see, and the habits of wording it."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# Every code that the API can answer with, and its HTTP status. Codes are public and stable.
STATUS_BY_CODE = {
    "invalid": 400,
    "invalid_config": 400,
    "invalid_expression": 400,
    "over_limit": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "conflict": 409,
    "queue_disabled": 409,
    "host_unavailable": 409,
    "too_large": 413,
    "idempotency_mismatch": 422,
    "too_many": 429,
    "internal": 500,
    "no_master": 503,
    "not_leader": 503,
    "store_unavailable": 503,
    "lookup_failed": 503,
}


class Refusal(Exception):
    """A request that was not carried out and changed nothing."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message

    @property
    def status(self) -> int:
        return STATUS_BY_CODE.get(self.code, 500)


def invalid(message: str) -> Refusal:
    return Refusal("invalid", message)


def nearest(word: str, known: Iterable[str]) -> str:
    """A hint to append to a message: "; did you mean 'x'?", or nothing."""
    import difflib

    by_folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:100].lower(), by_folded, n=1)
    return f"; did you mean {by_folded[close[0]]!r}?" if close else ""


def quoted(text: object) -> str:
    """Someone's input, safe and short enough for a message."""
    shown = repr(text)
    return shown if len(shown) <= 80 else shown[:77] + "..."
