"""What only PostgreSQL has: the lease, and a URL with a password."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock, Mock, call

import pytest

from rmgr.core.state.effects import LinkWork
from rmgr.master import leadership
from rmgr.master.term import Term
from rmgr.model.errors import Refusal
from rmgr.store.batch import Batch
from rmgr.store.database import StoreError
from rmgr.store.lease import LeaseTable, MasterRow
from rmgr.store.opening import open_database
from rmgr.store.store import Store
from rmgr.wire.messages import Ping
from tests.core.harness import Lab
from tests.store.postgres import PASSWORD


@pytest.fixture
def setting(postgres):
    return postgres.new_database()


@pytest.fixture
def table(store, database, closing):
    store.load()
    return closing(LeaseTable(database))


def test_the_lease_is_taken_only_as_it_was_seen(table):
    free = table.read()
    assert table.take(free, "one", "url") and not table.take(free, "two", "url")
    seen = table.read()
    assert table.renew("one") and not table.take(seen, "two", "url")
    assert table.take(table.read(), "two", "url") and not table.renew("one")
    table.release("one")
    assert table.read().holder == "two"


def test_a_holder_that_stops_inside_a_commit_is_cut_off(table, store, database, closing):
    successor = closing(Store(database))

    class Interrupted(Batch):
        def write(self, connection):
            super().write(connection)
            assert table.take(table.read(), "two", "url")
            assert successor.raise_epoch("two") == 2

    table.take(table.read(), "one", "url")
    store.raise_epoch("one")
    with pytest.raises(StoreError):
        store.commit(Interrupted([], [], [], [("meta", "note", b"\x01")], []))
    assert successor.meta("note", int) is None
    store.close()
    with pytest.raises(StoreError, match="taken the lease"):
        store.raise_epoch("one")
    successor.commit(Batch([], [], [], [("meta", "note", b"\x02")], []))


def test_a_late_answer_does_not_bring_back_a_lapsed_lease(monkeypatch):
    now = 100.0
    monkeypatch.setattr(leadership, "_clock", lambda: now)
    lease = leadership.Lease("one", asked_at=99.0)
    assert lease.why_over() is None
    now = 99.0 + leadership.HOLD_SECONDS
    lease.extend(asked_at=now - 0.01)
    assert lease.why_over() == "its lease has lapsed"


async def test_a_term_whose_lease_has_lapsed_sends_nothing(monkeypatch):
    now, lab, link = 100.0, Lab(), Mock()
    monkeypatch.setattr(leadership, "_clock", lambda: now)
    term = Term(lab.cluster, AsyncMock(), leadership.Lease("one", now))
    term.links[7] = link

    def ping(state, stalling):
        nonlocal now
        now += stalling
        state.link_work.append(LinkWork(7, Ping(now)))

    term.apply(ping, 0)
    term.apply(ping, leadership.HOLD_SECONDS)
    assert link.mock_calls == [call.send([Ping(100.0)]), call.close()]
    with pytest.raises(Refusal, match="lapsed"):
        term.current()


def test_a_master_that_is_long_gone_leaves_the_list(table, store):
    table.enrol(MasterRow("old:1", "url"))
    store.connection.execute("UPDATE masters SET seen_at = seen_at - 8 * 86400")
    table.enrol(MasterRow("new:1", "url"))
    assert table.rows() == (MasterRow("new:1", "url"),)


def test_masters_that_start_together_make_one_store(database, closing):
    with ThreadPoolExecutor(4) as threads:
        values = threads.map(lambda n: closing(Store(database)).meta_or_set("note", n), range(1, 5))
        assert len(set(values)) == 1


@pytest.mark.parametrize(
    "password", ["quiet", "qu@iet", "qu/iet", "qu%iet", "qu?iet", "qu%00iet", "quiet%ff"]
)
def test_no_error_shows_the_password(setting, password):
    with pytest.raises(StoreError) as caught:
        open_database(setting.replace(PASSWORD, password), "").connect()
    assert "postgresql://" in str(caught.value) and "iet" not in str(caught.value)


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "rmgr.store.postgres", raising=False)
    with pytest.raises(StoreError, match=r"needs psycopg .*rmgr-cluster\[postgres\]"):
        open_database("postgresql://127.0.0.1/rmgr", "")
