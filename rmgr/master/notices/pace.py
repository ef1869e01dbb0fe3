"""When a destination gets its next message: a single notice soon, and a storm as one digest."""

from __future__ import annotations

import math

# A message waits until no notice has come for the first of these, but no longer than the second.
QUIET_SECONDS, GATHER_SECONDS = 2.0, 30.0
# After this many messages in a row, one more may go in each such period.
BURST, PERIOD_SECONDS = 6, 120.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 2.0, 300.0


class Pace:
    """Times are on the monotonic clock."""

    def __init__(self) -> None:
        # When the whole burst may be sent again.
        self._rested_at = -math.inf
        self._retry_at = -math.inf
        self._delay = 0.0

    def due(self, first_at: float, last_at: float) -> float:
        """For a backlog whose first and last notices came at those times."""
        gathered = min(last_at + QUIET_SECONDS, first_at + GATHER_SECONDS)
        return max(gathered, self._rested_at - (BURST - 1) * PERIOD_SECONDS, self._retry_at)

    def sent(self, now: float) -> None:
        self._rested_at = max(self._rested_at, now) + PERIOD_SECONDS
        self.retry_now()

    def failed(self, now: float) -> None:
        self._delay = min(2 * self._delay or FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS)
        self._retry_at = now + self._delay

    def retry_now(self) -> None:
        self._retry_at, self._delay = -math.inf, 0.0
