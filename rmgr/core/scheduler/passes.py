"""One scheduling pass.

Classes are taken as their `Walk` gives them. A class that found no room is `stuck`, and is afterwards tried
only against the hosts that have changed. A backfill hold is worked out only when some later job has found room.

A pass that has used up a turn's looks at hosts stops, and begins again in the next turn with what it has learnt.
"""

from __future__ import annotations

from itertools import islice

from rmgr.core.jobs import attempts, dependencies, ledger, lifecycle, pending, revisions
from rmgr.core.scheduler import preempt
from rmgr.core.scheduler.allocate import Placement, parts_of
from rmgr.core.scheduler.backfill import reserve
from rmgr.core.scheduler.changes import look_again
from rmgr.core.scheduler.finder import Finder, OutOfLooks
from rmgr.core.scheduler.hold import BackfillHold
from rmgr.core.scheduler.locality import nearer_its_files
from rmgr.core.scheduler.memo import Forecast, Memo, PassProgress
from rmgr.core.scheduler.place import cap_in_the_way, limits_may_be_the_cause, place, queue_obstacle
from rmgr.core.scheduler.preempt import Victim
from rmgr.core.scheduler.ruledout import RuledOut
from rmgr.core.scheduler.walk import Walk
from rmgr.core.state.classes import Cap, JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job, Pool
from rmgr.core.state.limits import is_private
from rmgr.core.work import Task

# So that a pass never holds up the event loop for long. The next one carries on.
MAX_STARTS_PER_PASS = 100


def run_pass(state: State, memo: Memo) -> None:
    memo.take_in(state.changes, state.line)
    _Pass(state, memo).run()


def _pass_again(state: State) -> None:
    state.changes.pass_due = True


class _Pass:
    walk: Walk

    def __init__(self, state: State, memo: Memo) -> None:
        self.state, self.memo = state, memo
        self.progress = self.memo.unfinished_pass or PassProgress()
        # Two allowances, or finding room for a later job could leave none for the reservation before it.
        self.finder, self.foresight = Finder(state, self.memo), Finder(state, self.memo)
        self.ruled_out = RuledOut(state, memo)
        self.lent = sorted(state.lent.values(), key=self._seniority, reverse=True)
        # One for each queue, by its name, and one for each limit of a user or project that a job waits for.
        self.holds: dict[str | Pool, BackfillHold] = {}
        self.starts = 0
        # A job has moved to a class that this pass does not have, so the next pass takes over.
        self.line_changed = False

    def _seniority(self, job: Job) -> tuple[int, ...]:
        return (-self.state.queues[job.record.queue].config.priority, *ledger.age(job.record))

    def run(self) -> None:
        state, progress = self.state, self.progress
        if self.memo.unfinished_pass and state.changes.pass_due:
            progress.outdated = True
        try:
            self._look_again()
            more = self._start_jobs() if state.open_hosts or state.compiled.preempts else False
        except OutOfLooks:
            if self.starts:
                progress.forget_results()
            self.memo.unfinished_pass, state.changes.pass_due = progress, False
            return
        if not more:
            self._return_slots(None)
        for klass, task in progress.reserving.items():
            self.memo.of(klass).hopeless &= task.done
        self.memo.unfinished_pass, state.changes.pass_due = (
            None,
            more or progress.outdated or bool(state.changes.improved_hosts),
        )

    def _look_again(self) -> None:
        state, progress = self.state, self.progress
        if progress.looking is None and (state.changes.improved_hosts or state.changes.resampled_hosts):
            progress.looking = Task(look_again(state, self.memo))
        if progress.looking:
            # With an allowance of its own, so that jobs start however often hosts change.
            Finder(state, self.memo).complete(progress.looking)
            progress.looking = None

    def _start_jobs(self) -> bool:
        """Whether it stopped with work left."""
        state = self.state
        self.walk = walk = Walk(state, self.memo, self.ruled_out)
        while (state.open_hosts or state.compiled.preempts) and (klass := walk.next(bool(self.starts))):
            if self.lent:
                self._return_slots(klass.queue.config.priority)
            if self._try_first(klass) and klass.size:
                if klass.is_plain and walk.is_alone() and not (self.holds or walk.limited or self.lent):
                    self._start_alike(klass)
                if klass.size:
                    walk.try_again()
            if self.starts >= MAX_STARTS_PER_PASS or self.line_changed:
                return True
            if self.holds and self._all_is_reserved():
                break
        return False

    def _start_alike(self, klass: JobClass) -> None:
        """Further jobs of a class that nothing competes with, for as long as each has room on the next open host."""
        state = self.state
        takes_the_first = not (klass.is_choosy or klass.picks or state.reservations)
        if not takes_the_first or klass.has_few_hosts() or self.memo.of(klass).shortlist:
            return
        while klass.size and self.starts < MAX_STARTS_PER_PASS and not self.line_changed:
            job = klass.first()
            if (
                pending.array_limit(job)
                or state.start_faults.troubled(job) != klass.key.troubled
                or state.watchlist.is_behind()
                or not (placement := place(state, klass, islice(state.open_hosts, 1)))
            ):
                return
            self._start(klass, job, placement, [])

    def _all_is_reserved(self) -> bool:
        """Without backfill, a host that is reserved takes no later job."""
        compiled = self.state.compiled
        if compiled.cluster.backfill or compiled.preempts:
            return False
        reserved = [hold.spare for hold in self.holds.values()]
        return all(any(host in spare for spare in reserved) for host in self.state.open_hosts)

    def _return_slots(self, down_to_priority: int | None) -> None:
        """Preempted jobs come before all that waits at their own priority or below."""
        while self.lent and (
            down_to_priority is None or -self._seniority(self.lent[-1])[0] >= down_to_priority
        ):
            preempt.take_slots_back(self.state, self.lent.pop())

    def _try_first(self, klass: JobClass) -> bool:
        """Whether the class's next job is worth trying too."""
        state = self.state
        if queue_obstacle(state, klass):
            return False
        job = klass.first()
        if pending.array_limit(job):
            pending.park(state, job)
            self.line_changed |= bool(job.record.choices)
            return not self.line_changed
        # A job learns only here that jobs like it cannot start somewhere, so that the news costs no search.
        if state.start_faults.troubled(job) != klass.key.troubled:
            self._regroup(klass)
            return False
        if cap := cap_in_the_way(state, klass):
            if self._waits_for_everyones(klass, cap):
                self.walk.set_aside()
            return False
        if (self.walk.limited or self.holds) and self._is_behind_its_own(klass):
            return False
        if self.ruled_out.has(klass):
            self.walk.set_aside()
            return False
        placement, victims = (None, []) if self._has_failed(klass) else self._room_for(klass)
        if placement is None:
            self.walk.set_aside()
            if self.ruled_out.is_worth_it(klass):
                self._rule_out_with(klass)
            return False
        if dependencies.is_current(state, job):
            self._start(klass, job, placement, victims)
        else:
            self.line_changed = True
        return not self.line_changed

    def _waits_for_everyones(self, klass: JobClass, cap: Cap) -> bool:
        """Where some of the pool is free, smaller jobs could keep taking it for ever."""
        if self.state.pools[cap.pool] >= cap.limit:
            return False
        if is_private(cap.pool):
            self.walk.wait_for_limit(klass, cap)
        return not is_private(cap.pool)

    def _is_behind_its_own(self, klass: JobClass) -> bool:
        """An earlier job has what is left of their user's or project's limit. Then this one must hold no host."""
        for pool in klass.private_pools:
            for limited in () if pool in self.holds else self.walk.earlier_limited(pool):
                if hold := self._reserve(limited):
                    self.memo.of(limited).hopeless = False
                    self.holds[pool] = hold.of_pool(pool)
                    self.walk.note_held(pool)
                    break
            own = self.holds.get(pool)
            if own and own.binds(self.state, klass) and not own.leaves_room_for(klass):
                return True
        return False

    def _regroup(self, klass: JobClass) -> None:
        state, self.line_changed = self.state, True
        for _ in range(MAX_STARTS_PER_PASS):
            if klass.size and state.start_faults.troubled(job := klass.first()) != klass.key.troubled:
                pending.reconsider(state, job)

    def _has_failed(self, klass: JobClass) -> bool:
        return self.memo.of(klass).stuck or klass in self.progress.passed_over

    def _rule_out_with(self, failed: JobClass) -> None:
        """The smallest of its family are tried out of their turn, since their failure would rule out the most."""
        state, progress = self.state, self.progress
        for klass in (failed, *self.ruled_out.smallest_like(failed)):
            if not (self._has_failed(klass) or klass in progress.sounded or cap_in_the_way(state, klass)):
                self._room_for(klass)
                progress.sounded.add(klass)
            if self.memo.of(klass).stuck:
                self.ruled_out.note_stuck(klass)
            # A larger one may get further where it has to preempt, or takes other hosts under a limit.
            elif progress.passed_over.get(klass) and not (
                klass.queue.config.preempts or limits_may_be_the_cause(state, klass)
            ):
                binding = self._holds_against(klass)
                # In an earlier turn, the pass may have come further.
                if len(binding) == progress.passed_over[klass]:
                    self.ruled_out.note_passed_over(klass, binding)

    def _room_for(self, klass: JobClass) -> tuple[Placement | None, list[Victim]]:
        finder, known = self.finder, self.memo.of(klass)
        if finder.looks <= 0:
            raise OutOfLooks
        victims: list[Victim] = []
        placement = finder.free_room(klass)
        if not placement:
            placement, victims = finder.borrowed_room(klass)
            # What limits allow can change with no host changing.
            known.stuck = placement is None and not limits_may_be_the_cause(self.state, klass)
        if binding := self._holds_against(klass) if placement else []:
            placement, victims = (
                finder.borrowed_room(klass, binding) if victims else (finder.free_room(klass, binding), [])
            )
        if not (placement or known.stuck):
            self.progress.passed_over[klass] = len(binding)
        return placement, victims

    def _holds_against(self, klass: JobClass) -> list[BackfillHold]:
        state, set_aside = self.state, self.walk.queues_set_aside()
        if not (set_aside or self.holds):
            return []
        may_meet_any = klass.queue.config.preempts or any(shape.caps for shape in klass.shapes)
        for queue in set_aside:
            # All that a full queue can keep from it is a part of some limit, or what it would preempt.
            if queue.name in self.holds or (not may_meet_any and self.walk.is_full(queue)):
                continue
            for blocked, was_tried in self.walk.earlier(queue):
                if (was_tried or self._would_be_blocked(blocked)) and (hold := self._reserve(blocked)):
                    self.memo.of(blocked).hopeless = False
                    if hold.keeps_anything():
                        self.holds[queue.name] = hold
                        break
        return [hold for hold in self.holds.values() if hold.binds(state, klass)]

    def _would_be_blocked(self, klass: JobClass) -> bool:
        """What `_try_first` would come to, for a class that has no room."""
        state = self.state
        if queue_obstacle(state, klass) or pending.array_limit(klass.first()):
            return False
        if cap := cap_in_the_way(state, klass):
            return self._waits_for_everyones(klass, cap)
        if not (limits_may_be_the_cause(state, klass) or self.ruled_out.is_only_for_now(klass)):
            self.memo.of(klass).stuck = True
        return not self._is_behind_its_own(klass)

    def _reserve(self, klass: JobClass) -> BackfillHold | None:
        state, reserving, known = self.state, self.progress.reserving, self.memo.of(klass)
        if klass not in reserving:
            if known.hopeless and known.stuck:
                return None
            if known.forecast and state.now.mono < known.forecast.until:
                reserving[klass] = known.forecast.task
                if not known.forecast.used:
                    # What it holds back may be free to start by then.
                    state.at(known.forecast.until, _pass_again)
                    known.forecast.used = True
        task = reserving.get(klass)
        if task is None or (task.done and task.result and task.result.job is not klass.first()):
            task = reserving[klass] = Task(reserve(state, klass))
            # Until it is shown otherwise: by the task, or by a host that improves between its turns.
            known.hopeless = known.stuck and not klass.queue.config.load_balance
        if not task.done:
            self.foresight.complete(task)
            until = state.now.mono + state.compiled.cluster.exchange_interval
            known.forecast = Forecast(task, until) if task.turns > 1 else None
        return task.result

    def _start(self, klass: JobClass, job: Job, placement: Placement, victims: list[Victim]) -> None:
        state = self.state
        if job.array:
            position = pending.next_position(job)
            assert position is not None
            job = lifecycle.split_off(state, job, position)
        if job.record.choices:
            pending.withdraw(state, job)
            revisions.revise(state, job, revisions.as_revision(job.record.choices[klass.key.choice]))
            self.line_changed = True
        binding = [hold for hold in self.holds.values() if hold.binds(state, klass)] if self.holds else []
        if victims:
            preempt.start_over(state, klass, job, placement, victims)
        else:
            if job.record.launch.snapshot:
                placement = nearer_its_files(state, klass, job.record.launch.snapshot, placement, binding)
            parts = parts_of(klass, placement, [hold.spare for hold in binding] if binding else ())
            attempts.begin(state, job, parts, placement.shape.pe)
        self.finder.note_placed(klass, placement)
        self.starts += 1
        self.line_changed |= self.walk.has_tightened(klass)
        for hold in binding:
            hold.give_away(state, job)
