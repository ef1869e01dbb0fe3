"""Each benchmark still runs. Nothing is asserted of its times."""

import json
import subprocess
import sys

import pytest

from benchmarks import chart
from tests.e2e.lab import ROOT

pytestmark = pytest.mark.slow

FIGURES = {
    "react": {"lock_to_still", "probe_to_still", "submit_to_start", "bare_python"},
    "jobs": {"xargs", "array", "separate"},
    "cli": {"rmgr_submit", "rmgr_jobs", "bsub", "bjobs"},
    "slurm": {"start", "alone", "behind_others"},
    "agent": {"idle", "rss_bytes_per_job"},
    "owner": {"owner_cpu", "wake_up_p99_ms", "job_speed"},
    "files": {"one_large", "many_small", "lock_to_still", "peak_growth_bytes"},
    "hosts": {"count", "master_cpu_share", "master_rss_bytes", "false_unavail"},
    "bulk": {"reload", "lock_all", "unlock_all", "kill_array"},
    "dispatch": {"elements_per_second", "separate_per_second"},
    "backlog": {"submit_to_start", "restart_seconds", "rss_bytes_per_pending_job"},
    "distinct": {"full_of_jobs", "full_of_memory"},
    "streams": {"launch", "output"},
    "history": {"jobs_all", "usage"},
    "mixed": {"master_rss_bytes_by_tenth"},
}


@pytest.mark.parametrize("name", FIGURES)
def test_it_runs_at_a_tiny_size(name):
    command = [sys.executable, "-m", "benchmarks", name, "--tiny", "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert FIGURES[name] <= json.loads(done.stdout).keys()


def test_the_chart_shows_the_figures_of_the_table():
    assert chart.CHART.read_text() == chart.draw(chart.PAGE.read_text()), "run python -m benchmarks.chart"
