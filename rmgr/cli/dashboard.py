"""The link to the dashboard, and the browsers that are signed in."""

from __future__ import annotations

import sys

from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser
from rmgr.frontend.output import local_time, say, show_json, show_table, warn, write
from rmgr.model.errors import Refusal, invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace


def run(argv: list[str]) -> int:
    parser = Parser(
        "dashboard",
        "Print a link that signs you in to the dashboard. It is good once, for five minutes.",
        'xdg-open "$(rmgr dashboard)"',
    )
    parser.switch(
        "--sessions", help="list the browsers that are signed in: yours, or for an admin everyone's"
    )
    parser.value("--revoke", metavar="ID", help="sign out that session, or with `all` every one of yours")
    parser.value("--user", metavar="USER", help="with --sessions or --revoke all, this user's")
    parser.json_switch()
    arguments = parser.read(argv)
    if arguments.user and not (arguments.sessions or arguments.revoke == "all"):
        raise invalid("--user goes with --sessions or --revoke all")
    connection = Connection()
    if arguments.sessions or arguments.revoke is not None:
        return _sessions(connection, arguments)
    link = connection.post("/v1/dashboard/links")
    endpoint = connection.masters.endpoints[0]
    if endpoint.directory is None:
        # The address that works from here, which behind a tunnel or a proxy is not the master's own.
        link["url"] = f"{endpoint.name.rstrip('/')}/#{link['url'].partition('#')[2]}"
    if arguments.json:
        show_json(link)
        return 0
    write(link["url"])
    if sys.stderr.isatty():
        you = link["you"]
        warn(f"whoever opens it first, within five minutes, is signed in as {you['user']} ({you['role']})")
    return 0


def _sessions(connection: Connection, arguments: Namespace) -> int:
    if arguments.revoke in (None, "all"):
        you = connection.get("/v1/cluster")["you"]
        if arguments.user not in (None, you["user"]) and you["role"] != "admin":
            raise Refusal(
                "forbidden", f"{you['user']} may not see the sessions of others: that takes an admin"
            )
        user = arguments.user or (arguments.revoke and you["user"])
        found = [x for x in connection.items("/v1/dashboard/sessions") if not user or x["user"] == user]
    else:
        found = [{"id": arguments.revoke}]
    if arguments.revoke is not None:
        found = [connection.change("DELETE", path_of("dashboard", "sessions", x["id"])) for x in found]
    if arguments.json:
        show_json(found)
    elif arguments.revoke is not None:
        say("\n".join(f"session {x['id']} of {x['user']} is signed out" for x in found) or "No sessions.")
    else:
        rows = (
            (x["id"], x["user"], x["host"], *map(local_time, (x["created_at"], x["expires_at"])))
            for x in found
        )
        show_table(("ID", "USER", "HOST", "CREATED", "EXPIRES"), rows)
    return 0
