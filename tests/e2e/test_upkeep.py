"""The leader stores the sums of its attempts, and deletes them with those."""

import contextlib
import sqlite3
import sys

from tests.e2e.lab import eventually

SMALL_BLOCKS = """
import sys
from rmgr.main import main
from rmgr.master import upkeep
upkeep.usage.BLOCK_ATTEMPTS, upkeep._SUM_EVERY_SECONDS = 4, 0.05
del sys.argv[0]
main()
"""


def test_sums_come_with_full_blocks_and_go_with_the_retention(lab):
    lab.start(prefix=(sys.executable, "-c", SMALL_BLOCKS))

    def blocks():
        with contextlib.closing(sqlite3.connect(lab.master.directory / "state.db")) as store:
            return store.execute("SELECT key FROM records WHERE kind = 'sums' ORDER BY key").fetchall()

    lab.wait(lab.submit("true", array="1-10"))
    eventually(lambda: blocks() == [("0",), ("4",)], blocks)
    assert [row["attempts"] for row in lab.api("GET", "/v1/usage")["items"]] == [10]
    lab.master.stop()
    lab.write_config(retention='"1s"')
    lab.master.start()
    eventually(lambda: not blocks(), blocks)
