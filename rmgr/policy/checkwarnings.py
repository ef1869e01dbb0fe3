"""Settings that are valid, but probably do not do what their author meant."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from rmgr.model.config import Config, HostConfig, QueueConfig, vocabulary
from rmgr.model.configvalues import show_path
from rmgr.model.hostnames import Selector, short_name
from rmgr.model.indices import HELD_BY_SUSPENDED_JOBS, Kind
from rmgr.model.units import format_size
from rmgr.policy.expression import compile_expression


def find_warnings(config: Config) -> list[str]:
    """For a configuration that has passed its checks."""
    kinds = vocabulary(config)
    selectors = {name: Selector(queue.hosts or "*", config.groups) for name, queue in config.queues.items()}
    sorts = _sorts_of_host(config, list(selectors.values()))
    warnings = [*_bare_group_names(config), *_idle_limits(config)]
    for name, queue in config.queues.items():
        hosts = [sort.settings for sort in sorts if any(map(selectors[name].matches, sort.aliases))]
        for key, text in (
            *_deadlock(queue, hosts, kinds),
            *_mismatched_limits(queue, hosts),
            *_idle_settings(queue, hosts),
        ):
            warnings.append(f"{show_path(('queues', name))}.{key}: {text}")
    return warnings


def _idle_limits(config: Config) -> Iterator[str]:
    unbooked = next((name for name, queue in config.queues.items() if not queue.default.mem), None)
    for section in ("limits", "projects"):
        for name, limits in getattr(config, section).items():
            if limits.total.mem is not None and unbooked:
                yield (
                    f"{show_path((section, name))}.total.mem: a job that asks for no memory counts for none; "
                    f"set {show_path(('queues', unbooked))}.default.mem"
                )
    for name, project in config.projects.items():
        if not project.members:
            yield f"{show_path(('projects', name))}.members: is empty, so nobody may use the project"


def _bare_group_names(config: Config) -> Iterator[str]:
    selectors: list[tuple[tuple[str, ...], str | None]] = [
        *((("groups", name), text) for name, text in config.groups.items()),
        *((("hosts", table.selector), table.selector) for table in config.hosts),
        *((("indices", name, "hosts"), index.hosts) for name, index in config.indices.items()),
        *((("queues", name, "hosts"), queue.hosts) for name, queue in config.queues.items()),
        *((("modes", name, "hosts"), mode.hosts) for name, mode in config.modes.items()),
    ]
    # A group that holds a host of its own name shows that there is such a host.
    groups = {name.lower(): name for name, text in config.groups.items() if name.lower() not in _words(text)}
    for path, text in selectors:
        for word in _words(text or ""):
            if word in groups:
                advice = f"for the group, write '@{groups[word]}'"
                yield f"{show_path(path)}: {word!r} means a host of that name; {advice}"


def _words(selector: str) -> list[str]:
    # A comma inside brackets belongs to a range.
    return re.sub(r"\[[^]]*\]", "[]", selector).lower().replace(",", " ").replace("!", " ").split()


class _Sort(NamedTuple):
    """The hosts that the same tables apply to."""

    settings: HostConfig
    aliases: list[tuple[str, str]]


def _sorts_of_host(config: Config, others: list[Selector]) -> list[_Sort]:
    """No host has joined yet, so the names and globs that the file spells out stand in for them."""
    selectors = [Selector(table.selector, config.groups) for table in config.hosts]
    globbing = [place for place, selector in enumerate(selectors) if selector.globs]
    places: dict[str, list[int]] = {word: [] for other in others for word in (*other.names, *other.globs)}
    for place, selector in enumerate(selectors):
        for word in (*selector.names, *selector.globs):
            places.setdefault(word, []).append(place)
    sorts: dict[frozenset[int], _Sort] = {}
    for word in places:
        aliases = (word, short_name(word))
        tables = frozenset(place for alias in aliases for place in places.get(alias, ())).union(
            place for place in globbing if selectors[place].matches(aliases)
        )
        if tables not in sorts:
            settings = HostConfig()
            for table in (config.hosts[place] for place in sorted(tables)):
                settings = structs.replace(settings, **{k: getattr(table.settings, k) for k in table.given})
            sorts[tables] = _Sort(settings, [])
        sorts[tables].aliases.append(aliases)
    return list(sorts.values())


def _deadlock(
    queue: QueueConfig, hosts: list[HostConfig], kinds: dict[str, Kind]
) -> Iterator[tuple[str, str]]:
    if queue.spare_last_job or queue.on_stop != "suspend":
        return
    owners: list[QueueConfig | HostConfig] = [queue, *hosts]
    if queue.stop_when is None and not any(owner.stop for owner in owners):
        return
    tested = {name for owner in owners for name in owner.stop}
    if queue.resume_when is None:
        tested.update(name for owner in owners for name in owner.sched)
    for text in filter(None, (queue.stop_when, queue.resume_when)):
        tested.update(compile_expression(text, kinds).names)
    if held := sorted(tested & HELD_BY_SUSPENDED_JOBS):
        yield (
            "spare_last_job",
            f"this policy can deadlock: suspended jobs keep {' and '.join(held)} low by themselves and "
            'may never resume; set spare_last_job = true, or on_stop = "requeue" or "kill"',
        )


def _mismatched_limits(queue: QueueConfig, hosts: list[HostConfig]) -> Iterator[tuple[str, str]]:
    sizes = sorted({(host.slots, host.mem) for host in hosts if host.slots and host.mem})
    for key, limit in (("max", queue.max), ("total", queue.total)):
        if limit.slots is None or limit.mem is None or not sizes:
            continue
        counts = [(-(-limit.slots // slots), -(-limit.mem // mem)) for slots, mem in sizes]
        # Where hosts differ, limits that fit any one size were probably written for it.
        if all(by_slots != by_mem for by_slots, by_mem in counts):
            yield (
                key,
                f"the limits come to different numbers of hosts (of {sizes[0][0]} slots and "
                f"{format_size(sizes[0][1])}): {counts[0][0]} by slots, {counts[0][1]} by mem",
            )


def _idle_settings(queue: QueueConfig, hosts: list[HostConfig]) -> Iterator[tuple[str, str]]:
    if not queue.rerunnable:
        advice = "does nothing for jobs that are not rerunnable; set rerunnable = true or use --rerunnable"
        if queue.on_stop == "requeue":
            yield "on_stop", f'"requeue" {advice}'
        if queue.preempt_by == "requeue" and not queue.preempts:
            yield "preempt_by", f'"requeue" {advice}'
        if queue.requeue_after is not None:
            yield "requeue_after", advice
    has_window = queue.run_window is not None or any(host.run_window is not None for host in hosts)
    if queue.window_signal is not None and not has_window:
        yield "window_signal", "is never sent, since neither the queue nor its hosts have a run_window"
    if queue.exclusive_ignores_lock and not queue.exclusive:
        yield "exclusive_ignores_lock", "does nothing without exclusive = true"
    if queue.users == ():
        yield "users", "is empty, so nobody may submit; leave it out to admit everyone"
