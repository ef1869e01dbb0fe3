"""What the core hands back: records to commit, and then messages to send and events to tell."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from rmgr.core.state.job import Blob, Job
from rmgr.model.reasons import Reason
from rmgr.model.records import AttemptRecord
from rmgr.wire.messages import Message


class Event(NamedTuple):
    type: str
    subject: str
    by: str
    # Worded only if someone reads it.
    why: str | tuple[Reason, ...]
    at: float


@dataclass(slots=True)
class Effects:
    jobs: dict[str, Job] = field(default_factory=dict)
    blobs: list[Blob] = field(default_factory=list)
    attempts: list[AttemptRecord] = field(default_factory=list)
    # By kind and key; None deletes.
    records: dict[tuple[str, str], Struct | int | str | None] = field(default_factory=dict)
    # By link number.
    messages: dict[int, list[Message]] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The outbox has gained some.
    has_notices: bool = False

    def needs_commit(self) -> bool:
        return bool(self.jobs or self.records or self.attempts or self.blobs)

    def is_empty(self) -> bool:
        return not (self.needs_commit() or self.messages or self.events or self.warnings)


class LinkWork(NamedTuple):
    """What states no decision, and so must not wait behind a slow commit."""

    link: int
    # None closes the link.
    message: Message | None
