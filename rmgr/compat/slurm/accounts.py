"""sacctmgr and sshare, which say what projects a user is in."""

from __future__ import annotations

import os

from rmgr.compat.invocation import Invocation
from rmgr.compat.slurm import readers
from rmgr.compat.slurm.getopt import LongOptions
from rmgr.compat.slurm.tables import Table
from rmgr.model.errors import invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.compat.slurm.tables import Fields

_OF_TABLES = "noheader|n parsable|p parsable2|P"
_SACCTMGR = LongOptions(f"{_OF_TABLES} associations|s immediate|i json? quiet|Q readonly|r verbose|v yaml?")
_SSHARE = LongOptions(
    f"{_OF_TABLES} accounts|A= all|a clusters|M= format|o= json? long|l users|u= Users|U yaml?"
)
# A row is a project, with a `user` and the `cluster`.
_ASSOCIATIONS: Fields = {
    "Account": (10, lambda row: row["name"]),
    "Cluster": (10, lambda row: row["cluster"]),
    "Descr": (20, lambda row: row["description"]),
    "Partition": (10, lambda _: ""),
    "QOS": (20, lambda _: "normal"),
    "Share": (9, lambda row: f"{row['share']:g}"),
    "User": (10, lambda row: row["user"]),
}
_SHARES: Fields = {
    "Account": (-20, lambda row: row["name"]),
    "Cluster": (10, lambda row: row["cluster"]),
    "User": (10, lambda row: row["user"]),
    "RawShares": (10, lambda row: f"{row['share']:g}"),
    "NormShares": (11, lambda row: f"{row['of_shares']:.6f}"),
    "RawUsage": (11, lambda row: round(row["recent_slot_seconds"])),
    "EffectvUsage": (13, lambda row: f"{row['of_usage']:.6f}"),
}
_ENTITIES = {
    "users": "User,Account",
    "associations": "Cluster,Account,User,Share",
    "accounts": "Account,Descr",
}


def _groups_of(user: str) -> set[str]:
    import grp
    import pwd

    try:
        numbers = os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    except KeyError:
        return set()
    names = set()
    for number in numbers:
        try:
            names.add(f"%{grp.getgrgid(number).gr_name}")
        except KeyError:
            continue
    return names


def _rows(call: Invocation, users: list[str] | None, accounts: str | None) -> list[Json]:
    """Each project for each of those users who is in it. With None, for each entry of its `members`."""
    projects = list(call.connection.items("/v1/projects"))
    cluster = call.connection.get("/v1/cluster")["name"]
    shares, usage = (
        sum(project[key] for project in projects) or 1 for key in ("share", "recent_slot_seconds")
    )
    entries = {user: {user, "*", *_groups_of(user)} if user else None for user in users or ()}
    return [
        project
        | {"user": user, "cluster": cluster}
        | {"of_shares": project["share"] / shares, "of_usage": project["recent_slot_seconds"] / usage}
        for project in projects
        if not accounts or project["name"] in accounts.split(",")
        for user in (project["members"] if users is None else users)
        if (own := entries.get(user)) is None or not own.isdisjoint(project["members"])
    ]


def sacctmgr(call: Invocation) -> int:
    given, words = _SACCTMGR.read(call.words, anywhere=True)
    action, typed, *rest = [*words, "", ""]
    entity = next((name for name in _ENTITIES if len(typed) > 1 and name.startswith(typed.lower())), None)
    if action.lower() not in ("list", "show") or entity is None:
        raise invalid(
            "only list user, list account and list associations are supported; accounts are rmgr's projects"
        )
    own = "account" if entity == "accounts" else "user"
    wanted = {}
    for key, equals, value in (
        word.partition("=") for word in rest if word.lower() not in ("", "where", "withassoc")
    ):
        name = key.lower().removesuffix("s") if equals else "name"
        if name not in ("name", "user", "account", "format"):
            raise invalid(f"Unknown condition: {key}={value}")
        wanted[own if name == "name" else name] = value if equals else key
    table = Table(_ASSOCIATIONS, wanted.get("format", _ENTITIES[entity]), dict(given))
    users = wanted["user"].split(",") if "user" in wanted else [""] if entity == "accounts" else None

    def show() -> int:
        readers.check_common(call, dict(given))
        table.show(_rows(call, users, wanted.get("account")))
        return 0

    return readers.answering(show, "sacctmgr: error")


def sshare(call: Invocation) -> int:
    given, words = _SSHARE.read(call.words, anywhere=True)
    readers.refuse_operands(words)
    options = dict(given)
    table = Table(
        _SHARES, options.get("format", "Account,User,RawShares,NormShares,RawUsage,EffectvUsage"), options
    )

    def show() -> int:
        readers.check_common(call, options)
        users = (
            None if "all" in options else options["users"].split(",") if "users" in options else [call.user]
        )
        rows = _rows(call, users, options.get("accounts"))
        whole = [] if "Users" in options else _rows(call, [""], options.get("accounts"))
        table.show(sorted([*whole, *rows], key=lambda row: row["name"]))
        return 0

    return readers.answering(show, "sshare: error")
