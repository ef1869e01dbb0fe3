"""Jobs beside a host's owner, with whatever this machine's kernel has. tests/deploy has the controllers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rmgr_agent.jobs.processes import weights
from rmgr_agent.jobs.processes.memory import read_memory
from tests.e2e.lab import OTHER_USER, Counter, eventually, missing, require_root

M = 2**20
STANDING = "cut -d' ' -f41 /proc/self/stat; ionice; cat /proc/self/oom_score_adj"


def holding(megabytes, counter):
    return (
        f'{sys.executable} -c \'import os; held = b"x" * ({megabytes} << 20); os.system("{counter.loop}")\''
    )


@pytest.mark.parametrize("cgroup", [True, False])
def test_jobs_take_idle_time_unless_their_queue_says_otherwise_and_are_killed_first(lab, cgroup):
    lab.background = True
    lab.start("[queues.normal]\n[queues.front]\nbackground = false", cgroup=cgroup)
    # The later ones come from the forker.
    for _ in range(3):
        lab.wait(job := lab.submit(STANDING, queue="normal"))
        assert lab.output(job).split("\n")[:3] == [str(os.SCHED_IDLE), "idle", "1000"]
    lab.wait(job := lab.submit(STANDING, queue="front"))
    policy, disk, score = lab.output(job).splitlines()
    assert (policy, score) == (str(os.SCHED_OTHER), "1000") and disk != "idle"


def test_a_job_has_a_longer_slice_than_the_owners_programs_and_keeps_its_nice(lab):
    # sched_getattr, whose fourth word is the slice.
    ask = (
        "import ctypes, os, struct; found = ctypes.create_string_buffer(48); "
        'ctypes.CDLL(None).syscall(315, 0, found, 48, 0); print(os.nice(0), struct.unpack("6Q", found)[3])'
    )
    usual = os.uname().machine == "x86_64" and int(
        subprocess.check_output([sys.executable, "-c", ask]).split()[1]
    )
    if not usual:
        pytest.skip("this kernel has no slices for single processes, or numbers its calls otherwise")
    lab.background = True
    lab.start("[queues.normal]\nnice = 7")
    lab.wait(job := lab.submit(f"{sys.executable} -c '{ask}'"))
    nice, slice = map(int, lab.output(job).split())
    assert nice == os.nice(0) + 7 and slice > usual


@pytest.mark.parametrize("user", [None, OTHER_USER])
def test_every_session_of_a_job_is_light_and_weighs_by_its_slots(lab, user):
    require_root()
    if weights.fence(os.getpid(), None) or not weights.shares_by_session():
        pytest.skip("this kernel does not share the CPUs by session here")
    lab.background = True
    agent = lab.start("[hosts.a]\nslots = 4", hosts=()).add_agent("a", cgroup=False, user=user)
    token = lab.token(OTHER_USER)

    def nice_of(name):
        pid = (lab.work / name).read_text().strip() if (lab.work / name).exists() else ""
        return pid and Path(f"/proc/{pid}/autogroup").read_text().split()[-1]

    lab.submit("echo $$ >one; exec sleep 600", token)
    wide = lab.submit("setsid sh -c 'echo $$ >rank; exec sleep 600' & echo $$ >three; wait", token, slots=3)
    eventually(lambda: [nice_of(name) for name in ("one", "three", "rank")] == ["19", "14", "14"])
    assert Path(f"/proc/{agent.keeper_pid()}/autogroup").read_text().endswith("nice 0\n")
    assert "cpu:autogroup" in lab.host()["features"] and lab.job(wide)["state"] == "running"


@pytest.mark.parametrize("cgroup", [True, False])
def test_the_job_that_takes_the_reserve_is_killed_and_goes_elsewhere(lab, cgroup):
    lab.start(f"[hosts.a]\nkeep_mem = '{read_memory().total // M - 250}M'", cgroup=cgroup)
    booked, hog = Counter(lab, "booked"), Counter(lab, "hog")
    bystander = lab.submit(holding(150, booked), mem=200 * M)
    booked.moves()
    fixed = lab.wait(lab.submit(holding(120, hog)))
    assert (fixed["state"], fixed["reasons"][0]["text"]) == ("failed", "killed because a ran out of memory")
    movable = lab.submit(holding(120, hog), rerunnable=True, hold=True)
    lab.add_agent("b", cgroup)
    lab.rmgr("close", "b")
    lab.rmgr("release", movable)
    eventually(lambda: lab.job(movable)["attempt"])
    lab.rmgr("open", "b")
    eventually(lambda: [host["name"] for host in lab.job(movable)["hosts"]] == ["b"])
    for counter, job in ((booked, bystander), (hog, movable)):
        counter.finish()
        assert lab.wait(job)["state"] == "done"


@pytest.mark.parametrize("cgroup", [True, False])
def test_a_job_with_too_many_processes_is_told_so(lab, cgroup):
    lab.start("[queues.normal]\nmax_processes = 20", cgroup=cgroup)
    within = lab.submit("for n in $(seq 15); do sleep 1 & done; wait")
    job = lab.wait(lab.submit("for n in $(seq 40); do sleep 600 & done; wait"))
    assert job["reasons"][0]["text"] == "failed after it reached its limit of 20 processes and threads"
    assert lab.wait(within)["state"] == "done"


def test_with_no_swap_a_suspended_job_that_can_move_makes_room_for_the_owner(lab):
    require_root()
    if subprocess.run(["unshare", "-m", "true"]).returncode:
        missing("a mount namespace")
    meminfo = lab.root / "meminfo"
    meminfo.touch()

    def leave(megabytes):
        with open(meminfo, "r+") as file:
            file.write(f"MemTotal: {16 << 20} kB\nMemAvailable: {megabytes << 10:12} kB\nSwapFree: 0 kB\n")

    leave(8000)
    shown = ["unshare", "-m", "sh", "-c", f'mount --bind {meminfo} /proc/meminfo && exec "$@"', "sh"]
    lab.start(hosts=()).add_agent("a", prefix=shown)
    moved, pinned = Counter(lab, "moved"), Counter(lab, "pinned")
    movable = lab.submit(f"trap 'touch warned; exit 1' TERM; {holding(60, moved)} & wait", rerunnable=True)
    fixed = lab.submit(holding(100, pinned), rerunnable=False)
    moved.moves(), pinned.moves()
    lab.rmgr("lock", "a")
    leave(300)
    lab.until(movable, "pending")
    assert "a needed its memory" in lab.rmgr("why", movable).stdout and (lab.work / "warned").exists()
    lab.rmgr("unlock", "a")
    eventually(lambda: "a cannot start jobs now: it is short of memory" in lab.rmgr("why", movable).stdout)
    leave(8000)
    for counter, job in ((moved, movable), (pinned, fixed)):
        counter.finish()
        assert lab.wait(job)["state"] == "done"
    assert [lab.job(job)["attempt"] for job in (movable, fixed)] == [2, 1]


def test_the_doctor_and_the_hosts_features_say_how_it_is_protected(lab):
    agent = lab.start(cgroup=False).agents["a"]
    assert {"memory:sampled", "processes:sampled"} <= set(lab.host()["features"])
    findings = {each["check"]: each for each in lab.json("doctor", "--dir", agent.directory)}
    assert "by sampling" in findings["memory"]["message"] and findings["cpu"]["mend"]
