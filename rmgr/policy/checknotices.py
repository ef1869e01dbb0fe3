"""The rules of `[mail]` and `[[notify]]`. No message repeats a URL, since it may hold a secret."""

from __future__ import annotations

import re
from email.utils import parseaddr
from urllib.parse import urlsplit

from rmgr.model.config import Config, MailConfig, NotifyConfig
from rmgr.model.configvalues import KeyPath, wrong
from rmgr.model.errors import nearest, quoted
from rmgr.model.notices import ADDRESS, DOMAIN, EVENT_TYPES, destinations_of, matching_types

_MAX_TABLES = 100
_MAX_TIMEOUT_SECONDS = 600


def check_notices(config: Config) -> None:
    if config.mail:
        _check_mail(config.mail)
    if len(config.notify) > _MAX_TABLES:
        raise wrong(("notify",), f"there may be at most {_MAX_TABLES} of these tables")
    for number, table in enumerate(config.notify, 1):
        path = ("notify", str(number))
        _check_events((*path, "on"), table.on)
        _check_destination(path, table, config.mail)
        _check_timeout(path, table.timeout)


def _check_timeout(path: KeyPath, seconds: float) -> None:
    if not 1 <= seconds <= _MAX_TIMEOUT_SECONDS:
        raise wrong((*path, "timeout"), "must be from 1s to 10m")


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and not re.search(r"\s", url)
    except ValueError:
        return False


def _check_address(path: KeyPath, address: str) -> None:
    if not ADDRESS.fullmatch(address):
        raise wrong(path, f"{quoted(address)} is not an address like ada@example.org")


def _check_mail(mail: MailConfig) -> None:
    if not (re.fullmatch("(?i)smtps?://[^/?#]+/?", mail.url) and _has_host(mail.url)):
        raise wrong(
            ("mail", "url"),
            "must be like smtp://mail.example.org:25 or smtps://USER:PASSWORD@mail.example.org, "
            "with any /, ?, # or space in the password percent-encoded",
        )
    if mail.domain is None:
        raise wrong(("mail", "domain"), "is required, unless `from` has an address in it")
    if not re.fullmatch(DOMAIN, mail.domain):
        raise wrong(("mail", "domain"), f"{quoted(mail.domain)} is not a domain like example.org")
    sender = mail.sender or ""
    _check_address(("mail", "from"), parseaddr(sender)[1] if sender.isprintable() else sender)
    for user, address in mail.addresses.items():
        _check_address(("mail", "addresses", user), address)
    _check_timeout(("mail",), mail.timeout)


def _check_events(path: KeyPath, patterns: tuple[str, ...]) -> None:
    if not patterns:
        raise wrong(path, 'names no event; write it like ["host.unavail", "reservation.*"]')
    families = dict.fromkeys(f"{type.partition('.')[0]}.*" for type in EVENT_TYPES)
    for pattern in patterns:
        if not matching_types(pattern[:100]):
            akin = [type for type in EVENT_TYPES if type.partition(".")[0] == pattern.partition(".")[0]]
            hint = nearest(pattern, families if "*" in pattern or "." not in pattern else EVENT_TYPES)
            raise wrong(
                path, f"{quoted(pattern)} is no event{hint or '; there are ' + ', '.join(akin or families)}"
            )


def _check_destination(path: KeyPath, table: NotifyConfig, mail: MailConfig | None) -> None:
    if (table.to is None) == (table.command is None):
        raise wrong(path, "needs either `to` or `command`")
    for each in destinations_of(table):
        if each.kind == "command":
            if not each.target.strip():
                raise wrong((*path, "command"), "is empty")
        elif each.kind == "mail":
            if each.target.startswith("//"):
                raise wrong(
                    (*path, "to"), "write mailto:admin@example.org, with no slashes; the server is in [mail]"
                )
            _check_address((*path, "to"), each.target)
            if mail is None:
                raise wrong((*path, "to"), "mail needs a [mail] table, which names the server")
        elif ADDRESS.fullmatch(each.target):
            raise wrong((*path, "to"), f"write it as mailto:{each.target}")
        elif not re.match("(?i)[a-z][a-z0-9+]{0,30}://[^\\s\"']", each.target):
            raise wrong((*path, "to"), "must be mailto:ADDRESS or a URL")
        elif re.match("(?i)https?:", each.target) and not _has_host(each.target):
            raise wrong((*path, "to"), "is not a valid URL")
