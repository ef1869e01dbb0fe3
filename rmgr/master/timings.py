"""How long this process's commits take, and how late its event loop runs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from prometheus_client import Histogram

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
_PROBE_SECONDS = 0.1

COMMITS = Histogram(
    "rmgr_commit_duration_seconds",
    "Time from handing changes to the store until the master may act on them.",
    buckets=_BUCKETS,
    registry=None,
)
LOOP_LAG = Histogram(
    "rmgr_event_loop_lag_seconds",
    "How late a timer runs, measured ten times a second.",
    buckets=_BUCKETS,
    registry=None,
)


def commit_timer() -> Callable[[object], None]:
    began = time.monotonic()
    return lambda _: COMMITS.observe(time.monotonic() - began)


async def measure_loop_lag() -> None:
    while True:
        due = time.monotonic() + _PROBE_SECONDS
        await asyncio.sleep(_PROBE_SECONDS)
        LOOP_LAG.observe(max(time.monotonic() - due, 0.0))
