"""A parallel environment's start and stop commands, with Grid Engine's pseudo-variables."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

from rmgr.model.errors import invalid, nearest, quoted

PSEUDO_VARIABLES = (
    "pe_hostfile",
    "host",
    "job_owner",
    "job_id",
    "job_name",
    "ja_task_id",
    "pe",
    "pe_slots",
    "processors",
    "queue",
    "sge_cell",
    "sge_root",
    "stdin_path",
    "stdout_path",
    "stderr_path",
    "merge_stderr",
    *(
        f"fs_{stream}_{detail}"
        for stream in ("stdin", "stdout", "stderr")
        for detail in ("host", "path", "tmp_path", "file_staging")
    ),
)

_VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)\})", re.ASCII)


def expand_pe_command(command: str, values: Mapping[str, str]) -> list[str]:
    """The argument list to run with no shell; empty for `none`. `$$` is a dollar sign."""
    try:
        # Split before substituting, so that a value stays one argument whatever it holds.
        words = shlex.split(command)
    except ValueError as error:
        raise invalid(f"cannot split {quoted(command)} into arguments: {str(error).lower()}") from None
    if command.strip().lower() in ("", "none"):
        return []
    if prefix := re.match(r"[\w.-]+@", words[0]):
        raise invalid(
            f"the prefix {quoted(prefix[0])} is not supported: the command always runs as the job's user"
        )

    def substitute(match: re.Match[str]) -> str:
        if match[1]:
            return "$"
        name = match[2] or match[3]
        if name not in PSEUDO_VARIABLES:
            hint = nearest(name, PSEUDO_VARIABLES) or "; write $$ for a dollar sign"
            raise invalid(f"{quoted('$' + name)} is not a pseudo-variable{hint}")
        return values.get(name, "")

    return [_VARIABLE.sub(substitute, word) for word in words]
