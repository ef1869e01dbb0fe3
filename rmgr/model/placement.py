"""Which of a job's hosts each task runs on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, groupby, islice
from typing import Literal, NamedTuple

from rmgr.model.errors import Refusal


class Share(NamedTuple):
    """A job's part of one host. `max_slots` bounds oversubscription."""

    host: str
    slots: int
    max_slots: int | None = None


def place_tasks(
    shares: Sequence[Share], tasks: int, by: Literal["slot", "node"] = "slot", oversubscribe: bool = False
) -> list[str]:
    """The host of each rank.

    By slot fills each host in turn, and by node goes round the hosts. Tasks beyond the slots always go round.
    """
    slots = sum(share.slots for share in shares)
    if tasks > slots and not oversubscribe:
        raise Refusal("over_limit", f"{tasks} tasks do not fit the job's {slots} slots; see --oversubscribe")
    within: Iterator[str]
    if by == "slot":
        within = (share.host for share in shares for _ in range(share.slots))
    else:
        within = _in_rotation([(share.host, share.slots) for share in shares])
    beyond = _in_rotation([(x.host, tasks if x.max_slots is None else x.max_slots - x.slots) for x in shares])
    hosts = list(islice(chain(within, beyond), tasks))
    if len(hosts) < tasks:
        raise Refusal("over_limit", f"{tasks} tasks do not fit the hosts' max_slots, {len(hosts)} in all")
    return hosts


def _in_rotation(room: list[tuple[str, int]]) -> Iterator[str]:
    for turn in count():
        room = [(host, most) for host, most in room if most > turn]
        if not room:
            return
        yield from (host for host, _ in room)


def ranks_on(slots: int, tasks: int | None, cpus_per_task: int | None) -> int:
    """How many ranks mpirun starts on a host: the job's `tasks` there if it asked for any, or else all that fit."""
    return tasks or slots // (cpus_per_task or 1)


def fold_counts(counts: Iterable[int]) -> str:
    """`2(x3),1` for 2, 2, 2 and 1."""
    runs = ((count, len(list(alike))) for count, alike in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
