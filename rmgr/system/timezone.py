"""The machine's time zone."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError


def local_zone_name(etc: Path = Path("/etc")) -> str:
    """The IANA name that TZ or the system's settings give, else UTC."""
    for candidate in _candidates(etc):
        name = re.sub(r"^(.*/zoneinfo[^/]*/)?(posix/|right/)?", "", candidate)
        with suppress(ZoneInfoNotFoundError, ValueError, OSError):
            return ZoneInfo(name).key
    return "UTC"


def _candidates(etc: Path) -> Iterator[str]:
    if "TZ" in os.environ:
        # To the C library an empty TZ is UTC.
        setting = os.environ["TZ"].removeprefix(":") or "UTC"
        yield setting
        if setting.startswith("/"):
            yield os.path.realpath(setting)
    # The link's own target first: it keeps the name that was chosen, where that is an alias.
    with suppress(OSError):
        yield os.readlink(etc / "localtime")
    yield os.path.realpath(etc / "localtime")
    with suppress(OSError):
        yield (etc / "timezone").read_text(errors="replace").strip()
