"""The benchmarks of one real host: react, jobs, cli and agent."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import psutil

from benchmarks.peers import measure_peers
from benchmarks.stack import ROOT, Figures, Stack, cpu_seconds, spread, stack, timed, until
from benchmarks.witness import Ticker, start_delays

_BARE_PYTHON: list[str | Path] = [os.path.realpath(sys.executable), "-I", "-c", "pass"]


def lock_delays(running: Stack, ticker: Ticker, host: str, trials: int) -> list[float]:
    path = f"/v1/hosts/{host}/lock"
    return ticker.stop_delays(
        lambda: running.api.change("PUT", path), lambda: running.api.change("DELETE", path), trials
    )


def submit_delays(running: Stack, trials: int) -> list[float]:
    return start_delays(
        running.directory, lambda command, output: running.submit(command, stdout=output), trials
    )


def react(options: Namespace) -> Figures:
    """From a lock or a probe's line to a job's suspension, and from a submission to its start (4 min)."""
    trials = 2 if options.tiny else 31
    with tempfile.TemporaryDirectory() as scratch:
        os.mkfifo(fifo := f"{scratch}/heat")
        config = f"[indices.heat]\ncommand = 'exec cat {fifo}'\n[queues.normal]\nstop = {{ heat = 80 }}"
        with open(fifo, "r+b", buffering=0) as probe, stack(config) as running:
            running.start_agent("host")
            start = submit_delays(running, trials)
            ticker = Ticker(running.directory)
            running.submit(ticker.command)
            lock = lock_delays(running, ticker, "host", trials)
            line = ticker.stop_delays(lambda: probe.write(b"90\n"), lambda: probe.write(b"10\n"), trials)
    return {
        "lock_to_still": spread(lock),
        "probe_to_still": spread(line),
        "submit_to_start": spread(start),
        "bare_python": spread([timed(_BARE_PYTHON) for _ in range(trials)]),
        "peers": measure_peers("react", options),
    }


def jobs(options: Namespace) -> Figures:
    """2,000 real jobs on 16 slots, as an array and one by one, beside xargs (2 min)."""
    count, rounds = (20, 1) if options.tiny else (2000, 3)
    rates: dict[str, list[float]] = {"xargs": [], "array": [], "separate": []}
    with stack("[hosts.host]\nslots = 16") as running:
        running.start_agent("host")
        for _ in range(rounds):
            rates["xargs"].append(count / timed(["xargs", "-P2", "-n1", "/bin/true"], input=b"x\n" * count))
            began = time.perf_counter()
            running.wait(running.submit(["/bin/true"], array=f"1-{count}"))
            rates["array"].append(count / (time.perf_counter() - began))
            began = time.perf_counter()
            running.submit_many([(running.request(["/bin/true"]), None)] * count)
            until(lambda: not running.jobs(), pause=0.05)
            rates["separate"].append(count / (time.perf_counter() - began))
    floor = statistics.median(rates["xargs"])
    figures: Figures = {
        name: {
            "per_second": round(median),
            "worst": round(min(found)),
            "share_of_xargs": round(median / floor, 2),
        }
        for name, found in rates.items()
        for median in [statistics.median(found)]
    }
    return figures | {"count": count, "peers": measure_peers("jobs", options)}


def install_wheel(directory: Path) -> Path:
    """An editable install slows every start of its interpreter, and would flatter the ratios."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    pip: list[str | Path] = [sys.executable, "-m", "pip", "--quiet", "--quiet"]
    subprocess.run(
        ["cp", "-r", *(ROOT / name for name in ("rmgr", "agent", "pyproject.toml", "README.md")), directory],
        check=True,
    )
    subprocess.run([*pip, "wheel", "--no-deps", "-w", directory, directory], check=True)
    subprocess.run(
        [*pip[:3], "--python", directory / "bin/python", "install", "-qq", *directory.glob("*.whl")],
        check=True,
    )
    return directory / "bin"


def cli(options: Namespace) -> Figures:
    """How long the commands take, installed from a wheel, beside a bare interpreter (1 min)."""
    with stack() as running:
        programs = Path(sys.executable).parent if options.tiny else install_wheel(running.directory / "venv")
        lsf = running.directory / "lsf"
        timed([programs / "rmgr", "compat", "install", "lsf", lsf], stderr=subprocess.DEVNULL)
        job = running.submit(["true"])
        commands: dict[str, list[str | Path]] = {
            "bare_python": [programs / "python", "-c", "pass"],
            "rmgr_submit": [programs / "rmgr", "submit", "--", "true"],
            "rmgr_jobs": [programs / "rmgr", "jobs", job],
            "bsub": [lsf / "bin/bsub", "true"],
            "bjobs": [lsf / "bin/bjobs", job],
        }
        times: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(2 if options.tiny else 41):
            for name, command in commands.items():
                times[name].append(timed(command, env=running.env, cwd=running.directory))
    bare = statistics.median(times["bare_python"])
    figures = {
        name: spread(found) | {"times_bare": round(statistics.median(found) / bare, 2)}
        for name, found in times.items()
    }
    return figures | {"peers": measure_peers("cli", options)}


def agent(options: Namespace) -> Figures:
    """An agent's CPU and memory, idle and with 200 running jobs (1 min)."""
    count, seconds = (2, 1) if options.tiny else (200, 20)
    with stack(f"[hosts.host]\nslots = {count}") as running:
        daemon = running.start_agent("host")

        def cost() -> Figures:
            own = [daemon, *(child for child in daemon.children(True) if child.name().startswith("rmgr-"))]
            rss = sum(process.memory_info().rss for process in own)
            # The forker, which stays for some seconds after a burst, counts only in the memory.
            own = [process for process in own if process.name() != "rmgr-forker"]
            before = sum(map(cpu_seconds, own))
            time.sleep(seconds)
            share = (sum(map(cpu_seconds, own)) - before) / seconds
            return {"cpu_share": round(share, 4), "rss_bytes": rss}

        time.sleep(seconds / 10)
        idle = cost()
        job = running.submit(["sleep", "1000"], array=f"1-{count}")
        until(lambda: running.jobs("running") == count)
        busy = cost()
        # So that the agent removes their directories.
        running.api.post(f"/v1/jobs/{job}/kill", {})
        running.wait(job)
        cgroups = "run in cgroups" in (running.directory / "log").read_text()
    each = (busy["rss_bytes"] - idle["rss_bytes"]) // count
    return {"idle": idle, "with_jobs": busy, "jobs": count, "rss_bytes_per_job": each, "cgroups": cgroups}


def rss_bytes(running: Stack) -> int:
    return psutil.Process(running.master.pid).memory_info().rss
