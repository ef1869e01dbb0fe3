"""The directives in a job's script."""

from __future__ import annotations

import re

from rmgr.compat.options import split_words
from rmgr.model.errors import Refusal, invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from rmgr.compat.options import Given, Grammar

MAX_DIRECTIVES, MAX_DIRECTIVE_BYTES = 1000, 2**16


def directive_lines(script: bytes, marker: str) -> Iterator[re.Match[bytes]]:
    # The marker may touch its option, but `#$HOME/bin/tool` is a comment.
    pattern = rb"^(?:[ \t]|\xc2\xa0)*%s(?=[- \t\x80-\xff])(.*)" % re.escape(marker).encode()
    return re.finditer(pattern, script, re.MULTILINE | re.IGNORECASE)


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
