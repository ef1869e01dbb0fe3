"""Each test runs on SQLite and on PostgreSQL."""

import msgspec
import pytest

from rmgr.core.cluster import Cluster
from rmgr.core.jobs.steps import kind_of_steps
from rmgr.master.loading import load_cluster
from rmgr.model.records import ArrayRecord
from rmgr.store import schema
from rmgr.store.batch import Batch
from rmgr.store.database import StoreError, UnusableStore
from rmgr.store.history import AttemptFilter, History, JobFilter
from rmgr.store.schema import FORMAT_VERSION
from rmgr.store.sqlite import Sqlite
from rmgr.store.store import Store
from tests.store.stored import fill, lab_on


def note(value):
    return Batch([], [], [], [("meta", "note", msgspec.msgpack.encode(value))], [])


def ids(history, **wanted):
    return " ".join(job.id for job in history.jobs(JobFilter(**wanted), (0, 0), 100)[0])


def test_what_was_committed_is_loaded(store, database, closing):
    lab = fill(lab_on(store))
    loaded, expected = closing(Store(database, must_exist=True)).load(), lab.store.snapshot()
    assert [job.id for job in loaded.jobs] == ["3", "4", "4.2", "4.3", "4.4", "5", "6"]
    for part in ("jobs", "hosts", "tokens", "shares", "queues", "next_number", "done_elements", "problems"):
        assert getattr(loaded, part) == getattr(expected, part), part
    assert b"sleep 1000" in loaded.blobs[loaded.jobs[0].launch.script]


def test_a_large_batch_is_committed_and_records_are_deleted(store):
    lab = lab_on(store, hosts="")
    lab.submit_many(450)
    keys = [("share", f"user{n}") for n in range(450)]
    store.commit(Batch([], [], [], [(*key, b"unreadable") for key in keys], []))
    assert (len(store.load().jobs), len(store.load().problems)) == (450, 450)
    store.commit(Batch([], [], [], [], keys))
    assert store.load().problems == []


def test_a_commit_that_fails_leaves_nothing(store, history):
    store.raise_epoch()
    with pytest.raises(StoreError):
        store.commit(Batch([], [], [("digest", b"data")], [("meta", "note", None)], []))
    store.commit(note(1))
    assert (history.blob("digest"), store.meta("note", int)) == (None, 1)


def test_an_earlier_epoch_can_change_nothing(store, database, closing, history):
    fill(lab_on(store))
    assert closing(Store(database)).raise_epoch() == 2
    for change in (lambda: store.commit(note(1)), lambda: store.purge(2e9), lambda: store.drop_blobs([], 0)):
        with pytest.raises(StoreError, match="epoch 2"):
            change()
    assert store.meta("note", int) is None and history.job(1, None)


def test_the_first_to_set_a_value_has_set_it(store, database, closing):
    assert store.meta_or_set("note", "one") == closing(Store(database)).meta_or_set("note", "two") == "one"


def test_jobs_are_searched_and_paged(store, history):
    fill(lab_on(store))
    assert ids(history) == "3 4 5 6"
    assert ids(history, finished_too=True, states=["done", "failed"]) == "1 2"
    assert ids(history, finished_too=True, user="bob") == ids(history, finished_too=True, name="50%_?") == "2"
    assert ids(history, name="l*") == "3 5"
    assert ids(history, name="L*") == ids(history, name="%") == ids(history, name="a\0'; --") == ""
    assert ids(history, host="A", elements_too=True) == "3 4.2 4.3 4.4"
    assert ids(history, array=4, finished_too=True) == "4.1 4.2 4.3 4.4"
    first, more = history.jobs(JobFilter(), (0, 0), 3)
    rest, end = history.jobs(JobFilter(), more, 3)
    assert ([job.number for job in first + rest], end) == ([3, 4, 5, 6], None)


def test_attempts_are_searched_and_paged(store, history):
    lab = fill(lab_on(store))
    first, more, _ = history.attempts(AttemptFilter(), (0.0, 0), 2)
    rest, end, _ = history.attempts(AttemptFilter(), more, 2)
    assert ([attempt.job for attempt in first + rest], end) == (["1", "2", "4.1"], None)
    assert [attempt.job for attempt in history.attempts(AttemptFilter(job=(4, 1)), (0.0, 0), 100)[0]] == [
        "4.1"
    ]
    assert history.attempts(AttemptFilter(since=lab.wall), (0.0, 0), 100)[0] == [*first, *rest]
    assert not history.attempts(AttemptFilter(since=lab.wall + 0.001), (0.0, 0), 100)[0]


def test_a_purge_takes_only_what_ended_before_the_retention(store, history):
    lab = lab_on(store)
    lab.finish(lab.submit(env={"OLD": "1"}))
    lab.submit(array="1-2")
    lab.finish("2.1", "2.2")
    lab.submit(array="1-2", env={"LIVE": "1"})
    lab.finish("3.1")
    old, live = history.job(1, None).launch.env, history.job(3, None).launch.env
    lab.tick(10)
    lab.finish(lab.submit())
    while store.purge(lab.wall - 5):
        pass
    assert ids(history, finished_too=True, elements_too=True) == "3 3.1 3.2 4"
    assert [attempt.job for attempt in history.attempts(AttemptFilter(), (0.0, 0), 100)[0]] == ["4"]
    assert history.unused_blobs() == [old]
    store.drop_blobs([old, live], unused_below=3)
    assert history.blob(old) is None and history.blob(live)


def test_a_newer_format_is_refused_by_name(store, database):
    store.connection.execute("UPDATE format SET version = version + 1")
    with pytest.raises(UnusableStore, match=f"has store format {FORMAT_VERSION + 1}") as caught:
        Store(database).load()
    assert database.name in str(caught.value)


def test_a_migration_keeps_the_content_and_stops_an_older_leader(store, database, closing, monkeypatch):
    fill(lab_on(store))
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("CREATE TABLE later (n INTEGER)",)))
    monkeypatch.setattr(schema, "FORMAT_VERSION", FORMAT_VERSION + 1)
    newer = closing(Store(database))
    assert newer.load().jobs == store.load().jobs and "later" in database.tables(newer.connection)
    with pytest.raises(StoreError, match="epoch 2"):
        store.commit(note(1))


def test_a_store_that_should_exist_is_not_made_anew(database):
    for _ in range(2):
        with pytest.raises(UnusableStore, match="missing, empty"):
            Store(database, must_exist=True).load()


def test_another_programs_tables_are_left_alone(database, closing):
    connection = closing(database.connect(create=True))
    connection.execute("CREATE TABLE jobs (title TEXT)")
    with pytest.raises(UnusableStore, match="not rmgr's: jobs"):
        Store(database).load()
    assert database.tables(connection) == {"jobs"}


def test_bad_job_records_are_passed_over_and_kept(store, history):
    lab = fill(lab_on(store))
    senseless = msgspec.structs.replace(lab.record("3"), array=ArrayRecord("no indices"))
    bodies = {3: msgspec.msgpack.encode(senseless), 5: b"\xc1"}
    for number, body in bodies.items():
        store.connection.execute("UPDATE jobs SET body = ? WHERE number = ?", (body, number))
    state = load_cluster(
        store.load, lambda loaded: Cluster(lab.state.compiled, lab.now, loaded), wary=False
    ).state
    assert [warning[:6] for warning in sorted(state.effects.warnings)] == ["job 3 ", "job 5 "]
    assert {"4", "4.2"} <= state.jobs.keys() and not {"3", "5"} & state.jobs.keys()
    assert history.job(3, None) == senseless


def test_a_name_stands_for_the_jobs_that_were_unfinished_together(store, database, closing):
    lab, history = lab_on(store), closing(History(database))

    def namesakes(live=None):
        return sorted(
            job.id for job in history.namesakes("ada", "pre?", live and lab.record(live).live_since)
        )

    lab.finish(lab.submit(name="prep"), code=1)
    lab.tick()
    failed, second = lab.submit_many(2, name="prep")
    assert namesakes(live=second) == []
    lab.tick(), lab.finish(failed, code=1), lab.tick()
    assert namesakes(live=second) == [failed]
    third = lab.submit(name="prep")
    lab.tick(), lab.finish(second), lab.tick(), lab.finish(third), lab.tick()
    assert namesakes() == [failed, third]
    lab.finish(last := lab.submit(name="prep"))
    assert namesakes() == [last]


def test_elements_share_what_is_large_with_their_array(store, database, closing):
    lab, history = lab_on(store), closing(History(database))
    command, notes = ["echo", "x" * 100_000], {"why": "y" * 4000}
    lab.submit(array="1-5", command=command, notes=notes, hosts=["a"])
    lab.finish("1.1")
    sizes = store.connection.execute("SELECT length(body) FROM jobs WHERE element >= 0")
    assert len(sizes) == 5 and max(sizes)[0] < 500
    listed = history.jobs(JobFilter(array=1, finished_too=True), (0, 0), 10)[0]
    for record in (history.job(1, 1), *listed, *store.load().jobs):
        assert (list(record.launch.command), dict(record.notes)) == (command, notes)
        assert record.needs == lab.record("1").needs


def test_a_users_jobs_are_found_in_every_kind_of_search(store, history):
    lab = fill(lab_on(store))
    user, ended = lab.store.snapshot().jobs[0].user, history.job(1, None).ended_at
    assert ids(history, user=user) == "3 4 5 6"
    assert ids(history, user=user, elements_too=True) == "3 4 4.2 4.3 4.4 5 6"
    assert ids(history, user=user, finished_too=True) == "1 3 4 5 6"
    assert ids(history, user=user, finished_too=True, since=ended) == "1 3 4 5 6"
    assert ids(history, user=user, finished_too=True, since=ended + 10**6) == "3 4 5 6"
    assert (
        ids(history, user=user, finished_too=True, since=0, elements_too=True, name="sw*")
        == "4 4.1 4.2 4.3 4.4"
    )
    assert ids(history, user="nobody", finished_too=True, since=0) == ""
    wanted = JobFilter(user=user, finished_too=True, since=0, elements_too=True)
    assert [job.id for job in history.jobs(wanted, (4, 2), 3)[0]] == ["4.3", "4.4", "5"]


@pytest.mark.parametrize(
    "wanted",
    [
        {},
        {"elements_too": True},
        {"finished_too": True, "since": 0},
        {"finished_too": True, "since": 0, "name": "l*"},
    ],
)
def test_a_search_for_one_users_jobs_reads_none_of_the_others(tmp_path, closing, wanted):
    database = Sqlite(str(tmp_path / "state.db"))
    store, history = closing(Store(database)), closing(History(database))
    user = fill(lab_on(store)).store.snapshot().jobs[0].user
    found = ids(history, user=user, **wanted)

    def instructions():
        counted = []
        history._connection._connection.set_progress_handler(lambda: counted.append(1), 1)
        assert ids(history, user=user, **wanted) == found
        return len(counted)

    alone = instructions()
    others = [
        (n, -1, "other", "q", "long", "pending", "", n % 2 or None, "", "", b"") for n in range(10, 1000)
    ]
    store.commit(Batch(others, [], [], [], []))
    assert instructions() < 2 * alone


def test_steps_are_purged_with_their_jobs(store):
    lab = lab_on(store)
    lab.finish(lab.submit())
    lab.submit(array="1-2")
    lab.finish("2.1", "2.2")
    lab.submit()
    kinds = [kind_of_steps(1, None), kind_of_steps(2, 2), kind_of_steps(3, None)]
    store.commit(Batch([], [], [], [(kind, "0", b"") for kind in kinds], []))
    while store.purge(lab.wall + 1):
        pass
    assert [
        kind for (kind,) in store.connection.execute("SELECT kind FROM records") if "step" in kind
    ] == kinds[2:]
