import datetime
import ipaddress
import os
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st

from rmgr.client.discovery import discover
from rmgr.client.messages import EventFeed, Reply, path_of
from rmgr.client.transport import Connection
from rmgr.model.errors import Refusal
from tests.client.scripted import DROP, Raw, event_stream, page, problem, raw


def refusal_of(action, *args, **kwargs):
    with pytest.raises(Refusal) as caught:
        action(*args, **kwargs)
    return caught.value


def imply(monkeypatch, *directories):
    monkeypatch.setattr("rmgr.client.discovery.implied_dirs", lambda: list(directories))
    monkeypatch.setattr("rmgr.client.discovery.personal_dir", lambda: directories[-1])


def test_requests_share_a_socket_and_listings_are_paged(master):
    master.on("GET /v1/hosts", page([1, 2], "c"), page([3]))
    assert list(Connection().items("/v1/hosts", where="a && b == 'é+'", hosts=["a", "b"], sort=None)) == [
        1,
        2,
        3,
    ]
    assert master.seen[1].query == {"where": "a && b == 'é+'", "hosts": "a,b", "cursor": "c"}
    assert len(master.connections) == 1


def test_a_name_stays_one_segment():
    assert path_of("hosts", "a/../b?x\r\n") == "/v1/hosts/a%2F..%2Fb%3Fx%0D%0A"
    assert refusal_of(path_of, "hosts", "..").code == "invalid"


def test_a_directory_may_be_longer_than_a_socket_address(serve, tmp_path):
    server = serve(tmp_path / ("d" * 150))
    server.on("GET /x", {"ok": 1})
    assert Connection(discover(directory=server.directory)).get("/x") == {"ok": 1}


def test_a_broken_change_is_repeated_with_its_key_and_the_next_has_another(master):
    master.on("POST /x", DROP, problem("no_master"), problem("store_unavailable"), {})
    connection = Connection()
    connection.post("/x", {"a": 1})
    connection.post("/x", {"a": 1})
    keys = [seen.headers["Idempotency-Key"] for seen in master.seen]
    assert len(keys) == 5 and len(set(keys[:4])) == 1 and keys[4] != keys[0]


def test_a_tunnel_that_hangs_up_while_its_master_restarts_is_retried(serve, monkeypatch):
    monkeypatch.setattr("rmgr.client.transport._HANDSHAKE_SECONDS", 0.05)
    tunnel = serve()
    tunnel.on("POST /x", *[DROP] * 5, {"ok": 1})
    assert Connection(discover(tunnel.url)).post("/x") == {"ok": 1}


def test_retries_are_bounded(master):
    master.on("POST /x", DROP)
    assert refusal_of(Connection(retry_seconds=0.05).post, "/x").code == "no_master"
    assert len(master.seen) > 1


@pytest.mark.parametrize("answer", [problem("no_master"), problem("not_leader"), Raw(b"SSH-2.0-x\r\n")])
def test_no_master_at_the_start_fails_at_once(master, answer):
    master.on("GET /x", answer, {})
    assert refusal_of(Connection().get, "/x").code == "no_master"
    assert len(master.seen) == 1


def test_a_refusal_is_raised_and_not_retried(master):
    master.on("POST /x", problem("forbidden", "not yours"))
    refusal = refusal_of(Connection().post, "/x")
    assert (refusal.code, refusal.message, len(master.seen)) == ("forbidden", "not yours", 1)


def test_a_restart_between_requests_goes_unnoticed(master, serve, tmp_path):
    master.on("GET /x", {"epoch": 1})
    connection = Connection(retry_seconds=0)
    connection.get("/x")
    master.stop()
    os.unlink(tmp_path / "master/rmgr.sock")
    serve(tmp_path / "master").on("GET /x", {"epoch": 2})
    assert connection.get("/x") == {"epoch": 2}


def test_the_next_master_is_tried_and_then_preferred(serve, monkeypatch):
    standby, leader = serve(), serve()
    standby.on("GET /x", problem("not_leader"))
    leader.on("GET /x", {"ok": 1})
    monkeypatch.setenv("RMGR_URL", f"{standby.url}/, {leader.url}")
    monkeypatch.setenv("RMGR_TOKEN", "secret\n")
    connection = Connection()
    assert connection.get("/x") == connection.get("/x") == {"ok": 1}
    assert len(standby.seen) == 1
    assert leader.seen[0].headers["Authorization"] == "Bearer secret"


def test_the_environments_token_is_only_for_its_url(master, monkeypatch):
    monkeypatch.setenv("RMGR_TOKEN", "secret")
    master.on("GET /x", {})
    Connection().get("/x")
    assert "Authorization" not in master.seen[0].headers


def test_a_stale_socket_is_passed_over(serve, tmp_path, monkeypatch):
    stale, own = serve(tmp_path / "stale"), serve(tmp_path / "own")
    stale.stop()
    own.on("GET /x", {"ok": 1})
    imply(monkeypatch, str(tmp_path / "absent"), stale.directory, own.directory)
    assert Connection().get("/x") == {"ok": 1}


def test_a_request_never_moves_on_to_another_cluster(serve, tmp_path, monkeypatch):
    agent, own = serve(tmp_path / "agent"), serve(tmp_path / "own")
    agent.on("POST /x", problem("no_master"))
    imply(monkeypatch, agent.directory, own.directory)
    assert refusal_of(Connection().post, "/x").code == "no_master"
    assert not own.connections


@pytest.mark.parametrize("host", ["head.invalid", "127.0.0.1.invalid", "localhost.invalid", "127.0.0.999"])
def test_a_token_is_not_for_plain_http_off_loopback(serve, host):
    assert "never sent" in refusal_of(discover, f"http://{host}:7460", "secret").message


@pytest.mark.parametrize(
    "url", ["head:7460", "ftp://a", "http://a:99999", "http://u:p@a", "http://a/v1", ","]
)
def test_a_bad_url_is_refused(serve, url):
    assert "not a master's URL" in refusal_of(discover, url).message


def test_tls_trusts_only_the_named_ca(serve, tmp_path):
    def certify(path):
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
        name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
        address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        certificate = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
        path.write_bytes(certificate + key.private_bytes(pem, form, serialization.NoEncryption()))
        return str(path)

    ours, other = certify(tmp_path / "ours.pem"), certify(tmp_path / "other.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ours)
    server = serve(tls=context)
    server.on("GET /x", {"ok": 1})
    assert "RMGR_CA" in refusal_of(Connection(discover(server.url, "secret", other)).get, "/x").message
    assert not server.seen
    connection = Connection(discover(server.url, "secret", ours))
    assert connection.get("/x") == connection.get("/x") == {"ok": 1}
    assert len(server.connections) == 1
    assert "cannot read" in refusal_of(discover, server.url, ca=str(tmp_path / "absent")).message


def test_a_page_that_is_not_rmgrs_is_refused(master):
    master.on("GET /x", raw(b"<html>"))
    assert "not an rmgr master's" in refusal_of(Connection().get, "/x").message


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 200))
def test_events_read_the_same_however_their_bytes_are_cut(step):
    data, reply, feed, events = event_stream("1", "2").data, Reply(), EventFeed(None, True), []
    for start in range(0, len(data), step):
        reply.feed(data[start : start + step])
        events += feed.feed(reply.take_body())
    assert reply.complete and len(events) == 2 and feed.reopen().query["after"] == "2"
