"""rmgr notices and rmgr notices test."""

from __future__ import annotations

from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser
from rmgr.frontend.output import local_time, say, show_json, show_table


def run(argv: list[str]) -> int:
    return _test(argv) if argv[1:2] == ["test"] else _list(argv)


def _list(argv: list[str]) -> int:
    parser = Parser(
        "notices",
        "Show where notices go, how many wait, and why the last try failed. A user sees their own mail.\n"
        "SENT and DROPPED count since the master began to lead.",
        "rmgr notices",
    )
    parser.json_switch()
    arguments = parser.read(argv)
    destinations = list(Connection().items("/v1/notices"))
    if arguments.json:
        show_json(destinations)
    elif destinations:
        rows = (
            (
                each["name"],
                ",".join(each["on"]) or "--notify",
                *(each[key] for key in ("waiting", "sent", "dropped")),
                each["sent_at"] and local_time(each["sent_at"]),
                each["error"],
            )
            for each in destinations
        )
        show_table(("TO", "ON", "WAITING", "SENT", "DROPPED", "LAST_SENT", "ERROR"), rows)
    else:
        say("no notice waits, and none has been sent since the master began to lead")
    return 0


def _test(argv: list[str]) -> int:
    parser = Parser(
        "notices test",
        "Send a trial notice to each destination of [[notify]], and to your own address. Exit with 1 if any fails.",
        "rmgr notices test --user ada",
    )
    parser.value("-u", "--user", metavar="USER", help="only mail this user")
    parser.json_switch()
    arguments = parser.read(argv)
    trials = Connection().post("/v1/notices/test", {"user": arguments.user})["items"]
    if arguments.json:
        show_json(trials)
    else:
        for trial in trials:
            say(f"{trial['name']}: {'failed: ' + trial['error'] if trial['error'] else 'sent'}")
    return int(any(trial["error"] for trial in trials))
