"""The benchmarks of a large cluster: hosts, bulk, dispatch, backlog, distinct and mixed."""

from __future__ import annotations

import math
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.history import store_finished_jobs
from benchmarks.local import lock_delays, rss_bytes, submit_delays
from benchmarks.stack import Figures, Stack, cpu_seconds, spread, stack, until
from benchmarks.witness import Ticker
from rmgr.client.messages import Call

_AGENTS_PER_PROCESS = 5000
_PAGER = """
import sys
from rmgr.client.discovery import local_endpoints
from rmgr.client.transport import Connection
api = Connection(local_endpoints(sys.argv[1]))
print("ready", flush=True)
while True:
    sum(1 for _ in api.items("/v1/hosts"))
"""


def _start_fleet(running: Stack, count: int, jobs: str) -> list[subprocess.Popen[str]]:
    token = running.join_token()
    fleet = [
        running.spawn(
            sys.executable,
            "-m",
            "benchmarks.fleet",
            token,
            str(first),
            str(min(_AGENTS_PER_PROCESS, count - first)),
            jobs,
        )
        for first in range(0, count, _AGENTS_PER_PROCESS)
    ]
    for process in fleet:
        running.ready(process)
    return fleet


def _hosts(running: Stack, status: str) -> int:
    return int(running.api.get("/v1/cluster")["hosts"][status])


def _loop_lag(running: Stack) -> dict[float, float]:
    """How often the master's event loop was late by at most each bound."""
    text = running.api.send(Call("GET", "/metrics")).body.decode()
    return {
        float(bound): float(n)
        for bound, n in re.findall(r'loop_lag_seconds_bucket\{le="(.*?)"\} (\S+)', text)
    }


def _worst_lag_ms(before: dict[float, float], after: dict[float, float]) -> float | str:
    counts = {bound: after[bound] - before.get(bound, 0) for bound in after}
    bound = min(bound for bound, count in counts.items() if count == max(counts.values()))
    return bound * 1e3 if bound < float("inf") else "over the last bucket"


def hosts(options: Namespace) -> Figures:
    """The master's cost for 10,000 simulated hosts; a lock among them; their return after its kill (3 min)."""
    count, seconds = options.count or (20 if options.tiny else 10_000), 1 if options.tiny else 60
    quick = 'exchange_interval = "1s"\ninactivity_limit = 2\nretry_limit = 1\n' if options.tiny else ""
    with stack(f'{quick}[hosts."sim*"]\nslots = 1\nstop = {{ ut_other = 0.9 }}') as running:
        fleet = _start_fleet(running, count, "run")
        running.submit(["work"], array=f"1-{count}")
        until(lambda: running.jobs("running") == count, pause=0.2)
        running.start_agent("real")
        ticker = Ticker(running.directory)

        master, lag = psutil.Process(running.master.pid), _loop_lag(running)
        before = cpu_seconds(master)
        time.sleep(seconds)
        figures: Figures = {
            "count": count,
            "master_cpu_share": round((cpu_seconds(master) - before) / seconds, 3),
        }
        figures["master_rss_bytes"] = rss_bytes(running)

        running.submit(ticker.command, hosts=["real"])
        running.ready(pager := running.spawn(sys.executable, "-c", _PAGER, running.directory / "master"))
        locks = sorted(lock_delays(running, ticker, "real", 2 if options.tiny else 100))
        pager.kill()
        figures["lock_while_paging"] = spread(locks) | {
            "p99_ms": round(locks[math.ceil(len(locks) * 0.99) - 1] * 1e3, 2)
        }
        figures["loop_lag_at_most_ms"] = _worst_lag_ms(lag, _loop_lag(running))

        began = time.monotonic()
        running.kill_master()
        running.start_master()
        until(
            lambda: not any(host["reasons"] for host in running.api.items("/v1/hosts", fields="reasons")),
            600,
            pause=1,
        )
        figures["all_back_seconds"] = round(time.monotonic() - began, 1)
        figures["false_unavail"] = len(
            re.findall(r"host \S+ unavail", (running.directory / "log").read_text())
        )

        silenced, began = max(1, count // 10), time.monotonic()
        print(silenced, file=fleet[0].stdin, flush=True)
        until(lambda: _hosts(running, "unavail") >= silenced, pause=0.1)
        figures |= {"silenced": silenced, "all_unavail_seconds": round(time.monotonic() - began, 1)}

        began, logged = time.monotonic(), (log := running.directory / "log").stat().st_size
        running.master.send_signal(signal.SIGSTOP)
        until(lambda: b"the master has been silent" in log.read_bytes()[logged:], pause=0.1)
        return figures | {"silent_master_noticed_seconds": round(time.monotonic() - began, 1)}


def bulk(options: Namespace) -> Figures:
    """A lock of one host during a reload, a lock of 10,000 others, and the kill of an array on them (2 min)."""
    count = options.count or (20 if options.tiny else 10_000)
    with stack('[hosts."sim*"]\nslots = 1') as running, ThreadPoolExecutor() as beside:
        _start_fleet(running, count, "run")
        array = running.submit(["work"], array=f"1-{count}")
        until(lambda: running.jobs("running") == count, pause=0.2)
        running.start_agent("real")
        ticker = Ticker(running.directory)
        running.submit(ticker.command, hosts=["real"])
        figures: Figures = {"count": count, "idle": spread(lock_delays(running, ticker, "real", 5))}
        for name, path, body in (
            ("reload", "/v1/config/reload", None),
            ("lock_all", "/v1/hosts/-/lock", {"hosts": "sim*"}),
            ("unlock_all", "/v1/hosts/-/unlock", {"hosts": "sim*"}),
            ("kill_array", f"/v1/jobs/{array}/kill?wait=60", None),
        ):
            lag, began, locks = _loop_lag(running), time.perf_counter(), list[float]()
            done = beside.submit(running.api.send, Call("POST", path, body=body))
            while not (locks and done.done()):
                locks += lock_delays(running, ticker, "real", 1)
            done.result()
            figures[name] = spread(locks) | {
                "seconds": round(time.perf_counter() - began, 1),
                "loop_lag_at_most_ms": _worst_lag_ms(lag, _loop_lag(running)),
            }
    return figures


def dispatch(options: Namespace) -> Figures:
    """Jobs a second on 10,000 simulated hosts that finish each at once (2 min)."""
    count = options.count or (20 if options.tiny else 10_000)
    elements, separate = (100, 50) if options.tiny else (50_000, 20_000)
    with stack('[hosts."*"]\nslots = 1') as running:
        _start_fleet(running, count, "finish")
        lag, began = _loop_lag(running), time.perf_counter()
        running.wait(running.submit(["work"], array=f"1-{elements}"))
        figures: Figures = {
            "count": count,
            "elements_per_second": round(elements / (time.perf_counter() - began)),
        }
        began = time.perf_counter()
        running.submit_many([(running.request(["work"]), None)] * separate)
        until(lambda: not running.jobs(), pause=0.2)
        figures["separate_per_second"] = round(separate / (time.perf_counter() - began))
        figures["loop_lag_at_most_ms"] = _worst_lag_ms(lag, _loop_lag(running))
        return figures | {"behind_blocked_jobs": _behind_blocked_jobs(running)}


def _behind_blocked_jobs(running: Stack) -> Figures:
    """Requests for which every host must be looked at, then a job that can start, then explanations and listings."""
    lag, began = _loop_lag(running), time.perf_counter()
    blocked = [running.submit(["work"], where=f"r1m > {10 + n}") for n in range(10)]
    blocked += [running.submit(["work"], mem=2**50 + n) for n in range(10)]
    running.wait(running.submit(["work"], order=["r1m"]))
    seconds = round(time.perf_counter() - began, 2)
    for path in (
        "/v1/jobs",
        "/v1/queues",
        "/v1/cluster",
        "/v1/hosts?sort=-r1m",
        f"/v1/jobs/{blocked[0]}/why",
    ):
        running.api.send(Call("GET", path))
    return {"seconds": seconds, "loop_lag_at_most_ms": _worst_lag_ms(lag, _loop_lag(running))}


def backlog(options: Namespace) -> Figures:
    """A start and a restart behind 100,000 pending jobs and ten times as many finished (2 min)."""
    count, trials = options.count or (100 if options.tiny else 100_000), 2 if options.tiny else 21
    config = '[queues.normal]\nhosts = "free"\n[queues.full]\npriority = 1\nhosts = "sim*"\n[hosts."sim*"]\nslots = 1'
    with stack(config) as running:
        running.kill_master()
        store_finished_jobs(running, 10 * count)
        running.start_master()
        running.start_agent("free")
        _start_fleet(running, 10, "run")
        idle = submit_delays(running, trials)

        tokens = [running.api.post("/v1/tokens", {"user": f"user{n}"})["token"] for n in range(100)]
        request, before = running.request(["work"], queue="full", env=dict(os.environ)), rss_bytes(running)
        lag = _loop_lag(running)
        running.submit_many((request | {"command": ["work", str(n)]}, tokens[n % 100]) for n in range(count))
        each = (rss_bytes(running) - before) // count
        running.submit(["work"], queue="full", array=f"1-{10 * count}")
        loaded = submit_delays(running, trials)
        worst_lag = _worst_lag_ms(lag, _loop_lag(running))

        running.kill_master()
        began = time.monotonic()
        running.start_master()
        restart = time.monotonic() - began
        if running.jobs() < 11 * count:
            raise RuntimeError("jobs are missing after the restart")
    return {
        "count": count,
        "idle_submit_to_start": spread(idle),
        "submit_to_start": spread(loaded)
        | {"times_idle": round(statistics.median(loaded) / statistics.median(idle), 2)},
        "rss_bytes_per_pending_job": each,
        "restart_seconds": round(restart, 1),
        "loop_lag_at_most_ms": worst_lag,
    }


def _behind_distinct(count: int, trials: int, host: str, field: str, least: int, wide: int = 0) -> Figures:
    config = f'[queues.normal]\nhosts = "free"\n[queues.full]\nhosts = "sim*"\n[hosts."sim*"]\n{host}'
    with stack(config) as idle, stack(config) as running:
        for each in (idle, running):
            each.start_agent("free")
            _start_fleet(each, 10, "run")
            each.submit(["work"], queue="full", array="1-10", mem=2**30, time=1800)
            if wide:
                # Of a user with no usage, so that it stays first in line.
                token = each.api.post("/v1/tokens", {"user": "wide"})["token"]
                each.submit_many([(each.request(["work"], queue="full", pe="mpi", slots=wide), token)])
        tokens = [running.api.post("/v1/tokens", {"user": f"user{n}"})["token"] for n in range(100)]
        request = running.request(["work"], queue="full")
        running.submit_many((request | {field: least + n}, tokens[n % 100]) for n in range(count))
        if running.jobs("pending") != count + bool(wide):
            raise RuntimeError("the queue was not full")
        alone, behind = list[float](), list[float]()
        for _ in range(trials):
            alone += submit_delays(idle, 3)
            behind += submit_delays(running, 3)
        turnovers = [_turnover_seconds(running, f"1.{n}") for n in range(1, 11)]
        lag = _loop_lag(running)
        running.api.post("/v1/config/reload")
        worst_lag = _worst_lag_ms(lag, _loop_lag(running))
    ratio = round(statistics.median(behind) / statistics.median(alone), 2)
    return {
        "idle": spread(alone),
        "behind": spread(behind) | {"times_idle": ratio},
        "turnover": spread(turnovers),
        "reload_loop_lag_at_most_ms": worst_lag,
    }


def _turnover_seconds(running: Stack, job: str) -> float:
    """A kill in the full queue, which has those that wait looked at again, and then a start in another."""
    began = time.perf_counter()
    running.api.post(f"/v1/jobs/{job}/kill", wait=60)
    running.api.get(f"/v1/jobs/{running.submit(['/bin/true'])}", wait=60, until="started")
    return time.perf_counter() - began


def distinct(options: Namespace) -> Figures:
    """A start behind 10,000 pending requests of which no two are alike, in a full queue (1 min)."""
    count, trials = options.count or (100 if options.tiny else 10_000), 1 if options.tiny else 11
    memory, limits = (
        'slots = 8\nmem = "1.5G"',
        '\n[limits."*"]\nmax_running = 50\ntotal = { slots = 64, mem = "1T" }',
    )
    return {
        "count": count,
        "full_of_jobs": _behind_distinct(count, trials, "slots = 1", "time", 3600),
        "full_of_memory": _behind_distinct(count, trials, memory, "mem", 2**30),
        "with_limits": _behind_distinct(count, trials, memory + limits, "mem", 2**30),
        "held_for_a_wide_job": _behind_distinct(count, trials, "slots = 8", "time", 3600, wide=80),
    }


def mixed(options: Namespace) -> Figures:
    """The master's memory under arrays, dependencies, kills, locks and listings on 1,000 hosts (20 min)."""
    count, seconds = (
        options.count or (5 if options.tiny else 1000),
        options.seconds or (1 if options.tiny else 1200),
    )
    with stack() as running:
        _start_fleet(running, count, "finish")
        began, jobs, memory = time.monotonic(), 0, list[int]()
        while len(memory) < 10:
            array = running.submit(["work"], array="1-200", name=f"array{jobs}")
            after = running.submit(["work"], depend=f"ended({array})")
            running.api.post(f"/v1/jobs/{running.submit(['work'], hold=True)}/kill")
            running.submit_many(
                (running.request(["work"], env={"N": f"{jobs + n}"}), None) for n in range(200)
            )
            for method in ("PUT", "DELETE"):
                running.api.change(method, f"/v1/hosts/sim{jobs % count}/lock")
            running.api.get("/v1/jobs", all=True, limit=100)
            running.wait(after)
            jobs += 402
            if time.monotonic() - began >= seconds * (len(memory) + 1) / 10:
                memory.append(rss_bytes(running))
    return {"count": count, "seconds": seconds, "jobs": jobs, "master_rss_bytes_by_tenth": memory}
