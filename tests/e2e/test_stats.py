"""`rmgr stats`, `usage` and `jobs --usage` with real daemons."""

import csv
import time

import pytest

from rmgr.system.accounts import own_name
from tests.api.test_usage import add, attempt
from tests.e2e.lab import Refused, eventually

M = 2**20
# Holds 60M until the file `drop` is there.
HOLD = (
    'python3 -c \'import os, time\nheld = b"x" * (60 << 20)\nopen("held", "w")\n'
    'while not os.path.exists("drop"): time.sleep(0.05)\ndel held\nopen("dropped", "w")\n'
    'while not os.path.exists("go"): time.sleep(0.05)\''
)


def stats(lab, id):
    return lab.api("GET", f"/v1/jobs/{id}/stats")


def test_a_young_job_has_its_figures_and_no_suggestion_of_less(lab):
    # No ping, which paces the usual reports, comes while it is young.
    lab.start(inactivity_limit=1000)
    id = lab.submit(HOLD, mem=1024 * M, time=86400)
    first = eventually(lambda: (job := lab.job(id))["peak_mem"] and job)
    assert first["run_seconds"] < 9
    eventually(lambda: stats(lab, id)["attempts"][0]["peak_mem"] >= 60 * M)
    shown = lab.json("stats", id)
    (running,) = shown["attempts"]
    assert (running["ended_at"], running["mem"], running["gpu_seconds"]) == (None, 1024 * M, 0)
    assert running["cpu_seconds"] > 0 and max(shown["series"]["mem"]) >= 59 * M
    assert shown["suggestions"] == [] and shown["series"]["gpu_use"] is None
    assert "M of 1G" in lab.rmgr("stats", id).stdout
    titles, cells = map(str.split, lab.rmgr("jobs", "--usage").stdout.splitlines())
    row = dict(zip(titles, cells, strict=True))
    assert row["MEM"] == "1G" and row["PEAK_MEM"].endswith("M") and row["CPU_USE"].endswith("%")
    lab.agents["a"].kill()
    assert stats(lab, id)["attempts"][0]["peak_mem"] >= first["peak_mem"]


def test_an_array_is_summed_up_and_a_limit_that_was_hit_is_raised(lab):
    lab.start()
    assert "It has not run." in lab.rmgr("stats", lab.submit("true", hold=True)).stdout
    id = lab.submit("[ $RMGR_ARRAY_INDEX != 2 ] || sleep 100", array="1-3", time=1.5)
    lab.wait(id)
    shown = stats(lab, id)
    elements = shown["elements"]
    assert (elements["counted"], elements["end_reasons"]) == (3, {"exit": 2, "time_limit": 1})
    assert (elements["run_seconds"]["max_job"], elements["gpu_use"], shown["attempts"]) == (
        f"{id}.2",
        None,
        [],
    )
    assert "Next time, try: --time 1m" in lab.rmgr("stats", id).stdout
    assert stats(lab, f"{id}.2")["attempts"][0]["end_reason"] == "time_limit"
    with pytest.raises(Refused, match="no attempt 2"):
        lab.api("GET", f"/v1/jobs/{id}.2/stats?attempt=2")


def test_projects_and_waste_beside_attempts_of_an_earlier_release(lab):
    lab.start(f'[projects.vision]\nmembers = ["{own_name()}"]')
    id = lab.wait(lab.submit("true", mem=1024 * M))["id"]
    add(lab.master.directory / "state.db", [attempt("old", run_seconds=60, cpu_seconds=6, peak_mem=M)])
    old, new = csv.DictReader(lab.rmgr("usage", "--by", "project", "--waste", "--csv").stdout.splitlines())
    assert (old["project"], old["gpu_seconds"], old["cpu_used"], old["mem_booked"]) == ("", "", "6.0", "")
    assert (new["project"], new["gpu_seconds"], new["mem_attempts"]) == ("vision", "0.0", "1")
    assert lab.rmgr("usage", "--by", "project").stdout.splitlines()[1].endswith("unknown")
    assert lab.rmgr("usage", "--waste").stdout.splitlines()[1].split()[:4] == ["ada", "1", "1m", "10%"]
    assert [row["attempts"] for row in lab.json("usage", "--project", "vision")] == [1]
    assert [each["job"] for each in lab.api("GET", "/v1/attempts?project=vision")["items"]] == [id]
    assert "vision" in lab.rmgr("jobs", "--all", "--project", "vision").stdout
    assert lab.api("GET", "/v1/jobs?all=true&project=other")["items"] == []
    assert "vision" in lab.rmgr("jobs", "--project", "visoin", status=1).stderr


@pytest.mark.slow
def test_the_figures_outlive_both_daemons_and_give_a_suggestion(lab, cgroup):
    lab.start(cgroup=cgroup)
    id, saved = lab.submit(HOLD, mem=1024 * M), lab.agents["a"].directory / "use"
    eventually((lab.work / "held").exists)
    eventually(lambda: stats(lab, id)["attempts"][0]["peak_mem"] >= 60 * M)
    (lab.work / "drop").touch()
    eventually((saved / f"{id}-1").exists)
    lab.master.kill()
    lab.agents["a"].kill()
    died = time.monotonic()
    lab.master.start()
    lab.agents["a"].start()
    assert eventually(lambda: stats(lab, id)["series"])["mem"][0] >= 59 * M
    assert stats(lab, id)["attempts"][0]["peak_mem"] >= 60 * M
    gap = time.monotonic() - died
    eventually(lambda: lab.job(id)["run_seconds"] > 22)
    (lab.work / "go").touch()
    lab.wait(id)
    shown = stats(lab, id)
    assert (
        shown["series"]["mem"][0] >= 59 * M > shown["series"]["mem"][-1]
        and len(shown["series"]["times"]) >= 3
    )
    # A longer gap is rightly taken for coarse sampling.
    assert [each["option"] for each in shown["suggestions"]] == ["--mem 256M"] or gap > 5
    eventually(lambda: not list(saved.iterdir()))


def test_a_running_job_on_two_hosts_has_one_series(lab):
    lab.start("[hosts.a]\nslots = 1\n[hosts.b]\nslots = 1", hosts=("a", "b"))
    id = lab.submit(
        "rmgr launch -- python3 -c 'import time; x = b\"x\" * (40 << 20); time.sleep(100)'",
        slots=2,
        pe="mpi",
    )
    lab.until(id, "running")
    eventually(
        lambda: (series := stats(lab, id)["series"]) and max(filter(None, [1, *series["mem"]])) >= 80 * M
    )
    assert stats(lab, id)["attempts"][0]["hosts"] == {"a": 1, "b": 1}
