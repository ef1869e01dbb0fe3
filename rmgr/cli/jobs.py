"""rmgr jobs and rmgr why."""

from __future__ import annotations

import sys
from itertools import chain, islice, takewhile

from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser, job_id, words_of
from rmgr.frontend.filters import check_names
from rmgr.frontend.output import (
    BLOCK_ROWS,
    counted,
    local_time,
    percent,
    say,
    show_json,
    show_json_list,
    show_long_table,
    warn,
    with_local_times,
)
from rmgr.model.errors import Refusal
from rmgr.model.units import format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from collections.abc import Callable, Iterator

    from rmgr.client.messages import Json

STATES = ("pending", "running", "suspended", "unknown", "done", "failed", "cancelled")
_ATTEMPTS_SHOWN = 20
_ROW_CHARS = 60


def run(argv: list[str]) -> int:
    return {"jobs": _jobs, "why": _why}[argv[0]](argv)


def each_job(ids: list[str], ask: Callable[[str], Json]) -> Iterator[Json]:
    """Yields the answer for each id. It warns of an id that is refused, and continues with the rest."""
    for each in ids:
        try:
            yield ask(each)
        except Refusal as refusal:
            if refusal.status in (401, 503):
                raise
            warn(refusal.message if each in refusal.message else f"job {each}: {refusal.message}")


def _jobs(argv: list[str]) -> int:
    parser = Parser(
        "jobs", "List the unfinished jobs, or those named.", "rmgr jobs --user ada --state failed"
    )
    parser.job_ids("*")
    parser.switch("-a", "--all", help="finished jobs too")
    parser.value("-u", "--user", help="only this user's")
    parser.value("--state", read=words_of(*STATES), help=f"any of {', '.join(STATES)}, with commas")
    parser.value("-q", "--queue", help="only this queue's")
    parser.value("--project", help="only this project's")
    parser.value("--name", help="only those of this name, which may hold * and ?")
    parser.value("--host", help="only those on this host")
    parser.switch("--elements", help="arrays' started elements too")
    parser.switch("--by-element", help="with --state, also the arrays that have an element in that state")
    parser.switch("--usage", help="show their CPU time, memory and GPU use")
    parser.json_switch()
    arguments = parser.read(argv)
    connection = Connection()
    filters = {
        name: getattr(arguments, name) for name in ("user", "state", "queue", "project", "name", "host")
    }
    if arguments.ids:
        named = list(each_job(arguments.ids, lambda each: connection.get(path_of("jobs", each))))
        if not named:
            return 1
        listed, status = (
            _with_elements(connection, named, arguments, filters),
            int(len(named) < len(arguments.ids)),
        )
    else:
        switches = {"all": arguments.all or None, "elements": arguments.elements or None}
        switches["by_element"] = arguments.by_element or None
        listed, status = connection.items("/v1/jobs", **filters, **switches), 0
    first = list(islice(listed, BLOCK_ROWS))
    if not first:
        check_names(connection, arguments.user, arguments.queue, arguments.host, arguments.project)

    def any_has(what: Callable[[Json], object]) -> bool:
        """A column that no job has is left out, unless there may be more jobs to come."""
        return len(first) == BLOCK_ROWS or any(map(what, first))

    jobs = chain(first, listed)
    if arguments.json:
        show_json_list(jobs)
    elif arguments.usage and (first or not sys.stdout.isatty()):
        _show_usage(jobs, any_has(_count_gpus))
    elif first or not sys.stdout.isatty():
        _show(jobs, any_has(lambda job: job.get("project")), any_has(lambda job: job.get("row")))
    else:
        say(
            "No jobs."
            if arguments.all or arguments.state
            else "No unfinished jobs; --all lists the finished."
        )
    return status


def _with_elements(
    connection: Connection, named: list[Json], arguments: Namespace, filters: Json
) -> Iterator[Json]:
    for job in named:
        if _passes(job, arguments):
            yield job
        if arguments.elements and job["counts"] is not None:
            yield from connection.items("/v1/jobs", **filters, array=job["id"], all=True)


def _show(jobs: Iterator[Json], has_projects: bool, has_rows: bool) -> None:
    def line(job: Json) -> tuple[object, ...]:
        *cells, reason = _row(job)
        values = _values(job.get("row") or {})
        cells += [job.get("project")] * has_projects
        cells += [values if len(values) <= _ROW_CHARS else f"{values[: _ROW_CHARS - 3]}..."] * has_rows
        return (*cells, reason)

    titles = ("ID", "NAME", "USER", "QUEUE", "STATE", "SLOTS", "HOSTS", "TIME")
    show_long_table((*titles, *["PROJECT"] * has_projects, *["ROW"] * has_rows, "REASON"), map(line, jobs))


def _count_gpus(job: Json) -> int:
    return sum(len(host["gpus"]) for host in job["hosts"]) or job["request"]["gpus"]


def _show_usage(jobs: Iterator[Json], has_gpus: bool) -> None:
    def size(value: int | None) -> str | None:
        return None if value is None else format_size(value)

    def line(job: Json) -> tuple[object, ...]:
        id, name, user, _, state, slots, _, time, _ = _row(job)
        measured = job["cpu_seconds"] or job["peak_mem"]
        cpu = format_duration(job["cpu_seconds"]) if measured else None, percent(job.get("cpu_use"))
        mem = size(job["peak_mem"] or None), size(job["request"]["mem"])
        gpus = _count_gpus(job) or None, percent(job.get("gpu_use")), size(job.get("peak_gpu_mem"))
        return (id, name, user, state, slots, time, *cpu, *mem, *(gpus if has_gpus else ()))

    titles = ("ID", "NAME", "USER", "STATE", "SLOTS", "TIME", "CPU", "CPU_USE", "PEAK_MEM", "MEM")
    show_long_table((*titles, *(("GPUS", "GPU_USE", "GPU_MEM") if has_gpus else ())), map(line, jobs))


def _values(row: Json) -> str:
    def word(text: str) -> str:
        return text if text and text.isprintable() and " " not in text else repr(text)

    return " ".join(f"{word(column)}={word(value)}" for column, value in row.items())


def _passes(job: Json, arguments: Namespace) -> bool:
    if arguments.name is not None:
        from fnmatch import fnmatchcase

        if not fnmatchcase(job["name"], arguments.name.replace("[", "[[]")):
            return False
    counts = arguments.by_element and job["counts"]
    states = {state for state in counts if counts[state]} if counts else {job["state"]}
    return (
        arguments.user in (None, job["user"])
        and arguments.queue in (None, job["queue"])
        and arguments.project in (None, job.get("project"))
        and arguments.host in (None, *(host["name"] for host in job["hosts"]))
        and not states.isdisjoint(arguments.state or STATES)
    )


def _row(job: Json) -> tuple[object, ...]:
    names = [host["name"] for host in job["hosts"]]
    notes = [counted(job["counts"] or {})]
    if job["state"] != "done":
        notes += [
            reason["text"] for reason in job["reasons"] if not (notes[0] and reason["code"] == "elements")
        ]
    return (
        job["id"],
        job["name"],
        job["user"],
        job["queue"],
        job["state"],
        sum(host["slots"] for host in job["hosts"]) or job["request"]["slots"],
        _some(names),
        format_duration(job["run_seconds"]) if job["started_at"] else None,
        with_local_times("; ".join(filter(None, notes))),
    )


def _why(argv: list[str]) -> int:
    parser = Parser("why", "Explain why a job waits, is suspended or ended.", "rmgr why 41")
    parser.value("id", read=job_id, metavar="ID", help="a job, an array, or an element like 41.7")
    parser.json_switch()
    arguments = parser.read(argv)
    connection = Connection()
    why = connection.get(path_of("jobs", arguments.id, "why"))
    if arguments.json:
        show_json(why)
        return 0
    for line in _explanation(why):
        say(with_local_times(line))
    if why.get("row"):
        say(f"Its row: {_values(why['row'])}")
    for line in _attempts(connection, why["id"]):
        say(with_local_times(line))
    return 0


def _explanation(why: Json) -> Iterator[str]:
    yield why["summary"]
    yield from (f"  {reason['text']}" for reason in why["reasons"] if reason["text"] not in why["summary"])
    if why["resumes_when"]:
        yield "For it to resume:"
        yield from (f"  {reason['text']}" for reason in why["resumes_when"])
    if why["host_tests"]:
        yield "Hosts that cannot take it, with the nearest miss:"
        for test in why["host_tests"]:
            hosts = "1 host" if test["hosts"] == 1 else f"{test['hosts']} hosts, for example"
            yield f"  {hosts}: {test['nearest']['text']}"
    if why["expected_start"]:
        yield f"Expected to start by {local_time(why['expected_start'], seconds=True)}"


def _attempts(connection: Connection, job: str) -> Iterator[str]:
    """Yields lines that describe the job's ended attempts. An array has none of its own."""
    records = takewhile(lambda each: each["job"] == job, connection.items("/v1/attempts", job=job))
    attempts = [each for each in records if each["task"] is None]
    if len(attempts) > _ATTEMPTS_SHOWN:
        yield f"The last {_ATTEMPTS_SHOWN} of {len(attempts)} attempts that have ended:"
    elif attempts:
        yield "Attempts that have ended:"
    for attempt in attempts[-_ATTEMPTS_SHOWN:]:
        start, end = (local_time(attempt[field], seconds=True) for field in ("started_at", "ended_at"))
        period = f"from {start} to {end}" if start else f"at {end}"
        yield f"  {attempt['attempt']}: on {_some(list(attempt['hosts']))}, {period}: {attempt['end_text']}"


def _some(hosts: list[str]) -> str:
    return ",".join(hosts if len(hosts) <= 4 else [*hosts[:3], f"+{len(hosts) - 3}"])
