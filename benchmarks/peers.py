"""The peers, each measured by this module in network, process, mount and host-name namespaces of its own."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.stack import ROOT, Figures, spread, timed, until
from benchmarks.witness import (
    MORE_RANKS,
    OUTPUT_BYTES,
    Ticker,
    more_ranks_script,
    more_ranks_seconds,
    output_seconds,
    start_delays,
)

_TRIALS, _JOBS, _CUT_OFF_SECONDS = 7, 2000, 20
_HOST = "peer"
_SLURM = """ClusterName=bench
SlurmctldHost={host}
SlurmUser=root
AuthInfo=socket={directory}/munge.sock
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MaxArraySize=10000
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_SLURM_TUNED = "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1\n"
_GRID_ENGINE = "/usr/lib/gridengine"
_GRID_ENGINE_TUNED = {
    "schedule_interval": "0:0:1",
    "flush_submit_sec": "1",
    "flush_finish_sec": "1",
    "job_load_adjustments": "NONE",
}


def measure_peers(benchmark: str, options: Namespace) -> Figures:
    if options.tiny or options.no_peers:
        return {}
    figures: Figures = {}
    for name, (installed, _) in PEERS.items():
        if benchmark == "streams" and name != "slurm":
            continue
        if not installed():
            figures[name] = "not installed"
        elif os.geteuid() != 0:
            figures[name] = "needs root"
        else:
            figures[name] = _measure_apart(name, benchmark)
    return {name: found for name, found in figures.items() if found}


def _measure_apart(name: str, benchmark: str) -> Figures | str:
    with tempfile.TemporaryDirectory(prefix="rmgr-peer-", dir="/var/tmp") as directory:
        # The shell stays as the first process, to reap orphans. All in the namespaces ends with it.
        inside = (
            shlex.join([sys.executable, "-m", "benchmarks.peers", name, benchmark, directory]) + "; exit $?"
        )
        apart = ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]
        done = subprocess.run(
            [*apart, "sh", "-c", inside], cwd=ROOT, capture_output=True, text=True, timeout=900
        )
    return (
        f"failed: {done.stderr[-500:]}" if done.returncode else dict(json.loads(done.stdout.splitlines()[-1]))
    )


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command}: {done.stderr}{done.stdout}")
    return done.stdout.strip()


def _background(*command: str | Path) -> None:
    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _rate(directory: Path, submit_array: Callable[[str], object]) -> Figures:
    """Each job adds a line to a file, so that one which is cut off can still be counted."""
    ran, began = directory / "ran", time.perf_counter()
    ran.touch()
    submit_array(f"echo >>{ran}")
    until(lambda: ran.stat().st_size >= _JOBS or time.perf_counter() - began > _CUT_OFF_SECONDS, pause=0.05)
    return {"per_second": round(ran.stat().st_size / (time.perf_counter() - began), 1)}


def _slurm(directory: Path, benchmark: str, tuned: bool) -> Figures:
    (key := directory / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o400)
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    _background("munged", "--foreground", "--force", f"--socket={directory}/munge.sock", *files)
    until((directory / "munge.sock").exists)
    names, cpus = (("a", "b"), (MORE_RANKS + 1) // 2) if benchmark == "streams" else ((_HOST,), 16)
    nodes = (
        f"NodeName={name} NodeHostname={_HOST} Port={7000 + n} CPUs={cpus}" for n, name in enumerate(names)
    )
    conf = _SLURM.format(host=_HOST, directory=directory, nodes="\n".join(nodes))
    (directory / "slurm.conf").write_text(conf + _SLURM_TUNED * tuned)
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    _background("slurmctld", "-D")
    for name in names:
        _background("slurmd", "-D", "-N", name)
    until(
        lambda: subprocess.run(["sinfo", "-ho", "%t"], capture_output=True).stdout.strip() == b"idle",
        pause=0.2,
    )

    def sbatch(command: str, output: str = os.devnull, *more: str) -> str:
        return _output("sbatch", "--parsable", "-o", output, *more, "--wrap", command)

    if benchmark == "jobs":
        return _rate(directory, lambda command: sbatch(command, os.devnull, f"--array=1-{_JOBS}"))
    if benchmark == "streams":
        ranks = ["salloc", f"-n{MORE_RANKS + 1}", "bash", "-c", more_ranks_script("srun -n {} /bin/true")]
        return {
            "launch": spread([more_ranks_seconds(_output(*ranks)) for _ in range(_TRIALS)]),
            "output": spread([output_seconds(["srun"], OUTPUT_BYTES) for _ in range(3)]),
        }
    if benchmark == "cli":
        return {"sbatch": spread([timed(["sbatch", "--hold", "--wrap", "true"]) for _ in range(21)])}
    start = start_delays(
        directory, lambda command, output: sbatch(f"exec {shlex.join(command)}", output), _TRIALS
    )
    ticker = Ticker(directory)
    job = sbatch(f"exec {shlex.join(ticker.command)}")

    def resume() -> None:
        # A resume that comes too soon after its suspend is put off, and so is the next suspend.
        time.sleep(2.5)
        _output("scontrol", "resume", job)
        time.sleep(1.5)

    stop = ticker.stop_delays(lambda: _output("scontrol", "suspend", job), resume, _TRIALS)
    return {"submit_to_start": spread(start), "suspend_to_still": spread(stop)}


def _edit_with_qconf(directory: Path, show: list[str], load: str, name: str, changes: dict[str, str]) -> None:
    lines = _output("qconf", *show).replace("\\\n", "").splitlines()
    settings = dict(line.split(None, 1) for line in lines if not line.startswith("#")) | changes
    (directory / name).write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    _output("qconf", load, directory / name)


def _grid_engine(directory: Path, benchmark: str, tuned: bool) -> Figures:
    for number, folder in enumerate(("/var/lib/gridengine", "/var/spool/gridengine")):
        _output("cp", "-a", folder, directory / str(number))
        _output("mount", "--bind", directory / str(number), folder)
    Path("/var/lib/gridengine/default/common/act_qmaster").write_text(f"{_HOST}\n")
    os.environ |= {"SGE_ROOT": "/var/lib/gridengine", "SGE_CELL": "default"}
    _background(f"{_GRID_ENGINE}/sge_qmaster")
    until(lambda: subprocess.run(["qconf", "-as", _HOST], capture_output=True).returncode == 0, pause=0.5)
    _edit_with_qconf(directory, ["-sconf"], "-Mconf", "global", {"min_uid": "0", "min_gid": "0"})
    queue = {"qname": "bench", "hostlist": _HOST, "slots": "16", "load_thresholds": "NONE", "pe_list": "NONE"}
    _edit_with_qconf(directory, ["-sq"], "-Aq", "queue", queue)
    if tuned:
        _edit_with_qconf(directory, ["-ssconf"], "-Msconf", "scheduler", _GRID_ENGINE_TUNED)
    _background(f"{_GRID_ENGINE}/sge_execd")
    until(lambda: "-NA-" not in _output("qstat", "-f"), pause=0.5)

    def qsub(command: list[str], output: str = os.devnull, *more: str) -> str:
        return _output("qsub", "-terse", "-b", "y", "-shell", "no", "-j", "y", "-o", output, *more, *command)

    if benchmark == "jobs":
        return _rate(
            directory, lambda command: qsub(["/bin/sh", "-c", command], os.devnull, "-t", f"1-{_JOBS}")
        )
    if benchmark == "cli":
        return {"qsub": spread([timed(["qsub", "-h", "-b", "y", "true"]) for _ in range(21)])}
    start = start_delays(directory, qsub, _TRIALS if tuned else 3)
    ticker = Ticker(directory)
    job = qsub(ticker.command)
    stop = ticker.stop_delays(
        lambda: _output("qmod", "-sj", job), lambda: _output("qmod", "-usj", job), _TRIALS
    )
    return {"submit_to_start": spread(start), "suspend_to_still": spread(stop)}


def _hyperqueue(directory: Path, benchmark: str) -> Figures:
    if benchmark == "cli":
        return {}
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    client = LocalCluster(str(directory), WorkerConfig(16)).client()

    def submit(command: list[str], output: str | None, count: int = 1) -> object:
        job = Job()
        for _ in range(count):
            job.program(command, stdout=output, stderr=None)
        return client.submit(job)

    client.wait_for_jobs([submit(["/bin/true"], None)])
    if benchmark == "react":
        return {"submit_to_start": spread(start_delays(directory, submit, 31))}
    began = time.perf_counter()
    client.wait_for_jobs([submit(["/bin/true"], None, _JOBS)])
    return {"per_second": round(_JOBS / (time.perf_counter() - began), 1)}


PEERS: dict[str, tuple[Callable[[], object], Callable[[Path, str], Figures]]] = {
    "slurm": (
        lambda: shutil.which("slurmctld"),
        partial(_slurm, tuned=False),
    ),
    "slurm_tuned": (
        lambda: shutil.which("slurmctld"),
        partial(_slurm, tuned=True),
    ),
    "grid_engine": (Path(_GRID_ENGINE, "sge_qmaster").exists, partial(_grid_engine, tuned=False)),
    "grid_engine_tuned": (Path(_GRID_ENGINE, "sge_qmaster").exists, partial(_grid_engine, tuned=True)),
    "hyperqueue": (lambda: find_spec("hyperqueue"), _hyperqueue),
}


def _measure_inside(name: str, benchmark: str, scratch: str) -> None:
    if os.getppid() != 1:
        sys.exit("this changes the host's name and mounts, so only measure_peers may run it")
    directory = Path(scratch)
    directory.chmod(0o755)
    os.chdir(directory)
    (directory / "hosts").write_text(f"127.0.0.1 {_HOST} localhost\n")
    # With 127.0.0.1 alone, getaddrinfo finds no address for a caller that asks only for usable ones.
    network = "ip link set lo up; ip address add 127.0.0.2/8 dev lo"
    _output("sh", "-ec", f"hostname {_HOST}; {network}; mount --bind {directory}/hosts /etc/hosts")
    print(json.dumps(PEERS[name][1](directory, benchmark)), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _measure_inside(*sys.argv[1:])
