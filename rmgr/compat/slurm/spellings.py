"""Times, sizes and dates as Slurm's options spell them, and as its commands print them."""

from __future__ import annotations

import re
import time

from rmgr.compat import values

_NO_LIMIT = ("unlimited", "infinite", "-1")
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_DATE = r"(?P<year>\d{4})-(?P<month>\d\d?)-(?P<day>\d\d?)|(?P<m>\d\d)[/.]?(?P<d>\d\d)(?:[/.]?(?P<y>\d\d))?"
_CLOCK = (
    r"(?P<hour>\d\d?)(?:(?::(?P<minute>\d\d)(?::(?P<second>\d\d))?)|(?= ?[ap]m)|(?<=t\d\d)) ?(?P<half>[ap]m)?"
)


def read_time(text: str) -> int | None:
    """In seconds, rounded up to a minute. None is no limit."""
    if text.lower() in _NO_LIMIT:
        return None
    match = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9})(?::([0-9]{1,9}))?(?::([0-9]{1,9}))?", text.strip())
    if not match:
        raise values.not_a("a time like 90 (minutes), 1:30:00 or 2-12:00", text)
    days, first, second, third = (int(part or 0) for part in match.groups())
    hours, minutes, seconds = (first, second, third) if match[1] or match[4] else (0, first, second)
    return ((days * 24 + hours) * 60 + minutes - (-seconds // 60)) * 60 or None


def read_memory(text: str) -> int:
    """In bytes, rounded up to a MiB, which is the unit of a bare number."""
    return -(-values.size(text, bare=1 << 20) >> 20) << 20


def read_instant(text: str, ahead: bool = True) -> str:
    """In ISO form. A time of day with no date is the next such, or today's unless `ahead`."""
    from datetime import date, datetime, timedelta

    word, today = text.strip().lower(), date.today()
    refusal = values.not_a("a time like 16:00, 2027-01-31T16:00, tomorrow or now+1hour", text)
    if relative := re.fullmatch(r"now(?:([-+][0-9]{1,9}) ?([a-z]*))?", word):
        if not (unit := next((it for name, it in _UNITS.items() if name.startswith(relative[2] or "")), 0)):
            raise refusal
        later = min(max(0, time.time() + int(relative[1] or 0) * unit), 2**37)
        return datetime.fromtimestamp(later).astimezone().isoformat()
    named = "|".join(_NAMED_HOURS)
    match = re.fullmatch(
        rf"(?:(?P<near>today|tomorrow)|{_DATE})?[-t ]?(?:(?P<named>{named})|{_CLOCK})?", word
    )
    if not match or not word.strip("-t"):
        raise refusal
    hour = _NAMED_HOURS[match["named"]] if match["named"] else int(match["hour"] or 0)
    hour = hour % 12 + 12 * (match["half"] == "pm") if match["half"] else hour
    try:
        day = today + timedelta(match["near"] == "tomorrow")
        if match["year"]:
            day = date(int(match["year"]), int(match["month"]), int(match["day"]))
        elif match["m"]:
            day = date(2000 + int(match["y"]) if match["y"] else today.year, int(match["m"]), int(match["d"]))
        moment = datetime(
            day.year, day.month, day.day, hour, int(match["minute"] or 0), int(match["second"] or 0)
        )
        if ahead and not (match["near"] or match["year"] or match["y"]) and moment < datetime.now():
            moment = moment.replace(year=moment.year + 1) if match["m"] else moment + timedelta(1)
        return moment.astimezone().isoformat()
    except (ValueError, OverflowError):
        raise refusal from None


def show_duration(seconds: float, short: bool = False) -> str:
    """`1-02:03:04` or `00:03:04`. The `short` form is squeue's: `3:04`."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    if not short:
        return f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def show_memory(size: int) -> str:
    """In the largest unit, from M up, of which it is a whole number."""
    amount, units = -(-size >> 20), "MGTP"
    while amount and amount % 1024 == 0 and units[1:]:
        amount, units = amount >> 10, units[1:]
    return f"{amount}{units[0]}" if amount else "0"


def label_of(feature: str) -> str:
    """A label cannot begin with a digit, as in 2080ti."""
    return f"_{feature}" if feature[:1].isdigit() else feature


def feature_of(label: str) -> str:
    return label[1:] if label[:1] == "_" and label[1:2].isdigit() else label
