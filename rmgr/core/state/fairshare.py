"""Amounts that decay exponentially."""

from __future__ import annotations

import math

# A slot that is held counts as if it had already been used this long, so that one pass shares the
# free slots between users and does not give them all to whoever has used least.
HELD_SLOT_SECONDS = 60.0
_LOG_2 = math.log(2)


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


class Share:
    """A user's decaying usage, in slot-seconds."""

    __slots__ = ("at", "slot_seconds", "slots")

    def __init__(self, slot_seconds: float, mono: float) -> None:
        self.slot_seconds = slot_seconds
        self.at = mono
        self.slots = 0

    def advance(self, mono: float, half_life: float) -> None:
        mean_life = half_life / _LOG_2
        lost = -math.expm1((self.at - mono) / mean_life)
        self.slot_seconds += (self.slots * mean_life - self.slot_seconds) * lost
        self.at = mono

    def add_past(self, slots: int, seconds: float, half_life: float) -> None:
        """Those slots have been in use, and not counted, for the last so many seconds."""
        mean_life = half_life / _LOG_2
        self.slot_seconds -= slots * mean_life * math.expm1(-seconds / mean_life)

    def claim(self) -> float:
        return self.slot_seconds + self.slots * HELD_SLOT_SECONDS
