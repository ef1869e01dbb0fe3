"""An agent whose disk is full still protects the host's owner, and loses no exit code."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from rmgr_agent.guard import LockBook
from rmgr_agent.statefiles import StateFile
from tests.e2e.lab import Counter, eventually, missing, remove_cgroup


class SmallDisk:
    """A tmpfs under agent a, in a mount namespace that a sleeping process holds."""

    def __init__(self, lab):
        if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            missing("a mount namespace")
        place = lab.root / "a"
        place.mkdir()
        script = 'mount -t tmpfs -o size=1m,nr_inodes=100,mode=711 tmpfs "$0" && exec sleep 1000'
        self.holder = subprocess.Popen(["unshare", "--mount", "sh", "-c", script, place], env=lab.env)
        self.path = Path(f"/proc/{self.holder.pid}/root{place}")
        eventually(lambda: self.path.stat().st_dev != place.stat().st_dev)
        self.prefix = ("nsenter", f"--mount=/proc/{self.holder.pid}/ns/mnt")

    def fill(self):
        """Its blocks, its inodes, and what is left of each journal's last block."""
        with contextlib.suppress(OSError):
            (self.path / "filler").write_bytes(bytes(2**20))
        with contextlib.suppress(OSError):
            for number in range(100):
                (self.path / f"filler{number}").touch()
        for journal in self.path.glob("spool/*"):
            with open(journal, "ab", buffering=0) as file, contextlib.suppress(OSError):
                while True:
                    file.write(b"\n" * 512)

    def free_inodes(self):
        for path in self.path.glob("filler?*"):
            path.unlink()


@pytest.fixture
def disk(lab):
    disk = SmallDisk(lab)
    lab.start(hosts=())
    lab.add_agent("a", prefix=disk.prefix)
    eventually((disk.path / "settings.json").exists)
    yield disk
    disk.holder.kill()
    disk.holder.wait()
    remove_cgroup(lab.root / "a")


def restart_alone(lab):
    agent = lab.agents["a"]
    agent.kill()
    before = agent.log.count("cannot reach the master")
    agent.start(wait=False)
    eventually(lambda: agent.log.count("cannot reach the master") > before, lambda: agent.log)


def test_a_lock_and_an_unlock_hold_with_no_master_and_across_restarts(lab, disk):
    counter = Counter(lab)
    id = lab.submit(counter.loop)
    lab.until(id, "running")
    lab.master.kill()
    disk.fill()
    here = {"RMGR_DIR": str(disk.path)}
    for reason in ("first", "mine"):
        lab.rmgr("lock", "--reason", reason, env=here)
        count = counter.count()
        restart_alone(lab)
        assert counter.stands_still() and counter.count() == count
        if reason == "first":
            lab.rmgr("unlock", env=here)
            restart_alone(lab)
            counter.moves()
    lab.master.start()
    lab.until(id, "suspended")
    assert [lock["reason"] for lock in lab.host()["locks"]] == ["mine"]
    lab.rmgr("kill", id)
    lab.wait(id)


def test_a_lock_that_cannot_be_written_at_all_still_stops_the_jobs_and_is_written_later(lab):
    lab.start()
    counter, directory = Counter(lab), lab.agents["a"].directory
    lab.until(lab.submit(counter.loop), "running")
    lab.master.kill()
    spare = directory / "locks.json.spare"
    spare.unlink()
    spare.mkdir()
    assert "a is locked, but its agent would forget" in lab.rmgr("lock", at="a", status=1).stderr
    assert counter.stands_still()
    spare.rmdir()
    eventually(lambda: (book := StateFile(str(directory), "locks.json", LockBook).read()) and book.changes)


@pytest.mark.parametrize("renames", range(4))
def test_a_state_file_is_whole_wherever_a_write_is_cut_short(tmp_path, monkeypatch, renames):
    file, rename, left = StateFile(str(tmp_path), "state.json", str), os.rename, iter(range(renames))
    file.write("old")
    with monkeypatch.context() as patch, contextlib.suppress(StopIteration):
        patch.setattr(os, "rename", lambda *paths: (next(left), rename(*paths)))
        file.write("new")
    assert file.read() == ("old" if renames < 2 else "new")
    file.write("next")
    assert (file.read(), sorted(os.listdir(tmp_path))) == ("next", ["state.json", "state.json.spare"])


@pytest.mark.parametrize("keeper_dies", [False, True])
def test_an_exit_code_waits_for_the_agent(lab, disk, keeper_dies):
    counter, agent = Counter(lab), lab.agents["a"]
    id = lab.submit(f"echo $$ >pid; {counter.loop}; exit 7")
    lab.until(id, "running")
    counter.moves()
    agent.kill()
    disk.fill()
    disk.free_inodes()
    if keeper_dies:
        os.kill(agent.keeper_pid(), signal.SIGKILL)
    counter.finish()
    eventually(lambda: not Path("/proc", (lab.work / "pid").read_text().strip()).exists())
    lab.wait_for_ticks(5)
    agent.start()
    assert lab.wait(id)["exit_code"] == 7
