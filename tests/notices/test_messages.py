"""When a message goes, what it says, and how it is handed over."""

import asyncio
import ssl
import subprocess
from datetime import UTC

import pytest
from aiosmtpd.smtp import AuthResult

from rmgr.core.state.config import CompiledConfig
from rmgr.master.configuration import load_text
from rmgr.master.notices import worker
from rmgr.master.notices.delivery import deliver
from rmgr.master.notices.pace import Pace
from rmgr.master.notices.processes import Process
from rmgr.master.notices.wording import chat_body, defused, last_lines, mail_body, title_of
from rmgr.model.notices import Destination
from rmgr.model.records import NoticeRecord
from tests.e2e.lab import eventually, is_alive


def sending_times(arrivals):
    pace, times, waiting = Pace(), [], []
    for tenth in range(80_000):
        now = tenth / 10
        waiting += [now] * (tenth in arrivals)
        if waiting and now >= pace.due(waiting[0], waiting[-1]):
            pace.sent(now)
            times.append(now)
            waiting = []
    return times


def test_a_single_notice_goes_soon_and_a_storm_as_one():
    assert sending_times({0, 6000}) == [2, 602]
    assert sending_times(range(201)) == [22]


def test_a_steady_trickle_is_slowed_to_one_message_in_two_minutes():
    times = sending_times({*range(0, 36_000, 50), 70_000})
    assert times[:6] == [2, 7, 12, 17, 22, 27] and times[6:9] == [122, 242, 362]
    assert times[-1] == 7002


def test_retries_back_off_to_five_minutes():
    pace, delays = Pace(), []
    for _ in range(10):
        pace.failed(100)
        delays.append(pace.due(0, 0) - 100)
    assert delays == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]


def test_a_digest_counts_all_and_keeps_the_rare_event_in_sight():
    storm = [NoticeRecord("", "job.done", 0, str(number)) for number in range(1000)]
    storm += [NoticeRecord("", "host.unavail", 0, "ws3"), NoticeRecord("", "job.done", 0, count=4000)]
    assert title_of("lab", storm) == "[lab] 5000 jobs done, 1 host unavail"
    for body in (chat_body(storm, UTC), mail_body(storm, UTC, {})):
        *lines, rest = body.splitlines()
        assert lines[-1].endswith("host ws3 unavail") and rest == f"and {5001 - len(lines)} more"
    assert len(chat_body(storm, UTC)) < 1800


def test_output_is_shown_as_a_terminal_would_leave_it():
    output = b"old\n\x1b[31mred\x1b[0m\r\n 1%\r 50%\r100%\n\xff\x07" + b"x" * 1000 + b"\n\n"
    red, bar, long = last_lines(output, 3)
    assert (red, bar, len(long)) == ("red", "100%", 300) and long.startswith("\ufffd\\x07xx")


def test_chat_gets_no_mention_or_link_from_a_user():
    text = defused("@everyone <!channel> <@U1> [a](http://x) ``` ut < 2")
    assert not any(markup in text for markup in ("@e", "<!", "<@", "](", "`")) and text.endswith("ut < 2")


def send(config, destination, **fields):
    notice = NoticeRecord("", "job.failed", 0, "7", user="ada", **fields)
    return asyncio.run(deliver(CompiledConfig(load_text(config).config), destination, [notice], {}))


def mail(config, address="ada@example.org", **fields):
    return send(config, Destination("mail", address, 40), **fields)


@pytest.mark.parametrize(
    "name", ["a\r\nBcc: eve@evil.example\r\n\r\n.\r\n", "=?utf-8?q?a=0ABcc:_eve?=", "größe\u2028"]
)
def test_a_jobs_name_stays_text_in_the_subject(smtp, name):
    assert mail(smtp.start().toml, name=name) is None
    [message] = smtp.messages
    shown = name.encode("unicode_escape").decode().replace("\\xf6\\xdf", "öß")
    assert message["Subject"] == f"[rmgr] job 7 ({shown}, ada) failed"
    assert "Bcc" not in message and message.recipients == ["ada@example.org"] and shown in message.text


def test_only_a_bad_address_is_given_up(smtp):
    smtp.refusals = {"a@x": "550 5.1.1 no such user", "b@x": "450 greylisted", "c@x": "550 5.7.1 not you"}
    failures = [
        mail(smtp.start().toml if address == "a@x" else smtp.toml, address) for address in smtp.refusals
    ]
    assert [failure.for_good for failure in failures] == [True, False, False]
    assert failures[0].why == "127.0.0.1 refused a@x: 550 5.1.1 no such user"


@pytest.fixture
def tls(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mail -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    return context, str(certificate)


def test_a_password_goes_only_over_verified_tls(smtp, tls, monkeypatch):
    logins = []

    def authenticate(server, session, envelope, mechanism, login):
        logins.append(login.password)
        return AuthResult(success=True)

    def attempt(login):
        order = {"url": f"smtp://{login}127.0.0.1:{smtp.port}", "sender": "a@x", "address": "b@x"}
        worker._send_mail(order | {"title": "t", "body": "b", "id": "1"})

    # As for a server on another machine.
    monkeypatch.setattr(worker, "is_loopback", lambda host: False)
    smtp.start(authenticator=authenticate, auth_require_tls=False)
    with pytest.raises(worker.Failure, match="offers no STARTTLS"):
        attempt("me:p%2Fw@")
    smtp.stop()
    smtp.start(authenticator=authenticate, tls_context=tls[0], require_starttls=True)
    with pytest.raises(worker.Failure, match="certificate verify failed"):
        attempt("me:p%2Fw@")
    attempt("")
    assert not logins
    monkeypatch.setenv("SSL_CERT_FILE", tls[1])
    attempt("me:p%2Fw@")
    assert logins == [b"p/w"] and len(smtp.messages) == 2


def test_smtps_is_verified(smtp, tls, monkeypatch):
    config = smtp.start(ssl_context=tls[0]).toml.replace("smtp:", "smtps:")
    assert "certificate verify failed" in mail(config).why
    monkeypatch.setenv("SSL_CERT_FILE", tls[1])
    assert mail(config) is None


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "field"), [("http", "text"), ("json", "message")])
def test_a_webhook_gets_the_text_and_a_failure_names_no_token(webhook, scheme, field):
    destination = Destination("webhook", f"{scheme}://{webhook.address}/SECRET", 40)
    assert send("", destination, name="@all") is None
    assert "job 7 (@\u200ball, ada) failed" in webhook.at("/SECRET")[0][field]
    webhook.status = 302 if scheme == "http" else 500
    refused = send("", destination)
    webhook.stop()
    unreached = send("", destination)
    assert str(webhook.status) in refused.why and "onnection" in unreached.why
    assert "SECRET" not in refused.why + unreached.why and not (refused.for_good or unreached.for_good)


def test_a_command_gets_users_text_only_as_data(tmp_path):
    command = f'cd {tmp_path}; cat > document; printf %s "$RMGR_NOTICE_TITLE" > title'
    assert send("", Destination("command", command, 40), name="$(touch x);\0'\"") is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["document", "title"]
    assert (tmp_path / "title").read_text() == "[rmgr] job 7 ($(touch x);\\x00'\", ada) failed"
    assert '"name": "$(touch x);\\u0000' in (tmp_path / "document").read_text()


def test_a_command_that_fails_says_why_and_one_that_hangs_is_killed_with_its_children(tmp_path):
    def run(command, timeout):
        return Process(("/bin/sh", "-c", command), b"x" * 2**20, timeout).run_here().why

    assert run("echo no way >&2; exit 3", 40) == "it exited with status 3: no way"
    assert run(f"sleep 100 & echo $! > {tmp_path}/pid; wait", 2) == "it did not finish within 2s"
    eventually(lambda: not is_alive(int((tmp_path / "pid").read_text())))
