"""rmgr steps."""

from __future__ import annotations

from datetime import UTC, datetime

from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser, job_id
from rmgr.frontend.output import local_time, show_json, show_table
from rmgr.model.hostnames import fold_in_order
from rmgr.model.units import format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json


def _row(step: Json) -> tuple[object, ...]:
    ended = datetime.fromisoformat(step["ended_at"]) if step["ended_at"] else datetime.now(UTC)
    seconds = (ended - datetime.fromisoformat(step["started_at"])).total_seconds()
    return (
        step["number"],
        step["name"],
        step["state"],
        f"signal {step['signal']}" if step["signal"] else step["exit_code"],
        sum(host["tasks"] for host in step["hosts"]),
        local_time(step["started_at"], seconds=True),
        format_duration(max(0, round(seconds))),
        step["cpu_seconds"] and format_duration(round(step["cpu_seconds"], 1)),
        step["peak_mem"] and format_size(step["peak_mem"]),
        fold_in_order(host["name"] for host in step["hosts"]),
    )


def run(argv: list[str]) -> int:
    parser = Parser(
        "steps", "List the steps that a job has started with rmgr launch or srun.", "rmgr steps 41"
    )
    parser.value("id", read=job_id, metavar="ID", help="a job, or an element like 41.7")
    parser.json_switch()
    arguments = parser.read(argv)
    connection = Connection()
    steps = list(connection.items("/v1/steps", jobs=connection.get(path_of("jobs", arguments.id))["id"]))
    if arguments.json:
        show_json(steps)
    else:
        show_table(
            ("STEP", "NAME", "STATE", "EXIT", "TASKS", "STARTED", "TIME", "CPU", "MEM", "HOSTS"),
            map(_row, steps),
        )
    return 0
