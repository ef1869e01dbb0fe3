"""rmgr stats: what a job asked for and used, and a better request."""

from __future__ import annotations

from rmgr.client.messages import path_of
from rmgr.client.transport import Connection
from rmgr.frontend.arguments import Parser, job_id
from rmgr.frontend.output import counted, percent, say, show_json, show_table
from rmgr.model.units import format_duration, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.client.messages import Json

_UNKNOWN = "unknown"
_SPREADS: tuple[tuple[str, str, Callable[[float], str | None]], ...] = (
    ("run_seconds", "time", format_duration),
    ("cpu_use", "CPU use", percent),
    ("peak_mem", "peak memory", format_size),
    ("gpu_use", "GPU use", percent),
    ("peak_gpu_mem", "peak GPU memory", format_size),
)


def run(argv: list[str]) -> int:
    parser = Parser(
        "stats", "Show what a job asked for and used, and suggest a better request.", "rmgr stats 41"
    )
    parser.value("id", read=job_id, metavar="ID", help="a job, an array, or an element like 41.7")
    parser.json_switch()
    arguments = parser.read(argv)
    stats = Connection().get(path_of("jobs", arguments.id, "stats"))
    if arguments.json:
        show_json(stats)
        return 0
    say(
        f"Job {stats['id']} ({stats['name']}) is {stats['state']}. It asked for {_request(stats['request'])}."
    )
    if stats["elements"]:
        _show_elements(stats["elements"], has_gpus=bool(stats["request"]["gpus"]))
    elif stats["attempts"]:
        _show_attempts(stats)
    else:
        say("It has not run.")
    if stats["suggestions"]:
        say(f"Next time, try: {' '.join(each['option'] for each in stats['suggestions'])}")
        for each in stats["suggestions"]:
            say(f"  {each['option']}: {each['text']}")
    for note in stats["notes"]:
        say(note)
    return 0


def _request(asked: Json) -> str:
    words = [f"{asked['slots']} slot{'s' * (asked['slots'] != 1)}"]
    if asked["mem"]:
        words.append(f"{format_size(asked['mem'])} of memory")
    if asked["gpus"]:
        size = f" of {format_size(asked['gpu_mem'])}" if asked["gpu_mem"] else ""
        words.append(f"{asked['gpus']} GPU{'s' * (asked['gpus'] != 1)}{size}")
    if asked["time"]:
        words.append(format_duration(asked["time"]))
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def _of(used: float | None, asked: float | None, write: Callable[[float], str]) -> str:
    return (_UNKNOWN if used is None else write(used)) + (f" of {write(asked)}" if asked else "")


def _show_attempts(stats: Json) -> None:
    attempts = stats["attempts"]
    has_gpus = stats["request"]["gpus"] or any(each["gpus"] for each in attempts)
    rows = []
    for each in attempts:
        use, seconds = each["cpu_use"], each["cpu_seconds"]
        gpus = (
            _of(each["gpu_seconds"], None, format_duration),
            _UNKNOWN if each["gpu_use"] is None else f"{percent(each['gpu_use'])} of {each['gpus']}",
            _of(each["peak_gpu_mem"], None, format_size),
        )
        rows.append(
            (
                each["attempt"],
                _of(each["run_seconds"], each["time_limit"], format_duration),
                _of(seconds, None, format_duration),
                _UNKNOWN if use is None else f"{percent(use)} of {each['slots']}",
                _of(each["peak_mem"], each["mem"], format_size),
                *(gpus if has_gpus else ()),
                each["end_text"] or stats["state"],
            )
        )
    titles = ("GPU_TIME", "GPU_USE", "GPU_MEM") if has_gpus else ()
    show_table(("ATTEMPT", "TIME", "CPU", "CPU_USE", "PEAK_MEM", *titles, "REASON"), rows)


def _show_elements(elements: Json, has_gpus: bool) -> None:
    if not elements["counted"]:
        say(f"None of its {elements['total']} elements has run to an end yet.")
        return
    ends = counted(elements["end_reasons"])
    say(f"The figures are for {elements['counted']} of its {elements['total']} elements. Their ends: {ends}.")
    rows = []
    for name, title, write in _SPREADS:
        if spread := elements[name]:
            rows.append((title, *(write(spread[key]) for key in ("min", "median", "max")), spread["max_job"]))
        elif has_gpus or "gpu" not in name:
            rows.append((title, _UNKNOWN, _UNKNOWN, _UNKNOWN, None))
    show_table(("FIGURE", "MIN", "MEDIAN", "MAX", "MAX_IN"), rows)
