"""The master's store on a disk that is full, and in a file that has come to harm."""

import contextlib
import os
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests.e2e.lab import BIN, PATIENCE_SECONDS, Counter, Refused, eventually, free_port_pair, missing
from tests.e2e.masters import serves

pytestmark = pytest.mark.slow


def start_on_small_disk(lab):
    """The tmpfs is in the master's own mount namespace, and is reached from here through /proc."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        missing("a mount namespace")
    lab.write_config()
    disk = lab.root / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=4m,mode=755 tmpfs "$0" && exec "$@"'
    master = [BIN / "rmgr", "master", "--dir", disk / "m", "--config", lab.config]
    lab.master = lab.daemon("master", ["unshare", "--mount", "sh", "-c", script, disk, *master])
    lab.master.start("--listen", f"127.0.0.1:{free_port_pair()}")
    lab.master.directory = Path(f"/proc/{lab.master.process.pid}/root{disk}/m")
    lab.add_agent("a", cgroup=False)


def test_a_full_disk_is_refused_with_the_cause_and_loses_nothing(lab):
    start_on_small_disk(lab)
    counter = Counter(lab)
    running = lab.submit(f"{counter.loop}; touch ended; exit 5")
    lab.until(running, "running")
    filler = lab.master.directory / "filler"
    with contextlib.suppress(OSError):
        filler.write_bytes(bytes(4 * 2**20))
    os.truncate(filler, filler.stat().st_size - 200_000)

    acknowledged = []
    with pytest.raises(Refused) as caught:
        for _ in range(1000):
            acknowledged.append(lab.submit("true", hold=True, env={"PAD": os.urandom(4000).hex()}))
    assert acknowledged and (caught.value.status, caught.value.code) == (503, "store_unavailable")
    assert "state.db" in caught.value.detail and "disk is full" in caught.value.detail
    counter.finish()
    eventually((lab.work / "ended").exists)

    filler.unlink()
    eventually(lambda: serves(lab, lab.master))
    assert lab.wait(running)["exit_code"] == 5
    assert [job["id"] for job in lab.api("GET", "/v1/jobs")["items"]] == acknowledged
    assert lab.wait(lab.submit("true"))["state"] == "done"
    lab.rmgr("backup", "copy")
    for file in lab.master.directory.glob("state.db*"):
        (lab.root / file.name).write_bytes(file.read_bytes())
    with contextlib.closing(sqlite3.connect(lab.root / "state.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_harmed_store_is_named_and_never_replaced(lab):
    lab.start(hosts=())
    id = lab.submit("true")
    lab.master.stop()
    path = lab.master.directory / "state.db"
    whole = path.read_bytes()
    for harmed in (
        b"",
        b"not a database" * 500,
        whole[: len(whole) // 2],
        whole[:4096].ljust(len(whole), b"\0"),
        None,
    ):
        path.unlink() if harmed is None else path.write_bytes(harmed)
        before = len(lab.master.log)
        assert lab.master.start(wait=False).process.wait(PATIENCE_SECONDS) == 1
        assert str(path) in lab.master.log[before:]
        assert (path.read_bytes() if path.exists() else None) == harmed
    path.write_bytes(whole)
    lab.master.start()
    assert lab.job(id)["state"] == "pending"


def test_nothing_is_acknowledged_into_a_store_that_was_deleted(lab):
    lab.start(hosts=())
    path = lab.master.directory / "state.db"
    path.unlink()
    with pytest.raises(Refused) as caught:
        lab.submit("true")
    assert caught.value.status == 503 and str(path) in caught.value.detail
    eventually(lambda: "cannot serve yet" in lab.master.log)
    assert not path.exists()


def test_a_bad_job_record_does_not_stop_the_master(lab):
    lab.start(hosts=())
    bad, good = lab.submit("true"), lab.submit("true")
    lab.master.stop()
    with contextlib.closing(sqlite3.connect(lab.master.directory / "state.db")) as connection, connection:
        connection.execute("UPDATE jobs SET body = x'c1' WHERE number = ?", (bad,))
    lab.master.start()
    lab.add_agent("a", cgroup=False)
    assert lab.wait(good)["state"] == "done"
    assert f"job {bad} in " in lab.master.log
    assert [job["id"] for job in lab.api("GET", "/v1/jobs?all=true")["items"]] == [good]
