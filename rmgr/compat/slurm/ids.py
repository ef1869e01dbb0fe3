"""Jobs' ids as Slurm writes them: `41`, `41_7`, `41_[2-5]`, an element's own number, and steps like `41_7.0`."""

from __future__ import annotations

import re

from rmgr.compat.listing import element_ids, index_of, number_of
from rmgr.model.errors import invalid, quoted
from rmgr.model.patterns import numeric_id, split_numeric_id

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json


def shown_id(job: Json) -> str:
    """`41`, `41_7`, or `41_[2-5]` for a row that stands for several elements."""
    index = index_of(job)
    return f"{number_of(job)}_{index if index.isdigit() else f'[{index}]'}" if index else job["id"]


def raw_id(job: Json) -> int:
    """Its `SLURM_JOB_ID`, which is a plain number for an element too."""
    index = index_of(job)
    return numeric_id(number_of(job), int(index) if index.isdigit() else None)


def read_id(word: str) -> list[str]:
    """Returns rmgr's ids. An array's number stands for the whole of it."""
    match = re.fullmatch(r"([0-9]{1,30})(?:_(?:([0-9]{1,18})|\[([-0-9,:]+)(?:%[0-9]+)?\]|\*))?", word.strip())
    if not match:
        raise invalid(f"Invalid job id {quoted(word)}")
    number, index = split_numeric_id(int(match[1]))
    if index is not None or match[2]:
        return [f"{number}.{int(match[2]) if index is None else index}"]
    return element_ids(str(number), match[3])


def split_ids(text: str) -> list[str]:
    """`1,2_[3,4]` by the commas that are outside brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)
