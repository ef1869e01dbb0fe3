"""Slurm's dependencies, such as `afterok:41:42`, as rmgr's and back."""

from __future__ import annotations

import re

from rmgr.compat import values
from rmgr.compat.slurm.ids import read_id
from rmgr.model.errors import invalid

_TESTS = {
    "after": "(started({0}) || ended({0}))",
    "afterany": "ended({})",
    "afterok": "done({})",
    "afternotok": "failed({})",
    "aftercorr": "done({}[*])",
}
_BACK = (
    (r"\(started\(([0-9.]+)\) \|\| ended\(\1\)\)", r"after:\1"),
    (r"done\(([0-9]+)\[\*\]\)", r"aftercorr:\1"),
    (r"done\(([0-9.]+)\)", r"afterok:\1"),
    (r"failed\(([0-9.]+)\)", r"afternotok:\1"),
    (r"ended\(([0-9.]+)\)", r"afterany:\1"),
    (r"(:[0-9]+)\.", r"\1_"),
    (" && ", ","),
    (r" \|\| ", "?"),
)


def read_dependency(text: str) -> tuple[str | None, bool]:
    """rmgr's `depend` and `singleton`."""
    if "?" in text and ("," in text or "singleton" in text):
        raise invalid("? joins only dependencies on jobs, and does not mix with commas")
    tests, singleton = [], False
    for part in filter(None, re.split("[,?]", text)):
        kind, *words = ("afterany", *part.split(":")) if part[0].isdigit() else part.lower().split(":")
        if (kind, words) == ("singleton", []):
            singleton = True
        elif kind not in _TESTS or not any(words):
            raise values.not_a(f"singleton, or one of {', '.join(_TESTS)} with ids", part)
        elif "+" in part:
            raise invalid("a delay after a job's start cannot be honoured")
        else:
            tests += [_TESTS[kind].format(id) for word in words if word for id in read_id(word)]
    return (" || " if "?" in text else " && ").join(tests) or None, singleton


def show_dependency(depend: str, singleton: bool) -> str:
    """What Slurm has no form for stays as it is."""
    for pattern, slurms in _BACK:
        depend = re.sub(pattern, slurms, depend)
    return ",".join(filter(None, (depend, "singleton" * singleton)))
