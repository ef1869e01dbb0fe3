"""Checks the names that filter a listing, and refuses one that the cluster has never had as misspelt."""

from __future__ import annotations

from rmgr.client.messages import path_of
from rmgr.model.errors import Refusal, nearest, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.transport import Connection


def check_names(
    connection: Connection,
    user: str | None = None,
    queue: str | None = None,
    host: str | None = None,
    project: str | None = None,
) -> None:
    """Refuses a user, queue, host or project that neither exists nor appears in the history of jobs.

    Call it when a listing came out empty.
    """
    for kind, name in (("queue", queue), ("host", host)):
        try:
            if name:
                connection.get(path_of(f"{kind}s", name))
        except Refusal as refusal:
            if refusal.code != "not_found" or not _has_history(connection, {kind: name}):
                raise
    if project:
        known = [each["name"] for each in connection.items("/v1/projects")]
        if project not in known and not _has_history(connection, {"project": project}):
            raise Refusal("not_found", f"there is no project {quoted(project)}{nearest(project, known)}")
    if user and not _may_exist(connection, user) and not _has_history(connection, {"user": user}):
        raise Refusal(
            "not_found", f"there is no user {quoted(user)} here, and the cluster has no job of theirs"
        )


def _may_exist(connection: Connection, user: str) -> bool:
    import pwd

    try:
        return bool(pwd.getpwnam(user))
    except KeyError:
        # A client that reaches its master by URL need not have the cluster's accounts.
        return connection.masters.endpoints[0].directory is None


def _has_history(connection: Connection, named: dict[str, str | None]) -> bool:
    return bool(
        connection.get("/v1/jobs", **named, all=True, limit=1)["items"]
        or connection.get("/v1/usage", **named, limit=1)["items"]
    )
