"""The agent's small state files: JSON, written whole and synced."""

from __future__ import annotations

import os
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from rmgr.model.errors import Refusal
from rmgr.system.daemon import write_durably
from rmgr_agent.jobs.spool import SPOOL_VERSION

T = TypeVar("T")


class _Envelope(Struct):
    format: int
    content: msgspec.Raw


class StateFile(Generic[T]):
    def __init__(self, directory: str, name: str, kind: type[T]) -> None:
        self.path = os.path.join(directory, name)
        self._kind = kind

    def read(self) -> T | None:
        """None if there is none. One that is damaged is named, and never taken for empty."""
        try:
            with open(self.path, "rb") as file:
                envelope = msgspec.json.decode(file.read(), type=_Envelope)
            if envelope.format > SPOOL_VERSION:
                newer = f"has spool format {envelope.format}, and this rmgr reads up to {SPOOL_VERSION}; upgrade it"
                raise Refusal("conflict", f"{self.path} {newer}")
            return msgspec.json.decode(envelope.content, type=self._kind)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise Refusal("conflict", f"{self.path} is damaged ({error}); mend it or move it away") from None

    def encode(self, content: T) -> bytes:
        return msgspec.json.encode({"format": SPOOL_VERSION, "content": content}) + b"\n"

    def write(self, content: T) -> None:
        write_durably(self.path, self.encode(content))
