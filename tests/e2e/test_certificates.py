"""What a master's certificate names, how long it lasts, and what `ca.pem` vouches for."""

import contextlib
import shutil
import socket
import ssl
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from rmgr.master.certificates import Certificates, read_editions
from rmgr.master.identity import Authority, new_authority, server_context
from rmgr.store.sqlite import Sqlite
from rmgr.store.store import Store
from tests.e2e.lab import BIN, ROOT, eventually


def handshake(server, ca, name):
    """In memory. Gives the certificate that a strict client has accepted."""
    context = ssl.create_default_context(cadata=ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = context.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, server_side=True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return x509.load_der_x509_certificate(ends[0].getpeercert(binary_form=True))


@pytest.fixture
def certificates(tmp_path):
    authority = new_authority()
    with contextlib.closing(Store(Sqlite(str(tmp_path / "state.db")))) as store:

        async def read(known, names):
            return read_editions(store, authority, known, names)

        yield Certificates(authority, str(tmp_path / "ca.pem"), read)


def test_the_master_is_known_by_its_full_name_and_its_addresses(network):
    lab = network.start(hosts=("a",))
    lab.master.stop()
    (lab.root / "hosts").write_text("127.0.0.1 localhost\n10.77.0.1 master.lab.example master\n")
    network.run("master", "ip address add 203.0.113.9/32 dev lo")
    lab.master.start("--listen", f"0.0.0.0:{lab.port}")
    env = lab.env | {"RMGR_TOKEN": lab.token("ada"), "RMGR_CA": str(lab.master.directory / "ca.pem")}
    for name in ("master", "master.lab.example", "10.77.0.1", "203.0.113.9", "localhost"):
        command = [*network.prefix("master"), BIN / "rmgr", "hosts"]
        subprocess.run(command, env=env | {"RMGR_URL": f"https://{name}:{lab.port}"}, check=True)
    lab.until_host("a", "ok")


def test_the_ca_file_vouches_for_no_other_site(lab):
    lab.start(hosts=(), listen="0.0.0.0", advertise='"head.lab.example"')
    lab.master.stop()
    with contextlib.closing(Store(Sqlite(str(lab.master.directory / "state.db")))) as store:
        authority = store.meta("authority", Authority)
    ca = (lab.master.directory / "ca.pem").read_text()
    assert handshake(server_context(authority, ["head.lab.example"]), ca, "head.lab.example")
    for site in ("bank.example", "mail.lab.example", "198.51.100.7", "2001:db8::1"):
        with pytest.raises(ssl.SSLCertVerificationError, match="permitted subtree violation"):
            handshake(server_context(authority, [site]), ca, site)


async def test_a_certificate_is_short_lived_and_renewed(certificates, tmp_path, monkeypatch):
    await certificates.update(["head"], "head")
    ca = (tmp_path / "ca.pem").read_text()
    first = handshake(certificates.context("127.0.0.1"), ca, "head")
    assert first.not_valid_after_utc - first.not_valid_before_utc < timedelta(days=398)
    assert first.not_valid_after_utc > datetime.now(UTC) + timedelta(days=30)
    assert handshake(certificates.context("127.0.0.1"), ca, "head") == first
    later = time.time() + 2 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert handshake(certificates.context("127.0.0.1"), ca, "head") != first


async def test_a_new_name_or_address_breaks_no_older_copy_of_the_ca_file(certificates, tmp_path):
    await certificates.update(["head", "203.0.113.9"], "head")
    old = (tmp_path / "ca.pem").read_text()
    await certificates.update(["head", "203.0.113.9", "198.51.100.7", "192.168.3.4"], "batch.example")
    new = (tmp_path / "ca.pem").read_text()
    for ca in (old, new):
        assert handshake(certificates.context("198.51.100.7"), ca, "head")
        for address in ("203.0.113.9", "192.168.3.4"):
            assert handshake(certificates.context(address), ca, address)
    assert handshake(certificates.context("203.0.113.9"), new, "batch.example")
    assert handshake(certificates.context("198.51.100.7"), new, "198.51.100.7")


def test_commands_reach_a_name_that_is_newer_than_their_ca_file(network):
    lab = network.start(hosts=())
    old = shutil.copy(lab.master.directory / "ca.pem", lab.root / "old.pem")
    lab.master.stop()
    (lab.root / "hosts").write_text("10.77.0.1 master\n10.77.0.1 batch.example\n")
    lab.master.start("--advertise", "batch.example")
    env = {
        "RMGR_TOKEN": lab.token("ada"),
        "RMGR_CA": str(old),
        "RMGR_URL": f"https://batch.example:{lab.port}",
    }
    subprocess.run([*network.prefix("master"), BIN / "rmgr", "hosts"], env=lab.env | env, check=True)


def test_the_ca_file_of_the_last_release_still_works(lab):
    directory = lab.root / "master"
    directory.mkdir()
    shutil.copy(ROOT / "tests/samples/store-2.db", directory / "state.db")
    with contextlib.closing(Store(Sqlite(str(directory / "state.db")))) as store:
        released = store.meta_or_set("authority", new_authority()).certificate
    (directory / "ca.pem").write_text(released)
    lab.start(hosts=("new",), listen="0.0.0.0", advertise='"127.0.0.1"')
    eventually(lambda: (directory / "ca.pem").read_text() != released)
    context = ssl.create_default_context(cadata=released)
    with socket.create_connection(("127.0.0.1", lab.port)) as link:
        context.wrap_socket(link, server_hostname="localhost").close()
