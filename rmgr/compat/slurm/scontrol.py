"""scontrol."""

from __future__ import annotations

import os
import sys
from functools import partial

from rmgr.client.messages import path_of
from rmgr.compat.invocation import Invocation, complain
from rmgr.compat.listing import find_job, has_reason, index_of, note_of, recently, search
from rmgr.compat.slurm import VERSION, details, hostlists, nodes, notes, readers, updates
from rmgr.compat.slurm.finding import Wanted, rows_of
from rmgr.compat.slurm.getopt import LongOptions
from rmgr.compat.slurm.ids import read_id, split_ids
from rmgr.compat.slurm.squeue import LISTED_SECONDS, NO_SUCH_JOB
from rmgr.frontend.output import printable, say, write
from rmgr.model.errors import Refusal, invalid
from rmgr.model.hostnames import fold_in_order, natural_key

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from rmgr.client.messages import Json

_OPTIONS = LongOptions(
    "all|a clusters|cluster|M= details|d federation hide json? local oneliner|o quiet|Q verbose|v yaml?"
)
_MONITORING_SECONDS = 30
_FINISHED, _PENDING = "Job has already finished", "Job is pending execution"
_NO_JOBS = "No jobs in the system"
_INSTEAD = {
    "create": "rmgr reserve makes a reservation, and the configuration has the partitions",
    "delete": "rmgr unreserve ends a reservation, and the configuration has the partitions",
    "requeuehold": "requeue the job, and hold it if it is still pending",
    "top": "use scontrol update JobId=ID Priority=N",
}


def scontrol(call: Invocation) -> int:
    given, words = _OPTIONS.read(call.words, anywhere=True)
    return readers.answering(lambda: _Control(call, dict(given)).run(words), "scontrol: error")


def _completed(word: str, known: Iterable[str]) -> str | None:
    """Keywords are read in any letter case, and may be cut short."""
    return next((name for name in known if word and name.startswith(word.lower())), None)


def _failed(text: str) -> int:
    complain(text)
    return 1


class _Control:
    def __init__(self, call: Invocation, options: dict[str, str]) -> None:
        self._call, self._options = call, options

    def run(self, words: list[str]) -> int:
        if not words:
            raise invalid("give a command, such as show job; there is no interactive mode")
        readers.check_common(self._call, self._options)
        commands: dict[str, Callable[[list[str]], int]] = {
            "show": self._show,
            "hold": partial(self._each_job, self._hold),
            "uhold": partial(self._each_job, self._hold),
            "release": partial(self._each_job, self._release),
            "requeue": self._requeue_jobs,
            "suspend": partial(self._each_job, self._suspend),
            "resume": partial(self._each_job, self._resume),
            "update": self._update,
            "ping": self._ping,
            "reconfigure": self._reconfigure,
            "version": self._version,
            "write": self._write,
        }
        if words[0].lower() in _INSTEAD:
            raise invalid(f"{words[0]} is not supported; {_INSTEAD[words[0].lower()]}")
        command = _completed(words[0], commands) if len(words[0]) > 2 else None
        return commands[command](words[1:]) if command else _failed(f"invalid keyword: {words[0]}")

    # Showing.

    def _show(self, words: list[str]) -> int:
        entities: dict[str, Callable[[str], int]] = {
            **dict.fromkeys(("jobs", "jobid"), self._show_jobs),
            **dict.fromkeys(("nodes", "nodename"), self._show_nodes),
            **dict.fromkeys(("partitions", "partitionname"), self._show_partitions),
            **dict.fromkeys(("reservations", "reservationname"), self._show_reservations),
            "configuration": self._show_config,
            "hostnames": self._show_hostnames,
            "hostlist": partial(self._show_hostlist, list),
            "hostlistsorted": partial(self._show_hostlist, partial(sorted, key=natural_key)),
        }
        if not words:
            return _failed("too few arguments for keyword:show")
        typed, _, attached = words[0].partition("=")
        if len(named := [word for word in (attached, *words[1:]) if word]) > 1:
            return _failed("too many arguments for keyword:show")
        if not (entity := _completed(typed, entities)):
            return _failed(f"invalid entity:{typed} for keyword:show")
        if not entity.startswith(("job", "host")):
            self._call.give_up_after(readers.BRIEFLY if entity == "configuration" else _MONITORING_SECONDS)
        return entities[entity]("".join(named))

    def _print(self, records: Iterable[list[str]], none: str) -> int:
        between, end = (" ", "") if "oneliner" in self._options else ("\n   ", "\n")
        write("\n".join(between.join(map(printable, record)) + end for record in records) or none)
        return 0

    def _show_jobs(self, named: str) -> int:
        jobs = Wanted(self._call, {}, [named]).jobs(recently(LISTED_SECONDS))
        if named and not jobs:
            return _failed(NO_SUCH_JOB)
        records = []
        for job in jobs:
            rows = rows_of(self._call.connection, job, finished_too=True)
            # As in Slurm, those that wait come first, and then the latest.
            rows.sort(key=lambda row: -int(index) if (index := index_of(row)).isdigit() else -float("inf"))
            records += [details.job_record(row, job["request"]["array_limit"]) for row in rows]
        return self._print(records, _NO_JOBS)

    def _show_nodes(self, named: str) -> int:
        hosts = nodes.find_nodes(self._call.connection, named)
        known = {
            alias
            for host in hosts
            for alias in (host["name"].lower(), host["name"].lower().partition(".")[0])
        }
        missing = [name for name in hostlists.expand(named) if name.lower() not in known]
        if hosts or not missing:
            self._print(map(details.node_record, hosts), "No nodes in the system")
        for name in missing:
            say(f"Node {name} not found")
        return int(bool(missing))

    def _show_named(
        self, kind: str, named: str, items: list[Json], record: Callable[[Json], list[str]]
    ) -> int:
        found = [item for item in items if named in ("", item["name"])]
        if named and not found:
            say(f"{kind} {named} not found")
            return 1
        return self._print(map(record, found), f"No {kind.lower()}s in the system")

    def _show_partitions(self, named: str) -> int:
        connection = self._call.connection
        queues, hosts = list(connection.items("/v1/queues")), nodes.find_nodes(connection)
        return self._show_named(
            "Partition", named, queues, lambda it: details.partition_record(it, queues, hosts)
        )

    def _show_reservations(self, named: str) -> int:
        reservations = list(self._call.connection.items("/v1/reservations"))
        return self._show_named("Reservation", named, reservations, details.reservation_record)

    def _show_config(self, _: str) -> int:
        connection = self._call.connection
        lines = details.config_lines(connection.get("/v1/cluster"), list(connection.items("/v1/queues")))
        write("\n".join(map(printable, lines)))
        return 0

    def _show_hostnames(self, named: str) -> int:
        text = named or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
        if names := hostlists.expand(text):
            write("\n".join(map(printable, names)))
        else:
            complain("scontrol: error: host list is empty")
        return 0

    def _show_hostlist(self, order: Callable[[list[str]], list[str]], named: str) -> int:
        if not named:
            raise invalid("give a list of hosts, or the path of a file that has one")
        say(fold_in_order(order(hostlists.from_option(named))))
        return 0

    # The cluster.

    def _ping(self, _: list[str]) -> int:
        self._call.give_up_after(readers.BRIEFLY)
        try:
            name = self._call.connection.get("/v1/cluster")["name"]
        except Refusal as refusal:
            if refusal.status != 503:
                raise
            say(f"Slurmctld(primary) at {self._call.connection.masters.endpoints[0].name} is DOWN")
            return _failed(f"scontrol: error: {refusal.message}")
        say(f"Slurmctld(primary) at {name} is UP")
        return 0

    def _reconfigure(self, _: list[str]) -> int:
        for warning in self._call.connection.post("/v1/config/reload")["warnings"]:
            complain(f"scontrol: warning: {warning}")
        return 0

    def _version(self, _: list[str]) -> int:
        say(f"slurm {VERSION}")
        return 0

    def _update(self, words: list[str]) -> int:
        if len(words) > 1 and "=" not in words[0] + words[1]:
            words = [f"{words[0]}={words[1]}", *words[2:]]
        keys = {word.partition("=")[0].lower() for word in words}
        if keys & {"nodename", "node"}:
            updates.update_nodes(self._call.connection, words)
        elif keys & {"jobid", "job"}:
            settings = updates.read_settings(words, updates.JOB_KEYS)
            change = partial(self._change, settings, updates.job_changes(settings))
            return self._each_job(change, [settings["JobId"]])
        elif keys & {"partitionname", "partition"}:
            updates.update_partition(self._call.connection, words)
        else:
            raise invalid("No valid entity in update command; give JobId=, NodeName= or PartitionName=")
        return 0

    # Jobs. Each action returns why it was not done, if so.

    def _ids(self, words: list[str]) -> list[str]:
        ids = []
        for key, equals, value in (word.partition("=") for word in words):
            if equals and key.lower() in ("name", "jobname"):
                named = search(self._call.connection, [self._call.user], value)
                if not (own := [job["id"] for job in named if job["name"] == value]):
                    raise invalid(f"you have no unfinished job named {value}")
                ids += own
            else:
                listed = value if equals and key.lower() in ("job", "jobid") else key + equals + value
                ids += [job_id for word in split_ids(listed) for job_id in read_id(word)]
        if not ids:
            raise invalid("give a job's id")
        return list(dict.fromkeys(ids))

    def _each_job(self, action: Callable[[Json], str | None], words: list[str]) -> int:
        status = 0
        for job_id in self._ids(words):
            try:
                job = find_job(self._call.connection, job_id)
                problem = action(job) if job else "Invalid job id specified"
            except Refusal as refusal:
                if refusal.status == 503:
                    raise
                problem = (
                    "Access/permission denied: " if refusal.code == "forbidden" else ""
                ) + refusal.message
            if problem:
                status = _failed(f"{problem} for job {job_id.replace('.', '_')}")
        return status

    def _post(self, job: Json, action: str, body: Json | None = None) -> None:
        self._call.connection.post(path_of("jobs", job["id"], action), body)

    def _hold(self, job: Json) -> str | None:
        if job["finished"] or job["hosts"]:
            return _FINISHED if job["finished"] else "Job is no longer pending execution"
        self._post(job, "hold")
        return None

    def _release(self, job: Json) -> str | None:
        if job["finished"]:
            return _FINISHED
        if job["state"] == "pending" and has_reason(job, "user"):
            self._post(job, "resume")
        self._post(job, "release")
        return None

    def _suspend(self, job: Json) -> str | None:
        if job["finished"] or job["state"] == "pending":
            return _FINISHED if job["finished"] else _PENDING
        self._post(job, "suspend")
        return None

    def _resume(self, job: Json) -> str | None:
        if job["finished"]:
            return _FINISHED
        if not (has_reason(job, "user") or job["counts"]):
            why = job["state"] == "suspended" and "; ".join(reason["text"] for reason in job["reasons"])
            return f"Job was not suspended by a user ({why})" if why else "Job is not suspended"
        self._post(job, "resume")
        return None

    def _requeue_jobs(self, words: list[str]) -> int:
        if os.environ.get("RMGR_JOB_ID") in self._ids(words):
            import signal

            # An eviction that the job answers so may be sending this already.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return self._each_job(self._requeue, words)

    def _requeue(self, job: Json) -> str | None:
        is_own = job["id"] == os.environ.get("RMGR_JOB_ID") and not job["finished"]
        # Only --no-requeue keeps a job from requeuing itself.
        may_ask = job["request"]["rerunnable"] or (
            (is_own or job["finished"]) and not note_of(job, notes.SUBMITTED_BY)
        )
        if job["state"] == "pending" and not is_own:
            return _PENDING
        if not may_ask:
            return "Requested operation is presently disabled"
        if is_own:
            from rmgr.frontend.launcher import requeue_this_job

            requeue_this_job()
        else:
            self._post(job, "requeue", {})
        return None

    def _change(self, settings: dict[str, str], changes: Json, job: Json) -> str | None:
        if job["finished"]:
            return _FINISHED
        if "TimeLimit" in settings:
            changes = changes | {"time": updates.new_time_limit(job, settings["TimeLimit"])}
        if changes:
            self._call.connection.change("PATCH", path_of("jobs", job["id"]), changes)
        return self._hold(job) if settings.get("Priority") == "0" else None

    def _write(self, words: list[str]) -> int:
        if len(words) not in (2, 3) or not _completed(words[0], ["batch_script"]):
            raise invalid("only write batch_script ID [FILE|-] is supported")
        return self._each_job(partial(self._write_script, "".join(words[2:])), words[1:2])

    def _write_script(self, path: str, job: Json) -> str | None:
        from base64 import b64decode

        found = self._call.connection.get(path_of("jobs", job["id"], "environment"))
        if found["script"] is None:
            return "There is no batch script"
        script = b64decode(found["script_base64"]) if found["script_base64"] else found["script"].encode()
        if path == "-":
            sys.stdout.buffer.write(script)
            return None
        path = path or f"slurm-{job['id'].replace('.', '_')}.sh"
        try:
            with open(path, "wb") as file:
                file.write(script)
        except OSError as error:
            return f"Cannot write {path}: {error.strerror}"
        say(f"batch script for job {job['id'].replace('.', '_')} written to {path}")
        return None
