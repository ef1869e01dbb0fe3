"""Real daemons behind real packet filters, and kill -9 at random."""

import random

import pytest

from tests.e2e.lab import Counter, Probe, eventually

pytestmark = pytest.mark.slow

OUT_OF_REACH = {"host.unavail", "host.unreach", "job.unknown"}


def kinds(lab):
    return {event["type"] for event in lab.events()}


def test_with_udp_blocked_the_load_goes_by_tcp(lab, network):
    heat = Probe(lab)
    network.start(heat.toml, ("a",), inactivity_limit=10, retry_limit=10)
    network.drop("a", "ip protocol udp")
    for value in range(1, 4):
        heat.set(value)
    assert lab.wait(lab.submit("sleep 3"))["state"] == "done"
    network.heal("a")
    heat.set(9)
    assert not kinds(lab) & OUT_OF_REACH


def test_with_tcp_blocked_the_host_is_unreach(lab, network):
    network.start("", ("a",), inactivity_limit=10)
    id = lab.submit("sleep 100")
    lab.until(id, "running")
    network.drop("a", "ip protocol tcp")
    assert lab.until_host("a", "unreach")["load"]["mem"] > 0
    assert (lab.job(id)["state"], lab.codes(lab.submit("true"))) == ("unknown", ["host_unreach"])
    network.heal("a")
    lab.until(id, "running")
    assert lab.wait("2")["state"] == "done"


def test_with_a_fifth_of_all_packets_lost_each_job_runs_once(lab, network):
    network.start('[hosts."*"]\nslots = 8', ("a", "b"), inactivity_limit=60)
    for host in "ab":
        network.drop(host, "numgen random mod 5 == 0")
    id = lab.submit("echo $RMGR_ARRAY_INDEX >>ran", array="1-60")
    assert lab.api("GET", f"/v1/jobs/{id}?wait=85")["state"] == "done"
    assert sorted(map(int, (lab.work / "ran").read_text().split())) == list(range(1, 61))
    assert "host.unavail" not in kinds(lab)


def test_a_partition_and_its_healing(lab, network):
    network.start("[hosts.a]\nslots = 3", ("a", "b"), inactivity_limit=10)
    lab.rmgr("close", "b")
    ends, cancelled, stays = (Counter(lab, name) for name in ("ends", "cancelled", "stays"))
    ids = [lab.submit(f"echo >>starts; {c.loop}; exit 7", rerunnable=True) for c in (ends, cancelled, stays)]
    assert all(counter.moves() for counter in (ends, cancelled, stays))
    lab.rmgr("open", "b")
    network.drop("a")
    lab.until_host("a", "unavail")
    lab.rmgr("kill", ids[1])
    ends.finish()
    eventually(ends.stands_still)
    lab.rmgr("lock", at="a")
    assert (stays.stands_still(), [lab.job(id)["state"] for id in ids]) == (True, ["unknown"] * 3)

    network.heal("a")
    lab.until_host("a", "locked")
    assert (lab.wait(ids[0])["exit_code"], lab.wait(ids[1])["state"]) == (7, "cancelled")
    lab.until(ids[2], "suspended")
    assert (lab.work / "starts").read_text() == "\n" * 3


@pytest.mark.timeout(400)
def test_a_thousand_jobs_each_run_once_while_daemons_are_killed_at_random(lab, network):
    network.start('[hosts."*"]\nslots = 4', ("a", "b"), inactivity_limit=10)
    lab.add_agent("c", cgroup=False, prefix=network.prefix("b"))
    lab.rmgr("queue", "pause", "normal")
    shell = "echo $RMGR_JOB_ID >>ran; sleep 0.05"
    array = lab.submit(shell, array="1-500")
    plain = [lab.submit(shell, rerunnable=bool(n % 2)) for n in range(500)]
    lab.rmgr("queue", "unpause", "normal")

    ran, chance, kills = lab.work / "ran", random.Random(6), 0
    ran.touch()
    while (count := len(ran.read_text().split())) < 1000:
        next_kill = min(1000, count + chance.randrange(1, 60))
        eventually(lambda at=next_kill: len(ran.read_text().split()) >= at)
        victims = chance.sample([lab.master, *lab.agents.values()], chance.choice((1, 1, 2, 4)))
        for daemon in victims:
            daemon.kill()
        for daemon in victims:
            daemon.start(wait=False)
        kills += len(victims)
        lab.master.ready()

    assert {lab.wait(id)["state"] for id in (array, *plain)} == {"done"}
    assert sorted(ran.read_text().split()) == sorted([*plain, *(f"{array}.{n + 1}" for n in range(500))])
    assert (kills >= 10, lab.api("GET", "/v1/cluster")["slots"]["used"]) == (True, 0)
