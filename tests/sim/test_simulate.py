import gzip
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from rmgr.cli.usage import swf_lines
from rmgr.main import main

KTH = Path(__file__).parents[3] / "shared/data/traces/KTH-SP2-filtered.swf"


def line(submitted=0, seconds=100, slots=1, limit=100, user=1, queue=-1, status=1):
    return (
        f"1 {submitted} 0 {seconds} {slots} -1 -1 {slots} {limit} -1 {status} {user} 1 -1 {queue} -1 -1 -1\n"
    )


# The third job fits beside the first, and ends before the second can start.
THREE = "; MaxProcs: 4\n" + line(slots=3) + line(slots=4) + line(seconds=5)


@pytest.fixture
def simulate(tmp_path, capsys):
    """The figures, or else the refusal."""

    def run(trace, *options, config=None):
        (tmp_path / "trace").write_bytes(trace.encode() if isinstance(trace, str) else trace)
        if config is not None:
            (tmp_path / "config").write_text(config)
            options += ("--config", str(tmp_path / "config"))
        status = main(["simulate", str(tmp_path / "trace"), "--json", *options])
        out, err = capsys.readouterr()
        return json.loads(out) if status == 0 else err

    return run


@pytest.mark.parametrize(
    ("policy", "waits", "slowdowns", "span"),
    [("easy", 100, 1 + 2 + 1, 200), ("fcfs", 300, 1 + 2 + 20.5, 205)],
)
def test_the_figures(simulate, policy, waits, slowdowns, span):
    result = simulate(THREE, "--policy", policy)
    assert (result["jobs"], result["slots"], result["skipped"]) == (3, 4, 0)
    assert result["mean_wait_seconds"] == pytest.approx(waits / 3)
    assert result["mean_bounded_slowdown"] == pytest.approx(slowdowns / 3)
    assert result["utilisation"] == pytest.approx(705 / 4 / span)


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(THREE.encode(), mtime=0),
        b"\xef\xbb\xbf" + THREE.replace("\n", "\r\n\r\n").encode() + b"\x1a",
        THREE.replace(" ", "\t").lower().encode("utf-16"),
        ("; Installation: Link\xf6ping\n" + THREE).encode("latin-1"),
        THREE.replace("MaxProcs", "MaxNodes").replace("100 ", "100.0 ").rstrip() + " ; last",
    ],
    ids=["gzip", "windows", "utf-16", "latin-1", "decimals"],
)
def test_a_trace_reads_alike_however_it_was_saved(simulate, saved):
    assert simulate(saved) == simulate(THREE)


@pytest.mark.parametrize(
    ("trace", "cause"),
    [
        ("; nothing", "holds no job"),
        (THREE + "4 0 0 10\n", "line 5 has 4 fields"),
        (THREE + line(seconds="1,5"), "line 5, field 4: '1,5'"),
        (THREE + line(seconds="nan"), "line 5, field 4"),
        (gzip.compress(THREE.encode(), mtime=0)[:-9], "cut short"),
        (line(), "give --slots"),
    ],
    ids=["empty", "short", "comma", "nan", "gzip", "no size"],
)
def test_a_wrong_trace_is_refused_with_the_cause(simulate, trace, cause):
    assert cause in simulate(trace)


def test_what_is_skipped_is_counted_by_cause(simulate):
    odd = [
        line(seconds=-1),
        line(seconds=0),
        line(slots=-1),
        line(submitted=-1),
        line(status=2),
        line(slots=9),
    ]
    odd += [line(seconds="1e999"), line(limit=7200), line(limit=7300)]
    result = simulate("".join(odd), "--slots", "4", config='[queues.q]\nmax = { time = "1h" }')
    assert (result["jobs"], result["mean_wait_seconds"], result["skipped"]) == (0, None, 9)
    assert result["skipped_reasons"] == {
        "it has no run time": 2,
        "it was refused: queues.q.max.time is 1h": 2,
        "it has no processor count": 1,
        "it has no submit time": 1,
        "it is one piece of a job that ran in several": 1,
        "it needs more than the cluster's 4 slots": 1,
        "one of its numbers is too large": 1,
    }


def test_a_job_ends_at_its_time_limit_and_arrivals_are_sorted(simulate):
    result = simulate(line(submitted=10) + line(seconds=500, limit=50), "--slots", "1")
    assert (result["ended_by_time_limit"], result["mean_wait_seconds"]) == (1, 20)


def test_the_configurations_hosts_queues_and_preemption_apply(simulate):
    config = """
    [hosts."n[1-2]"]
    slots = 3
    [queues.low]
    users = ["ada"]
    [queues.high]
    priority = 1
    preempts = ["low"]
    """
    trace = "; MaxProcs: 99\n; Queue: 7 high\n" + line(slots=6) + line(submitted=10, seconds=30, queue=7)
    result = simulate(trace, config=config)
    assert (result["jobs"], result["slots"], result["mean_wait_seconds"]) == (2, 6, 15)
    assert simulate(trace, "--policy", "easy", config=config)["mean_wait_seconds"] == 45
    assert simulate(trace, "--slots", "7", config=config)["mean_wait_seconds"] == 0
    assert "gives n1 no slots" in simulate(trace, config='[hosts.n1]\nlabels = ["x"]')


def test_fair_share_applies_unless_a_policy_is_named(simulate):
    trace = "; MaxProcs: 1\n" + line() + line() + line(submitted=1, seconds=1, user=2)
    assert simulate(trace)["mean_wait_seconds"] < simulate(trace, "--policy", "easy")["mean_wait_seconds"]


@pytest.mark.parametrize(
    ("settings", "wait", "skipped"),
    [
        ("", 23 * 3600 + 3600, None),
        ('on_stop = "kill"', None, "on_stop killed it"),
        ('on_stop = "requeue"\nrerunnable = true', None, "requeued 100 times"),
        ('requeue_after = "1h"\nrerunnable = true', None, "requeued 100 times"),
        ("paused = true", None, "it never ran: queue q is paused"),
    ],
)
def test_windows_follow_the_traces_clock(simulate, settings, wait, skipped):
    trace = "; MaxProcs: 1\n; UnixStartTime: 0\n; TimeZoneString: Asia/Tokyo\n" + line(seconds=5400, limit=-1)
    result = simulate(trace, config=f'[queues.q]\nrun_window = "10:00-11:00"\n{settings}')
    assert result["mean_wait_seconds"] == wait
    assert [skipped in reason for reason in result["skipped_reasons"]] == [True] * bool(skipped)


def test_the_sites_own_history_replays(simulate):
    times = dict.fromkeys(("submitted_at", "started_at", "ended_at"), "2024-01-01T00:00:00Z")
    usage = {"slots": 2, "run_seconds": 60, "cpu_seconds": 1, "peak_mem": 0, "time_limit": None}
    attempt = {
        **times,
        **usage,
        "task": None,
        "user": "ada",
        "queue": "one",
        "exit_code": 0,
        "end_reason": "exit",
    }
    trace = "\n".join(swf_lines([{**attempt, "job": "1"}, {**attempt, "job": "2"}]))
    result = simulate(trace, "--slots", "4", config="[queues.normal]\n[queues.one]\nmax_running = 1")
    assert (result["jobs"], result["mean_wait_seconds"]) == (2, 30)


def test_a_terminal_gets_a_progress_bar_and_stdout_only_the_figures(tmp_path):
    (tmp_path / "trace").write_text(THREE + line(seconds=0))
    ours, theirs = pty.openpty()
    try:
        command = [sys.executable, "-P", "-m", "rmgr", "simulate", tmp_path / "trace"]
        env = {**os.environ, "TERM": "xterm"}
        out = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=env, check=True).stdout
        os.write(theirs, b"\n")
        assert b"replaying" in os.read(ours, 65536)
    finally:
        os.close(ours)
        os.close(theirs)
    assert out.split()[:2] == [b"jobs", b"3"] and out.endswith(b"1 because it has no run time\n")


@pytest.mark.slow
@pytest.mark.skipif(not KTH.exists(), reason="the KTH trace is not beside the checkout")
def test_easy_meets_the_published_figures_for_kth(simulate):
    result = simulate(KTH.read_bytes(), "--slots", "100", "--policy", "easy")
    assert (result["jobs"], result["skipped"]) == (28481, 0)
    assert result["mean_wait_seconds"] == pytest.approx(114.2 * 60, rel=0.02)
    assert result["mean_bounded_slowdown"] == pytest.approx(92.58, rel=0.02)
