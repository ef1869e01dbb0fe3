"""Sizes, durations and signals as people type and read them."""

from __future__ import annotations

import re

from rmgr.model.errors import invalid, nearest, quoted

MAX_BYTES = 2**62
MAX_SECONDS = 100 * 365 * 86400

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SIZE_LETTERS = "bkmgtp"
_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_size(text: str) -> int:
    """`512M`, `4GB` or `4gib` in bytes, by powers of 1024."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:(b)|([kmgtp])(?:i?b|i)?)?", text.strip().lower())
    if not match:
        raise invalid(f"{quoted(text)} is not a size; write it like 512M or 4G")
    number, letter = float(match[1]), match[2] or match[3]
    if letter is None and number:
        raise invalid(f"the size {match[1]} needs a unit; write {match[1]}M or {match[1]}G")
    size = round(number * (1 << 10 * _SIZE_LETTERS.index(letter or "b")))
    if size > MAX_BYTES:
        raise invalid(f"the size {quoted(text)} is too large")
    return size


def parse_duration(text: str) -> float:
    """`250ms`, `90s`, `1h30m`, `2d` or `HH:MM:SS` in seconds."""
    plain = text.strip().lower()
    part = rf"({_NUMBER})\s*(ms|[smhdw])\s*"
    if clock := re.fullmatch(r"([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9])", plain):
        seconds = float(int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]))
    elif re.fullmatch(_NUMBER, plain):
        if float(plain):
            raise invalid(f"the duration {plain} needs a unit; write {plain}s, {plain}m or {plain}h")
        seconds = 0.0
    elif len(plain) < 100 and re.fullmatch(f"(?:{part})+", plain):
        seconds = sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in re.findall(part, plain))
    else:
        raise invalid(f"{quoted(text)} is not a duration; write it like 90s, 1h30m or HH:MM:SS")
    if seconds > MAX_SECONDS:
        raise invalid(f"the duration {quoted(text)} is over 100 years")
    return seconds


def parse_signal(text: str) -> int:
    """`USR1`, `sigusr1` or `10` as a number."""
    import signal

    name = text.strip().upper().removeprefix("SIG")
    if re.fullmatch("[0-9]{1,2}", name) and 0 < int(name) <= 64:
        return int(name)
    known = {key[3:]: int(value) for key, value in signal.Signals.__members__.items()}
    if name not in known:
        raise invalid(f"{quoted(text)} is not a signal{nearest(name, known)}")
    return known[name]


def format_size(size: float) -> str:
    power = 0
    while abs(size) >= 1024 and power < len(_SIZE_LETTERS) - 1:
        size /= 1024
        power += 1
    return f"{size:.1f}".removesuffix(".0") + _SIZE_LETTERS[power].upper()


def format_duration(seconds: float) -> str:
    """The two largest units: `1h30m`, `45s`, `250ms`."""
    if 0 < seconds < 1:
        return f"{round(seconds * 1000)}ms"
    whole = round(seconds)
    for large, small in ("dh", "hm", "ms"):
        count, rest = divmod(whole, int(_SECONDS_BY_UNIT[large]))
        if count:
            rest //= int(_SECONDS_BY_UNIT[small])
            return f"{count}{large}{rest}{small}" if rest else f"{count}{large}"
    return f"{whole}s"


def format_value(value: float, unit: str) -> str:
    """A value of an index, by that index's unit."""
    if unit == "bytes":
        return format_size(value)
    if unit == "seconds":
        return format_duration(value)
    return f"{round(value, 3):.10g}"
