"""Which of a host's GPUs a job may have. They are booked by UUID, so a list that changes confuses none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set

from rmgr.core.state.hosts import Host
from rmgr.model.records import Card, Needs
from rmgr.model.units import format_size

NO_GPUS: frozenset[str] = frozenset()
_CAUSES_NAMED = 4


def free_gpus(host: Host) -> frozenset[str]:
    if not host.gpus:
        return NO_GPUS
    used = host.gpus_used
    if not used <= host.cards.keys():
        # Where the configuration gives a number of GPUs and the driver lists none, their positions stand in for UUIDs.
        if not host.machine.gpus and not all(map(str.isdigit, used)):
            return NO_GPUS
        used = used | {uuid for position, uuid in enumerate(host.cards) if str(position) in used}
    return frozenset(host.gpus.keys() - used - host.gpus_withheld.keys())


def suits(needs: Needs, card: Card) -> bool:
    # Drivers report a little less than what a card is sold with, which is what people ask for.
    large_enough = needs.gpu_mem is None or card.mem >= needs.gpu_mem * 0.93
    return large_enough and _plain(needs.gpu_model or "") in _plain(card.model)


def _plain(name: str) -> str:
    """Other schedulers write NVIDIA A100-SXM4 as NVIDIAA100_SXM4."""
    return name.casefold().replace(" ", "").replace("-", "").replace("_", "")


def count_suitable(needs: Needs, host: Host, free: Set[str]) -> int:
    if needs.gpu_mem is None and needs.gpu_model is None:
        return len(free)
    return sum(uuid in host.gpus and suits(needs, host.gpus[uuid]) for uuid in free)


def choose(
    needs: Needs, count: int, host: Host, free: Set[str], preferred: Sequence[Set[str]] = ()
) -> tuple[str, ...]:
    """Those in every one of `preferred` first. Then the smallest, which leaves the large to jobs that need them."""
    cards = [card for card in host.gpus.values() if card.uuid in free and suits(needs, card)]
    cards.sort(key=lambda card: (not all(card.uuid in some for some in preferred), card.mem, card.model))
    chosen = {card.uuid for card in cards[:count]}
    return tuple(uuid for uuid in host.gpus if uuid in chosen)


def wanted(needs: Needs) -> str:
    """In words."""
    model = f" named like {needs.gpu_model!r}" if needs.gpu_model else ""
    return "GPUs" + model + (f" with {format_size(needs.gpu_mem)}" if needs.gpu_mem else "")


def why_short(needs: Needs, host: Host) -> str | None:
    """What besides other jobs keeps the host's GPUs from this one."""
    fitting = [(position, card) for position, card in enumerate(host.cards.values()) if suits(needs, card)]
    if not fitting:
        return f"it has {_listed(map(_describe, host.cards.values()))}" if host.machine.cards else None
    keeper = host.keeper_of("keep_gpus")
    causes = [
        f"GPU {position} is kept by {keeper}"
        if card.uuid not in host.gpus
        else f"GPU {position} {host.gpus_withheld[card.uuid]}"
        for position, card in fitting
        if card.uuid not in host.gpus or card.uuid in host.gpus_withheld
    ]
    return _listed(causes) or None


def _describe(card: Card) -> str:
    return f"{card.model} with {format_size(card.mem)}"


def _listed(texts: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    return ", ".join(distinct[:_CAUSES_NAMED]) + (", and more" if len(distinct) > _CAUSES_NAMED else "")
