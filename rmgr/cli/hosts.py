"""The commands that look at hosts: hosts, load, query and mode."""

from __future__ import annotations

import sys
import time

from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser, positive_duration, words_of
from rmgr.frontend.outage import ride_out_restarts
from rmgr.frontend.output import (
    say,
    show_json,
    show_table,
    table_lines,
    terminal_columns,
    wants_colour,
    warn,
    write,
)
from rmgr.model.errors import invalid, nearest, quoted
from rmgr.model.units import format_size, format_value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

    from rmgr.client.messages import Json

HOSTS_HELP = "names, ranges and groups, like node[01-16],@gpu"
_STATUSES = ("ok", "busy", "reserved", "closed", "locked", "unreach", "unavail")
# A narrow terminal shows these, then the site's own indices, then as many of the others as fit.
_FIRST_INDICES = ("r1m", "ut", "ut_other", "it", "ls", "mem")


def run(argv: list[str]) -> int:
    if argv[0] == "mode":
        return {"list": _list_modes, "revoke": _revoke_mode}[argv[1]](argv)
    return {"hosts": _hosts, "load": _load, "query": _query}[argv[0]](argv)


def _listing_parser(command: str, description: str, example: str) -> Parser:
    parser = Parser(command, description, example)
    parser.value("hosts", nargs="*", metavar="HOSTS", help=HOSTS_HELP)
    parser.value("--where", metavar="EXPR", help="only hosts where this holds")
    parser.value("--status", read=words_of(*_STATUSES), help=f"any of {', '.join(_STATUSES)}, with commas")
    parser.value("--sort", metavar="KEY", help="name, status or an index; --sort=-KEY reverses")
    parser.json_switch()
    return parser


def _listing(connection: Connection, path: str, arguments: Namespace) -> list[Json]:
    filters = {name: getattr(arguments, name) for name in ("where", "status", "sort")}
    return list(connection.items(path, hosts=arguments.hosts or None, **filters))


def _amount(value: float | None, unit: str) -> str | None:
    if value is None:
        return None
    if unit in ("number", "share"):
        return f"{value:.2f}".removesuffix(".00")
    return format_value(round(value), unit)


def _hosts(argv: list[str]) -> int:
    parser = _listing_parser(
        "hosts", "List hosts with their status and slots.", "rmgr hosts @gpu --where 'mem > 8G'"
    )
    arguments = parser.read(argv)
    hosts = _listing(Connection(), "/v1/hosts", arguments)
    if arguments.json:
        show_json(hosts)
        return 0
    header = ("HOST", "STATUS", "SLOTS", "GPUS", "r1m", "ut", "mem", "LABELS", "REASON")
    rows = [
        (
            host["name"],
            host["status"],
            "{used}/{total}".format(**host["slots"]),
            "{used}/{total}".format(**host["gpus"]) if host["gpus"]["total"] else None,
            _amount(host["load"].get("r1m"), "number"),
            _amount(host["load"].get("ut"), "share"),
            _amount(host["load"].get("mem"), "bytes"),
            ",".join(host["labels"]),
            "; ".join(reason["text"] for reason in host["reasons"]),
        )
        for host in hosts
    ]
    shown = [
        i for i, name in enumerate(header) if name not in ("GPUS", "LABELS") or any(row[i] for row in rows)
    ]
    show_table([header[i] for i in shown], ([row[i] for i in shown] for row in rows))
    if cards := [_card_row(host, card) for host in hosts for card in host.get("cards", ())]:
        write("")
        show_table(("HOST", "GPU", "MODEL", "MEM", "STATE"), cards)
    return 0


def _card_row(host: Json, card: Json) -> tuple[str | None, ...]:
    # A withheld GPU's words follow "GPU 0".
    states = (
        card["job"] and f"job {card['job']}",
        card["kept"] and "kept by an owner",
        card["withheld"] and card["withheld"].removeprefix("is "),
    )
    state = "; ".join(filter(None, states)) or "free"
    return host["name"], str(card["index"]), card["model"], _amount(card["mem"], "bytes"), state


def _load(argv: list[str]) -> int:
    parser = _listing_parser(
        "load",
        "Show the hosts' load. An unknown value is -, and a stale probe's ends in ?.",
        "rmgr load --watch --sort=-ut",
    )
    parser.value("--index", metavar="NAMES", help="only these indices, with commas")
    parser.switch("-w", "--watch", help="show it again every round, until Ctrl-C")
    parser.value("--interval", read=positive_duration, metavar="DURATION", help="with --watch, how often")
    arguments = parser.read(argv)
    connection = Connection()
    cluster = connection.get("/v1/cluster")
    if arguments.watch:
        ride_out_restarts(connection)
    while True:
        hosts = _listing(connection, "/v1/load", arguments)
        if arguments.json:
            show_json(hosts)
        else:
            lines = _load_table(hosts, cluster["indices"], arguments.index)
            if arguments.watch and sys.stdout.isatty():
                _redraw(lines)
            else:
                write("\n".join([*lines, ""] if arguments.watch else lines))
        if not arguments.watch:
            return 0
        sys.stdout.flush()
        time.sleep(arguments.interval or max(cluster["exchange_interval"], 0.5))


def _load_table(hosts: list[Json], indices: list[Json], chosen: str | None) -> list[str]:
    units = {index["name"]: index["unit"] for index in indices}
    if chosen:
        names = [name.strip() for name in chosen.split(",")]
        for name in names:
            if name not in units:
                raise invalid(f"{quoted(name)} is not an index{nearest(name, units)}")
    else:
        known = {name for host in hosts for name, value in host["load"].items() if value is not None}
        own = [index["name"] for index in indices if not index["built_in"]]
        names = list(dict.fromkeys([*_FIRST_INDICES, *own, *(name for name in units if name in known)]))

    def cell(host: Json, name: str) -> str:
        text = _amount(host["load"].get(name), units.get(name, "number"))
        return (text or "") + ("?" if name in host["stale"] else "")

    rows = [[host["name"], host["status"], *(cell(host, name) for name in names)] for host in hosts]
    header, columns = ["HOST", "STATUS", *names], terminal_columns()
    widths = [max(map(len, column)) + 2 for column in zip(header, *rows, strict=True)]
    count = len(header)
    while columns and not chosen and count > 3 and sum(widths[:count]) - 2 > columns:
        count -= 1
    lines = table_lines(header[:count], (row[:count] for row in rows), columns, wants_colour())
    return lines + ([f"({len(header) - count} more indices; see --index)"] if count < len(header) else [])


def _redraw(lines: list[str]) -> None:
    from shutil import get_terminal_size

    room = max(get_terminal_size().lines - 1, 3)
    if len(lines) > room:
        lines = [*lines[: room - 1], f"({len(lines) - room + 1} more lines)"]
    # Home, then each line over the old one, then clear the rest: no flicker.
    sys.stdout.write("\x1b[H" + "".join(f"{line}\x1b[K\n" for line in lines) + "\x1b[J")


def _query(argv: list[str]) -> int:
    parser = Parser("query", "Ask a host's agent for values now.", "rmgr query node1 ncpus physmem loadave")
    parser.value("host", metavar="HOST", help="one host's name")
    parser.value("names", nargs="+", metavar="NAME", help="an index, a fact, loadave, ideal_load or max_load")
    parser.json_switch()
    arguments = parser.read(argv)
    answers = list(Connection().items(path_of("hosts", arguments.host, "query"), names=arguments.names))
    if arguments.json:
        show_json(answers)
    else:
        show_table(("NAME", "VALUE"), ((x["name"], _answer_text(x)) for x in answers if not x["error"]))
    failures = [answer for answer in answers if answer["error"]]
    for answer in failures:
        warn(f"{answer['name']}: {answer['error']}")
    return int(bool(failures))


def _answer_text(answer: Json) -> str | None:
    from rmgr.model.indices import BUILT_IN_FACTS, BUILT_IN_INDICES

    name, value = answer["name"], answer["value"]
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, str):
        return value
    if BUILT_IN_FACTS.get(name) == "bytes":
        return format_size(value)
    return format_value(value, BUILT_IN_INDICES[name].unit if name in BUILT_IN_INDICES else "number")


def _list_modes(argv: list[str]) -> int:
    parser = Parser("mode list", "Show the state of each host's modes.", "rmgr mode list")
    parser.json_switch()
    arguments = parser.read(argv)
    modes = list(Connection().items("/v1/modes"))
    if arguments.json:
        show_json(modes)
    else:
        rows = ((x["host"], x["name"], x["state"], ",".join(x["jobs"]), x["error"]) for x in modes)
        show_table(("HOST", "MODE", "STATE", "JOBS", "ERROR"), rows)
    return 0


def _revoke_mode(argv: list[str]) -> int:
    parser = Parser("mode revoke", "Take a host out of a mode by force.", "rmgr mode revoke node1 hpm")
    parser.value("host", metavar="HOST", help="one host's name")
    parser.value("name", metavar="NAME", help="the mode")
    parser.json_switch()
    arguments = parser.read(argv)
    mode = Connection().post(path_of("hosts", arguments.host, "modes", arguments.name, "revoke"))
    if arguments.json:
        show_json(mode)
    else:
        say(f"mode {mode['name']} on {mode['host']} is {mode['state']}")
    if mode["error"]:
        warn(mode["error"])
    return int(bool(mode["error"]))
