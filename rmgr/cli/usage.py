"""rmgr usage: what jobs have used, as a table, JSON, CSV or a Standard Workload Format trace."""

from __future__ import annotations

import csv
import math
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, islice

from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser, past_time, words_of
from rmgr.frontend.filters import check_names
from rmgr.frontend.output import percent, printable, show_json, show_table, warn, write
from rmgr.model.units import format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

_GROUPS = ("user", "project", "queue", "host", "name", "day", "week", "month")
_TIMES = ("slot_seconds", "cpu_seconds", "run_seconds", "suspended_seconds")
_FIGURES = ("attempts", "failed", *_TIMES, "peak_mem", "cancelled", "unstarted")
_GPU_FIGURES = ("gpu_seconds", "suspended_gpu_seconds", "gpus_unknown", "peak_gpu_mem")
_WASTES = ("cpu", "mem", "gpu")
_SWF_FAILED, _SWF_COMPLETED, _SWF_CANCELLED, _SWF_UNKNOWN = 0, 1, 5, -1


def run(argv: list[str]) -> int:
    parser = Parser(
        "usage", "Report what ended attempts have used.", "rmgr usage --by user,month --since 90d --csv"
    )
    parser.value(
        "--by", read=words_of(*_GROUPS), default=["user"], help=f"any of {', '.join(_GROUPS)}; default: user"
    )
    parser.value(
        "--since", read=past_time, metavar="TIME", help="like 2027-01-31, 09:00, or 7d for a week ago"
    )
    parser.value("--until", read=past_time, metavar="TIME", help="likewise; a date means its first instant")
    parser.value("-u", "--user", help="only this user's")
    parser.value("--project", help="only this project's")
    parser.value("-q", "--queue", help="only this queue's")
    parser.value("--host", help="only on this host")
    parser.switch("--waste", help="set what was booked against what was used, the most idle first")
    parser.json_switch()
    parser.switch("--csv", help="print CSV, in seconds and bytes")
    parser.switch("--swf", help="print each attempt in Standard Workload Format, for rmgr simulate")
    arguments = parser.read(argv)
    if arguments.json + arguments.csv + arguments.swf > 1:
        parser.error("give only one of --json, --csv and --swf")
    if arguments.waste and arguments.swf:
        parser.error("give only one of --waste and --swf")
    filters = {name: getattr(arguments, name) for name in ("user", "project", "queue", "since", "until")}
    if arguments.swf:
        attempts = (x for x in _items("/v1/attempts", **filters) if arguments.host in (None, *x["hosts"]))
        first = list(islice(attempts, 1))
        if not first:
            check_names(Connection(), arguments.user, arguments.queue, arguments.host, arguments.project)
        for line in swf_lines(chain(first, attempts)):
            write(line)
        return 0
    rows = list(_items("/v1/usage", by=arguments.by, host=arguments.host, **filters))
    if not rows:
        check_names(Connection(), arguments.user, arguments.queue, arguments.host, arguments.project)
    if arguments.waste:
        rows.sort(key=lambda row: [-_idle(row, what) for what in ("gpu", "cpu", "mem")])
    if arguments.json:
        show_json(rows)
    elif arguments.csv:
        _show_csv(arguments.by, rows, arguments.waste)
    elif arguments.waste:
        _show_waste(arguments.by, rows)
    else:
        _show_table(arguments.by, rows)
    return 0


def _items(path: str, **query: object) -> Iterator[Json]:
    connection, cursor, damaged = Connection(), None, 0
    while True:
        page = connection.get(path, **query, cursor=cursor)
        damaged += page.get("damaged", 0)
        yield from page["items"]
        if (cursor := page["next"]) is None:
            break
    if damaged:
        warn(f"damaged records of attempts that are left out: {damaged}; the master's log names them")


def _show_table(groups: list[str], rows: list[Json]) -> None:
    header = (
        *map(str.upper, groups),
        "ATTEMPTS",
        "FAILED",
        "CANCELLED",
        "UNSTARTED",
        "SLOT_TIME",
        "CPU",
        "RUN",
        "SUSPENDED",
        "PEAK_MEM",
        "GPU_TIME",
    )
    cells = (
        (
            *(row["group"].get(name) for name in groups),
            row["attempts"],
            row["failed"],
            row.get("cancelled", 0),
            row.get("unstarted", 0),
            *(format_duration(row[name]) for name in _TIMES),
            format_size(row["peak_mem"]),
            _gpu_time(row, "gpu_seconds"),
        )
        for row in rows
    )
    show_table(header, cells)


def _gpu_time(row: Json, name: str) -> str:
    if row.get(name) is None:
        return "unknown"
    return (">=" if row["gpus_unknown"] else "") + format_duration(row[name])


def _waste(row: Json, what: str) -> Json:
    return row.get("waste", {}).get(what) or {}


def _idle(row: Json, what: str) -> float:
    sums = _waste(row, what)
    return float(sums["booked"] - sums["used"]) if sums else 0.0


def _show_waste(groups: list[str], rows: list[Json]) -> None:
    def cells(row: Json, what: str) -> tuple[str | None, str | None]:
        if not (sums := _waste(row, what)):
            unknown = what == "gpu" and row.get("gpu_seconds") != 0
            return ("unknown", "unknown") if unknown else (None, None)
        booked = (
            f"{format_size(sums['booked'] / 3600)}*h" if what == "mem" else format_duration(sums["booked"])
        )
        return booked, percent(sums["used"] / sums["booked"])

    titles = (f"{what.upper()}_{column}" for what in _WASTES for column in ("BOOKED", "USED"))
    lines = (
        (
            *(row["group"].get(name) for name in groups),
            row["attempts"],
            *(cell for what in _WASTES for cell in cells(row, what)),
            _gpu_time(row, "suspended_gpu_seconds"),
        )
        for row in rows
    )
    show_table((*map(str.upper, groups), "ATTEMPTS", *titles, "GPU_SUSPENDED"), lines)


def _show_csv(groups: list[str], rows: list[Json], with_waste: bool) -> None:
    """What is unknown is an empty cell."""
    sums = [(what, key) for what in _WASTES for key in ("attempts", "booked", "used") if with_waste]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*groups, *_FIGURES, *_GPU_FIGURES, *(f"{what}_{key}" for what, key in sums)])
    for row in rows:
        labels = [_as_text(row["group"].get(name, "")) for name in groups]
        figures = [*(row.get(name, 0) for name in _FIGURES), *map(row.get, _GPU_FIGURES)]
        figures += [_waste(row, what).get(key) for what, key in sums]
        writer.writerow([*labels, *(None if value is None else round(value, 3) for value in figures)])


def _as_text(cell: str) -> str:
    """Returns the cell, with a leading apostrophe if a spreadsheet would take it for a formula."""
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def swf_lines(attempts: Iterable[Json]) -> Iterator[str]:
    """Yields an SWF trace of attempts that are sorted by end time. Users and queues become numbers in it."""
    records: list[tuple[float, int, str]] = []
    users: dict[str, int] = {}
    queues: dict[str, int] = {}
    last_end: dict[str, float] = {}
    for attempt in attempts:
        # A host that could not start it only made it wait longer.
        if attempt["task"] is None and (attempt["started_at"] or attempt["end_reason"] == "killed"):
            # A later attempt began to wait when the one before it ended.
            submitted = last_end.get(attempt["job"]) or _epoch(attempt["submitted_at"])
            last_end[attempt["job"]] = _epoch(attempt["ended_at"])
            user = users.setdefault(attempt["user"], len(users) + 1)
            queue = queues.setdefault(attempt["queue"], len(queues) + 1)
            records.append((submitted, len(records), _swf_fields(attempt, submitted, user, queue)))
    records.sort()
    start = int(records[0][0]) if records else 0
    yield from ("; Version: 2.2", "; Computer: rmgr", f"; MaxJobs: {len(records)}")
    yield from (f"; MaxRecords: {len(records)}", "; Preemption: No", f"; UnixStartTime: {start}")
    yield from (f"; Queue: {number} {printable(name)}" for name, number in queues.items())
    for number, (submitted, _, fields) in enumerate(records, 1):
        yield f"{number} {int(submitted) - start} {fields}"


def _swf_fields(attempt: Json, submitted: float, user: int, queue: int) -> str:
    """Returns fields 3 to 18 of an attempt's SWF line."""
    slots, unknown = max(attempt["slots"], 1), _SWF_UNKNOWN
    ran = [unknown] * 5
    if attempt["started_at"]:
        wait = max(0, round(_epoch(attempt["started_at"]) - submitted))
        # A run of under a second must not read as one that never happened.
        seconds = max(1, round(attempt["run_seconds"]))
        ran = [
            wait,
            seconds,
            slots,
            round(attempt["cpu_seconds"] / slots),
            attempt["peak_mem"] // 1024 // slots,
        ]
    limit = math.ceil(attempt["time_limit"]) if attempt["time_limit"] else unknown
    status = _SWF_COMPLETED if attempt["exit_code"] == 0 else _SWF_FAILED
    if attempt["end_reason"] == "killed":
        status = _SWF_CANCELLED
    return " ".join(
        map(str, [*ran, slots, limit, unknown, status, user, unknown, unknown, queue, *[unknown] * 3])
    )


def _epoch(instant: str) -> float:
    return datetime.fromisoformat(instant).timestamp()
