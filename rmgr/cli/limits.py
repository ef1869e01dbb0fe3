"""rmgr limits and rmgr projects."""

from __future__ import annotations

from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser
from rmgr.frontend.filters import check_names
from rmgr.frontend.output import say, show_json, show_table
from rmgr.model.units import format_size, format_value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_UNITS = {"mem": "bytes", "time": "seconds"}


def run(argv: list[str]) -> int:
    return {"limits": _limits, "projects": _projects}[argv[0]](argv)


def _row(limit: Json) -> tuple[str, ...]:
    unit = _UNITS.get(limit["what"], "number")
    whose = f"{limit['scope']} {limit['name']}"
    return (
        f"{limit['user']} in {whose}" if limit["user"] else whose,
        limit["what"],
        format_value(limit["used"], unit),
        format_value(limit["limit"], unit),
        limit["setting"],
    )


def _limits(argv: list[str]) -> int:
    parser = Parser(
        "limits", "Show the limits on your jobs, and how much of each is in use.", "rmgr limits --user ada"
    )
    parser.value("-u", "--user", metavar="USER", help="on this user's jobs; all: on everyone's who has any")
    parser.value("--project", metavar="NAME", help="on this project's jobs")
    parser.json_switch()
    arguments = parser.read(argv)
    connection = Connection()
    user = "*" if arguments.user == "all" else arguments.user
    limits = list(connection.items("/v1/limits", user=user, project=arguments.project))
    if user != "*":
        check_names(connection, user)
    if arguments.json:
        show_json(limits)
    elif limits:
        show_table(("OF", "WHAT", "USED", "LIMIT", "SETTING"), map(_row, limits))
    else:
        say("no limit applies")
    return 0


def _projects(argv: list[str]) -> int:
    parser = Parser("projects", "List projects, with their shares and what their jobs hold.", "rmgr projects")
    parser.json_switch()
    arguments = parser.read(argv)
    projects = list(Connection().items("/v1/projects"))
    if arguments.json:
        show_json(projects)
        return 0
    rows = (
        (
            project["name"],
            f"{project['share']:g}",
            f"{project['recent_slot_seconds'] / 3600:.1f}",
            *(project[key] for key in ("pending", "running", "slots", "gpus")),
            format_size(project["mem"]) if project["mem"] else None,
            ",".join(project["members"]),
        )
        for project in projects
    )
    show_table(("PROJECT", "SHARE", "RECENT_H", "PEND", "RUN", "SLOTS", "GPUS", "MEM", "MEMBERS"), rows)
    return 0
