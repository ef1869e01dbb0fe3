"""Command lines as GNU's getopt_long reads them. Python's own module has no optional values, and is slow to import."""

from __future__ import annotations

from rmgr.compat.slurm import Failure
from rmgr.model.errors import check_typography

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.compat.options import Given


class LongOptions:
    def __init__(self, options: str, exit_status: int = 1) -> None:
        """Options are separated by spaces, and their spellings by `|`, as in `jobs|job|j=`.

        The first spelling is the option's name, and one of a single letter is short. `=` follows an option that
        takes a value, and `?` one whose value is optional and must touch it. A mistake exits with `exit_status`.
        """
        self._exit_status = exit_status
        self._short: dict[str, tuple[str, str]] = {}
        self._long: dict[str, tuple[str, str]] = {}
        for option in options.split():
            spellings = option.rstrip("=?").split("|")
            for spelling in spellings:
                table = self._short if len(spelling) == 1 else self._long
                table[spelling] = spellings[0], option[-1] if option[-1] in "=?" else ""

    def read(self, words: list[str], anywhere: bool = False) -> tuple[Given, list[str]]:
        """Each option's name and value, and the other words. Options end at the first of those, unless `anywhere`."""
        given: Given = []
        others: list[str] = []
        rest = words[::-1]
        while rest:
            word = rest.pop()
            if word == "--":
                break
            if word.startswith("--"):
                given.append(self._long_option(word, rest))
            elif word.startswith("-") and len(word) > 1:
                given += self._short_options(word, rest)
            else:
                check_typography([word])
                others.append(word)
                if not anywhere:
                    break
        return given, [*others, *reversed(rest)]

    def _long_option(self, word: str, rest: list[str]) -> tuple[str, str]:
        written, equals, value = word[2:].partition("=")
        matches = {it for spelling, it in self._long.items() if written and spelling.startswith(written)}
        if written in self._long:
            matches = {self._long[written]}
        if not matches:
            raise self._mistake(f"unrecognized option '{word}'")
        if len(matches) > 1:
            names = " ".join(f"'--{name}'" for name, _ in sorted(matches))
            raise self._mistake(f"option '{word}' is ambiguous; possibilities: {names}")
        [(name, takes)] = matches
        if equals and not takes:
            raise self._mistake(f"option '--{name}' doesn't allow an argument")
        if takes == "=" and not equals:
            if not rest:
                raise self._mistake(f"option '--{name}' requires an argument")
            value = rest.pop()
        return name, value

    def _short_options(self, word: str, rest: list[str]) -> Given:
        found: Given = []
        for at, letter in enumerate(word[1:], 2):
            if letter not in self._short:
                raise self._mistake(f"invalid option -- '{letter}'")
            name, takes = self._short[letter]
            if takes == "=" and not word[at:]:
                if not rest:
                    raise self._mistake(f"option requires an argument -- '{letter}'")
                return [*found, (name, rest.pop())]
            if takes:
                return [*found, (name, word[at:])]
            found.append((name, ""))
        return found

    def _mistake(self, text: str) -> Failure:
        return Failure(text, self._exit_status)
