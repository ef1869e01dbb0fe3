"""The configuration, compiled."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from rmgr.core.state.limits import LimitTable
from rmgr.model.config import Config, HostConfig, QueueConfig, index_table, vocabulary
from rmgr.model.configfile import parse_cpus
from rmgr.model.hostnames import Selector
from rmgr.model.notices import Destinations
from rmgr.model.records import Choice
from rmgr.policy.rules import Calm, Rulebook, Rules

OrderHosts = Callable[[dict[str, Any], list[dict[str, Any]]], Any]


class Profile:
    """What the configuration says of a host. Hosts of which it says the same share one."""

    def __init__(
        self,
        compiled: CompiledConfig,
        settings: HostConfig,
        queues: tuple[str, ...],
        probes: tuple[str, ...],
        modes: tuple[str, ...],
    ) -> None:
        self.settings = settings
        self.queues = frozenset(queues)
        self.probes = probes
        self.modes = modes
        # For every queue: a reload may take a host out of a queue whose jobs still run there.
        self.rules = {
            name: Rules(compiled.book, queue, settings) for name, queue in compiled.config.queues.items()
        }
        self.own_rules = Rules(compiled.book, QueueConfig(), settings)
        self.refusing_rules = [self.rules[name] for name in queues if self.rules[name].can_refuse]
        self.calm = Calm([self.own_rules, *self.rules.values()])
        strictest = compiled.book.strictest(*(rules.queue.stop for rules in self.refusing_rules))
        self.queue_stop = {limit.index.name: limit.threshold for limit in strictest}
        self.max_load = settings.ideal_load if settings.max_load is None else settings.max_load
        self.ideal_load = self.max_load if settings.ideal_load is None else settings.ideal_load


class CompiledConfig:
    def __init__(
        self,
        config: Config,
        text: str = "",
        timezone: str = "UTC",
        hooks: Mapping[str, OrderHosts] | None = None,
    ) -> None:
        self.config = config
        self.cluster = config.cluster
        self.text = text
        self.hooks = hooks or {}
        self.timezone = config.cluster.timezone or timezone
        self.book = Rulebook(
            index_table(config.indices),
            vocabulary(config),
            ZoneInfo(self.timezone),
            config.cluster.control_interval,
        )
        self.limits = LimitTable(config)
        self.destinations = Destinations(config)
        self.shared_indices = tuple(name for name, index in config.indices.items() if index.shared)
        self.cpus = {name: parse_cpus(queue.cpus) for name, queue in config.queues.items() if queue.cpus}
        self.preempts = any(queue.preempts for queue in config.queues.values())
        self.host_resources = {name for table in config.hosts for name in table.settings.resources}
        self._tables = [self.selector(table.selector) for table in config.hosts]
        self._queues = {name: self._optional(queue.hosts) for name, queue in config.queues.items()}
        self._probes = {name: self._optional(index.hosts) for name, index in config.indices.items()}
        self._modes = {name: self._optional(mode.hosts) for name, mode in config.modes.items()}
        selectors = [*self._tables, *self._queues.values(), *self._probes.values(), *self._modes.values()]
        selectors += [self.selector(text) for text in config.groups.values()]
        self.named_hosts = {name for selector in selectors if selector for name in selector.names}
        # What submissions have lately asked for and been granted.
        self.admitted: dict[Hashable, Choice] = {}
        self._profiles: dict[tuple[object, ...], Profile] = {}

    def selector(self, text: str) -> Selector:
        return Selector(text, self.config.groups)

    def _optional(self, text: str | None) -> Selector | None:
        return None if text is None else self.selector(text)

    def profile(self, aliases: tuple[str, ...]) -> Profile:
        def matching(selectors: dict[str, Selector | None]) -> tuple[str, ...]:
            return tuple(
                name for name, selector in selectors.items() if not selector or selector.matches(aliases)
            )

        tables = tuple(which for which, selector in enumerate(self._tables) if selector.matches(aliases))
        offered = matching(self._queues), matching(self._probes), matching(self._modes)
        key = (tables, *offered)
        if key not in self._profiles:
            settings = HostConfig()
            for table in (self.config.hosts[which] for which in tables):
                settings = replace(settings, **{key: getattr(table.settings, key) for key in table.given})
            self._profiles[key] = Profile(self, settings, *offered)
        return self._profiles[key]

    def carried_over(self, profile: Profile) -> Profile:
        """What an earlier configuration said of a host, less what this one does not have."""

        def kept(names: Collection[str], known: Iterable[str]) -> tuple[str, ...]:
            return tuple(name for name in known if name in names)

        queues, probes = kept(profile.queues, self._queues), kept(profile.probes, self._probes)
        return Profile(self, profile.settings, queues, probes, kept(profile.modes, self._modes))
