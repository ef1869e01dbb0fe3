"""Jobs' ids as PBS writes them: `41.rmgr`, `41[].rmgr` and `41[7].rmgr`."""

from __future__ import annotations

import re

from rmgr.compat.listing import element_ids, index_of, number_of
from rmgr.compat.pbs import SERVER
from rmgr.model.errors import invalid, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json

# Torque's error 15001, as an exit status.
UNKNOWN_JOB = 153


def shown_id(job: Json) -> str:
    is_array = job["counts"] is not None or index_of(job)
    return f"{number_of(job)}{f'[{index_of(job)}]' if is_array else ''}.{SERVER}"


def read_id(word: str, indices: str | None = None) -> list[str]:
    # The server's name may have been cut short by whatever printed it.
    match = re.fullmatch(r"([0-9]{1,18})(?:\[([-0-9,:]*)\])?(?:\.([^@]*))?(?:@(.*))?", word.strip())
    if not match or not SERVER.startswith(match[3] or "") or match[4] not in (None, SERVER):
        raise invalid(f"illegally formed job identifier: {quoted(word)}; ids look like 41.{SERVER}")
    return element_ids(str(int(match[1])), match[2] or indices)


def queue_in(destination: str) -> str | None:
    queue, _, server = destination.partition("@")
    if server not in ("", SERVER):
        raise invalid(f"{quoted(destination)} cannot be honoured: the only server is {SERVER}")
    return queue or None
