"""Reads TOML values by the schema's annotations, naming the path of whatever is wrong."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from msgspec import Meta, Struct

from rmgr.model.errors import Refusal, invalid, nearest, quoted
from rmgr.model.indices import Index
from rmgr.model.redaction import hide_urls
from rmgr.model.units import parse_duration, parse_signal, parse_size

S = TypeVar("S", bound=Struct)
KeyPath = tuple[str, ...]

_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else json.dumps(key)


def show_path(path: KeyPath) -> str:
    return ".".join(toml_key(key if len(key) <= 80 else key[:77] + "...") for key in path)


def wrong(path: KeyPath, cause: str) -> Refusal:
    return Refusal("invalid_config", f"{show_path(path)}: {cause}")


@contextmanager
def at(*path: str) -> Iterator[None]:
    """Puts a key's path before any refusal that has none yet."""
    try:
        yield
    except Refusal as refusal:
        if refusal.code == "invalid_config":
            raise
        raise wrong(path, refusal.message) from None


@functools.cache
def schema_of(struct: type[Struct]) -> dict[str, Any]:
    hints = get_type_hints(struct, include_extras=True)
    return {key: hints[name] for key, name in _names_by_key(struct).items()}


@functools.cache
def _names_by_key(struct: type[Struct]) -> dict[str, str]:
    """They differ where a key is a word of Python's."""
    return dict(zip(struct.__struct_encode_fields__, struct.__struct_fields__, strict=True))


def as_table(value: object, path: KeyPath) -> dict[str, Any]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        raise wrong(path, f"must be one table; write [{show_path(path)}] with single brackets")
    if not isinstance(value, dict):
        raise wrong(path, f"must be a table, not {_shown(value)}")
    return value


class Reader:
    def __init__(self, indices: Mapping[str, Index]) -> None:
        self._indices = indices

    def struct(self, struct: type[S], value: object, path: KeyPath, base: Mapping[str, Any] = {}) -> S:
        """`base` stands in for the schema's defaults."""
        schema = schema_of(struct)
        fields = dict(base)
        for key, item in as_table(value, path).items():
            if key not in schema:
                hint = nearest(key, schema) or f"; the keys here are {', '.join(schema)}"
                raise wrong((*path, key), f"unknown key{hint}")
            fields[_names_by_key(struct)[key]] = self.value(schema[key], item, (*path, key))
        for key in struct.__struct_fields__[: len(schema) - len(struct.__struct_defaults__)]:
            if key not in fields:
                raise wrong((*path, key), "is required")
        return struct(**fields)

    def value(self, annotation: Any, value: object, path: KeyPath) -> Any:
        origin, arguments = get_origin(annotation), get_args(annotation)
        with at(*path):
            if origin is Annotated:
                meta: Meta = arguments[1]
                if meta.extra:
                    return self._special(meta.extra["reads"], value, path)
                return _within(meta, self.value(arguments[0], value, path))
            if origin in (Union, UnionType):
                return self._one_of([kind for kind in arguments if kind is not NoneType], value, path)
            if origin is Literal:
                return _choice(arguments, value, "")
            if origin is tuple:
                return _names(value)
            if origin is dict:
                table = as_table(value, path)
                return {key: self.value(arguments[1], item, (*path, key)) for key, item in table.items()}
            if issubclass(annotation, Struct):
                return self.struct(annotation, value, path)
            return _scalar(annotation, value)

    def _one_of(self, kinds: list[Any], value: object, path: KeyPath) -> Any:
        if len(kinds) == 1:
            return self.value(kinds[0], value, path)
        if get_origin(kinds[0]) is Literal:
            if type(value) is int:
                return self.value(kinds[1], value, path)
            return _choice(get_args(kinds[0]), value, " or a whole number")
        kind = float if type(value) is int else type(value)
        if kind not in kinds:
            raise invalid(f"must be a number, text in quotes, true or false, not {_shown(value)}")
        return _scalar(kind, value)

    def _special(self, reads: str, value: object, path: KeyPath) -> Any:
        if reads != "thresholds":
            return _READERS[reads](value)
        thresholds = {}
        for name, item in as_table(value, path).items():
            with at(*path, name):
                if name not in self._indices:
                    hint = nearest(name, self._indices) or "; a site's own is defined under [indices]"
                    raise invalid(f"there is no such index{hint}")
                thresholds[name] = float(_READERS[self._indices[name].unit](item))
        return thresholds


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and abs(value) >= 2**63:
        return "a number that large"
    return f"the text {quoted(hide_urls(value))}" if isinstance(value, str) else str(value)


def _is_number(value: object) -> bool:
    return (type(value) is int and abs(value) < 2**63) or (type(value) is float and math.isfinite(value))


def _scalar(kind: type, value: Any) -> Any:
    if kind is float and _is_number(value):
        return float(value)
    if kind is not float and type(value) is kind and (kind is not int or _is_number(value)):
        if isinstance(value, str) and "\0" in value:
            raise invalid("must not hold a NUL character")
        return value
    hint = ""
    if isinstance(value, str) and re.fullmatch("true|false" if kind is bool else r"-?[0-9.]+", value):
        hint = "" if kind is int and "." in value else "; leave out the quotes"
    raise invalid(f"must be {_WANTED[kind]}, not {_shown(value)}{hint}")


def _within(meta: Meta, value: Any) -> Any:
    if meta.pattern and not re.search(meta.pattern, value):
        raise invalid(f"must be {meta.description}, not {_shown(value)}")
    if meta.gt is not None and value <= meta.gt:
        raise invalid(f"must be more than {meta.gt}, not {value}")
    if meta.ge is not None and value < meta.ge:
        raise invalid(f"must be at least {meta.ge}, not {value}")
    if meta.le is not None and value > meta.le:
        raise invalid(f"must be at most {meta.le}, not {value}")
    return value


def _choice(choices: tuple[str, ...], value: object, others: str) -> str:
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    hint = nearest(value, choices) if isinstance(value, str) else ""
    raise invalid(f"must be one of {', '.join(choices)}{others}, not {_shown(value)}{hint}")


def _texts(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    for item in items:
        if not isinstance(item, str):
            raise invalid(f"must be a name or a list of names, each in quotes, not {_shown(item)}")
    return [_scalar(str, item) for item in items]


def _names(value: object) -> tuple[str, ...]:
    names = _texts(value)
    return tuple(dict.fromkeys(names[0].replace(",", " ").split() if isinstance(value, str) else names))


def _spelled(value: object, wanted: str) -> str:
    """A bare number is passed on as text, for the unit's own parser to accept or to explain."""
    if not isinstance(value, str) and not _is_number(value):
        raise invalid(f"must be {wanted}, not {_shown(value)}")
    return str(value)


_READERS: dict[str, Callable[[object], Any]] = {
    **dict.fromkeys(
        ("duration", "seconds"), lambda value: parse_duration(_spelled(value, 'a duration such as "90s"'))
    ),
    **dict.fromkeys(("size", "bytes"), lambda value: parse_size(_spelled(value, 'a size such as "4G"'))),
    **dict.fromkeys(("number", "share"), lambda value: _scalar(float, value)),
    "signal": lambda value: parse_signal(_spelled(value, 'a signal such as "USR1"')),
    "hosts": lambda value: ",".join(_texts(value)),
}
