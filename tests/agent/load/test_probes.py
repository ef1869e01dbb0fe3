import asyncio
import os
import subprocess
import sys
import time
from itertools import pairwise

import pytest

from rmgr.model.config import IndexConfig
from rmgr_agent.load.probes import Probes
from tests.agent.load.standins import is_running, until, wait_for

# Reports the pid of a child that it leaves in the background.
STUBBORN = "trap '' TERM; sleep 60 & echo $!; wait"


@pytest.fixture
def changes():
    return []


@pytest.fixture
async def probes(changes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    probes = Probes("desk07", lambda: changes.append(probes.values()))
    yield probes
    await probes.close()


async def value_of(probes, name):
    await until(lambda: name in probes.values())
    return probes.values()[name]


async def test_a_changed_value_is_announced_and_a_repeated_one_is_not(probes, changes):
    os.mkfifo("feed")
    with open("feed", "r+b", buffering=0) as feed:
        probes.configure({"heat": IndexConfig("cat feed")})
        feed.write(b"5\n")
        await until(lambda: changes)
        feed.write(b"5\n")
        await asyncio.sleep(0.02)
        feed.write(b"6\n")
        await until(lambda: probes.values() == {"heat": 6})
    assert changes == [{"heat": 5}, {"heat": 6}]


async def test_indices_share_a_process_that_a_reload_keeps(probes):
    elim = IndexConfig("echo 3 a $$ b $$ c $$; sleep 60")
    probes.configure({"a": elim, "b": elim, "c": IndexConfig()})
    pid = await value_of(probes, "a")
    assert probes.values() == {"a": pid, "b": pid, "c": pid}
    probes.configure({"a": IndexConfig(elim.command, ttl=90), "d": IndexConfig("echo 1; sleep 60")})
    await value_of(probes, "d")
    assert probes.values() == {"a": pid, "d": 1} and is_running(int(pid))


async def test_one_probe_cannot_set_anothers_index(probes):
    probes.configure({"a": IndexConfig("echo b 1 a 1; sleep 60"), "b": IndexConfig("sleep 60")})
    await value_of(probes, "a")
    assert probes.values() == {"a": 1}


async def test_values_expire_and_silence_is_stale(probes):
    probes.configure(
        {
            "once": IndexConfig("echo 1; sleep 60", ttl=0.2),
            "hung": IndexConfig("sleep 60", ttl=0.2),
            "slow": IndexConfig("sleep 61"),
        }
    )
    await value_of(probes, "once")
    await until(lambda: probes.stale() == ["once", "hung"])
    assert probes.values() == {}


async def test_every_runs_it_again_and_kills_a_run_that_hangs(probes, changes, caplog):
    command = "echo >> runs; n=$(wc -l < runs); [ $n = 1 ] && sleep 60; printf $n"
    probes.configure({"runs": IndexConfig(command, every=0.02, ttl=0.4)})
    await until(lambda: len(changes) >= 2)
    assert "was killed" in caplog.text


async def test_a_dead_probe_is_restarted_ever_later(probes, changes, caplog):
    probes.configure({"at": IndexConfig("date +%s.%N; printf 7; echo no sensor >&2; exit 3")})
    await until(lambda: len(changes) >= 3)
    first, second = (later["at"] - earlier["at"] for earlier, later in pairwise(changes[:3]))
    assert first >= 0.24 and second >= 0.49
    assert "no sensor" in caplog.text and "status 3" in caplog.text


async def test_its_environment(probes, monkeypatch, tmp_path):
    monkeypatch.setenv("RMGR_JOIN", "secret")
    monkeypatch.setenv("RMGR_TOKEN", "secret")
    probes.configure({"a": IndexConfig("env > seen; echo 1; sleep 60"), "b": IndexConfig()})
    await value_of(probes, "a")
    seen = (tmp_path / "seen").read_text().splitlines()
    assert {"RMGR_HOST=desk07", "LSF_RESOURCES=a b"} <= set(seen)
    assert not [line for line in seen if line.startswith(("RMGR_JOIN=", "RMGR_TOKEN="))]


async def test_a_flood_is_limited_and_its_newest_line_wins(probes, changes, caplog):
    began = time.monotonic()
    # Of one read only the last lines count, so junk that came with the numbers would draw no complaint.
    junk = "seq 1000 | sed s/^/junk/; until [ -e go ]; do sleep 0.01; done"
    flood = f"{junk}; i=0; while [ $i -lt 60000 ]; do echo $((i += 1)); done; sleep 60"
    probes.configure({"n": IndexConfig(flood)})
    await until(lambda: caplog.records)
    os.mkdir("go")
    await until(lambda: probes.values() == {"n": 60000})
    assert len(changes) <= 101 + 50 * (time.monotonic() - began)
    assert 0 < len(caplog.records) <= 10


async def test_its_processes_end_when_it_is_replaced_or_closed(probes):
    probes.configure({"child": IndexConfig(STUBBORN)})
    first = int(await value_of(probes, "child"))
    probes.configure({"child": IndexConfig(STUBBORN + " # another")})
    assert probes.values() == {}
    second = int(await value_of(probes, "child"))
    await until(lambda: not is_running(first))
    await probes.close()
    await until(lambda: not is_running(second))


AGENT = """
import asyncio, sys, uvloop
from rmgr.model.config import IndexConfig
from rmgr_agent.load.probes import Probes
async def main():
    probes = Probes("host", lambda: print(int(probes.values()["child"]), flush=True))
    probes.configure({"child": IndexConfig(sys.argv[1])})
    await asyncio.sleep(60)
uvloop.run(main())
"""


def test_its_processes_end_when_the_agent_is_killed():
    with subprocess.Popen([sys.executable, "-c", AGENT, STUBBORN], stdout=subprocess.PIPE) as agent:
        try:
            child = int(agent.stdout.readline())
            assert is_running(child)
        finally:
            agent.kill()
    wait_for(lambda: not is_running(child))
