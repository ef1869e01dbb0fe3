"""Commands that wait for a job, in every dialect: what they say, and what becomes of the job if they die."""

import os
import re
import signal
import subprocess

import pytest

from tests.compat.test_outages import at_a_terminal, jobs, sites
from tests.e2e.lab import eventually

__all__ = ["sites"]

# The dialect, the line, and its options for a hold and for a directory.
WAITERS = [
    ("rmgr", "rmgr run {} -- true", "--hold", "--cwd"),
    ("rmgr", "rmgr wait $(rmgr submit {} -- true)", "--hold", "--cwd"),
    ("rmgr", "rmgr wait $(rmgr submit --array 1-2 {} -- true)", "--hold", "--cwd"),
    ("rmgr", "rmgr logs -f $(rmgr submit {} -- true)", "--hold", "--cwd"),
    ("lsf", "bsub -K {} true", "-H", "-cwd"),
    ("lsf", "bsub -I {} true", "-H", "-cwd"),
    ("sge", "qsub -sync y -cwd {} -b y true", "-h", "-wd"),
    ("sge", "qsub -sync y -cwd -t 1-2 {} -b y true", "-h", "-wd"),
    ("pbs", "qsub -W block=true {} -- true", "-h", "-d"),
    ("pbs", "qsub -I {} -- true", "-h", "-d"),
]


def start(site, line):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    options = {"env": site.env, "cwd": site.lab.work, "text": True, "start_new_session": True}
    return subprocess.Popen(["sh", "-c", f"exec {line}"], **streams, **options)


def test_each_says_once_why_its_job_is_pending(sites, lab):
    waiters = [start(sites[dialect], line.format(hold)) for dialect, line, hold, _ in WAITERS]
    for waiter in waiters:
        assert "held by" in next(line for line in waiter.stderr if "waits" in line), waiter.args
    lab.rmgr("release", *(job["id"] for job in jobs(lab)))
    for waiter in waiters:
        with waiter:
            assert ("held by" in waiter.stderr.read(), waiter.wait()) == (False, 0), waiter.args


def test_each_gives_the_cause_when_its_job_cannot_start(sites):
    waiters = [start(sites[dialect], line.format(f"{cwd} /no/such")) for dialect, line, _, cwd in WAITERS]
    for waiter in waiters:
        assert "/no/such" in waiter.communicate(timeout=60)[1], waiter.args
        assert waiter.returncode == (0 if "logs" in waiter.args[2] else 125), waiter.args


def test_a_plain_submit_warns_only_a_person_of_a_job_that_no_host_can_hold(sites):
    line = "bsub -R 'select[mem>99999999]' -M 99999999 true"
    assert "will wait: no known host" in at_a_terminal(sites["lsf"], line)[0]
    assert sites["lsf"].submit(line) == "2"


@pytest.mark.parametrize("state", ["running", "pending"])
def test_an_attached_job_ends_when_its_commands_process_group_is_killed(sites, lab, state):
    lines = [
        ("rmgr", "rmgr run {} --", "--hold"),
        ("lsf", "bsub -Is {}", "-H"),
        ("pbs", "qsub -I {} --", "-h"),
    ]
    commands = [
        start(sites[dialect], line.format(hold * (state == "pending")) + " sleep 600")
        for dialect, line, hold in lines
    ]
    eventually(lambda: [job["state"] for job in jobs(lab)] == [state] * 3)
    for command in commands:
        os.killpg(command.pid, signal.SIGKILL)
        command.communicate()
    assert [lab.wait(job)["state"] for job in "123"] == ["cancelled"] * 3


def test_why_gives_each_attempt_and_local_times(sites, lab):
    zone = {"TZ": "XXX-9"}
    lab.wait(lab.submit("exit 7", retries=1))
    lines = lab.rmgr("why", "1", env=zone).stdout.splitlines()
    for number, line in enumerate(lines[-2:], 1):
        assert re.fullmatch(f"  {number}: on a, from [-0-9 :]+ to [-0-9 :]+: exited with status 7", line)
    later = lab.submit("true", begin="2099-01-31T19:00:00Z")
    for site, line in (
        ("rmgr", f"rmgr why {later}"),
        ("rmgr", "rmgr jobs"),
        ("lsf", "bjobs -p"),
        ("pbs", "qstat -f"),
    ):
        assert "not before 2099-02-01 04:00:00" in sites[site].out(line, **zone)


def test_a_filter_by_a_misspelt_name_is_refused(sites, lab):
    assert "nosuch" in lab.rmgr("jobs", "--host", "nosuch", status=1).stderr
    assert lab.rmgr("jobs", "--host", "a").stderr == ""
    assert "nosuch" in sites["sge"].run("qstat -q nosuch", status=1).stderr
    assert "nosuch" in lab.rmgr("jobs", "--user", "nosuch", status=1).stderr


def test_refusals_show_nothing_of_the_requests_json(sites):
    for dialect, line, said in (
        ("lsf", "bsub -sp 99999999 true", "the priority must be at most 1000000"),
        ("lsf", "bsub -q '' true", "the queue is empty"),
        ("lsf", "bsub -o $(printf 'caf\\351') true", "the output file 'caf<0xe9>' is not UTF-8"),
        ("lsf", "bsub echo $(printf '\\351')", "the argument 'echo <0xe9>' is not UTF-8"),
        ("sge", f"qsub -N {'x' * 2000} -b y true", "the name must have at most 1024 characters"),
        ("pbs", "qsub -l walltime=999999999:0:0 -- true", "the time limit must be at most 36500d"),
        ("rmgr", "rmgr submit --retries 9999 -- true", "the number of retries must be at most 1000"),
    ):
        assert said in sites[dialect].run(line, status=None).stderr
