"""The `%` patterns in the names of a job's and a step's files."""

from __future__ import annotations

import os
import re

from rmgr.compat import values
from rmgr.model.errors import invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# What Slurm puts for %a outside an array.
NO_INDEX = 4294967294
_PATTERN = r"%([0-9]{0,9})([AaJjNnstux%])"
_WIDEST = 10


def _padded(value: int | str, width: str) -> str:
    return f"{value:0{min(int(width or 0), _WIDEST)}}" if isinstance(value, int) else value


def of_job(path: str, is_array: bool) -> str:
    """Returns the path as one of rmgr's patterns."""
    if path.lower() == "none":
        return os.devnull
    if "\\" in path:
        return values.literal(path.replace("\\", ""))
    numbers = {"A": "A", "j": "numeric_id", "J": "numeric_id"} | ({"a": "a"} if is_array else {})
    others: dict[str, int | str] = {"a": NO_INDEX, "n": 0, "t": 0, "s": "batch", "N": "%h"}
    patterns = {"%%": "%%"}
    for match in re.finditer(_PATTERN, path):
        width, letter = match.groups()
        if letter not in numbers:
            patterns[match[0]] = _padded(others.get(letter, f"%{letter}"), width)
        elif width or (is_array and letter in "jJ"):
            patterns[match[0]] = f"%{{{width and min(int(width), _WIDEST)}{numbers[letter]}}}"
        else:
            patterns[match[0]] = match[0].replace("J", "j")
    return values.path_pattern(path, patterns)


def of_task(path: str, known: Mapping[str, int | str]) -> str:
    """`known` has the value of each letter."""
    if "\\" in path:
        return path.replace("\\", "")
    return re.sub(_PATTERN, lambda match: _padded(known.get(match[2], "%"), match[1]), path)


def appends(mode: str) -> bool:
    if not mode or not ("append".startswith(mode.lower()) or "truncate".startswith(mode.lower())):
        raise invalid("it is append or truncate")
    return mode[0] in "aA"
