"""Sending a request to one of the queues that it names, since a job here has only one."""

from __future__ import annotations

import os

from rmgr.client.messages import path_of
from rmgr.compat.listing import has_reason
from rmgr.frontend.output import show_warnings, warn_if_it_never_fits
from rmgr.model.errors import Refusal, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection
    from rmgr.compat.invocation import Invocation
    from rmgr.frontend.draft import Draft


def send(call: Invocation, draft: Draft, wanted: list[str]) -> Json:
    """To the first queue that takes it and has hosts that could hold it. With none wanted, to the default."""
    queues: list[str | None] = [*wanted] or [None]
    if len(wanted) > 1 or set("".join(wanted)) & set("*?["):
        queues = [*matching_queues(call.connection, wanted)]
    job, refusals = None, []
    for queue in queues:
        try:
            if job is None:
                draft.queue = queue
                job = call.caller.submit(call.connection, draft)
            elif has_reason(job, "never_fits"):
                job = call.connection.change("PATCH", path_of("jobs", job["id"]), {"queue": queue})
        except Refusal as refusal:
            if job is None and refusal.status >= 500:
                raise
            refusals.append(refusal)
    if job is None:
        raise Refusal(refusals[0].code, "; ".join(dict.fromkeys(each.message for each in refusals)))
    # Tools must get the reply alone.
    if os.isatty(1):
        warn_if_it_never_fits(job)
    if job.get("warnings") and (os.isatty(2) or not _errors_join_output()):
        show_warnings(job)
    return job


def _errors_join_output() -> bool:
    try:
        return os.path.sameopenfile(1, 2)
    except OSError:
        return True


def matching_queues(connection: Connection, wanted: list[str]) -> list[str]:
    """In the order given. Of a wildcard's queues, the default one comes first. Paused ones come last."""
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
    return list(dict.fromkeys(queue["name"] for queue in sorted(found, key=lambda queue: queue["paused"])))
