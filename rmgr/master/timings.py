"""How long this process's commits take, and how late its event loop runs."""

from __future__ import annotations

import asyncio
import time

from prometheus_client import Histogram

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
_IDLE_PROBE_SECONDS, _JUDGING_SECONDS, _BUSY_PROBE_SECONDS = 0.5, 0.1, 0.01
_BUSY_PROBES = 90
_BUSY_SHARE = 0.05

COMMITS = Histogram(
    "rmgr_commit_duration_seconds",
    "Time from handing changes to the store until the master may act on them.",
    buckets=_BUCKETS,
    registry=None,
)
LOOP_LAG = Histogram(
    "rmgr_event_loop_lag_seconds",
    "How late a timer runs, measured 90 times a second, or twice while idle.",
    buckets=_BUCKETS,
    registry=None,
)


async def measure_loop_lag() -> None:
    """A hold of the loop shows as its length less what was left of the pause, so a busy loop gets short pauses."""
    pause = _IDLE_PROBE_SECONDS
    while True:
        # Judged in a long pause, or on a slow machine the short ones would themselves keep it busy for good.
        used = time.thread_time()
        await _probe(pause, 1)
        busy = time.thread_time() - used > _BUSY_SHARE * pause
        if busy:
            await _probe(_BUSY_PROBE_SECONDS, _BUSY_PROBES)
        pause = _JUDGING_SECONDS if busy else _IDLE_PROBE_SECONDS


async def _probe(pause: float, times: int) -> None:
    """With bare timers: a task's sleeps would be a tenth of what a large cluster costs."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()

    def wake(due: float, left: int) -> None:
        now = time.monotonic()
        LOOP_LAG.observe(max(now - due, 0.0))
        if left:
            loop.call_later(pause, wake, now + pause, left - 1)
        elif not done.cancelled():
            done.set_result(None)

    loop.call_later(pause, wake, time.monotonic() + pause, times - 1)
    await done
