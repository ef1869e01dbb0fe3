"""An unmodified mpirun over three agents in separate network namespaces."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.e2e.lab import Counter, eventually, missing

CONFIG = "[hosts.a]\nslots = 2\n[hosts.b]\nslots = 2\n[hosts.c]\nslots = 1"
RANKS = [f"rank {rank} on {host} ({host}) sum 15 yes" for rank, host in enumerate("aabbc")]
# Debian has no Open MPI 5. Set this to the bin directory of one to test it too.
OPEN_MPI_5 = os.environ.get("RMGR_TEST_OPEN_MPI_5")
FLAVOURS = {"openmpi": "{}.openmpi", "mpich": "{}.mpich"} | (
    {"openmpi5": OPEN_MPI_5 + "/{}"} if OPEN_MPI_5 else {}
)
ENV = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Five ranks share this machine's few cores, and its one /dev/shm.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "UCX_TLS": "tcp,self",
}


@pytest.fixture(params=FLAVOURS)
def mpirun(request, lab):
    mpicc, mpirun = (shutil.which(FLAVOURS[request.param].format(name)) for name in ("mpicc", "mpirun"))
    if not (mpicc and mpirun):
        missing(request.param)
    source = Path(__file__).with_name("allreduce.c")
    subprocess.run(
        [mpicc, "-o", lab.work / "allreduce", source], check=True, env=lab.env | {"OMPI_CC": "gcc"}
    )
    # Open MPI puts the directory of a whole path first on PATH, where it would find the real srun.
    return mpirun if request.param == "openmpi5" else os.path.basename(mpirun)


def submit(lab, mpirun):
    words = (
        "submit",
        "--pe",
        "mpi",
        "-n",
        "5",
        "--hosts",
        "a,b,c",
        "--",
        "env",
        "EXPORTED=yes",
        mpirun,
        "./allreduce",
    )
    return lab.rmgr(*words, env=ENV | {"TMPDIR": str(lab.work)}).stdout.strip()


def cpu_of_the_job(lab, id):
    """The time on a CPU of each of its processes, by host."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            env = dict(
                entry.partition("=")[::2] for entry in Path(f"/proc/{pid}/environ").read_text().split("\0")
            )
            if (env.get("LAB"), env.get("RMGR_JOB_ID")) == (str(lab.root), id):
                found[env["RMGR_HOST"], pid] = Path(f"/proc/{pid}/schedstat").read_text().split()[0]
        except (OSError, ValueError):
            continue
    return found


def finish(lab, id):
    (lab.work / "stop").touch()
    assert lab.wait(id)["state"] == "done", lab.output(id)
    assert sorted(line for line in lab.output(id).splitlines() if line.startswith("rank")) == RANKS
    assert not cpu_of_the_job(lab, id)


def test_locking_one_host_freezes_the_ranks_on_all_three(network, mpirun, cgroup):
    lab = network.start(CONFIG, cgroup=cgroup)
    id = submit(lab, mpirun)
    ranks = [Counter(lab, f"rank{rank}") for rank in range(5)]
    eventually(lambda: all(rank.count() for rank in ranks) or lab.job(id)["finished"], lambda: lab.output(id))
    assert not lab.job(id)["finished"], lab.output(id)
    lab.rmgr("lock", "c")
    # Ranks that only waited for rank 4 would stop counting too, but would go on spinning.
    before = cpu_of_the_job(lab, id)
    lab.wait_for_ticks(6)
    assert (cpu_of_the_job(lab, id), {host for host, _ in before}) == (before, set("abc"))
    assert lab.job(id)["state"] == "suspended"
    lab.rmgr("unlock", "c")
    assert all(rank.moves() for rank in ranks)
    finish(lab, id)


def test_locks_that_land_during_start_up(network, mpirun):
    lab = network.start(CONFIG)
    lab.rmgr("queue", "pause", "normal")
    id, first_rank = submit(lab, mpirun), Counter(lab, "rank0")
    lab.api("PATCH", "/v1/queues/normal", {"paused": False})
    # Each lets the start-up go a little further, from before mpirun exists until the ranks are counting.
    for step in range(200):
        host = "bca"[step % 3]
        assert lab.api("PUT", f"/v1/hosts/{host}/lock?wait=30")["stopping"] == []
        before = cpu_of_the_job(lab, id)
        lab.wait_for_ticks(1)
        assert (lab.job(id)["state"], cpu_of_the_job(lab, id)) == ("suspended", before), lab.output(id)
        lab.api("DELETE", f"/v1/hosts/{host}/lock")
        if first_rank.count():
            break
        time.sleep(0.01 * 1.5 ** min(step, 10))
    assert step > 2
    finish(lab, id)
