"""The jobs and steps that a command's ids and filters stand for."""

from __future__ import annotations

import re

from rmgr.compat.listing import MAX_ELEMENTS, elements, find_job, index_of, note_of, search
from rmgr.compat.slurm import jobvalues, notes
from rmgr.compat.slurm.ids import read_id, split_ids
from rmgr.model.errors import invalid, quoted
from rmgr.model.limits import MAX_PAGE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection
    from rmgr.compat.invocation import Invocation

# So that the ids fit the line of a request.
_IDS_AT_ONCE = MAX_PAGE // 5
# What a job has for each filter. It passes if any of that is in the option's list.
_FILTERS: dict[str, Callable[[Json], Iterable[str]]] = {
    "name": lambda job: [job["name"]],
    "partition": lambda job: jobvalues.partition(job).split(","),
    "account": lambda job: [jobvalues.account(job)],
    "qos": lambda job: [jobvalues.qos(job)],
    "reservation": lambda job: [job["request"]["reservation"]],
    "licenses": lambda job: job["request"]["use"],
    "wckey": lambda job: [note_of(job, notes.WCKEY)],
    "constraints": lambda job: [note_of(job, notes.CONSTRAINT)],
    "group": jobvalues.group_of,
}


class Wanted:
    """Options by their long names. `ids` has the steps that were named of each job, and None for all of it."""

    def __init__(self, call: Invocation, options: Mapping[str, str], ids: Iterable[str] = ()) -> None:
        self._call = call
        self.ids: dict[str, set[str] | None] = {}
        for word in (word for text in ids for word in split_ids(text)):
            job, dot, step = word.partition(".")
            if dot and not re.fullmatch("[0-9]{1,9}|batch|extern|interactive", step):
                raise invalid(f"Invalid job id {quoted(word)}")
            for job_id in read_id(job):
                steps = self.ids.get(job_id, set())
                self.ids[job_id] = steps | {step} if dot and steps is not None else None
        self.users = [_user_name(word) for word in options.get("user", "").split(",") if word]
        if "me" in options:
            self.users = [call.user]
        # A job's name may hold a comma.
        self._lists = {name: {options[name], *options[name].split(",")} for name in options.keys() & _FILTERS}
        self._nodes: set[str] | None = None
        if "nodelist" in options:
            from rmgr.compat.invocation import this_host
            from rmgr.compat.slurm.hostlists import from_option

            names = from_option(options["nodelist"])
            self._nodes = {(this_host() if name == "localhost" else name).lower() for name in names}

    def jobs(self, since: str | None = None) -> list[Json]:
        """Jobs and whole arrays: those that were named, or else the unfinished ones and those that ended `since`."""
        connection = self._call.connection
        if self.ids:
            # An element that is named beside its array would have two rows.
            ids = [it for it in self.ids if "." not in it or it.partition(".")[0] not in self.ids]
            return [job for job_id in ids if (job := find_job(connection, job_id))]
        names = self._lists.get("name", ())
        name = next(iter(names)) if len(names) == 1 else None
        return search(connection, set(self.users) or [None], name, since=since)

    def passes(self, job: Json) -> bool:
        if self.users and job["user"] not in self.users:
            return False
        if self._nodes is not None:
            from rmgr.compat.slurm.hostlists import is_named

            if not any(is_named(host["name"], self._nodes) for host in job["hosts"]):
                return False
        return all(not listed.isdisjoint(_FILTERS[name](job)) for name, listed in self._lists.items())

    def rows(self, jobs: Iterable[Json], finished_too: bool, fold: bool = True) -> list[Json]:
        return [
            row
            for job in jobs
            for row in rows_of(self._call.connection, job, finished_too, fold)
            if self.passes(row)
        ]

    def steps_named(self, job: Json) -> set[str] | None:
        return self.ids.get(job["id"], self.ids.get(job["id"].partition(".")[0]))


def _user_name(word: str) -> str:
    if not (word.isascii() and word.isdigit() and len(word) < 11):
        return word
    import pwd

    try:
        return pwd.getpwuid(int(word)).pw_name
    except (KeyError, OverflowError):
        return word


def rows_of(connection: Connection, job: Json, finished_too: bool, fold: bool = True) -> list[Json]:
    """The job, or an array's elements. With `fold`, those that wait share a row, as do those that never ran."""
    if job["counts"] is None:
        return [job]
    rows, dropped = [], []
    for row in elements(connection, [job], finished_too, fold):
        index = index_of(row)
        if row["state"] == "cancelled" and not row["attempt"]:
            # One that has no record ended for its array's reason.
            row["reasons"] = row["reasons"] or (job["reasons"] if job["finished"] else [])
            if fold and index.isdigit():
                dropped.append(row)
                continue
        elif ":" in index and job["counts"]["pending"] <= MAX_ELEMENTS:
            # Slurm spells a range with a step out, and submitit reads no other form.
            from rmgr.compat.listing import indices_in

            row["id"] = f"{job['id']}.{_ranges(indices_in(index))}"
        rows.append(row)
    if dropped:
        indices = _ranges(sorted(int(index_of(row)) for row in dropped))
        rows.append(dropped[-1] | {"id": f"{job['id']}.{indices}", "request": job["request"]})
    return rows


def _ranges(indices: list[int]) -> str:
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ",".join("-".join(map(str, run)) for run in runs)


def steps_by_job(connection: Connection, jobs: Iterable[Json]) -> dict[str, list[Json]]:
    found: dict[str, list[Json]] = {}
    for step in _steps(connection, list(dict.fromkeys(job["id"] for job in jobs if job["steps"]))):
        found.setdefault(step["job"], []).append(step)
    return found


def _steps(connection: Connection, ids: list[str]) -> Iterator[Json]:
    for start in range(0, len(ids), _IDS_AT_ONCE):
        yield from connection.items("/v1/steps", jobs=",".join(ids[start : start + _IDS_AT_ONCE]))


def unknown_users(call: Invocation, users: Iterable[str]) -> list[str]:
    """For a search that found nothing."""
    from rmgr.compat.listing import check_users
    from rmgr.model.errors import Refusal

    unknown = []
    for user in users:
        try:
            check_users(call, [user])
        except Refusal as refusal:
            if refusal.code != "not_found":
                raise
            unknown.append(user)
    return unknown
