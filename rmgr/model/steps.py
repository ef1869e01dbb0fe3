"""A job's steps, as the HTTP API takes and shows them."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from rmgr.model.kinds import Body, Bytes, Name, Quantity, SignalNumber, Slots
from rmgr.model.limits import MAX_HOSTS, MAX_STEP_TASKS
from rmgr.model.units import MAX_BYTES, MAX_SECONDS

_Hosts = Annotated[list[Name], Meta(max_length=MAX_HOSTS)]


class StepRequest(Body):
    name: Name = "step"
    tasks: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_STEP_TASKS)] | None,
        Meta(description="null: `tasks_per_host` on each host, or else as many as the job has."),
    ] = None
    cpus_per_task: Annotated[Slots | None, Meta(description="null: the job's.")] = None
    tasks_per_host: Annotated[Slots | None, Meta(description="With `tasks`, the most.")] = None
    host_count: Annotated[Slots | None, Meta(description="On exactly this many of the job's hosts.")] = None
    hosts: Annotated[_Hosts, Meta(description="Only on these, in this order.")] = field(default_factory=list)
    map_by: Annotated[
        Literal["slot", "node", "block"],
        Meta(
            description="`slot` fills each host in turn, and `node` goes round them. `block` gives each host as "
            "many as `node` does, with consecutive ranks."
        ),
    ] = "slot"
    oversubscribe: bool = False
    share: Annotated[
        Literal["overlap", "exact", "hosts"],
        Meta(
            description="`overlap` neither waits nor is waited for. `exact` takes its tasks' slots, and `hosts` "
            "all the job's slots on its hosts. Both take all of the memory and GPUs there, unless they name less."
        ),
    ] = "overlap"
    mem_per_host: Bytes | None = None
    gpus: Annotated[Quantity | None, Meta(description="On each host.")] = None
    gpus_per_task: Annotated[Slots | None, Meta(description="null: the job's, unless `gpus` is given.")] = (
        None
    )


class StepResult(Body):
    exit_code: Annotated[int, Meta(ge=0, le=255)] | None = None
    signal: SignalNumber | None = None
    cpu_seconds: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] | None = None
    peak_mem: Annotated[int, Meta(ge=0, le=MAX_BYTES)] | None = None


class StepSignal(Body):
    signal: Annotated[SignalNumber | None, Meta(description="null: kill its tasks, and end it.")] = None


class StepHost(Struct):
    name: str
    tasks: int
    ranks: Annotated[list[int], Meta(description="Empty once the step has ended.")]
    slots: int
    mem: int
    gpus: Annotated[list[int], Meta(description="By their positions among the job's GPUs on that host.")]


class Step(Struct):
    job: str
    number: Annotated[int, Meta(description="From 0, over all of the job's attempts.")]
    attempt: int
    name: str
    state: Literal["running", "done", "failed", "cancelled"]
    hosts: list[StepHost]
    gpus_per_task: Annotated[int | None, Meta(description="Where each task sees only its own.")]
    started_at: datetime
    ended_at: datetime | None
    exit_code: int | None
    signal: int | None
    cpu_seconds: float | None
    peak_mem: Annotated[int | None, Meta(description="Of its largest task.")]
