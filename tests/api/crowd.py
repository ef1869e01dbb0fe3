"""A real master whose hosts are simulated inside its own process, so that thousands start in a second.

python -m tests.api.crowd DIRECTORY CONFIG HOSTS
"""

import asyncio
import math
import random
import sys
import time

from rmgr.commands.serving import run_master, serving
from rmgr.core.ops import liveness, membership, reports
from rmgr.core.state.hosts import Host
from rmgr.master.listeners import bind_listeners
from rmgr.master.master import Options
from rmgr.model.records import HostRecord, Machine
from rmgr.wire import messages as wire
from tests.e2e.lab import ROOT

GIB = 2**30
STAGES = {"running": "running", "suspended": "suspended", "gone": "ended"}


class Simulated:
    """Stands in for a host's link: it obeys every order, and runs nothing."""

    def __init__(self, term, name, number):
        self.term, self.number, self.sequence = term, number, 0
        self.host = Host(HostRecord(name, "no key"), term.state.round)
        chance = random.Random(name)
        self.phase, self.is_desk = chance.uniform(0, 7), name.startswith("desk")
        self.has_person, self.silent = self.is_desk and chance.random() < 0.2, chance.random() < 0.015
        self.base = min(max(0.5 + 0.4 * math.sin(number // 40) + chance.gauss(0, 0.15), 0.02), 0.95)
        facts = {"ncpus": 8 if self.is_desk else 32, "physmem": 64 * GIB, "arch": "x86_64", "os": "linux"}
        term.apply(membership.add, self.host)
        if not self.silent:
            term.links[number] = self
            hello = wire.Hello(name, "", wire.WIRE_VERSION, Machine(name, "simulated", facts), self.vector())
            term.apply(liveness.open_link, self.host, number, hello)

    def vector(self):
        self.sequence += 1
        use = self.base + 0.04 * math.sin(time.monotonic() / 9 + self.phase)
        load = {"ut": max(use, 0), "r1m": max(use, 0), "mem": (1 - self.base) * 60 * GIB}
        load |= {"it": 3 if self.has_person else 4000 * self.phase + 700, "ls": float(self.has_person)}
        return wire.Vector(self.sequence, time.monotonic(), load)

    def send(self, messages):
        for order in messages:
            if isinstance(order, wire.Order):
                report = wire.Report(order.job, order.attempt, STAGES[order.want], started=True)
                asyncio.get_running_loop().call_soon(self.term.apply, reports.take_report, self.host, report)

    send_with_next = send

    def close(self):
        self.term.links.pop(self.number, None)


def names(count):
    shares = {"desk": count // 4, "gpu": count // 10}
    shares["node"] = count - sum(shares.values())
    return [f"{kind}{n + 1:0{len(str(total))}}" for kind, total in shares.items() for n in range(total)]


async def main(directory, config, count):
    async with serving(Options(directory, config), lambda _: bind_listeners("127.0.0.1", 0, None)) as master:
        term = master.serving()
        hosts = [Simulated(term, name, number) for number, name in enumerate(names(int(count)), 1)]
        await term.committed()
        print("ready", master.url, flush=True)
        while True:
            await asyncio.sleep(term.state.compiled.cluster.exchange_interval)
            for each in hosts:
                if not each.silent:
                    term.apply(liveness.take_vector, each.host, each.vector())


def start_crowd(lab, count, config="", **cluster):
    lab.write_config(config, **{"exchange_interval": '"1s"', "inactivity_limit": 60} | cluster)
    directory = lab.root / "master"
    directory.mkdir()
    command = [sys.executable, "-m", "tests.api.crowd", directory, lab.config, count]
    lab.master = lab.daemon("master", command, env={"PYTHONPATH": str(ROOT)}).start()
    lab.url = lab.master.output.split()[1]
    lab.port = int(lab.url.rpartition(":")[2])
    return lab


if __name__ == "__main__":
    run_master(main(*sys.argv[1:]))
