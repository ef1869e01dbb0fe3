"""Real daemons in a directory of their own, and the ways in which the benchmarks talk to and measure them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil
import uvloop

from rmgr.client.discovery import local_endpoints
from rmgr.client.transport import Connection
from rmgr.system.sockets import SOCKET_NAME
from rmgr_agent.keeper import cgroups

T = TypeVar("T")
Figures = dict[str, Any]
BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[1]
_CLIENTS = 32


def until(condition: Callable[[], T | None], seconds: float = 120, pause: float = 0.01) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {seconds:g}s at {condition}")
        time.sleep(pause)
    return value


def spread(seconds: list[float]) -> Figures:
    return {"median_ms": round(statistics.median(seconds) * 1e3, 2), "worst_ms": round(max(seconds) * 1e3, 2)}


def timed(command: list[str | Path], **options: Any) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - began


def cpu_seconds(process: psutil.Process) -> float:
    """To the nanosecond, which an idle agent needs."""
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


class Stack:
    def __init__(self, directory: Path, config: str) -> None:
        self.directory = directory
        self.env = os.environ | {"RMGR_DIR": str(directory / "master")}
        self.env.pop("RMGR_URL", None)
        self._children: list[subprocess.Popen[str]] = []
        self._listen = "127.0.0.1:0"
        # One user stands for a whole site's.
        cluster = "[cluster]\nallow_root_jobs = true\nmax_request_rate = 1000000\n"
        (directory / "rmgr.toml").write_text(cluster + config)
        self.api = Connection(local_endpoints(str(directory / "master")))

    def spawn(self, *command: str | Path) -> subprocess.Popen[str]:
        with open(self.directory / "log", "a") as log:
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, cwd=ROOT
            )
        self._children.append(child)
        return child

    def ready(self, child: subprocess.Popen[str]) -> str:
        line = child.stdout.readline() if child.stdout else ""
        if not line.startswith("ready"):
            raise RuntimeError(
                f"{child.args!r} did not start:\n{(self.directory / 'log').read_text()[-2000:]}"
            )
        return line

    def start_master(self) -> None:
        options = ("--dir", self.directory / "master", "--config", self.directory / "rmgr.toml")
        self.master = self.spawn(BIN / "rmgr", "master", *options, "--listen", self._listen)
        self._listen = re.findall(r"http://([\d.:]+)", self.ready(self.master))[0]

    def kill_master(self) -> None:
        self.master.kill()
        self.master.wait()
        self.api.close()

    def join_token(self) -> str:
        return str(self.api.post("/v1/join-tokens", {})["token"])

    def start_agent(self, name: str) -> psutil.Process:
        agent = self.spawn(
            BIN / "rmgr-agent", "--dir", self.directory / name, "--name", name, "--join", self.join_token()
        )
        self.ready(agent)
        return psutil.Process(agent.pid)

    def request(self, command: list[str], **fields: object) -> dict[str, object]:
        return {"command": command, "cwd": str(self.directory), "stdout": os.devnull, **fields}

    def submit(self, command: list[str], **fields: object) -> str:
        return str(self.api.post("/v1/jobs", self.request(command, **fields))["id"])

    def wait(self, job: str) -> None:
        while not (view := self.api.get(f"/v1/jobs/{job}", wait=60))["finished"]:
            pass
        if view["state"] not in ("done", "cancelled"):
            raise RuntimeError(f"job {job} is {view['state']}: {view['reasons']}")

    def jobs(self, *states: str) -> int:
        counts = [queue["counts"] for queue in self.api.items("/v1/queues")]
        return sum(n for queue in counts for state, n in queue.items() if not states or state in states)

    def submit_many(self, requests: Iterable[tuple[dict[str, object], str | None]]) -> None:
        """Each request, with a token or none, is an HTTP request of its own with an idempotency key."""
        waiting = iter(requests)

        async def client() -> None:
            reader, writer = await asyncio.open_unix_connection(self.directory / "master" / SOCKET_NAME)
            for request, token in waiting:
                body = json.dumps(request).encode()
                headers = f"Content-Length: {len(body)}\r\nIdempotency-Key: {os.urandom(8).hex()}\r\n"
                headers += f"Authorization: Bearer {token}\r\n" if token else ""
                writer.write(f"POST /v1/jobs HTTP/1.1\r\nHost: rmgr\r\n{headers}\r\n".encode() + body)
                head = await reader.readuntil(b"\r\n\r\n")
                reply = await reader.readexactly(int(re.findall(rb"Content-Length: (\d+)", head)[0]))
                if not head.startswith(b"HTTP/1.1 201"):
                    raise RuntimeError(reply.decode())
            writer.close()

        async def clients() -> None:
            await asyncio.gather(*(client() for _ in range(_CLIENTS)))

        uvloop.run(clients())

    def close(self) -> None:
        running = [psutil.Process(child.pid) for child in self._children if child.poll() is None]
        left = [process for parent in running for process in parent.children(recursive=True)]
        for child in self._children:
            child.kill()
            child.wait()
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for cgroup in set(re.findall(r"cgroups below (\S+)", (self.directory / "log").read_text())):
            until(partial(_remove_cgroup, cgroup), 10)


def _remove_cgroup(root: str) -> bool:
    cgroups.kill(root)
    for below, _, _ in os.walk(root, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(below)
    return not os.path.exists(root)


@contextlib.contextmanager
def stack(config: str = "") -> Iterator[Stack]:
    # Not /tmp, which may be in memory: commits are to reach a disk.
    with tempfile.TemporaryDirectory(prefix="rmgr-bench-", dir="/var/tmp") as directory:
        running = Stack(Path(directory), config)
        running.start_master()
        try:
            yield running
        finally:
            running.close()
