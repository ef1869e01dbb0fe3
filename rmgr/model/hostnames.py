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
    from collections.abc import Collection, Iterable, Mapping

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


def fold_in_order(names: Iterable[str]) -> str:
    """Like `fold_names`, but in the order given, and with brackets only at a name's end. MPICH reads no others."""
    groups: list[tuple[str, list[list[str]]]] = []
    for name in names:
        match = re.fullmatch(r"(.*[^0-9])([0-9]{1,9})", name) if short_name(name) == name.lower() else None
        if not match or ":" in name or _IPV4.fullmatch(name):
            groups.append((name, []))
        elif not (groups and groups[-1][0] == match[1] and (runs := groups[-1][1])):
            groups.append((match[1], [[match[2]]]))
        elif match[2] == f"{int(runs[-1][-1]) + 1:0{len(runs[-1][-1])}}":
            runs[-1][1:] = [match[2]]
        else:
            runs.append([match[2]])
    texts = ((stem, ",".join(map("-".join, runs))) for stem, runs in groups)
    return ",".join(
        stem + (numbers if numbers.isdigit() or not numbers else f"[{numbers}]") for stem, numbers in texts
    )


class Selector:
    """Hosts as people write them: `node[01-16], login*, @gpu, !node7`.

    What a `!` leaves out is left out of its own list, wherever it stands there. So a group's is not left out of a
    list that has the group. A list with nothing else leaves it out of all hosts.
    """

    __slots__ = ("_groups", "_name_set", "_pattern", "globs", "left_out", "names", "text")

    def __init__(self, text: str, groups: Mapping[str, str], _reading: _Reading | None = None) -> None:
        reading = _reading or _Reading(groups)
        written = _TERM.findall(text)
        if not written:
            raise invalid("the list of hosts is empty")
        unwanted = [term[1:] for term in written if term.startswith("!")]
        if any(not term or term.startswith("!") for term in unwanted):
            raise invalid(f"in {quoted(text)}, a ! must stand right before what it leaves out, like !ws5")
        self.text = text
        self.left_out = Selector(",".join(unwanted), groups, reading) if unwanted else None
        terms: dict[str | Selector, None] = {}
        reading.gather([term for term in written if not term.startswith("!")] or ["*"], set(), terms)
        # Those that leave hosts out themselves. The others are spelt out.
        self._groups = [term for term in terms if isinstance(term, Selector)]
        if sum(_count(term) if isinstance(term, str) else len(term.names) for term in terms) > MAX_HOSTS:
            raise invalid(f"{quoted(text)} names more than {MAX_HOSTS:,} hosts")
        words = {
            term: _expand(term) if isinstance(term, str) else [*term.names, *term.globs] for term in terms
        }
        own = dict.fromkeys(word for term in terms if isinstance(term, str) for word in words[term])
        self._name_set = frozenset(word for word in own if not _is_glob(word))
        for name in filter(self._name_set.__contains__, own):
            check_host_name(name)
        self._pattern = _compile_globs(own_globs) if (own_globs := tuple(filter(_is_glob, own))) else None
        # A host that it picks has one of the names, or fits one of the globs. Only `matches` says if it is picked.
        spelled = dict.fromkeys(word for some in words.values() for word in some)
        self.globs: tuple[str, ...] = tuple(filter(_is_glob, spelled))
        self.names: tuple[str, ...] = tuple(
            word for word in spelled if not _is_glob(word) and not self._leaves_out((word, short_name(word)))
        )

    def _leaves_out(self, aliases: Collection[str]) -> bool:
        return self.left_out is not None and self.left_out.matches(aliases)

    def matches(self, aliases: Collection[str]) -> bool:
        """Whether it picks the host that goes by these lower-case names."""
        pattern = self._pattern
        return (
            any(alias in self._name_set or (pattern and pattern.match(alias)) for alias in aliases)
            or any(group.matches(aliases) for group in self._groups)
        ) and not self._leaves_out(aliases)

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


def _is_glob(word: str) -> bool:
    return "*" in word or "?" in word


class _Reading:
    """The groups, while a list is read."""

    def __init__(self, groups: Mapping[str, str]) -> None:
        self._groups = {"all": "*", **groups}
        self._within: list[str] = []
        self._made: dict[str, Selector] = {}

    def gather(self, written: list[str], seen: set[str], terms: dict[str | Selector, None]) -> None:
        for term in written:
            if not term.startswith("@"):
                terms[term.lower()] = None
                continue
            group = term[1:]
            if group not in self._groups:
                raise invalid(f"there is no host group {quoted(group)}{nearest(group, self._groups)}")
            if group in self._within:
                raise invalid(f"a host group contains itself: @{' > @'.join([*self._within, group])}")
            if len(self._within) >= MAX_GROUP_DEPTH:
                raise invalid(f"host groups are nested more than {MAX_GROUP_DEPTH} deep")
            if group not in seen:
                seen.add(group)
                self._within.append(group)
                if "!" not in (text := self._groups[group]):
                    self.gather(_TERM.findall(text), seen, terms)
                else:
                    self._made[group] = self._made.get(group) or Selector(text, self._groups, self)
                    terms[self._made[group]] = None
                self._within.pop()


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
