"""The options that describe a job, on a command line or in a script's #RMGR lines."""

from __future__ import annotations

import argparse
import os

from rmgr.frontend.arguments import (
    Parser,
    audience,
    future_time,
    integer,
    job_ids,
    positive,
    positive_duration,
    quantity,
    slot_range,
    words_of,
)
from rmgr.frontend.draft import Draft
from rmgr.frontend.origin import utf8
from rmgr.frontend.paths import expand_directory, expand_file, expand_pattern
from rmgr.frontend.script import has_directives, read_directives
from rmgr.model.errors import check_typography, invalid, quoted
from rmgr.model.fields import Changeable, JobFields, fields_of
from rmgr.model.units import parse_signal, parse_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any, NoReturn

    from rmgr.model.fields import Field

    Options = dict[str, Any]

# Two ways to say one thing: either, on the command line, beats both in a script.
_ALTERNATIVES = (
    ("mem", "mem_per_slot"),
    ("mem", "mem_per_host"),
    ("mem_per_slot", "mem_per_host"),
    ("slots", "tasks"),
    ("hosts", "hostfile"),
)
_KEYED = ("env", "use")
# These add up, wherever they are given.
_REPEATABLE = (*_KEYED, "send", "keep")


def add_changeable_options(parser: Parser, renamed: Mapping[str, str] | None = None) -> None:
    """Adds the options that `modify` takes too. An option that is not given is absent from the result."""
    renamed = renamed or {}
    _add_fields(parser, (it for name, it in fields_of(Changeable).items() if name not in renamed))
    for name, flag in renamed.items():
        parser.value(flag, metavar="NAME", help=f"give it this {name}")
    parser.value("--after-ok", read=job_ids, action="extend", metavar="ID", help="only once this job is done")


def add_job_options(parser: Parser) -> None:
    add_changeable_options(parser)
    _add_fields(
        parser, (it for name, it in fields_of(JobFields).items() if name not in fields_of(Changeable))
    )
    parser.value(
        "--hostfile",
        read=expand_file,
        metavar="FILE",
        help="--hosts from a file: Open MPI's, or a name for each slot",
    )
    parser.switch("--no-inherit-env", help="leave out your environment")


def _add_fields(parser: Parser, fields: Iterable[Field]) -> None:
    parser.argument_default = argparse.SUPPRESS
    for field in fields:
        if field.help is None:
            continue
        flags = field.flags or (f"--{field.name.replace('_', '-')}",)
        named: Options = {"dest": field.name, "help": field.help.replace("%", "%%")}
        if field.annotation == "bool":
            parser.add_argument(*flags, action="store_true", **named)
        elif field.annotation == "bool | None":
            parser.add_argument(*flags, action=argparse.BooleanOptionalAction, **named)
        else:
            read, metavar, action = _KINDS[field.annotation.removeprefix("kinds.").removesuffix(" | None")]
            parser.value(*flags, read=read, metavar=field.metavar or metavar, action=action, **named)


def _memory_limit(text: str) -> int:
    return 0 if text.strip().lower() in ("none", "0") else parse_size(text)


def _warning(text: str) -> str:
    from rmgr.model.warning import parse_warning

    parse_warning(text)
    return text


def _glob(text: str) -> str:
    if not text:
        raise invalid("it is empty")
    return utf8(text, "the path")


def _path(text: str) -> str:
    return _glob(expand_file(text))


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _occasions(text: str) -> list[str]:
    return [
        word for word in words_of("start", "end", "fail", "suspend", "all", "none")(text) if word != "none"
    ]


def _resources(text: str) -> list[tuple[str, int]]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(name.strip() for name, _, _ in pairs):
        raise invalid(f"{quoted(text)} names no resource; write it like matlab=1")
    return [(name.strip(), quantity(count) if equals else 1) for name, equals, count in pairs]


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not (equals or name in os.environ):
        raise invalid(f"{quoted(text)} is neither NAME=VALUE nor a variable that is set")
    return name, value if equals else os.environ[name]


def _host_list(text: str) -> list[str]:
    from rmgr.model.hostfile import split_hosts

    return split_hosts(text)


# How an option's value is read and shown in the help, by its kind in `rmgr.model.kinds`.
_KINDS: dict[str, tuple[Callable[[str], object], str, str]] = {
    "Name": (str, "NAME", "store"),
    "Text": (str, "TEXT", "store"),
    "LongText": (str, "TEXT", "store"),
    "Directory": (expand_directory, "DIR", "store"),
    "FilePattern": (expand_pattern, "FILE", "store"),
    "Slots": (positive, "N", "store"),
    "SlotRange": (slot_range, "N|MIN-MAX", "store"),
    "HostRange": (slot_range, "N|MIN-MAX", "store"),
    "Audience": (audience, "script|tasks", "store"),
    "Bytes": (parse_size, "SIZE", "store"),
    "MemLimit": (_memory_limit, "SIZE|none", "store"),
    "Seconds": (positive_duration, "DURATION", "store"),
    "Instant": (future_time, "TIME", "store"),
    "Quantity": (quantity, "N", "store"),
    "Retries": (quantity, "N", "store"),
    "Priority": (integer, "N", "store"),
    "SignalNumber": (parse_signal, "SIGNAL", "store"),
    "SignalBefore": (_warning, "SIGNAL@DURATION", "store"),
    "Rows": (_path, "FILE", "store"),
    "Paths": (_path, "PATH", "append"),
    "Globs": (_glob, "GLOB", "append"),
    "HostOrder": (_names, "INDEX,...", "store"),
    "Occasions": (_occasions, "EVENTS", "store"),
    "Addresses": (_names, "LIST", "store"),
    "HostList": (_host_list, "LIST", "store"),
    "Resources": (_resources, "NAME=N", "extend"),
    "Variables": (_variable, "K=V", "append"),
}


def check_alternatives(parser: Parser, options: Options) -> None:
    for one, other in _ALTERNATIVES:
        if one in options and other in options:
            parser.error(f"give --{one.replace('_', '-')} or --{other.replace('_', '-')}, not both")


def overlay(under: Options, over: Options) -> Options:
    beaten = {name for pair in _ALTERNATIVES if not over.keys().isdisjoint(pair) for name in pair}
    merged = {name: value for name, value in under.items() if name not in beaten} | over
    return merged | {name: under[name] + over[name] for name in _REPEATABLE if name in under and name in over}


def draft_of(options: Options) -> Draft:
    """Returns a draft with the options' values. The caller handles those that are not fields of a request."""
    draft = Draft()
    for name, value in options.items():
        if name in fields_of(JobFields):
            setattr(draft, name, dict(value) if name in _KEYED else value)
    if "slots" in options:
        draft.slots, draft.max_slots = options["slots"]
    if "min_hosts" in options:
        draft.min_hosts, draft.max_hosts = options["min_hosts"]
    if terms := [f"done({each})" for each in options.get("after_ok", ())]:
        draft.depend = " && ".join([*terms, f"({draft.depend})"] if draft.depend else terms)
    return draft


class _DirectiveParser(Parser):
    def __init__(self) -> None:
        super().__init__("submit", "", "")
        add_job_options(self)

    def error(self, message: str) -> NoReturn:
        raise invalid(message)

    def print_help(self, file: object = None) -> None:
        self.error("--help is not a job's option")


def script_options(script: bytes, source: str) -> Options:
    """Returns the options in the #RMGR lines that stand before the script's first command."""
    if not has_directives(script, "#RMGR"):
        return {}
    parser = _DirectiveParser()
    options: Options = {}

    def read(text: str) -> None:
        words = _split(text.strip())
        check_typography(words)
        found = vars(parser.read_words(words))
        check_alternatives(parser, options | found)
        if "after_ok" in found:
            found["after_ok"] = options.get("after_ok", []) + found["after_ok"]
        # check_alternatives has made sure that no option here displaces another.
        options.update(overlay(options, found))

    read_directives(script, "#RMGR", read, source)
    return options


def _split(text: str) -> list[str]:
    """Returns the words as a shell reads them, unlike the dialects' `split_words`.

    A `#` before a word starts a comment.
    """
    import io
    import shlex

    # Text pasted from a web page has no-break spaces.
    text = text.replace("\xa0", " ")
    stream, words = io.StringIO(text), []
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        while not text[stream.tell() :].lstrip().startswith("#") and (word := lexer.get_token()) is not None:
            words.append(word)
    except ValueError as error:
        raise invalid(str(error).lower()) from None
    return words
