"""The `rmgr-agent` command."""

from __future__ import annotations

import argparse
import asyncio
import ctypes
import logging
import os
import signal
import socket
import sys

import uvloop

from rmgr import __version__
from rmgr.model.addresses import split_address
from rmgr.model.errors import Refusal, invalid
from rmgr.model.hostnames import check_host_name
from rmgr.system import daemon
from rmgr.wire.jointoken import decode_join_token
from rmgr_agent.agent import Agent
from rmgr_agent.joining import Identity
from rmgr_agent.keeper import main as keeper_main
from rmgr_agent.membership import Options, identity_file

_SET_PARENT_DEATH_SIGNAL = 1
log = logging.getLogger(__name__)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rmgr-agent",
        description="Report this host's load to the master, and run its jobs. Stopping the agent leaves them running.",
        epilog='example: rmgr-agent --dir /var/lib/rmgr-agent --join "$TOKEN"',
    )
    add = parser.add_argument
    add("--dir", required=True, type=os.path.abspath, metavar="D", help="its key, its spool and its socket")
    add("--name", help="default: the name that it joined with, or this machine's")
    add("--join", metavar="TOKEN", help="from rmgr join-token; needed once. RMGR_JOIN keeps it out of ps")
    add(
        "--master",
        action="append",
        default=[],
        metavar="ADDR:PORT",
        help="a master's port for agents, if it has moved",
    )
    add(
        "--cgroup",
        default="auto",
        metavar="auto|off|PATH",
        help="below which to make the jobs' cgroups (default: its own)",
    )
    add(
        "--keeper",
        choices=("start", "external", "only"),
        default="start",
        help="external: wait for a keeper (the jobs' parent) that is a service of its own; only: be that service",
    )
    add("--with-parent", type=int, help=argparse.SUPPRESS)
    add("--version", action="version", version=f"rmgr-agent {__version__}")
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.cgroup not in ("auto", "off") and not os.path.isfile(
        os.path.join(arguments.cgroup, "cgroup.controllers")
    ):
        parser.error(
            f"--cgroup takes auto, off or the directory of a version 2 cgroup, not {arguments.cgroup!r}"
        )
    try:
        return _start(arguments)
    except Refusal as refusal:
        print(f"rmgr-agent: {refusal.message}", file=sys.stderr)
        return 1


def _start(arguments: argparse.Namespace) -> int:
    directory = arguments.dir
    cgroup = arguments.cgroup if arguments.cgroup in ("auto", "off") else os.path.abspath(arguments.cgroup)
    if arguments.keeper == "only":
        os.makedirs(directory, 0o711, exist_ok=True)
        os.execv(sys.executable, keeper_main.command(directory, cgroup, service=True))
    # Neither may reach a probe or a mode's command.
    os.environ.pop("RMGR_TOKEN", None)
    from_environment = os.environ.pop("RMGR_JOIN", None)
    text = arguments.join or from_environment
    token = decode_join_token(text) if text else None
    for address in arguments.master:
        split_address(address)
    identity = identity_file(directory).read()
    name = _choose_name(arguments.name, identity, directory, token is not None)
    if arguments.with_parent:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM), 0, 0, 0)
        if os.getppid() != arguments.with_parent:
            return 1
    daemon.claim_directory(directory)
    daemon.allow_many_files()
    daemon.become_daemon("agent", name)
    keeper_cgroup = None if arguments.keeper == "external" else cgroup
    return uvloop.run(_run(Options(directory, name, token, tuple(arguments.master), keeper_cgroup), identity))


def _choose_name(asked: str | None, identity: Identity | None, directory: str, can_join: bool) -> str:
    joined = identity.name if identity and identity.joined else None
    if joined and (asked is None or asked.lower() == joined.lower()):
        return joined
    if not can_join:
        state = f"has joined as {joined}" if joined else "has not joined a cluster: it has no identity.json"
        raise invalid(f"{directory} {state}; give --join, or RMGR_JOIN, a token from rmgr join-token")
    name = asked or socket.gethostname()
    check_host_name(name)
    return name


async def _run(options: Options, identity: Identity | None) -> int:
    stop = daemon.stop_on_signals(
        lambda: log.info("nothing to reload: an agent's configuration comes from the master")
    )
    running, stopping = asyncio.create_task(Agent(options, identity).run()), asyncio.create_task(stop.wait())
    await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
    running.cancel()
    await asyncio.wait([running])
    if not running.cancelled():
        running.result()
    return 0
