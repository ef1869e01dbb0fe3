"""The one table of limits: who, what, and how much.

A pool is what is counted, followed by whose it is: `("gpus", "user", "ada")`. Jobs draw from all of their pools,
whether or not one has a limit today, so a reload has nothing to count.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from rmgr.core.state.job import Pool
from rmgr.model.config import Config, LimitsConfig, QueueConfig
from rmgr.model.configvalues import show_path
from rmgr.model.users import is_listed

# ("queue", queue), ("queue_user", queue, user), ("user", user) or ("project", project).
Holder = tuple[str, ...]
UNITS = {"mem": "bytes", "time": "seconds"}


class Limit(NamedTuple):
    pool: Pool
    most: float
    # Its key in the configuration.
    setting: str

    @property
    def unit(self) -> str:
        return UNITS.get(self.pool[0], "number")


def holders(queue: str, user: str, project: str | None) -> list[Holder]:
    own: list[Holder] = [("queue", queue), ("queue_user", queue, user), ("user", user)]
    return [*own, ("project", project)] if project else own


def is_private(pool: Pool) -> bool:
    """A job that waits for it keeps nothing from other users or projects."""
    return pool[0] not in ("pe", "resource") and pool[1] in ("user", "project")


def _settings(config: LimitsConfig | QueueConfig) -> Iterator[tuple[str, str, float]]:
    total = config.total
    for what, key, most in (
        ("jobs", "max_running", config.max_running),
        ("pending", "max_pending", config.max_pending),
        ("slots", "total.slots", total.slots),
        ("mem", "total.mem", total.mem),
        ("time", "total.time", total.time),
        ("gpus", "total.gpus", total.gpus),
    ):
        if most is not None:
            yield what, key, most


def _rows(config: LimitsConfig | QueueConfig, holder: Holder, table: str, name: str) -> list[Limit]:
    return [
        Limit((what, *holder), most, f"{show_path((table, name))}.{key}")
        for what, key, most in _settings(config)
    ]


class LimitTable:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._of_queue = {n: _rows(it, ("queue", n), "queues", n) for n, it in config.queues.items()}
        self._of_project = {n: _rows(it, ("project", n), "projects", n) for n, it in config.projects.items()}
        self._groups = [who for who in config.limits if who.startswith("%")]
        self._shared = lru_cache(maxsize=4096)(self._of_project_and_queue)

    def of_user(self, user: str, groups: Collection[str]) -> list[Limit]:
        """Key by key: the user's own table, or else the most generous of their groups', or else `*`."""
        tables, found = self._config.limits, dict[Pool, Limit]()
        for level in (["*"], [who for who in self._groups if who[1:] in groups], [user]) if tables else ():
            rows = [
                row
                for who in level
                if who in tables
                for row in _rows(tables[who], ("user", user), "limits", who)
            ]
            found.update((row.pool, row) for row in sorted(rows, key=lambda row: row.most))
        return list(found.values())

    def of_project(self, project: str | None) -> list[Limit]:
        return self._of_project.get(project or "", [])

    def of_queue(self, queue: str, user: str | None) -> list[Limit]:
        config = self._config.queues[queue]
        each = (
            Limit((what, "queue_user", queue, user), most, f"{show_path(('queues', queue))}.{key}")
            for what, key, most in (
                ("jobs", "max_running_per_user", config.max_running_per_user),
                ("pending", "max_pending_per_user", config.max_pending_per_user),
            )
            if most is not None and user
        )
        return [*self._of_queue[queue], *each]

    def on(self, queue: str, user: str, groups: Collection[str], project: str | None) -> list[Limit]:
        """All that bear on a job. The private ones come first, so that it is blocked by those if by any."""
        if self._config.limits:
            return [*self.of_user(user, groups), *self._shared(queue, user, project)]
        return self._shared(queue, user, project)

    def _of_project_and_queue(self, queue: str, user: str, project: str | None) -> list[Limit]:
        return [*self.of_project(project), *self.of_queue(queue, user)]

    def projects_of(self, user: str, groups: Collection[str]) -> list[str]:
        return [name for name, it in self._config.projects.items() if is_listed(user, groups, it.members)]
