"""`%j` and its kin in a job's paths and variables."""

from __future__ import annotations

import re
from collections.abc import Callable

from rmgr.model.errors import invalid, quoted

LETTERS = "jAaxuqhn"
WORDS = ("pe", "host_count", "slot_hosts", "host_slots", "slot_hostfile", "pe_hostfile")
_PATTERN = re.compile(r"%(?:\{(\w*)\}|(.?))", re.DOTALL)


def check_pattern(text: str, what: str) -> None:
    for match in _PATTERN.finditer(text):
        if match[1] not in WORDS and not (match[2] and match[2] in LETTERS + "%"):
            raise invalid(
                f"{what} has the unknown pattern {quoted(match[0])}; "
                "use %j (id), %a (array index), %x (name), or %% for a percent sign"
            )


def fill_pattern(text: str, value_of: Callable[[str], str]) -> str:
    return _PATTERN.sub(lambda match: "%" if match[2] == "%" else value_of(match[1] or match[2]), text)
