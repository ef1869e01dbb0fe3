"""scancel."""

from __future__ import annotations

import sys

from rmgr.client.messages import path_of
from rmgr.compat.invocation import Invocation, complain
from rmgr.compat.listing import element_ids, find_job, has_reason, index_of, number_of
from rmgr.compat.slurm import jobvalues, readers
from rmgr.compat.slurm.finding import Wanted, unknown_users
from rmgr.compat.slurm.getopt import LongOptions
from rmgr.compat.slurm.states import is_among, read_state, state_of
from rmgr.model.errors import Refusal, invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_OPTIONS = LongOptions(
    "account|A= batch|b clusters|cluster|M= ctld full|f hurry|H interactive|i me name|jobname|n= nodelist|w= "
    "partition|p= qos|q= quiet|Q reservation|R= signal|s= state|t= user|u= verbose|v wckey="
)
_OF_THE_MASTER = {"me", "user", "name", "partition", "state"}
_FILTERS = _OF_THE_MASTER | {"account", "nodelist", "qos", "reservation", "wckey"}
_STATES = {"PENDING": ["pending"], "RUNNING": ["running", "unknown"], "SUSPENDED": ["suspended"]}
_KILL, _CONT, _STOP = 9, 18, 19
_NO_CONTROLLER_STATUS = 8
_UNKNOWN, _OVER = "Invalid job id specified", "Job/step already completing or completed"


def scancel(call: Invocation) -> int:
    given, words = _OPTIONS.read(call.words, anywhere=True)
    options = readers.from_environment(
        SCANCEL_ACCOUNT="account",
        SCANCEL_NAME="name",
        SCANCEL_PARTITION="partition",
        SCANCEL_QOS="qos",
        SCANCEL_STATE="state",
        SCANCEL_USER="user",
        SCANCEL_WCKEY="wckey",
    ) | dict(given)
    # A shell's variable that is not set must not turn into "all of my jobs".
    for name in options.keys() & _FILTERS - {"me"}:
        if not options[name].strip(", "):
            raise invalid(f"--{name} is empty")
    if not all(word.strip(", ") for word in words) or not (words or options.keys() & _FILTERS):
        raise invalid("No job identification provided")
    prefix = "scancel: error: Kill job error" + (f" on job id {words[0]}" if words else "")
    return readers.answering(
        lambda: _Cancel(call, options, words).run(), prefix, status=_NO_CONTROLLER_STATUS
    )


def _read_states(text: str) -> set[str]:
    states = {word: read_state(word) for word in text.split(",") if word}
    for word in (word for word, state in states.items() if state not in _STATES):
        raise invalid(f"Invalid job state specified: {quoted(word)}; give PENDING, RUNNING or SUSPENDED")
    return set(filter(None, states.values()))


class _Cancel:
    def __init__(self, call: Invocation, options: dict[str, str], words: list[str]) -> None:
        self._call, self._options, self._status = call, options, 0
        self._states = _read_states(options.get("state", ""))
        self._signal: int | None = None
        if "signal" in options:
            from rmgr.model.units import parse_signal

            self._signal = None if (number := parse_signal(options["signal"])) == _KILL else number
        self._wanted = Wanted(call, options, words)
        readers.check_common(call, options)

    def run(self) -> int:
        options, wanted = self._options, self._wanted
        if not wanted.ids:
            for user in unknown_users(self._call, wanted.users):
                raise invalid(f"Invalid user name: {user}")
            if not wanted.users and self._call.user != "root":
                wanted.users = [self._call.user]
        if wanted.ids and options.keys().isdisjoint(_FILTERS):
            for job_id, steps in wanted.ids.items():
                self._act(job_id, steps)
        elif self._master_can_match():
            self._kill_matching()
        else:
            for job_id, steps in self._chosen():
                self._act(job_id, steps)
        return self._status

    def _master_can_match(self) -> bool:
        options = self._options
        plain = set(options.get("name", "")).isdisjoint("*?,") and "," not in options.get("partition", "")
        simple = options.keys() - {"clusters", "ctld", "hurry", "quiet"} <= _OF_THE_MASTER
        return plain and simple and not self._wanted.ids

    def _kill_matching(self) -> None:
        options = self._options
        matching: Json = {"name": options.get("name"), "queue": options.get("partition")}
        matching["state"] = [own for state in self._states for own in _STATES[state]]
        for user in self._wanted.users or ["*"]:
            try:
                done = self._call.connection.post("/v1/jobs/-/kill", {"matching": matching | {"user": user}})
            except Refusal as refusal:
                if refusal.code != "forbidden":
                    raise
                raise invalid(f"Access/permission denied: {refusal.message}") from None
            for refused in done["refused"]:
                self._fail(refused["id"], refused["detail"])

    def _chosen(self) -> list[tuple[str, set[str] | None]]:
        """What waits comes first, so that it does not start in the place of what has been cancelled."""
        wanted, chosen = self._wanted, []
        jobs = [job for job in wanted.jobs() if not job["finished"]]
        if self._states or "nodelist" in self._options:
            jobs = wanted.rows(jobs, finished_too=False)
        for job in sorted(filter(wanted.passes, jobs), key=lambda job: job["state"] != "pending"):
            if self._states and not is_among(state_of(job, completing=False), self._states):
                continue
            if not (self._signal and job["state"] == "pending"):
                ids = element_ids(str(number_of(job)), index_of(job))
                chosen += [(job_id, wanted.steps_named(job)) for job_id in ids]
        return chosen

    def _act(self, job_id: str, steps: set[str] | None) -> None:
        job = find_job(self._call.connection, job_id)
        if "verbose" in self._options:
            action = f"Signal {self._signal} to" if self._signal else "Terminating"
            complain(f"scancel: {action} job {job_id.replace('.', '_')}")
        if job is None or job["finished"]:
            if self._signal and "quiet" not in self._options:
                self._fail(job_id, _UNKNOWN)
            elif "verbose" in self._options:
                self._complain(job_id, _OVER if job else _UNKNOWN)
            return
        if "interactive" in self._options and not self._is_confirmed(job):
            return
        for step in [None] if steps is None else sorted(steps):
            try:
                self._send(job, step)
            except Refusal as refusal:
                if refusal.status == 503:
                    raise
                cause = {"forbidden": "Access/permission denied: ", "not_found": f"{_UNKNOWN}: "}
                self._fail(job_id, cause.get(refusal.code, "") + refusal.message)

    def _send(self, job: Json, step: str | None) -> None:
        post, path, number = self._call.connection.post, path_of("jobs", job["id"]), self._signal
        if step not in (None, "batch"):
            post(f"{path}/steps/{step}/kill", {"signal": number})
        elif number is None:
            post(f"{path}/kill", {})
        elif number == _STOP or (number == _CONT and has_reason(job, "user")):
            # A stop behind the agent's back would leave the job reported as running.
            post(f"{path}/{'suspend' if number == _STOP else 'resume'}")
        else:
            to = "script" if step or "batch" in self._options else "tasks"
            post(f"{path}/kill", {"signal": number, "to": None if "full" in self._options else to})

    def _is_confirmed(self, job: Json) -> bool:
        action = f"Send signal {self._signal} to" if self._signal else "Cancel"
        what = f"job_id={jobvalues.job_id(job)} name={job['name']!r} partition={job['queue']}"
        print(f"{action} {what} [y/n]? ", end="", flush=True)
        return sys.stdin.readline().strip().lower().startswith("y")

    def _complain(self, job_id: str, cause: str) -> None:
        complain(f"scancel: error: Kill job error on job id {job_id.replace('.', '_')}: {cause}")

    def _fail(self, job_id: str, cause: str) -> None:
        self._complain(job_id, cause)
        self._status = 1
