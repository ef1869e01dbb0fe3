"""The settings of the installed files that the commands obey, as the tools that read those files do."""

from __future__ import annotations

import os
import re

from rmgr.model.errors import invalid, quoted
from rmgr.model.limits import MAX_CONFIG_BYTES
from rmgr.model.textfile import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.compat.invocation import Invocation

UNITS = {"KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}


def unit_for_limits(home: str) -> str:
    """Of a size that is written as a bare number."""
    path = f"{home}/conf/lsf.conf"
    given = _settings(path, "LSF_UNIT_FOR_LIMITS") or ["MB"]
    unit = given[-1].upper().removesuffix("B") + "B"
    if unit not in UNITS:
        raise invalid(f"{path}: LSF_UNIT_FOR_LIMITS is {quoted(given[-1])}, not one of {', '.join(UNITS)}")
    return unit


def reserves_per_slot(call: Invocation) -> bool:
    """Whether rusage[mem] is each slot's: by the installed files, or else by the cluster's configuration."""
    batch = f"{call.home}/conf/lsbatch"
    paths = (
        [f"{batch}/{name}/configdir/lsb.params" for name in os.listdir(batch)] if os.path.isdir(batch) else []
    )
    for path in (f"{call.home}/conf/lsf.conf", *filter(os.path.isfile, paths)):
        if any(
            value.upper() in ("Y", "YES") for value in _settings(path, "RESOURCE_RESERVE_PER_(?:SLOT|TASK)")
        ):
            return True
    return bool(call.connection.get("/v1/cluster").get("lsf_reserve_per_slot"))


def _settings(path: str, key: str) -> list[str]:
    text = read_text(path, path, MAX_CONFIG_BYTES, errors="replace")
    return [value.strip(" \t\"'") for value in re.findall(rf"(?im)^[ \t]*{key}[ \t]*=([^#\n]*)", text)]
