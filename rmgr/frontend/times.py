"""Times as people type them, in their own time zone."""

from __future__ import annotations

import re
from datetime import UTC, datetime, time, timedelta

from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.units import parse_duration

_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_AND_CLOCK = re.compile(r"(?:([a-z]+)\s*)?(?:([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?)?")


def parse_time(text: str, direction: int, base: str | None = None) -> str:
    """Returns an RFC 3339 time. What names no date is the next such time after `base`, or with -1 the last."""
    try:
        moment = _moment(text, direction, datetime.fromisoformat(base) if base else datetime.now(UTC))
        readings = {moment.replace(fold=fold).timestamp() for fold in (0, 1)}
        utc = moment.astimezone(UTC)
    except (ValueError, OverflowError, Refusal):
        span = "+2h" if direction > 0 else "7d"
        advice = f"write it like 19:00, 'tuesday 19:00', 2027-01-31, '2027-01-31 19:00' or {span}"
        raise invalid(f"{quoted(text)} is not a time; {advice}") from None
    # An hour's doubt does no harm in a report, and a date alone means the start of its day.
    if len(readings) > 1 and direction > 0 and ":" in text:
        raise _in_doubt(moment, sorted(readings))
    return utc.isoformat().replace("+00:00", "Z")


def _in_doubt(moment: datetime, readings: list[float]) -> Refusal:
    one, other = (datetime.fromtimestamp(it, UTC).astimezone() for it in readings)
    shown = f"{moment:%Y-%m-%d %H:%M}"
    if one.replace(tzinfo=None) != moment:
        return invalid(f"there is no {shown} here, because the clocks go forward then")
    choices = " or ".join(repr(it.isoformat(" ", "minutes")) for it in (one, other))
    return invalid(f"{shown} comes twice here, because the clocks go back then; write {choices}")


def _moment(text: str, direction: int, base: datetime) -> datetime:
    """With no zone if it is a reading of the local clock."""
    word = text.lower()
    if word == "now":
        return datetime.now(UTC)
    if re.match("[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
        return datetime.fromisoformat(re.sub("[ T]+([0-9]):", r"T0\1:", text.upper()))
    match = _DAY_AND_CLOCK.fullmatch(word.removeprefix("next " if direction > 0 else "last "))
    if not match or not word:
        span = word.removeprefix("now").removeprefix("+" if direction > 0 else "-")
        return base + timedelta(seconds=direction * parse_duration(span))
    day, clock = match[1], time(int(match[2] or 0), int(match[3] or 0), int(match[4] or 0))
    if day in _DAYS:
        return datetime.combine(datetime.now().date() + timedelta(_DAYS[day]), clock)
    local = base.astimezone().replace(tzinfo=None)
    moment, step = datetime.combine(local.date(), clock), 1
    if day:
        [weekday] = [n for n, name in enumerate(_WEEKDAYS) if len(day) > 2 and name.startswith(day)]
        moment += direction * timedelta(direction * (weekday - local.weekday()) % 7)
        step = 7
    # On a Tuesday, "next tuesday" is not today.
    is_today = word != match[0] and moment.date() == local.date()
    return moment + timedelta(direction * step * (is_today or (moment - local) * direction < timedelta()))
