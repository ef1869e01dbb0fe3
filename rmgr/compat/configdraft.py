"""A configuration being put together, with comments, and its TOML. Sizes are bytes and durations seconds."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rmgr.model.config import Config
from rmgr.model.configvalues import schema_of, toml_key
from rmgr.model.errors import Refusal, invalid
from rmgr.model.indices import BUILT_IN_INDICES

_DURATIONS = (
    *("time", "exchange_interval", "control_interval", "fair_share_half_life"),
    *("kill_grace", "requeue_after", "ttl"),
)
_UNITS = {name: index.unit for name, index in BUILT_IN_INDICES.items()} | dict.fromkeys(_DURATIONS, "seconds")


class Unsupported(Exception):
    """A setting that is right in its own system but that rmgr cannot express. Its text says why."""


class Setting(NamedTuple):
    where: str
    key: str
    value: str

    def __str__(self) -> str:
        return " ".join(f"{self.key} = {self.value}".split())


@dataclass
class Table:
    values: dict[str, Any] = field(default_factory=dict)
    comments: list[str] = field(default_factory=list)
    left_out: int = 0

    def put(self, key: str, inner: str, value: object) -> None:
        self.values.setdefault(key, {})[inner] = value

    def add(self, key: str, *names: str) -> None:
        self.values[key] = list(dict.fromkeys([*self.values.get(key, ()), *names]))

    def note(self, text: str) -> None:
        self.comments.append(f"note: {text}")

    def skip(self, what: object, why: str = "") -> None:
        self.comments.append(f"not carried over: {what} ({why or 'rmgr has no such setting'})")
        self.left_out += 1

    @contextmanager
    def carrying(self, setting: Setting) -> Iterator[None]:
        """What cannot be expressed becomes a comment; what is malformed is refused with its place."""
        try:
            yield
        except Unsupported as why:
            self.skip(setting, str(why))
        except Refusal as refusal:
            raise invalid(f"{setting.where}: {setting.key}: {refusal.message}") from None


class ConfigDraft:
    def __init__(self) -> None:
        self.tables: dict[tuple[str, ...], Table] = {}
        self._sections: dict[str, dict[str, Table]] = {}
        # Comments that belong to no table.
        self.top = self.table()
        self.cluster = self.table("cluster")
        self.groups = self.table("groups")

    def table(self, *path: str) -> Table:
        table = self.tables.setdefault(path, Table())
        if len(path) == 2:
            self.section(path[0])[path[1]] = table
        return table

    def section(self, section: str) -> dict[str, Table]:
        return self._sections.setdefault(section, {})

    def render(self, heading: str) -> str:
        sections = ["", *schema_of(Config)]

        def place(path: tuple[str, ...]) -> tuple[int, int]:
            # Later host tables override earlier ones, so the broad come first.
            name = path[1] if path[:1] == ("hosts",) else ""
            breadth = 0 if name == "*" else 1 if set(name) & set("@*?,[") else 2
            return sections.index(path[0] if path else ""), breadth

        blocks = [f"# {heading}"]
        for path in sorted(self.tables, key=place):
            table = self.tables[path]
            lines = [f"{toml_key(key)} = {_value(key, value)}" for key, value in table.values.items()]
            lines += [f"# {_escaped(comment)}" for comment in dict.fromkeys(table.comments)]
            if lines or len(path) > 1:
                blocks.append("\n".join([f"[{'.'.join(map(toml_key, path))}]", *lines] if path else lines))
        return "\n\n".join(blocks) + "\n"


def exact(key: str, value: float) -> str:
    """A quantity in the largest unit that loses nothing."""
    steps = {
        "bytes": (("T", 2**40), ("G", 2**30), ("M", 2**20), ("K", 2**10), ("B", 1)),
        "seconds": (("h", 3600), ("m", 60), ("s", 1), ("ms", 0.001)),
    }.get(_UNITS.get(key, ""))
    if steps is None:
        return f"{value:.12g}"
    if not value:
        return "0B" if _UNITS[key] == "bytes" else "0s"
    suffix, size = next((step for step in steps if value % step[1] == 0), steps[-1])
    return f"{round(value / size)}{suffix}"


def _escaped(text: str) -> str:
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def _value(key: str, value: object) -> str:
    if isinstance(value, str | bool):
        return _escaped(json.dumps(value, ensure_ascii=False))
    if isinstance(value, list):
        return f"[{', '.join(_value('', item) for item in value)}]"
    if isinstance(value, dict):
        # A site's own facts and resources have no unit, whatever they are called.
        own = key in ("facts", "resources")
        pairs = [f"{toml_key(inner)} = {_value('' if own else inner, item)}" for inner, item in value.items()]
        return f"{{ {', '.join(pairs)} }}" if pairs else "{}"
    assert isinstance(value, int | float)
    return f'"{exact(key, value)}"' if _UNITS.get(key) in ("bytes", "seconds") else exact(key, value)
