"""A job's script, and the directives in it."""

from __future__ import annotations

import re
import sys

from rmgr.compat.options import split_words
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.limits import MAX_SCRIPT_BYTES
from rmgr.model.textfile import clean_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from rmgr.compat.options import Given, Grammar

MAX_DIRECTIVES, MAX_DIRECTIVE_BYTES = 1000, 2**16


def read_script(path: str) -> bytes:
    """From a file, or stdin for `-`."""
    name = "standard input" if path == "-" else quoted(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_SCRIPT_BYTES + 1) if sys.stdin else b""
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise invalid(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_SCRIPT_BYTES:
        raise Refusal("too_large", f"{name} is over the limit of {MAX_SCRIPT_BYTES // 2**20}M for a script")
    script = clean_script(data)
    if b"\0" in script[:1024] and not script.startswith(b"#!"):
        raise invalid(f"{name} is not a script")
    if not script.strip():
        raise invalid(f"no command is specified: {name} is empty")
    return script


def directive_lines(script: bytes, marker: str) -> Iterator[re.Match[bytes]]:
    # The marker may touch its option, but `#$HOME/bin/tool` is a comment.
    pattern = rb"^(?:[ \t]|\xc2\xa0)*%s(?=[- \t\x80-\xff])(.*)" % re.escape(marker).encode()
    return re.finditer(pattern, script, re.MULTILINE | re.IGNORECASE)


def first_command(script: bytes) -> re.Match[bytes] | None:
    return re.search(rb"^[ \t]*(?!\xc2\xa0)[^#:\s].*", script, re.MULTILINE)


def read_directives(script: bytes, marker: str, grammar: Grammar) -> Given:
    given: Given = []
    for count, match in enumerate(directive_lines(script, marker)):
        try:
            if count >= MAX_DIRECTIVES or len(match[1]) > MAX_DIRECTIVE_BYTES:
                raise invalid(f"a script may have {MAX_DIRECTIVES} directives of 64K each")
            options, others = grammar.read(split_words(match[1].decode(errors="surrogateescape")))
            if others:
                after = f" (after {' '.join(options[-1]).strip()})" if options else ""
                raise invalid(f"{quoted(others[0])} is not an option{after}")
        except Refusal as refusal:
            line = script.count(b"\n", 0, match.start()) + 1
            raise invalid(f"line {line} of the script: {refusal.message}") from None
        given += options
    return given


def with_interpreter(script: bytes, interpreter: str) -> bytes:
    body = script.partition(b"\n")[2] if script.startswith(b"#!") else script
    return b"#!" + interpreter.encode(errors="surrogateescape") + b"\n" + body
