"""The expression language's grammar: text in, a tree out."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from rmgr.model.errors import Refusal, quoted
from rmgr.model.limits import MAX_TEXT_CHARS

if TYPE_CHECKING:
    from lark import Lark, Token, Tree

MAX_DEPTH = 64

_GRAMMAR = r"""
?any: all (("||" | "or"i) all)*
?all: negation (("&&" | "and"i) negation)*
?negation: ("!" | "not"i) negation -> invert
         | sum COMPARISON sum -> compare
         | sum
?sum: sum (PLUS | MINUS) product -> arithmetic
    | product
?product: product (TIMES | OVER) signed -> arithmetic
        | signed
?signed: "-" signed -> negative
       | "(" any ")" -> group
       | "defined"i "(" name ")" -> defined
       | (TRUE | FALSE) -> truth
       | QUANTITY -> quantity
       | STRING -> string
       | name
name: NAME

COMPARISON: /[<>]=?|[=!]=/
PLUS: "+"
MINUS: "-"
TIMES: "*"
OVER: "/"
TRUE: "true"i
FALSE: "false"i
QUANTITY: /\.?[0-9](?:(?<=[0-9])e[-+][0-9]|[\w.:])*(?: ?%| (?:[kmgtp]i?b?|ms|[bshdw])\b)?/i
STRING: /"[^"]*"|'[^']*'/
NAME: /[^\W\d]\w*/
%ignore /[\s\ufeff]+/
"""

_HINTS = {
    "=": "; write == to compare",
    "&": "; write && or 'and'",
    "|": "; write || or 'or'",
    '"': "; the quote is never closed",
    "'": "; the quote is never closed",
    **dict.fromkeys("\u2018\u2019\u201c\u201d\u201e", "; it is a curly quote, so type \" or '"),
}


class Node(NamedTuple):
    """`word` is a leaf's text or an operator; `start` and `end` are offsets into the expression."""

    rule: str
    word: str
    children: tuple[Node, ...]
    start: int
    end: int


def refusal_at(text: str, offset: int, problem: str) -> Refusal:
    """An error that shows the expression with a caret under the place."""
    first = max(0, offset - 50)
    shown = "".join(char if char.isprintable() else " " for char in text[first : offset + 30])
    caret = " " * (offset - first) + "^"
    return Refusal("invalid_expression", f"column {offset + 1}: {problem}\n  {shown}\n  {caret}")


def parse(text: str, names: Iterable[str]) -> Node:
    if len(text) > MAX_TEXT_CHARS:
        raise Refusal("invalid_expression", f"the expression is too long: over {MAX_TEXT_CHARS} characters")
    if not text.strip():
        raise Refusal("invalid_expression", "the expression is empty")
    from lark import UnexpectedCharacters, UnexpectedToken

    try:
        tree = _parser().parse(_mask_odd_names(text, names))
    except UnexpectedCharacters as error:
        problem = f"unexpected {quoted(error.char)}{_HINTS.get(error.char, '')}"
        raise refusal_at(text, error.pos_in_stream or 0, problem) from None
    except UnexpectedToken as error:
        raise _misplaced(text, error.token, error.expected) from None
    return _node(text, tree, depth=0)


@cache
def _parser() -> Lark:
    from lark import Lark

    return Lark(_GRAMMAR, start="any", parser="lalr", lexer="basic", propagate_positions=True)


def _mask_odd_names(text: str, names: Iterable[str]) -> str:
    """Make a declared name such as `rack-7` one token. Offsets hold, so words are read from the original."""
    folded = text.lower()
    odd = [name for name in names if name and not name.isidentifier() and name.lower() in folded]
    if not odd:
        return text
    choices = "|".join(map(re.escape, sorted(odd, key=len, reverse=True)))
    pattern = rf"""(?i)("[^"]*"|'[^']*')|(?<![\w.])(?:{choices})(?![\w.])"""
    return re.sub(pattern, lambda match: match[1] or "_" * len(match[0]), text)


def _misplaced(text: str, token: Token, expected: set[str]) -> Refusal:
    wanted = "a name or a value" if "NAME" in expected else "'('" if "LPAR" in expected else None
    if token.type == "$END":
        return refusal_at(text, len(text.rstrip()), f"the expression ends where {wanted or repr(')')} is due")
    problem = f"unexpected {quoted(text[token.start_pos : token.end_pos])}"
    if wanted:
        problem += f" where {wanted} is due"
    elif token.type == "COMPARISON":
        problem += "; join two comparisons with &&"
    elif token.type == "LPAR":
        problem += "; defined(NAME) is the only function"
    elif token.type != "RPAR":
        problem += "; an operator is missing before it"
    return refusal_at(text, token.start_pos or 0, problem)


def _node(text: str, tree: Tree[Token], depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise refusal_at(text, tree.meta.start_pos, f"the expression is nested over {MAX_DEPTH} levels deep")
    word, children = "", []
    for child in tree.children:
        if isinstance(child, str):
            word = text[child.start_pos : child.end_pos]
        else:
            children.append(_node(text, child, depth + 1))
    return Node(str(tree.data), word, tuple(children), tree.meta.start_pos, tree.meta.end_pos)
