"""Commands on more hosts, elements, rows or bytes than go into one turn, block or piece."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

from rmgr.frontend import output
from tests.e2e.lab import ROOT, Refused, eventually

HOSTS = 300


def test_a_lock_a_close_and_a_kill_reach_every_host(lab):
    lab.start(
        '[hosts."sim*"]\nslots = 1\nowners = ["nobody"]\n[hosts.sim299]\nowners = []',
        hosts=(),
        exchange_interval='"1s"',
    )
    token = lab.api("POST", "/v1/join-tokens", {})["token"]
    command = [sys.executable, "-m", "benchmarks.fleet", token, "0", str(HOSTS), "run"]

    def hosts(status):
        return lab.api("GET", "/v1/cluster")["hosts"][status]

    with subprocess.Popen(
        command, cwd=ROOT, env=lab.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as fleet:
        try:
            assert fleet.stdout.readline() == b"ready\n"
            array, every = lab.submit("true", array=f"1-{2 * HOSTS}"), {"hosts": "sim*"}
            eventually(lambda: lab.job(array)["counts"]["running"] == HOSTS)
            with pytest.raises(Refused, match="sim299"):
                lab.api("POST", "/v1/hosts/-/lock", every, token=lab.token("nobody"))
            assert hosts("locked") == 0
            assert lab.api("POST", "/v1/hosts/-/lock", every)["unconfirmed"] == []
            assert hosts("locked") == lab.job(array)["counts"]["suspended"] == HOSTS
            lab.api("POST", "/v1/hosts/-/unlock", every)
            assert hosts("locked") == 0
            # A simulated job ends well when it is told to go.
            counts = lab.api("POST", f"/v1/jobs/{array}/kill?wait=30")["counts"]
            assert (counts["done"], counts["cancelled"]) == (HOSTS, HOSTS)
            assert len(lab.api("GET", f"/v1/attempts?job={array}&limit=1000")["items"]) == HOSTS
            lab.api("POST", "/v1/hosts/-/close", every)
            assert hosts("closed") == HOSTS
        finally:
            fleet.kill()


def test_large_output_comes_whole_on_both_streams(lab):
    lab.start()
    (lab.work / "data").write_bytes(data := os.urandom(5 * 2**20))
    pipe = subprocess.PIPE
    run = lab.spawn(
        "run",
        "--",
        "sh",
        "-c",
        "cat data >&2 & cat data; wait",
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
    )
    assert [hashlib.sha1(it).digest() for it in run.communicate(timeout=60)] == [
        hashlib.sha1(data).digest()
    ] * 2


@pytest.mark.parametrize("count", [0, 1, 2, 5])
@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_listing_is_shown_as_it_comes(capsys, monkeypatch, count, terminal):
    monkeypatch.setattr(output, "BLOCK_ROWS", 2)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("NO_COLOR", "1")
    items, shown = [{"id": "x" * n, "more": [n]} for n in range(1, count + 1)], []
    output.show_json_list(iter(items))
    assert capsys.readouterr().out == json.dumps(items, indent=2 if terminal else None) + "\n"

    def rows():
        for item in items:
            shown.append(capsys.readouterr().out)
            yield item["id"], 0

    output.show_long_table(("ID", "N"), rows())
    lines = ("".join(shown) + capsys.readouterr().out).splitlines()
    assert [line.split() for line in lines] == [["ID", "N"], *([item["id"], "0"] for item in items)]
    assert count < 5 or shown[2] == "ID  N\nx   0\nxx  0\n"


def test_large_output_stays_whole_when_daemons_are_killed_with_pieces_on_their_way(lab):
    lab.start()
    (lab.work / "data").write_bytes(data := os.urandom(60 * 2**20))
    with lab.spawn("run", "--", "cat", "data", stdin=subprocess.DEVNULL, stdout=-1) as run:
        received = b""
        for daemon in (lab.agents["a"], lab.master, lab.agents["a"]):
            received += run.stdout.read(12 * 2**20)
            daemon.kill()
            daemon.start()
        received += run.stdout.read()
    assert (run.returncode, received == data) == (0, True)


def test_run_ends_on_a_signal_although_nobody_reads_its_output(lab):
    lab.start()
    with lab.spawn("run", "--", "yes", stdin=subprocess.DEVNULL, stdout=-1) as run:
        run.stdout.read(2**18)
        run.terminate()
        assert run.wait(60) == 143
    assert lab.wait("1")["state"] == "cancelled"
