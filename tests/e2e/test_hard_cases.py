"""Faults that take two things going wrong, or one thing that nobody does on purpose."""

import base64
import json
import os
import shutil
import signal
import sys

import pytest

from rmgr.model.records import Machine
from rmgr.wire import messages as wire
from rmgr.wire.framing import MAX_FIRST_FRAME_BYTES, frames
from rmgr_agent.jobs.programs.jobfiles import JobFiles
from rmgr_agent.membership import identity_file
from tests.e2e.lab import OTHER_USER, Counter, Refused, eventually, require_root
from tests.e2e.test_bad_input import connect

pytestmark = pytest.mark.slow


def restart_with(daemon, patch, module):
    daemon.kill()
    code = f"import os, sys, time\n{patch}\nfrom {module} import main\nsys.exit(main())"
    daemon.command = [sys.executable, "-c", code, *daemon.command[1:]]
    daemon.start()


def test_a_cause_that_is_not_utf8_is_reported(lab):
    lab.start()
    script = base64.b64encode(b"#!/home/j\xf6rg/bin/python\n").decode()
    job = lab.wait(lab.submit("", command=[], script_base64=script))
    assert (job["end_reason"], "/home/j" in job["reasons"][0]["text"]) == ("cannot_start", True)


@pytest.mark.parametrize("planted", ["link", "directory"])
def test_a_user_cannot_take_the_place_of_the_files_in_tmp(tmp_path, planted):
    require_root()
    victim = tmp_path / "victim"
    victim.mkdir(0o755)
    files = JobFiles(str(tmp_path))
    home = os.path.dirname(files.put("1-1.script", b"first", 0o500))
    assert not home.startswith(str(tmp_path))
    shutil.rmtree(home)
    if planted == "link":
        os.symlink(victim, home)
    else:
        os.mkdir(home)
        shutil.chown(home, OTHER_USER)
    try:
        for each in (files, JobFiles(str(tmp_path))):
            assert os.path.dirname(each.put("1-1.script", b"second", 0o500)) != home
        files.remove_all()
        assert os.listdir(home) == os.listdir(victim) == []
    finally:
        os.unlink(home) if planted == "link" else os.rmdir(home)


def test_a_new_keeper_ends_an_orphan_that_it_did_not_fork(lab):
    lab.start('[queues.normal]\norphan_after = "4s"', hosts=("a", "b"), inactivity_limit=10)
    shell = "exec flock -n -E 99 guard sh -c 'touch held; test $RMGR_ATTEMPT = 2 || sleep 100'"
    id, agent = lab.submit(shell, rerunnable=True, hosts=["a", "b"]), lab.agents["a"]
    eventually((lab.work / "held").exists)
    os.kill(agent.keeper_pid(), signal.SIGKILL)
    # It has the lease by the time that it has run another job.
    eventually(lambda: "has gone" in agent.log)
    lab.wait(lab.submit("true", hosts=["a"]))
    agent.kill()
    assert (lab.wait(id)["state"], lab.job(id)["attempt"]) == ("done", 2)


def test_a_lock_holds_for_a_job_that_a_restored_master_never_heard_of(lab):
    lab.start()
    lab.rmgr("backup", "copy")
    counter = Counter(lab)
    lab.submit(counter.loop)
    counter.moves()
    lab.master.stop()
    lab.rmgr("restore", "copy", "--dir", lab.master.directory, "--config", lab.config, "--force")
    lab.master.start()
    eventually(lambda: lab.host("a")["jobs"])
    lab.rmgr("lock", "a")
    eventually(counter.stands_still)
    lab.rmgr("unlock", "a")
    counter.moves()


def test_an_owner_is_protected_from_a_master_whose_disk_hangs(lab):
    lab.start()
    counter, hang = Counter(lab), lab.work / "hang"
    id = lab.submit(counter.loop)
    lab.until(id, "running")
    patch = f"""
from rmgr.store.store import Store
commit = Store.commit
def hanging(store, batch):
    while os.path.exists('{hang}'):
        time.sleep(0.02)
    commit(store, batch)
Store.commit = hanging
"""
    restart_with(lab.master, patch, "rmgr.main")
    eventually(lambda: not lab.host()["reasons"])
    hang.touch()
    lab.rmgr("lock", at="a")
    assert counter.stands_still()
    hang.unlink()
    lab.until(id, "suspended")
    assert "unavail" not in lab.master.log


def test_a_job_can_be_stopped_and_killed_while_the_directory_service_hangs(lab):
    lab.start()
    counter = Counter(lab)
    id = lab.submit(counter.loop)
    counter.moves()
    patch = """
from rmgr.system import accounts
look_up = accounts.look_up
accounts.look_up = lambda who: time.sleep(1000) if isinstance(who, str) else look_up(who)
"""
    restart_with(lab.agents["a"], patch, "rmgr_agent.main")
    unstarted = lab.submit("true")
    lab.rmgr("suspend", id)
    assert counter.stands_still()
    lab.rmgr("kill", id, unstarted)
    assert [lab.wait(job)["state"] for job in (id, unstarted)] == ["cancelled", "cancelled"]


def test_tasks_that_nobody_reads_cannot_use_up_a_hosts_descriptors(lab):
    lab.start(hosts=())
    lab.add_agent("a", prefix=("prlimit", "--nofile=256:256"))
    id = lab.submit("sleep 100")
    lab.until(id, "running")
    with pytest.raises(Refused, match="nobody has fetched"):
        for _ in range(100):
            lab.api("POST", f"/v1/jobs/{id}/tasks", {"host": "a", "command": ["true"], "oversubscribe": True})
    assert lab.wait(lab.submit("true"))["state"] == "done"


def test_an_agents_wild_lock_is_tamed(lab):
    lab.start()
    agent = lab.agents["a"]
    agent.stop()
    change = {"number": 1, "by": "x", "lock": {"by": "root", "since": 1e300, "until": 1e300, "hard": True}}
    (agent.directory / "locks.json").write_text(json.dumps({"format": 1, "content": {"changes": [change]}}))
    agent.start()
    assert [(lock["by"], lock["until"], lock["hard"]) for lock in lab.host()["locks"]] == [("x", None, False)]


def test_a_stop_command_can_run_tasks_and_leftovers_end_before_the_post_command(lab):
    post, leftover = Counter(lab, "post"), Counter(lab, "leftover")
    pe = "[pes.x]\nstop_command = 'rmgr exec $host echo stopped'\njob_is_first_task = false"
    lab.start(f"[queues.normal]\npost_command = '{post.loop}'\n{pe}")
    id = lab.submit(f"({leftover.loop}) & sleep 0.2", pe="x", env=lab.env)
    post.moves()
    assert (leftover.count() > 0, leftover.stands_still()) == (True, True)
    post.finish()
    assert (lab.wait(id)["state"], lab.output(id)) == ("done", "stopped\n")


def test_a_hello_may_be_large_once_the_key_is_shown(lab):
    lab.start(inactivity_limit=600)
    lab.agents["a"].stop()
    key = identity_file(lab.agents["a"].directory).read().key
    reports = tuple(wire.Report(str(n), 1, "ended") for n in range(40_000))
    hello = frames([wire.Hello("a", key, 1, Machine("boot", "large"), wire.Vector(1, 0.0, {}), reports)])
    assert len(hello) > MAX_FIRST_FRAME_BYTES
    with connect(lab) as link:
        link.sendall(frames([wire.Knock("a", key)]) + hello)
        eventually(lambda: lab.host()["agent_version"] == "large")


def test_a_caller_with_no_token_cannot_send_a_large_body(lab):
    lab.start(hosts=())
    assert (
        lab.request("POST", "/v1/dashboard/sessions", b"", {"Content-Length": "100000"}, tcp=True)[0] == 413
    )
