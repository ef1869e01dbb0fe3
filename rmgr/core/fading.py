"""Amounts that decay exponentially."""

from __future__ import annotations

import math

# A slot that is held counts as if it had already been used this long, so that one pass shares the
# free slots between users and does not give them all to whoever has used least.
HELD_SLOT_SECONDS = 60.0


class Unseen:
    """The slots just dispatched to a host that a load average over `seconds` does not show yet."""

    __slots__ = ("_at", "_seconds", "_slots")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._slots = 0.0
        self._at = 0.0

    def slots(self, mono: float) -> float:
        return self._slots and self._slots * math.exp((self._at - mono) / self._seconds)

    def add(self, slots: int, since: float, mono: float) -> None:
        """Negative slots take back what is left of those that were added at `since`."""
        total = self.slots(mono) + slots * math.exp((since - mono) / self._seconds)
        self._slots, self._at = (total if total > 1e-3 else 0.0), mono


class Share:
    """A user's decaying usage, in slot-seconds."""

    __slots__ = ("at", "slot_seconds", "slots")

    def __init__(self, slot_seconds: float, mono: float) -> None:
        self.slot_seconds = slot_seconds
        self.at = mono
        self.slots = 0

    def advance(self, mono: float, half_life: float) -> None:
        if mono > self.at:
            mean_life = half_life / math.log(2)
            lost = -math.expm1((self.at - mono) / mean_life)
            self.slot_seconds += (self.slots * mean_life - self.slot_seconds) * lost
            self.at = mono

    def claim(self) -> float:
        return self.slot_seconds + self.slots * HELD_SLOT_SECONDS
