"""The API's objects for what jobs have used. Sizes are bytes, durations seconds, and null is unknown."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct, field

from rmgr.model.views import CpuUse, GpuSeconds, GpuUse, JobState, PeakGpuMem

_BookedMem = Annotated[int | None, Meta(description="Booked on all hosts. 0: none was. null: not recorded.")]
_BookedGpus = Annotated[int | None, Meta(description="Booked on all hosts. null: not recorded.")]


class Attempt(Struct):
    job: str
    attempt: int
    task: Annotated[str | None, Meta(description="Set where a parallel environment accounts for each task.")]
    name: str
    user: str
    queue: str
    hosts: dict[str, int]
    slots: int
    time_limit: float | None
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime
    run_seconds: float
    suspended_seconds: float
    cpu_seconds: float
    peak_mem: int
    exit_code: int | None
    signal: int | None
    end_reason: str
    end_text: str
    project: str | None = None
    mem: _BookedMem = None
    gpus: _BookedGpus = None
    gpu_seconds: GpuSeconds = None
    gpu_use: GpuUse = None
    peak_gpu_mem: PeakGpuMem = None


class Booked(Struct):
    """What was booked and what was used of it, over the same attempts: those of which both are known."""

    attempts: int = 0
    booked: float = 0.0
    used: Annotated[float, Meta(description="No attempt counts for more than it booked.")] = 0.0


class Waste(Struct):
    """Each is null if no attempt both booked it and was measured."""

    cpu: Annotated[Booked | None, Meta(description="Slot-seconds, and CPU seconds.")] = None
    mem: Annotated[
        Booked | None, Meta(description="Byte-seconds. An attempt counts as using its peak throughout.")
    ] = None
    gpu: Annotated[Booked | None, Meta(description="GPU-seconds, and those in which the GPU was busy.")] = (
        None
    )


class Usage(Struct):
    group: Annotated[
        dict[str, str],
        Meta(
            description="The values of what was grouped by: user, project, queue, host, name, day, week or "
            "month. The project of jobs that have none is empty."
        ),
    ]
    attempts: Annotated[int, Meta(description="With those that failed or were cancelled.")]
    failed: int
    slot_seconds: float
    cpu_seconds: float
    run_seconds: float
    suspended_seconds: float
    peak_mem: int
    cancelled: Annotated[
        int, Meta(description="Killed, or ended or requeued by a person or by the queue's policy.")
    ] = 0
    unstarted: Annotated[
        int,
        Meta(description="Times that a host could not start the command. These are not among the attempts."),
    ] = 0
    gpu_seconds: Annotated[
        float | None,
        Meta(
            description="GPUs times run time. With `gpus_unknown` it is only a lower bound, and null in place "
            "of 0."
        ),
    ] = None
    suspended_gpu_seconds: Annotated[
        float | None, Meta(description="Likewise for the GPUs that suspended jobs kept.")
    ] = None
    gpus_unknown: Annotated[
        int, Meta(description="The attempts from a release that did not record their GPUs.")
    ] = 0
    peak_gpu_mem: PeakGpuMem = None
    waste: Waste = field(default_factory=Waste)


class Asked(Struct):
    """What the job asks for now."""

    slots: int
    mem: Annotated[int | None, Meta(description="For the whole job. null: none is booked.")]
    gpus: Annotated[int, Meta(description="On all of its hosts.")]
    gpu_mem: int | None
    time: float | None
    mem_limit: Annotated[int | None, Meta(description="null: what is booked. 0: only the queue's.")] = None


class AttemptStats(Struct):
    attempt: int
    hosts: dict[str, int]
    started_at: datetime | None
    ended_at: Annotated[datetime | None, Meta(description="null for the one that is under way.")]
    end_reason: str | None
    end_text: str | None
    slots: int
    mem: _BookedMem
    gpus: _BookedGpus
    time_limit: float | None
    run_seconds: float
    suspended_seconds: float
    cpu_seconds: float | None
    cpu_use: CpuUse
    peak_mem: Annotated[int | None, Meta(description="The sum of its hosts' peaks.")]
    gpu_seconds: GpuSeconds
    gpu_use: GpuUse
    peak_gpu_mem: PeakGpuMem


class Spread(Struct):
    """One figure, over the elements of which it is known."""

    count: int
    min: float
    median: float
    max: float
    max_job: Annotated[str, Meta(description="The element that has the highest.")]


class ElementStats(Struct):
    """An array's elements, each by the last of its attempts that ran and has ended."""

    total: Annotated[int, Meta(description="How many the array has.")]
    counted: Annotated[int, Meta(description="How many are in these figures: at most 10,000.")]
    end_reasons: dict[str, int]
    run_seconds: Spread | None
    cpu_use: Spread | None
    peak_mem: Spread | None
    gpu_use: Spread | None
    peak_gpu_mem: Spread | None


class UseSeries(Struct):
    """One attempt's use over time, on all of its hosts. The lists have the same length, at most 120."""

    attempt: int
    step: Annotated[int, Meta(description="The seconds that a point stands for: 10, doubled as needed.")]
    times: Annotated[list[datetime], Meta(description="When each step begins.")]
    cpus: Annotated[list[float | None], Meta(description="How many CPUs it kept busy, on average.")]
    mem: Annotated[list[int | None], Meta(description="The most that was seen in the step.")]
    gpu_use: Annotated[
        list[float | None] | None, Meta(description="From 0 to 1. null for a job that has no GPU.")
    ]
    gpu_mem: Annotated[list[int | None] | None, Meta(description="The most on any one GPU. Likewise.")]


class Suggestion(Struct):
    field: Annotated[str, Meta(description="A field of a request, such as mem or time.")]
    value: int
    option: Annotated[str, Meta(description="As it is typed, such as `--mem 2G`.")]
    text: Annotated[str, Meta(description="Why.")]


class Stats(Struct):
    id: str
    name: str
    state: JobState
    request: Asked
    attempts: Annotated[
        list[AttemptStats], Meta(description="The last 20 that ran, oldest first. An array has none.")
    ]
    elements: Annotated[ElementStats | None, Meta(description="For an array.")]
    series: UseSeries | None
    suggestions: Annotated[list[Suggestion], Meta(description="A better request for the next such job.")]
    notes: Annotated[list[str], Meta(description="What else to know, such as why a figure is missing.")]
