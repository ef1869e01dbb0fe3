"""Expressions over a host's load and facts: checked once, compiled to closures, three-valued."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rmgr.model.errors import Refusal, nearest, quoted
from rmgr.model.indices import Fact, Kind
from rmgr.model.units import parse_duration, parse_size
from rmgr.policy.syntax import Node, parse, refusal_at

Load = Mapping[str, float]
Facts = Mapping[str, Fact]
# Gives None for unknown.
Getter = Callable[[Load, Facts], Any]
# Each kind that a term can be read as: `5m` is a size and a duration until it meets `mem` or `it`.
Readings = dict[Kind, Getter]

_NUMERIC: tuple[Kind, ...] = ("number", "bytes", "seconds")
_DESCRIPTIONS: dict[Kind, str] = {
    "number": "a plain number",
    "bytes": "a size",
    "seconds": "a duration",
    "text": "text",
    "boolean": "true or false",
}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_ARITHMETIC: dict[str, Callable[[float, float], float | None]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: left / right if right else None,
}
_PLAIN_NUMBER = re.compile(r"((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?) ?(%?)")


@dataclass(frozen=True, slots=True)
class Expression:
    text: str
    names: frozenset[str]
    _test: Callable[[Load, Facts], bool | None] = field(compare=False, repr=False)

    def evaluate(self, load: Load, facts: Facts) -> bool | None:
        """True, False, or None where the answer depends on an unknown value."""
        return self._test(load, facts)


def compile_expression(text: str, kinds: Mapping[str, Kind]) -> Expression:
    compiler = _Compiler(text, kinds)
    test = compiler.condition(parse(text, kinds))
    return Expression(text, frozenset(compiler.names), test)


class _Compiler:
    def __init__(self, text: str, kinds: Mapping[str, Kind]) -> None:
        self.names: set[str] = set()
        self._text = text
        self._kinds = kinds

    def condition(self, node: Node) -> Getter:
        readings = self._readings(node)
        if "boolean" not in readings:
            raise self._refusal(
                node, f"{self._describe(node, readings)}, not a condition; compare it with a value"
            )
        return readings["boolean"]

    def _readings(self, node: Node) -> Readings:
        match node.rule:
            case "any" | "all":
                parts = [self.condition(child) for child in node.children]
                return {"boolean": _connective(parts, decisive=node.rule == "any")}
            case "invert":
                return {"boolean": _unary(operator.not_, self.condition(node.children[0]))}
            case "compare":
                return {"boolean": self._comparison(node)}
            case "arithmetic":
                return self._arithmetic(node)
            case "negative":
                readings = self._numeric(node.children[0])
                return {kind: _unary(operator.neg, getter) for kind, getter in readings.items()}
            case "group":
                return self._readings(node.children[0])
            case "defined":
                name = self._resolve(node.children[0])
                return {"boolean": lambda load, facts: load.get(name, facts.get(name)) is not None}
            case "truth":
                return {"boolean": _constant(node.word.lower() == "true")}
            case "string":
                return {"text": _constant(node.word[1:-1].casefold())}
            case "quantity":
                return self._quantity(node)
            case _:
                name = self._resolve(node)
                return _lookup(name, self._kinds[name])

    def _resolve(self, node: Node) -> str:
        name = node.word
        if name not in self._kinds:
            alike = sorted(known for known in self._kinds if known.lower() == name.lower())
            if len(alike) > 1:
                raise self._refusal(node, f"{quoted(name)} could be {' or '.join(map(quoted, alike))}")
            if not alike:
                compared = self._text[: node.start].rstrip().endswith(("==", "!="))
                hint = nearest(name, self._kinds) + ("; text goes in quotes" if compared else "")
                raise self._refusal(node, f"unknown name {quoted(name)}{hint}")
            name = alike[0]
        self.names.add(name)
        return name

    def _quantity(self, node: Node) -> Readings:
        values: dict[Kind, float] = {}
        if plain := _PLAIN_NUMBER.fullmatch(node.word):
            values["number"] = float(plain[1]) / (100 if plain[2] else 1)
        with suppress(Refusal):
            values["bytes"] = parse_size(node.word)
        with suppress(Refusal):
            values["seconds"] = parse_duration(node.word)
        if not values or not all(map(math.isfinite, values.values())):
            problem = "is not a number, a size like 4G or a duration like 1h30m, or is too large"
            raise self._refusal(node, f"{quoted(node.word)} {problem}")
        return {kind: _constant(value) for kind, value in values.items()}

    def _numeric(self, node: Node) -> Readings:
        readings = self._readings(node)
        if not readings.keys() & _NUMERIC:
            raise self._refusal(node, f"{self._describe(node, readings)}; arithmetic needs numbers")
        return readings

    def _comparison(self, node: Node) -> Getter:
        left, right = map(self._readings, node.children)
        kind = next((kind for kind in left if kind in right), None)
        if kind is None:
            raise self._mismatch(node, left, right)
        if kind not in _NUMERIC and node.word not in ("==", "!="):
            raise self._refusal(node, f"{self._describe(node.children[0], left)}, which takes only == and !=")
        return _binary(_COMPARISONS[node.word], left[kind], right[kind])

    def _arithmetic(self, node: Node) -> Readings:
        left, right = map(self._numeric, node.children)
        readings: Readings = {}
        for left_kind, left_getter in left.items():
            for right_kind, right_getter in right.items():
                if kind := _result_kind(node.word, left_kind, right_kind):
                    readings.setdefault(kind, _binary(_ARITHMETIC[node.word], left_getter, right_getter))
        if not readings:
            raise self._mismatch(node, left, right)
        return readings

    def _mismatch(self, node: Node, left: Readings, right: Readings) -> Refusal:
        first, second = node.children
        for bare, other in ((second, left), (first, right)):
            if node.word != "/" and bare.rule == "quantity" and bare.word.replace(".", "", 1).isdigit():
                number = bare.word
                if "bytes" in other:
                    return self._refusal(
                        bare, f"the size {number} needs a unit; write {number}M or {number}G"
                    )
                if "seconds" in other:
                    hint = f"write {number}s, {number}m or {number}h"
                    return self._refusal(bare, f"the duration {number} needs a unit; {hint}")
        sides = f"{self._describe(first, left)} and {self._describe(second, right)}"
        return self._refusal(second, f"{sides}; {node.word} cannot take those two")

    def _describe(self, node: Node, readings: Readings) -> str:
        kinds = " or ".join(_DESCRIPTIONS[kind] for kind in readings)
        return f"{quoted(self._text[node.start : node.end])} is {kinds}"

    def _refusal(self, node: Node, problem: str) -> Refusal:
        return refusal_at(self._text, node.start, problem)


def _result_kind(symbol: str, left: Kind, right: Kind) -> Kind | None:
    if symbol in "+-":
        return left if left == right else None
    if right == "number":
        return left
    if symbol == "*":
        return right if left == "number" else None
    return "number" if left == right else None


def _lookup(name: str, kind: Kind) -> Readings:
    """Hosts may give one fact different types; a value of the wrong type is unknown."""

    def label(load: Load, facts: Facts) -> bool | None:
        value = load.get(name, facts.get(name, False))
        return None if isinstance(value, str) else bool(value)

    def text(load: Load, facts: Facts) -> str | None:
        value = facts.get(name)
        return value.casefold() if isinstance(value, str) else None

    def number(load: Load, facts: Facts) -> float | None:
        if (measured := load.get(name)) is not None:
            return measured
        value = facts.get(name)
        return None if isinstance(value, str) else value

    if kind == "share":
        return {"number": number}
    return {kind: label if kind == "boolean" else text if kind == "text" else number}


def _constant(value: Fact) -> Getter:
    return lambda load, facts: value


def _unary(function: Callable[[Any], Any], operand: Getter) -> Getter:
    return lambda load, facts: None if (value := operand(load, facts)) is None else function(value)


def _binary(function: Callable[[Any, Any], Any], left: Getter, right: Getter) -> Getter:
    def apply(load: Load, facts: Facts) -> Any:
        first, second = left(load, facts), right(load, facts)
        # Only NaN differs from itself; it comes of an overflow, and is unknown.
        if first is None or second is None or first != first or second != second:
            return None
        return function(first, second)

    return apply


def _connective(parts: list[Getter], decisive: bool) -> Getter:
    """Kleene's `or` (True decides) and `and` (False decides)."""

    def apply(load: Load, facts: Facts) -> bool | None:
        result: bool | None = not decisive
        for part in parts:
            value = part(load, facts)
            if value is None:
                result = None
            elif value == decisive:
                return decisive
        return result

    return apply
