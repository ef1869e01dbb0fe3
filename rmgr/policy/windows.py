"""Weekly time windows such as `Mon-Fri 19:00-07:00, Sat-Sun`.

A window is open exactly while the zone's wall clock reads a time inside it, whatever daylight saving does.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo

from rmgr.model.errors import Refusal, invalid, nearest, quoted
from rmgr.model.limits import MAX_TEXT_CHARS

_DAY = 86400
_WEEK = 7 * _DAY
# The epoch fell on a Thursday, and weeks here begin on Monday.
_EPOCH_IN_WEEK = 3 * _DAY
_DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_TIME = r"[0-9]{1,2}(?::[0-9]{2})?"
_ACROSS_DAYS = re.compile(rf"([a-z]+) ({_TIME})-([a-z]+) ({_TIME})")
_DAYS = re.compile(r"([a-z]+)(?:-([a-z]+))?")
_HOURS = re.compile(rf"({_TIME})-({_TIME})")

# Seconds from Monday 00:00: the start is inside, the end is not.
Span = tuple[int, int]


class Window:
    def __init__(self, text: str, spans: Iterable[Span]) -> None:
        self.text = text
        # Opening and closing times by turns, so an odd position is inside.
        self._bounds = _merged_bounds(spans)
        self._edges = [
            bound
            for bound in self._bounds
            if self._covers(bound % _WEEK) != self._covers((bound - 1) % _WEEK)
        ]
        self._zone: tzinfo | None = None
        self._since = self._until = 0.0
        self._open = False

    def __repr__(self) -> str:
        return f"Window({self.text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Window) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def is_open(self, wall: float, zone: tzinfo) -> bool:
        if zone is not self._zone or not self._since <= wall < self._until:
            self._locate(wall, zone)
        return self._open

    def next_change(self, wall: float, zone: tzinfo) -> float | None:
        """The first time after `wall` at which the window opens or closes; None if it never does."""
        self.is_open(wall, zone)
        return self._until if self._edges else None

    def _covers(self, second_of_week: int) -> bool:
        return bisect_right(self._bounds, second_of_week) % 2 == 1

    def _locate(self, wall: float, zone: tzinfo) -> None:
        moment = math.floor(wall)
        self._zone, self._since = zone, moment
        self._open = self._covers(_second_of_week(moment, zone))
        while self._edges and self._covers(_second_of_week(moment, zone)) == self._open:
            moment = self._next_candidate(moment, zone)
        self._until = float(moment) if self._edges else math.inf

    def _next_candidate(self, moment: int, zone: tzinfo) -> int:
        """The next edge or change of the clocks. It looks a day ahead at most, to pass over no change."""
        now, offset = _second_of_week(moment, zone), _offset(moment, zone)
        ahead = min(_DAY, *((edge - now - 1) % _WEEK + 1 for edge in self._edges))
        if _offset(moment + ahead, zone) != offset:
            ahead = bisect_left(range(ahead), True, key=lambda step: _offset(moment + step, zone) != offset)
        return moment + ahead


def _offset(moment: int, zone: tzinfo) -> int:
    offset = datetime.fromtimestamp(moment, zone).utcoffset()
    return int(offset.total_seconds()) if offset else 0


def _second_of_week(moment: int, zone: tzinfo) -> int:
    return (moment + _offset(moment, zone) + _EPOCH_IN_WEEK) % _WEEK


def _merged_bounds(spans: Iterable[Span]) -> list[int]:
    pieces = []
    for start, end in spans:
        pieces.append((start, min(end, _WEEK)))
        pieces.append((0, end - _WEEK))
    bounds: list[int] = []
    for start, end in sorted(piece for piece in pieces if piece[0] < piece[1]):
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], end)
        else:
            bounds += [start, end]
    return bounds


def parse_window(text: str) -> Window:
    if len(text) > MAX_TEXT_CHARS:
        raise invalid(f"the window is too long: over {MAX_TEXT_CHARS} characters")
    plain = re.sub(" ?[-\u2013\u2014] ?", "-", " ".join(text.replace("\ufeff", "").lower().split()))
    try:
        if re.search("[a-z],[a-z][a-z -]*[0-9]", plain):
            raise invalid(
                "a comma between days is ambiguous; write 'Mon Wed 09:00-17:00' for the same hours on both, "
                "or 'Mon, Wed 09:00-17:00' for all of Monday"
            )
        parts = [part.strip() for part in plain.split(",") if part.strip()]
        if not parts:
            raise invalid("it is empty; write it like 'Mon-Fri 19:00-07:00, Sat-Sun'")
        return Window(text, [span for part in parts for span in _spans(part)])
    except Refusal as refusal:
        raise invalid(f"{quoted(text)} is not a window: {refusal.message}") from None


def _spans(part: str) -> Iterator[Span]:
    if across := _ACROSS_DAYS.fullmatch(part):
        start = _day(across[1]) * _DAY + _time(across[2])
        yield _span(part, start, _day(across[3]) * _DAY + _time(across[4]), _WEEK)
        return
    days: set[int] = set()
    hours: set[Span] = set()
    for word in part.split():
        if times := _HOURS.fullmatch(word):
            hours.add(_span(word, _time(times[1]), _time(times[2]), _DAY))
        elif not (named := _DAYS.fullmatch(word)):
            raise invalid(f"{quoted(word)} is neither days, like Mon-Fri, nor hours, like 19:00-07:00")
        else:
            first, last = _day(named[1]), _day(named[2] or named[1])
            if hours:
                raise invalid(f"{quoted(word)} follows hours; put the days first, and a comma between parts")
            days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    for day in days or range(7):
        for start, end in hours or [(0, _DAY)]:
            yield day * _DAY + start, day * _DAY + end


def _span(text: str, start: int, end: int, period: int) -> Span:
    if end < start:
        end += period
    if end == start:
        raise invalid(f"{quoted(text)} ends when it starts; a whole day is 00:00-24:00")
    return start, end


def _day(word: str) -> int:
    for number, name in enumerate(_DAY_NAMES):
        if len(word) >= 3 and name.lower().startswith(word):
            return number
    raise invalid(f"{quoted(word)} is not a day{nearest(word[:3], (name[:3] for name in _DAY_NAMES))}")


def _time(word: str) -> int:
    hour, _, minute = word.partition(":")
    seconds = int(hour) * 3600 + int(minute or 0) * 60
    if int(minute or 0) > 59 or seconds > _DAY:
        raise invalid(f"{quoted(word)} is not a time from 00:00 to 24:00")
    return seconds
