"""Fills in the patterns of a job's paths and variables that only the master knows."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from rmgr.model.hostnames import fold_in_order
from rmgr.model.patterns import OF_THE_MASTER, PADDED, fill_words, numeric_id
from rmgr.model.placement import fold_counts, ranks_on
from rmgr.model.records import JobRecord, Launch, Part


def filled(record: JobRecord, part: Part | None) -> Launch:
    launch = record.launch
    if not (launch.env_patterns or "%{" in f"{launch.stdin} {launch.stdout} {launch.stderr}"):
        return launch
    paths = {"stdin": launch.stdin, "stdout": launch.stdout, "stderr": launch.stderr}
    value_of = partial(_value, record, part or next(iter(record.parts), Part("", 0)))
    variables = ((name, fill_words(pattern, value_of), pattern) for name, pattern in launch.env_patterns)
    return replace(
        launch,
        **{name: path and fill_words(path, value_of) for name, path in paths.items()},
        env_patterns=tuple((name, value) for name, value, pattern in variables if value or not pattern),
    )


def ranks_of(record: JobRecord, part: Part) -> int:
    needs = record.needs
    return ranks_on(
        part.slots, part.tasks if needs.tasks or needs.tasks_per_host else None, needs.cpus_per_task
    )


def _value(record: JobRecord, part: Part, word: str) -> str | None:
    if padded := PADDED.fullmatch(word):
        # The agent tells by %a that each element has a file of its own.
        width, rest = int(padded[1]), f"%{padded[2]}"
        if padded[2] == "numeric_id":
            return f"{numeric_id(record.number, record.index):0{width}}"
        return "0" * (width - len(str(record.number if padded[2] == "A" else record.index or 0))) + rest
    return str(_known(record, part, word)).replace("%", "%%") if word in OF_THE_MASTER else None


def _known(record: JobRecord, part: Part, word: str) -> object:
    parts = record.parts
    match word:
        case "numeric_id":
            return numeric_id(record.number, record.index)
        case "host_list":
            return fold_in_order(it.host for it in parts)
        case "host_rank":
            return parts.index(part) if parts else 0
        case "task_count":
            return sum(it.tasks or it.slots for it in parts)
        case "tasks_by_host":
            return fold_counts(it.tasks or it.slots for it in parts)
        case "ranks_by_host":
            return fold_counts(ranks_of(record, it) for it in parts)
        case "slots_by_host":
            return fold_counts(it.slots for it in parts)
    return {
        "own_tasks": part.tasks or part.slots,
        "own_slots": part.slots,
        "own_gpus": len(part.gpus),
        "own_gpu_ids": ",".join(part.gpus),
        "own_mib": part.mem >> 20,
        "restarts": max(0, record.attempt - record.unstarted_attempts - 1),
        "project": record.project,
    }[word] or ""
