"""What Python's callers may write for a field of a request: a `Path`, "4G", "2h" or a `timedelta`."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from operator import attrgetter
from typing import Any

from rmgr.model.errors import Refusal
from rmgr.model.fields import Group, fields_of
from rmgr.model.units import parse_duration, parse_size

# The types that need nothing done, as all do in a request that was decoded.
_PLAIN = frozenset((type(None), int, float))


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _duration(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return parse_duration(value) if isinstance(value, str) else value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _directory(value: Any) -> Any:
    return os.path.abspath(value) if isinstance(value, os.PathLike) else value


def _paths(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return [_path(value)]
    return value if set(map(type, value)) <= {str} else list(map(_path, value))


def _words(value: Any) -> Any:
    """A string is left to be refused, since it is not known where its words end."""
    return value if isinstance(value, str) else _paths(value)


def _names(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _variables(value: Any) -> Any:
    if type(value) is dict and set(map(type, value.values())) <= {str}:
        return value
    return {name: _path(text) for name, text in value.items()}


_BY_KIND: dict[str, Callable[[Any], Any]] = {
    "Bytes": _size,
    "MemLimit": lambda value: 0 if value == "none" else _size(value),
    "Seconds": _duration,
    "Directory": _directory,
    "Variables": _variables,
    **dict.fromkeys(("FilePattern", "Text"), _path),
    **dict.fromkeys(("Paths", "Globs", "Programs"), _paths),
    **dict.fromkeys(("Occasions", "Addresses"), _names),
}


def converter(group: type[Group], words: tuple[str, ...] = ()) -> Callable[[object], None]:
    """Returns what turns those into a request's own forms, in place. `words` are fields that hold a command."""
    kinds = {
        name: it.annotation.removeprefix("kinds.").removesuffix(" | None")
        for name, it in fields_of(group).items()
    }
    readers = {name: _BY_KIND[kind] for name, kind in kinds.items() if kind in _BY_KIND} | dict.fromkeys(
        words, _words
    )
    values_of, pairs = attrgetter(*readers), tuple(readers.items())

    def convert(request: object) -> None:
        for (name, read), value in zip(pairs, values_of(request), strict=True):
            if value and type(value) not in _PLAIN:
                try:
                    setattr(request, name, read(value))
                except Refusal as refusal:
                    raise Refusal(refusal.code, f"{name}: {refusal.message}") from None

    return convert
