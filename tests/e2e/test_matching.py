"""Acting on jobs by filters, and changing them as they are requeued."""

import sys

import pytest

from rmgr.client import Client, JobChanges, Matching, Refusal
from tests.e2e.lab import OTHER_USER, Refused, eventually

M = 2**20
CONFIG = '[hosts."*"]\nslots = 2\n[queues.normal]\nmax = { mem = "900M" }\n[queues.night]\n'
# A master whose slices are of one element, and which lets another start between two.
ONE_AT_A_TIME = """
import asyncio, sys
from rmgr.api import call
from rmgr.main import main
async def let_go(self):
    while "1.3" not in self.state.jobs or self.state.jobs["1.3"].record.state != "running":
        await asyncio.sleep(0.01)
call.CHANGES_PER_TURN, call.Call._let_go = 1, let_go
del sys.argv[0]
main()
"""


def test_filters_choose_among_ones_own_jobs(lab):
    lab.start(CONFIG)
    token = lab.token(OTHER_USER)
    theirs = lab.submit("true", token, name="try-0", hold=True)
    mine = [lab.submit("true", name=f"try-{n}", begin="2099-01-01T00:00:00Z") for n in (1, 2)]
    night = lab.submit("true", name="try-3", queue="night", hold=True)
    assert lab.rmgr("hold", "--name", "try-*", "-q", "normal").stdout.endswith("2 jobs held\n")
    assert [job["id"] for job in lab.json("release", "-q", "normal")] == mine
    assert "no job of yours matches" in lab.rmgr("release", "-q", "normal", status=1).stderr
    assert "nihgt" in lab.rmgr("kill", "-q", "nihgt", status=1).stderr
    for words in ((), ("--name", ""), (night, "--name", "x")):
        lab.rmgr("kill", *words, status=2)
    for matching, code in (({}, "invalid"), ({"user": "root"}, "forbidden"), ({"user": "*"}, "forbidden")):
        with pytest.raises(Refused) as caught:
            lab.api("POST", "/v1/jobs/-/kill", {"matching": matching}, token=token)
        assert caught.value.code == code
    assert lab.rmgr("kill", "--name", "try-?").stdout.endswith("3 jobs killed\n")
    assert lab.job(theirs)["held"]
    with Client(directory=str(lab.master.directory)) as client:
        assert [job.id for job in client.kill_jobs(Matching(user="*")).items] == [theirs]

    array = lab.submit("until [ -e go ]; do sleep 0.05; done", array="1-9")
    eventually(lambda: lab.job(array)["counts"]["running"] == 2)
    assert lab.rmgr("kill", "--state", "pending").stdout.startswith(f"job {array}: its pending elements are")
    (lab.work / "go").touch()
    assert {k: n for k, n in lab.wait(array)["counts"].items() if n} == {"done": 2, "cancelled": 7}
    lab.rmgr("requeue", "--name", "sh", status=1)
    lab.rmgr("requeue", "--name", "sh", "--state", "cancelled", "--new-queue", "night")
    assert lab.wait(array)["counts"]["done"] == 9
    elements = lab.json("jobs", array, "--elements")[1:]
    assert [(job["attempt"], job["queue"]) for job in elements] == [(1, "normal")] * 2 + [(1, "night")] * 7


def test_what_failed_runs_again_with_the_new_request(lab):
    lab.start(CONFIG)
    shell = "[ $RMGR_ARRAY_INDEX = 1 ] || [ $RMGR_QUEUE = night ]"
    array = lab.submit(shell, array="1-3", mem=100 * M)
    after = lab.submit("true", depend=f"done({array})")
    lab.wait(after)
    assert "max.mem" in lab.rmgr("requeue", "--failed", "--mem", "8G", array, status=1).stderr
    assert (lab.job(array)["state"], lab.job(array)["request"]["mem"]) == ("failed", 100 * M)
    lab.rmgr("requeue", "--failed", "--mem", "200M", "-q", "night", array)
    assert (lab.wait(after)["state"], lab.job(after)["queue"]) == ("done", "normal")
    elements = lab.json("jobs", array, "--elements")[1:]
    assert [(job["attempt"], job["request"]["mem"] // M) for job in elements] == [
        (1, 100),
        (2, 200),
        (2, 200),
    ]
    with Client(directory=str(lab.master.directory)) as client:
        gate = lab.submit("true", hold=True)
        assert client.requeue(after, changes=JobChanges(depend=f"done({gate})")).state == "pending"
        with pytest.raises(Refusal, match="rmgr modify changes it"):
            client.requeue(after, changes=JobChanges(mem=M))
        client.release(gate)
        assert client.wait(after).state == "done"


def test_a_large_array_is_changed_whole(lab):
    lab.start(CONFIG, hosts=())
    array = lab.submit("true", array="1-700")
    for index in range(1, 601):
        lab.api("POST", f"/v1/jobs/{array}.{index}/kill")
    lab.rmgr("requeue", "--name", "sh", "--state", "cancelled", "--mem", "5M")
    whole, *elements = lab.json("jobs", array, "--elements")
    assert (whole["counts"]["pending"], len(elements)) == (700, 600)
    assert {job["request"]["mem"] for job in (whole, *elements, lab.job(f"{array}.700"))} == {5 * M}


def test_from_start_drops_the_checkpoint(lab):
    lab.start(CONFIG)
    (lab.work / "input").touch()
    shell = f"echo x >>ckpt; rmgr checkpoint; wc -l <ckpt; [ -e {lab.work}/stay ] && exec sleep 99; false"
    job = lab.rmgr(
        "submit", "--send", "input", "--checkpoint", "ckpt", "--", "sh", "-c", shell
    ).stdout.strip()

    def counts():
        return [word for word in lab.rmgr("logs", job, status=None).stdout.split("\n") if word.isdigit()]

    for options in ((), ("--from-start",)):
        lab.wait(job)
        lab.rmgr("requeue", job, *options)
    lab.wait(job)
    (lab.work / "stay").touch()
    lab.rmgr("requeue", job)
    eventually(lambda: counts() == ["1", "2", "1", "2"], counts)
    lab.rmgr("requeue", job, "--from-start")
    eventually(lambda: counts() == ["1", "2", "1", "2", "1"], counts)
    shared = lab.wait(lab.submit("false", checkpoint="ckpt"))["id"]
    assert "remove 'ckpt' there" in lab.rmgr("requeue", shared, "--from-start", status=1).stderr


def test_a_kill_of_running_elements_in_slices_spares_those_that_start_meanwhile(lab):
    lab.start("[hosts.a]\nslots = 2", prefix=(sys.executable, "-c", ONE_AT_A_TIME))
    array = lab.submit(
        "[ $RMGR_ARRAY_INDEX -gt 2 ] || exec sleep 1000; until [ -e go ]; do sleep 0.1; done", array="1-4"
    )
    eventually(lambda: lab.job(array)["counts"]["running"] == 2)
    lab.rmgr("kill", "--state", "running")
    (lab.work / "go").touch()
    assert {k: n for k, n in lab.wait(array)["counts"].items() if n} == {"done": 2, "cancelled": 2}
