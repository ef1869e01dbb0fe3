"""What the things in a configuration may be called."""

from __future__ import annotations

import re

from rmgr.model.errors import invalid, quoted

_RESERVED_WORDS = ("and", "or", "not", "true", "false", "defined")
_CHARACTERS = "1 to 64 letters, digits, underscores, dots and dashes"


def check_name(name: str) -> None:
    """Of a group, queue, parallel environment, resource or mode."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
        raise invalid(f"{quoted(name)} cannot be a name: use {_CHARACTERS}, not starting with a dot or dash")


def check_expression_name(name: str) -> None:
    """Of an index, label or fact."""
    if not re.fullmatch(r"[A-Za-z_](?:[A-Za-z0-9_.-]{0,62}[A-Za-z0-9_])?", name):
        raise invalid(
            f"{quoted(name)} cannot be written in an expression: use {_CHARACTERS}, "
            "starting with a letter and not ending with a dot or dash"
        )
    if name.lower() in _RESERVED_WORDS:
        raise invalid(f"{name!r} is a word of the expression language")


def check_user(user: str) -> None:
    """An entry of a user list. Spaces may stand inside, as in the group `%domain users`."""
    if user.startswith("@"):
        raise invalid(f"{quoted(user)} is not a user; write a Unix group as {quoted('%' + user[1:])}")
    if not user.isprintable() or not re.fullmatch(r"%?[^\s%:,*-](?:[^:,*]{0,254}[^\s:,*])?", user):
        raise invalid(f"{quoted(user)} is not the name of one user or %group")
