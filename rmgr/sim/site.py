"""The cluster on which a trace is replayed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal
from zoneinfo import available_timezones

from msgspec.structs import replace

from rmgr.core.state.config import CompiledConfig, OrderHosts
from rmgr.model.config import Config, HostConfig, HostTable
from rmgr.model.errors import invalid
from rmgr.model.hostnames import natural_key
from rmgr.sim.swf import Trace

Policy = Literal["fcfs", "easy"]
_ONE_HOST = "simulated"


def plan_site(
    trace: Trace,
    config: Config,
    hooks: Mapping[str, OrderHosts] | None = None,
    slots: int | None = None,
    policy: Policy | None = None,
) -> tuple[CompiledConfig, dict[str, int]]:
    """The plan, and the slots of each host."""
    config = _without_load_and_user_lists(config)
    if policy:
        config = _in_order_of_arrival(config, backfill=policy == "easy")
    timezone = trace.timezone if trace.timezone and trace.timezone in available_timezones() else "UTC"
    compiled = CompiledConfig(config, timezone=timezone, hooks=hooks)
    if slots is None and compiled.named_hosts:
        return compiled, {
            name: _slots_of(compiled, name) for name in sorted(compiled.named_hosts, key=natural_key)
        }
    slots = slots or trace.slots
    if slots is None:
        raise invalid(
            "the trace has no MaxProcs or MaxNodes header; give --slots, or a --config that names hosts"
        )
    config = replace(
        config,
        hosts=(*config.hosts, HostTable(_ONE_HOST, HostConfig(slots=slots), ("slots",))),
        queues={name: replace(queue, hosts=None) for name, queue in config.queues.items()},
    )
    return CompiledConfig(config, timezone=timezone, hooks=hooks), {_ONE_HOST: slots}


def _slots_of(compiled: CompiledConfig, name: str) -> int:
    slots = compiled.profile((name,)).settings.slots
    if slots is None:
        raise invalid(
            f"the configuration gives {name} no slots; set them in its [hosts] table, or use --slots"
        )
    return slots


def _without_load_and_user_lists(config: Config) -> Config:
    """A trace records no load, and has numbers in place of its users' names."""
    return replace(
        config,
        hosts=tuple(
            replace(table, settings=replace(table.settings, ideal_load=None, max_load=None))
            for table in config.hosts
        ),
        indices={name: replace(index, required=False) for name, index in config.indices.items()},
        queues={
            name: replace(queue, users=None, deny_users=(), load_balance=False)
            for name, queue in config.queues.items()
        },
        pes={name: replace(pe, users=None, deny_users=()) for name, pe in config.pes.items()},
    )


def _in_order_of_arrival(config: Config, backfill: bool) -> Config:
    return replace(
        config,
        cluster=replace(config.cluster, fair_share=False, backfill=backfill),
        queues={name: replace(queue, priority=0, preempts=()) for name, queue in config.queues.items()},
    )
