"""Grid Engine's qstat."""

from __future__ import annotations

from collections.abc import Iterator

from rmgr.compat.columns import local, one_word, show, xml_text
from rmgr.compat.invocation import Invocation
from rmgr.compat.listing import (
    as_tools_need,
    check_users,
    elements,
    has_reason,
    index_of,
    number_of,
    phase,
    search,
    slots_of,
)
from rmgr.compat.options import Grammar
from rmgr.compat.sending import matching_queues
from rmgr.compat.sge.control import users_in
from rmgr.model.errors import invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

# A job whose host is out of reach is `r` in Grid Engine too. `t` is never shown: Parsl takes it for a failure.
_STATES = {"pending": "qw", "held": "hqw", "running": "r", "unknown": "r", "stopped": "s", "suspended": "S"}
_SELECTED = {"p": ("qw", "hqw"), "r": ("r", "dr"), "s": ("s", "S"), "h": ("hqw",), "z": ("z",)}
_HEADING = "job-ID  prior   name       user         state submit/start at     queue                          "
_PRIORITY = "0.00000"


def qstat(call: Invocation) -> int:
    options = Grammar("-f -xml -ne", "-j -u -s -q -g").read_only_options(call.words)
    if "-j" in options:
        from rmgr.compat.sge.details import describe_jobs

        return describe_jobs(call, options["-j"], "-xml" in options)
    letters, grouping = options.get("-s", "a"), options.get("-g", "")
    if letters.strip("prshzua") or grouping.strip("td"):
        raise invalid(f"-s takes p, r, s, h, z or a, and -g takes t or d, not {quoted(letters + grouping)}")
    users, finished_too = users_in(call, options.get("-u")), "z" in letters
    wholes = search(call.connection, users, all=finished_too)
    if not wholes:
        check_users(call, users)
    if "-q" in options:
        from fnmatch import fnmatchcase

        queues = [name.partition("@")[0] for name in options["-q"].split(",")]
        wholes = [job for job in wholes if any(fnmatchcase(job["queue"], name) for name in queues)]
        if not wholes:
            # Refused for a misspelt name.
            matching_queues(call.connection, [name or "*" for name in queues])
    wanted = [word for letter, words in _SELECTED.items() if letter in letters for word in words]
    jobs = [
        job
        for job in elements(call.connection, wholes, finished_too, fold="d" not in grouping)
        if state(job) in wanted or ("a" in letters and not job["finished"])
    ]
    # Parsl's query. It does know a held job.
    if not options:
        jobs = as_tools_need(jobs, held_too=False)
    jobs.sort(key=lambda job: job["state"] == "pending")
    if "-xml" in options:
        show(_as_xml(jobs))
    elif "-f" in options:
        show(_by_queue(call, jobs, "-ne" in options))
    elif jobs:
        show(_table(jobs, by_slots="t" in grouping))
    return 0


def state(job: Json) -> str:
    if job["finished"]:
        return "z"
    if has_reason(job, "ending"):
        return "dr"
    return "hqw" if has_reason(job, "dependency") else _STATES[phase(job)]


def _start(job: Json) -> str:
    moment = local(job["started_at"] or job["submitted_at"], "%m/%d/%Y %H:%M:%S")
    name = one_word(job["name"])
    return f"{number_of(job):>7} {_PRIORITY} {name:<10.10} {job['user']:<12} {state(job):<5} {moment}"


def _places(job: Json) -> list[tuple[str, int]]:
    hosts = [] if job["state"] == "pending" else job["hosts"]
    return [(f"{job['queue']}@{host['name']}", host["slots"]) for host in hosts]


def _first_place(job: Json) -> str:
    return next((place for place, _ in _places(job)), "")


def _tasks(job: Json) -> str:
    spans = index_of(job).split(",")
    return ",".join(f"{span}:1" if "-" in span and ":" not in span else span for span in spans)


def _table(jobs: list[Json], by_slots: bool) -> Iterator[str]:
    heading = f"{_HEADING}{'master' if by_slots else 'slots'} ja-task-ID"
    yield from (heading + " ", "-" * len(heading))
    for job in jobs:
        role = f"{'MASTER' * bool(_places(job)):<6}" if by_slots else f"{slots_of(job):>5}"
        yield f"{_start(job)} {_first_place(job):<30} {role} {_tasks(job)}".rstrip()
        if by_slots and job["request"]["pe"]:
            yield from (f"{'':66}{place:<30} SLAVE" for place, slots in _places(job) for _ in range(slots))


def _by_queue(call: Invocation, jobs: list[Json], only_used: bool) -> Iterator[str]:
    from rmgr.compat.sge.cluster import architecture, load_average

    rows: dict[str, list[tuple[Json, int]]] = {}
    for job in jobs:
        for place, slots in _places(job):
            rows.setdefault(place, []).append((job, slots))
    default = call.connection.get("/v1/cluster")["default_queue"]
    yield "queuename                      qtype resv/used/tot. load_avg arch          states"
    for host in call.connection.items("/v1/hosts"):
        # The API does not say which hosts a queue has, so an idle host is shown once.
        places = [place for place in rows if place.endswith(f"@{host['name']}")]
        for place in places or ([] if only_used else [f"{default}@{host['name']}"]):
            use = f"0/{host['slots']['used']}/{host['slots']['total']}"
            letter = {"ok": "", "reserved": "", "busy": "a", "closed": "d", "locked": "s"}.get(
                host["status"], "u"
            )
            yield "-" * 81
            yield f"{place:<30} BIP   {use:<14} {load_average(host):<8} {architecture(host):<13} {letter}"
            yield from (
                f"{_start(job)} {slots:>5} {_tasks(job)}".rstrip() for job, slots in rows.get(place, ())
            )
    if waiting := [job for job in jobs if job["state"] == "pending"]:
        yield from ("", "#" * 76, " - PENDING JOBS" * 5, "#" * 76)
        yield from (f"{_start(job)} {slots_of(job):>5} {_tasks(job)}".rstrip() for job in waiting)


def _as_xml(jobs: list[Json]) -> Iterator[str]:
    yield from ("<?xml version='1.0'?>", "<job_info>")
    for section, pending in (("queue_info", False), ("job_info", True)):
        yield f"  <{section}>"
        for job in (job for job in jobs if (job["state"] == "pending") == pending):
            moment = local(job["started_at"] or job["submitted_at"], "%Y-%m-%dT%H:%M:%S")
            fields = {
                "JB_job_number": number_of(job),
                "JAT_prio": _PRIORITY,
                "JB_name": job["name"],
                "JB_owner": job["user"],
                "state": state(job),
                "JB_submission_time" if pending else "JAT_start_time": moment,
                "queue_name": _first_place(job),
                "slots": slots_of(job),
            } | ({"tasks": _tasks(job)} if index_of(job) else {})
            yield f'    <job_list state="{"pending" if pending else "running"}">'
            yield from (f"      <{tag}>{xml_text(value)}</{tag}>" for tag, value in fields.items())
            yield "    </job_list>"
        yield f"  </{section}>"
    yield "</job_info>"
