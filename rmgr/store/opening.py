"""The database that the `store` setting names."""

from __future__ import annotations

import os

from rmgr.store.database import Database, UnusableStore
from rmgr.store.sqlite import Sqlite

STORE_FILE = "state.db"


def open_database(store: str, directory: str) -> Database:
    """Nothing is connected to yet."""
    if store == "sqlite":
        return Sqlite(os.path.join(directory, STORE_FILE))
    try:
        from rmgr.store.postgres import Postgres
    except ImportError as error:
        raise UnusableStore(
            f"a postgresql:// store needs psycopg ({str(error).splitlines()[0]}); "
            "install it with: pip install 'rmgr-cluster[postgres]'"
        ) from None
    return Postgres(store)
