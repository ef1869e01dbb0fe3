"""Unmodified tools on Slurm's commands, each through a lock and a restart of the master.

Their scripts are in flows/. This file's name keeps it out of the everyday suite; scripts/test-workflows runs it.
"""

import re
import shutil
import subprocess

import pytest

from tests.compat.installed import Site
from tests.e2e.lab import ROOT, Counter, eventually

pytestmark = pytest.mark.timeout(900)
# These tools take long to start on a busy machine, and Snakemake asks ever more seldom.
PATIENCE_SECONDS = 240
SLOTS = '[hosts."*"]\nslots = 2\n'
SPY = """#!/bin/sh
touch {work}/asking
answer=$({real} "$@") || exit
[ -z "$answer" ] || printf '%s\\n' "$answer" | tee {work}/answer.$$
[ -z "$answer" ] || mv {work}/answer.$$ {work}/answer
"""


class Flow:
    """A tool that a user has started, in a directory with a copy of flows/."""

    def __init__(self, lab, line):
        self.lab, self.site, self._counter = lab, Site(lab, "slurm"), Counter(lab)
        shutil.copytree(ROOT / "tests/compat/flows", lab.work, dirs_exist_ok=True)
        commands = self.site.home / "bin"
        # The real Slurm may be installed too.
        assert self.site.env["PATH"].startswith(f"{commands}:")
        # Shows when the tool asks for its jobs' states, and what it is told.
        real = (commands / "sacct").rename(self.site.home / "sacct")
        (commands / "sacct").write_text(SPY.format(work=lab.work, real=real))
        (commands / "sacct").chmod(0o755)
        with open(lab.work / "tool.out", "w") as out, open(lab.work / "tool.err", "w") as err:
            self._tool = subprocess.Popen(
                line.split(),
                env=self.site.env,
                cwd=lab.work,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def read(self, name):
        try:
            return (self.lab.work / name).read_text()
        except FileNotFoundError:
            return ""

    def runs(self):
        return sorted(self.read("runs").splitlines())

    def jobs(self):
        return self.lab.api("GET", "/v1/jobs?all=true")["items"]

    def logs(self):
        paths = (path for end in ("out", "err", "log") for path in self.lab.work.rglob(f"*.{end}"))
        return "".join(f"\n--- {path}\n{path.read_text()[-3000:]}" for path in paths)

    def until(self, condition):
        eventually(lambda: condition() or self._tool.poll() is not None, self.logs, PATIENCE_SECONDS)
        assert condition(), self.logs()

    def until_runs(self, count):
        self.until(lambda: len(self.runs()) >= count)

    def next_answer(self):
        """Of a query that begins after this call. No tool asks twice at once."""
        self._until_made("asking")
        self._until_made("answer")
        return self.read("answer")

    def _until_made(self, name):
        (self.lab.work / name).unlink(missing_ok=True)
        self.until((self.lab.work / name).exists)

    def disturb(self, ids, hosts="a,b", told=None):
        """Locks the hosts and meanwhile kills the master. A tool that polls asks during both, and is `told` a state."""
        lab = self.lab
        self._counter.moves()
        lab.rmgr("lock", hosts)
        self._until_all(ids, "suspended")
        eventually(self._counter.stands_still)
        stopped_at = self._counter.count()
        if told:
            answer = self.next_answer()
            assert len(re.findall(rf"(?m)^[0-9_]+[| ]+{told}", answer)) == len(ids), answer
        lab.master.kill()
        if told:
            self._until_made("asking")
        lab.master.start()
        for host in lab.agents:
            lab.until_host(host, "locked" if host in hosts.split(",") else "busy")
        self._until_all(ids, "suspended")
        assert self._counter.count() == stopped_at
        lab.rmgr("unlock", hosts)
        self._until_all(ids, "running")
        self._counter.moves()

    def _until_all(self, ids, state):
        for id in ids:
            self.lab.until(id, state)

    def release(self):
        self._counter.finish()

    def result(self):
        """What the tool has printed, once it has succeeded and left no job."""
        self.until(lambda: self._tool.poll() is not None)
        assert self._tool.returncode == 0, self.logs()
        eventually(lambda: all(job["finished"] for job in self.jobs()), self.jobs)
        return self.read("tool.out")

    def ends(self, *ids):
        """Each job's state and number of attempts. Without ids, of all."""
        return [(job["state"], job["attempt"]) for job in (map(self.lab.job, ids) if ids else self.jobs())]

    def close(self):
        self._tool.kill()
        self._tool.wait()


@pytest.fixture
def start(lab):
    flows = []
    yield lambda line: flows.append(Flow(lab, line)) or flows[-1]
    for flow in flows:
        flow.close()


@pytest.fixture
def local(lab):
    lab.start(SLOTS, hosts=("a", "b"))


@pytest.fixture
def apart(network):
    """Hosts whose names resolve, and whose ports no other test can take."""
    network.start(SLOTS, hosts=("a", "b"))


def test_snakemake(local, start):
    flow = start("snakemake --executor slurm --jobs 2 --slurm-init-seconds-before-status-checks 1")
    flow.until_runs(2)
    flow.disturb(["1", "2"], told="SUSPENDED")
    flow.release()
    flow.result()
    assert flow.read("sum.txt") == "25 2\n"
    assert flow.runs() == ["add", "square 3", "square 4"]
    assert flow.ends() == [("done", 1)] * 3


def test_an_array_of_submitit(local, start):
    flow = start("python submitit_array.py")
    flow.until_runs(2)
    flow.disturb(["1.0", "1.1"], told="RUNNING")
    assert flow.runs() == ["square 2", "square 3"]
    flow.release()
    assert flow.result() == "[4, 9, 16]\n"
    assert flow.runs() == ["square 2", "square 3", "square 4"]
    assert flow.ends("1.0", "1.1", "1.2") == [("done", 1)] * 3


def test_a_job_of_submitit_checkpoints_and_requeues_itself(local, start):
    flow = start("python submitit_requeue.py")
    flow.until_runs(1)
    flow.disturb(["1"], told="RUNNING")
    flow.site.run("scancel 1 --signal USR2")
    assert flow.result() == "1 1\n"
    assert flow.runs() == ["first half", "second half"]
    assert flow.ends() == [("done", 2)]


def test_dask(local, start):
    flow = start("python dask_sum.py")
    flow.until_runs(2)
    flow.disturb(["1", "2"])
    flow.release()
    assert flow.result() == "25\n"
    assert flow.runs() == ["add", "square 3", "square 4"]
    assert [attempts for _, attempts in flow.ends()] == [1, 1]


def test_parsl_with_a_block_of_two_hosts(local, start):
    flow = start("python parsl_sum.py")
    flow.until_runs(2)
    flow.disturb(["1"], hosts="b", told="RUNNING")
    flow.release()
    assert flow.result() == "25\n"
    assert flow.runs() == ["add", "square 3", "square 4"]
    assert [attempts for _, attempts in flow.ends()] == [1]


def test_torchrun_over_two_hosts(apart, start):
    flow = start("sbatch --wait torchrun.sh")
    flow.until_runs(2)
    flow.disturb(["1"], hosts="b")
    flow.release()
    flow.result()
    assert flow.runs() == ["start on a", "start on b", "total 3 on a", "total 3 on b"]
    assert flow.ends() == [("done", 1)]


def test_lightning_over_two_hosts_checkpoints_and_requeues_itself(apart, start):
    flow = start("sbatch --wait lightning.sh")
    flow.until(lambda: {"0 holds", "1 holds"} <= set(flow.runs()))
    flow.disturb(["1"], hosts="a")
    flow.site.run("scancel --signal USR1 1")
    flow.result()
    steps = [f"step {step} of {rank} in attempt {1 + step // 2}" for step in range(4) for rank in (0, 1)]
    assert flow.runs() == ["0 holds", "1 holds", *steps, "weight 6.0 on a", "weight 6.0 on b"]
    assert flow.ends() == [("done", 2)]
