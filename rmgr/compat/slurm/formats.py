"""The formats of squeue and sinfo, `%.9P` for -o and `partition:.9` for -O, and their sorting."""

from __future__ import annotations

import re

from rmgr.frontend.output import printable, write
from rmgr.model.errors import invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from typing import Any

    # By its letter and its long names, with spaces between: the heading, and how to get the value from a row.
    Fields = Mapping[str, tuple[str, Callable[[Any], object]]]

_LONG_WIDTH = 20


class Column:
    def __init__(self, key: str, field: tuple[str, Callable[[Any], object]], size: str, suffix: str) -> None:
        self.key, (self.heading, self.value), self.suffix = key, field, suffix
        self._right, self._width = size.startswith("."), int(size.lstrip(".") or 0)

    def cell(self, value: object) -> str:
        text, width = printable(str(value)), self._width
        if width:
            text = text[:width].rjust(width) if self._right else text[:width].ljust(width)
        return text + self.suffix


class Format:
    def __init__(self, fields: Fields, what: str, short: str, long: str | None = None) -> None:
        """`long` goes before `short`. `what` the fields are of is for errors."""
        self._fields, self._what = fields, what
        self._keys = {name: key for key in fields for name in key.split()}
        self._prefix, self.columns = "", list[Column]()
        if (short if long is None else long).lower() in ("%all", "all"):
            short, long = "|".join(f"%{name}" for name in self._keys if len(name) == 1), None
        if long is None:
            self._read_short(short)
            return
        for word in filter(None, long.split(",")):
            name, _, rest = word.partition(":")
            size, suffix = re.findall(r"(?s)(\.?[0-9]{0,4})(.*)", rest)[0]
            key = self._key(name.strip().lower() if len(name) > 1 else f"{name}:", name)
            self.columns.append(Column(key, fields[key], size if ":" in word else str(_LONG_WIDTH), suffix))

    def _read_short(self, text: str) -> None:
        self._prefix, *pieces = text.replace("%%", "\0").split("%")
        self._prefix = self._prefix.replace("\0", "%")
        for piece in pieces:
            size, letter, suffix = re.findall(r"(?s)-?(\.?[0-9]{0,4})(.?)(.*)", piece)[0]
            key = self._key(letter, letter)
            self.columns.append(Column(key, self._fields[key], size, suffix.replace("\0", "%")))

    def _key(self, name: str, written: str) -> str:
        if name not in self._keys:
            raise invalid(f"Invalid {self._what} format specification: {quoted(written)}")
        return self._keys[name]

    def sort(self, rows: list[Any], order: str, keys: Mapping[str, Callable[[Any], Any]]) -> None:
        """By letters or long names, as in `P,-t`. `keys` has those that do not sort by what they show."""
        for word in reversed([word for word in order.split(",") if word]):
            name = word.lstrip("+-")
            if name not in keys and (name if len(name) == 1 else name.lower()) not in self._keys:
                raise invalid(f"Invalid sort specification: {quoted(word)}")
            key = self._keys.get(name if len(name) == 1 else name.lower(), name)
            by = keys.get(name) or keys.get(key.split()[0]) or _as_shown(self._fields[key][1])
            rows.sort(key=by, reverse=word.startswith("-"))

    def show(self, rows: Iterable[Any], heading: bool, above: Sequence[str] = ()) -> None:
        lines = [*above, "".join(it.cell(it.heading) for it in self.columns)] if heading else []
        lines[-1:] = [self._prefix + line for line in lines[-1:]]
        lines += [self._prefix + "".join([it.cell(it.value(row)) for it in self.columns]) for row in rows]
        if lines:
            write("\n".join(lines))


def _as_shown(value: Callable[[Any], object]) -> Callable[[Any], tuple[float, str]]:
    def key(row: Any) -> tuple[float, str]:
        shown = value(row)
        return (shown, "") if isinstance(shown, int | float) else (0, str(shown))

    return key


def lines_above(options: Mapping[str, str], cluster: Callable[[], str]) -> list[str]:
    import time

    dated = [time.asctime()] if options.keys() & {"long", "iterate", "verbose"} else []
    return [*dated, *([f"CLUSTER: {printable(cluster())}"] if "clusters" in options else [])]
