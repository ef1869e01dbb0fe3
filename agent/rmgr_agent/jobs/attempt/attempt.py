"""Bringing one attempt into the state that is wanted. It decides; its `Executor` touches the system.

`step` looks only at what is known, never at how it came to be known, so an agent that has just started
and read the journal carries on exactly where the last one stopped.

On the job's first host it goes through the table of `phases`. On the others it only gets its files, and holds the
job's tasks until it is ordered gone.
"""

from __future__ import annotations

import math
import signal

from msgspec.structs import replace

from rmgr.model.reasons import EVICTION_CODES, Reason
from rmgr.model.records import Result
from rmgr.model.warning import parse_warning
from rmgr.wire.messages import Start
from rmgr_agent.jobs.attempt import phases
from rmgr_agent.jobs.attempt.deadline import CLEAN_UP_SECONDS
from rmgr_agent.jobs.attempt.effects import Executor, GpuGoal, GpuRelease
from rmgr_agent.jobs.attempt.outcome import outcome
from rmgr_agent.jobs.attempt.phases import SAVE, TRANSFERS, UNDO_NAMES
from rmgr_agent.jobs.attempt.progress import MAIN, Progress
from rmgr_agent.jobs.attempt.state import AttemptState, is_task, time_limit

# For a process to reach its program: past this, its directory or one of its files is taken to hang.
START_SECONDS = 60.0
# Between a suspend signal and the freeze, for the job's handler to run.
WARNING_SECONDS = 1.0
# For a `tee` behind the job to write the last of its output.
LINGER_SECONDS = 0.1
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.001, 0.1


class Attempt(AttemptState):
    executor: Executor
    release: GpuRelease | None = None

    def __init__(self, start: Start, progress: Progress, first_host: bool) -> None:
        super().__init__(start, progress, first_host)
        # Its signal, and how long before the time limit that comes.
        self._warning = parse_warning(start.launch.warn) if start.launch.warn else None
        # When `step` must next be called, if nothing else happens.
        self.wake_at = math.inf
        self._poll_seconds = _FIRST_POLL_SECONDS
        self._recorded = replace(progress)

    def abandon(self, now: float) -> None:
        """The cluster takes it for dead, and would accept nothing from it."""
        self.end(Reason("killed"), now, 0.0)
        if self.start.launch.snapshot:
            self._note_transfer(SAVE, "")

    def take_up(self) -> None:
        """The last agent may have died between a freeze or a thaw and its record of that."""
        if self.progress.result is None:
            self.executor.freeze() if self.progress.pause in ("freezing", "frozen") else self.executor.thaw()

    def after_reboot(self) -> None:
        """A status that reached the disk still counts. The journal's clock and process ids mean nothing now."""
        progress, main = self.progress, self.processes.get(MAIN)
        self.rebooted = True
        lost = Result(Reason("host_lost", detail="it has rebooted"))
        if (
            progress.result is None
            and self.processes
            and self.start.launch.snapshot
            and progress.transfers.get(SAVE) is None
        ):
            # Its files may not have reached the disk, so it has not succeeded. What is left of them is saved.
            progress.ending, progress.ending_since, progress.killed, progress.pause = (
                lost.reason,
                0.0,
                True,
                "none",
            )
            # Nothing is left to resume, so no resume command is owed.
            progress.warned = False
            for process in self.processes.values():
                process.lost, process.roots, process.pid = True, [], 0
        elif progress.result is None:
            exited = main is not None and main.status is not None
            self.give_up(outcome(self) if exited else lost, (main and main.ended_at) or progress.pause_since)

    def step(self, now: float) -> None:
        progress = self.progress
        self.wake_at, frozen = math.inf, progress.pause in ("freezing", "frozen")
        # Stopping and killing must not wait for a directory service that is slow to name the user.
        if (self.ready or self.processes or progress.ending) and progress.result is None:
            self._enforce_limits(now)
            going_on = (
                self._kill(now) if progress.ending and not progress.killed else self._follow_reasons(now)
            )
            if going_on:
                self._run_steps(now)
            if frozen and progress.pause == "none":
                # Its limits, which were paused, are running again.
                self.wake_at = now
        if progress != self._recorded:
            self._recorded = replace(progress)
            self._poll_seconds = _FIRST_POLL_SECONDS
            self.executor.record(progress)

    def _is_due(self, at: float, now: float) -> bool:
        if now < at:
            self.wake_at = min(self.wake_at, at)
        return now >= at

    def _poll(self, now: float) -> None:
        self._is_due(now + self._poll_seconds, now)
        self._poll_seconds = min(2 * self._poll_seconds, _LAST_POLL_SECONDS)

    def _spawn(self, name: str) -> None:
        if name not in self.processes and name not in self.asked and self.executor.spawn(name):
            self.asked.add(name)

    def _is_forking(self) -> bool:
        """A process is on its way whose id is not yet known, so a signal would miss it."""
        return any(name not in self.processes for name in self.asked) or any(
            process.pid is None and not process.ended for process in self.processes.values()
        )

    def _enforce_limits(self, now: float) -> None:
        progress = self.progress
        if progress.pause in ("freezing", "frozen"):
            return
        limit = progress.order.time_limit if self.first_host else None
        begun = limit is not None and self.began_at() is not None and not self.has_ended(MAIN)
        if limit is not None and begun and self._is_due(now + limit - self.seconds(now)[0], now):
            self.end(time_limit(limit), now, progress.order.kill_grace)
        elif limit is not None and begun and self._warning and not progress.ending:
            self._warn_of_limit(limit, *self._warning, now)
        for name, process in self.processes.items():
            if process.ended or process.began_at is None:
                continue
            since = max(process.began_at, self.thawed_at)
            allowed = CLEAN_UP_SECONDS if name in UNDO_NAMES else math.inf
            if name.startswith(("suspend", "resume")):
                allowed = self.start.command_timeout
            if self._is_due(since + (allowed if process.running else min(allowed, START_SECONDS)), now):
                # A command that is said not to have run is tried again, and the news of this one may only be late.
                if name == MAIN and not process.running and not self.executor.halt_start(process):
                    process.running = process.pid is not None
                    self._poll(now)
                    continue
                self.executor.signal(signal.SIGKILL, process)
                # It may be stuck in the kernel, where no signal reaches it.
                process.lost = True
                if not process.running:
                    process.error = (
                        f"its directory or one of its files did not answer within {START_SECONDS:g}s"
                    )

    def _warn_of_limit(self, limit: float, number: int, before: float, now: float) -> None:
        """Again if the limit has been changed."""
        progress, ran, main = self.progress, self.seconds(now)[0], self.processes.get(MAIN)
        told = progress.warned_of is not None and progress.warned_of[0] == limit
        if not told and self._is_due(now + limit - before - ran, now) and main and main.running:
            progress.warned_of = limit, ran
            self.executor.warn(number, main)

    def _eviction_signal(self) -> int | None:
        """A job that has a warning gets it in place of SIGTERM."""
        progress = self.progress
        evicted = progress.order.evicts or (progress.ending and progress.ending.code in EVICTION_CODES)
        begun = MAIN in self.processes or not self.first_host
        return (
            self._warning[0] if self._warning and evicted and begun and not progress.order.unwarned else None
        )

    def ending_signal(self) -> int:
        return self._eviction_signal() or self.start.launch.kill_signal or signal.SIGTERM

    def _kill(self, now: float) -> bool:
        """Thaws, sends SIGTERM, waits the grace, then kills. Whether all is gone."""
        progress, warning = self.progress, self._eviction_signal()
        if self._is_forking() or self._is_held_for_gpus("end", now):
            return False
        if progress.kill_at is None:
            progress.kill_at = now + progress.order.kill_grace
            if progress.order.kill_grace and warning:
                self.executor.warn(warning, self.processes.get(MAIN))
            elif progress.order.kill_grace:
                self.executor.signal(self.ending_signal())
            self._thaw(now)
        # What the command has left behind was not warned, and will not go by itself.
        over = self.has_ended(MAIN) if self.first_host else not self.live_tasks()
        if self._is_due(progress.kill_at, now) or (warning and over and not self.executor.is_caught(warning)):
            self.executor.kill()
        progress.killed = self._is_gone(now)
        return progress.killed

    def _is_held_for_gpus(self, goal: GpuGoal, now: float) -> bool:
        if self.release is None or self.progress.pause != "frozen":
            return False
        holds = self.release.holds("drop" if self.has_ended(MAIN) else goal, now)
        self.wake_at = min(self.wake_at, self.release.wake_at)
        return holds

    def _is_gone(self, now: float) -> bool:
        if not self.executor.is_empty():
            self._poll(now)
            return False
        return all(process.ended for process in self.processes.values())

    def _thaw(self, now: float) -> None:
        progress = self.progress
        if progress.pause in ("freezing", "frozen"):
            self.executor.thaw()
            progress.suspended_seconds, self.thawed_at = self.seconds(now)[1], now
        progress.pause = "none"

    def _follow_reasons(self, now: float) -> bool:
        """Whether the job may go on."""
        progress, start = self.progress, self.start
        # The system never stops a job in its post-execution step.
        wanted = (
            any(reason.code == "user" or not self.finishing for reason in self.reasons)
            and not progress.killed
        )
        if progress.pause == "warning":
            if not self._has_been_warned(now):
                return False
            progress.pause, progress.pause_since = "freezing", now
        if self._is_held_for_gpus("rest" if wanted else "run", now):
            return False
        if not wanted:
            self._thaw(now)
        if progress.pause == "none" and progress.warned:
            # One resume command follows each suspend command, and ends before the next.
            if start.resume_command and not self.has_ended(name := f"resume-{progress.pauses}"):
                self._spawn(name)
                return not wanted and not self.has_ended(MAIN)
            progress.warned = False
        if not wanted:
            return True
        if progress.pause == "none":
            main = self.processes.get(MAIN)
            progress.pauses += 1
            progress.warned = not self.first_host or (main is not None and main.running and not main.ended)
            progress.pause, progress.pause_since = "warning", now
            if progress.warned and start.suspend_signal:
                self.executor.signal(start.suspend_signal)
            return self._follow_reasons(now)
        if progress.pause == "freezing":
            if self.executor.freeze() and not self._is_forking():
                progress.pause = "frozen"
                self._is_held_for_gpus("rest", now)
            else:
                self._poll(now)
        # A job that has ended, or been killed from outside, is not kept waiting for a resume.
        if self.has_ended(MAIN):
            self._thaw(now)
            return True
        return False

    def _has_been_warned(self, now: float) -> bool:
        progress, start = self.progress, self.start
        if not progress.warned:
            return True
        if start.suspend_command and not self.has_ended(name := f"suspend-{progress.pauses}"):
            self._spawn(name)
            # One that cannot even be spawned is waited for no longer than one that hangs.
            spawned = name in self.asked or name in self.processes
            return not spawned and self._is_due(progress.pause_since + start.command_timeout, now)
        return not start.suspend_signal or self._is_due(progress.pause_since + WARNING_SECONDS, now)

    def _run_steps(self, now: float) -> None:
        progress, start = self.progress, self.start
        if (
            not progress.ending
            and SAVE not in progress.transfers
            and (self.finishing or not self.has_ended(MAIN))
        ):
            for name in self.queued_tasks:
                self._spawn(name)
            self.queued_tasks = [name for name in self.queued_tasks if name not in self.processes]
        if not progress.ending and (step := phases.next_step(start, self.steps())):
            if self.first_host or step in TRANSFERS:
                self._run(step, now)
            return
        orphaned = progress.ending is not None and progress.ending.code == "orphaned"
        for phase, name in phases.owed_undos(start, self.steps()):
            # The job may be running elsewhere by now. Only the master knows, and it refuses a save if so.
            if (orphaned or self.rebooted) and name not in TRANSFERS:
                continue
            # No lock stops these steps, so only what the phase itself began may still be there.
            begun = name in self.asked or name in self.steps()
            if begun or (phase.leaves_processes and phase.step.command(start)) or self._sweep(now):
                self._run(name, now)
            return
        if self._sweep(now):
            self._conclude(now)

    def _run(self, step: str, now: float) -> None:
        if step not in TRANSFERS:
            self._spawn(step)
            return
        error = self.executor.transfer(step)
        self._note_transfer(step, error)
        if error is not None:
            self._run_steps(now)

    def _note_transfer(self, step: str, error: str | None) -> None:
        self.progress.transfers = {**self.progress.transfers, step: error}

    def _sweep(self, now: float) -> bool:
        """Kills what the steps have left behind. Whether all is gone."""
        if self._is_forking():
            return False
        if self._is_gone(now):
            return True
        if (last_exit := self.last_exit()) is None or self._is_due(last_exit + LINGER_SECONDS, now):
            self.executor.kill()
        return False

    def _conclude(self, now: float) -> None:
        progress = self.progress
        progress.cpu_seconds = max(progress.cpu_seconds, self.executor.cpu_seconds())
        progress.peak_mem = max([progress.peak_mem, *(p.peak_mem for p in self.processes.values())])
        if shortage := self.shortage():
            progress.ending, progress.ending_since = shortage, 0.0
        result = outcome(self)
        if error := progress.transfers.get(SAVE):
            has_own_end = result.reason.code in ("exit", "signal")
            result = replace(
                result,
                reason=Reason("unsaved", detail=error) if has_own_end else result.reason,
                unsaved=error,
            )
        progress.result, progress.ended_at = (
            result,
            self.last_exit() or (progress.pause_since if self.rebooted else now),
        )
        if self.use and not self.rebooted:
            self.use.take_cpu(progress.ended_at, progress.cpu_seconds)
        self.executor.clean_up()

    def shortage(self) -> Reason | None:
        """The limit at which the kernel has made the job fail."""
        if self.executor.ran_out_of_memory():
            return self.over_memory()
        progress = self.progress
        failed = [
            process
            for name, process in self.processes.items()
            if process.status
            and (name == MAIN or (not self.first_host and is_task(name)))
            and (not progress.ending or (process.ended_at or 0.0) < progress.ending_since)
        ]
        return self.executor.shortage(failed) if failed else None
