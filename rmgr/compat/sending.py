"""Sending a dialect's request, and passing on what the master says of it."""

from __future__ import annotations

import os

from rmgr.frontend.output import show_warnings, warn_if_it_never_fits
from rmgr.model.errors import Refusal, quoted
from rmgr.model.limits import MAX_CHOICES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection
    from rmgr.compat.invocation import Invocation
    from rmgr.frontend.draft import Draft


def send(call: Invocation, draft: Draft, wanted: list[str]) -> Json:
    warn_of(job := submit(call, draft, wanted))
    return job


def submit(call: Invocation, draft: Draft, wanted: list[str]) -> Json:
    """To the queues of those names or wildcards. With none wanted, to the default."""
    if set("".join(wanted)) & set("*?["):
        wanted = matching_queues(call.connection, wanted)[:MAX_CHOICES]
    draft.queue = ",".join(wanted) if wanted else None
    return call.caller.submit(call.connection, draft)


def warn_of(job: Json) -> None:
    # Tools must get the reply alone.
    if os.isatty(1):
        warn_if_it_never_fits(job)
    if job.get("warnings") and (os.isatty(2) or not _errors_join_output()):
        show_warnings(job)


def _errors_join_output() -> bool:
    try:
        return os.path.sameopenfile(1, 2)
    except OSError:
        return True


def matching_queues(connection: Connection, wanted: list[str]) -> list[str]:
    """In the order given. Of a wildcard's queues, the default one comes first."""
    from fnmatch import fnmatchcase

    default = connection.get("/v1/cluster")["default_queue"]
    ranked = sorted(connection.items("/v1/queues"), key=lambda q: (q["name"] != default, -q["priority"]))
    found = []
    for name in wanted:
        matches = [queue for queue in ranked if fnmatchcase(queue["name"], name)]
        if not matches:
            known = ", ".join(queue["name"] for queue in ranked)
            raise Refusal("not_found", f"no queue matches {quoted(name)}; there are {known}")
        found += matches
    return list(dict.fromkeys(queue["name"] for queue in found))
