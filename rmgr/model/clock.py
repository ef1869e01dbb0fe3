"""The time, as an argument."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import NamedTuple


class Now(NamedTuple):
    # For running timers: it never steps.
    mono: float
    # Seconds since 1970 in UTC, for what is stored or shown.
    wall: float

    def to_mono(self, wall: float) -> float:
        return self.mono + wall - self.wall

    def to_wall(self, mono: float) -> float:
        return self.wall + mono - self.mono


def instant(wall: float) -> datetime:
    return datetime.fromtimestamp(wall, UTC)


def format_instant(wall: float) -> str:
    return instant(wall).strftime("%Y-%m-%dT%H:%M:%SZ")
