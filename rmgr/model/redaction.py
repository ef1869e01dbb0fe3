"""Hides the passwords and tokens in the URLs that notices are sent to."""

from __future__ import annotations

import re
import tomllib

from rmgr.model.config import Config

_URL = re.compile(r"(?i)(?<![a-z0-9+])([a-z][a-z0-9+]{0,30})://([^\s\"']+)")
# TOML's comments, and its four kinds of string.
_TEXTS = re.compile(
    r'''#.*|"""(?:\\[\s\S]|[^\\])*?"{3,5}|\'\'\'[\s\S]*?'{3,5}|"(?:\\.|[^"\\\n])*"|'[^'\n]*\''''
)
_SETTING_IN_COMMENT = re.compile(r"""\b(to|url|command)\s*=\s*["']""")


def _hide(scheme: str, rest: str) -> str:
    if scheme.lower() in ("smtp", "smtps"):
        return f"{scheme}://{re.sub(r'(?s)^([^:]*):.*@', lambda login: f'{login[1]}:***@', rest)}"
    if scheme.lower() in ("http", "https") and (host := re.match(r"([\w.:\[\]-]+)(/[^@]*)?$", rest)):
        return f"{scheme}://{host[1]}{'/***' if len(host[2] or '') > 1 else host[2] or ''}"
    # In Apprise's URLs a token may stand anywhere, even in the host's place.
    return f"{scheme}://***"


def hide_urls(text: str) -> str:
    """The text is one URL, which may hold any character, or else words among which there may be some."""
    if first := _URL.match(text):
        return _hide(first[1], text[first.start(2) :])
    return _URL.sub(lambda url: _hide(url[1], url[2]), text)


def has_hidden_part(text: str) -> bool:
    return bool(re.search(r"://(\S*[/:])?\*\*\*(?![^\s\"'@])", text))


def hide_destinations(text: str, config: Config) -> str:
    """The file's text, with the secrets of `[mail]` and `[[notify]]` hidden however they are quoted."""
    values = {value for table in config.notify for value in (table.to, table.command) if value}
    values |= {config.mail.url} if config.mail else set()

    def hide(match: re.Match[str]) -> str:
        written = match[0]
        if written.startswith("#"):
            return hide_urls(written) if _SETTING_IN_COMMENT.search(written) else written
        value = (
            tomllib.loads(f"value = {written}")["value"] if values and re.search(r"://|\\", written) else None
        )
        if value not in values or hide_urls(value) == value:
            return written
        escaped = re.sub(r'["\\\x00-\x1f\x7f]', lambda char: f"\\u{ord(char[0]):04x}", hide_urls(value))
        return '"' + escaped.replace("\\u0022", '\\"') + '"'

    return _TEXTS.sub(hide, text)
