"""Which rounds' load vectors a host in a large cluster leaves out. No I/O.

Only those are left out on which the master could not act, so a threshold is acted on in the round that crosses it.
"""

from __future__ import annotations

import math

from rmgr.policy.rules import Calm, Rules
from rmgr.wire.messages import Settings, Vector
from rmgr_agent.guard import rulebook_of

# A vector with news is followed by another, in case it is lost.
_COPIES = 2


class Pace:
    def __init__(self, settings: Settings) -> None:
        book, host = rulebook_of(settings), settings.host
        self._calm = Calm([Rules(book, queue, host) for queue in settings.queues.values()])
        self._settings = settings
        loads = [load for load in (host.ideal_load, host.max_load) if load is not None]
        self._most_r1m = min(loads, default=math.inf) / float(settings.facts.get("ncpus") or 1)
        # Only the master has the value of a shared index.
        self._can_tell = not (settings.owner_rules or any(index.shared for index in settings.indices))
        self._rest: object = None
        self._owed, self._left_out = _COPIES, 0

    def is_due(self, vector: Vector, calm_rounds: int, has_suspended_job: bool) -> bool:
        """Called once a round. `calm_rounds` is from the master's last Ping."""
        load = vector.load
        rest = vector.stale, vector.gpus_in_use, vector.gpus_why, vector.unready, vector.scratch, tuple(load)
        if has_suspended_job or not self._is_calm(load):
            self._owed = _COPIES + 1
        elif rest != self._rest:
            self._owed = _COPIES
        self._rest, self._left_out = rest, self._left_out + 1
        if not self._owed and self._left_out < calm_rounds:
            return False
        self._owed, self._left_out = max(self._owed - 1, 0), 0
        return True

    def _is_calm(self, load: dict[str, float]) -> bool:
        quiet = self._can_tell and load.get("r1m", 0.0) < self._most_r1m
        return quiet and self._calm.holds(load, self._settings.facts)
