"""NVML's real binding on the stand-in library, and what the agent makes of a series of looks."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from rmgr_agent.gpus import helper, watch
from rmgr_agent.gpus.access import variables
from rmgr_agent.gpus.inventory import Inventory
from rmgr_agent.gpus.outsiders import BUSY_SECONDS, CALM_SECONDS, GAP_SECONDS, Outsiders
from rmgr_agent.gpus.survey import Client, Device, Survey
from rmgr_agent.gpus.use import GpuSample, sample_gpus
from tests.agent.load.standins import Puppet
from tests.e2e.lab import eventually
from tests.gpus.rigs import GPU_IS_LOST, RESET_REQUIRED, G, Machine, split_card

M = 2**20
NOT_SUPPORTED, NO_PERMISSION, VERSION_MISMATCH = 3, 4, 18


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    return machine


@pytest.fixture
def look(machine):
    inventory = Inventory()
    with helper.start("reader") as reader:

        def look():
            machine.update()
            reader.stdin.write(b"false\n")
            reader.stdin.flush()
            return inventory.take(msgspec.json.decode(reader.stdout.readline(), type=Survey), 1.0)

        yield look


@pytest.fixture
def job():
    keeper = Puppet("rmgr-keeper")
    yield keeper.pid
    keeper.end()


def test_a_jobs_use_leaves_out_the_desktop_and_is_unknown_where_it_cannot_be_told(machine, look, job):
    first, second, _ = (gpu.uuid for gpu in machine.gpus)
    machine.use(job, 0, mem=2 * G, percent=60)
    machine.use(os.getpid(), 0, "CG", 50 * M, percent=15)
    assert sample_gpus(look(), [first, second]) == (pytest.approx(0.6), 2 * G, {first})
    assert sample_gpus(look(), [second]) == (0, 0, set())
    machine.fail("nvmlDeviceGetProcessUtilization", NOT_SUPPORTED)
    assert sample_gpus(look(), [first]) == (None, 2 * G, {first})
    machine.gpus[1].error = GPU_IS_LOST
    assert sample_gpus(look(), [first, second]) == GpuSample()


def test_a_mig_instance_gives_a_jobs_memory_and_no_use(machine, look, job):
    machine.gpus = split_card()
    machine.use(job, 2, percent=60)
    assert sample_gpus(look(), [uuid := machine.gpus[2].uuid]) == (None, G, {uuid})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"clients": (Client(7, True, False, G),)}, GpuSample()),
        ({"lists_clients": False}, GpuSample()),
        ({"clients": (Client(7, True, False, of_job=True),)}, GpuSample(0.5, None, frozenset("u"))),
    ],
    ids=["another_pid_namespace", "no_list", "no_size"],
)
def test_what_the_driver_leaves_out_is_not_taken_for_zero(fields, expected):
    stock = Inventory().take(Survey((Device("u", "bus", use=0.5, other_use=0.0, **fields),)), 1.0)
    assert sample_gpus(stock, ["u"]) == expected


def test_the_indices_tell_jobs_from_others(machine, look, job):
    machine.use(job, 0, percent=60)
    machine.use(os.getpid(), 1, "CG", 50 * M, percent=15)
    stock = look()
    assert stock.load() == {"gpu_ut": 0.25, "gpu_mem": 75 * G - 50 * M, "gpu_other": 0.15}
    assert stock.withheld == {}

    machine.fail("nvmlDeviceGetProcessUtilization", NOT_SUPPORTED)
    assert [device.other_use for device in look().survey.devices] == [0, 0.15, 0]
    machine.use(os.getpid(), 0, percent=15)
    assert [device.other_use for device in look().survey.devices] == [None, 0, 0]


def test_a_client_of_mps_withholds_its_gpu(machine, look):
    machine.use(os.getpid(), 2, "M")
    assert f"(pid {os.getpid()})" in look().withheld[machine.gpus[2].uuid]


@pytest.mark.parametrize(
    ("error", "why"),
    [
        (GPU_IS_LOST, "is lost"),
        (RESET_REQUIRED, "needs a reset"),
        (999, "has failed (NVML says: Unknown Error)"),
    ],
)
def test_a_card_that_fails_keeps_its_place(machine, look, error, why):
    cards, machine.gpus[1].error = look().cards, error
    assert look()[2:] == (cards, {cards[1].uuid: why})
    machine.gpus[1].error = 0
    assert look()[2:] == (cards, {})


def test_a_driver_or_a_card_that_goes_away(machine, look):
    cards, gone = look().cards, machine.gpus.pop(0)
    assert look()[2:] == (cards, {gone.uuid: "is no longer listed by the driver"})
    machine.fail("computeMode", 2)
    assert look().withheld[cards[1].uuid] == "is in the compute mode Prohibited"
    machine.fail("nvmlInit", VERSION_MISMATCH)
    stock = look()
    assert stock.cards == cards and stock.load() == {}
    assert [("version mismatch" in why) for why in stock.withheld.values()] == [True] * 3


def test_splitting_a_card_replaces_it_with_its_instances(machine, look):
    machine.gpus.pop()
    look()
    whole, card, *instances = split_card()
    machine.gpus = [whole, card]
    assert look().withheld == {card.uuid: "is in MIG mode and has no instance"}
    machine.gpus += instances
    machine.use(os.getpid(), 3)
    stock = look()
    assert [each.uuid for each in stock.cards] == [gpu.uuid for gpu in (whole, *instances)]
    assert list(stock.withheld) == [instances[1].uuid]
    assert variables([whole.uuid], stock.survey, is_filtered=False)["CUDA_VISIBLE_DEVICES"] == whole.uuid


def test_an_agent_rests_while_nothing_has_a_gpu_open(machine, monkeypatch, tmp_path):
    machine.write("opened", "3\n")
    for name, value in {
        "_DRIVER_SIGNS": ["/"],
        "_OPENED": tmp_path / "opened",
        "EVERY_SECONDS": 0.01,
    }.items():
        monkeypatch.setattr(watch, name, value)
    gpus = watch.Gpus()
    try:
        gpus.load()
        eventually(lambda: gpus.stock.cards and gpus._reader is None)
        before = gpus.stock
        gpus.take("1-1")
        gpus.holders.clear()
        eventually(lambda: gpus.stock is not before and gpus._reader is None)
        machine.use(os.getpid(), 1)
        machine.write("opened", "7\n")
        eventually(lambda: gpus.withheld()[0] == (1,))

        monkeypatch.setattr(watch, "_HANG_SECONDS", 0.2)
        with machine.holding("nvmlInit"):
            eventually(lambda: gpus.withheld()[0] == (0, 1, 2))
            assert "has not answered" in gpus.withheld()[1][0] and gpus.load() == {}
    finally:
        gpus.close()


def test_the_agent_does_not_import_the_binding():
    code = "import json, sys, rmgr_agent.agent; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert "rmgr_agent.gpus.watch" in modules and "pynvml" not in modules


def judge(*looks):
    """Each is a time and the clients then. Returns whether the GPU was withheld at each."""
    outsiders = Outsiders()
    return [bool(outsiders.judge(Device("GPU-0", "", clients=tuple(clients)), at)) for at, *clients in looks]


def client(kind, mem, use=0.0, pid=7, name="nautilus", of_job=False):
    return Client(pid, "C" in kind, "G" in kind, mem, use, name, name and "olga", of_job)


@pytest.mark.parametrize(
    ("process", "at_once", "later"),
    [
        (client("CG", 60 * M, 0.05), False, False),
        (client("CG", None, None), False, False),
        (client("G", 3 * G, 0.1), False, False),
        (client("C", 200 * M), True, True),
        (client("CG", 4 * G), True, True),
        (client("CG", 300 * M, 0.9), False, True),
        (client("G", 300 * M, 0.9), False, True),
        (client("C", 9 * G, 1.0, of_job=True), False, False),
        (client("C", 9 * G, name=None), False, True),
    ],
)
def test_what_withholds_a_gpu(process, at_once, later):
    assert judge((0, process), (BUSY_SECONDS, process)) == [at_once, later]


def test_a_gpu_does_not_come_and_go():
    busy, calm = client("CG", M, 0.9), client("CG", M)
    assert not any(judge(*((second, busy if second % 4 else calm) for second in range(20))))
    end = BUSY_SECONDS + CALM_SECONDS
    looks = (BUSY_SECONDS, busy), (end - 1, calm), (end + GAP_SECONDS, calm)
    assert judge((0, busy), *looks) == [False, True, True, False]
    assert judge((0, client("C", M)), (1,), (GAP_SECONDS,)) == [True, True, False]


def test_a_jobs_process_that_has_just_ended_withholds_nothing():
    ended = client("C", G, name=None)
    assert not any(judge((0, client("C", G, of_job=True)), (1, ended), (2, ended)))


def test_the_largest_user_is_named():
    clients = client("C", M), client("C", G, pid=8, name="python"), client("CG", M, pid=9)
    why = Outsiders().judge(Device("GPU-0", "", clients=clients), 0)
    assert why == "is in use by python (pid 8) of olga, and 1 more"
