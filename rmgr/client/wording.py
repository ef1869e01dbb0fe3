"""Faults in a request's JSON, worded for someone who typed options and never saw that JSON."""

from __future__ import annotations

import re

from rmgr.model.errors import quoted
from rmgr.model.units import format_duration, format_size

_NAMES = {
    "command": "argument",
    "cwd": "directory",
    "depend": "dependency",
    "gpus": "number of GPUs",
    "hosts": "list of hosts",
    "max_slots": "number of slots",
    "mem": "memory",
    "mem_limit": "memory limit",
    "mem_per_slot": "memory for each slot",
    "pe": "parallel environment",
    "retries": "number of retries",
    "slots": "number of slots",
    "slots_per_host": "number of slots on each host",
    "stderr": "error file",
    "stdin": "input file",
    "stdout": "output file",
    "time": "time limit",
    "use": "amount of a resource",
    "where": "condition on hosts",
}
_BOUND = r"the (?:body|query): Expected `(\w+)` (of length )?([<>]=?) (\S+) - at (?:`key` in )?`\$\.(\w+).*`"
_RELATIONS = {"<=": "at most", "<": "under", ">=": "at least", ">": "more than"}


def plainly(detail: str) -> str:
    """A master's refusal of a value that is out of bounds. Any other stays as it is."""
    if not (match := re.fullmatch(_BOUND, detail)):
        return detail
    kind, of_length, relation, bound, field = match.groups()
    name = f"the {_NAMES.get(field, field.replace('_', ' '))}"
    if of_length and (relation, bound) == (">=", "1"):
        return f"{name} is empty"
    if of_length:
        return f"{name} must have {_RELATIONS[relation]} {bound} {'characters' if kind == 'str' else 'parts'}"
    if field.startswith("mem"):
        bound = format_size(float(bound))
    elif field in ("time", "seconds"):
        bound = format_duration(float(bound))
    return f"{name} must be {_RELATIONS[relation]} {bound}"


def not_utf8(value: object, field: str = "text") -> str | None:
    """The first text in a request that cannot be sent."""
    if isinstance(value, str):
        if re.search("[\ud800-\udfff]", value):
            typed = re.sub("[\udc80-\udcff]", lambda byte: f"<0x{ord(byte[0]) - 0xDC00:02x}>", value)
            return f"the {_NAMES.get(field, field)} {quoted(typed)} is not UTF-8"
    elif isinstance(value, list | tuple):
        return next(filter(None, (not_utf8(each, field) for each in value)), None)
    elif isinstance(value, dict):
        named = (not_utf8([key, each], key if field == "text" else field) for key, each in value.items())
        return next(filter(None, named), None)
    return None
