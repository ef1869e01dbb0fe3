"""The work that operations leave for `Cluster.settle`. None of it is stored, and all of it is soon done."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from rmgr.core.state.classes import JobClass
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job

# The state, which the actions are given and which holds the agenda.
S = TypeVar("S")


class Agenda(Generic[S]):
    def __init__(self) -> None:
        self.timers: list[tuple[float, int, Callable[[S], None]]] = []
        self.deferred: dict[tuple[Callable[[S, Host], None], Host], None] = {}
        # Hosts that a reload has yet to reach. No job starts until it has reached them all.
        self.to_refit: dict[Host, None] = {}
        # Hosts whose jobs may have to stop or resume, and hosts whose mode may have to change.
        self.to_review: dict[Host, None] = {}
        self.to_switch: dict[Host, None] = {}
        # Jobs whose agents must be told what is wanted now.
        self.to_order: dict[str, Job] = {}
        # Suspended jobs that would rather start again on another host.
        self.to_move: dict[Job, None] = {}
        # Users and names whose singletons may have to wait, or no longer.
        self.namesakes: dict[tuple[str, str], None] = {}
        # Accounts whose usage can no longer be worked out from what is stored.
        self.shares_to_save: set[str] = set()

    def __bool__(self) -> bool:
        """Whether anything is due, timers apart."""
        return bool(
            self.to_order
            or self.to_review
            or self.to_switch
            or self.deferred
            or self.to_refit
            or self.to_move
            or self.namesakes
        )


class Changes:
    """What has changed since the scheduler last looked. Others tell it this, and never touch its memo."""

    def __init__(self) -> None:
        self.pass_due = False
        # Hosts that may have more room than they had, and hosts of which only the load is new.
        self.improved_hosts: dict[Host, None] = {}
        self.resampled_hosts: dict[Host, None] = {}
        # Classes that have emptied, or that may use other hosts than before.
        self.classes: set[JobClass] = set()
        self.reloaded = False
        # Jobs that have just failed, and would rather be retried on another host.
        self.retries: list[Job] = []
        # Rises with whatever could change why a job waits.
        self.version = 0
        # Rises with each change to which hosts there are or what they have.
        self.hardware = 0

    def forget_all(self) -> None:
        """For what is rare, and may let any job start anywhere."""
        self.pass_due = self.reloaded = True
        self.version += 1
        self.hardware += 1
