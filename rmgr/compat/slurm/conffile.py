"""The lines of slurm.conf and gres.conf, as settings."""

from __future__ import annotations

import re

from rmgr.compat.configdraft import Setting
from rmgr.compat.sources import Line
from rmgr.model.errors import quoted

# By the key in lower case.
Settings = dict[str, Setting]

# A value may follow spaces, unless what follows is the next key.
_PAIR = re.compile(
    r"""([A-Za-z][\w.]*)\s*=(?:\s*"([^"]*)"|\s*'([^']*)'|([^\s"']\S*)|\s+([^\s="']+)(?!\s*=)|)(?:\s+|$)"""
)
_TYPOGRAPHIC = "[\u2010-\u201f\u2212]"


def read_line(line: Line) -> Settings:
    """In the written order. The first key says what the line defines."""
    if included := re.fullmatch(r"(?i)include\s+([^=].*)", line.text):
        return {"include": Setting(line.where, "Include", included[1])}
    settings: Settings = {}
    at = 0
    while at < len(line.text):
        if not (pair := _PAIR.match(line.text, at)):
            raise line.refusal(f"expected Key=Value, not {quoted(line.text[at:].split()[0])}")
        value = next(filter(None, pair.groups()[1:]), "")
        if pair.lastindex in (4, 5) and re.search(_TYPOGRAPHIC, value):
            raise line.refusal(
                f"{pair[1]}: {quoted(value)} has a curly quote or a long dash, as pasted text often does"
            )
        settings[pair[1].lower()] = Setting(line.where, pair[1], value)
        at = pair.end()
    return settings
