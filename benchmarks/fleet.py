"""Many simulated agents in one process. They speak the real protocol, and their jobs are only reports.

A line on stdin silences that many of them, and the end of stdin ends the process.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import random
import socket
import sys
import time

import uvloop

from rmgr.model.addresses import split_address
from rmgr.model.errors import Refusal
from rmgr.model.indices import BUILT_IN_INDICES
from rmgr.model.reasons import Reason
from rmgr.model.records import Machine, Result
from rmgr.system.daemon import allow_many_files
from rmgr.wire import messages as wire
from rmgr.wire.datagrams import Signer
from rmgr.wire.jointoken import JoinToken, decode_join_token
from rmgr_agent import joining
from rmgr_agent.link import Link
from rmgr_agent.pace import Pace

_MACHINE = Machine(
    "boot", "simulated", {"ncpus": 8.0, "physmem": 64.0 * 2**30, "arch": "x86_64", "os": "linux"}
)
_DONE = Result(Reason("exit", value=0), exit_code=0)
_SLICES_PER_SECOND = 50
_USAGE_EVERY_ROUNDS = 10
# Real hosts do their own halves of the handshakes at once. One process cannot, and would time its own out.
_CONNECTING = 100


class Simulated:
    def __init__(
        self, name: str, ca: str, token: JoinToken, finishes: bool, datagrams: socket.socket
    ) -> None:
        self.identity = joining.new_identity(name, ca, token.masters)
        self.silent = False
        self._token, self._finishes, self._datagrams = token, finishes, datagrams
        self._load = {name: random.random() / 4 for name in BUILT_IN_INDICES if not name.startswith("gpu")}
        self._sequence = self._usage_due = 0
        self._link: Link | None = None
        self._signer: Signer | None = None
        self._pace: Pace | None = None
        self._is_suspended = False
        self._reports: dict[str, wire.Report] = {}
        self.welcomed = asyncio.Event()

    async def run(self, connecting: asyncio.Semaphore) -> None:
        identity, address = self.identity, self._token.masters[0]
        while not self.silent:
            with contextlib.suppress(*joining.CONNECTION_ERRORS, Refusal):
                async with connecting:
                    if not identity.joined:
                        await joining.join(address, identity, self._token)
                        identity.joined = True
                    link = Link(address, self._take)
                    await link.open(identity.ca)
                self._link, reports = link, tuple(self._reports.values())
                link.send(
                    [
                        wire.Hello(
                            identity.name, identity.key, wire.WIRE_VERSION, _MACHINE, self._vector(), reports
                        )
                    ]
                )
                await link.closed
            self._link = None
            await asyncio.sleep(random.uniform(1, 2))

    def _vector(self) -> wire.Vector:
        self._sequence += 1
        self._load["r15s"] = random.random() / 4
        return wire.Vector(self._sequence, time.monotonic(), self._load)

    def go_round(self) -> None:
        if self._signer and not self.silent:
            vector, rounds = self._vector(), self._link.calm_rounds if self._link else 1
            if self._pace is None or self._pace.is_due(vector, rounds, self._is_suspended):
                with contextlib.suppress(OSError):
                    self._datagrams.send(self._signer.seal(vector) or b"")

    def _take(self, message: wire.FromMaster) -> None:
        if self.silent or self._link is None:
            return
        match message:
            case wire.Order():
                ended = self._finishes or message.want == "gone"
                report = wire.Report(message.job, message.attempt, "ended", True, result=_DONE)
                if not ended:
                    report.stage, report.result = (
                        "suspended" if message.want == "suspended" else "running",
                        None,
                    )
                self._reports[message.job], self._is_suspended = report, report.stage == "suspended"
                self._link.send([report])
            case wire.Forget():
                self._reports.pop(message.job, None)
            case wire.Ping():
                self._link.calm_rounds = message.calm_rounds
                if message.wants_usage and self._sequence >= self._usage_due:
                    self._usage_due = self._sequence + _USAGE_EVERY_ROUNDS
                    self._link.send([report for report in self._reports.values() if not report.result])
            case wire.AskLoad():
                self._link.send([self._vector()])
            case wire.Session():
                self._signer = Signer(message.number, message.key)
            case wire.Welcome():
                self._pace = Pace(message.settings)
                self.welcomed.set()


async def main(token: JoinToken, first: int, count: int, finishes: bool) -> None:
    loop, ca = asyncio.get_running_loop(), await joining.fetch_ca(token.masters[0], token)
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    datagrams.connect(split_address(token.masters[0]))
    agents = [
        Simulated(f"sim{number}", ca, token, finishes, datagrams) for number in range(first, first + count)
    ]

    async def go_round() -> None:
        began = loop.time()
        for turn in range(sys.maxsize):
            for agent in agents[turn % _SLICES_PER_SECOND :: _SLICES_PER_SECOND]:
                agent.go_round()
            await asyncio.sleep(began + (turn + 1) / _SLICES_PER_SECOND - loop.time())

    connecting = asyncio.Semaphore(_CONNECTING)
    running = [
        asyncio.create_task(go_round()),
        *(asyncio.create_task(agent.run(connecting)) for agent in agents),
    ]
    for agent in agents:
        await agent.welcomed.wait()
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        for agent in agents[: int(line)]:
            agent.silent = True
    for task in running:
        task.cancel()


if __name__ == "__main__":
    allow_many_files()
    # A collection would stop thousands of hosts at once, and take a core from the master.
    gc.disable()
    uvloop.run(
        main(decode_join_token(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "finish")
    )
