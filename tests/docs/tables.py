"""The manual's generated tables. `scripts/docs` writes them, and `test_tables.py` checks that they are current.

A table stands between `<!-- generated: KIND ARGUMENT -->` and `<!-- end -->`. All of it comes from the code,
except a column named Meaning. That is written in the page, and is kept for as long as its row is.
"""

import argparse
import importlib
import json
import re
from collections import defaultdict
from functools import cache
from unittest import mock

import msgspec

from rmgr.api.app import ROUTES
from rmgr.api.openapi import describe
from rmgr.core.state.transitions import TRANSITIONS
from rmgr.main import COMMANDS, GROUPS
from rmgr.model import config
from rmgr.model.indices import BUILT_IN_INDICES
from rmgr.system.sockets import personal_dir
from tests.e2e.lab import ROOT

BLOCK = re.compile(r"<!-- generated: (\w+) ?(\w*) -->\n(.*?)<!-- end -->", re.DOTALL)
_UNITS = {
    "duration": {"d": 86400, "h": 3600, "m": 60, "s": 1},
    "size": {"G": 2**30, "M": 2**20, "K": 2**10, "B": 1},
}


def table(head, rows):
    def line(cells):
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |\n"

    return line(head) + "|---" * len(head) + "|\n" + "".join(map(line, rows))


def rows_of(text):
    """The cells of a table's rows, without its head."""
    return [
        [cell.strip().replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in text.splitlines()[2:]
    ]


def with_meanings(head, rows, old):
    written = {row[0]: row[-1] for row in rows_of(old)}
    return table(
        [*head, "Meaning"],
        [[*row, written.get(row[0], "")] for row in rows],
    )


# Commands.


class _Built(BaseException):
    """Carries a command's parser out of the command, before that has done anything."""


def parser_of(start):
    def stop(parser, *_):
        raise _Built(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            start()
        except _Built as built:
            return built.args[0]
    raise AssertionError("the command read no arguments")


def option_rows(parser):
    formatter = argparse.HelpFormatter("")
    for action in parser._actions:
        if action.help == argparse.SUPPRESS or action.dest == "help":
            continue
        if not action.option_strings:
            spelling = formatter._format_args(action, action.dest.upper())
        else:
            value = "" if action.nargs == 0 else " " + formatter._format_args(action, action.dest.upper())
            spelling = ", ".join(action.option_strings) + value
        yield f"`{spelling}`", formatter._expand_help(action) if action.help else ""


def command_section(name, parser, shared_with=None):
    """Options that are the same as those of `shared_with`, a command and its rows, are only named."""
    rows, text = list(option_rows(parser)), f"### {name}\n\n{parser.description.strip()}\n\n"
    if example := (parser.epilog or "").partition("example:")[2].strip():
        text += "".join(f"    {line.strip()}\n" for line in example.splitlines()) + "\n"
    if shared_with and set(shared_with[1]) - {row for row in shared_with[1] if "--json" in row[0]} <= set(
        rows
    ):
        text += f"It takes the options of [`{shared_with[0]}`](#{shared_with[0].replace(' ', '-')}), and these:\n\n"
        rows = [row for row in rows if row not in shared_with[1]]
    # A default may name the home directory.
    rows = [(flags, help.replace(personal_dir(), "~/.local/state/rmgr")) for flags, help in rows]
    return text + (table(["Argument", "Description"], rows) + "\n" if rows else "")


def commands(_argument, _old):
    def parser_for(name):
        return parser_of(lambda: importlib.import_module(COMMANDS[name][0]).run(name.split()))

    submit, text = ("rmgr submit", list(option_rows(parser_for("submit")))), ""
    for heading, group in GROUPS.items():
        text += f"## {heading}\n\n"
        for name in group:
            text += command_section(f"rmgr {name}", parser_for(name), submit if name == "run" else None)
    agent = parser_of(importlib.import_module("rmgr_agent.main").main)
    return f"{text}## The agent\n\n{command_section('rmgr-agent', agent)}"


# The configuration.


def toml_default(field):
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    if value is None:
        return "none"
    if isinstance(value, msgspec.Struct):
        value = {}
    if units := _UNITS.get(getattr(field.type, "extra", None) and field.type.extra.get("reads")):
        unit = next(
            (unit for unit, size in units.items() if value >= size and not value % size), [*units][-1]
        )
        value = f"{value / units[unit]:g}{unit}"
    return f"`{json.dumps(value)}`"


def keys(struct, old):
    fields = msgspec.inspect.type_info(getattr(config, struct)).fields
    return with_meanings(
        ["Key", "Default"], [[f"`{field.encode_name}`", toml_default(field)] for field in fields], old
    )


def indices(_argument, old):
    rows = [
        [f"`{index.name}`", index.unit, index.worse, "yes" if index.driven_by_jobs else "no"]
        for index in BUILT_IN_INDICES.values()
    ]
    return with_meanings(["Index", "Unit", "Worse when", "Driven by jobs"], rows, old)


# The HTTP API.


@cache
def openapi():
    return describe(ROUTES)


def type_name(schema):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return re.sub(r"^\w+?_(\w+)_$", r"listing of `\1`", name) if name.endswith("_") else f"`{name}`"
    if "anyOf" in schema:
        # An option with a title is a listing that `fields` has cut.
        return " or ".join(
            type_name(each) for each in schema["anyOf"] if each.get("type") != "null" and "title" not in each
        )
    if "enum" in schema:
        return " or ".join(f"`{value}`" for value in schema["enum"])
    if schema.get("type") == "array":
        return f"list of {type_name(schema['items'])}"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"map to {type_name(values)}"
    return schema.get("contentEncoding") or schema.get("format") or schema.get("type", "")


def fields(name, _old):
    schema = openapi()["components"]["schemas"][name]
    rows = [
        [
            f"`{field}`",
            type_name(own),
            "required" if field in schema["required"] else f"`{json.dumps(own.get('default'))}`",
            own["description"],
        ]
        for field, own in schema["properties"].items()
    ]
    return table(["Field", "Type", "Default", "Description"], rows)


def operations():
    for path, methods in openapi()["paths"].items():
        for method, operation in methods.items():
            yield f"`{method.upper()} {path}`", operation


def query_of(operation):
    return [each for each in operation.get("parameters", ()) if each.get("in") == "query"]


def routes(_argument, _old):
    rows = []
    for route, operation in operations():
        status, response = next(iter(operation["responses"].items()))
        [(media, content)] = response["content"].items()
        reply = type_name(content["schema"]) if media == "application/json" else f"`{media}`"
        body = operation.get("requestBody", {}).get("content", {}).get("application/json")
        rows.append(
            [
                route,
                f"{operation['summary']}. {operation.get('description', '')}",
                ", ".join(f"`{each['name']}`" for each in query_of(operation)),
                type_name(body["schema"]) if body else "",
                reply if status == "200" else f"{status}, {reply}",
            ]
        )
    return table(["Route", "Description", "Query", "Body", "Reply"], rows)


def parameters(_argument, _old):
    users = defaultdict(list)
    for route, operation in operations():
        for each in query_of(operation):
            default = each["schema"].get("default")
            shown = "required" if each["required"] else "" if default is None else f"`{json.dumps(default)}`"
            users[f"`{each['name']}`", shown, each["description"]].append(route)
    rows = [[*parameter, ", ".join(routes)] for parameter, routes in sorted(users.items())]
    return table(["Parameter", "Default", "Description", "Routes"], rows)


# Job states.


def states(_argument, _old):
    arrows = "".join(
        f"    {state} --> {target}: {event}\n"
        for state, row in TRANSITIONS.items()
        for event, target in row.items()
    )
    return f"```mermaid\nstateDiagram-v2\n    [*] --> {next(iter(TRANSITIONS))}\n{arrows}```\n"


KINDS = {kind.__name__: kind for kind in (commands, keys, indices, fields, routes, parameters, states)}


def regenerated(text):
    def block(match):
        kind, argument, old = match.groups()
        return match.string[match.start() : match.start(3)] + KINDS[kind](argument, old) + "<!-- end -->"

    return BLOCK.sub(block, text)


if __name__ == "__main__":
    for page in sorted((ROOT / "docs").rglob("*.md")):
        if (new := regenerated(old := page.read_text())) != old:
            page.write_text(new)
            print(f"wrote {page.relative_to(ROOT)}")
