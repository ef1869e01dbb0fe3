"""The process that hands one message to a mail server or a webhook.

It reads an `Order` as JSON, so that no secret is in its arguments. It exits with 0, or says why not on stderr.
A process can be killed whatever it waits for, and it keeps Apprise out of the master's memory.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import signal
import sys
from typing import Any, Literal, TypedDict
from urllib.parse import unquote, urlsplit

from rmgr.model.addresses import is_loopback

# The exit status that says that another try would fare no better.
REJECTED = os.EX_DATAERR
# Services whose own https:// URLs take a body of their own, which Apprise knows.
_SERVICES = (
    "hooks.slack.com",
    "discord.com",
    "discordapp.com",
    "chat.googleapis.com",
    "ntfy.sh",
    "logic.azure.com",
    "api.powerplatform.com",
)


class Order(TypedDict, total=False):
    do: Literal["mail", "webhook", "check"]
    url: str
    timeout: float
    title: str
    body: str
    # Of mail.
    sender: str
    address: str
    id: str
    # What a plain webhook is sent.
    document: dict[str, Any]


class Failure(Exception):
    def __init__(self, why: str, for_good: bool = False) -> None:
        super().__init__(why)
        self.for_good = for_good


def needs_apprise(url: str) -> bool:
    if not url.lower().startswith(("http:", "https:")):
        return True
    return f".{urlsplit(url).hostname}".endswith(tuple(f".{service}" for service in _SERVICES))


def _compose(order: Order) -> tuple[str, bytes]:
    from email import charset, utils
    from email.header import Header
    from email.message import Message

    # Not EmailMessage, which would decode an encoded word in a job's name, line breaks and all.
    message, utf8 = Message(), charset.Charset("utf-8")
    utf8.body_encoding = charset.QP
    title, (name, sender) = order["title"], utils.parseaddr(order["sender"])
    is_plain = title.isascii() and "=?" not in title
    message["Subject"] = title if is_plain else Header(title, utf8, header_name="Subject").encode()
    message["From"] = utils.formataddr((name, sender))
    message["To"] = order["address"]
    message["Date"] = utils.formatdate(localtime=True)
    message["Message-ID"] = f"<{order['id']}@{sender.rpartition('@')[2]}>"
    # So that no out-of-office reply comes back.
    message["Auto-Submitted"] = "auto-generated"
    message.set_payload(order["body"], utf8)
    return sender, message.as_bytes().replace(b"\n", b"\r\n")


def _send_mail(order: Order) -> None:
    import smtplib
    import ssl

    url = urlsplit(order["url"])
    host, is_tls = url.hostname or "", url.scheme == "smtps"
    sender, message = _compose(order)
    try:
        if is_tls:
            server: smtplib.SMTP = smtplib.SMTP_SSL(
                host, url.port or 465, context=ssl.create_default_context()
            )
        else:
            server = smtplib.SMTP(host, url.port or 25)
        server.ehlo_or_helo_if_needed()
        if not is_tls and server.has_extn("starttls"):
            # With no password at stake it is as between mail servers: unverified TLS is better than none.
            context = ssl.create_default_context()
            if not url.username or is_loopback(host):
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            server.starttls(context=context)
        elif url.username and not is_tls and not is_loopback(host):
            raise Failure(f"{host} offers no STARTTLS, so it is not given the password")
        if url.username:
            server.login(unquote(url.username), unquote(url.password or ""))
        server.sendmail(sender, [order["address"]], message)
    except smtplib.SMTPRecipientsRefused as error:
        code, words = error.recipients[order["address"]]
        # 5.7.x, or a refusal to relay, is about the master's setup, which an admin can mend.
        is_bad_address = (
            code in (501, 550, 551, 553) and b"5.7." not in words and b"relay" not in words.lower()
        )
        raise Failure(f"{host} refused {order['address']}: {code} {_text(words)}", is_bad_address) from None
    except smtplib.SMTPResponseException as error:
        is_bad_message = isinstance(error, smtplib.SMTPDataError) and error.smtp_code >= 500
        raise Failure(
            f"{host} answered {error.smtp_code} {_text(error.smtp_error)}", is_bad_message
        ) from None
    except OSError as error:
        raise Failure(f"{host}: {error.strerror or error}") from None
    # It has been accepted, so a server that hangs from here on is no failure.
    with contextlib.suppress(OSError):
        server.putcmd("quit")


def _text(words: bytes | str) -> str:
    return words if isinstance(words, str) else words.decode(errors="replace")


def _post(order: Order) -> None:
    import requests

    host = urlsplit(order["url"]).hostname
    try:
        reply = requests.post(order["url"], json=order["document"], allow_redirects=False, stream=True)
    except requests.RequestException as error:
        # Its own words repeat the URL.
        cause: BaseException = error
        while deeper := cause.__cause__ or cause.__context__:
            cause = deeper
        raise Failure(f"{host}: {getattr(cause, 'strerror', None) or type(cause).__name__}") from None
    if not 200 <= reply.status_code < 300:
        raise Failure(f"{host} answered {reply.status_code} {reply.reason}", reply.status_code == 413)


def _use_apprise(order: Order) -> None:
    import apprise

    said: list[str] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            said.append(record.getMessage())

    logging.getLogger("apprise").addHandler(Listener(logging.WARNING))
    if (service := apprise.Apprise.instantiate(order["url"])) is None:
        raise Failure("Apprise knows no such service, or a part of its URL is missing or wrong")
    if order["do"] != "check":
        services = apprise.Apprise(service)
        if not services.notify(order["body"], order["title"], body_format=apprise.NotifyFormat.TEXT):
            raise Failure(_without(order["url"], said[0]) if said else "Apprise could not send it")


def _without(url: str, text: str) -> str:
    """Any longer piece of the URL may be a token."""
    import re

    for piece in sorted(
        re.split("[/:@?&=]", f"{url}/{unquote(url)}".partition("://")[2]), key=len, reverse=True
    ):
        text = text.replace(piece, "***") if len(piece) > 5 else text
    return text


def main() -> int:
    order: Order = json.load(sys.stdin)
    # The master kills it sooner, unless the master has been killed itself.
    signal.alarm(math.ceil(order["timeout"]) + 5)
    try:
        if order["do"] == "mail":
            _send_mail(order)
        else:
            (_use_apprise if needs_apprise(order["url"]) else _post)(order)
    except Failure as failure:
        print(failure, file=sys.stderr)
        return REJECTED if failure.for_good else 1
    except Exception as error:
        print(_without(order["url"], f"{type(error).__name__}: {error}"), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
