"""What tools and people get while a job is suspended or no master answers, and when a caller goes away."""

import json
import os
import pty
import signal
import subprocess
import time

import pytest

from rmgr.client import retry
from rmgr.client.discovery import Endpoint
from rmgr.compat.invocation import Invocation
from rmgr.compat.sge.qsub import qsub
from rmgr.model.errors import Refusal
from tests.cli.test_following import read_to_end
from tests.compat.installed import Site
from tests.e2e.lab import eventually, is_alive

SUBMIT = {"rmgr": "rmgr submit --", "lsf": "bsub", "sge": "qsub -b y", "pbs": "qsub --"}


@pytest.fixture
def sites(lab):
    lab.start('[hosts."*"]\nslots = 8\n')
    sites = {dialect: Site(lab, dialect) for dialect in ("lsf", "sge", "pbs")}
    return sites | {"rmgr": sites["lsf"]}


def at_a_terminal(site, line):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["sh", "-c", line], env=site.env, cwd=site.lab.work, **streams) as process:
        os.close(theirs)
        return read_to_end(ours).decode(), process.wait()


def jobs(lab):
    return lab.api("GET", "/v1/jobs?all=true")["items"]


@pytest.mark.parametrize(("stop", "lsf", "sge"), [("lock", "SSUSP", "S"), ("suspend 1", "USUSP", "s")])
def test_tools_see_a_suspended_job_as_running_and_people_do_not(sites, lab, stop, lsf, sge):
    lab.until(sites["lsf"].submit("bsub -J step sleep 600"), "running")
    lab.rmgr(*stop.split())
    user = lab.job("1")["user"]
    for dialect, query, state_of, masked, true in (
        ("lsf", "bjobs -noheader -o 'jobid stat' 1", lambda out: out.split()[1], "RUN", lsf),
        ("lsf", "bjobs -noheader -o 'jobid stat' -aJ '*ste*'", lambda out: out.split()[1], "RUN", lsf),
        ("lsf", f"bjobs -u {user} -w -r", lambda out: "step" in out, True, False),
        ("sge", "qstat", lambda out: out.splitlines()[2].split()[4], "r", sge),
        ("pbs", "qstat 1", lambda out: out.splitlines()[2].split()[4], "R", "S"),
        (
            "pbs",
            "qstat -x -f -F json 1",
            lambda out: json.loads(out)["Jobs"]["1.rmgr"]["job_state"],
            "R",
            "S",
        ),
        ("pbs", f"qselect -u {user} -s EHRT", str.split, ["1.rmgr"], []),
    ):
        assert state_of(sites[dialect].out(query)) == masked, query
        assert state_of(at_a_terminal(sites[dialect], f"{query} | cat")[0]) == true, query
    assert lsf in sites["lsf"].out("bjobs")
    assert lsf in sites["lsf"].out("bjobs -noheader -o 'jobid stat'", RMGR_SUSPENDED_AS_RUNNING="0")
    sites["lsf"].submit("bsub -H true")
    assert sites["lsf"].out("bjobs -noheader -o 'jobid stat' 2") == "2 PEND\n"


@pytest.fixture
def outage(monkeypatch, tmp_path):
    """For how long a command goes on asking a master that is away, by a clock that only pauses move."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    monkeypatch.setattr(retry, "_LONGEST_PAUSE_SECONDS", 3)
    monkeypatch.delenv("RMGR_OUTAGE_WAIT", raising=False)

    def waited(command, directory=tmp_path, terminal=False):
        monkeypatch.setattr(os, "isatty", lambda _: terminal)
        call, start = Invocation(command, [], ""), now[0]
        call.connection.masters.endpoints = [Endpoint("d", directory=str(directory))]
        with pytest.raises(Refusal, match="no master in reach"):
            call.connection.get("/v1/jobs")
        return now[0] - start

    return waited


def test_a_tool_is_kept_waiting_through_a_long_outage_and_a_person_is_not(outage, tmp_path):
    assert outage("qstat") >= 12 * 3600
    assert outage("qstat", terminal=True) < 10
    assert 30 <= outage("bhosts") < 40
    assert outage("qstat", directory=tmp_path / "misspelt") == 0


def test_a_submit_does_not_outlast_parsls_patience(outage, monkeypatch, tmp_path):
    monkeypatch.setenv("RMGR_DIR", str(tmp_path))
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with pytest.raises(Refusal, match="no master in reach"):
        qsub(Invocation("qsub", ["-N", "parsl.htex.block-0", "-b", "y", "true"], ""))
    assert 45 < time.monotonic() < 60


@pytest.mark.parametrize("frozen", [False, True], ids=["dead master", "frozen master"])
def test_a_submit_whose_caller_has_gone_gives_up(sites, lab, frozen):
    lab.master.signal(signal.SIGSTOP) if frozen else lab.master.kill()
    ours, theirs = pty.openpty()
    # With no master at all, rmgr's own command has failed at once.
    dialects = [dialect for dialect in SUBMIT if frozen or dialect != "rmgr"]

    def start(dialect, line):
        options = {"env": sites[dialect].env, "cwd": lab.work, "stderr": theirs}
        return subprocess.Popen(["sh", "-c", line], stdout=subprocess.PIPE, **options)

    unread = [start(dialect, f"exec {SUBMIT[dialect]} true") for dialect in dialects]
    parents = [start(dialect, f"{SUBMIT[dialect]} true >/dev/null & echo $!; wait") for dialect in dialects]
    orphans = [int(parent.stdout.readline()) for parent in parents]
    patient = start("lsf", "exec bsub -J wanted true")
    said = b""
    while said.count(b"; still ") < len([*unread, *orphans, patient]):
        said += os.read(ours, 4096)
    for each in unread:
        each.stdout.close()
    for parent in parents:
        parent.kill()
        parent.communicate()
    assert [each.wait(60) for each in unread] == [3] * len(unread)
    eventually(lambda: not any(map(is_alive, orphans)))

    lab.master.signal(signal.SIGCONT) if frozen else lab.master.start()
    assert b"is submitted" in patient.communicate(timeout=60)[0]
    os.close(ours)
    os.close(theirs)
    assert [job["name"] for job in jobs(lab)] == ["wanted"]


def test_a_submit_in_the_background_goes_through_when_nothing_holds_it_up(sites, lab):
    sites["lsf"].run("(bsub -H true >/dev/null 2>&1 &)")
    assert eventually(lambda: jobs(lab))[0]["state"] == "pending"
