"""Unmodified workflow tools against real daemons.

This file's name keeps it out of the everyday suite; scripts/test-workflows runs it.
"""

import os

import dask_jobqueue
import psutil
import pytest
from distributed import Client

from tests.compat.installed import Site
from tests.e2e.lab import eventually

pytestmark = pytest.mark.timeout(400)
SLOTS = '[hosts."*"]\nslots = 4\n'
SNAKEFILE = """
rule all:
    input: "sum.txt", "broken.txt"

rule square:
    output: "square-{n}.txt"
    shell: "echo $(({wildcards.n} * {wildcards.n})) > {output}"

rule add:
    input: "square-3.txt", "square-4.txt"
    output: "sum.txt"
    threads: 2
    resources: mem_mb=700, runtime=5
    shell: "echo $(($(cat {input[0]}) + $(cat {input[1]}))) $LSB_DJOB_NUMPROC > {output}"

rule broken:
    output: "broken.txt"
    shell: "exit 7"
"""


def live_jobs(lab):
    return lab.api("GET", "/v1/jobs")["items"]


def listening_addresses(pids):
    sockets = (each for pid in pids for each in psutil.Process(pid).net_connections("tcp"))
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    ("dialect", "kind"), [("lsf", "LSFCluster"), ("sge", "SGECluster"), ("pbs", "PBSCluster")]
)
def test_dask_computes_scales_and_leaves_no_job(lab, monkeypatch, dialect, kind):
    lab.start(SLOTS, hosts=("a", "b"))
    for name, value in Site(lab, dialect).env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(lab.work)
    cluster = getattr(dask_jobqueue, kind)(
        cores=1,
        memory="1GB",
        walltime="00:10" if dialect == "lsf" else "00:10:00",
        log_directory=str(lab.work / "logs"),
        local_directory=str(lab.work),
        scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"],
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2, timeout=180)
        assert client.submit(sum, client.map(pow, range(10), [2] * 10)).result() == 285
        own_jobs = client.run(os.getenv, "RMGR_JOB_ID").values()
        assert sorted(own_jobs) == [job["id"] for job in live_jobs(lab)]
        assert [job["request"]["time"] for job in live_jobs(lab)] == [600, 600]
        pids = [os.getpid(), *client.run(os.getpid).values(), *client.run(os.getppid).values()]
        assert listening_addresses(pids) == {"127.0.0.1"}

        cluster.scale(jobs=1)
        eventually(lambda: len(live_jobs(lab)) == 1)
        assert client.submit(abs, -5).result() == 5
    eventually(lambda: not live_jobs(lab))
    assert len(lab.api("GET", "/v1/jobs?all=true")["items"]) == 2


def test_snakemake_reports_the_failing_rule_and_finishes_the_rest(lab):
    lab.start(SLOTS, hosts=("a", "b"))
    (lab.work / "Snakefile").write_text(SNAKEFILE)
    line = "snakemake --executor lsf --jobs 4 --keep-going --seconds-between-status-checks 1 --latency-wait 5"
    log = Site(lab, "lsf").run(line, status=1, timeout=380, XDG_CACHE_HOME=str(lab.work)).stderr

    assert (lab.work / "sum.txt").read_text() == "25 2\n", log
    assert "Error in rule broken" in log
    assert "Error in rule square" not in log
    jobs = {job["name"].split("___")[0]: job for job in lab.api("GET", "/v1/jobs?all=true")["items"]}
    assert {name: job["state"] for name, job in jobs.items()} == {
        "Snakemake_rule_square:n=3": "done",
        "Snakemake_rule_square:n=4": "done",
        "Snakemake_rule_add": "done",
        "Snakemake_rule_broken": "failed",
    }
    assert jobs["Snakemake_rule_add"]["request"]["mem"] == 700 * 2**20
