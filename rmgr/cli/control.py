"""The commands that change jobs: kill, suspend, resume, hold, release, start and modify."""

from __future__ import annotations

from rmgr.cli.jobs import each_job
from rmgr.cli.matching import add_filters, jobs_counted, take_filters, warn_of_no_match
from rmgr.cli.options import add_changeable_options, check_alternatives, draft_of
from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser, audience, quantity
from rmgr.frontend.output import counted, reasons_text, say, show_json, show_warnings, warn
from rmgr.model.units import parse_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from rmgr.client.messages import Json

_HOSTS_NAMED = 8
# The commands that take filters.
_DONE = {"kill": "killed", "hold": "held", "release": "released"}
# Command -> description, example.
_HELP = {
    "kill": ("End jobs: SIGTERM, then SIGKILL after the queue's kill_grace.", "rmgr kill 41 42.7"),
    "suspend": ("Suspend running jobs until `rmgr resume`.", "rmgr suspend 41"),
    "resume": ("Lift a suspend. A lock or the load may still keep a job suspended.", "rmgr resume 41"),
    "hold": ("Keep pending jobs from starting until `rmgr release`.", "rmgr hold 41"),
    "release": ("Let held jobs start.", "rmgr release 41"),
    "start": ("Start pending jobs now, past limits and thresholds. For admins.", "rmgr start 41 --urgent"),
    "modify": (
        "Change what jobs ask for. Once started, only --name, --time, --priority and --rerunnable.\n"
        "An empty --where or --depend removes it.",
        "rmgr modify 41 --time 4h --priority 10",
    ),
}


def run(argv: list[str]) -> int:
    command = argv[0]
    parser = Parser(command, *_HELP[command])
    if command in _DONE:
        add_filters(parser)
    else:
        parser.job_ids()
    parser.json_switch()
    _add_options(parser, command)
    body = vars(parser.read(argv))
    ids, as_json = body.pop("ids"), body.pop("json")
    matching = take_filters(parser, body, ids) if command in _DONE else None
    connection = Connection()
    if matching:
        return _on_matching(connection, command, body, matching, as_json)
    if command == "modify":
        if not body:
            parser.error("give an option to change")
        changes = changes_of(parser, body)
        answers = each_job(ids, lambda each: connection.change("PATCH", path_of("jobs", each), changes))
    else:
        answers = each_job(ids, lambda each: connection.post(path_of("jobs", each, command), body or None))
    jobs = []
    for job in answers:
        jobs.append(job)
        if body.keys() & {"notify", "mail_to"}:
            show_warnings(job)
        if not as_json:
            say(outcome(job, command, body))
    if as_json and jobs:
        show_json(jobs)
    return int(len(jobs) < len(ids))


def _on_matching(connection: Connection, command: str, body: Json, matching: Json, as_json: bool) -> int:
    result = connection.post(path_of("jobs", "-", command), {**body, "matching": matching})
    if as_json:
        show_json(result["items"])
    elif result["count"]:
        of_elements = command == "kill" and not body.get("signal") and matching.get("state")
        for job in result["items"]:
            if of_elements and job["counts"] and not job["finished"]:
                say(f"job {job['id']}: its {' and '.join(matching['state'])} elements are being ended")
            else:
                say(outcome(job, command, body))
        say(f"{jobs_counted(result['count'])} {'signalled' if body.get('signal') else _DONE[command]}")
    for refused in result["refused"]:
        warn(
            refused["detail"]
            if refused["id"] in refused["detail"]
            else f"job {refused['id']}: {refused['detail']}"
        )
    if not (result["count"] or result["refused"]):
        warn_of_no_match(connection, matching, command)
    return int(bool(result["refused"]) or not result["count"])


def _add_options(parser: Parser, command: str) -> None:
    if command == "kill":
        parser.value("-s", "--signal", read=parse_signal, help="only send this signal, like USR1")
        parser.value(
            "--to", read=audience, metavar="script|tasks", help="only to the script, or only to its tasks"
        )
    elif command == "start":
        parser.add_argument("--urgent", action="store_true", required=True, help="the system never stops it")
        parser.value("--host", help="start it on this host")
    elif command == "modify":
        add_changes(parser)


def add_changes(parser: Parser, renamed: Mapping[str, str] | None = None) -> None:
    add_changeable_options(parser, renamed)
    parser.value("--array-limit", read=quantity, metavar="N", help="the elements that may run at once")


def changes_of(parser: Parser, options: Json) -> Json:
    check_alternatives(parser, options)
    return draft_of(options).body() | {"array_limit": options.get("array_limit")}


def outcome(job: Json, command: str, body: Json) -> str:
    if body.get("signal") and not job["finished"]:
        return f"job {job['id']}: sent signal {body['signal']}"
    codes = {reason["code"] for reason in job["reasons"]}
    if command == "kill" and not job["finished"]:
        return f"job {job['id']} is being ended"
    if command == "suspend" and job["state"] in ("running", "unknown") and "suspending" not in codes:
        hosts = ", ".join(host["name"] for host in job["hosts"]) or "a host"
        return f"job {job['id']} is {job['state']}: suspend pending: {hosts} has not confirmed"
    details = counted(job["counts"]) if job["counts"] else reasons_text(job)
    hosts = "" if job["finished"] else ", ".join(host["name"] for host in job["hosts"][:_HOSTS_NAMED])
    where = f" on {hosts}" if hosts and job["state"] != "pending" else ""
    now = f"{job['state']}{where}" + (f": {details}" if details else "")
    if command == "modify":
        return f"job {job['id']} is changed ({', '.join(body).replace('_', '-')}), and is {now}"
    if command == "requeue":
        return f"job {job['id']} is requeued, and is {now}"
    if command == "release" and job["state"] != "pending":
        return f"job {job['id']} is not held, and is {now}"
    return f"job {job['id']} is {now}"
