"""The benchmark of a long history: listing it, and summing it up."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import statistics
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator

import msgspec

from benchmarks.stack import BIN, Figures, Stack, stack, until
from rmgr.model.reasons import Reason
from rmgr.model.records import AttemptRecord, JobRecord, Launch, Needs, Result
from rmgr.store.batch import attempt_row, job_row
from rmgr.store.usage import BLOCK_ATTEMPTS

_DONE = Result(Reason("exit", value=0), exit_code=0)
_MONTH_SECONDS = 29 * 86400
_SCAN = "SELECT owner, count(*), sum(length(body)) FROM attempts WHERE ended_at >= ? GROUP BY owner"


def _finished(count: int) -> Iterator[JobRecord]:
    began = time.time() - _MONTH_SECONDS
    for n in range(count):
        at, launch = began + _MONTH_SECONDS * n / count, Launch(command=("true",))
        yield JobRecord(
            n + 1,
            "old",
            f"user{n % 100}",
            "normal",
            Needs(),
            launch,
            at,
            state="done",
            result=_DONE,
            ended_at=at,
        )


def _attempt_of(job: JobRecord) -> AttemptRecord:
    at = job.submitted_at
    used = {"run_seconds": 60.0, "cpu_seconds": 50.0, "peak_mem": 2**28, "mem": 2**30, "gpus": 0}
    attempt = AttemptRecord(job.id, 1, job.name, job.user, job.queue, {"host": 1}, 1, at, at, _DONE)
    return msgspec.structs.replace(attempt, **used)


def store_finished_jobs(running: Stack, count: int, with_attempts: bool = False) -> None:
    """Over the last month, as the master would have written them, which would take it some minutes."""
    with contextlib.closing(sqlite3.connect(running.directory / "master/state.db")) as store, store:
        store.executemany(f"INSERT INTO jobs VALUES ({','.join('?' * 11)})", map(job_row, _finished(count)))
        attempts = map(attempt_row, map(_attempt_of, _finished(count * with_attempts)))
        store.executemany("INSERT INTO attempts VALUES (NULL, ?, ?, ?, ?, ?, ?)", attempts)
        store.execute(
            "REPLACE INTO records VALUES ('meta', 'next_number', ?)", (msgspec.msgpack.encode(count + 1),)
        )


def _list_all(running: Stack, count: int) -> Figures:
    began = time.perf_counter()
    listing = subprocess.Popen([BIN / "rmgr", "jobs", "--all"], stdout=subprocess.PIPE, env=running.env)
    assert listing.stdout
    listing.stdout.readline()
    first, rows = time.perf_counter() - began, sum(1 for _ in listing.stdout)
    _, listing.returncode, used = os.wait4(listing.pid, 0)
    if rows != count:
        raise RuntimeError(f"{rows} jobs of {count} were listed")
    return {
        "first_row_ms": round(first * 1e3),
        "seconds": round(time.perf_counter() - began, 1),
        "client_peak_bytes": used.ru_maxrss * 1024,
    }


def _report(running: Stack, count: int) -> Figures:
    since, reports, scans = time.time() - _MONTH_SECONDS - 86400, list[float](), list[float]()
    instant = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(since))
    with contextlib.closing(sqlite3.connect(running.directory / "master/state.db")) as store:
        for _ in range(3):
            began = time.perf_counter()
            counted = sum(row["attempts"] for row in running.api.items("/v1/usage", since=instant))
            reports.append(time.perf_counter() - began)
            store.execute(_SCAN, (since,)).fetchall()
            scans.append(time.perf_counter() - began - reports[-1])
            if counted != count:
                raise RuntimeError(f"{counted} attempts of {count} were counted")
    report, scan = statistics.median(reports), statistics.median(scans)
    return {
        "first_seconds": round(reports[0], 2),
        "median_seconds": round(report, 2),
        "scan_seconds": round(scan, 2),
        "first_times_scan": round(reports[0] / scan, 2),
        "times_scan": round(report / scan, 2),
    }


def _sum_up(running: Stack, count: int) -> float:
    """A master does that as jobs end, and for all of them at its first start after an upgrade."""
    running.start_master()
    began, sql = time.perf_counter(), "SELECT count(*) FROM records WHERE kind = 'sums'"
    with contextlib.closing(sqlite3.connect(running.directory / "master/state.db")) as store:
        until(lambda: store.execute(sql).fetchone()[0] == count // BLOCK_ATTEMPTS, 600, pause=0.1)
    return time.perf_counter() - began


def history(options: Namespace) -> Figures:
    """rmgr jobs --all, and a month's usage beside one SQL scan, over 1,000,000 finished jobs (3 min)."""
    count = options.count or (100 if options.tiny else 1_000_000)
    with stack() as running:
        running.kill_master()
        store_finished_jobs(running, count, with_attempts=True)
        summing = _sum_up(running, count)
        running.kill_master()
        running.start_master()
        usage = _report(running, count) | {"summing_up_seconds": round(summing, 1)}
        return {"count": count, "usage": usage, "jobs_all": _list_all(running, count)}
