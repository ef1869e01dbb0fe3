"""The rows of sacct, for a job, its script and its steps, and their fields."""

from __future__ import annotations

import time

from rmgr.compat.columns import epoch
from rmgr.compat.listing import note_of, slots_of
from rmgr.compat.slurm import jobvalues as of
from rmgr.compat.slurm import notes
from rmgr.compat.slurm.ids import raw_id
from rmgr.compat.slurm.jobvalues import show_time
from rmgr.compat.slurm.spellings import show_duration, show_memory
from rmgr.compat.slurm.squeuefields import step_nodes, step_seconds
from rmgr.compat.slurm.states import LAUNCH_FAILURES, reason_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.client.messages import Json
    from rmgr.compat.slurm.tables import Fields

_STEP_STATES = {"running": "RUNNING", "done": "COMPLETED", "failed": "FAILED", "cancelled": "CANCELLED"}


class Row:
    """A job's, until `script` or `step` makes another of it. `unit` is a letter, or `B` for no conversion."""

    def __init__(self, job: Json, state: str, unit: str | None) -> None:
        self.job, self.state, self.unit = job, state, unit
        self.step_id: str | None = None
        self.name: str = job["name"]
        self.nodes = of.node_list(job) or "None assigned"
        self.node_count, self.cpus = of.node_count(job), slots_of(job)
        self.tasks: int | None = None
        self.started_at, self.ended_at = job["started_at"], job["ended_at"] if job["finished"] else None
        ran = job["state"] != "pending"
        self.seconds, self.cpu_seconds = int(job["run_seconds"] * ran), job["cpu_seconds"] * ran
        self.peak_mem: int | None = None
        self.exit_code = of.exit_code(job)
        self.tres = of.tres(job) if of.has_started(job) else {}

    def script(self, steps: list[Json]) -> Row:
        job, state = self.job, self.state.partition(" ")[0]
        stopped = (
            job["signal"]
            or job["end_reason"] in LAUNCH_FAILURES
            or state in ("TIMEOUT", "PREEMPTED", "REQUEUED", "NODE_FAIL")
        )
        row = Row(job, "CANCELLED" if stopped and state != "OUT_OF_MEMORY" else state, self.unit)
        first = job["hosts"][0]
        row.step_id = row.name = "batch"
        row.nodes, row.node_count, row.cpus, row.tasks = first["name"], 1, first["slots"], 1
        row.cpu_seconds = max(0, self.cpu_seconds - sum(step["cpu_seconds"] or 0 for step in steps))
        row.peak_mem, row.exit_code = job["peak_mem"] or None, of.exit_code(job, of_script=True)
        memory = (job["request"]["mem"] or 0) * row.cpus // max(1, self.cpus)
        row.tres = _tres(row, memory, len(first["gpus"]))
        return row

    def step(self, step: Json) -> Row:
        row = Row(
            self.job, self.state if step["state"] == "running" else _STEP_STATES[step["state"]], self.unit
        )
        hosts = step["hosts"]
        row.step_id, row.name = str(step["number"]), step["name"]
        row.nodes, row.node_count = step_nodes(step), len(hosts)
        row.cpus, row.tasks = sum(host["slots"] for host in hosts), sum(host["tasks"] for host in hosts)
        row.started_at, row.ended_at = step["started_at"], step["ended_at"]
        row.seconds, row.cpu_seconds = int(step_seconds(step)), step["cpu_seconds"] or 0
        row.peak_mem, row.exit_code = step["peak_mem"], f"{step['exit_code'] or 0}:{step['signal'] or 0}"
        row.tres = _tres(row, sum(host["mem"] for host in hosts), sum(len(host["gpus"]) for host in hosts))
        return row

    def id(self, of_job: object) -> str:
        return f"{of_job}.{self.step_id}" if self.step_id else str(of_job)

    def size(self, amount: int | None, booked: bool = False) -> str:
        if not amount:
            return ""
        if self.unit == "B":
            return f"{amount >> 20}M" if booked else str(amount)
        if self.unit:
            return f"{amount / 1024 ** ('KMGTP'.index(self.unit) + 1):.2f}".removesuffix(".00") + self.unit
        return show_memory(amount) if booked else f"{-(-amount >> 10)}K"


def _tres(row: Row, memory: int, gpus: int) -> dict[str, object]:
    amounts = {
        "cpu": row.cpus,
        "gres/gpu": gpus,
        "mem": memory and show_memory(memory),
        "node": row.node_count,
    }
    return {name: amount for name, amount in amounts.items() if amount}


def _cpu_time(seconds: float) -> str:
    if not seconds or seconds >= 3600:
        return show_duration(seconds)
    whole, millis = divmod(int(seconds * 1000), 1000)
    return f"{whole // 60:02}:{whole % 60:02}.{millis:03}"


def _job(value: Callable[[Json], object]) -> Callable[[Row], object]:
    """Of a field that steps leave empty."""
    return lambda row: "" if row.step_id else value(row.job)


def _noted(name: str) -> Callable[[Row], object]:
    return _job(lambda job: note_of(job, name))


def _sorted_pairs(amounts: dict[str, object]) -> str:
    return of.pairs(dict(sorted(amounts.items())))


def _eligible(job: Json) -> str:
    return str(max(job["submitted_at"], job["request"]["begin"] or job["submitted_at"], key=epoch))


def _waited(job: Json) -> str:
    until = job["started_at"] or job["ended_at"]
    return show_duration(max(0, (epoch(until) if until else time.time()) - epoch(_eligible(job))))


def _minutes(job: Json) -> object:
    return int(-(-job["request"]["time"] // 60)) if job["request"]["time"] else "UNLIMITED"


def _usage(row: Row) -> str:
    return f"cpu={show_duration(row.cpu_seconds)},mem={row.size(row.peak_mem) or 0}" if row.step_id else ""


def _of_one_task(value: Callable[[Row], object]) -> Callable[[Row], object]:
    """rmgr keeps only sums and peaks, which are a task's own only where there is one."""
    return lambda row: value(row) if row.tasks == 1 else ""


# Slurm's fields that rmgr does not measure, with their widths. They are empty.
_UNMEASURED = {
    "AdminComment": 15, "AssocID": 7, "AveCPUFreq": 10, "AveDiskRead": 14, "AveDiskWrite": 14, "AvePages": 10,
    "AveVMSize": 10, "BlockID": 16, "ConsumedEnergy": 14, "ConsumedEnergyRaw": 17, "DBIndex": 21,
    "DerivedExitCode": 15, "Extra": 14, "FailedNode": 8, "Flags": 19, "Layout": 9, "MaxDiskRead": 12,
    "MaxDiskReadNode": 15, "MaxDiskReadTask": 15, "MaxDiskWrite": 12, "MaxDiskWriteNode": 16,
    "MaxDiskWriteTask": 16, "MaxPages": 8, "MaxPagesNode": 12, "MaxPagesTask": 14, "MaxRSSTask": 10,
    "MaxVMSize": 10, "MaxVMSizeNode": 14, "MaxVMSizeTask": 14, "McsLabel": 12, "MinCPUNode": 10, "MinCPUTask": 10,
    "QOSRAW": 6, "ReqCPUFreq": 10, "ReqCPUFreqGov": 13, "ReqCPUFreqMax": 13, "ReqCPUFreqMin": 13,
    "ReservationId": 8, "SystemComment": 15, "SystemCPU": 10, "TRESUsageInAve": 14, "TRESUsageInMaxNode": 18,
    "TRESUsageInMaxTask": 18, "TRESUsageInMin": 14, "TRESUsageInMinNode": 18, "TRESUsageInMinTask": 18,
    "TRESUsageOutAve": 15, "TRESUsageOutMax": 15, "TRESUsageOutMaxNode": 19, "TRESUsageOutMaxTask": 19,
    "TRESUsageOutMin": 15, "TRESUsageOutTot": 15, "UserCPU": 10, "WCKeyID": 10,
}  # fmt: skip
_KNOWN: Fields = {
    "Account": (10, lambda row: of.account(row.job)),
    "AllocCPUS": (10, lambda row: row.cpus),
    "AllocNodes": (10, lambda row: row.node_count if row.tres else 0),
    "AllocTRES": (10, lambda row: _sorted_pairs(row.tres)),
    "AveCPU": (10, lambda row: show_duration(row.cpu_seconds / row.tasks) if row.tasks else ""),
    "AveRSS": (10, _of_one_task(lambda row: row.size(row.peak_mem))),
    "Cluster": (10, lambda row: row.job["cluster"]),
    "Comment": (14, _noted(notes.COMMENT)),
    "Constraints": (19, _noted(notes.CONSTRAINT)),
    "Container": (19, _job(lambda job: job["request"]["image"] or "")),
    "CPUTime": (10, lambda row: show_duration(row.seconds * row.cpus)),
    "CPUTimeRAW": (10, lambda row: row.seconds * row.cpus),
    "Elapsed": (10, lambda row: show_duration(row.seconds)),
    "ElapsedRaw": (10, lambda row: row.seconds),
    "Eligible": (19, lambda row: show_time(row.started_at if row.step_id else _eligible(row.job), "Unknown")),
    "End": (19, lambda row: show_time(row.ended_at, "Unknown")),
    "ExitCode": (8, lambda row: row.exit_code),
    "GID": (6, _job(lambda job: of.group_of(job)[1])),
    "Group": (9, _job(lambda job: of.group_of(job)[0])),
    "JobID": (-12, lambda row: row.id(of.job_id(row.job))),
    "JobIDRaw": (-12, lambda row: row.id(row.job.get("raw_id") or raw_id(row.job))),
    "JobName": (10, lambda row: row.name),
    "Licenses": (10, _job(of.licenses)),
    "MaxRSS": (10, lambda row: row.size(row.peak_mem)),
    "MaxRSSNode": (10, lambda row: row.nodes if row.peak_mem and row.node_count == 1 else ""),
    "MinCPU": (10, _of_one_task(lambda row: show_duration(row.cpu_seconds))),
    "NCPUS": (10, lambda row: row.cpus),
    "NNodes": (8, lambda row: row.node_count),
    "NodeList": (15, lambda row: row.nodes),
    "NTasks": (8, lambda row: row.tasks or ""),
    "Partition": (10, _job(of.partition)),
    "Planned": (10, _job(_waited)),
    "Priority": (10, _job(of.priority)),
    "QOS": (10, _job(of.qos)),
    "Reason": (22, _job(reason_of)),
    "ReqCPUS": (8, lambda row: row.cpus if row.step_id else row.job["request"]["slots"]),
    "ReqMem": (
        10,
        lambda row: "" if row.step_id else row.size(row.job["request"]["mem"], booked=True) or "0",
    ),
    "ReqNodes": (8, lambda row: row.node_count),
    "ReqTRES": (10, _job(lambda job: _sorted_pairs(of.tres(job | {"hosts": []})))),
    "Reservation": (20, _job(lambda job: job["request"]["reservation"] or "")),
    "Reserved": (10, _job(_waited)),
    "Restarts": (8, _job(lambda job: job["restarts"])),
    "Start": (19, lambda row: show_time(row.started_at, "None" if row.ended_at else "Unknown")),
    "State": (10, lambda row: row.state),
    "StdErr": (20, _job(lambda job: of.stream_path(job, "stderr"))),
    "StdIn": (20, _job(lambda job: of.stream_path(job, "stdin"))),
    "StdOut": (20, _job(lambda job: of.stream_path(job, "stdout"))),
    "Submit": (
        19,
        lambda row: show_time(row.started_at if row.step_id else row.job["submitted_at"], "Unknown"),
    ),
    "SubmitLine": (20, _noted(notes.SUBMIT_LINE)),
    "Suspended": (10, lambda row: show_duration(row.job["suspended_seconds"])),
    "Timelimit": (10, _job(of.time_limit)),
    "TimelimitRaw": (10, _job(_minutes)),
    "TotalCPU": (10, lambda row: _cpu_time(row.cpu_seconds)),
    "TRESUsageInMax": (14, _of_one_task(_usage)),
    "TRESUsageInTot": (14, _of_one_task(_usage)),
    "UID": (6, _job(lambda job: of.uid_text(job["user"]))),
    "User": (9, _job(lambda job: job["user"])),
    "WCKey": (10, _noted(notes.WCKEY)),
    "WorkDir": (20, _job(lambda job: job["request"]["cwd"] or "")),
}
_EMPTY: Fields = {name: (width, lambda _: "") for name, width in _UNMEASURED.items()}
FIELDS: Fields = dict(sorted({**_KNOWN, **_EMPTY}.items(), key=lambda field: field[0].lower()))
