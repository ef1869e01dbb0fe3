"""Load that is on its way to a host."""

from __future__ import annotations

import math


class Unseen:
    """The slots just dispatched to a host that its load averages do not show yet."""

    __slots__ = ("_at", "_in_1m", "_in_15s")

    def __init__(self) -> None:
        self._in_15s = self._in_1m = self._at = 0.0

    def in_15s(self, mono: float) -> float:
        return self._in_15s and self._in_15s * math.exp((self._at - mono) / 15)

    def in_1m(self, mono: float) -> float:
        return self._in_1m and self._in_1m * math.exp((self._at - mono) / 60)

    def in_both(self, mono: float) -> float:
        if not self._in_1m:
            return 0.0
        left = math.exp((self._at - mono) / 60)
        return self._in_15s * left**4 + self._in_1m * left

    def add(self, slots: int, since: float, mono: float) -> None:
        """Negative slots take back what is left of those that were added at `since`."""
        of_old = math.exp((self._at - mono) / 60) if self._in_1m else 0.0
        of_new = math.exp((since - mono) / 60)
        in_15s, in_1m = self._in_15s * of_old**4 + slots * of_new**4, self._in_1m * of_old + slots * of_new
        self._in_15s = in_15s if in_15s > 1e-3 else 0.0
        self._in_1m = in_1m if in_1m > 1e-3 else 0.0
        self._at = mono
