"""Seeded random requests go to Debian's Slurm and to rmgr, and each script and task writes down its variables.

This file's name keeps it out of the everyday suite; scripts/test-slurm runs it.
Whatever it lets differ is in the table of differences in docs/reference/slurm.md.
"""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from ClusterShell.NodeSet import NodeSet

from tests.compat.installed import Site
from tests.compat.realslurm import RealSlurm
from tests.e2e.lab import ROOT, Lab, eventually

SEEDS = range(*map(int, os.environ.get("RMGR_TEST_SEEDS", "0-60").split("-")))
NODES, CPUS, GPUS = ("n01", "n02", "n03"), 4, 2
SCRIPT = """#!/bin/sh
mkdir {seed}; cd {seed}; env >job
# What Slurm does by itself from 23.11 on, and did before 22.05.
[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
srun sh -c 'env >bare.$SLURM_PROCID'
srun {step} sh -c 'env >step.$SLURM_PROCID'
"""
# They name this very job, or are in the manual's rows of variables.
NOT_COMPARED = re.compile(
    r"SLURM_(JOB_?ID|CONF|SUBMIT_(DIR|HOST)|JOB_QOS|(JOB|STEP)_GPUS|LAUNCH_NODE_IPADDR|SRUN_COMM_HOST|TASK_PID"
    r"|PRIO_PROCESS|UMASK|NODE_ALIASES|WORKING_CLUSTER|TOPOLOGY_ADDR_PATTERN|TRES_BIND|.*_PORT|.*_PACK_GROUP_0)"
)
# The least default that Slurm can have, and a job with no GPU.
AS_IF_UNSET = {("SLURM_MEM_PER_CPU", "1"), ("CUDA_VISIBLE_DEVICES", "")}
NEVER = re.compile("PartitionConfig|PartitionNodeLimit|BadConstraints")


def drawn(seed):
    """The options of a job, and of a step in it."""
    dice = random.Random(seed)

    def some(*choices):
        return {name: dice.choice(values) for chance, name, values in choices if dice.random() < chance}

    gpus = dice.choice(["--gpus-per-node", "--gpus-per-task", "--gpus", "--gres"])
    job = some(
        (0.5, "-N", [1, 2, 2, 3, "1-2", "2-3"]),
        (0.55, "-n", range(1, 10)),
        (0.3, "--ntasks-per-node", range(1, 5)),
        (0.35, "-c", [1, 2, 2, 3]),
        (0.3, gpus, ["gpu:1", "gpu:2"] if gpus == "--gres" else [1, 2]),
        (0.25, dice.choice(["--mem", "--mem-per-cpu"]), [200, 500]),
        (0.1, "--exclusive", [""]),
        (0.1, "-m", ["block", "cyclic"]),
    )
    step = some(
        (0.4, "-N", range(1, host_range(job)[0] + 1)),
        (0.7, "-n", range(1, job.get("-n", job.get("--ntasks-per-node", 2)) + 1)),
        (0.2, "--ntasks-per-node", [1, 2]),
        (0.2, "-c", [1, 2]),
        (0.2, "-m", ["block", "cyclic"]),
        (0.2, "--exact", [""]),
    )
    return job, step


def host_range(job):
    return [int(each) for each in str(job.get("-N", 1)).split("-")]


def typed(options):
    return " ".join(f"{name} {value}" for name, value in options.items())


class System:
    def __init__(self, run, work):
        self._run, self._work = run, work

    def variables(self, seed, job, step):
        """Of the script and of the tasks of each step, by rank. None if the job is refused or can never start."""
        said = self._run(f"sbatch --parsable -J job {typed(job)}", SCRIPT.format(seed=seed, step=typed(step)))
        if said.returncode:
            return None
        eventually(lambda: not (left := self._left()) or NEVER.search(left), self._left)
        if self._left():
            self._run(f"scancel {said.stdout}", "")
            return None
        directory = self._work / str(seed)
        hosts = list(NodeSet(self._read(directory / "job")["SLURM_JOB_NODELIST"]))
        return {
            part: [
                self._by_position(self._read(path), hosts)
                for path in sorted(directory.glob(f"{part}*"), key=lambda it: int(it.suffix[1:] or 0))
            ]
            for part in ("job", "bare", "step")
        }

    def _left(self):
        return self._run("squeue -ho %r", "").stdout

    @staticmethod
    def _read(path):
        pairs = re.findall(r"(?m)^(SLURM\w+|CUDA_VISIBLE_DEVICES)=(.*)$", path.read_text())
        return dict(pair for pair in pairs if not NOT_COMPARED.fullmatch(pair[0]) and pair not in AS_IF_UNSET)

    @staticmethod
    def _by_position(variables, hosts):
        """Which of the idle hosts a job gets is each scheduler's own choice."""
        for name in filter(re.compile("NODELIST|NODENAME|TOPOLOGY").search, variables):
            variables[name] = [hosts.index(host) for host in NodeSet(variables[name])]
        return variables


@pytest.fixture(scope="module")
def systems():
    slurm, lab = RealSlurm(NODES, CPUS, GPUS), Lab()
    try:
        lab.start(f'[hosts."*"]\nslots = {CPUS}\ngpus = {GPUS}', hosts=NODES)
        site = Site(lab, "slurm")
        slurm.until_idle()
        yield System(slurm.run, slurm.work), System(lambda *words: site.run(*words, status=None), lab.work)
    finally:
        slurm.close()
        lab.close()


SHAPE = re.compile("NODELIST|NNODES|NUM_NODES|CPUS_ON_NODE|CPUS_PER_NODE|_TASKS_PER_NODE|GPUS_ON_NODE|CUDA")


def counts(folded):
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", folded)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


def without(pattern, processes):
    return [{name: it for name, it in each.items() if not re.search(pattern, name)} for each in processes]


def compare_jobs(job, theirs, ours):
    """Returns the row of the manual that explains a difference, if the two jobs' shapes differ."""
    if not theirs and not ours:
        return None
    if not theirs:
        assert {"-n", "--ntasks-per-node"} <= job.keys(), "only rmgr runs it"
        return "`-n` with `--ntasks-per-node`"
    [script] = theirs["job"]
    if not ours:
        if max(counts(script["SLURM_TASKS_PER_NODE"])) * job.get("-c", 1) > CPUS:
            return "`-c`"
        assert job.get("--gpus", 0) % job.get("-n", 1), "only Slurm runs it"
        return "`--gpus`"
    if theirs["job"] == ours["job"]:
        return None
    assert "-n" in job, (theirs["job"], ours["job"])
    assert without(SHAPE, theirs["job"]) == without(SHAPE, ours["job"])
    tasks = counts(ours["job"][0]["SLURM_TASKS_PER_NODE"])
    assert sum(tasks) == job["-n"] == len(ours["bare"])
    assert tasks == sorted(tasks, reverse=True)
    if "--ntasks-per-node" in job:
        assert max(tasks) <= job["--ntasks-per-node"]
        return "`-n` with `--ntasks-per-node`"
    if len(tasks) != int(script["SLURM_NNODES"]):
        assert host_range(job)[0] <= len(tasks) < int(script["SLURM_NNODES"])
        return "`-n` with a range of hosts"
    assert job.keys() & {"-N", "--exclusive"}, (theirs["job"], ours["job"])
    return "`-n` with `-N` or `--exclusive`"


def compare_steps(job, step, theirs, ours):
    """Of the tasks of one step, in jobs of one shape."""
    if theirs == ours:
        return None
    if not theirs:
        assert step, "only rmgr runs it"
        return "A step's size"
    if each := step.get("--ntasks-per-node"):
        assert set(counts(theirs[0]["SLURM_STEP_TASKS_PER_NODE"])) != {each}, (theirs, ours)
        return "A step's size"
    if "--exclusive" in job and without("GPUS_ON_NODE|CUDA", theirs) == without("GPUS_ON_NODE|CUDA", ours):
        return "`--exclusive`"
    assert "-c" in job, (theirs, ours)
    shares = "CPUS_ON_NODE|GPUS_ON_NODE|CUDA" if "--exclusive" in job else "CPUS_ON_NODE"
    assert without(shares, theirs) == without(shares, ours)
    return "The job's `-c`"


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_request_gives_the_same_job(systems, seed):
    job, step = drawn(seed)
    print(f"sbatch {typed(job)}; srun {typed(step)}")
    with ThreadPoolExecutor() as both:
        theirs, ours = both.map(lambda system: system.variables(seed, job, step), systems)
    rows = {compare_jobs(job, theirs, ours)}
    if theirs and rows == {None}:
        rows = {compare_steps(job, {}, theirs["bare"], ours["bare"])}
        rows.add(compare_steps(job, step, theirs["step"], ours["step"]))
    for row in rows - {None}:
        print("differs in", row)
        assert f"\n| {row} |" in (ROOT / "docs/reference/slurm.md").read_text()
