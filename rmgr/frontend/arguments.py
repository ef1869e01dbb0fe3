"""The argument parser that every command uses, and the kinds of value that several take."""

from __future__ import annotations

import argparse
import re
import sys

from rmgr.frontend.output import printable, terminal_columns
from rmgr.model.errors import Refusal, check_quotes, check_typography, invalid, nearest, quoted
from rmgr.model.limits import OPEN_SLOTS
from rmgr.model.units import parse_duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, NoReturn

_FREE_TEXT = ("--name", "--reason")
# Other systems' names for options, each with rmgr's own. They are never treated as misspellings of another.
_OTHER_WORDS = {
    **dict.fromkeys(("--cpu", "--cpus", "--ncpus", "--cores"), "--slots"),
    "--ntasks": "--tasks",
    "--ntasks-per-node": "--tasks-per-host",
    "--nodes": "--host-count",
    **dict.fromkeys(("--user", "--users"), "--user"),
}


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, example: str, usage: str | None = None) -> None:
        super().__init__(
            prog=f"rmgr {command}",
            usage=usage and f"%(prog)s {usage}",
            description=description,
            epilog=f"example:\n  {example}",
            # Left to find the width itself, argparse imports shutil and three compression modules.
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 28, _help_width()),
            allow_abbrev=False,
        )
        self._command_words = len(command.split())
        self._line: Sequence[str] = ()

    def value(self, *flags: str, read: Callable[[str], object] = str, **details: Any) -> None:
        """Adds an argument that is converted by `read`. A Refusal from that becomes a usage error."""

        def convert(text: str) -> object:
            try:
                if flags[0].startswith("-"):
                    check_quotes(text, self._line, is_text=flags[-1] in _FREE_TEXT)
                return read(text)
            except Refusal as refusal:
                raise argparse.ArgumentTypeError(refusal.message) from None

        self.add_argument(*flags, type=convert, **details)

    def switch(self, *flags: str, help: str) -> None:
        self.add_argument(*flags, action="store_true", help=help)

    def json_switch(self) -> None:
        self.switch("--json", help="print the HTTP API's objects")

    def job_ids(self, nargs: str = "+") -> None:
        self.value("ids", nargs=nargs, metavar="ID", help="a job, an array, or an element like 41.7")

    def has_option(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parses a command line that starts with the command's name."""
        arguments = self.read_words(argv[self._command_words :])
        if hasattr(arguments, "ids"):
            # Only now, or the value of a misspelt option would be blamed for not being an id.
            try:
                arguments.ids = list(dict.fromkeys(each for text in arguments.ids for each in job_ids(text)))
            except Refusal as refusal:
                self.error(refusal.message)
        return arguments

    def read_words(self, words: Sequence[str]) -> argparse.Namespace:
        self._line = words
        arguments, rest = self.parse_known_args(words)
        try:
            # A pasted option is taken for a script, an id or a host, or is left over.
            named = (getattr(arguments, name, None) for name in ("ids", "hosts"))
            listed = [word for value in named if isinstance(value, list) for word in value]
            check_typography([*getattr(arguments, "words", ())[:1], *listed, *rest])
        except Refusal as refusal:
            self.error(refusal.message)
        for word in rest:
            if word.startswith("-") and word != "--":
                option = word.partition("=")[0]
                self.error(f"unknown option {quoted(option)}{self._hint(option)}")
        if rest:
            # Ids or hosts on both sides of an option; this slower way also refuses what is left over.
            arguments = self.parse_intermixed_args(words)
        return arguments

    def _hint(self, option: str) -> str:
        if meant := _OTHER_WORDS.get(option):
            return f"; did you mean {meant!r}?" if self.has_option(meant) else ""
        return nearest(option, self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        print(f"{self.prog}: {printable(message)}\nSee `{self.prog} --help`.", file=sys.stderr)
        raise SystemExit(2)


def _help_width() -> int:
    return min(terminal_columns() or 100, 110) - 2


def job_id(text: str) -> str:
    check_typography([text])
    if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})?", text.strip()):
        raise invalid(f"{quoted(text)} is not a job's id; write it like 41, or 41.7 for an array's element")
    return text.strip()


def job_ids(text: str) -> list[str]:
    return [job_id(part) for part in text.replace(",", " ").split() or [text]]


def integer(text: str, least: int | None = None) -> int:
    if re.fullmatch("[-+]?[0-9]{19,}", text.strip()):
        raise invalid(f"{quoted(text)} is too large: it may have 18 digits")
    if not re.fullmatch("[-+]?[0-9]{1,18}", text.strip()) or (least is not None and int(text) < least):
        raise invalid(f"{quoted(text)} is not a whole number{'' if least is None else f' from {least} up'}")
    return int(text)


def quantity(text: str) -> int:
    return integer(text, 0)


def positive(text: str) -> int:
    return integer(text, 1)


def positive_duration(text: str) -> float:
    if seconds := parse_duration(text):
        return seconds
    raise invalid("the duration must be more than 0")


def slot_range(text: str) -> tuple[int, int | None]:
    """Returns the minimum and the maximum of `4`, `4-8` or `4-`. A single number has no maximum."""
    match = re.fullmatch(r"([0-9]{1,7})(?:\s*(-)\s*([0-9]{1,7})?)?", text.strip())
    if not match or int(match[1]) == 0:
        raise invalid(f"{quoted(text)} is not a number or a range; write it like 4, 4-8 or 4-")
    least, most = int(match[1]), int(match[3] or OPEN_SLOTS) if match[2] else None
    if most is not None and most < least:
        raise invalid(f"the range {text} ends before it starts")
    return least, most


def audience(text: str) -> str:
    if text.lower() not in ("script", "tasks"):
        raise invalid(f"{quoted(text)} is neither script nor tasks")
    return text.lower()


def words_of(*known: str) -> Callable[[str], list[str]]:
    """Returns a function that reads a list of the `known` words, separated by commas."""

    def read(text: str) -> list[str]:
        words = [word.strip().lower() for word in text.split(",")]
        for word in words:
            if word not in known:
                raise invalid(f"{quoted(word)} is not one of {', '.join(known)}{nearest(word, known)}")
        return list(dict.fromkeys(words))

    return read


def future_time(text: str) -> str:
    """Returns `19:00` or `tue 19:00` (the next one), `2027-01-31 19:00` or `+2h` as an RFC 3339 time."""
    return time_after(text, None)


def time_after(text: str, instant: str | None) -> str:
    """Like `future_time`, but counted from that instant."""
    from rmgr.frontend.times import parse_time

    return parse_time(text.strip(), 1, instant)


def past_time(text: str) -> str:
    """Returns `09:00` (the last one), `2027-01-31` or `7d` (ago) as an RFC 3339 time."""
    from rmgr.frontend.times import parse_time

    return parse_time(text.strip(), -1)
