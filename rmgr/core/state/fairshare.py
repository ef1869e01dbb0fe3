"""Recent usage, by which fair share orders projects, and the users within each."""

from __future__ import annotations

import math

# A slot that is held counts as if it had already been used this long, so that one pass shares the
# free slots between users and does not give them all to whoever has used least.
HELD_SLOT_SECONDS = 60.0
_LOG_2 = math.log(2)


def accounts_of(user: str, project: str | None) -> tuple[str, ...]:
    """The keys of the shares that a job is charged to. A user with no project stands among the projects."""
    return (f"{project}:", f"{project}:{user}") if project else (user,)


class Share:
    """An account's decaying usage, in slot-seconds."""

    __slots__ = ("at", "slot_seconds", "slots")

    def __init__(self, slot_seconds: float, mono: float) -> None:
        self.slot_seconds = slot_seconds
        self.at = mono
        self.slots = 0.0

    def advance(self, mono: float, half_life: float) -> None:
        mean_life = half_life / _LOG_2
        lost = -math.expm1((self.at - mono) / mean_life)
        self.slot_seconds += (self.slots * mean_life - self.slot_seconds) * lost
        self.at = mono

    def add_past(self, slots: float, seconds: float, half_life: float) -> None:
        """Those slots have been in use, and not counted, for the last so many seconds."""
        mean_life = half_life / _LOG_2
        self.slot_seconds -= slots * mean_life * math.expm1(-seconds / mean_life)

    def claim(self) -> float:
        return self.slot_seconds + self.slots * HELD_SLOT_SECONDS
