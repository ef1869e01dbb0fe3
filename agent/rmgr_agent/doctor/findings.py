"""What a check finds."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class Finding(Struct):
    check: str
    # An error means that jobs cannot run here.
    level: Literal["ok", "warning", "error"]
    message: str
    mend: str | None = None
