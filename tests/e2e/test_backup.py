"""`rmgr backup` and `rmgr restore`."""

import shutil
import stat

import pytest

from tests.e2e.lab import Counter, eventually
from tests.store.postgres import PASSWORD, postgres, setting  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_cluster_goes_back_to_a_backup_in_the_other_database(lab, setting, postgres):  # noqa: F811
    slots = '[hosts."a"]\nslots = 3\n'
    lab.start(slots, cgroup=False, store=f'"{setting}"')
    known, unknown = Counter(lab, "known"), Counter(lab, "unknown")
    running, pending = lab.submit(known.loop), lab.submit("echo ran >>runs", slots=3)
    lab.until(running, "running")
    lab.rmgr("backup", "copy")
    copy = lab.work / "copy"
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600

    lab.rmgr("modify", pending, "-n", "1")
    lab.wait(pending)
    lab.until(later := lab.submit(unknown.loop), "running")
    for _ in range(2):
        lab.master.stop()
        lab.master.start()
    lab.until_host("a", "ok")
    elsewhere = lab.master.directory if setting == "sqlite" else lab.root / "elsewhere"
    refused = lab.rmgr("restore", copy, "--force", "--dir", elsewhere, "--config", lab.config, status=1)
    assert "stop every master" in refused.stderr and PASSWORD not in refused.stderr
    lab.master.stop()

    restore = ("restore", copy, "--dir", lab.master.directory, "--config", lab.config)
    assert "--force" in lab.rmgr(*restore, status=1).stderr
    shutil.rmtree(lab.master.directory)
    lab.write_config(slots, store=f'"{postgres.new_database() if setting == "sqlite" else "sqlite"}"')
    assert "Pending jobs held: 1" in lab.rmgr(*restore).stdout
    lab.master.start()
    eventually(lambda: lab.request("GET", f"/v1/jobs/{later}")[0] == 200)
    assert sorted(lab.host()["jobs"]) == [running, later]
    assert known.moves() and unknown.moves()
    fresh = lab.submit("true")
    assert int(fresh) > 1_000_000 and lab.wait(fresh)["state"] == "done"
    draining = lab.spawn("close", "a", "--wait")
    known.finish()
    assert lab.wait(running)["state"] == "done"
    assert unknown.moves() and draining.poll() is None
    lab.rmgr("kill", later)
    assert (lab.wait(later)["state"], draining.wait(60)) == ("cancelled", 0)
    assert (lab.codes(pending), (lab.work / "runs").read_text()) == (["held"], "ran\n")


def test_only_an_admin_takes_a_backup_and_a_failure_leaves_the_old_file(lab):
    lab.start(hosts=())
    (lab.work / "copy").write_text("older")
    for role in ("viewer", "user", "operator"):
        env = {"RMGR_URL": lab.url, "RMGR_TOKEN": lab.token("ada", role)}
        assert "may not back up" in lab.rmgr("backup", "copy", env=env, status=1).stderr
    assert [(path.name, path.read_text()) for path in lab.work.iterdir()] == [("copy", "older")]
    for wrong, cause in (
        (".", "not a regular file"),
        ("no/where", "No such"),
        ("../master/state.db", "a database"),
    ):
        assert cause in lab.rmgr("backup", wrong, status=1).stderr
    lab.rmgr("backup", "copy", env={"RMGR_URL": lab.url, "RMGR_TOKEN": lab.token("ada", "admin")})
    assert (lab.work / "copy").read_bytes().startswith(b"rmgr backup\n")


def test_a_bad_file_changes_nothing_and_a_good_one_replaces_a_damaged_store(lab):
    lab.start(hosts=())
    id = lab.submit("true")
    lab.rmgr("backup", "copy")
    lab.master.stop()
    store = lab.master.directory / "state.db"
    before = store.read_bytes()
    (lab.work / "cut").write_bytes((lab.work / "copy").read_bytes()[:-1])
    for file in ("cut", "absent", lab.config, store):
        assert str(file) in lab.rmgr("restore", file, "--force", status=1).stderr
        assert store.read_bytes() == before

    store.write_bytes(b"rubbish" * 1000)
    assert "--force" in lab.rmgr("restore", "copy", status=1).stderr
    lab.rmgr("restore", "copy", "--force")
    assert [path.read_bytes() for path in store.parent.glob("state.db.damaged-*")] == [b"rubbish" * 1000]
    lab.master.start()
    assert lab.job(id)["held"]
