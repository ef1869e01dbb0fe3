"""Limits, projects, reservations and preemption by requeue, through the commands."""

import pytest

from rmgr.system.accounts import own_name
from tests.compat.installed import Site
from tests.e2e.lab import eventually

ME = own_name()


def test_limits_and_projects_by_every_command(lab):
    lab.start(f"""
        [limits.{ME}]
        max_running = 1
        [projects.vision]
        members = ["{ME}"]
        total = {{ slots = 2 }}
        [projects.speech]
        members = ["{ME}"]
    """)
    assert "--project" in lab.rmgr("submit", "--", "true", status=1).stderr
    told = lab.rmgr("run", "--", "sh", "-c", "echo $RMGR_PROJECT", env={"RMGR_PROJECT": "speech"})
    assert told.stdout == "speech\n"
    lab.until(lab.rmgr("submit", "--project", "vision", "--", "sleep", "100").stdout.strip(), "running")
    Site(lab, "lsf").run("bsub -P vision true")
    assert f"limits.{ME}.max_running is 1" in lab.rmgr("why", "3").stdout
    assert [(it["name"], it["what"], it["used"], it["limit"]) for it in lab.json("limits")] == [
        (ME, "running", 1, 1),
        ("vision", "slots", 1, 2),
    ]
    assert [(it["running"], it["pending"]) for it in lab.json("projects")] == [(1, 1), (0, 0)]
    assert "vision" in lab.rmgr("limits", "--project", "visoin", status=1).stderr


@pytest.mark.slow
def test_a_reservation_warns_and_moves_a_job_and_outlives_the_master(lab):
    lab.start(hosts=("a", "b"))
    work = "trap 'echo warned >>log; exit 1' USR1; echo $RMGR_HOST >>log; sleep 100 & wait"
    movable = lab.submit(work, hosts=["a", "b"], rerunnable=True, warn="USR1@5m")
    fixed = lab.submit("sleep 100", hosts=["a"])
    eventually(lambda: (lab.work / "log").exists() and lab.job(fixed)["state"] == "running")
    made = lab.rmgr("reserve", "!b", "--name", "r", "--from", "+4m", "--for", "1h", "--maintenance").stdout
    assert "is evicted at" in made and "cannot be moved" in made
    eventually(lambda: (lab.work / "log").read_text() == "a\nwarned\nb\n")
    assert lab.job(movable)["attempt"] == 2
    lab.master.kill()
    lab.master.start()
    assert f"in its way: job {fixed}" in lab.rmgr("reservations").stdout
    assert "in the way of reservation r" in lab.rmgr("why", fixed).stdout
    assert "overlap" in lab.rmgr("reserve", "a", "--name", "s", "--for", "5m", "--users", ME, status=1).stderr
    lab.rmgr("reserve", "b", "--name", "s", "--for", "5m", "--users", ME)
    assert lab.host("b")["status"] == "reserved"
    Site(lab, "lsf").run("bsub -H -U s true")
    assert lab.job("3")["request"]["reservation"] == "s"
    lab.rmgr("unreserve", "s")
    assert lab.host("b")["status"] == "ok"


@pytest.mark.slow
def test_a_job_starts_only_once_the_one_that_it_evicts_has_used_its_grace(lab):
    lab.start("""
        [hosts.a]
        mem = "1G"
        [queues.normal]
        [queues.high]
        priority = 1
        preempts = ["normal"]
        preempt_by = "requeue"
    """)
    work = "trap 'until [ -e go ]; do sleep 0.1; done; echo saved >>log; exit 1' TERM; echo ran >>log; sleep 100 & wait"
    victim = lab.submit(work, mem=2**30, rerunnable=True, grace=100)
    eventually((lab.work / "log").exists)
    job = lab.submit("echo high >>log", mem=2**30, queue="high")
    assert f"waits for job {victim} to make room on a" in lab.why(job)["summary"]
    (lab.work / "go").touch()
    eventually(lambda: (lab.work / "log").read_text() == "ran\nsaved\nhigh\nran\n")
