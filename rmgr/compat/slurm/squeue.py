"""squeue."""

from __future__ import annotations

from rmgr.client.messages import path_of
from rmgr.compat.invocation import Invocation, complain
from rmgr.compat.listing import index_of, recently
from rmgr.compat.slurm import jobvalues, readers
from rmgr.compat.slurm.finding import Wanted, steps_by_job, unknown_users
from rmgr.compat.slurm.formats import Format, lines_above
from rmgr.compat.slurm.getopt import LongOptions
from rmgr.compat.slurm.squeuefields import JOB_FIELDS, JOB_ORDERS, STEP_FIELDS, STEP_ORDERS
from rmgr.compat.slurm.states import CODES, LIVE, is_among, read_state, state_of
from rmgr.model.errors import invalid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

# Slurm's MinJobAge: for so long `-t all` lists a finished job.
LISTED_SECONDS = 300
NO_SUCH_JOB = "slurm_load_jobs error: Invalid job id specified"
# Snakemake must still find a job that ended while it was suspended, or the master away.
_SNAKEMAKE_SECONDS = 2 * 86400
_MOST_ESTIMATES = 100
_OPTIONS = LongOptions(
    "account|accounts|A= all|a array|r array-unique clusters|cluster|M= federation format|o= Format|O= hide "
    "iterate|i= jobs|j? json? licenses|L= local long|l me name|n= noconvert nodelist|node|nodes|w= noheader|h "
    "only-job-state partition|partitions|p= priority|P qos|q= reservation|R= sibling sort|S= start states|t= "
    "steps|s? user|users|u= verbose|v yaml?"
)
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_FORMATS = {
    "steps": "%.15i %.8j %.9P %.8u %.9M %N",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
    "only-job-state": "%.18i %.2t",
}


def squeue(call: Invocation) -> int:
    given, words = _OPTIONS.read(call.words, anywhere=True)
    options = dict(given)
    if options.keys().isdisjoint(("jobs", "steps")):
        readers.refuse_operands(words)
    tool = readers.read_by(call, _tool(options))
    if not tool:
        options = _defaults(options) | options
    ids = [*words, *(value for name, value in given if name in ("jobs", "steps"))]
    return readers.answering(lambda: _Listing(call, options, ids, tool).run(), "slurm_load_jobs error", tool)


def _tool(options: dict[str, str]) -> str | None:
    form, states = options.get("format") if "noheader" in options else None, options.get("states")
    if form == "%i|%T" and states == "all" and "name" in options:
        return readers.SNAKEMAKE
    if form == "%i %t" and states == "all" and options.keys() & {"user", "only-job-state"}:
        return readers.NEXTFLOW
    return readers.PARSL if form == "%i %t" and "jobs" in options and not states else None


def _defaults(options: dict[str, str]) -> dict[str, str]:
    defaults = readers.from_environment(
        SQUEUE_ACCOUNT="account",
        SQUEUE_ARRAY="array",
        SQUEUE_LICENSES="licenses",
        SQUEUE_NAMES="name",
        SQUEUE_PARTITION="partition",
        SQUEUE_QOS="qos",
        SQUEUE_SORT="sort",
        SQUEUE_STATES="states",
        SQUEUE_USERS="user",
    )
    if options.keys().isdisjoint(("format", "Format", *_FORMATS)):
        defaults |= readers.from_environment(SQUEUE_FORMAT="format", SQUEUE_FORMAT2="Format")
    return defaults | ({"states": "PD", "sort": "S"} if "start" in options else {})


def _read_states(text: str | None) -> set[str]:
    if text is None:
        return set(LIVE)
    states: set[str] = set()
    for word in text.split(","):
        state = read_state(word)
        if not state and word.lower() != "all":
            raise invalid(
                f"Invalid job state specified: {word}\nsqueue: error: Valid job states include: {','.join(CODES)}"
            )
        states |= {state} if state else set(CODES)
    return states


class _Listing:
    def __init__(self, call: Invocation, options: dict[str, str], ids: list[str], tool: str | None) -> None:
        self._call, self._options, self._tool = call, options, tool
        self._states = _read_states(options.get("states"))
        form = options.get("format", next((it for name, it in _FORMATS.items() if name in options), _USUAL))
        fields, what = (STEP_FIELDS, "job step") if "steps" in options else (JOB_FIELDS, "job")
        self._format = Format(fields, what, form, options.get("Format"))
        readers.check_common(call, options)
        self._wanted = Wanted(
            call, options | ({"me": ""} if tool == readers.SNAKEMAKE and "user" not in options else {}), ids
        )

    def run(self) -> int:
        return readers.repeatedly(self._options, self._show)

    def _cluster(self) -> str:
        return str(self._call.connection.get("/v1/cluster")["name"])

    def _show(self) -> int:
        options, wanted, tool = self._options, self._wanted, self._tool
        finished_too = not self._states <= set(LIVE)
        seconds = _SNAKEMAKE_SECONDS if tool == readers.SNAKEMAKE else LISTED_SECONDS
        jobs = wanted.jobs(recently(seconds) if finished_too else None)
        if not jobs and len(wanted.ids) == 1:
            complain(NO_SUCH_JOB)
            return 1
        rows = wanted.rows(jobs, finished_too, fold="array" not in options and tool != readers.SNAKEMAKE)
        shown = {column.key for column in self._format.columns}
        cluster = self._cluster() if "cluster" in shown or "cluster" in options.get("sort", "") else None
        for row in rows:
            row["slurm_state"], row["cluster"] = state_of(row, tool), cluster
        rows = [row for row in rows if is_among(row["slurm_state"], self._states)]
        if "steps" in options:
            rows = self._running_steps(rows)
            self._format.sort(rows, options.get("sort", "P,i"), STEP_ORDERS)
        else:
            if "S starttime" in shown:
                self._estimate_starts(rows)
            self._format.sort(rows, options.get("sort", "P,t,-p"), JOB_ORDERS)
        # A tool that asks for a user has no use for the check, and one more request could meet an outage.
        unknown = unknown_users(self._call, wanted.users) if not (jobs or tool or "me" in options) else []
        self._format.show(rows, "noheader" not in options, lines_above(options, self._cluster))
        for user in unknown:
            complain(f"squeue: error: Invalid user: {user}")
        return 0

    def _estimate_starts(self, jobs: list[Json]) -> None:
        """Each costs the master a search, so only the first of them get one."""
        waiting = [job for job in jobs if job["state"] == "pending" and not job["held"]]
        for job in waiting[:_MOST_ESTIMATES] if "start" in self._options or self._wanted.ids else ():
            job_id = job["id"] if index_of(job).isdigit() else job["id"].partition(".")[0]
            job["expected_start"] = self._call.connection.get(path_of("jobs", job_id, "why"))[
                "expected_start"
            ]

    def _running_steps(self, jobs: list[Json]) -> list[Json]:
        started = [job for job in jobs if job["started_at"] and not job["finished"]]
        steps, rows = steps_by_job(self._call.connection, started), []
        for job in started:
            own = [step for step in steps.get(job["id"], ()) if step["state"] == "running"]
            if jobvalues.is_batch(job):
                script = {"number": "batch", "name": "batch", "hosts": [job["hosts"][0] | {"tasks": 1}]}
                own.append(script | {"started_at": job["started_at"], "ended_at": None})
            named = self._wanted.steps_named(job)
            rows += [step | {"of": job} for step in own if named is None or str(step["number"]) in named]
        return rows
