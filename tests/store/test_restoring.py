"""A backup of either database, put into either, under a cluster that has run on meanwhile."""

import contextlib
import gzip
import time
import zlib

import msgspec
import pytest
from msgspec.structs import replace

from rmgr.core.cluster import Cluster
from rmgr.core.invariants import check_invariants
from rmgr.core.ops import actions, requeue
from rmgr.model.errors import Refusal
from rmgr.store.backup import MAGIC, BackupFile, write_backup
from rmgr.store.database import StoreError
from rmgr.store.history import AttemptFilter, History
from rmgr.store.opening import open_database
from rmgr.store.restoring import restore_backup
from rmgr.store.store import Store
from tests.core.harness import ADMIN, refused
from tests.store.stored import fill, lab_on


@pytest.fixture
def take(database, tmp_path):
    def take(pieces=None):
        (tmp_path / "backup").write_bytes(b"".join(pieces or write_backup(database)))
        return BackupFile(str(tmp_path / "backup"))

    return take


@pytest.fixture(params=["into sqlite", "into postgresql"])
def target(request, tmp_path):
    (tmp_path / "target").mkdir()
    setting = "sqlite" if "sqlite" in request.param else request.getfixturevalue("postgres").new_database()
    return open_database(setting, str(tmp_path / "target"))


def go_back_to(backup, lab, store):
    restore_backup(backup, store.database, overwrite=True, now=time.time())
    store.close()
    epoch = store.raise_epoch()
    lab.cluster = Cluster(lab.state.compiled, lab.now, store.load(), epoch)
    lab.store.read_back()
    for agent in lab.agents.values():
        agent.link = None
    for name in lab.agents:
        lab.connect(name)
    lab.tick(3)


def test_a_backup_is_of_one_moment_and_restores_into_either(store, database, target, take, closing):
    lab = fill(lab_on(store))
    lab.submit_many(450, hold=True)
    before, pieces = store.load(), write_backup(database)
    first = next(pieces)
    lab.act(actions.kill, "5")
    lab.submit()
    restored = restore_backup(take([first, *pieces]), target, overwrite=False, now=time.time())

    copy = closing(Store(target, must_exist=True))
    after = copy.load()
    assert [job.id for job in after.jobs] == [job.id for job in before.jobs]
    assert after.hosts == [replace(host, restored_below=restored.next_number) for host in before.hosts]
    assert (after.tokens, after.blobs) == (before.tokens, before.blobs)
    assert all(job.held_by for job in after.jobs)
    assert after.next_number == restored.next_number >= before.next_number + 1_000_000
    assert 1_000_000 < restored.epoch < copy.raise_epoch() < 2**32
    assert [each.job for each in closing(History(target)).attempts(AttemptFilter(), (0.0, 0), 100)[0]] == [
        "1",
        "2",
        "4.1",
    ]
    check_invariants(Cluster(lab.state.compiled, lab.now, after).state, True)


def test_a_second_restore_of_one_file_clears_the_first(store, take, tmp_path_factory):
    fill(lab_on(store))
    backup = take()
    first, second = (
        restore_backup(
            backup, open_database("sqlite", str(tmp_path_factory.mktemp("d"))), False, time.time() + later
        )
        for later in (0, 3600)
    )
    assert second.epoch > first.epoch + 3600 and second.next_number > first.next_number + 300_000


def test_a_store_with_content_is_replaced_only_when_told_and_only_whole(store, database, take):
    lab = lab_on(store)
    backup = take()
    lab.submit()
    with pytest.raises(Refusal, match="--force"):
        restore_backup(backup, database, overwrite=False, now=time.time())
    pages = list(backup.pages())
    backup.pages = lambda: pages * 2
    with pytest.raises(StoreError):
        restore_backup(backup, database, overwrite=True, now=time.time())
    assert [job.id for job in store.load().jobs] == ["1"]


def test_what_ran_since_the_backup_does_not_start_again(store, take):
    lab = lab_on(store)
    rerunnable = lab.submit(rerunnable=True)
    lab.agents["a"].slow = True
    sent, retried = lab.submit(), lab.submit(retries=2)
    pending, array = lab.submit(slots=4), lab.submit(array="1-2", slots=4)
    assert lab.record(sent).parts[0].stage == "sent"
    backup = take()
    lab.agents["a"].slow = False
    lab.settle()
    lab.finish(rerunnable, sent, retried)
    for id in (pending, f"{array}.1"):
        lab.finish(id)
    spawned = list(lab.agents["a"].spawned)

    go_back_to(backup, lab, store)
    assert lab.agents["a"].spawned == spawned
    assert lab.outcome(sent) == ("failed", "host_lost")
    assert [lab.why(id).code for id in (rerunnable, retried, pending, array)] == ["held"] * 4
    assert lab.states(f"{array}.2") == "running"
    lab.finish(f"{array}.2")
    lab.act(actions.release, rerunnable, by=ADMIN)
    assert lab.starts(rerunnable) == 2


def test_a_later_attempt_elsewhere_is_neither_killed_nor_doubled(store, take):
    lab = lab_on(store, hosts="a")
    moved, stays = lab.submit(rerunnable=True), lab.submit()
    lab.join("b")
    backup = take()
    lab.close("a")
    lab.act(requeue.requeue_placed, moved)
    assert lab.where(moved) == {"b": 1}

    go_back_to(backup, lab, store)
    assert (lab.starts(moved), lab.where(moved), lab.record(moved).attempt) == (2, {"b": 1}, 2)
    assert lab.agents["b"].attempt(moved).order.want == "running"
    lab.finish(stays, moved)
    assert lab.outcome(stays) == lab.outcome(moved) == ("done", "exit")


def test_a_job_that_its_user_held_is_an_admins_to_release(store, take):
    lab = lab_on(store)
    job = lab.submit(hold=True)
    backup = take()
    lab.act(actions.release, job), lab.finish(job)
    go_back_to(backup, lab, store)
    with refused("forbidden", "held by rmgr restore"):
        lab.act(actions.release, job)
    lab.act(actions.kill, job)
    with refused("forbidden", "may have run since the restored backup"):
        lab.requeue(job)


def test_a_job_whose_parents_result_was_lost_stays_held_until_an_admin_decides(store, take):
    lab = lab_on(store)
    parent, unwanted = lab.submit(), lab.submit(hold=True)
    child, cleanup = lab.submit(depend=f"done({parent})", hold=True), lab.submit(depend=f"failed({parent})")
    other = lab.submit(depend=f"done({unwanted})")
    backup = take()
    lab.finish(parent)
    go_back_to(backup, lab, store)
    lab.act(actions.kill, unwanted)
    lab.restart()
    assert lab.outcome(parent) == ("failed", "host_lost")
    assert [lab.why(id).code for id in (child, cleanup, other)] == ["held"] * 3
    for id in (cleanup, other):
        with refused("conflict", "cannot hold by what the restored store knows"):
            lab.act(actions.release, id, by=ADMIN)
    lab.act(actions.release, child, by=ADMIN)
    assert lab.states(child) == "running"


@pytest.mark.parametrize("order", ["a b", "b a"])
def test_jobs_that_were_submitted_after_the_backup_are_taken_over(store, take, order):
    lab = lab_on(store, hosts=order)
    backup = take()
    plain, wide = lab.submit(time=100), lab.submit(pe="mpi", slots=2, slots_per_host=1)
    array = lab.submit(array="1-9")
    lab.finish("3.2")
    lab.act(actions.suspend, wide)
    running = sorted(element.id for element in lab.job(array).members())
    for agent in lab.agents.values():
        agent.link = None
    lab.finish(running[0], code=3)

    go_back_to(backup, lab, store)
    assert lab.states(plain, wide) == "running suspended"
    assert lab.record(running[0]).result.exit_code == 3
    assert sorted(element.id for element in lab.job(array).members()) == running[1:]
    assert sum(host.slots_used for host in lab.state.hosts) == 7
    assert lab.agents[next(iter(lab.where(plain)))].attempt(plain).order.time_limit == 100
    lab.restart()
    for id in (plain, wide, array):
        lab.act(actions.kill, id)
    assert lab.states(plain, wide, array) == "cancelled cancelled failed"
    assert not any(agent.attempts for agent in lab.agents.values())
    with refused("conflict", "lost in a restore"):
        lab.requeue(plain)


def unpacked(backup):
    with contextlib.suppress(OSError, EOFError, zlib.error):
        return gzip.decompress(backup.removeprefix(MAGIC))
    return None


def test_a_file_that_is_cut_short_changed_or_newer_is_refused_by_name(store, database, take):
    fill(lab_on(store))
    whole = b"".join(write_backup(database))
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(30, len(whole) - 12, 97)]
    # Now and then a flip only points a match at another copy of the same bytes.
    flipped = [data for data in flipped if unpacked(data) != unpacked(whole)]
    for bad in (*(whole[:length] for length in (*range(40), *range(len(whole) - 1, 40, -53))), *flipped):
        with pytest.raises(Refusal, match=r"/backup is (damaged or cut short|damaged:|not a file)"):
            take([bad])
    for header, what in (({"format": 99}, "backup"), ({"format": 1, "store_format": 99}, "store")):
        frame = msgspec.msgpack.encode(header)
        with pytest.raises(Refusal, match=f"/backup has {what} format 99"):
            take([MAGIC, gzip.compress(len(frame).to_bytes(4) + frame)])
