"""What a probe prints: a number, `name value` pairs, or an LSF ELIM's `count name value ...`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from rmgr.model.errors import Refusal, quoted
from rmgr.model.indices import Unit
from rmgr.model.units import parse_duration, parse_size

MAX_LINE_BYTES = 65536
# Of one read. Before these only the newest line that names each index is looked at.
_MAX_LINES = 32
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_COUNT = re.compile("[0-9]{1,4}")

Pairs = list[tuple[str, str]]


class ProbeOutput:
    """Reads one run's bytes. `own` indices take a lone number; any in `units` may be named."""

    def __init__(self, own: list[str], units: Mapping[str, Unit], complain: Callable[[str], None]) -> None:
        self.expect(own, units)
        self._complain = complain
        self._unfinished = b""
        self._skipping = False
        # To LSF a newline is just a blank, so an ELIM's record may go on in the next line.
        self._open_record: list[str] = []

    def expect(self, own: list[str], units: Mapping[str, Unit]) -> None:
        self._own = own
        self._units = units
        self._names = {name.lower(): name for name in units} | {name: name for name in units}

    def feed(self, data: bytes) -> dict[str, float]:
        """The newest value of each index in the lines that `data` completes."""
        data = data.replace(b"\r", b"\n")
        if self._skipping:
            _, newline, data = data.partition(b"\n")
            self._skipping = not newline
        complete, _, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        values: dict[str, float] = {}
        for line in self._newest_lines(complete):
            values |= self._line(line)
        if len(self._unfinished) > MAX_LINE_BYTES:
            self._skipping = True
            values |= self.finish()
        elif self._unfinished[-1:].isspace() and _records(_words(self._unfinished)):
            values |= self.finish()
        return values

    def finish(self) -> dict[str, float]:
        """Take what has come as a line, though no newline has."""
        line, self._unfinished = self._unfinished, b""
        return self._line(line)

    def _newest_lines(self, block: bytes) -> list[bytes]:
        lines = block.rsplit(b"\n", _MAX_LINES)
        if len(lines) <= _MAX_LINES:
            return lines
        older, starts = b"\n" + lines[0] + b"\n", set()
        folded = older.lower().replace(b"\t", b" ")
        for name in self._units:
            word = name.lower().encode() + b" "
            if (found := folded.rfind(word)) >= 0:
                if folded[found - 1] not in b" \n":
                    found = max(folded.rfind(b" " + word), folded.rfind(b"\n" + word)) + 1
                starts.add(older.rfind(b"\n", 0, found) + 1)
        return [older[start : older.index(b"\n", start)] for start in sorted(starts)] + lines[1:]

    def _line(self, line: bytes) -> dict[str, float]:
        if len(line) > MAX_LINE_BYTES:
            self._complain(f"skipped a line of over {MAX_LINE_BYTES} bytes")
            return {}
        words = _words(line)
        if not words:
            return {}
        if begun := self._open_record:
            self._open_record = []
            if (pairs := self._elim(begun + words)) is not None:
                return self._values(pairs)
            self._complain(f"skipped {quoted(' '.join(begun))}: it has fewer pairs than its count")
        if len(words) == 1:
            return self._values([(name, words[0]) for name in self._own])
        pairs = self._elim(words) if _COUNT.fullmatch(words[0]) else _pairs(words)
        if pairs is None:
            self._complain(
                f"skipped {quoted(' '.join(words))}: not a number, 'name value' or 'count name value ...'"
            )
        return self._values(pairs or [])

    def _elim(self, words: list[str]) -> Pairs | None:
        if (pairs := _records(words)) is not None:
            return pairs
        is_short = len(words) <= 2 * int(words[0]) and sum(map(len, words)) <= MAX_LINE_BYTES
        if is_short and not any(map(_NUMBER.fullmatch, words[1::2])):
            self._open_record = words
            return []
        return None

    def _values(self, pairs: Pairs) -> dict[str, float]:
        values = {}
        for word, text in pairs:
            name = self._names.get(word) or self._names.get(word.lower())
            if name is None:
                self._complain(f"skipped {quoted(word)}: not an index that this probe supplies")
            elif (value := _number(text, self._units[name])) is None:
                self._complain(f"skipped {quoted(text)} for {name}: not a finite number")
            else:
                values[name] = value
        return values


def _words(line: bytes) -> list[str]:
    return line.decode(errors="replace").removeprefix("\ufeff").split()


def _pairs(words: list[str]) -> Pairs | None:
    if len(words) % 2 or any(map(_NUMBER.fullmatch, words[::2])):
        return None
    return list(zip(words[::2], words[1::2], strict=True))


def _records(words: list[str]) -> Pairs | None:
    """The pairs, if `words` are whole ELIM records."""
    found: Pairs = []
    start = 0
    while start < len(words):
        if not _COUNT.fullmatch(words[start]):
            return None
        end = start + 1 + 2 * int(words[start])
        if end > len(words) or (pairs := _pairs(words[start + 1 : end])) is None:
            return None
        found += pairs
        start = end
    return found


def _number(text: str, unit: Unit) -> float | None:
    digits = text.removesuffix("%") if unit == "share" else text
    if _NUMBER.fullmatch(digits):
        value = float(digits) / (1 if digits == text else 100)
        return value if math.isfinite(value) else None
    with suppress(Refusal):
        if unit == "bytes":
            return float(parse_size(text))
        if unit == "seconds":
            return parse_duration(text)
    return None
