"""The tables of sacct, sacctmgr and sshare, whose format is a list like `JobID,State%20`."""

from __future__ import annotations

import re

from rmgr.frontend.output import printable, write
from rmgr.model.errors import invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

    # By heading: the width, which is negative to align left, and how to get the value from a row.
    Fields = Mapping[str, tuple[int, Callable[[Any], object]]]


class Table:
    def __init__(self, fields: Fields, form: str, options: Mapping[str, str]) -> None:
        """A name may be cut short, and then stands for the first that begins so."""
        self._options = options
        self._columns: list[tuple[str, int, Callable[[Any], object]]] = []
        names = {name.lower().replace(" ", ""): name for name in fields}
        for word in re.findall(r"[^,\s]+", form):
            typed, percent, width = word.lower().partition("%")
            name = names.get(typed) or next(
                (names[it] for it in names if typed and it.startswith(typed)), None
            )
            if (name is None and typed != "all") or (percent and not re.fullmatch("-?[0-9]{1,4}", width)):
                raise invalid(f'Invalid field requested: "{word}"')
            for each in fields if name is None or typed == "all" else [name]:
                self._columns.append((each, int(width) if percent else fields[each][0], fields[each][1]))

    def has(self, name: str) -> bool:
        return any(name == heading for heading, _, _ in self._columns)

    def show(self, rows: Iterable[Any]) -> None:
        options, columns = self._options, self._columns
        cells = [[printable(str(value(row))) for _, _, value in columns] for row in rows]
        headed = "noheader" not in options
        if options.keys() & {"parsable", "parsable2"}:
            between = options.get("delimiter", "|")
            end = "" if "parsable2" in options else between
            lines = [between.join(row) + end for row in [[name for name, _, _ in columns]] * headed + cells]
        else:
            widths = [width for _, width, _ in columns]
            above = [
                [name[: abs(width) or None] for name, width, _ in columns],
                ["-" * abs(it) for it in widths],
            ]
            lines = ["".join(map(_cell, row, widths)) for row in above * headed + cells]
        if lines:
            write("\n".join(lines))


def _cell(text: str, width: int) -> str:
    if width and len(text) > abs(width):
        text = text[: abs(width) - 1] + "+"
    return (text.rjust(width) if width > 0 else text.ljust(-width)) + " "
