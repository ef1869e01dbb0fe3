"""Lists of hosts as people type them, and host files: Open MPI's, MPICH's, or a name for each slot."""

from __future__ import annotations

import re

from rmgr.model.errors import Refusal, invalid, nearest, quoted

_KEYS = {
    "slots": "slots",
    "cpu": "slots",
    "count": "slots",
    "max_slots": "max_slots",
    "slots_max": "max_slots",
}


def split_hosts(text: str) -> list[str]:
    """`a,node[1,3],@gpu` as its three parts."""
    parts, depth = [""], 0
    for char in text:
        depth += (char == "[") - (char == "]")
        if depth == 0 and (char == "," or char.isspace()):
            parts.append("")
        else:
            parts[-1] += char
    if depth:
        raise invalid(f"the brackets in {quoted(text)} do not match")
    if not any(parts):
        raise invalid("the list of hosts is empty")
    return [part for part in parts if part]


def parse_hostfile(text: str) -> list[str | dict[str, str | int]]:
    """A job request's `hosts`, in the file's order. The lines of a repeated name add up."""
    mentions: dict[str, list[dict[str, int]]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
            try:
                name, limits = _read_line(words)
            except Refusal as refusal:
                raise invalid(f"line {number}: {refusal.message}") from None
            mentions.setdefault(name, []).append(limits)
    if not mentions:
        raise invalid("it names no host")
    # With bare names alone, a repeat shows that the file has a name for each slot.
    lines = [limits for each in mentions.values() for limits in each]
    if len(lines) > len(mentions) and not any(lines):
        return [{"name": name, "slots": len(each)} for name, each in mentions.items()]
    return [name if each == [{}] else _add_up(name, each) for name, each in mentions.items()]


def _read_line(words: list[str]) -> tuple[str, dict[str, int]]:
    name, *settings = words
    if with_count := re.fullmatch(r"([^:]+):([0-9]+)", name):
        name, settings = with_count[1], [f"slots={with_count[2]}", *settings]
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.:-]*", name):
        raise invalid(f"{quoted(name)} is not a host's name")
    limits = {}
    for setting in settings:
        key, _, value = setting.lower().replace("-", "_").partition("=")
        if key not in _KEYS:
            raise invalid(f"{quoted(setting)} is neither slots=N nor max_slots=N{nearest(key, _KEYS)}")
        if not re.fullmatch("[0-9]{1,7}", value) or (int(value) == 0 and _KEYS[key] == "slots"):
            raise invalid(f"{quoted(setting)} needs a whole number from 1 up")
        # To Open MPI, max_slots=0 is no limit.
        if int(value):
            limits[_KEYS[key]] = int(value)
    if "max_slots" in limits and limits.setdefault("slots", limits["max_slots"]) > limits["max_slots"]:
        raise invalid(f"{name} has more slots than its max_slots")
    return name, limits


def _add_up(name: str, mentions: list[dict[str, int]]) -> dict[str, str | int]:
    limit: dict[str, str | int] = {"name": name, "slots": sum(each.get("slots", 1) for each in mentions)}
    if any("max_slots" in each for each in mentions):
        limit["max_slots"] = sum(each.get("max_slots", each.get("slots", 1)) for each in mentions)
    return limit
