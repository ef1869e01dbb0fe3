import contextlib

import pytest

from rmgr.store.history import History
from rmgr.store.opening import open_database
from rmgr.store.store import Store
from tests.store.postgres import postgres, setting  # noqa: F401


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def database(setting, tmp_path):  # noqa: F811
    return open_database(setting, str(tmp_path))


@pytest.fixture
def store(database, closing):
    return closing(Store(database))


@pytest.fixture
def history(database, closing):
    return closing(History(database))
