import os
import sys
import threading
import time
from types import SimpleNamespace as Record

import psutil
import pytest

from rmgr.model.indices import BUILT_IN_INDICES
from rmgr_agent.load import sampler as sampler_module
from rmgr_agent.load.facts import static_facts, usable_cpus
from rmgr_agent.load.gpus import Gpus
from rmgr_agent.load.sampler import Sampler
from tests.agent.load.standins import until

NOT_SUPPORTED, NOT_FOUND, GPU_IS_LOST = 3, 6, 15


class NvmlError(Exception):
    def __init__(self, value):
        self.value = value


def gpu(use=0, computing=(), shares=None):
    return Record(use=use, computing=computing, shares=shares or NOT_FOUND)


def install_nvml(monkeypatch, *devices):
    def given(value):
        if isinstance(value, int):
            raise NvmlError(value)
        return value

    module = Record(
        NVMLError=NvmlError,
        NVML_ERROR_NOT_FOUND=NOT_FOUND,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(devices),
        nvmlDeviceGetHandleByIndex=lambda position: position,
        nvmlDeviceGetUUID=lambda handle: f"GPU-{handle}",
        nvmlDeviceGetUtilizationRates=lambda handle: Record(gpu=devices[handle].use),
        nvmlDeviceGetMemoryInfo=lambda handle: Record(free=2**30),
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [
            Record(pid=pid) for pid in given(devices[handle].computing)
        ],
        nvmlDeviceGetProcessUtilization=lambda handle, since: [
            Record(pid=pid, smUtil=share, timeStamp=1) for pid, share in given(devices[handle].shares).items()
        ],
    )
    monkeypatch.setitem(sys.modules, "pynvml", module)
    return module


@pytest.fixture
def sampler(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    sampler = Sampler()
    yield sampler
    sampler.close()


def test_static_facts():
    assert usable_cpus() == psutil.Process().cpu_affinity()
    assert static_facts() == {
        "ncpus": len(usable_cpus()),
        "physmem": psutil.virtual_memory().total,
        "arch": os.uname().machine,
        "os": "linux",
    }


async def test_the_first_sample_has_every_index_that_can_be_measured(sampler):
    await sampler.start()
    load = sampler.sample()
    assert set(load) <= set(BUILT_IN_INDICES) - {"gpu_ut", "gpu_mem", "gpu_other"}
    assert set(load) >= {"it", "ls", "ut", "ut_other", "pg", "io", "mem", "swp", "r15s", "r1m", "r15m"}
    assert 0 <= load["ut_other"] <= load["ut"] <= 1
    assert load["mem"] == pytest.approx(psutil.virtual_memory().available, rel=0.3)
    await until(lambda: "tmp" in sampler.sample())
    assert sampler.loadave() >= 0
    assert (sampler.gpu_ids, sampler.gpus_in_use()) == ([], [])
    assert sampler.sources()["gpu"].startswith("no: the extra")


@pytest.mark.alone
async def test_a_real_hog_shows_in_ut_other(sampler, puppet):
    await sampler.start()
    puppet("hog").ask("in_child(burn, 30)")
    await until(lambda: sampler.sample()["ut_other"] > 0.1 / os.cpu_count())


def test_rates_span_half_a_second_however_often_they_are_asked_for(sampler, monkeypatch):
    now = Record(seconds=0.0, read=0.0)
    monkeypatch.setattr(sampler_module, "time", Record(monotonic=lambda: now.seconds))
    monkeypatch.setattr(sampler_module, "_paging_totals", lambda: {"io": now.read})

    def rate_at(seconds, read):
        now.seconds, now.read = seconds, read
        return sampler.sample().get("io")

    assert rate_at(0, 0) is None
    assert rate_at(1, 1000) == 1000
    assert rate_at(1.002, 1100) == 1000
    assert rate_at(1.1, 1100) == pytest.approx(1000)
    assert rate_at(2.1, 1100) == 0


async def test_a_hung_mount_makes_only_tmp_unknown(monkeypatch):
    monkeypatch.setattr(sampler_module, "_TMP_EVERY_SECONDS", 0.02)
    sampler, mount_returns = Sampler(), threading.Event()
    await sampler.start()
    try:
        await until(lambda: "tmp" in sampler.sample())
        statvfs = os.statvfs
        monkeypatch.setattr(os, "statvfs", lambda path: mount_returns.wait() and statvfs(path))
        await until(lambda: "tmp" not in sampler.sample())
        assert "mem" in sampler.sample()
        mount_returns.set()
        await until(lambda: "tmp" in sampler.sample())
    finally:
        mount_returns.set()
        sampler.close()


async def test_start_waits_for_a_slow_driver_to_list_its_gpus(sampler, monkeypatch):
    nvml = install_nvml(monkeypatch, gpu(), gpu(50, [os.getpid()], {os.getpid(): 50}))
    nvml.nvmlInit = lambda: time.sleep(0.2)
    await sampler.start()
    assert (sampler.gpu_ids, sampler.gpus_in_use()) == (["GPU-0", "GPU-1"], [1])
    assert sampler.sample().items() >= {"gpu_ut": 0.25, "gpu_mem": 2**31, "gpu_other": 0.5}.items()


def test_jobs_and_display_servers_withhold_no_gpu(monkeypatch, puppet):
    job, display, ended = puppet("rmgr-keeper").pid, puppet("Xorg").pid, puppet("job")
    ended.end()
    install_nvml(monkeypatch, gpu(90, [job], {job: 60, ended.pid: 30}), gpu(4, [display], {display: 4}))
    gpus = Gpus()
    assert (gpus.read()["gpu_other"], gpus.in_use) == (0.04, [])


def test_gpu_other_where_nvml_has_no_figures_by_process(monkeypatch, puppet):
    job, person = puppet("rmgr-keeper").pid, os.getpid()
    install_nvml(monkeypatch, device := gpu(80, shares=NOT_SUPPORTED))
    gpus = Gpus()
    for computing, other, in_use in (
        ([job], 0, []),
        ([person], 0.8, [0]),
        ([job, person], None, [0]),
        (GPU_IS_LOST, None, [0]),
    ):
        device.computing = computing
        assert (gpus.read().get("gpu_other"), gpus.in_use) == (other, in_use)
