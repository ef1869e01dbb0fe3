"""Hosts as the API shows them."""

from __future__ import annotations

from collections.abc import Sequence

from rmgr.api.jobviews import reason_view, when
from rmgr.core.ops import modes
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.status import reasons_of, status_of
from rmgr.model import views
from rmgr.model.clock import instant
from rmgr.model.records import ModeRecord


def _load(state: State, host: Host, only: Sequence[str] = ()) -> dict[str, float | None]:
    if host.reach == "unavail":
        return {}
    book = state.compiled.book
    names = [name for name in book.indices if name in only] if only else book.indices
    load: dict[str, float | None] = dict(zip(names, map(host.controlled.load.get, names), strict=True))
    for name in book.in_bytes:
        if (value := load.get(name)) is not None:
            load[name] = int(value)
    return load


def load_view(state: State, host: Host, only: Sequence[str]) -> views.HostLoad:
    return views.HostLoad(host.name, status_of(state, host), _load(state, host, only), list(host.stale))


def still_moving(host: Host) -> dict[str, list[str]]:
    """The jobs here that are to be suspended or ended, each with the hosts that have not confirmed it."""
    return {
        id: [part.host for part in parts]
        for id, job in host.jobs.items()
        if (job.record.reasons or job.record.ending)
        and (parts := job.unconfirmed_parts())
        # Nothing stops a post-execution step but its user.
        and not (job.record.ending and job.controlled and job.controlled.finishing)
    }


def host_view(state: State, host: Host, anonymous: bool = False) -> views.Host:
    record, profile = host.record, host.profile
    settings, closed = profile.settings, record.closed
    return views.Host(
        name=host.name,
        status=status_of(state, host),
        inactivity=state.round - host.heard_round,
        locks=[
            views.Lock(lock.by, lock.reason, instant(lock.since), when(lock.until), lock.hard)
            for lock in record.locks
        ],
        closed=views.Closure(closed.by, closed.reason, instant(closed.since)) if closed else None,
        reasons=[reason_view(reason) for reason in reasons_of(state, host)],
        slots=views.Use(host.slots_total, host.slots_used),
        mem=views.Use(host.mem_total, host.mem_used),
        gpus=views.Use(len(host.gpus), len(host.gpus_used)),
        resources={
            name: views.Use(count, host.resources_used[name]) for name, count in settings.resources.items()
        },
        load=_load(state, host),
        facts={name: value for name, value in host.controlled.facts.items() if name not in settings.labels},
        labels=list(settings.labels),
        owners=list(settings.owners),
        sched=settings.sched,
        stop=settings.stop,
        queue_stop=profile.queue_stop,
        jobs=[*host.jobs, *(id for id in host.strays or () if id not in host.jobs)],
        stopping=list(still_moving(host)),
        agent_version=host.machine.version or None,
        features=list(host.machine.features),
        cards=_cards(host, anonymous) if host.cards else [],
        scratch=views.Use(host.scratch_total, host.scratch_used) if host.machine.scratch else None,
        owner_rules=[rules.view() for rules in record.owner_rules],
        queues=sorted(profile.queues),
    )


def _cards(host: Host, anonymous: bool) -> list[views.Gpu]:
    holders = {uuid: id for id, part in host.parts.items() for uuid in part.gpus}
    jobs = {} if anonymous else {uuid: host.jobs[id].record for uuid, id in holders.items()}
    return [
        views.Gpu(
            index=index,
            uuid=uuid,
            model=card.model or None,
            mem=card.mem or None,
            job=holders.get(uuid),
            withheld=host.gpus_withheld.get(uuid),
            kept=uuid not in host.gpus,
            user=jobs[uuid].user if uuid in jobs else None,
            job_state=jobs[uuid].state if uuid in jobs else None,
        )
        for index, (uuid, card) in enumerate(host.cards.items())
    ]


def mode_view(host: Host, name: str) -> views.Mode:
    mode = host.record.modes.get(name) or ModeRecord()
    return views.Mode(host.name, name, mode.state, [job.id for job in modes.users_of(host, name)], mode.error)
