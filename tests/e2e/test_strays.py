"""A process that is moved out of its job's cgroup, as by snap or systemd-run --scope, is still the job's."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rmgr_agent.keeper import strays
from rmgr_agent.load.census import Census
from tests.e2e.lab import (
    OTHER_USER,
    Counter,
    as_user,
    cgroup_of,
    eventually,
    has_cgroups,
    is_alive,
    missing,
    remove_cgroup,
    require_root,
)


@pytest.fixture
def leave(lab):
    """A line of shell with which a process moves to a cgroup that is not rmgr's."""
    if not has_cgroups():
        missing("cgroups")
    lab.start('[queues.normal]\nkill_grace = "200ms"')
    scope = cgroup_of(lab.root / "scope")
    scope.mkdir()
    yield f"echo $$ >{scope}/cgroup.procs; echo $$ >>pids"
    remove_cgroup(lab.root / "scope")


def straying(lab, leave):
    """A child, a daemon that has kept nothing of its environment, and the job's own first process."""
    counters = [Counter(lab, name) for name in ("child", "daemon", "main")]
    child, daemon, main = (f"sh -c 'trap \"\" TERM; {leave}; {c.loop}'" for c in counters)
    return counters, f"{child} & env -i PATH=$PATH setsid -f {daemon}; exec {main}"


def left(lab):
    return [pid for pid in (lab.work / "pids").read_text().split() if is_alive(pid)]


@pytest.mark.parametrize("killed", ["agent", "keeper"])
def test_they_stand_still_resume_and_are_killed_with_the_job(lab, leave, killed):
    counters, shell = straying(lab, leave)
    id, agent, bystander = lab.submit(shell), lab.agents["a"], Counter(lab, "bystander")
    lab.submit(f"setsid -f sh -c '{leave.partition(';')[0]}; {bystander.loop}'; sleep 100")
    assert all(counter.moves() for counter in (*counters, bystander))
    if killed == "agent":
        agent.kill()
        agent.start()
    else:
        os.kill(agent.keeper_pid(), signal.SIGKILL)
    assert lab.api("POST", f"/v1/jobs/{id}/suspend?wait=30")["state"] == "suspended"
    before = [counter.count() for counter in counters]
    bystander.moves(), bystander.moves()
    assert [counter.count() for counter in counters] == before
    lab.api("POST", f"/v1/jobs/{id}/resume")
    assert all(counter.moves() for counter in counters)
    assert len(left(lab)) == 3
    lab.api("POST", f"/v1/jobs/{id}/kill")
    assert (lab.wait(id)["state"], left(lab)) == ("cancelled", [])
    assert bystander.moves()


def test_a_normal_end_leaves_none_behind_and_counts_their_time(lab, leave):
    burn = f"{sys.executable} -c 'import time\nwhile time.process_time() < 0.5: pass'"
    (lab.work / "daemon.sh").write_text(f"{leave}\n{burn}\ntouch burnt\nexec sleep 100\n")
    job = lab.wait(lab.submit("setsid -f sh daemon.sh; until [ -e burnt ]; do sleep 0.2; done"))
    assert (job["state"], left(lab)) == ("done", [])
    assert job["cpu_seconds"] >= 0.45


def test_their_memory_counts_toward_the_limit(lab, leave):
    hog = f"{sys.executable} -c 'import time; kept = b\"x\" * 200_000_000; time.sleep(100)'"
    (lab.work / "daemon.sh").write_text(f"{leave}\nexec {hog}\n")
    job = lab.wait(lab.submit("setsid -f sh daemon.sh; sleep 100", mem=50 * 2**20))
    assert (job["end_reason"], left(lab)) == ("memory_limit", [])


def test_the_keeper_ends_them_at_the_time_limit_with_no_agent(lab, leave):
    counters, shell = straying(lab, leave)
    lab.submit(shell, time=2)
    assert all(counter.moves() for counter in counters)
    lab.agents["a"].kill()
    eventually(lambda: not left(lab))


def test_their_time_is_not_taken_for_that_of_the_hosts_people(lab, leave):
    counters, shell = straying(lab, leave)
    lab.submit(shell)
    assert all(counter.moves() for counter in counters)
    census = Census()
    census.refresh()
    # A family with no cgroup is summed over its processes.
    assert [census.jobs[int(pid)].cgroup for pid in left(lab)] == [None] * 3


def test_a_tag_counts_only_on_the_jobs_own_user():
    require_root()
    orphans = strays.Orphans()
    orphans.reapers = [os.getpid()]
    tag = ["prlimit", f"--locks={strays.tag_of('/a/job-1-1')}:"]
    with subprocess.Popen([*tag, "cat"], stdin=-1, **as_user(OTHER_USER)) as process:
        eventually(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "cat\n")
        uid = as_user(OTHER_USER)["user"]
        assert (orphans.of("/a/job-1-1", uid), orphans.of("/a/job-2-1", uid)) == ([process.pid], [])
        assert orphans.of("/a/job-1-1", uid - 1) == []
