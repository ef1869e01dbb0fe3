"""`%j` and its kin in a job's paths and variables."""

from __future__ import annotations

import re
from collections.abc import Callable

from rmgr.model.errors import invalid, quoted

LETTERS = "jAaxuqhn"
WORDS = ("pe", "host_count", "slot_hosts", "host_slots", "slot_hostfile", "pe_hostfile")
# The master fills these in, so an agent of any release can run the job. A variable that comes out empty is not set.
OF_THE_MASTER = (
    *(
        "numeric_id",
        "host_list",
        "host_rank",
        "task_count",
        "tasks_by_host",
        "ranks_by_host",
        "slots_by_host",
    ),
    *("own_tasks", "own_slots", "own_gpus", "own_gpu_ids", "own_mib", "restarts", "project"),
)
# With zeros in front, to that width: %{4a}.
PADDED = re.compile(r"([0-9]|1[0-9])(a|A|numeric_id)")
# An element's id as one number. Its last digits differ from its neighbours', since programs make ports of them.
_PER_INDEX = 10**10 + 1
_PATTERN = re.compile(r"%(?:\{(\w*)\}|(.?))", re.DOTALL)


def check_pattern(text: str, what: str) -> None:
    for match in _PATTERN.finditer(text):
        is_word = match[1] in (*WORDS, *OF_THE_MASTER) or PADDED.fullmatch(match[1] or "")
        if not is_word and not (match[2] and match[2] in LETTERS + "%"):
            raise invalid(
                f"{what} has the unknown pattern {quoted(match[0])}; "
                "use %j (id), %a (array index), %x (name), or %% for a percent sign"
            )


def fill_pattern(text: str, value_of: Callable[[str], str]) -> str:
    return _PATTERN.sub(lambda match: "%" if match[2] == "%" else value_of(match[1] or match[2]), text)


def fill_words(text: str, value_of: Callable[[str], str | None]) -> str:
    """Only the words for which there is a value. The result is still a pattern."""

    def filled(match: re.Match[str]) -> str:
        return match[0] if not match[1] or (value := value_of(match[1])) is None else value

    return _PATTERN.sub(filled, text) if "%{" in text else text


def numeric_id(number: int, index: int | None) -> int:
    return number if index is None else number + (index + 1) * _PER_INDEX


def split_numeric_id(numeric: int) -> tuple[int, int | None]:
    count, number = divmod(numeric, _PER_INDEX)
    return number, count - 1 if count else None
