"""Tables, JSON and messages. Whatever a user wrote passes through `printable` on its way to a terminal."""

from __future__ import annotations

import json
import os
import re
import sys
from itertools import chain, islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from rmgr.client.messages import Json

_GREEN, _YELLOW, _RED, _DIM, _BOLD = "32", "33", "31", "2", "1"
_COLOURS = {
    **dict.fromkeys(("ok", "running", "open", "on"), _GREEN),
    **dict.fromkeys(("busy", "reserved", "closed", "locked", "suspended", "paused", "held"), _YELLOW),
    **dict.fromkeys(("unavail", "unreach", "unknown", "failed", "disabled"), _RED),
    **dict.fromkeys(("done", "cancelled"), _DIM),
}
_COLOURED_COLUMNS = ("STATE", "STATUS")
# Free text, which may be cut to fit a terminal. Ids, states and numbers never are.
_ELASTIC_COLUMNS = ("REASON", "NOTE", "NAME", "HOSTS", "LABELS", "JOBS", "QUEUES", "ERROR", "USER")
_GAP = 2
_NARROWEST = 8
_FEWEST_COLUMNS = 2
# Of a long listing, so many are shown at a time.
BLOCK_ROWS = 1000


def printable(text: str) -> str:
    """Returns the text on one line, with control characters written out as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    lines = text.replace("\r\n", "\n").split("\n")
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines)


def write(text: str) -> None:
    """Writes the text and a newline to stdout, with escapes for characters that its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def say(text: str) -> None:
    write(printable(text))


def warn(message: str) -> None:
    # Line breaks stay, since an expression's error points at its column from the next line.
    print(f"rmgr: {printable_lines(message)}", file=sys.stderr, flush=True)


def warn_if_it_never_fits(job: Json) -> None:
    for reason in job["reasons"]:
        if reason["code"] == "never_fits":
            warn(f"job {job['id']} will wait: {reason['text']}")


def show_warnings(job: Json) -> None:
    # An older master has none.
    for text in job.get("warnings", ()):
        warn(f"job {job['id']}: {text}")


def show_json(value: object) -> None:
    write(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write("\n".join(table_lines(header, rows, terminal_columns(), wants_colour())))


def show_json_list(items: Iterator[object]) -> None:
    """As `show_json` would show the list, but as its items come."""
    indent, before = 2 if sys.stdout.isatty() else None, "["
    while block := list(islice(items, BLOCK_ROWS)):
        sys.stdout.write(before + json.dumps(block, indent=indent)[1:-1].rstrip("\n"))
        before = "," if indent else ", "
    write("[]" if before == "[" else "\n]" if indent else "]")


def show_long_table(header: Sequence[str], rows: Iterator[Sequence[object]]) -> None:
    """As its rows come. A column widens where a later row needs it to."""
    columns, colour, widths = terminal_columns(), wants_colour(), [0] * len(header)
    for count, first in enumerate(rows):
        block = chain([first], islice(rows, BLOCK_ROWS - 1))
        write("\n".join(table_lines(header, block, columns, colour, widths)[bool(count) :]))
        sys.stdout.flush()
    if not any(widths):
        show_table(header, ())


def terminal_columns() -> int | None:
    try:
        return (os.get_terminal_size(sys.stdout.fileno()).columns or 80) if sys.stdout.isatty() else None
    except OSError:
        return None


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def table_lines(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    columns: int | None,
    colour: bool,
    widest: list[int] | None = None,
) -> list[str]:
    """Returns a table's aligned lines, with `-` for an empty cell.

    To fit within `columns`, free text is shortened first, and then the last columns are dropped.
    `widest` has the widths of the rows before these, and is brought up to date.
    """
    cells = [list(header)]
    cells += [["-" if value in (None, "") else printable(str(value)) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    if widest:
        widest[: len(widths)] = widths = list(map(max, widths, widest))
    elastic = [i for i, name in enumerate(header) if name in _ELASTIC_COLUMNS]
    while columns and elastic and (excess := sum(widths) + _GAP * (len(widths) - 1) - columns) > 0:
        longest = max(elastic, key=widths.__getitem__)
        if widths[longest] <= _NARROWEST:
            break
        widths[longest] = max(_NARROWEST, widths[longest] - max(1, excess // len(elastic)))
    if columns and len(header) > _FEWEST_COLUMNS and sum(widths) + _GAP * (len(widths) - 1) > columns:
        return table_lines(header[:-1], (row[:-1] for row in cells[1:]), columns, colour, widest)
    lines = []
    for number, row in enumerate(cells):
        parts = []
        for name, text, width in zip(header, row, widths, strict=True):
            text = _cut(text, width)
            padding = " " * (width - _width(text))
            style = _BOLD if number == 0 else _COLOURS.get(text) if name in _COLOURED_COLUMNS else None
            parts.append((f"\x1b[{style}m{text}\x1b[0m" if colour and style else text) + padding)
        lines.append((" " * _GAP).join(parts).rstrip())
    return lines


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[: width - 2]
    while _width(text) > width - 2:
        text = text[:-1]
    return text + ".."


def local_time(instant: str | None, seconds: bool = False) -> str | None:
    """Returns an RFC 3339 time in the user's time zone."""
    if instant is None:
        return None
    from datetime import datetime

    local = datetime.fromisoformat(instant).astimezone()
    return local.strftime("%Y-%m-%d %H:%M:%S" if seconds else "%Y-%m-%d %H:%M")


def with_local_times(text: str) -> str:
    """Returns the master's text with its UTC times converted to the user's time zone."""
    instant = r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?(Z|\+00:00)"

    def local(match: re.Match[str]) -> str:
        try:
            return local_time(match[0], seconds=True) or ""
        except (ValueError, OverflowError):
            return match[0]

    return re.sub(instant, local, text) if "T" in text and text.count(":") > 1 else text


def reasons_text(job: Json) -> str:
    return with_local_times("; ".join(reason["text"] for reason in job["reasons"]))


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)
