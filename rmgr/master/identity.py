"""The cluster's certificate authority, and the certificates that a master makes from it."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import ssl
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from msgspec import Struct

from rmgr.system.sockets import MASTER_TLS_NAME

# Hosts whose clocks are well off can still connect.
_BACKDATED = timedelta(days=300)
_CA_LIFETIME = timedelta(days=365 * 50)
# With the backdating, under the 398 days that browsers allow. A master makes a new one every day.
_LIFETIME = timedelta(days=90)


class Authority(Struct, frozen=True):
    certificate: str
    key: str

    def __repr__(self) -> str:
        return "Authority(...)"


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _BACKDATED)
        .not_valid_after(now + (_CA_LIFETIME if ca else _LIFETIME))
        .add_extension(x509.BasicConstraints(ca, 0 if ca else None), critical=True)
        .add_extension(x509.KeyUsage(True, False, False, False, False, ca, ca, False, False), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def new_authority() -> Authority:
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"rmgr cluster {os.urandom(4).hex()}")
    certificate = _builder(name, name, key, ca=True).sign(key, hashes.SHA256())
    return Authority(certificate.public_bytes(serialization.Encoding.PEM).decode(), _key_pem(key).decode())


def _issuer(authority: Authority) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    key = serialization.load_pem_private_key(authority.key.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return x509.load_pem_x509_certificate(authority.certificate.encode()), key


def limited_certificate(authority: Authority, scopes: Iterable[str]) -> str:
    """Of the same CA, but good only for these names and networks."""
    first, key = _issuer(authority)
    permitted = [
        x509.IPAddress(ipaddress.ip_network(scope)) if "/" in scope else x509.DNSName(scope)
        for scope in sorted(scopes)
    ]
    certificate = (
        _builder(first.subject, first.subject, key, ca=True)
        .add_extension(x509.NameConstraints(permitted, None), critical=True)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


@contextlib.contextmanager
def _path_to(data: bytes) -> Iterator[str]:
    """The ssl module loads keys only from a path, and these need never touch a disk."""
    reading, writing = os.pipe()
    try:
        with open(writing, "wb") as pipe:
            if len(data) > fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ):
                fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, len(data))
            pipe.write(data)
        yield f"/proc/self/fd/{reading}"
    finally:
        os.close(reading)


def _alternative_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def server_context(authority: Authority, names: Iterable[str]) -> ssl.SSLContext:
    issuer, issuer_key = _issuer(authority)
    key = ec.generate_private_key(ec.SECP256R1())
    known_as = [
        _alternative_name(name) for name in dict.fromkeys((MASTER_TLS_NAME, *names)) if name.isascii()
    ]
    certificate = (
        _builder(_name("rmgr master"), issuer.subject, key, ca=False)
        .add_extension(x509.SubjectAlternativeName(known_as), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False
        )
        .sign(issuer_key, hashes.SHA256())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.num_tickets = 0
    with (
        _path_to(certificate.public_bytes(serialization.Encoding.PEM)) as chain,
        _path_to(_key_pem(key)) as secret,
    ):
        context.load_cert_chain(chain, secret)
    return context
