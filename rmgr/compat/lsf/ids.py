"""How LSF's commands name jobs and hosts."""

from __future__ import annotations

import re

from rmgr.compat.listing import check_users, element_ids, search
from rmgr.model.errors import Refusal, invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection
    from rmgr.compat.invocation import Invocation


def read_ids(words: list[str]) -> list[str]:
    ids = []
    for word in words:
        match = re.fullmatch(r"([0-9]{1,18})(?:\[([-0-9,:]+)\])?", word.strip())
        if not match:
            raise invalid(f"{quoted(word)}: Illegal job ID")
        ids += element_ids(str(int(match[1])), match[2])
    return ids


def shown_id(job_id: str) -> str:
    number, _, index = job_id.partition(".")
    return f"{number}[{index}]" if index else number


def host_selector(connection: Connection, name: str) -> str:
    """LSF writes a group like a host."""
    try:
        connection.get("/v1/hosts", hosts=f"@{name}", limit=1, fields="name")
    except Refusal as refusal:
        if refusal.status == 503:
            raise
        return name
    return f"@{name}"


def matching_jobs(
    call: Invocation, options: dict[str, str], finished_too: bool, since: str | None = None
) -> list[Json]:
    """The jobs and whole arrays that -u, -q and -J select."""
    user = options.get("-u") or call.user
    if "-q" in options:
        from rmgr.client.messages import path_of

        call.connection.get(path_of("queues", options["-q"]))
    if options.get("-J") == "":
        raise invalid("-J: the name is empty")
    users = [None if user == "all" else user]
    # A job that is asked for by name is found however long ago it ended.
    period = {"all": finished_too, "since": since if finished_too and "-J" not in options else None}
    jobs = search(call.connection, users, options.get("-J"), queue=options.get("-q"), **period)
    if not jobs:
        check_users(call, users)
    return jobs


def on_hosts(call: Invocation, jobs: list[Json], name: str) -> list[Json]:
    selector = host_selector(call.connection, name)
    names = {host["name"] for host in call.connection.items("/v1/hosts", hosts=selector, fields="name")}
    return [job for job in jobs if any(host["name"] in names for host in job["hosts"])]
