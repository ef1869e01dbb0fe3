"""Reports of usage, and the other listings of history, when they are long, large or damaged."""

import asyncio
import contextlib
import json
import math
import sqlite3
import time
from datetime import UTC
from types import SimpleNamespace

import msgspec
import pytest

from rmgr.api.reports import work_out
from rmgr.master.readers import ASKER, Reader
from rmgr.model.limits import MAX_PAGE_BYTES
from rmgr.model.reasons import Reason
from rmgr.model.records import AttemptRecord, Result
from rmgr.store.history import AttemptFilter
from rmgr.store.sqlite import Sqlite
from rmgr.store.store import Store
from rmgr.store.usage import Tally
from tests.e2e.lab import Counter

DONE = Result(Reason("exit"), 0)


def attempt(name, result=DONE, **fields):
    record = AttemptRecord("1", 1, name, "ada", "normal", {"a": 1}, 1, time.time(), time.time(), result)
    return msgspec.msgpack.encode(msgspec.structs.replace(record, **fields))


def sql(path, statement, rows=((),)):
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as connection, connection:
        connection.executemany(statement, rows)


def add(path, bodies):
    insert = "INSERT INTO attempts VALUES (NULL, 1, -1, 'ada', 'normal', ?, ?)"
    sql(path, insert, [(time.time(), body) for body in bodies])


@pytest.fixture
def store(lab):
    return lab.start(hosts=()).master.directory / "state.db"


def pages(lab, path):
    found = [lab.api("GET", path)]
    while found[-1]["next"]:
        found.append(lab.api("GET", f"{path}&cursor={found[-1]['next']}"))
    return found


def names(page):
    return [row["group"]["name"] for row in page["items"]]


def test_later_pages_are_not_worked_out_again(lab, store):
    add(store, map(attempt, "bcde"))
    first = lab.api("GET", "/v1/usage?by=name&limit=2")
    sql(store, "DELETE FROM attempts")
    assert names(lab.api("GET", f"/v1/usage?by=name&limit=2&cursor={first['next']}")) == ["d", "e"]
    assert names(lab.api("GET", "/v1/usage?by=name&limit=2")) == []


def test_a_report_goes_on_where_it_was_after_a_restart_and_new_jobs(lab, store):
    add(store, map(attempt, "bcde"))
    first = lab.api("GET", "/v1/usage?by=name&limit=2")
    lab.master.stop()
    add(store, [attempt("a")])
    lab.master.start()
    assert names(lab.api("GET", f"/v1/usage?by=name&limit=2&cursor={first['next']}")) == ["d", "e"]


class Counted(Tally):
    steps = 0

    def step(self, history):
        self.steps += 1
        return super().step(history)


async def test_a_long_report_holds_up_no_other_users_and_stops_when_it_is_given_up(tmp_path):
    database = Sqlite(str(tmp_path / "state.db"))
    with contextlib.closing(Store(database)) as store:
        store.raise_epoch()
    add(database.name, [attempt("a")] * 5000)
    reader = Reader(database, "test")

    async def report(user, tally):
        ASKER.set(user)
        return await work_out(SimpleNamespace(read_at_length=reader.read), tally)

    long = [Counted(AttemptFilter(), ["name"], None, UTC) for _ in range(50)]
    tasks = [asyncio.create_task(report("ada", tally)) for tally in long]
    await asyncio.create_task(report("grace", Tally(AttemptFilter(up_to=10), ["name"], None, UTC)))
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await reader.disconnect()
    assert sum(tally.steps for tally in long) < 10
    assert not any(tally.steps for tally in long[4:])


DAMAGE = [
    b"\xc1",
    b"",
    "text",
    attempt("é").replace("é".encode(), b"\xff\xff"),
    attempt("x", ended_at=math.inf),
]


def test_damaged_attempts_are_left_out_and_told_of(lab, store):
    add(store, [attempt("a"), *DAMAGE, attempt("a")])
    done = lab.rmgr("usage", "--by", "day,host", "--json")
    assert sum(row["attempts"] for row in json.loads(done.stdout)) == 2
    assert "left out: 5" in done.stderr and "row 2 of attempts" in lab.master.log
    listed = pages(lab, "/v1/attempts?limit=2")
    assert [(len(page["items"]), page["damaged"]) for page in listed] == [(1, 1), (0, 2), (0, 2), (1, 0)]


def test_a_damaged_job_is_left_out_of_listings(lab, store):
    for name in ("é", "good"):
        lab.api("POST", f"/v1/jobs/{lab.submit('true', name=name)}/kill")
    with contextlib.closing(sqlite3.connect(store)) as connection:
        (body,) = connection.execute("SELECT body FROM jobs WHERE number = 1").fetchone()
    sql(store, "UPDATE jobs SET body = ? WHERE number = 1", [(body.replace("é".encode(), b"\xff\xff"),)])
    assert [job["name"] for job in lab.json("jobs", "--all")] == ["good"]


def test_only_what_failed_counts_as_failed(lab):
    lab.start(cgroup=False)
    counter = Counter(lab)
    killed = lab.submit(counter.loop, name="killed")
    counter.moves()
    lab.api("POST", f"/v1/jobs/{killed}/kill?wait=30")
    lab.wait(lab.submit("exit 3", name="failed"))
    elsewhere = attempt("elsewhere", Result(Reason("cannot_start"), unstarted=True)), attempt("elsewhere")
    add(lab.master.directory / "state.db", [*elsewhere, attempt("evicted", Result(Reason("evicted")))])
    assert {
        row["group"]["name"]: [row[key] for key in ("attempts", "failed", "cancelled", "unstarted")]
        for row in lab.json("usage", "--by", "name")
    } == {"killed": [1, 0, 1, 0], "failed": [1, 1, 0, 0], "elsewhere": [1, 0, 0, 1], "evicted": [1, 0, 1, 0]}


@pytest.mark.parametrize("character", ["x", "\x01"], ids=["large_in_the_store", "larger_as_json"])
def test_a_page_of_large_jobs_is_bounded_in_bytes(lab, store, character):
    size = 100_000
    ids = [lab.submit(character * size, name="large") for _ in range(50)]
    listed = pages(lab, "/v1/jobs?all=true")
    assert [job["id"] for page in listed for job in page["items"]] == ids
    assert max(len(json.dumps(page)) for page in listed) < MAX_PAGE_BYTES + 7 * size
