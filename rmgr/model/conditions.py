"""The grammar of dependencies: `done(41) && !(failed(prepare) || ended(40[*]))`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, cast

from rmgr.model.errors import Refusal, nearest, quoted
from rmgr.model.records import Condition

MAX_TESTS = 1000
MAX_DEPTH = 32

Test = Literal["done", "failed", "ended", "started"]
_TESTS = ("done", "failed", "ended", "started")
_TEST = re.compile(r"""\s*(\w+)\s*\(\s*(?:"([^"]+)"|'([^']+)'|([^()\s"']+?))(\[\*\])?\s*\)""")
_OPERATORS = {
    "or": re.compile(r"\s*(\|\||or\b)"),
    "and": re.compile(r"\s*(&&|and\b)"),
    "not": re.compile(r"\s*(!|not\b)"),
    "(": re.compile(r"\s*\("),
    ")": re.compile(r"\s*\)"),
}


def is_job_id(text: str) -> bool:
    return re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})?", text) is not None


def leaves(node: Condition) -> Iterator[Condition]:
    if not node.operands:
        yield node
    for operand in node.operands:
        yield from leaves(operand)


def parse_condition(text: str) -> Condition:
    reader = _Reader(text)
    condition = reader.joined("or", 0)
    if text[reader.at :].strip():
        raise reader.error("expected && or ||")
    if sum(1 for _ in leaves(condition)) > MAX_TESTS:
        raise reader.error(f"it names more than {MAX_TESTS} jobs")
    return condition


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def error(self, problem: str) -> Refusal:
        column = len(self.text) - len(self.text[self.at :].lstrip()) + 1
        return Refusal(
            "invalid_expression", f"in the dependency {quoted(self.text)}, column {column}: {problem}"
        )

    def takes(self, operator: str) -> bool:
        if match := _OPERATORS[operator].match(self.text, self.at):
            self.at = match.end()
        return match is not None

    def joined(self, operator: Literal["and", "or"], depth: int) -> Condition:
        operands: list[Condition] = []
        while not operands or self.takes(operator):
            operands.append(self.joined("and", depth) if operator == "or" else self.single(depth))
        return operands[0] if len(operands) == 1 else Condition(operator, operands)

    def single(self, depth: int) -> Condition:
        if depth > MAX_DEPTH:
            raise self.error(f"it is nested more than {MAX_DEPTH} deep")
        if self.takes("not"):
            return Condition("not", [self.single(depth + 1)])
        if self.takes("("):
            inner = self.joined("or", depth + 1)
            if not self.takes(")"):
                raise self.error("expected )")
            return inner
        match = _TEST.match(self.text, self.at)
        if not match:
            raise self.error(
                "expected done, failed, ended or started, with a job's id or name in parentheses"
            )
        if match[1].lower() not in _TESTS:
            raise self.error(
                f"{quoted(match[1])} is not done, failed, ended or started{nearest(match[1], _TESTS)}"
            )
        self.at = match.end()
        return Condition(
            cast(Test, match[1].lower()), job=match[2] or match[3] or match[4], each=bool(match[5])
        )
