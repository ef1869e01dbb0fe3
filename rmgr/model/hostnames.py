"""Host names, and the selectors that pick hosts by name, range, glob and group.

The matching rule: letter case is ignored. A name means the host of exactly that name, or else the one host
whose first label it is. An address is never cut.
"""

from __future__ import annotations

import re

from rmgr.model.errors import Refusal, invalid, nearest, quoted
from rmgr.model.limits import MAX_HOSTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

MAX_HOST_NAME_CHARS = 253
MAX_GROUP_DEPTH = 32

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_GLOB = re.compile(r"[a-z0-9*?:][a-z0-9._:*?-]*")
_IPV4 = re.compile(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}")
# A comma or a space inside brackets belongs to the range.
_TERM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?:/([1-9][0-9]{0,17}))?)?")


def check_host_name(name: str) -> None:
    if len(name) > MAX_HOST_NAME_CHARS:
        raise invalid(f"the host name {quoted(name)} is longer than {MAX_HOST_NAME_CHARS} characters")
    if not _NAME.fullmatch(name) and not _is_ipv6(name):
        raise invalid(
            f"{quoted(name)} is not a host name: use an IP address, or letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit"
        )


def short_name(name: str) -> str:
    """The first label in lower case, or the whole of an address."""
    name = name.lower()
    return name if ":" in name or _IPV4.fullmatch(name) else name.partition(".")[0]


def natural_key(name: str) -> tuple[tuple[str | int, ...], str]:
    """Sorts node2 before node10."""
    parts = re.split(r"([0-9]{1,18})", name.lower())
    return tuple(int(part) if place % 2 else part for place, part in enumerate(parts)), name


def fold_names(names: Iterable[str]) -> str:
    """`node[1-3]` for node1, node2 and node3. A `Selector` reads it back."""
    distinct = sorted(set(names), key=natural_key)
    foldable = [name for name in distinct if _NAME.fullmatch(name) and not re.search("[0-9]{19}", name)]
    if len(foldable) < 2:
        return ",".join(distinct)
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    folded = NodeSet.fromlist(foldable, resolver=RESOLVER_NOGROUP)
    return ",".join([str(folded), *sorted(set(distinct).difference(foldable), key=natural_key)])


class Selector:
    """Hosts as people write them: `node[01-16], login*, @gpu`."""

    __slots__ = ("_name_set", "_pattern", "globs", "names", "text")

    def __init__(self, text: str, groups: Mapping[str, str]) -> None:
        if not _TERM.search(text):
            raise invalid("the list of hosts is empty")
        terms: dict[str, None] = {}
        _gather_terms(text, groups, (), set(), terms)
        if sum(map(_count, terms)) > MAX_HOSTS:
            raise invalid(f"{quoted(text)} names more than {MAX_HOSTS:,} hosts")
        spelled = dict.fromkeys(word for term in terms for word in _expand(term))
        globs = dict.fromkeys(word for word in spelled if "*" in word or "?" in word)
        self.text = text
        self.names: tuple[str, ...] = tuple(word for word in spelled if word not in globs)
        self.globs: tuple[str, ...] = tuple(globs)
        for name in self.names:
            check_host_name(name)
        self._name_set = frozenset(self.names)
        self._pattern = _compile_globs(self.globs) if self.globs else None

    def matches(self, aliases: Iterable[str]) -> bool:
        """Whether it picks the host that goes by these lower-case names."""
        pattern = self._pattern
        return any(alias in self._name_set or (pattern and pattern.match(alias)) for alias in aliases)

    def __repr__(self) -> str:
        return f"Selector({self.text!r})"


def _is_ipv6(name: str) -> bool:
    if ":" not in name or "%" in name:
        return False
    import ipaddress

    try:
        ipaddress.IPv6Address(name)
    except ValueError:
        return False
    return True


def _gather_terms(
    text: str, groups: Mapping[str, str], within: tuple[str, ...], seen: set[str], terms: dict[str, None]
) -> None:
    for term in _TERM.findall(text):
        if not term.startswith("@"):
            terms[term.lower()] = None
            continue
        group = term[1:]
        if group not in groups:
            raise invalid(f"there is no host group {quoted(group)}{nearest(group, groups)}")
        if group in within:
            raise invalid(f"a host group contains itself: @{' > @'.join([*within, group])}")
        if len(within) >= MAX_GROUP_DEPTH:
            raise invalid(f"host groups are nested more than {MAX_GROUP_DEPTH} deep")
        if group not in seen:
            seen.add(group)
            _gather_terms(groups[group], groups, (*within, group), seen, terms)


def _ranges(brackets: str) -> list[str]:
    return [re.sub(r"\s*-\s*", "-", piece.strip()[:100]) for piece in brackets.split(",")]


def _bad_range(term: str) -> Refusal:
    return invalid(f"{quoted(term)} is not a range of hosts; write it like node[1-4,7] or node[01-16]")


def _count(term: str) -> int:
    """How many names a term spells out, found without spelling them."""
    if "[" not in term and "]" not in term:
        return 1
    outline = _BRACKETS.sub("0", term)
    if "[" in outline or "]" in outline or len(outline) > MAX_HOST_NAME_CHARS:
        raise _bad_range(term)
    total = 1
    for brackets in _BRACKETS.findall(term):
        count = 0
        for piece in _ranges(brackets):
            match = _RANGE.fullmatch(piece)
            if not match or int(match[2] or match[1]) < int(match[1]):
                raise _bad_range(term)
            count += (int(match[2] or match[1]) - int(match[1])) // int(match[3] or 1) + 1
        total *= count
    return total


def _expand(term: str) -> list[str]:
    if "[" not in term:
        return [term]
    from ClusterShell.NodeSet import RangeSet, RangeSetParseError

    # Range by range, since a whole NodeSet sorts its names and an allocation follows the written order.
    words = [""]
    for place, part in enumerate(_BRACKETS.split(term)):
        try:
            endings = [end for piece in _ranges(part) for end in RangeSet(piece)] if place % 2 else [part]
        except RangeSetParseError:
            raise _bad_range(term) from None
        words = [word + ending for word in words for ending in endings]
    return words


def _compile_globs(globs: tuple[str, ...]) -> re.Pattern[str]:
    import fnmatch

    if len(globs) > 1000:
        raise invalid("a list of hosts may hold at most 1,000 patterns with * or ?")
    for glob in globs:
        if len(glob) > MAX_HOST_NAME_CHARS or not _GLOB.fullmatch(glob):
            raise invalid(f"{quoted(glob)} is not a pattern for host names; write it like node* or gpu??")
    return re.compile("|".join(map(fnmatch.translate, globs)))
