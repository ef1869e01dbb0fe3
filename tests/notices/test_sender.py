"""The sender on a real term, whose store is a function."""

import asyncio
import time
from collections import Counter

from rmgr.core.cluster import Cluster
from rmgr.core.ops.restore import Snapshot
from rmgr.core.state.config import CompiledConfig
from rmgr.master.notices import pace
from rmgr.master.notices.sender import GIVE_UP_SECONDS, Sender
from rmgr.master.term import Term
from rmgr.model.configfile import parse_config
from rmgr.model.records import NoticeRecord
from rmgr.system.daemon import system_now


async def test_only_what_has_failed_for_three_days_is_given_up(monkeypatch):
    monkeypatch.setattr(pace, "QUIET_SECONDS", 0)
    compiled = CompiledConfig(parse_config("[[notify]]\non = '*'\ncommand = 'exit 1'"))
    [key] = compiled.destinations.of_site
    ages = {"old": GIVE_UP_SECONDS + 60, "young": GIVE_UP_SECONDS - 3600}
    stored = {row: NoticeRecord(key, "host.ok", time.time() - age, "a") for row, age in ages.items()}
    deleted, totals = asyncio.Queue(), Counter()

    async def commit(batch):
        for kind, row in batch.deleted:
            if kind == "notice":
                deleted.put_nowait(row)

    term = Term(Cluster(compiled, system_now(), Snapshot(notices=stored)), commit)
    sending = asyncio.create_task(Sender(term, None, totals).run())
    assert await asyncio.wait_for(deleted.get(), 40) == "old"
    assert list(term.state.outbox[key].notices) == ["young"] and totals == {"dropped": 1}
    term.end("the test is over")
    await sending
