"""Checks of the way to the masters: TCP, UDP, clocks, versions and the join token."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
import time
from collections.abc import Iterator
from typing import NamedTuple

from rmgr import __version__
from rmgr.model.addresses import is_loopback, split_address
from rmgr.model.errors import Refusal
from rmgr.wire import messages as wire
from rmgr.wire.framing import frames
from rmgr.wire.jointoken import JoinToken
from rmgr_agent import joining
from rmgr_agent.doctor.findings import Finding

_DATAGRAMS, _DATAGRAM_SECONDS = 6, 0.5
_TOLERATED_SKEW_SECONDS = 2.0


class Visit(NamedTuple):
    address: str
    answer: wire.Checked
    # The least by which this host's clock must be ahead of the master's; negative for behind.
    skew: float
    udp_arrives: bool


async def check_masters(addresses: tuple[str, ...], trust: str | JoinToken) -> list[Finding]:
    """`trust` is the cluster's CA, or a token that names it."""
    outcomes = await asyncio.gather(*(_visit(address, trust) for address in addresses))
    visits = [each for each in outcomes if isinstance(each, Visit)]
    leader = next((visit for visit in visits if visit.answer.not_serving is None), None)
    findings = [each for each in outcomes if isinstance(each, Finding)]
    for visit in visits:
        findings += _of_the_way(visit, has_leader=leader is not None)
    if leader:
        for finding in findings:
            if finding.level == "error":
                finding.level = "warning"
    if visits:
        findings += _of_the_master(leader or visits[0])
    return findings


async def _visit(address: str, trust: str | JoinToken) -> Visit | Finding:
    try:
        ca = trust if isinstance(trust, str) else await joining.fetch_ca(address, trust)
        asked_at = time.time()
        answer, reader, writer = await joining.greet(
            address, ca, wire.Check(None if isinstance(trust, str) else trust.secret)
        )
    except (*joining.CONNECTION_ERRORS, Refusal) as error:
        return _out_of_reach(address, error)
    try:
        if not isinstance(answer, wire.Checked):
            return _out_of_reach(address, EOFError())
        # The master read its clock at some time between our two readings.
        skew = max(asked_at - answer.wall, 0.0) + min(time.time() - answer.wall, 0.0)
        return Visit(address, answer, skew, await _udp_arrives(answer.nonce, reader, writer))
    finally:
        writer.transport.abort()


async def _udp_arrives(nonce: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
    connection, expected = writer.get_extra_info("socket"), frames([wire.DatagramsArrive()])
    with (
        contextlib.suppress(OSError, EOFError),
        socket.socket(connection.family, socket.SOCK_DGRAM) as channel,
    ):
        for _ in range(_DATAGRAMS):
            channel.sendto(nonce, writer.get_extra_info("peername"))
            with contextlib.suppress(TimeoutError):
                return (
                    await asyncio.wait_for(reader.readexactly(len(expected)), _DATAGRAM_SECONDS) == expected
                )
    return False


def _out_of_reach(address: str, error: Exception) -> Finding:
    host, port = split_address(address)
    cause = str(error)
    mend = f"start the master (systemctl start rmgr-master), and let TCP port {port} through to it"
    if isinstance(error, socket.gaierror):
        cause = f"the name {host} is not known here"
        mend = (
            "add it to DNS or /etc/hosts, or give the master --advertise with an address that hosts can use"
        )
    elif isinstance(error, Refusal) or getattr(error, "verify_code", None) not in (None, 9, 10):
        cause, mend = "it belongs to another cluster", "join again, with a token from that master"
    elif isinstance(error, ssl.SSLCertVerificationError):
        # OpenSSL's codes for a certificate that is not yet, or no longer, valid.
        cause, mend = (
            "by this host's clock its certificate is not valid",
            "set the clock: timedatectl set-ntp true",
        )
    elif isinstance(error, EOFError | ssl.SSLError):
        cause, mend = "it does not answer as an rmgr master does", "check the address, and upgrade the master"
    elif isinstance(error, OSError):
        cause = os.strerror(error.errno) if error.errno else cause or "no answer"
        if is_loopback(host):
            mend = "start the master; if it is on another machine, it must --listen on more than loopback"
    return Finding("tcp", "error", f"cannot reach the master at {address}: {cause}", mend)


def _of_the_way(visit: Visit, has_leader: bool) -> Iterator[Finding]:
    address, trouble = visit.address, visit.answer.not_serving
    if trouble and not has_leader:
        yield Finding(
            "tcp", "error", f"{address} answers, but {trouble}", "there, see journalctl -u rmgr-master"
        )
    else:
        yield Finding("tcp", "ok", f"the {'standby' if trouble else 'master'} at {address} answers")
    if visit.udp_arrives:
        yield Finding("udp", "ok", f"datagrams reach {address}")
    else:
        yield Finding(
            "udp",
            "warning",
            f"no datagram reached {address}, so load goes by TCP, which costs the master more",
            f"let UDP port {split_address(address)[1]} through to the master",
        )


def _of_the_master(visit: Visit) -> Iterator[Finding]:
    answer = visit.answer
    if abs(visit.skew) <= _TOLERATED_SKEW_SECONDS:
        yield Finding("clock", "ok", f"within {_TOLERATED_SKEW_SECONDS:g} s of the master's")
    else:
        yield Finding(
            "clock",
            "warning",
            f"{abs(visit.skew):.0f} s {'ahead of' if visit.skew > 0 else 'behind'} the master's, "
            "which moves windows and timed locks while this host is cut off",
            "on both machines: timedatectl set-ntp true",
        )
    versions = f"rmgr is {__version__} here and {answer.version} on the master"
    upgrade = "upgrade the older one: run deploy/install there again"
    if not max(answer.oldest_wire_version, answer.wire_version) <= wire.WIRE_VERSION or (
        answer.wire_version < wire.OLDEST_WIRE_VERSION
    ):
        yield Finding("version", "error", f"{versions}, and their wire formats do not match", upgrade)
    elif answer.version != __version__:
        yield Finding("version", "warning", versions, upgrade)
    else:
        yield Finding("version", "ok", f"rmgr {__version__}, as on the master")
    if answer.token_is_good:
        yield Finding("token", "ok", "the master knows the join token")
    elif answer.token_is_good is False:
        yield Finding(
            "token",
            "error",
            "the join token has expired, been revoked or been used",
            "get another: rmgr join-token",
        )
