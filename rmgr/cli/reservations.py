"""rmgr reserve, rmgr reservations and rmgr unreserve."""

from __future__ import annotations

import grp
import pwd
from datetime import datetime

from rmgr.cli.hosts import HOSTS_HELP
from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser, future_time, positive_duration, time_after
from rmgr.frontend.output import local_time, say, show_json, show_table, warn, with_local_times
from rmgr.model.errors import Refusal, quoted
from rmgr.model.hostnames import fold_names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_JOBS_NAMED = 5


def run(argv: list[str]) -> int:
    return {"reserve": _reserve, "reservations": _list, "unreserve": _unreserve}[argv[0]](argv)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _purpose(reservation: Json) -> str:
    names = [*reservation["users"], *(f"project {name}" for name in reservation["projects"])]
    return ", ".join(names) or "maintenance"


def _with_zone(instant: str) -> str:
    """The zone shows where daylight saving time changes within the span."""
    return datetime.fromisoformat(instant).astimezone().strftime("%a %Y-%m-%d %H:%M %Z")


def _reserve(argv: list[str]) -> int:
    parser = Parser(
        "reserve",
        "Set whole hosts aside for a span of time. Until it begins, a job starts there only if its --time\n"
        "ends it by then, or if it is rerunnable and can be moved.",
        "rmgr reserve @gpu --name drivers --from 'tuesday 08:00' --for 4h --maintenance",
    )
    parser.value("hosts", nargs="+", metavar="HOSTS", help=HOSTS_HELP)
    parser.value("--name", required=True, metavar="NAME", help="what jobs give to --reservation")
    parser.value(
        "--from",
        dest="begins_at",
        read=future_time,
        metavar="TIME",
        help="like 19:00 or 'tue 8:00'; default: now",
    )
    parser.value(
        "--for", dest="seconds", read=positive_duration, metavar="DURATION", help="how long it lasts"
    )
    parser.value("--until", metavar="TIME", help="in place of --for")
    parser.value("--users", read=_names, action="extend", metavar="LIST", help="for these users or %%groups")
    parser.value(
        "--projects", read=_names, action="extend", metavar="LIST", help="for the jobs of these projects"
    )
    parser.switch("--maintenance", help="for nobody's jobs")
    parser.value("--reason", metavar="TEXT", help="shown to those who wait")
    parser.json_switch()
    arguments = parser.read(argv)
    if (arguments.seconds is None) == (arguments.until is None):
        parser.error("give one of --for and --until")
    if arguments.maintenance == bool(arguments.users or arguments.projects):
        parser.error("give --users or --projects, or else --maintenance")
    for who in arguments.users or ():
        _warn_if_unknown(who)
    given = ("name", "begins_at", "seconds", "users", "projects", "maintenance", "reason")
    body = {name: value for name in given if (value := getattr(arguments, name)) is not None}
    try:
        if arguments.until:
            body["ends_at"] = time_after(arguments.until, arguments.begins_at)
        made = Connection().post("/v1/reservations", body | {"hosts": ",".join(arguments.hosts)})
    except Refusal as refusal:
        raise Refusal(refusal.code, with_local_times(refusal.message)) from None
    if arguments.json:
        show_json(made)
        return 0
    say(f"reservation {made['name']} has {fold_names(made['hosts'])} for {_purpose(made)}")
    say(f"from {_with_zone(made['begins_at'])} until {_with_zone(made['ends_at'])}")
    if not made["active"]:
        say("until then, a job starts there only if its --time ends it in time, or if it is rerunnable")
    _show_in_the_way(made["in_the_way"])
    return 0


def _show_in_the_way(jobs: list[Json]) -> None:
    if not jobs:
        say("no job is in its way")
        return
    say("these jobs are in its way:")
    rows = (
        (
            job["id"],
            job["user"],
            job["name"],
            fold_names(job["hosts"]),
            f"is evicted at {local_time(job['moves_at'])}"
            if job["moves_at"]
            else "cannot be moved, and runs on",
        )
        for job in jobs
    )
    show_table(("ID", "USER", "NAME", "HOSTS", "FATE"), rows)


def _note(reservation: Json) -> str:
    notes = [reservation["reason"]] if reservation["reason"] else []
    if staying := [job["id"] for job in reservation["in_the_way"] if not job["moves_at"]]:
        more = f" and {len(staying) - _JOBS_NAMED} more" if len(staying) > _JOBS_NAMED else ""
        notes.append(f"in its way: job {', '.join(staying[:_JOBS_NAMED])}{more}")
    return "; ".join(notes)


def _list(argv: list[str]) -> int:
    parser = Parser("reservations", "List the reservations that have not ended.", "rmgr reservations")
    parser.json_switch()
    arguments = parser.read(argv)
    reservations = list(Connection().items("/v1/reservations"))
    if arguments.json:
        show_json(reservations)
        return 0
    rows = (
        (
            it["name"],
            "on" if it["active"] else "ahead",
            local_time(it["begins_at"]),
            local_time(it["ends_at"]),
            fold_names(it["hosts"]),
            _purpose(it),
            _note(it),
        )
        for it in reservations
    )
    show_table(("NAME", "STATE", "FROM", "UNTIL", "HOSTS", "FOR", "NOTE"), rows)
    return 0


def _unreserve(argv: list[str]) -> int:
    parser = Parser(
        "unreserve",
        "End a reservation, or call it off. Jobs that asked for it then wait like any other.",
        "rmgr unreserve drivers",
    )
    parser.value("name", metavar="NAME", help="the reservation")
    parser.json_switch()
    arguments = parser.read(argv)
    ended = Connection().change("DELETE", path_of("reservations", arguments.name), None)
    if arguments.json:
        show_json(ended)
    else:
        say(f"reservation {ended['name']} is {'over' if ended['active'] else 'called off'}")
    return 0


def _warn_if_unknown(who: str) -> None:
    kind, find = ("group", grp.getgrnam) if who.startswith("%") else ("user", pwd.getpwnam)
    try:
        find(who.removeprefix("%"))
    except (KeyError, ValueError):
        warn(f"there is no {kind} {quoted(who.removeprefix('%'))} on this machine")
