"""Turns notices into one message, in the form that its destination takes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

import msgspec

from rmgr.core.state.config import CompiledConfig
from rmgr.master.notices.processes import Failure, Process
from rmgr.master.notices.wording import Excerpt, chat_body, defused, mail_body, one_line, title_of
from rmgr.master.notices.worker import Order, needs_apprise
from rmgr.model.clock import format_instant
from rmgr.model.config import Config
from rmgr.model.configvalues import wrong
from rmgr.model.notices import Destination, destinations_of
from rmgr.model.records import NoticeRecord
from rmgr.model.redaction import has_hidden_part

_CHECK_SECONDS = 60.0


def check_services(config: Config) -> None:
    """Only Apprise can say whether one of its URLs is valid. It sends nothing for that."""
    for number, table in enumerate(config.notify, 1):
        for each in destinations_of(table):
            if each.kind == "webhook" and needs_apprise(each.target) and not has_hidden_part(each.target):
                order = Order(do="check", url=each.target, timeout=_CHECK_SECONDS)
                if failure := Process.of_worker(order).run_here():
                    raise wrong(("notify", str(number), "to"), failure.why)


def _event(notice: NoticeRecord) -> dict[str, Any]:
    event = {
        name: getattr(notice, name) for name in ("type", "subject", "by", "text", "name", "user", "count")
    }
    return event | {"at": format_instant(notice.at)}


async def deliver(
    compiled: CompiledConfig,
    destination: Destination,
    notices: Sequence[NoticeRecord],
    outputs: Mapping[str, Sequence[Excerpt]],
) -> Failure | None:
    """Notices for a user must all have the same address."""
    mail, zone, cluster = compiled.config.mail, compiled.book.zone, compiled.cluster.name
    target = mail.url if destination.kind == "mail" and mail else destination.target
    if has_hidden_part(target):
        return Failure(
            "its URL has *** for a secret, which a backup leaves out; reload the configuration file"
        )
    title = title_of(cluster, notices)
    # A message that is sent again has the same one.
    id = blake2b(msgspec.msgpack.encode((destination.key, notices)), digest_size=16).hexdigest()
    order = Order(url=target, timeout=destination.timeout)
    if destination.kind == "mail":
        assert mail and mail.sender
        order |= Order(do="mail", title=title, body=mail_body(notices, zone, outputs), id=id)
        order |= Order(sender=mail.sender, address=notices[0].address or destination.target)
        return await Process.of_worker(order).run()
    title, text = defused(title), defused(chat_body(notices, zone))
    document = {
        "id": id,
        "cluster": cluster,
        "title": title,
        "text": text,
        "events": list(map(_event, notices)),
    }
    if destination.kind == "webhook":
        order |= Order(do="webhook", title=title, body=text, document=document)
        return await Process.of_worker(order).run()
    variables = {"RMGR_NOTICE_TITLE": one_line(title), "RMGR_NOTICE_TEXT": text}
    stdin = json.dumps(document).encode() + b"\n"
    return await Process(("/bin/sh", "-c", target), stdin, destination.timeout, variables).run()
