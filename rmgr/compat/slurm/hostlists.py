"""Slurm's lists of nodes. Unlike rmgr's own, they keep their letter case and their repeats."""

from __future__ import annotations

import re

from rmgr.model.errors import invalid, quoted
from rmgr.model.limits import MAX_HOSTS


def expand(text: str) -> list[str]:
    """`r[1-2]n[01-02],gpu5`, in the written order."""
    names: list[str] = []
    for term in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text):
        spelled = [""]
        for place, part in enumerate(re.split(r"\[([^\[\]]*)\]", term)):
            if not place % 2 and ("[" in part or "]" in part):
                raise invalid(f"Invalid hostlist: {quoted(text)}")
            endings = _numbers(part, text) if place % 2 else [part]
            _check_size(len(names) + len(spelled) * len(endings), text)
            spelled = [name + ending for name in spelled for ending in endings]
        names += spelled
    return names


def _numbers(ranges: str, text: str) -> list[str]:
    numbers: list[str] = []
    for piece in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", piece.strip())
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise invalid(f"Invalid hostlist: {quoted(text)}")
        _check_size(len(numbers) + len(span), text)
        numbers += [str(number).zfill(len(match[1])) for number in span]
    return numbers


def _check_size(count: int, text: str) -> None:
    if count > MAX_HOSTS:
        raise invalid(f"{quoted(text)} names more than {MAX_HOSTS:,} hosts")


def from_option(text: str) -> list[str]:
    """A list, or the path of a file that has one."""
    if "/" not in text:
        return expand(text)
    from rmgr.model.textfile import read_text

    return expand(read_text(text, text, 2**22))


def is_named(host: str, names: set[str]) -> bool:
    """`names` are in lower case."""
    return host.lower() in names or host.lower().partition(".")[0] in names
