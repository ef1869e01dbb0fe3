"""What a host's owner notices of jobs on every slot, and what jobs lose on a host that is otherwise empty."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.stack import BIN, Figures, spread, stack, until

_PYTHON = [os.path.realpath(sys.executable), "-I", "-S", "-c"]
_CPUS = len(os.sched_getaffinity(0))
# For that many seconds on every CPU; it prints its rounds a second, and the share of the CPUs that it got.
_SPIN = f"""
import os, sys, time
began, seconds, results = time.monotonic(), float(sys.argv[1]), os.pipe()
for _ in range({_CPUS}):
    if not os.fork():
        rounds = 0
        while time.monotonic() - began < seconds:
            rounds += bool(sum(range(5000)))
        os.write(results[1], b"%d %f " % (rounds, time.process_time()))
        os._exit(0)
for _ in range({_CPUS}):
    os.wait()
figures = list(map(float, os.read(results[0], 65536).split()))
print(sum(figures[::2]) / seconds, sum(figures[1::2]) / seconds / {_CPUS})
"""
# Programs that keep waking one another; it prints how many such pipelines would end in a second.
_PIPELINE = """
import os, sys, time
began = time.monotonic()
os.system(f"head -c {int(float(sys.argv[1]) * 2e8)} /dev/zero | sha1sum >/dev/null")
print(1 / (time.monotonic() - began))
"""
_FRAME_SECONDS = 0.005


class Site:
    """One host's cluster, through its command line."""

    def __init__(self, env: dict[str, str], directory: Path) -> None:
        self._env, self._directory = env, directory
        [self.host] = json.loads(self.rmgr("hosts", "--json"))

    def rmgr(self, *words: str) -> str:
        command = [str(BIN / "rmgr"), *words]
        done = subprocess.run(command, env=self._env, cwd=self._directory, capture_output=True, text=True)
        if done.returncode and words[0] != "wait":
            raise RuntimeError(done.stderr)
        return done.stdout.strip()

    @contextlib.contextmanager
    def busy(self, queue: str) -> Iterator[None]:
        """A job that spins on each slot."""
        marks, slots = Path(tempfile.mkdtemp(dir=self._directory)), self.host["slots"]["total"]
        spin = f"touch {shlex.quote(str(marks))}/$RMGR_ARRAY_INDEX; while :; do :; done"
        job = self.rmgr(
            "submit", "-q", queue, "--array", f"1-{slots}", "-o", os.devnull, "--", "sh", "-c", spin
        )
        try:
            until(lambda: len(os.listdir(marks)) == slots)
            yield
        finally:
            self.rmgr("kill", job)
            self.rmgr("wait", job)

    def run(self, command: list[str]) -> str:
        """With one command, since the start of a second would take the CPU from the job."""
        slots = str(min(_CPUS, self.host["slots"]["total"]))
        return self.rmgr("run", "-n", slots, "--", *command)


def _bare(program: str, seconds: float) -> list[float]:
    return list(map(float, subprocess.check_output([*_PYTHON, program, str(seconds)]).split()))


def _wake_up_delays(seconds: float) -> list[float]:
    delays = []
    for _ in range(int(seconds / _FRAME_SECONDS)):
        due = time.perf_counter() + _FRAME_SECONDS
        time.sleep(_FRAME_SECONDS)
        delays.append(time.perf_counter() - due)
        sum(range(20_000))
    return delays


def _owners_side(site: Site, queues: list[str], seconds: float, rounds: int) -> Figures:
    """The conditions take turns, so that a drift in the machine's speed falls on all alike."""
    spins: dict[str, list[list[float]]] = {name: [] for name in ("idle", *queues)}
    delays: dict[str, list[float]] = {name: [] for name in spins}
    for _ in range(rounds):
        for name in spins:
            with contextlib.nullcontext() if name == "idle" else site.busy(name):
                # First, so that the jobs' start is over by the spin: under emulation it would fill a twentieth.
                delays[name] += _wake_up_delays(seconds)
                spins[name].append(_bare(_SPIN, seconds))

    def of_idle(name: str, column: int) -> float:
        pairs = zip(spins[name], spins["idle"], strict=True)
        return round(statistics.median(busy[column] / idle[column] for busy, idle in pairs), 3)

    return {
        "owner_cpu": {name: {"speed": of_idle(name, 0), "cpu_time": of_idle(name, 1)} for name in queues},
        "wake_up_p99_ms": {
            name: round(statistics.quantiles(each, n=100)[98] * 1e3, 2) for name, each in delays.items()
        },
    }


def _jobs_side(site: Site, seconds: float, rounds: int) -> Figures:
    def of_bare(program: str) -> float:
        return float(site.run([*_PYTHON, program, str(seconds)]).split()[0]) / _bare(program, seconds)[0]

    return {
        name: round(statistics.median(of_bare(program) for _ in range(rounds)), 3)
        for name, program in (("cpu_bound", _SPIN), ("pipeline", _PIPELINE))
    }


def _locks_under_load(site: Site, trials: int) -> Figures:
    """The whole command, while the owner uses every CPU: a job must get one to be seen frozen."""
    delays = []
    with site.busy("normal"), subprocess.Popen([*_PYTHON, _SPIN, "3600"], process_group=0) as owner:
        try:
            for _ in range(trials):
                began = time.perf_counter()
                site.rmgr("lock", site.host["name"])
                delays.append(time.perf_counter() - began)
                site.rmgr("unlock", site.host["name"])
        finally:
            os.killpg(owner.pid, 9)
    return spread(delays)


def owner(options: Namespace) -> Figures:
    """An owner's speed and wake-ups beside jobs on every slot, and a job's speed on an empty host (4 min)."""
    seconds, rounds = (0.05, 1) if options.tiny else (2.0, 9)
    with contextlib.ExitStack() as held:
        if options.installed:
            site = Site(dict(os.environ), Path(held.enter_context(tempfile.TemporaryDirectory())))
        else:
            config = (
                f"[hosts.host]\nslots = {2 * _CPUS}\n[queues.normal]\n[queues.foreground]\nbackground = false"
            )
            running = held.enter_context(stack(config))
            running.start_agent("host")
            site = Site(running.env, running.directory)
        return {
            "enforcement": " ".join(name for name in site.host["features"] if name.startswith("cpu:")),
            **_owners_side(
                site, ["normal"] if options.installed else ["normal", "foreground"], seconds, rounds
            ),
            "job_speed": _jobs_side(site, seconds, rounds),
            "lock_while_the_owner_is_busy": _locks_under_load(site, rounds),
        }
