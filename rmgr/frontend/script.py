"""Reads a job's script and its directives for every submit command, and refuses one that would run wrongly."""

from __future__ import annotations

import os
import re

from rmgr.frontend.output import warn
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import MAX_DIRECTIVE_BYTES, MAX_DIRECTIVES, MAX_SCRIPT_BYTES
from rmgr.model.textfile import clean_script, read_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

# Text pasted from a web page or a word processor has Unicode's spaces and dashes.
_BLANK = rb"(?:[ \t\f\v]|\xc2\xa0|\xe2\x80[\x80-\x8a\xaf]|\xe3\x80\x80)"
_LONG_DASH = rb"\xe2\x80[\x90-\x95]"
# Marker -> the command that reads it.
_READERS = {
    "#RMGR": "rmgr submit",
    "#BSUB": "bsub",
    "#$": "Grid Engine's qsub",
    "#PBS": "PBS's qsub",
    "#SBATCH": "Slurm's sbatch",
    "#OAR": "OAR's oarsub",
    "#MSUB": "Moab's msub",
    "#COBALT": "Cobalt's qsub",
    "#PJM": "Fujitsu's pjsub",
    "#FLUX:": "flux batch",
    "#HQ": "hq submit",
}
_DIALECTS = {"#BSUB": "lsf", "#$": "sge", "#PBS": "pbs", "#SBATCH": "slurm"}
# The other systems stop reading at the first command.
_COUNTED_ANYWHERE = ("#BSUB", "#$")
_SHELL_SUFFIXES = (".bash", ".zsh", ".ksh", ".csh", ".tcsh")
# Interpreter -> its files' suffixes, and how its scripts commonly begin.
_LANGUAGES = {
    "python3": ((".py",), rb"import [\w.]+( as \w+|(, ?[\w.]+)*)\s*$|from [\w.]+ import "),
    "Rscript": ((".r",), rb"library\(\W?\w"),
    "perl": ((".pl",), rb"use (strict|warnings);"),
    "julia": ((".jl",), None),
    "ruby": ((".rb",), None),
    "node": ((".js", ".mjs"), None),
    "lua": ((".lua",), None),
    "tclsh": ((".tcl",), None),
    "octave": ((".m",), None),
}


def read_script(path: str) -> bytes:
    """Returns the script in a file, or on stdin for `-`. Refuses one that is empty or binary."""
    name = "standard input" if path == "-" else quoted(path)
    script = clean_script(read_bytes(path, name, MAX_SCRIPT_BYTES), name)
    if b"\0" in script[:1024] and not script.startswith(b"#!"):
        raise invalid(f"{name} is not a script")
    if not script.strip():
        raise invalid(f"no command is specified: {name} is empty")
    return script


def first_command(script: bytes) -> re.Match[bytes] | None:
    """Returns the first line that is not blank, a comment, or the shell's empty command `:`."""
    return re.search(rb"(?m)^(?!%s*(?:[#:\r]|$)).+" % _BLANK, script)


def _header_end(script: bytes) -> int:
    first = first_command(script)
    return first.start() if first else len(script)


def _directives(script: bytes) -> Iterator[tuple[str, bytes, int]]:
    """Yields the marker, the text after it and the offset of each directive, whichever system it is for."""
    markers = b"|".join(re.escape(marker).encode() for marker in _READERS)
    for match in re.finditer(rb"(?im)^%s*(%s)(.*)" % (_BLANK, markers), script):
        written, text = match[1].decode(), match[2]
        marker = written.upper()
        if marker == "#SBATCH" and not match[0].startswith(b"#SBATCH"):
            # Slurm reads no other, and so people switch a line off by indenting it.
            continue
        if marker != "#RMGR":
            # The marker may touch its option, but `#$HOME/bin/tool` is a comment.
            follows = rb"[- \t\x80-\xff]"
        elif written == marker:
            follows = rb"(?!\w)"
        else:
            # In another letter case only an option tells it from a comment, such as `#rmgr-agent runs this`.
            follows = rb"%s+%s|--|-\w\b|%s" % (_BLANK, rb"(?:-|%s)" % _LONG_DASH, _LONG_DASH)
        if re.match(follows, text):
            yield marker, text, match.start()


def has_directives(script: bytes, marker: str) -> bool:
    """Returns whether any line of the script is a directive with this marker."""
    return any(found == marker for found, _, _ in _directives(script))


def read_directives(
    script: bytes, marker: str, read: Callable[[str], None], source: str | None = None
) -> None:
    """Calls `read` with the text of each directive in force, and adds the line's number to what that refuses.

    Given the script's name as `source`, it also warns of a directive that stands too late to count.
    """

    def place(at: int) -> str:
        line = script.count(b"\n", 0, at) + 1
        return f"{source}, line {line}" if source else f"line {line} of the script"

    end = len(script) if marker in _COUNTED_ANYWHERE else _header_end(script)
    own = ((text, at) for found, text, at in _directives(script) if found == marker)
    for count, (text, at) in enumerate(own):
        if at >= end:
            if source:
                warn(f"{place(at)}: {marker} lines after the first command are ignored")
            return
        try:
            if count >= MAX_DIRECTIVES or len(text) > MAX_DIRECTIVE_BYTES:
                raise invalid(f"a script may have {MAX_DIRECTIVES} directives of 64K each")
            read(os.fsdecode(text))
        except Refusal as refusal:
            raise invalid(f"{place(at)}: {refusal.message}") from None


def check_directives(script: bytes, own: str) -> None:
    """Refuses a script that asks only another system for its resources, since it would run without them."""
    # An option must follow, for `#$ ls -l` and `#$ -----` are comments.
    option = rb"%s*(?:--?|%s)[A-Za-z]" % (_BLANK, _LONG_DASH)
    found = [(marker, at) for marker, text, at in _directives(script) if re.match(option, text)]
    if all(marker == own for marker, _ in found):
        return
    header_end = _header_end(script)
    # After a here-document or an open quote, the lines may belong to a script that this one writes.
    text = re.search(rb"""(?m)^[^#\n]*<<|^(?:[^#"'\n]|"[^"\n]*"|'[^'\n]*')*("[^"\n]*|'[^'\n]*)$""", script)
    plain_end = text.start() if text else len(script)
    in_force = [
        marker
        for marker, at in found
        if at < header_end or (marker in _COUNTED_ANYWHERE and (at < plain_end or marker == own))
    ]
    foreign = next((marker for marker in in_force if marker != own), None)
    if foreign and own not in in_force:
        raise invalid(
            f"the script's {foreign} lines are for {_READERS[foreign]}, and here it would run without what "
            f"they ask for; {_way_out(foreign, own)}"
        )
    # Tools send scripts with both kinds, and must get the reply alone.
    if foreign and os.isatty(1):
        warn(f"the script's {own} lines are read, and its {foreign} lines are not")


def _way_out(foreign: str, own: str) -> str:
    rewrite = f"write its options in {own} lines"
    if dialect := _DIALECTS.get(foreign):
        home = f"~/rmgr-{dialect}"
        setup = f"rmgr compat install {dialect} {home} && . {home}/env.sh"
        return f"{rewrite}, or submit it with that command, which this sets up: {setup}"
    if foreign == "#RMGR":
        return f"submit it with that, or {rewrite}"
    return f"rmgr has no such command, so {rewrite}"


def with_own_interpreter(script: bytes, path: str) -> bytes:
    """Returns the script, with a #! line added if its suffix names a shell.

    Refuses a script in another language that has no #! line.
    """
    if re.match(rb"\s*#!\s*/", script):
        return script.lstrip()
    if script.startswith(b"#!"):
        return script
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _SHELL_SUFFIXES:
        return f"#!/usr/bin/env {suffix[1:]}\n".encode() + script
    first = first_command(script)
    for interpreter, (suffixes, beginning) in _LANGUAGES.items():
        if suffix in suffixes or (first and beginning and re.match(beginning, first[0])):
            name = "the script" if path == "-" else quoted(path)
            raise invalid(
                f"{name} has no #! line, so a shell would run it; make its first line "
                f"#!/usr/bin/env {interpreter}, or submit a command that gives it to {interpreter}"
            )
    return script


def check_command(program: str, cwd: str) -> None:
    """Refuses a program in a language such as Python that has no #! line, because a shell would run it."""
    path = os.path.join(cwd, program)
    if "/" in program and any(path.lower().endswith(suffixes) for suffixes, _ in _LANGUAGES.values()):
        try:
            script = read_script(path) if os.path.isfile(path) else b"#!"
        except Refusal:
            # What cannot be read here may yet be run there.
            return
        with_own_interpreter(script, program)
