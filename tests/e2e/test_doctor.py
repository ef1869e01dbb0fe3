"""`rmgr doctor` against real daemons."""

import json
import os
import signal
import subprocess
import sys

import pytest

from rmgr.wire.jointoken import decode_join_token
from rmgr_agent.doctor.machine import check_mpich
from tests.e2e.lab import BIN, OTHER_USER, eventually, require_root

pytestmark = pytest.mark.slow


def by_check(done):
    findings = json.loads(done.stdout)
    assert done.returncode == any(each["level"] == "error" for each in findings), done
    assert all(bool(each["mend"]) == (each["level"] != "ok") for each in findings)
    return {each["check"]: each for each in findings}


def doctor(lab, *words, **options):
    return by_check(lab.rmgr("doctor", "--json", *words, status=None, **options))


def levels(findings, *checks):
    return [findings[check]["level"] for check in checks]


def new_host(lab):
    return {"RMGR_DIR": str(lab.root / "new")}


def test_a_healthy_host(lab, cgroup):
    lab.start(cgroup=cgroup)
    found = doctor(lab, at="a")
    assert levels(found, "agent", "tcp", "udp", "clock", "version", "terminals") == ["ok"] * 6
    assert levels(found, "cgroup") == ["ok" if cgroup else "warning"]
    assert lab.rmgr("doctor", at="a").stdout.startswith("ok       agent      a is linked")
    assert not any(lab.api("GET", "/v1/cluster")["dropped"].values())


def test_a_user_who_is_not_root_learns_the_same(lab):
    require_root()
    lab.start()
    found = doctor(lab, at="a", user=OTHER_USER)
    assert levels(found, "agent", "tcp", "udp") == ["ok"] * 3
    assert found["cgroup"] == doctor(lab, at="a")["cgroup"]
    lab.agents["a"].stop()
    assert "is not running" in doctor(lab, at="a", user=OTHER_USER)["agent"]["message"]


def test_a_stopped_agent_or_master_is_an_error(lab):
    lab.start()
    lab.agents["a"].kill()
    assert levels(doctor(lab, at="a"), "agent", "tcp") == ["error", "ok"]
    lab.agents["a"].start()
    lab.master.stop()
    found = doctor(lab, at="a")
    assert levels(found, "agent", "tcp") == ["error", "error"]
    assert "Connection refused" in found["tcp"]["message"]


def test_a_host_that_has_not_joined(lab):
    lab.start(hosts=())
    assert levels(doctor(lab, env=new_host(lab)), "agent", "tcp", "terminals") == ["error", "warning", "ok"]
    token = lab.api("POST", "/v1/join-tokens", {"host": "b"})["token"]
    found = doctor(lab, env=new_host(lab) | {"RMGR_JOIN": token})
    assert levels(found, "agent", "tcp", "udp", "token") == ["warning", "ok", "ok", "ok"]
    lab.add_agent("b", token=token)
    assert levels(doctor(lab, "--join", token, env=new_host(lab)), "token") == ["error"]

    foreign = decode_join_token(token)._replace(ca_fingerprint=bytes(32)).encode()
    assert "another cluster" in doctor(lab, "--join", foreign, env=new_host(lab))["tcp"]["message"]
    assert "cut short" in lab.rmgr("doctor", "--join", token[:40], status=1).stderr
    assert "no such directory" in lab.rmgr("doctor", "--dir", lab.root / "none", status=1).stderr


def test_one_master_in_reach_is_enough(lab):
    lab.start(hosts=())
    token = decode_join_token(lab.api("POST", "/v1/join-tokens", {})["token"])
    # The port of the HTTP API, which is no port for agents.
    token = token._replace(masters=(f"127.0.0.1:{lab.port}", *token.masters))
    lines = lab.rmgr("doctor", "--join", token.encode(), env=new_host(lab)).stdout.splitlines()
    assert [line.split()[0] for line in lines if " tcp " in line] == ["warning", "ok"]


@pytest.mark.parametrize(
    ("change", "check", "level", "words"),
    [
        ("real = time.time; time.time = lambda: real() + 600", "clock", "warning", "s ahead of"),
        ("real = time.time; time.time = lambda: real() - 600", "clock", "warning", "s behind"),
        ("rmgr.__version__ = '0.0.1'", "version", "warning", "0.0.1 here"),
        ("rmgr.wire.messages.WIRE_VERSION = 0", "version", "error", "wire formats"),
    ],
)
def test_a_host_with_another_clock_or_version(lab, change, check, level, words):
    lab.start(hosts=())
    env = lab.env | new_host(lab) | {"RMGR_JOIN": lab.api("POST", "/v1/join-tokens", {})["token"]}
    code = f"import time, rmgr.main, rmgr.wire.messages; {change}; exit(rmgr.main.main())"
    command = [sys.executable, "-c", code, "doctor", "--json"]
    found = by_check(subprocess.run(command, env=env, capture_output=True, text=True))[check]
    assert found["level"] == level and words in found["message"]


def test_blocked_udp_is_a_warning(network):
    lab = network.start(hosts=("a",))
    command = [*network.prefix("a"), BIN / "rmgr", "doctor", "--json", "--dir", lab.agents["a"].directory]
    for level in ("ok", "warning"):
        done = subprocess.run(command, env=lab.env, capture_output=True, text=True)
        assert (done.returncode, levels(by_check(done), "tcp", "udp")) == (0, ["ok", level])
        network.drop("a", "meta l4proto udp")


def test_it_finds_the_agent_of_rmgr_up(lab):
    lab.master = lab.daemon("up", [BIN / "rmgr", "up", "--dir", lab.root / "up"]).start()
    assert levels(doctor(lab), "agent", "udp") == ["ok", "ok"]


def test_a_keeper_service_that_has_stopped_is_an_error(lab):
    lab.start(hosts=())
    command = [BIN / "rmgr-agent", "--dir", lab.root / "a", "--cgroup", "off", "--keeper"]
    service = lab.daemon("keeper", [*command, "only"]).start(wait=False)
    token = lab.api("POST", "/v1/join-tokens", {})["token"]
    agent = lab.agents["a"] = lab.daemon("a", [*command, "external"]).start("--name", "a", "--join", token)
    os.kill(agent.keeper_pid(), signal.SIGKILL)
    eventually(lambda: "has gone" in agent.log)
    assert lab.wait(lab.submit("true"))["state"] == "done"
    assert "keeper" not in doctor(lab, at="a")
    assert service.stop() == 0
    eventually(lambda: agent.log.count("has gone") == 2)
    assert levels(doctor(lab, at="a"), "keeper") == ["error"]


@pytest.mark.parametrize(
    ("version", "device", "warns"),
    [("4.0.2", "ch4:ucx", True), ("4.0", "ch4:ofi", False), ("4.2.3", "ch4:ucx ofi", False)],
)
def test_an_mpich_that_can_hang_is_a_warning(tmp_path, monkeypatch, version, device, warns):
    program = tmp_path / "mpichversion"
    program.write_text(f"#!/bin/sh\necho 'MPICH Version:  \t{version}'; echo 'MPICH Device:  \t{device}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [finding.level for finding in check_mpich()] == ["warning"] * warns
