"""Lists of users, in which % marks a Unix group."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from rmgr.model.errors import invalid, quoted


def is_listed(user: str | None, groups: Collection[str], entries: Iterable[str]) -> bool:
    return any(entry[1:] in groups if entry.startswith("%") else entry == user for entry in entries)


def check_user_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.@\\$-]{0,254}", name):
        raise invalid(f"{quoted(name)} is not a user name")
