"""sacct."""

from __future__ import annotations

import os
import time

from rmgr.compat.columns import epoch
from rmgr.compat.invocation import Invocation
from rmgr.compat.listing import index_of, number_of
from rmgr.compat.slurm import jobvalues, readers
from rmgr.compat.slurm.finding import Wanted, steps_by_job, unknown_users
from rmgr.compat.slurm.getopt import LongOptions
from rmgr.compat.slurm.sacctfields import FIELDS, Row
from rmgr.compat.slurm.spellings import read_instant
from rmgr.compat.slurm.states import LIVE, author, final_state, read_state, reason_of, state_of
from rmgr.compat.slurm.tables import Table
from rmgr.frontend.output import write
from rmgr.model.errors import invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_OPTIONS = LongOptions(
    "account|accounts|A= allclusters|L allocations|X allusers|a array brief|b clusters|cluster|M= constraints|C= "
    "delimiter= duplicates|D endtime|E= federation format|fields|o= group|gid|g= helpformat|e jobs|j= json? local "
    "long|l name= noconvert nodelist|N= noheader|n parsable|p parsable2|P partition|r= qos|q= starttime|S= "
    "state|s= truncate|T units= user|uid|u= verbose|v wckey|wckeys|W= whole-hetjob? yaml?"
)
# A repeated one of these adds to its list.
_LISTS = ("account", "format", "group", "jobs", "name", "partition", "qos", "state", "user", "wckey")
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_FORMATS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,"
    "MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,"
    "AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,"
    "MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,"
    "AveDiskWrite,ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,"
    "TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,"
    "TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot",
}
# By its format: each tool, and the options that it gives with that.
_TOOLS = {
    "JobID,State,NodeList": (readers.SUBMITIT, {"parsable2", "jobs"}),
    "JobIdRaw,State": (readers.SNAKEMAKE, {"allocations", "parsable2", "noheader", "name"}),
    "jobid,state%20": (readers.PARSL, {"allocations", "noheader", "jobs"}),
}
# Slurm lists a job that waits for one of these only by its id.
_NOT_ELIGIBLE = ("JobHeldUser", "JobHeldAdmin", "Dependency", "BeginTime", "JobArrayTaskLimit")


def sacct(call: Invocation) -> int:
    given, words = _OPTIONS.read(call.words, anywhere=True)
    readers.refuse_operands(words)
    options: dict[str, str] = {}
    for name, value in given:
        options[name] = f"{options[name]},{value}" if name in options and name in _LISTS else value
    if "helpformat" in options:
        names = [name.ljust(20) for name in FIELDS]
        write("\n".join("".join(names[at : at + 4]) for at in range(0, len(names), 4)))
        return 0
    if "truncate" in options:
        raise invalid("--truncate is not supported; rmgr usage --since and --until sum up a period")
    tool, needed = _TOOLS.get(options.get("format", ""), (None, set()))
    tool = readers.read_by(call, tool if needed <= options.keys() else None)
    if options.keys() - {"clusters"} == {"allocations"}:
        # Parsl asks so whether sacct works, and uses squeue if it fails.
        call.give_up_after(readers.BRIEFLY)
    return readers.answering(lambda: _Report(call, options, tool).show(), "sacct: error", tool)


def _read_states(text: str) -> set[str]:
    for word in (words := [word for word in text.split(",") if word]):
        if not read_state(word):
            raise invalid(f"Unknown state value {quoted(word)}")
    return {state for word in words if (state := read_state(word))}


def _read_unit(options: dict[str, str]) -> str | None:
    if "units" in options and options["units"][:1].upper() not in tuple("KMGTP"):
        raise invalid(f"Invalid unit type {quoted(options['units'])}; give K, M, G, T or P")
    return options.get("units", "B" * ("noconvert" in options))[:1].upper() or None


class _Report:
    def __init__(self, call: Invocation, options: dict[str, str], tool: str | None) -> None:
        self._call, self._options, self._tool = call, options, tool
        forms = [*(form for name, form in _FORMATS.items() if name in options), options.get("format")]
        form = ",".join(filter(None, forms)) or os.environ.get("SACCT_FORMAT") or _USUAL
        self._table = Table(FIELDS, form, options)
        self._states, self._unit = _read_states(options.get("state", "")), _read_unit(options)
        self._since, self._until = self._window()
        readers.check_common(call, options)
        self._wanted = Wanted(call, options, [options.get("jobs", "")])
        if "jobs" in options and not self._wanted.ids:
            raise invalid("--jobs needs a job's id")
        if "allusers" in options or options.get("user") == "-1":
            self._wanted.users = []
        elif options.keys().isdisjoint(("user", "jobs")) and (tool or call.user != "root"):
            self._wanted.users = [call.user]

    def _window(self) -> tuple[float, float]:
        options = self._options
        since, until = (
            epoch(read_instant(options[name], ahead=False)) if name in options else None
            for name in ("starttime", "endtime")
        )
        if options.get("endtime", "").lower() == "now":
            # The master's clock may be ahead.
            until = float("inf")
        if since is not None and until is not None and until < since:
            raise invalid(f"Start time ({options['starttime']}) is after end time ({options['endtime']})")
        if until is None:
            at_one_time = since is not None and self._states and self._states <= set(LIVE)
            until = since if since and at_one_time else float("inf")
        if since is None:
            midnight = time.mktime((*time.localtime()[:3], 0, 0, 0, 0, 0, -1))
            since = 0 if "jobs" in options else min(time.time(), until) if self._states else midnight
        return max(0, since), until

    def show(self) -> int:
        options, wanted, connection = self._options, self._wanted, self._call.connection
        found = wanted.jobs(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._since)))
        for user in unknown_users(self._call, wanted.users) if "user" in options and not found else ():
            raise invalid(f"Invalid user id: {user}")
        found.sort(key=number_of)
        jobs = wanted.rows(found, True, fold="array" not in options and self._tool != readers.SNAKEMAKE)
        runs = [run for job in jobs for run in self._runs(job) if self._is_in_window(*run)]
        steps = {} if "allocations" in options else steps_by_job(connection, [job for job, _ in runs])
        cluster = connection.get("/v1/cluster")["name"] if self._table.has("Cluster") else None
        rows = []
        for job, state in runs:
            job["cluster"] = cluster
            if self._tool == readers.SNAKEMAKE and index_of(job):
                # It looks an element up as A_a, and otherwise gives all of them the state of one.
                job["raw_id"] = jobvalues.job_id(job)
            rows += self._rows(job, state, steps.get(job["id"], []))
        self._table.show(rows)
        return 0

    def _runs(self, job: Json) -> list[tuple[Json, str]]:
        """Its last run, after the earlier ones where they are wanted, each with its state."""
        last = job, state_of(job, self._tool, completing=False)
        if "duplicates" not in self._options or not job["restarts"]:
            return [last]
        runs = []
        for attempt in self._call.connection.items("/v1/attempts", job=job["id"]):
            if (
                attempt["started_at"]
                and not attempt["task"]
                and attempt["attempt"] + bool(job["hosts"]) <= job["attempt"]
            ):
                hosts = [
                    {"name": name, "slots": n, "gpus": [], "tasks": None}
                    for name, n in attempt["hosts"].items()
                ]
                ended = {"hosts": hosts, "state": "failed", "finished": True, "reasons": [], "held": False}
                runs.append((job | attempt | ended, final_state(attempt["end_reason"], "failed")))
        return [*runs, last]

    def _is_in_window(self, job: Json, state: str) -> bool:
        since, until = self._since, self._until
        if not (self._wanted.ids or self._tool) and state == "PENDING" and reason_of(job) in _NOT_ELIGIBLE:
            return False
        submitted = epoch(job["submitted_at"])
        ended = epoch(job["ended_at"]) if job["finished"] else float("inf")
        if submitted > until or ended < since:
            return False
        if not self._states or (state in self._states and (ended <= until or state == "SUSPENDED")):
            return True
        started = epoch(job["started_at"]) if job["started_at"] else None
        if "starttime" not in self._options:
            return not job["finished"] and ("RUNNING" if state == "UNKNOWN" else state) in self._states
        waited = "PENDING" in self._states and (started is None or started >= since)
        return waited or ("RUNNING" in self._states and started is not None and started <= until)

    def _rows(self, job: Json, state: str, steps: list[Json]) -> list[Row]:
        # Snakemake knows only the bare word.
        if state == "CANCELLED" and self._tool != readers.SNAKEMAKE and (killer := author(job, "killed")):
            state = f"CANCELLED by {jobvalues.uid_text(killer) or killer}"
        row, named = Row(job, state, self._unit), self._wanted.steps_named(job)
        if "allocations" in self._options or not jobvalues.has_started(job):
            return [row] if named is None or "allocations" in self._options else []
        steps = [step for step in steps if step["attempt"] == job["attempt"]]
        rows = [row, *([row.script(steps)] if jobvalues.is_batch(job) else []), *map(row.step, steps)]
        return rows if named is None else [it for it in rows if it.step_id in named]
