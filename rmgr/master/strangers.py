"""Warns of the names in a configuration that are no user or group here, which are mostly misspelt."""

from __future__ import annotations

import contextlib
import grp
import threading

from rmgr.model.config import Config
from rmgr.model.configvalues import KeyPath, show_path
from rmgr.system.accounts import LookupFailed, look_up

# A directory service that hangs must not hold up a start or a reload for the sake of a warning.
_PATIENCE_SECONDS = 3.0


def unknown_names(config: Config) -> list[str]:
    named: list[tuple[KeyPath, str]] = [
        *((("cluster", "shares"), user) for user in config.cluster.shares),
        *((("limits",), who) for who in config.limits if who != "*"),
        *((("projects", name, "members"), who) for name, it in config.projects.items() for who in it.members),
    ]
    warnings: list[str] = []

    def look() -> None:
        for path, who in named:
            with contextlib.suppress(LookupFailed):
                if problem := _problem(who):
                    warnings.append(f"{show_path(path)}: {problem}")

    if named:
        thread = threading.Thread(target=look, name="names", daemon=True)
        thread.start()
        thread.join(_PATIENCE_SECONDS)
    return list(warnings)


def _problem(who: str) -> str | None:
    if who.startswith("%"):
        return None if _is_group(who[1:]) else f"there is no group {who[1:]!r} on this machine"
    if look_up(who):
        return None
    hint = f"; for the group, write '%{who}'" if _is_group(who) else ""
    return f"there is no user {who!r} on this machine{hint}"


def _is_group(name: str) -> bool:
    try:
        return bool(grp.getgrnam(name))
    except KeyError:
        return False
