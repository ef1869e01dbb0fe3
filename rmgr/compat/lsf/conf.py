"""The one setting of the installed lsf.conf that the commands obey, as the tools that read that file do."""

from __future__ import annotations

import re

from rmgr.model.errors import invalid, quoted
from rmgr.model.limits import MAX_CONFIG_BYTES
from rmgr.model.textfile import read_text

UNITS = {"KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}


def unit_for_limits(home: str) -> str:
    """Of a size that is written as a bare number."""
    path = f"{home}/conf/lsf.conf"
    text = read_text(path, path, MAX_CONFIG_BYTES, errors="replace")
    given = re.findall(r"(?im)^[ \t]*LSF_UNIT_FOR_LIMITS[ \t]*=([^#\n]*)", text) or ["MB"]
    unit = str(given[-1]).strip(" \t\"'").upper().removesuffix("B") + "B"
    if unit not in UNITS:
        raise invalid(f"{path}: LSF_UNIT_FOR_LIMITS is {quoted(given[-1])}, not one of {', '.join(UNITS)}")
    return unit
