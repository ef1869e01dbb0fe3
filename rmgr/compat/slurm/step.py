"""A step's tasks as srun runs them: their variables, their files, and what it says of their ends."""

from __future__ import annotations

import os
import re
import signal
import threading
import time
from functools import cached_property

from rmgr.compat import values
from rmgr.compat.invocation import Invocation, complain, this_host
from rmgr.compat.listing import index_of, number_of
from rmgr.compat.slurm import files, variables
from rmgr.compat.slurm.allocating import patience, tell
from rmgr.compat.slurm.ids import raw_id
from rmgr.compat.slurm.options import Options
from rmgr.compat.slurm.spellings import read_time
from rmgr.compat.submission import absolute
from rmgr.frontend.steps.launcher import Launcher, Rank
from rmgr.model.errors import Refusal, invalid
from rmgr.model.hostnames import fold_in_order
from rmgr.model.limits import MAX_NAME_CHARS
from rmgr.model.placement import fold_counts
from rmgr.model.warning import parse_warning

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection

# Slurm's usual KillWait.
_GRACE_SECONDS = 30
_PAUSE_SECONDS = 0.2
# Open MPI 4 insists on PMIx wherever it sees a step. These would keep a lone task, which is often a shell, from
# running mpirun or a second MPI program.
_NEEDLESS_ALONE = ("OMPI_MCA_ess", "OMPI_MCA_schizo", "PMI_FD", "PMI_RANK", "PMI_SIZE")
# A task has these whatever --export says.
_ALWAYS_KEPT = re.compile(
    r"(SLURMD?|RMGR|HYDRA|OMPI_MCA|PRTE_MCA)_.*|PATH|HOME|USER|LOGNAME|SHELL|PWD|TMPDIR|TERM|CUDA_VISIBLE_DEVICES"
)


def serves_mpi(kind: str) -> bool:
    """Both protocols are served, whichever is named."""
    if not re.fullmatch(r"none|pmi2|pmix(_v[0-9]+)?|openmpi", kind):
        raise values.not_a("none, pmi2 or pmix", kind)
    return kind != "none"


class Step(Launcher):
    forwarded = (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)

    def __init__(
        self,
        call: Invocation,
        connection: Connection,
        job: Json,
        options: Options,
        request: Json,
        command: list[str],
    ) -> None:
        name = (request["name"] or os.path.basename(command[0]))[:MAX_NAME_CHARS]
        super().__init__(connection, job["id"], request | {"name": name or None}, command)
        self._call, self._record, self._options = call, job, options
        self.label, self.pty = "label" in options, "pty" in options
        self.by_lines = request["tasks"] > 1 and "unbuffered" not in options
        mode = options.read("open-mode", files.appends)
        self.append = job["request"]["append"] if mode is None else mode
        self.kills_on_bad_exit = bool(
            options.read("kill-on-bad-exit", lambda text: values.whole(text or "1", 0))
        )
        self.pmi = options.read("mpi", serves_mpi)
        self.cwd = options.read("chdir", absolute) or self.cwd
        source = options.get("input", "all").lower()
        self.input_to = (int(source),) if source.isdecimal() else () if source == "none" else None
        warned = parse_warning(warn)[1] if (warn := job["request"]["warn"]) else 0
        self.grace_seconds = max(_GRACE_SECONDS, job["request"]["grace"] or warned)
        self._patience, self._limit = patience(options), options.read("time", read_time)
        self._wait_seconds = options.read("wait", lambda text: values.whole(text, 0))
        self.waits = self._patience is None
        self._has_waited = False
        everything, named = variables.exported(options.get("export") or "ALL")
        kept = {*named, *self.env} if everything else {*named, *filter(_ALWAYS_KEPT.fullmatch, self.env)}
        self._withheld = dict.fromkeys(self.env.keys() - kept)
        # What a job's --export named may have been changed by its script since.
        self._named = {} if options.get("export") == os.environ.get("SLURM_EXPORT_ENV") else named
        self.env = {name: value for name, value in self.env.items() if name in kept}
        if request["tasks"] == 1 and self.pmi is not False:
            self.pmi = True
            self._withheld |= dict.fromkeys(_NEEDLESS_ALONE)
        if os.environ.get("RMGR_JOB_ID") != job["id"]:
            # Those of the job that this command may be in.
            stale = variables.of_a_parent() if os.environ.get("SLURM_JOB_ID") != str(raw_id(job)) else set()
            self.env = {name: value for name, value in self.env.items() if name not in stale}

    def run(self) -> int:
        return super().run() or (128 + self.interrupted_by if self.interrupted_by else 0)

    def _begin(self) -> Json:
        deadline = time.monotonic() + (self._patience or 0)
        while True:
            try:
                step = super()._begin()
                break
            except Refusal as refusal:
                if refusal.code != "no_room" or time.monotonic() >= deadline:
                    message = f"Unable to create step for job {raw_id(self._record)}: {refusal.message}"
                    raise Refusal(refusal.code, message.replace("--oversubscribe", "--overcommit")) from None
            time.sleep(_PAUSE_SECONDS)
        if self._has_waited:
            tell(self._call, self._options, f"Step created for job {raw_id(self._record)}")
        if self._limit:
            self._end_after(self._limit, "DUE TO TIME LIMIT")
        return step

    def _end_after(self, seconds: int, why: str) -> None:
        def count() -> None:
            # Second by second, so that the time for which the job is suspended does not count.
            for _ in range(seconds):
                time.sleep(1)
            complain(
                f"srun: error: *** STEP {raw_id(self._record)}.{self.step['number']} CANCELLED {why} ***"
            )
            self._end_with(signal.SIGTERM)

        threading.Thread(target=count, daemon=True).start()

    def on_waiting(self, refusal: Refusal) -> None:
        self._has_waited = True
        news = f"Job {raw_id(self._record)} step creation temporarily disabled, retrying ({refusal.message})"
        tell(self._call, self._options, news)

    def on_end(self, rank: Rank) -> None:
        if rank.rank == 0:
            self._terminal.restore()
        if rank.error:
            complain(f"srun: error: {rank.host}: task {rank.rank}: {rank.error}")
            rank.exit_code = rank.errno or rank.exit_code
        elif rank.status:
            how = signal.strsignal(rank.signal) if rank.signal else f"Exited with exit code {rank.exit_code}"
            complain(f"srun: error: {rank.host}: task {rank.rank}: {how}")
        if self._wait_seconds and rank is self.ended[0]:
            self._end_after(self._wait_seconds, f"{self._wait_seconds}s AFTER ITS FIRST TASK ENDED")

    def decisive(self) -> Rank:
        return max(self.ended, key=lambda rank: rank.status)

    def _file(self, name: str, rank: Rank) -> str | None:
        path, job = self._options.get(name, "all"), self._record
        if path.lower() == "all" or (path.isdecimal() and int(path) == rank.rank):
            return None
        if path.lower() == "none" or path.isdecimal():
            return os.devnull
        if not path:
            raise invalid(f"--{name}: the path is empty")
        known: dict[str, int | str] = {
            "A": number_of(job),
            "a": int(index_of(job) or files.NO_INDEX),
            "j": raw_id(job),
            "J": f"{raw_id(job)}.{self.step['number']}",
            "s": self.step["number"],
            "N": rank.host,
            "n": rank.host_rank,
            "t": rank.rank,
            "u": job["user"],
            "x": job["name"].replace("/", "_"),
        }
        return files.of_task(path, known)

    def outputs(self, rank: Rank) -> tuple[str | None, str | None]:
        return self._file("output", rank), self._file("error" if "error" in self._options else "output", rank)

    def input(self, rank: Rank) -> str | None:
        return self._file("input", rank) if self.input_to is None else None

    @cached_property
    def _shared(self) -> dict[str, str | None]:
        """The variables that are the same for all tasks."""
        hosts, options = self.step["hosts"], self._options
        names, counts = fold_in_order(it["name"] for it in hosts), fold_counts(it["tasks"] for it in hosts)
        launched_on = os.environ.get("RMGR_HOST") or this_host()
        own = {
            "STEP_ID": self.step["number"],
            "STEPID": self.step["number"],
            "STEP_NODELIST": names,
            "STEP_NUM_NODES": len(hosts),
            "STEP_NUM_TASKS": len(self.ranks),
            "STEP_TASKS_PER_NODE": counts,
            "DISTRIBUTION": options.get("distribution")
            or ("block" if len(self.ranks) > len(hosts) else "cyclic"),
            "LAUNCH_NODE_IPADDR": launched_on,
            "SRUN_COMM_HOST": launched_on,
        }
        if "preserve-env" not in options:
            own |= {"NTASKS": len(self.ranks), "NPROCS": len(self.ranks), "NNODES": len(hosts)}
            own["TASKS_PER_NODE"] = counts
        if "cpus-per-task" in options:
            own["CPUS_PER_TASK"] = self.request["cpus_per_task"]
        if self.step["gpus_per_task"]:
            own["GPUS_PER_TASK"] = self.step["gpus_per_task"]
        if each := options.get("ntasks-per-node"):
            own["NTASKS_PER_NODE"] = (
                each if max(it["tasks"] for it in hosts) <= values.whole(each, 0) else None
            )
        return {
            **self._withheld,
            **self._named,
            **variables.filled(variables.OF_THE_JOB, self._record),
            **{f"SLURM_{name}": None if value is None else str(value) for name, value in own.items()},
        }

    def variables(self, rank: Rank) -> Mapping[str, str | None]:
        host = self.step["hosts"][rank.host_rank]
        gpus = next(it["gpus"] for it in self._record["hosts"] if it["name"] == rank.host)
        return self._shared | {
            "SLURMD_NODENAME": rank.host,
            "SLURM_TOPOLOGY_ADDR": rank.host,
            "SLURM_PROCID": str(rank.rank),
            "SLURM_LOCALID": str(rank.local_rank),
            "SLURM_NODEID": str(rank.host_rank),
            "SLURM_GTIDS": ",".join(map(str, host["ranks"])),
            "SLURM_CPUS_ON_NODE": str(host["slots"]),
            "SLURM_GPUS_ON_NODE": str(len(host["gpus"])) if host["gpus"] else None,
            "SLURM_STEP_GPUS": ",".join(gpus[position] for position in host["gpus"]) or None,
        }
