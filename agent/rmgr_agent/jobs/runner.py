"""Connects each attempt to its executor, keeper events and timers, and recovers attempts at start."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from rmgr.model.errors import Refusal
from rmgr.model.reasons import Reason
from rmgr.model.records import Launch, Result, split_job_id
from rmgr.system.accounts import Account, Accounts, own_name
from rmgr.wire.messages import AskStats, Forget, Order, Report, SendSignal, Start, TrialLaunch
from rmgr_agent.jobs.attempt.attempt import Attempt
from rmgr_agent.jobs.attempt.progress import MAIN, Progress, attempt_name, host_fault
from rmgr_agent.jobs.attempt.report import report_of
from rmgr_agent.jobs.attempt.table import AttemptTable
from rmgr_agent.jobs.executor import LocalExecutor
from rmgr_agent.jobs.sampling import Sampling
from rmgr_agent.jobs.services import HostServices
from rmgr_agent.jobs.tasks.tasks import Tasks
from rmgr_agent.jobs.trial import try_launch
from rmgr_agent.jobs.troubles import Troubles
from rmgr_agent.keeper import processes
from rmgr_agent.keeper.protocol import Event

# Until then, a round's delay between a sample and its report would distort the share of CPU time.
_YOUNG_SECONDS = 60.0
# For the status of a process that has gone to arrive from the supervisor.
_STATUS_SECONDS = 1.0
log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        services: HostServices,
        accounts: Accounts,
        send: Callable[[list[Report]], None],
        on_readiness: Callable[[], None],
    ) -> None:
        self.services = services
        self.table = AttemptTable(self._create)
        self.executors: dict[str, LocalExecutor] = {}
        self.tasks = Tasks(
            services, self.table, self.executors, self.account_of, self.touch, self._remove_if_done
        )
        # Set when attempts have taken a step.
        self.stepped = asyncio.Event()
        self.recovered = asyncio.Event()
        self._accounts = accounts
        self._troubles = Troubles(accounts, services.keeper, on_readiness)
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._touched: dict[str, Attempt] = {}
        self._timers: dict[str, tuple[float, asyncio.TimerHandle]] = {}
        self._preparing: set[asyncio.Task[None]] = set()
        self._sampling = Sampling(services)
        # Forgotten by the master, but kept on disk and by the keeper until their output has been fetched.
        self._lingering: set[str] = set()
        self._early_events: list[tuple[Event, list[int]]] = []
        # This host's CLOCK_BOOTTIME in the newest vector that the master is known to have.
        self._heard_at: float | None = None

    @property
    def attempts(self) -> dict[str, Attempt]:
        return self.table.attempts

    def unready(self) -> str | None:
        if self.services.keeper.hello is None:
            return "the keeper, the parent of its jobs, is not running"
        return self._troubles.cause()

    async def account_of(self, user: str, allow_root: bool) -> Account:
        return self._allowed(await self._accounts.get(user), user, allow_root)

    def _allowed(self, account: Account | None, user: str, allow_root: bool) -> Account:
        if account is None:
            raise Refusal("conflict", f"there is no user {user} on {self.services.host}")
        if os.geteuid() not in (0, account.uid):
            raise Refusal("conflict", f"the agent is not root and runs only the jobs of {own_name()}")
        if account.uid == 0 and not allow_root:
            raise Refusal("forbidden", f"{user} is root here, and allow_root_jobs in [cluster] is false")
        return account

    def _in_group(self, account: Account, group: str | None) -> Account:
        if member := account.in_group(group):
            return member
        raise Refusal("forbidden", f"{account.name} is not in the group {group}")

    # From the master.

    def obey(self, order: Order) -> None:
        outcome = self.table.obey(order, time.monotonic())
        if isinstance(outcome, Report):
            self._send([outcome])
        elif outcome:
            self.step(outcome)

    def forget(self, message: Forget) -> None:
        if attempt := self.table.forget(message.job, message.attempt):
            self._discard(attempt)

    def send_signal(self, message: SendSignal) -> None:
        if (attempt := self.table.find(message.job, message.attempt)) and not attempt.progress.result:
            if message.warns:
                attempt.executor.warn(message.signal, None)
            elif message.to:
                self.executors[attempt.name].signal_only(message.signal, message.to)
            else:
                attempt.executor.signal(message.signal)

    def renew_leases(self, heard_at: float) -> None:
        # A Ping that came with an order has waited for a commit, and may be older than the last.
        self._heard_at = max(heard_at, self._heard_at or heard_at)
        for attempt in self.attempts.values():
            self._renew_lease(attempt)

    def _renew_lease(self, attempt: Attempt) -> None:
        after, progress = attempt.start.orphan_after, attempt.progress
        if after is not None and not progress.result:
            if self._heard_at is not None:
                progress.lease_until = self._heard_at + after
                self.touch(attempt)
            self.executors[attempt.name].renew_lease(progress.lease_until)

    async def abandon_all(self) -> None:
        """Before joining anew: the cluster has been told that these are dead."""
        for attempt in self.attempts.values():
            attempt.abandon(time.monotonic())
            self.touch(attempt)
        while not all(attempt.progress.result for attempt in self.attempts.values()):
            await self.stepped.wait()
        for attempt in list(self.attempts.values()):
            self.forget(Forget(attempt.job, attempt.number))
        for name in list(self._lingering):
            self._stop_lingering(name)
        self.table.stamp = (0, 0)

    def _create(self, order: Order) -> Attempt:
        assert order.start
        split_job_id(order.job)
        name = attempt_name(order.job, order.attempt)
        pool = self.services.pools.chosen(order.start.background)
        cgroup = f"{pool.path}/job-{name}" if pool else None
        self._stop_lingering(name)
        progress = Progress(replace(order, start=None), cgroup, self.services.tmpdirs.choose(name))
        attempt = self._enter(Attempt(order.start, progress, self._is_first(order.start.allocation[0].host)))
        try:
            self.services.spool.create(name, order.start, progress)
        except OSError as error:
            self._give_up(attempt, host_fault(f"cannot write to {self.services.spool.directory}", error))
            return attempt
        quick = order.want != "gone" and not order.start.check_directory
        if quick and (account := self._accounts.remembered(order.start.user)):
            self._prepare(attempt, account)
        else:
            self._begin_preparing(attempt)
        return attempt

    def _is_first(self, host: str) -> bool:
        return host.lower() == self.services.host.lower()

    def _enter(self, attempt: Attempt) -> Attempt:
        attempt.executor = self.executors[attempt.name] = LocalExecutor(self.services, attempt)
        if attempt.first_host and attempt.start.launch.attach:
            self.tasks.open(attempt.name, MAIN)
        return attempt

    def _discard(self, attempt: Attempt) -> None:
        del self.executors[attempt.name]
        self._sampling.forget(attempt.name)
        self._touched.pop(attempt.name, None)
        self._set_timer(attempt, math.inf)
        self._lingering.add(attempt.name)
        self._remove_if_done(attempt.name)

    def _remove_if_done(self, name: str) -> None:
        if name in self._lingering and not self.tasks.holds(name):
            self._lingering.remove(name)
            self.services.spool.remove(name)
            self.services.keeper.send({"do": "forget", "attempt": name})

    def _stop_lingering(self, name: str) -> None:
        self.tasks.drop(name)
        self._remove_if_done(name)

    def _give_up(self, attempt: Attempt, result: Result) -> None:
        if result.passing:
            self._troubles.note_shortage(result.reason.detail or "")
        attempt.give_up(result, time.monotonic())

    def _begin_preparing(self, attempt: Attempt, patiently: bool = False) -> None:
        self.executors[attempt.name].preparing = True
        task = asyncio.create_task(self._look_up_and_prepare(attempt, patiently))
        self._preparing.add(task)
        task.add_done_callback(self._preparing.discard)

    async def _look_up_and_prepare(self, attempt: Attempt, patiently: bool) -> None:
        try:
            start, missing = attempt.start, None
            await self.services.gpus.watch.first_look()
            account = await self._troubles.look_up(start.user, patiently)
            if account and start.check_directory and not (patiently or attempt.progress.ending):
                missing = await try_launch(TrialLaunch(start.user, "/bin/sh", start.launch.cwd), account)
        except OSError as error:
            if attempt.progress.result:
                return
            # It does not mean that there is no such user.
            failure = Reason("host_fault", detail=error.strerror or str(error))
            attempt.executor.clean_up()
            attempt.give_up(Result(failure, unstarted=True, passing=True), time.monotonic())
        else:
            if attempt.progress.result:
                return
            if missing:
                attempt.executor.clean_up()
                self._give_up(attempt, Result(Reason("cannot_start", detail=missing), unstarted=True))
            else:
                self._prepare(attempt, account)
        self.step(attempt)

    def _prepare(self, attempt: Attempt, account: Account | None) -> None:
        executor, start = self.executors[attempt.name], attempt.start
        try:
            account = self._allowed(account, start.user, start.allow_root)
            executor.prepare(self._in_group(account, start.launch.group), self.touch)
        except Refusal as refusal:
            executor.failure = Result(Reason("cannot_start", detail=refusal.message), unstarted=True)
        except OSError as error:
            executor.failure = host_fault(f"cannot make {error.filename or 'its cgroup or its files'}", error)
        executor.preparing = False
        if executor.failure and not attempt.processes:
            executor.clean_up()
            self._give_up(attempt, executor.failure)
        elif executor.failure:
            # It is running already, and can still be controlled.
            log.warning(
                "job %s can start no further process: %s", attempt.job, executor.failure.reason.detail
            )
        attempt.ready = True
        self._renew_lease(attempt)

    # Steps.

    def touch(self, attempt: Attempt) -> None:
        """It takes a step once all that has arrived with this has been read."""
        if not self._touched:
            self._loop.call_soon(self._step_touched)
        self._touched[attempt.name] = attempt

    def _step_touched(self) -> None:
        touched, self._touched = self._touched, {}
        self._send([report for attempt in touched.values() if (report := self._advance(attempt))])

    def step(self, attempt: Attempt) -> None:
        if report := self._advance(attempt):
            self._send([report])

    def _advance(self, attempt: Attempt) -> Report | None:
        now = time.monotonic()
        attempt.step(now)
        self._set_timer(attempt, attempt.wake_at)
        self.executors[attempt.name].tell_deadline()
        self.tasks.follow(attempt)
        self.stepped.set()
        self.stepped.clear()
        return self.table.news(attempt, now)

    def _set_timer(self, attempt: Attempt, at: float) -> None:
        due, timer = self._timers.get(attempt.name, (math.inf, None))
        # One that comes early does no harm, and most steps only put theirs off.
        if timer and (at < due or attempt.progress.result):
            self._timers.pop(attempt.name)[1].cancel()
        if at < due:
            delay = min(max(at - time.monotonic(), 0.001), 3600)
            self._timers[attempt.name] = at, self._loop.call_later(delay, self._on_timer, attempt)

    def _on_timer(self, attempt: Attempt) -> None:
        del self._timers[attempt.name]
        self.step(attempt)

    def tick(self) -> None:
        """Each round: usage, memory limits, and processes whose end no keeper will tell of."""
        with self.services.orphans.one_look():
            self._look_at_attempts()
        if self._sampling.urgent:
            names, self._sampling.urgent, now = self._sampling.urgent, set(), time.monotonic()
            self._send([report_of(attempt, now) for attempt in self._live(names)])
        self.tasks.drop_stale()
        self.services.cache.tick()
        self.services.images.tick()
        self.services.tmpdirs.tick()
        self.services.shm.tell_keeper()

    def is_working(self) -> bool:
        return any(not a.progress.result and a.progress.pause != "frozen" for a in self.attempts.values())

    def _look_at_attempts(self) -> None:
        now = time.monotonic()
        for attempt in self.attempts.values():
            progress, executor = attempt.progress, self.executors[attempt.name]
            if progress.result or not (attempt.ready or attempt.processes):
                continue
            self._look_after_strays(attempt)
            executor.keep_room()
            executor.keep_off_kept_cpus()
            if progress.pause == "frozen":
                # Anyone may have sent SIGCONT, or moved a process out of the cgroup.
                executor.freeze()
            else:
                executor.look_at_shm()
            used, limit = self._sampling.look(attempt, executor, now), attempt.start.mem
            if limit and used and used > limit:
                attempt.end(attempt.over_memory(), now, 0.0)
                self.touch(attempt)

    def _live(self, names: set[str]) -> list[Attempt]:
        return [a for name in names if (a := self.attempts.get(name)) and not a.progress.result]

    def report_usage(self) -> None:
        """In answer to a Ping, so that the master sets the pace."""
        names, self._sampling.unreported, now = self._sampling.unreported, set(), time.monotonic()
        live = self._live(names)
        for attempt in live:
            if attempt.use and now - attempt.use.began < _YOUNG_SECONDS:
                self._sampling.look_at_cpu(attempt, now)
        self._send([report_of(attempt, now) for attempt in live])

    def report_now(self, question: AskStats) -> Report | None:
        attempt, now = self.table.find(question.job, question.attempt), time.monotonic()
        if attempt is None:
            return None
        if attempt.use is None and attempt.ready and not attempt.progress.result:
            self._sampling.look(attempt, self.executors[attempt.name], now)
        self._sampling.look_at_cpu(attempt, now)
        return report_of(attempt, now, with_series=True)

    def save_samples(self) -> None:
        """For the next agent."""
        for attempt in self.attempts.values():
            self._sampling.save(attempt, time.monotonic())

    # From the keeper.

    def on_event(self, event: Event, descriptors: list[int]) -> None:
        if not self.recovered.is_set():
            self._early_events.append((event, descriptors))
        elif event["event"] in ("streams", "log"):
            self.tasks.on_event(event, descriptors)
        elif event["event"] == "probed":
            self._troubles.take_probe(event["error"])
        elif attempt := self.attempts.get(event["attempt"]):
            if event["event"] == "failed" and event.get("passing") and not attempt.progress.result:
                self._troubles.note_shortage(event["error"])
            if event["event"] not in ("progress", "held"):
                attempt.take_event(event)
            self.touch(attempt)
        elif event["attempt"] not in self._lingering:
            self.services.keeper.send({"do": "forget", "attempt": event["attempt"]})

    def on_keeper_change(self) -> None:
        hello = self.services.keeper.hello
        if hello is None:
            return
        self.services.pools.follow(hello["pid"], hello["cgroup"])
        self.services.orphans.reapers = [hello[name] for name in ("pid", "supervisor") if name in hello]
        if not self.recovered.is_set():
            self._recover()
        elif self.services.keeper.is_current:
            self.tasks.hand_over()
        for attempt in self.attempts.values():
            # What the last keeper did not write down, it did not fork.
            attempt.asked.clear()
            self.executors[attempt.name].meet_keeper()
            if not attempt.progress.result:
                self._read_journal_again(attempt)
                self._look_after_strays(attempt)
                self._renew_lease(attempt)
            self.touch(attempt)

    def _read_journal_again(self, attempt: Attempt) -> None:
        with contextlib.suppress(OSError, ValueError):
            journal = self.services.spool.read(attempt.name)
            for event in journal.events if journal else ():
                attempt.take_event(event)

    def _look_after_strays(self, attempt: Attempt) -> None:
        hello, now = self.services.keeper.hello, time.monotonic()
        for process in list(attempt.processes.values()):
            if (
                process.ended
                or hello is None
                or (process.keeper == hello["keeper"] and not process.unwatched)
            ):
                continue
            alive = any(
                processes.is_alive(pid, started)
                or processes.is_child(pid, started, hello.get("supervisor", -1))
                for pid, started, _ in process.roots
            )
            # After the look, since a shepherd writes the status and only then goes.
            self._read_journal_again(attempt)
            if not process.roots:
                alive = not attempt.executor.is_empty()
            # With no id known it is in its cgroup or nowhere, so nothing need wait for one.
            process.running, process.pid = process.running or alive, process.pid or 0
            process.missed_at = None if alive else process.missed_at or now
            process.lost = not process.ended and now - (process.missed_at or now) > _STATUS_SECONDS
            self.touch(attempt)

    def _recover(self) -> None:
        """The keeper has done all that the last agent asked of it, so the journals are complete."""
        spool = self.services.spool
        kept = {event["attempt"]: event for event, _ in self._early_events if event["event"] == "progress"}
        for name in spool.names():
            try:
                journal = spool.read(name)
            except (OSError, ValueError) as error:
                log.error("%s is damaged (%s); its job is reported lost", spool.path(name), error)
                self._recover_damaged(name)
                continue
            if journal is None:
                spool.remove(name)
                continue
            progress = msgspec.convert(kept[name]["progress"], Progress) if name in kept else journal.progress
            attempt = Attempt(journal.start, progress, self._is_first(journal.start.allocation[0].host))
            self.attempts[name] = self._enter(attempt)
            self.executors[name].keeper_has_progress = name in kept
            self._sampling.recover(attempt)
            for told in journal.events:
                attempt.take_event(told)
            if journal.boot_id != spool.boot_id:
                attempt.after_reboot()
                if attempt.progress.result:
                    attempt.executor.clean_up()
            attempt.take_up()
            if not attempt.progress.result:
                # A job that is under way does not fail for a directory service.
                self._begin_preparing(attempt, patiently=bool(attempt.processes) or not attempt.first_host)
        self.services.tmpdirs.sweep(
            {a.progress.tmpdir for a in self.attempts.values() if not a.progress.result}
        )
        self._sampling.sweep(self.attempts)
        self.recovered.set()
        for event, descriptors in self._early_events:
            self.on_event(event, descriptors)
        self._early_events.clear()

    def _recover_damaged(self, name: str) -> None:
        """Whether it was spawned cannot be told, so it must be ended, and never started again."""
        job, _, number = name.rpartition("-")
        with contextlib.suppress(OSError):
            os.replace(self.services.spool.path(name), self.services.spool.path(name) + ".damaged")
        if not number.isdigit():
            return
        order = Order((0, 0), job, int(number), "gone")
        start = Start("", "", "", Launch(), (), ())
        cgroups = [f"{pool.path}/job-{name}" for pool in self.services.pools.all()]
        attempt = Attempt(start, Progress(order, max(cgroups, key=os.path.isdir, default=None)), False)
        self.attempts[name] = self._enter(attempt)
        attempt.end(Reason("status_lost"), time.monotonic(), 0.0)
        attempt.ready = True
