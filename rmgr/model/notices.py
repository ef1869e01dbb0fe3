"""Which events there are, and where their notices go."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from hashlib import blake2b
from typing import Literal, NamedTuple

from rmgr.model.config import Config, MailConfig, NotifyConfig
from rmgr.model.errors import quoted
from rmgr.model.records import JobRecord
from rmgr.model.redaction import hide_urls

_EVENTS = {
    "host": "joined removed ok busy unreach unavail locked unlocked rules_set rules_reset closed opened mode",
    "job": "submitted running suspended resumed unknown pending done failed cancelled held released modified "
    "signalled urgent warned checkpointed notice adopted",
    "queue": "enabled disabled paused unpaused opened closed added modified removed",
    "reservation": "made begun ended",
    "config": "reloaded",
}
EVENT_TYPES = tuple(f"{subject}.{what}" for subject, whats in _EVENTS.items() for what in whats.split())
DOMAIN = r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}"
# With no %, ! or quotes, by which a mail server could be asked to pass the mail on to another domain.
ADDRESS = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.+'-]{{0,63}}@{DOMAIN}")
_OF_A_USER = "user "


class Destination(NamedTuple):
    kind: Literal["mail", "webhook", "command"]
    # An address, a URL or a line of shell. For a user's mail it is empty, and each notice has its address.
    target: str
    timeout: float
    on: tuple[str, ...] = ()
    user: str | None = None

    @property
    def key(self) -> str:
        """Names it in the store. It holds no secret, and stays the same when the file's tables are reordered."""
        if self.user:
            return key_of_user(self.user)
        return blake2b(f"{self.kind} {self.target}".encode(), digest_size=8).hexdigest()

    @property
    def name(self) -> str:
        if self.kind == "mail":
            return f"mail of {self.user}" if self.user else f"mailto:{self.target}"
        return hide_urls(self.target)[:200]


def key_of_user(user: str) -> str:
    return _OF_A_USER + user


def matching_types(pattern: str) -> list[str]:
    return [type for type in EVENT_TYPES if fnmatchcase(type, pattern)]


def destinations_of(table: NotifyConfig) -> list[Destination]:
    if table.to is None:
        return [Destination("command", table.command or "", table.timeout, table.on)]
    scheme, _, rest = table.to.partition(":")
    if scheme.lower() == "mailto":
        return [Destination("mail", address.strip(), table.timeout, table.on) for address in rest.split(",")]
    return [Destination("webhook", table.to, table.timeout, table.on)]


class Destinations:
    def __init__(self, config: Config) -> None:
        self._mail = config.mail
        # Tables with the same destination make one, so that it gets an event once.
        self.of_site: dict[str, Destination] = {}
        for each in (each for table in config.notify for each in destinations_of(table)):
            earlier = self.of_site.get(each.key, each)
            self.of_site[each.key] = earlier._replace(on=tuple(dict.fromkeys(earlier.on + each.on)))
        self.keys_by_type: dict[str, list[str]] = {}
        for key, each in self.of_site.items():
            for type in {type for pattern in each.on for type in matching_types(pattern)}:
                self.keys_by_type.setdefault(type, []).append(key)

    def get(self, key: str) -> Destination | None:
        if self._mail and key.startswith(_OF_A_USER):
            return Destination("mail", "", self._mail.timeout, user=key.removeprefix(_OF_A_USER))
        return self.of_site.get(key)


def _in_domain(mail: MailConfig, name: str) -> str | None:
    address = name if "@" in name else f"{name}@{mail.domain}"
    local, _, domain = address.rpartition("@")
    is_ours = ADDRESS.fullmatch(address) and domain.lower() == (mail.domain or "").lower()
    return f"{local}@{mail.domain}" if is_ours else None


def address_of(mail: MailConfig, user: str) -> str | None:
    return mail.addresses.get(user) or _in_domain(mail, user)


def _chosen(mail: MailConfig, user: str, asked: str) -> str | None:
    own = address_of(mail, user)
    if own and asked.lower() in (own.lower(), user.lower(), f"{user}@{mail.domain}".lower()):
        return own
    return _in_domain(mail, asked)


def recipients(mail: MailConfig, job: JobRecord) -> list[str]:
    """The user's own address stands in for any that is not in the site's domain."""
    own = address_of(mail, job.user)
    chosen = [_chosen(mail, job.user, asked) or own for asked in job.mail_to] or [own]
    return list(dict.fromkeys(filter(None, chosen)))


def mail_warnings(mail: MailConfig | None, job: JobRecord) -> list[str]:
    """How the job's mail will differ from what was asked for."""
    if not job.notify:
        return ["no mail will come: --mail-to needs --notify"] if job.mail_to else []
    if mail is None:
        return ["no mail will come: the cluster's configuration has no [mail]"]
    own = address_of(mail, job.user)
    instead = f"; it goes to {own} instead" if own else ""
    warnings = [
        f"no mail goes to {quoted(asked)}, which is not an address at {mail.domain}{instead}"
        for asked in job.mail_to
        if not _chosen(mail, job.user, asked)
    ]
    if not recipients(mail, job):
        warnings.append(
            f"no mail will come: {quoted(job.user)} has no address; an admin can set one in mail.addresses"
        )
    return warnings
