"""The names under which a master is found, its certificates for them, and the `ca.pem` that vouches for those alone.

Agents pin the CA's first certificate. `ca.pem` is another for the same key, limited to the masters' names, so that
a browser which trusts it trusts no other site for that. A name that is new makes a new edition of it, which is
kept in the store. A client refuses a certificate with any name that its edition lacks, so each is shown only
the names that are as old as the one that it asks for.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable

import psutil
from msgspec import Struct

from rmgr.master.identity import Authority, limited_certificate, server_context
from rmgr.model.errors import Refusal
from rmgr.store.store import Store
from rmgr.system.daemon import write_durably
from rmgr.system.sockets import MASTER_TLS_NAME

_ALWAYS = (MASTER_TLS_NAME, "localhost", "127.0.0.1", "::1")
# No public site is in these, and a master's address in them may change without a new edition.
_PRIVATE = [
    ipaddress.ip_network(network)
    for network in ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1/128", "fc00::/7")
]
_RENEW_SECONDS = 86400.0
_RESOLVE_SECONDS = 3.0


class Edition(Struct, frozen=True):
    # Names and networks, with those of all earlier editions.
    scopes: frozenset[str]
    certificate: str


def _plain(name: str) -> str:
    name = name.partition("%")[0].rstrip(".").lower()
    return name.removeprefix("::ffff:") if "." in name else name


def _scope(name: str) -> str:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name
    # The second half of an IPv6 address may change every day.
    own = ipaddress.ip_network((address, 32 if address.version == 4 else 64), strict=False)
    return str(next((network for network in _PRIVATE if address in network), own))


def own_addresses() -> list[str]:
    return [
        each.address
        for addresses in psutil.net_if_addrs().values()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6) and not each.address.startswith("fe80:")
    ]


async def full_names() -> list[str]:
    """This machine's, as far as the resolver tells them in time."""
    loop, machine, names = asyncio.get_running_loop(), socket.gethostname(), []
    with contextlib.suppress(OSError, UnicodeError):
        async with asyncio.timeout(_RESOLVE_SECONDS):
            names.append((await loop.getaddrinfo(machine, None, flags=socket.AI_CANONNAME))[0][3])
            names.append(await asyncio.to_thread(socket.getfqdn))
    return names


def read_editions(
    store: Store, authority: Authority, known: list[Edition], names: Iterable[str]
) -> list[Edition]:
    """All that there are, after adding one if the last lacks any of these names."""
    editions, wanted = list(known), frozenset([*map(_scope, names), *map(str, _PRIVATE)])
    while True:
        key, covered = f"ca-edition-{len(editions)}", editions[-1].scopes if editions else frozenset()
        if edition := store.meta(key, Edition):
            editions.append(edition)
        elif wanted <= covered:
            return editions
        else:
            scopes = covered | wanted
            editions.append(store.meta_or_set(key, Edition(scopes, limited_certificate(authority, scopes))))


class Certificates:
    def __init__(
        self,
        authority: Authority,
        ca_path: str,
        read: Callable[[list[Edition], list[str]], Awaitable[list[Edition]]],
    ) -> None:
        self._authority = authority
        self._ca_path = ca_path
        self._read = read
        self._editions: list[Edition] = []
        # Each name, and the first edition that has it.
        self._names: dict[str, int] = {}
        self._forwarded = 0
        self._contexts: dict[int, ssl.SSLContext] = {}
        self._issued_at = 0.0

    async def update(self, names: Iterable[str], advertised: str) -> None:
        """`advertised` may be an address that is forwarded to this machine."""
        found = [name for name in map(_plain, names) if name and name.isascii()]
        outside = [name for name in [_plain(advertised)] if name not in found and name.isascii()]
        # A name stays while the resolver is away. An address goes with its interface.
        kept = [name for name in self._names if _scope(name) == name]
        wanted = list(dict.fromkeys([*_ALWAYS, *outside, *found, *kept]))
        editions = self._editions = await self._read(self._editions, wanted)
        numbers = {name: [_scope(name) in each.scopes for each in editions].index(True) for name in wanted}
        if numbers != self._names:
            self._names, self._contexts = numbers, {}
        self._forwarded = max([0, *(numbers[name] for name in outside if _scope(name) != name)])
        self._write_ca_file(editions[-1].certificate.encode())

    def _write_ca_file(self, certificate: bytes) -> None:
        with contextlib.suppress(OSError), open(self._ca_path, "rb") as file:
            if file.read() == certificate:
                return
        try:
            write_durably(self._ca_path, certificate, 0o644)
        except OSError as error:
            raise Refusal("conflict", f"cannot write {self._ca_path}: {error.strerror}") from None

    def context(self, local_address: str) -> ssl.SSLContext:
        """For a connection to that address. A client that connects by name says which in its handshake."""
        return self._context(max(self._names.get(_plain(local_address), 0), self._forwarded))

    def _context(self, edition: int) -> ssl.SSLContext:
        if abs(time.time() - self._issued_at) > _RENEW_SECONDS:
            self._contexts, self._issued_at = {}, time.time()
        if edition not in self._contexts:
            names = [name for name, first in self._names.items() if first <= edition]
            context = self._contexts[edition] = server_context(self._authority, names)
            context.sni_callback = self._choose
        return self._contexts[edition]

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        if name and (edition := self._names.get(_plain(name))) is not None:
            connection.context = self._context(edition)
