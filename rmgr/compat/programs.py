"""The programs that a job is sure to need, where a dialect has put a shell in front of them.

A shell starts on any host, and then exits 127. A host that is told of these looks for them first, so that
the job can go to another host with nothing run.
"""

from __future__ import annotations

import os
import re

from rmgr.compat.login import BOURNE_SHELLS, C_SHELLS, interpreter_path
from rmgr.model.limits import MAX_TEXT_CHARS

_PATH = r"[\w./+@:,-]++"
# Arguments, redirections and `&&`. Anything more may make the program, or go on without it.
_REST = r"""'[^']*'|"(?:[^"`$\\]|\\.|\$(?!\())*+"|\\.|[<>]&|&&|[^;&|\n`'"\\()]"""
_LINE = rf"""({_PATH}|'{_PATH}'|"{_PATH}")(?:[ \t<>](?:{_REST})*+)?"""


def of_line(shell: str, line: str, may_change_directory: bool) -> list[str]:
    """The first word, if it is a path and the line does nothing without it. Start-up files may hold a `cd`."""
    match = re.fullmatch(_LINE, line.strip())
    if not match or os.path.basename(shell) not in BOURNE_SHELLS + C_SHELLS:
        return []
    program = match[1].strip("'\"")
    is_path = program.startswith("/") if may_change_directory else "/" in program
    return [program] if is_path and len(program) <= MAX_TEXT_CHARS else []


def of_script(wrapped: bytes, script: bytes) -> list[str]:
    """The shell that starts the script and its own interpreter, unless the final #! line runs that directly."""
    first = "".join(os.fsdecode(wrapped.partition(b"\n")[0]).removeprefix("#!").split()[:1])
    paths = dict.fromkeys(map(interpreter_path, (wrapped, script)))
    return [
        path
        for path in paths
        if path and path not in (first, "/bin/sh") and path.isprintable() and len(path) <= MAX_TEXT_CHARS
    ]
