"""The benchmark of what runs under a command that waits: many ranks, and much output."""

from __future__ import annotations

import os
import statistics
import subprocess
from argparse import Namespace

from benchmarks.peers import measure_peers
from benchmarks.stack import BIN, Figures, stack, timed
from benchmarks.witness import MORE_RANKS, OUTPUT_BYTES, more_ranks_script, more_ranks_seconds, output_seconds

_CIPHER = "head -c {} /dev/zero | openssl enc -aes-128-ctr -K {} -iv {} | cat"


def _beside(seconds: list[float], floor: list[float]) -> Figures:
    own, bare = statistics.median(seconds), statistics.median(floor)
    return {
        "median_ms": round(own * 1e3, 1),
        "floor_ms": round(bare * 1e3, 1),
        "times_floor": round(own / bare, 2),
    }


def _xargs_seconds(count: int) -> float:
    return timed(["xargs", "-P2", "-n1", "/bin/true"], input=b"x\n" * count)


def streams(options: Namespace) -> Figures:
    """63 more ranks on two hosts beside xargs, and 200 MB through rmgr run beside openssl enc (1 min)."""
    rounds, size = (1, 2**20) if options.tiny else (7, OUTPUT_BYTES)
    launch, xargs, output, cipher = list[float](), list[float](), list[float](), list[float]()
    with stack(f'[hosts."*"]\nslots = {(MORE_RANKS + 1) // 2}') as running:
        running.start_agent("a")
        running.start_agent("b")
        run, script = [str(BIN / "rmgr"), "run"], more_ranks_script(f"{BIN}/rmgr launch -n {{}} -- /bin/true")
        for _ in range(rounds):
            job = [*run, "--tasks", str(MORE_RANKS + 1), "--", "bash", "-c", script]
            launch.append(
                more_ranks_seconds(subprocess.check_output(job, env=running.env, cwd="/", text=True))
            )
            xargs.append(_xargs_seconds(MORE_RANKS + 1) - _xargs_seconds(1))
            output.append(output_seconds([*run, "--"], size, running.env))
            cipher.append(
                timed(["sh", "-c", _CIPHER.format(size, os.urandom(16).hex(), os.urandom(16).hex())])
            )
    return {
        "launch": _beside(launch, xargs),
        "output": _beside(output, cipher) | {"mb_per_second": round(size / 1e6 / statistics.median(output))},
        "peers": measure_peers("streams", options),
    }
