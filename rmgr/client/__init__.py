"""The HTTP API in Python: `Client`, `AsyncClient`, and the types that they take and return."""

# Names load on first use: the rmgr command imports this package too, and must start without msgspec.

from __future__ import annotations

from rmgr.model.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.asynchronous import AsyncClient
    from rmgr.client.blocking import Client
    from rmgr.client.calls.watching import JobError, JobFuture
    from rmgr.client.executor import Executor
    from rmgr.client.files.fetching import Fetched
    from rmgr.client.forwarding import Forward
    from rmgr.client.routes import LogChunk
    from rmgr.model.kinds import HostLimit, Rows, Terminal
    from rmgr.model.requests import (
        JobChanges,
        JobRequest,
        Matching,
        OwnerChanges,
        ReservationRequest,
        ShellRequest,
        TaskRequest,
    )
    from rmgr.model.steps import Step, StepRequest, StepResult
    from rmgr.model.usageviews import (
        Asked,
        Attempt,
        AttemptStats,
        Booked,
        ElementStats,
        Spread,
        Stats,
        Suggestion,
        Usage,
        UseSeries,
        Waste,
    )
    from rmgr.model.views import (
        Allocation,
        Answer,
        Closure,
        Cluster,
        Configuration,
        Destination,
        Environment,
        Event,
        Given,
        Gpu,
        Guest,
        Host,
        HostLoad,
        HostsResult,
        HostTest,
        Identity,
        IndexInfo,
        InputTaken,
        Job,
        JobFiles,
        JobInTheWay,
        KeptFile,
        Limit,
        Lock,
        Matched,
        Mode,
        NoticeTest,
        NoticeTests,
        Owner,
        OwnerRules,
        Pe,
        Project,
        Queue,
        Reason,
        Request,
        Reservation,
        SignIn,
        StoredFiles,
        Task,
        TaskOutput,
        Token,
        Use,
        Why,
    )

__all__ = [
    "Allocation",
    "Answer",
    "Asked",
    "AsyncClient",
    "Attempt",
    "AttemptStats",
    "Booked",
    "Client",
    "Closure",
    "Cluster",
    "Configuration",
    "Destination",
    "ElementStats",
    "Environment",
    "Event",
    "Executor",
    "Fetched",
    "Forward",
    "Given",
    "Gpu",
    "Guest",
    "Host",
    "HostLimit",
    "HostLoad",
    "HostTest",
    "HostsResult",
    "Identity",
    "IndexInfo",
    "InputTaken",
    "Job",
    "JobChanges",
    "JobError",
    "JobFiles",
    "JobFuture",
    "JobInTheWay",
    "JobRequest",
    "KeptFile",
    "Limit",
    "Lock",
    "LogChunk",
    "Matched",
    "Matching",
    "Mode",
    "NoticeTest",
    "NoticeTests",
    "Owner",
    "OwnerChanges",
    "OwnerRules",
    "Pe",
    "Project",
    "Queue",
    "Reason",
    "Refusal",
    "Request",
    "Reservation",
    "ReservationRequest",
    "Rows",
    "ShellRequest",
    "SignIn",
    "Spread",
    "Stats",
    "Step",
    "StepRequest",
    "StepResult",
    "StoredFiles",
    "Suggestion",
    "Task",
    "TaskOutput",
    "TaskRequest",
    "Terminal",
    "Token",
    "Usage",
    "Use",
    "UseSeries",
    "Waste",
    "Why",
]  # fmt: skip

_HOMES = {
    "Client": "rmgr.client.blocking",
    "AsyncClient": "rmgr.client.asynchronous",
    "Executor": "rmgr.client.executor",
    **dict.fromkeys(("JobError", "JobFuture"), "rmgr.client.calls.watching"),
    **dict.fromkeys(("Step", "StepRequest", "StepResult"), "rmgr.model.steps"),
    "Fetched": "rmgr.client.files.fetching",
    "Forward": "rmgr.client.forwarding",
    "LogChunk": "rmgr.client.routes",
    **dict.fromkeys(("HostLimit", "Rows", "Terminal"), "rmgr.model.kinds"),
    **dict.fromkeys(
        (
            "JobChanges",
            "JobRequest",
            "Matching",
            "OwnerChanges",
            "ReservationRequest",
            "ShellRequest",
            "TaskRequest",
        ),
        "rmgr.model.requests",
    ),
    **dict.fromkeys(
        (
            "Asked",
            "Attempt",
            "AttemptStats",
            "Booked",
            "ElementStats",
            "Spread",
            "Stats",
            "Suggestion",
            "Usage",
            "UseSeries",
            "Waste",
        ),
        "rmgr.model.usageviews",
    ),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(_HOMES.get(name, "rmgr.model.views")), name)

    def __dir__() -> list[str]:
        return __all__
