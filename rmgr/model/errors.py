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
    "files_missing": 409,
    "files_damaged": 409,
    "no_room": 409,
    "not_supported": 409,
    "too_late": 409,
    "too_large": 413,
    "idempotency_mismatch": 422,
    "too_many": 429,
    "internal": 500,
    "no_master": 503,
    "not_leader": 503,
    "store_unavailable": 503,
    "lookup_failed": 503,
}
_LONG_DASHES = {
    **dict.fromkeys("\u2010\u2011\u2012\u2015", "a typographic dash"),
    "\u2013": "an en dash",
    "\u2014": "an em dash",
    "\u2212": "a minus sign",
}
_CURLY_QUOTES = ("\u2018", "\u201c", "\u201d", "\u201e")
_CLOSING_QUOTES = "\u2019\u201c\u201d"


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
    """A hint to append to a message: "; did you mean 'x'?", or nothing if no name is spelt nearly so."""
    from difflib import SequenceMatcher, get_close_matches

    # Options' dashes would make any two of them look alike.
    by_folded = {name.lower().lstrip("-"): name for name in known}
    typed = word[:100].lower().lstrip("-")
    for name in get_close_matches(typed, by_folded, n=5):
        shorter, longer = sorted((typed, name), key=len)
        steps = SequenceMatcher(None, typed, name).get_opcodes()
        slips = sum(max(b - a, d - c) for step, a, b, c, d in steps if step != "equal")
        if sorted(typed) == sorted(name):
            # Two letters that change places are one slip.
            slips = (slips + 1) // 2
        elif len(typed) == len(name) <= 4 and typed[0] != name[0]:
            # A short word with another first letter is another word, as cpus is to gpus.
            continue
        if slips <= min(2, len(longer) // 3) or (len(shorter) >= 3 and longer.startswith(shorter)):
            return f"; did you mean {by_folded[name]!r}?"
    return ""


def check_typography(words: Iterable[str]) -> None:
    """Refuses options that were pasted from a document, whose dashes and quotes only look right."""
    for word in words:
        if word and word[0] in _LONG_DASHES and word[1:].lstrip("-")[:1].isalpha():
            retyped = word[1:].lstrip("-")
            raise invalid(
                f"{quoted(word)} begins with {_LONG_DASHES[word[0]]}, as pasted text often does; "
                f"type a plain - or -- before {quoted(retyped)}"
            )
        if word.startswith(_CURLY_QUOTES):
            raise _curly(word)


def check_quotes(value: str, line: Iterable[str], is_text: bool) -> None:
    """Refuses an option's value in pasted quotes. Free text may hold them, unless the shell has split it there."""
    if value.startswith(_CURLY_QUOTES) and not is_text:
        raise _curly(value)
    last = max(map(value.rfind, _CURLY_QUOTES))
    is_open = last >= 0 and value[last - 1 : last] in ("", "=") and not _closes(value[last + 1 :])
    if is_open and any(_closes(word[-1:]) for word in line):
        raise _curly(value[last:])


def _closes(text: str) -> bool:
    return any(quote in text for quote in _CLOSING_QUOTES)


def _curly(word: str) -> Refusal:
    return invalid(f"{quoted(word)} begins with a curly quote, as pasted text often does; type \" or '")


def quoted(text: object) -> str:
    """Someone's input, safe and short enough for a message."""
    shown = repr(text)
    return shown if len(shown) <= 80 else shown[:77] + "..."
