"""Sends an attempt's signals to those of its processes that they are meant for."""

from __future__ import annotations

import os
import signal

from rmgr.model.kinds import Audience
from rmgr_agent.jobs.attempt.attempt import Attempt
from rmgr_agent.jobs.attempt.progress import MAIN, Process
from rmgr_agent.jobs.files.witness import Witness
from rmgr_agent.jobs.processes import audience, handlers
from rmgr_agent.jobs.processes.proctrack import Cgroup, Tree
from rmgr_agent.keeper import processes


def _live_roots(process: Process) -> list[int]:
    return [pid for pid, started, part in process.roots if part and processes.is_alive(pid, started)]


class Signals:
    def __init__(self, attempt: Attempt, tracker: Cgroup | Tree, witness: Witness | None) -> None:
        self._attempt = attempt
        self._tracker = tracker
        self._witness = witness
        self._in_container = bool(attempt.start.launch.image)

    def _everyone(self) -> audience.Audience:
        return audience.of(self._tracker.members(), self._attempt.processes, self._in_container)

    def _audience(self) -> list[int]:
        """Of a signal for the job. Once that is ending, a shell in it is hung up, since it would ignore SIGTERM."""
        own, visitors = self._everyone()
        if self._attempt.progress.ending:
            processes.signal_all(visitors, signal.SIGHUP)
        return own

    def signal(self, number: int, only: Process | None = None) -> None:
        if only is None:
            members = self._audience()
            if self._witness and self._attempt.progress.ending:
                catchers = handlers.catching(members, number)
                self._witness.note_signal([pid for pid in members if pid not in catchers], bool(catchers))
            # Where Apptainer has yet to start the program, it is the one to end.
            is_starting = self._in_container and self._attempt.progress.ending and not members
            processes.signal_all(self._tracker.members() if is_starting else members, number)
        elif only.pid and _live_roots(only):
            if number != signal.SIGKILL and (inside := self._inside(only, audience.GROUP)):
                processes.signal_all(inside, number)
                return
            try:
                os.killpg(only.pid, number)
            except OSError:
                # It has not got as far as its own session.
                processes.signal_all([only.pid], number)

    def signal_only(self, number: int, to: Audience) -> None:
        processes.signal_all(self._only(to, self._everyone().own), number)

    def _only(self, to: Audience, members: list[int]) -> list[int]:
        if to == "tasks":
            return audience.of_tasks(members, self._attempt.processes)
        command = self._attempt.processes.get(MAIN)
        return (self._inside(command, audience.PARENT) or _live_roots(command)) if command else []

    def warn(self, number: int, command: Process | None) -> None:
        members = self._audience()
        if to := self._attempt.start.launch.warn_to:
            members = self._only(to, members)
            if not members and self._attempt.progress.ending and self._attempt.first_host:
                # Nobody would hear of the eviction before SIGKILL.
                self.signal(signal.SIGTERM)
                return
        catchers = handlers.catching(members, number)
        if self._witness:
            self._witness.note_signal([] if catchers else members, bool(catchers))
        if catchers or to:
            processes.signal_all(catchers or members, number)
        elif command:
            processes.signal_all(self._inside(command, audience.PARENT) or _live_roots(command), number)

    def _inside(self, process: Process, relation: int) -> list[int]:
        """In a container, where the process is Apptainer's: its children, or the others of its group."""
        if not (self._in_container and process.pid and audience.is_contained(process)):
            return []
        members = audience.without_runtime(self._tracker.members(), self._attempt.processes)
        return audience.whose(relation, [process.pid], members)

    def is_caught(self, number: int) -> bool:
        return bool(handlers.catching(self._everyone().own, number))

    def halt_start(self, process: Process) -> bool:
        if not _live_roots(process):
            return False
        assert process.pid
        # Stopped before the look, so that it cannot get there just after.
        processes.signal_all([process.pid], signal.SIGSTOP)
        if has_run := processes.has_execed(process.pid):
            processes.signal_all([process.pid], signal.SIGCONT)
        return not has_run

    def kill(self) -> None:
        if self._witness:
            self._witness.note_kill(
                self._tracker.members(), lambda: self.is_caught(self._attempt.ending_signal())
            )
        self._tracker.kill()
