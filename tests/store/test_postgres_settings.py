"""A site's settings of PostgreSQL do not cut a master off."""

import contextlib

from rmgr.store.opening import open_database
from tests.e2e.lab import eventually


def test_a_session_outlasts_the_sites_timeouts(postgres, tmp_path):
    url = postgres.new_database()
    name = url.rpartition("/")[2]
    for setting in ("idle_session_timeout", "statement_timeout"):
        postgres.sql(f"ALTER DATABASE {name} SET {setting} = '500ms'")
    with (
        contextlib.closing(open_database(url, str(tmp_path)).connect()) as ours,
        postgres.connect(name) as other,
    ):
        eventually(
            lambda: not postgres.sql(f"SELECT 1 FROM pg_stat_activity WHERE pid = {other.info.backend_pid}")
        )
        other.close()
        assert ours.execute("SELECT current_setting('statement_timeout')") == [("0",)]
