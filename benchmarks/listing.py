"""The benchmark of Slurm's commands: how quickly they start, and what other users' jobs cost a listing."""

from __future__ import annotations

import statistics
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from benchmarks.local import install_wheel
from benchmarks.stack import Figures, Stack, spread, stack, timed

Commands = dict[str, list[str | Path]]
_OWN_JOBS, _OTHER_USERS = 10, 100


def _token(running: Stack, user: str) -> str:
    return str(running.api.post("/v1/tokens", {"user": user})["token"])


def _in_turns(trials: int, *runs: tuple[Commands, dict[str, str]]) -> list[dict[str, list[float]]]:
    """Each with its environment. They take turns, so that the machine's moods fall on all alike."""
    times: list[dict[str, list[float]]] = [{name: [] for name in commands} for commands, _ in runs]
    for _ in range(trials):
        for (commands, env), found in zip(runs, times, strict=True):
            for name, command in commands.items():
                found[name].append(timed(command, env=env, cwd="/"))
    return times


def _beside(times: list[float], baseline: list[float], name: str) -> Figures:
    return spread(times) | {name: round(statistics.median(times) / statistics.median(baseline), 2)}


def slurm(options: Namespace) -> Figures:
    """sbatch and squeue beside rmgr submit, and one user's listings behind 100,000 jobs of others (2 min)."""
    count, trials = options.count or (100 if options.tiny else 100_000), 2 if options.tiny else 41
    with stack() as empty, stack() as full:
        programs = Path(sys.executable).parent if options.tiny else install_wheel(empty.directory / "venv")
        home = empty.directory / "slurm"
        timed([programs / "rmgr", "compat", "install", "slurm", home], stderr=subprocess.DEVNULL)
        for running in (empty, full):
            running.submit_many(
                [(running.request(["true"], name="sweep"), _token(running, "ada"))] * _OWN_JOBS
            )
        tokens = [_token(full, f"user{n}") for n in range(_OTHER_USERS)]
        full.submit_many(
            (full.request(["true"], name="sweep"), tokens[n % _OTHER_USERS]) for n in range(count)
        )
        listings: Commands = {
            "squeue": [home / "bin/squeue", "-u", "ada"],
            "squeue_all_states": [home / "bin/squeue", "-u", "ada", "-t", "all"],
            "sacct_by_name": [home / "bin/sacct", "-X", "-u", "ada", "--name", "sweep"],
        }
        for command in listings.values():
            if len(subprocess.check_output([*command, "--noheader"], env=full.env).splitlines()) != _OWN_JOBS:
                raise RuntimeError(f"{command} does not list the user's {_OWN_JOBS} jobs")
        alone, behind = _in_turns(trials, (listings, empty.env), (listings, full.env))
        starts: Commands = {
            "rmgr_submit": [programs / "rmgr", "submit", "--", "true"],
            "sbatch": [home / "bin/sbatch", "--wrap", "true"],
            "squeue": listings["squeue"],
        }
        [started] = _in_turns(trials, (starts, empty.env))
    return {
        "count": count,
        "start": {
            name: _beside(found, started["rmgr_submit"], "times_submit") for name, found in started.items()
        },
        "alone": {name: spread(found) for name, found in alone.items()},
        "behind_others": {name: _beside(found, alone[name], "times_alone") for name, found in behind.items()},
    }
