"""The kinds of value in a request, each with its bounds. Sizes are bytes and durations seconds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rmgr.model.limits import MAX_ADDRESSES, MAX_HOSTS, MAX_NAME_CHARS, MAX_TEXT_CHARS, OPEN_SLOTS
from rmgr.model.units import MAX_BYTES, MAX_SECONDS

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARS)]
LongText = Annotated[str, Meta(max_length=2**16)]
Directory = Text
FilePattern = Text
Selector = Annotated[str, Meta(min_length=1, max_length=2**20)]
Slots = Annotated[int, Meta(ge=1, le=OPEN_SLOTS)]
# The command line reads `4-8` into this and `max_slots`.
SlotRange = Slots
# The command line reads `2-4` into this and `max_hosts`.
HostRange = Slots
Audience = Literal["script", "tasks"]
Bytes = Annotated[int, Meta(ge=1, le=MAX_BYTES)]
MemLimit = Annotated[int, Meta(ge=0, le=MAX_BYTES)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Instant = Annotated[datetime, Meta(tz=True)]
Quantity = Annotated[int, Meta(ge=0, le=2**31)]
Retries = Annotated[int, Meta(ge=0, le=1000)]
Priority = Annotated[int, Meta(ge=-(10**6), le=10**6)]
SignalNumber = Annotated[int, Meta(ge=1, le=64)]
# Like USR1@5m.
SignalBefore = Name
Umask = Annotated[int, Meta(ge=0, le=0o777)]
Cells = Annotated[int, Meta(ge=1, le=10_000)]
Role = Literal["viewer", "user", "operator", "admin"]
Ulimit = Literal["as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "stack"]


class Body(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class HostLimit(Body):
    name: Name
    slots: Annotated[
        Slots | None,
        Meta(
            description="The most that the job takes there, and the most tasks that `launch --oversubscribe` "
            "starts there."
        ),
    ] = None
    max_slots: Slots | None = None


class Rows(Body):
    columns: list[str]
    rows: Annotated[list[list[str]], Meta(description="Each has a value for every column.")]


class Terminal(Body):
    rows: Cells = 24
    columns: Cells = 80


# A Sequence is a list in a request and in a view, and a tuple in a record.
HostOrder = Annotated[Sequence[Name], Meta(max_length=8)]
HostList = Annotated[Sequence[Selector | HostLimit], Meta(max_length=MAX_HOSTS)]
Paths = Annotated[
    Sequence[Annotated[str, Meta(min_length=1, max_length=MAX_TEXT_CHARS)]], Meta(max_length=1000)
]
Globs = Paths
Digest = Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Occasions = Annotated[Sequence[Literal["start", "end", "fail", "suspend", "all"]], Meta(max_length=5)]
Addresses = Annotated[Sequence[Name], Meta(max_length=MAX_ADDRESSES)]
Programs = Annotated[Sequence[Text], Meta(max_length=8)]
Resources = Annotated[Mapping[Name, Quantity], Meta(max_length=64)]
Texts = Annotated[Mapping[Name, Text], Meta(max_length=64)]
Ulimits = Mapping[Ulimit, Annotated[int, Meta(ge=0, le=2**63 - 1)] | None]
Variables = Mapping[str, str]
