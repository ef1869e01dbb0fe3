"""What must hold with any NVIDIA GPU. scripts/test-gpu runs these on real ones, and the everyday suite on stand-ins."""

import contextlib
import os
import pwd
import re
from pathlib import Path

import pytest

from tests.e2e.lab import Counter, eventually
from tests.gpus.rigs import RELEASING, refused

pytestmark = pytest.mark.slow


def free_cards(rig):
    cards = [card for card in rig.cards() if not card["withheld"]]
    if not cards:
        pytest.fail(f"no GPU is free: {rig.cards() or rig.lab.rmgr('doctor', at='a', status=None).stdout}")
    return cards


def gpus_of(job):
    return job["hosts"][0]["gpus"]


def bare(uuids):
    return [uuid[4:] for uuid in uuids]


def test_each_job_finds_its_own_gpu_by_number(rig, cgroup):
    lab, cards = rig.start("[hosts.a]\nslots = 64", cgroup).lab, free_cards(rig)
    assert all(card["model"] for card in cards)
    wait = "until [ -e go ]; do sleep 0.05; done"
    shell = (
        f"echo $CUDA_VISIBLE_DEVICES $RMGR_GPUS; {rig.program} list; {wait}; rmgr exec a {rig.program} list"
    )
    ids = [rig.submit(shell, gpus=1) for _ in cards]
    jobs = [lab.until(id, "running") for id in ids]
    assert {uuid for job in jobs for uuid in gpus_of(job)} == {card["uuid"] for card in cards}
    # The task is started by an agent that did not start the job.
    rig.agent.kill()
    rig.agent.start()
    (lab.work / "go").touch()
    for job in jobs:
        assert lab.wait(job["id"])["state"] == "done", lab.output(job["id"])
        name, uuid, *seen = lab.output(job["id"]).split()
        assert [uuid] == gpus_of(job) and seen == 2 * bare([uuid])
        assert name.isdigit() or any(card["uuid"].startswith("MIG") for card in cards)
    if not any(card["uuid"].startswith("MIG") for card in cards):
        job, seen = rig.run(f"{rig.program} list", gpus=len(cards))
        assert seen == bare(gpus_of(job))
    assert rig.run(f"{rig.program} list")[1] == []


def test_a_job_can_open_only_its_own_gpus(rig):
    lab, _ = rig.start().lab, free_cards(rig)
    if "gpus:bpf" not in lab.host()["features"]:
        said = lab.rmgr("doctor", at="a", status=None).stdout
        pytest.skip(f"no device filter here: {re.search('only CUDA_VISIBLE.*', said)[0]}")
    cheat = f"env -u CUDA_VISIBLE_DEVICES {rig.program} list"
    job, seen = rig.run(cheat, gpus=1)
    assert seen == bare(gpus_of(job))
    assert rig.run(cheat)[1] == []
    nodes = {path.name for path in rig.dev.glob("nvidia[0-9]*")}
    assert nodes and nodes <= set(rig.run(refused(rig.dev))[1])
    assert len(nodes - set(rig.run(refused(rig.dev), gpus=1)[1])) == 1


def test_jobs_choose_by_model_and_memory(rig):
    lab, card = rig.start().lab, max(free_cards(rig), key=lambda card: card["mem"] or 0)
    job, _ = rig.run("true", gpu_model=card["model"].lower().replace(" ", "_"), gpu_mem=card["mem"])
    assert next(each for each in rig.cards() if [each["uuid"]] == gpus_of(job))["model"] == card["model"]
    assert card["model"] in lab.rmgr("why", rig.submit("true", gpu_mem=2**45)).stdout
    assert card["model"] in lab.rmgr("hosts").stdout


def test_a_computation_outside_withholds_its_gpu_and_a_job_does_not(rig):
    lab, cards = rig.start().lab, free_cards(rig)
    with rig.outsider(cards[0]["uuid"]) as process:
        why = eventually(lambda: rig.cards()[cards[0]["index"]]["withheld"])
        assert why == f"is in use by python3 (pid {process.pid}) of {pwd.getpwuid(os.geteuid()).pw_name}"
        id = rig.submit(f"exec {rig.program} hold 64 gpu", gpus=len(cards))
        assert why in lab.rmgr("why", id).stdout and why.removeprefix("is ") in lab.rmgr("hosts").stdout
        before = lab.host()["load"].get("gpu_mem")
    lab.until(id, "running")
    eventually(lambda: (lab.work / "gpu").exists() and lab.host()["load"].get("gpu_mem") != before)
    lab.wait_for_ticks(50)
    assert [
        (rig.cards()[card["index"]]["withheld"], rig.cards()[card["index"]]["job"]) for card in cards
    ] == [(None, id)] * len(cards)


def test_a_jobs_gpu_time_use_and_memory_are_recorded(rig):
    lab, _ = rig.start().lab, free_cards(rig)
    id, counter = rig.hold(1024)
    is_whole = not gpus_of(lab.job(id))[0].startswith("MIG")

    def measured():
        (attempt,) = lab.api("GET", f"/v1/jobs/{id}/stats")["attempts"]
        return (attempt["peak_gpu_mem"] or 0) >= 2**30 and (attempt["gpu_use"] or not is_whole)

    eventually(lambda: lab.job(id)["run_seconds"] > 4 and measured())
    counter.finish()
    job, (attempt,) = lab.wait(id), lab.json("stats", id)["attempts"]
    # A context takes some hundreds of megabytes of its own.
    assert 2**30 <= attempt["peak_gpu_mem"] == job["peak_gpu_mem"] < 3 * 2**30
    assert 0 < attempt["gpu_use"] <= 1 if is_whole else attempt["gpu_use"] is None
    (row,) = lab.json("usage")
    assert row["gpu_seconds"] == pytest.approx(job["run_seconds"], abs=0.01)
    assert "GPU_USE" in lab.rmgr("stats", id).stdout and "GPU_USE" in lab.rmgr("jobs", "-a", "--usage").stdout


def test_a_desktop_withholds_no_gpu(rig):
    rig.open_desktop()
    desktops = [
        device["uuid"]
        for device in rig.survey()["devices"]
        if any(client["computes"] for client in device["clients"])
        and all(client["draws"] and (client["mem"] or 0) < 2**30 for client in device["clients"])
    ]
    if not desktops:
        pytest.skip("no GPU has just a desktop with a program of type C+G: open a file manager or a browser")
    rig.start()
    assert [card["withheld"] for card in rig.cards() if card["uuid"] in desktops] == [None] * len(desktops)


def test_an_idle_agent_holds_no_device_open(rig):
    def holds():
        links = []
        for pid in (rig.agent.process.pid, *rig.helpers()):
            for fd in Path(f"/proc/{pid}/fd").glob("*"):
                with contextlib.suppress(OSError):
                    links.append(os.readlink(fd))
        return any(map(rig.is_gpu_device, links))

    lab, _ = rig.start().lab, free_cards(rig)
    id, counter = rig.hold()
    eventually(holds)
    counter.finish()
    lab.wait(id)
    eventually(lambda: not any(holds() or lab.wait_for_ticks(1) for _ in range(8)))
    loaded = Path(f"/proc/{rig.agent.process.pid}/maps").read_text()
    assert "libnvidia-ml" not in loaded and "libcuda" not in loaded


def test_a_suspended_jobs_memory_leaves_the_gpu_and_comes_back_when_there_is_room(rig, cgroup):
    rig.require_checkpoints()
    lab, _ = rig.start(RELEASING, cgroup).lab, free_cards(rig)
    id, counter = rig.hold(1024)
    lab.rmgr("lock", "a")
    rig.says(id, "gpus_released")
    assert counter.stands_still() and Counter(lab, "gpu.cpu").stands_still()
    with rig.outsider(gpus_of(lab.job(id))[0], -512):
        lab.rmgr("unlock", "a")
        assert rig.says(id, "needs_gpu_room") in lab.rmgr("why", id).stdout
        assert lab.job(id)["state"] == "suspended" and counter.stands_still()
    counter.moves()
    assert lab.until(id, "running")["reasons"] == []
    counter.finish()
    assert lab.wait(id)["state"] == "done", lab.output(id)


def test_a_released_job_outlives_its_agent_and_can_save_its_work_when_it_is_killed(rig):
    rig.require_checkpoints()
    lab, _ = rig.start(RELEASING).lab, free_cards(rig)
    id, _ = rig.hold()
    lab.rmgr("suspend", id)
    rig.says(id, "gpus_released")
    rig.agent.kill()
    rig.agent.start()
    lab.rmgr("kill", id)
    assert lab.wait(id)["state"] == "cancelled" and (lab.work / "gpu.saved").exists()
