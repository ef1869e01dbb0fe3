"""`rmgr master`."""

from __future__ import annotations

import argparse
import asyncio
import ipaddress
import os
from functools import partial

from rmgr.commands.serving import reload_and_log, run_master, serving
from rmgr.master.listeners import DEFAULT_ADDRESS, bind_listeners
from rmgr.master.master import Options
from rmgr.model.addresses import split_address
from rmgr.model.errors import Refusal
from rmgr.model.hostnames import check_host_name
from rmgr.system import daemon


def address(text: str) -> tuple[str, int]:
    try:
        return split_address(text)
    except Refusal as refusal:
        raise argparse.ArgumentTypeError(refusal.message) from None


def _host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        pass
    try:
        check_host_name(text)
    except Refusal as refusal:
        raise argparse.ArgumentTypeError(f"{refusal}; give a name or an address, with no port") from None
    return text


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rmgr master",
        description="Run the master. SIGHUP makes it read its configuration again.",
        epilog="example: rmgr master --dir /var/lib/rmgr-master --config /etc/rmgr/rmgr.toml --listen 0.0.0.0:7460",
    )
    parser.add_argument(
        "--dir", required=True, type=os.path.abspath, metavar="D", help="its state and its socket"
    )
    parser.add_argument(
        "--config", type=os.path.abspath, metavar="F", help="default: the configuration last used"
    )
    parser.add_argument(
        "--listen",
        type=address,
        default=DEFAULT_ADDRESS,
        metavar="ADDR:PORT",
        help=f"HTTP on PORT, with TLS unless ADDR is loopback; agents on PORT+1 (default {DEFAULT_ADDRESS})",
    )
    parser.add_argument(
        "--advertise",
        type=_host,
        metavar="HOST",
        help="the name or address at which agents and clients find this master",
    )
    arguments = parser.parse_args(argv[1:])
    daemon.claim_directory(arguments.dir)
    options = Options(arguments.dir, arguments.config, advertise=arguments.advertise)
    return run_master(_serve(options, *arguments.listen))


async def _serve(options: Options, host: str, port: int) -> int:
    reload_due = asyncio.Event()
    stop = daemon.stop_on_signals(reload_due.set)
    async with serving(options, partial(bind_listeners, host, port)) as master:

        async def reload_when_asked() -> None:
            while await reload_due.wait():
                reload_due.clear()
                await reload_and_log(master)

        reloading = asyncio.create_task(reload_when_asked())
        role = f", standing by for {master.leader_url}" if master.leader_url else ""
        daemon.say(f"ready: API at {master.url}, agents at {master.agent_address}{role}")
        daemon.tell_systemd_started()
        await stop.wait()
        reloading.cancel()
    return 0
