"""`rmgr up`: a master in this process, and its agents as children."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging
import os
import resource
import secrets
import shlex
import shutil
import signal
import socket
import sys
from functools import partial

from rmgr.commands.master import address
from rmgr.commands.serving import run_master, serving
from rmgr.core.ops import tokens
from rmgr.core.ops.access import Caller
from rmgr.master.listeners import DEFAULT_ADDRESS, AddressInUse, Listeners, bind_listeners
from rmgr.master.master import Master, Options
from rmgr.model.addresses import join_address, split_address
from rmgr.model.errors import Refusal
from rmgr.model.hostnames import check_host_name, fold_names
from rmgr.model.requests import JoinTokenRequest
from rmgr.system import daemon
from rmgr.system.accounts import own_name
from rmgr.system.sockets import SOCKET_NAME, ShortPath, implied_dirs, personal_dir
from rmgr.wire.jointoken import JoinToken, fingerprint

MAX_HOSTS = 256
_JOIN_TOKEN_SECONDS = 600
_STOP_SECONDS = 10.0
_PORT_FILE = "port"
# From before the master raises its own. Jobs are to get these.
_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)
# What rmgr-agent leaves in its directory once it has joined.
_AGENT_IDENTITY_FILE = "identity.json"

log = logging.getLogger(__name__)


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rmgr up",
        description="Run a personal cluster on this machine until Ctrl-C. Its jobs and state outlive it.",
        epilog="example: rmgr up --hosts 3",
    )
    parser.add_argument(
        "--dir", type=os.path.abspath, default=personal_dir(), metavar="D", help="default: %(default)s"
    )
    parser.add_argument(
        "--config", type=os.path.abspath, metavar="F", help="default: the configuration last used"
    )
    parser.add_argument("--hosts", type=int, default=1, metavar="N", help="agents to start (default 1)")
    parser.add_argument(
        "--listen", type=address, metavar="ADDR:PORT", help=f"default: {DEFAULT_ADDRESS}, or a free port"
    )
    arguments = parser.parse_args(argv[1:])
    if not 0 <= arguments.hosts <= MAX_HOSTS:
        parser.error(f"--hosts takes a number from 0 to {MAX_HOSTS}")
    names = [_machine_name()] if arguments.hosts == 1 else [f"node{n + 1}" for n in range(arguments.hosts)]
    daemon.claim_directory(arguments.dir)
    return run_master(
        _serve(Options(arguments.dir, arguments.config, True, frozenset(names)), names, arguments.listen)
    )


def _machine_name() -> str:
    try:
        check_host_name(socket.gethostname())
    except Refusal:
        return "localhost"
    return socket.gethostname()


def _bind(directory: str, listen: tuple[str, int] | None, agent_port: int | None) -> Listeners:
    """With no address given, the port of last time comes first, so that agents started by hand find it again."""
    if listen:
        return bind_listeners(*listen, agent_port)
    host, port = split_address(DEFAULT_ADDRESS)
    ports, path = [port], os.path.join(directory, _PORT_FILE)
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        ports.insert(0, int(file.read()))
    for port in ports:
        with contextlib.suppress(AddressInUse):
            listeners = bind_listeners(host, port, agent_port)
            break
    else:
        listeners = bind_listeners(host, 0, agent_port)
    daemon.write_durably(path, b"%d\n" % listeners.port)
    return listeners


async def _serve(options: Options, names: list[str], listen: tuple[str, int] | None) -> int:
    # A hang-up here is the terminal closing.
    stop: asyncio.Event = daemon.stop_on_signals(lambda: stop.set())
    async with serving(options, lambda agent_port: _bind(options.directory, listen, agent_port)) as master:
        agents = [_Agent(master, name) for name in names]
        watchers = [asyncio.create_task(agent.run()) for agent in agents]
        try:
            while not stop.is_set() and not all(agent.has_joined() for agent in agents):
                for agent, watcher in zip(agents, watchers, strict=True):
                    if watcher.done() and not agent.runs_already:
                        watcher.result()
                        raise Refusal("conflict", f"the agent of {agent.name} could not start")
                await asyncio.sleep(0.01)
            if not stop.is_set():
                await master.serving().committed()
                daemon.say(_greeting(master, names))
            await stop.wait()
        finally:
            await asyncio.gather(*(agent.stop() for agent in agents))
    return 0


class _Agent:
    def __init__(self, master: Master, name: str) -> None:
        self.name = name
        self.runs_already = False
        self._master = master
        self._directory = os.path.join(master.options.directory, "hosts", name)
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = False

    def has_joined(self) -> bool:
        host = self._master.serving().state.hosts.exactly(self.name)
        return host is not None and host.link is not None

    async def _join_token(self, masters: tuple[str, ...]) -> str:
        term, secret = self._master.serving(), secrets.token_hex(20)
        request = JoinTokenRequest(_JOIN_TOKEN_SECONDS, self.name, replace=True)
        term.apply(tokens.create_for_joining, Caller(own_name(), "admin"), request, secret)
        await term.committed()
        return JoinToken(masters, fingerprint(self._master.authority.certificate), secret).encode()

    async def run(self) -> None:
        if _answers(self._directory):
            self.runs_already = True
            log.info("the agent of %s is already running", self.name)
            return
        listeners = self._master.listeners
        local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listeners.host, listeners.host)
        master = join_address(local, listeners.agent_port)
        env = {
            name: value for name, value in os.environ.items() if name not in ("RMGR_JOIN", "NOTIFY_SOCKET")
        }
        known = self._master.serving().state.hosts.exactly(self.name)
        if not known or not os.path.exists(os.path.join(self._directory, _AGENT_IDENTITY_FILE)):
            env["RMGR_JOIN"] = await self._join_token((master,))
        if self._stopping:
            return
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "rmgr_agent", "--dir", self._directory, "--name", self.name),
            *("--master", master, "--with-parent", str(os.getpid())),
            env=env,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_NOFILE, _OPEN_FILES),
        )
        await self._process.wait()
        if not self._stopping and not self._master.serving().state.hosts.exactly(self.name):
            log.warning("%s is not a host of the cluster; the next rmgr up joins it again", self.name)
        elif not self._stopping:
            again = shlex.join([_command("rmgr-agent"), "--dir", self._directory])
            log.warning("the agent of %s has ended; start it again with: %s", self.name, again)

    async def stop(self) -> None:
        self._stopping = True
        for ending in (signal.SIGTERM, signal.SIGKILL):
            if self._process and self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    self._process.send_signal(ending)
                    await asyncio.wait_for(self._process.wait(), _STOP_SECONDS)


def _answers(directory: str) -> bool:
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_UNIX) as probe,
        ShortPath(directory, SOCKET_NAME) as path,
    ):
        probe.connect(path)
        return True
    return False


def _command(name: str) -> str:
    """The name alone if PATH finds this installation's program, and else its path."""
    own, found = os.path.join(os.path.dirname(sys.executable), name), shutil.which(name)
    return name if not os.path.exists(own) or (found and os.path.samefile(found, own)) else own


def _greeting(master: Master, names: list[str]) -> str:
    directory, environ = master.options.directory, os.environ
    exports = []
    if environ.get("RMGR_URL"):
        exports.append("unset RMGR_URL RMGR_TOKEN")
    found = environ.get("RMGR_DIR") or next(filter(_answers, implied_dirs()), None)
    if found is None or os.path.realpath(found) != os.path.realpath(directory):
        exports.append(f"export RMGR_DIR={shlex.quote(directory)}")
    if (program := _command("rmgr")) != "rmgr":
        exports.append(f'export PATH={shlex.quote(os.path.dirname(program))}:"$PATH"')
    hosts = f"{len(names)} host{'' if len(names) == 1 else 's'}{f' ({fold_names(names)})' if names else ''}"
    again = shlex.join([sys.executable, *sys.orig_argv[1:]])
    lines = [
        f"ready: {hosts}, API at {master.url}, state in {directory}",
        "",
        "In another terminal:",
        *(f"  {line}" for line in exports),
        "  rmgr run -- hostname       # run a job here and now",
        "  rmgr submit -- sleep 60    # queue one",
        "  rmgr jobs",
        "  rmgr lock                  # its jobs are suspended until rmgr unlock",
        "",
        "Ctrl-C stops the daemons. Jobs keep running, and the next rmgr up finds them.",
        "Logging out stops the daemons too, and on some machines ends the jobs. To outlast your login, run",
        f"  loginctl enable-linger; systemd-run --user --same-dir -p KillMode=process {again}",
    ]
    return "\n".join(lines)
