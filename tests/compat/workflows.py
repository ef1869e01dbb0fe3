"""Unmodified workflow tools against real daemons.

This file's name keeps it out of the everyday suite; scripts/test-workflows runs it.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib import import_module

import dask_jobqueue
import parsl
import psij
import psutil
import pytest
from distributed import Client

from tests.compat.installed import Site
from tests.e2e.lab import BIN, ROOT, eventually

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


def use(lab, dialect, monkeypatch):
    for name, value in Site(lab, dialect).env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(lab.work)


def after_an_outage(lab):
    """Ends the master now, and starts it again once the 30 s of an ordinary command's patience are over."""
    lab.master.kill()
    return ThreadPoolExecutor().submit(lambda: time.sleep(35) or lab.master.start())


def listening_addresses(pids):
    sockets = (each for pid in pids for each in psutil.Process(pid).net_connections("tcp"))
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    ("dialect", "kind"), [("lsf", "LSFCluster"), ("sge", "SGECluster"), ("pbs", "PBSCluster")]
)
def test_dask_computes_scales_and_leaves_no_job(lab, monkeypatch, dialect, kind):
    lab.start(SLOTS, hosts=("a", "b"))
    use(lab, dialect, monkeypatch)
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
        if dialect == "lsf":
            after_an_outage(lab)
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


def test_snakemake_waits_for_a_job_that_its_user_suspends(lab):
    lab.start(SLOTS)
    site = Site(lab, "lsf")
    rule = 'rule slow:\n    output: "done.txt"\n    shell: "until [ -e go ]; do sleep 0.1; done; touch {output}"\n'
    (lab.work / "Snakefile").write_text(rule)
    # Stands before bjobs on PATH, to show when Snakemake has asked.
    (lab.work / "bjobs").write_text(f'#!/bin/sh\n{site.home}/bin/bjobs "$@" && touch {lab.work}/asked\n')
    (lab.work / "bjobs").chmod(0o755)
    line = "PATH=$PWD:$PATH snakemake --executor lsf --jobs 1 --seconds-between-status-checks 1"
    ran = ThreadPoolExecutor().submit(site.run, line, timeout=380, XDG_CACHE_HOME=str(lab.work))
    eventually(lambda: live_jobs(lab), seconds=120)
    lab.until("1", "running")
    lab.rmgr("suspend", "1")
    (lab.work / "asked").unlink(missing_ok=True)
    eventually((lab.work / "asked").exists, seconds=120)
    lab.rmgr("resume", "1")
    (lab.work / "go").touch()
    assert "Error" not in ran.result().stderr
    assert (lab.work / "done.txt").exists()


@pytest.mark.parametrize(
    ("dialect", "kind"),
    [
        ("lsf", "LSFProvider"),
        ("sge", "GridEngineProvider"),
        ("pbs", "TorqueProvider"),
        ("pbs", "PBSProProvider"),
    ],
)
def test_parsl_keeps_its_block_while_the_host_is_locked(lab, monkeypatch, dialect, kind):
    lab.start(SLOTS)
    use(lab, dialect, monkeypatch)
    provider = getattr(parsl.providers, kind)(
        max_blocks=1,
        launcher=parsl.launchers.SimpleLauncher(),
        worker_init=f"export PATH={BIN}:$PATH PYTHONPATH={ROOT}",
    )
    # It would otherwise ask once a minute.
    monkeypatch.setattr(type(provider), "status_polling_interval", 1)
    answers, status = [], provider.status
    monkeypatch.setattr(provider, "status", lambda ids: answers.append(status(ids)) or answers[-1])
    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    with parsl.load(parsl.Config(executors=[executor], strategy_period=1, initialize_logging=False)):
        power = parsl.python_app(lambda base: base**2)
        assert power(3).result(180) == 9
        lab.rmgr("lock")
        waiting, before = power(4), len(answers)
        eventually(lambda: len(answers) > before + 2)
        assert [each.state.name for each in answers[-1]] == ["RUNNING"]
        lab.rmgr("unlock")
        assert waiting.result(180) == 16
    eventually(lambda: not live_jobs(lab))
    assert len(lab.api("GET", "/v1/jobs?all=true")["items"]) == 1


@pytest.mark.parametrize(
    ("dialect", "module", "kind"),
    [("lsf", "lsf", "LsfExecutorConfig"), ("pbs", "pbs_base", "PBSExecutorConfig")],
)
def test_psij_follows_a_job_through_a_lock_and_an_outage(lab, monkeypatch, dialect, module, kind):
    lab.start(SLOTS)
    use(lab, dialect, monkeypatch)
    settings = getattr(import_module(f"psij.executors.batch.{module}"), kind)
    config = settings(work_directory=lab.work, queue_polling_interval=1, initial_queue_polling_delay=1)
    executor = psij.JobExecutor.get_instance(dialect, config=config)
    job = psij.Job(psij.JobSpec("/bin/sh", ["-c", "until [ -e go ]; do sleep 0.1; done"], directory=lab.work))
    executor.submit(job)
    job.wait(timedelta(seconds=60), [psij.JobState.ACTIVE])
    lab.rmgr("lock")
    after_an_outage(lab).result()
    lab.rmgr("unlock")
    (lab.work / "go").touch()
    ended = job.wait(timedelta(seconds=60))
    assert (ended.state, ended.exit_code) == (psij.JobState.COMPLETED, 0), ended
