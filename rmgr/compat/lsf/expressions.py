"""bsub's two small languages, resource requirements and dependencies, in rmgr's. The master checks the result."""

from __future__ import annotations

import os
import re

from rmgr.compat import values
from rmgr.model.errors import invalid, quoted
from rmgr.model.limits import MAX_TEXT_CHARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

MB = 2**20
_NAMES = {"cpu": "r1m", "login": "ls", "idle": "it", "swap": "swp", "maxmem": "physmem", "hname": "name"}
_SIZES = ("mem", "swp", "tmp", "physmem", "io")
_NUMERIC = ("r15s", "r1m", "r15m", "ut", "pg", "ls", "it", "ncpus", "ngpus", *_SIZES)
_SECTION = r"\b(\w+) ?\[([^\[\]]*)\]"
_OPERAND = r"""'[^']*'|"[^"]*"|-?[\w.][\w.%-]*"""
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_TESTS = {"done": "done", "ended": "ended", "exit": "failed", "started": "started", "post_done": "done"}
_COUNTS = {"numdone": "done", "numended": "ended"}


def sections(requirement: str) -> list[tuple[str, str]]:
    """Each section's name and body. Text outside any is a selection."""
    if len(requirement) > MAX_TEXT_CHARS:
        raise invalid(f"it is over {MAX_TEXT_CHARS} characters")
    text = " ".join(requirement.split())
    if "{" in text.replace("${", ""):
        raise invalid(f"{quoted(text)} cannot be honoured: a job has one requirement for all its hosts")
    found = [(name.lower(), body.strip()) for name, body in re.findall(_SECTION, text)]
    bare = re.sub(_SECTION, " ", text).strip()
    if "[" in bare or "]" in bare:
        raise invalid(f"the brackets in {quoted(text)} do not match")
    # `select[a] && rusage[b]` is often written, and means both.
    if bare := re.sub(r"^(&& *)+|( *&&)+$", "", bare):
        found.insert(0, ("select", bare))
    return [(name, body) for name, body in found if body]


def selection(body: str, unit: int, reserved: Collection[str] = ()) -> str:
    """`unit` is that of a bare size. The job takes the `reserved` resources, so any host that it gets has them."""

    def defined(match: re.Match[str]) -> str:
        return "true" if match[1] in reserved else f"defined({_NAMES.get(match[1], match[1])})"

    body = re.sub(r"\bdefined ?\( ?(\w+) ?\)", defined, body)
    return re.sub(
        rf"({_OPERAND}) ?([<>=!]=|[<>=]) ?({_OPERAND})", lambda match: _comparison(match, unit), body
    )


def host_order(body: str) -> list[str]:
    """`order[r15s:-mem]`."""
    keys = [key.strip() for key in re.split("[:,]", body)]
    if not all(re.fullmatch(r"-?\w[\w.-]*", key) for key in keys):
        raise invalid(f"order[{body}] cannot be honoured: give indices with : between them")
    return ["-" * key.startswith("-") + _our_name(key.removeprefix("-")) for key in keys]


def _our_name(name: str) -> str:
    return _NAMES.get(name.lower(), name.lower() if name.lower() in (*_NUMERIC, "slots") else name)


def _comparison(match: re.Match[str], unit: int) -> str:
    name, operator, constant = match[1], "==" if match[2] == "=" else match[2], match[3]
    if name[0].isdigit() and constant.isidentifier():
        name, operator, constant = constant, _MIRRORED.get(operator, operator), name
    name = _our_name(name)
    if name == "type" and operator == "==" and constant.lower() in ("any", "local"):
        return "true" if constant.lower() == "any" else f'arch == "{os.uname().machine}"'
    if constant.lower() in _NUMERIC or constant.lower() in _NAMES:
        constant = _NAMES.get(constant.lower(), constant)
    elif name in _SIZES:
        size = values.size(constant, 2**10 if name == "io" else unit)
        constant = f"{size // MB}M" if size % MB == 0 else f"{size}B"
    elif name == "it" and re.fullmatch(values.NUMBER, constant):
        constant += "m"
    elif name == "name" or constant[0].isalpha():
        constant = constant if constant[0] in "'\"" else f'"{constant}"'
    return f"{name} {operator} {constant}"


def dependency(text: str) -> str:
    if len(text) > 2**16:
        raise invalid("it is over 64K")
    unquoted = re.sub("'[^']*'|\"[^\"]*\"", "", text)
    if unquoted.count("(") != unquoted.count(")"):
        raise invalid(f"the parentheses in {quoted(text)} do not match")
    name = r"""'[^']*'(?:\[[^\]]*\])?|"[^"]*"(?:\[[^\]]*\])?|[^\s(),&|!'"]+"""
    return re.sub(rf"(\w+)\s*\(\s*({name})\s*(?:,([^()]*))?\)|({name})", _test, text)


def _test(match: re.Match[str]) -> str:
    word, target, more = (match[1] or "done").lower(), match[2] or match[4], (match[3] or "").strip()
    test = _COUNTS.get(word) if more == "*" else None if more else _TESTS.get(word)
    if test is None:
        raise invalid(f"{quoted(match[0])} cannot be honoured: use done, ended, exit or started with one job")
    target = target[1:].replace(target[0], "") if target[0] in "'\"" else target
    target, each = target.removesuffix("[*]"), "[*]" if target.endswith("[*]") else ""
    if element := re.fullmatch(r"([0-9]+)\[([0-9]+)\]", target):
        target = f"{element[1]}.{element[2]}"
    return f"{test}({target if re.fullmatch('[0-9.]+', target) else values.text_constant(target)}{each})"
