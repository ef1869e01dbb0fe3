"""Whether any host can start a job that has failed to start on some: it waits if one may, and fails if none can."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from rmgr.core.jobs import falsestarts, lifecycle, pending
from rmgr.core.scheduler.allocate import usable_slots
from rmgr.core.scheduler.fit import Free, capacity, lasting_obstacle
from rmgr.core.scheduler.place import possible_hosts
from rmgr.core.state.classes import ClassKey, JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.state.startfaults import JobFaults, StartFaults
from rmgr.model.hostnames import fold_names
from rmgr.model.reasons import Reason

# After failing on so many hosts that had passed their trial, the fault is taken to be the job's own.
MAX_SURPRISES = 10
# A host that may be the only good one is waited for so long, unless it has been out of reach for much longer.
ABSENT_WAIT_SECONDS, ABSENT_FOR_GOOD_SECONDS = 20.0, 600.0
_TRIALS_AT_ONCE = 256
_CAUSES_NAMED = 8
_HOSTS_LOOKED_AT = 256


def _shape_of(state: State, job: Job) -> JobClass:
    """A class that holds no job, and only says what this one needs."""
    record = job.record
    key = ClassKey(record.queue, record.user, record.needs, record.pes, (), (), None)
    return JobClass(key, state.queues[record.queue], state.compiled)


def _able_hosts(state: State, klass: JobClass) -> Iterator[tuple[Host, int]]:
    """The hosts that could ever take a part of the job, each with the most slots."""
    for host in possible_hosts(state, klass):
        if not lasting_obstacle(klass, host):
            free = Free(host, None)
            slots = [usable_slots(x.rule, capacity(klass, free, x.rule == "pe_slots")) for x in klass.shapes]
            if max(slots) >= (klass.needs.slots if klass.on_one_host else 1):
                yield host, max(slots)


def _suffice(klass: JobClass, offers: Iterable[int]) -> bool:
    needed = klass.needs.slots
    return any((needed := needed - slots) <= 0 for slots in offers)


class _Prospects:
    """Sorts the hosts of jobs that need the same, once for all of them."""

    def __init__(self, state: State, faults: StartFaults, job: Job, since: float) -> None:
        self.state, self.faults = state, faults
        self.klass = _shape_of(state, job)
        # Hosts that are known to be good or can only be tried for real; and those that are worth waiting for.
        self.good: dict[str, int] = {}
        self.unknown: dict[str, int] = {}
        self.bad: list[Reason] = []
        self._untried: list[Host] = []
        proven_startable = bool(faults.fit or ((array := (job.parent or job).array) and array.done))
        has_trials = falsestarts.has_trials(state, job)
        for host, slots in _able_hosts(state, self.klass):
            name, finding = host.name, faults.findings.get(host.name)
            if has_trials and finding and finding.proven and finding.at >= since:
                self.bad.append(finding.reason)
            elif name in faults.trials:
                self.unknown[name] = slots
            elif not host.in_reach:
                if name in faults.fit or self._is_awaited(host, proven_startable):
                    self.unknown[name] = slots
                else:
                    self.bad.append(Reason("host_failed_alike", name, detail=f"the host is {host.reach}"))
            elif (
                name in faults.fit
                or name in faults.silent
                or not (has_trials and "trial" in host.machine.features)
            ):
                self.good[name] = slots
            else:
                self.unknown[name] = slots
                self._untried.append(host)

    def _is_awaited(self, host: Host, has_run: bool) -> bool:
        state, faults, mono = self.state, self.faults, self.state.now.mono
        until = (host.lost_at or mono) + ABSENT_FOR_GOOD_SECONDS
        if not has_run:
            until = min(until, faults.since + ABSENT_WAIT_SECONDS)
        if mono < until and not mono < faults.review_at <= until:
            faults.review_at = until
            state.at(until, partial(_review_again, faults=faults))
        return mono < until

    def ask_more(self) -> None:
        faults = self.faults
        while self._untried and len(faults.trials) < _TRIALS_AT_ONCE:
            falsestarts.ask_for_trial(self.state, faults, self._untried.pop())

    def suffice(self, without: Iterable[str | None], unknown_too: bool) -> bool:
        barred = set(without)
        hosts = (self.good, self.unknown) if unknown_too else (self.good,)
        return _suffice(self.klass, (n for some in hosts for name, n in some.items() if name not in barred))


def _review_again(state: State, faults: StartFaults) -> None:
    state.start_faults.to_review[faults] = None


def weigh_retries(state: State) -> None:
    """A retry waits for another host only if there is one that takes jobs."""
    while state.changes.retries:
        job = state.changes.retries.pop()
        if job.barred and pending.is_waiting(job):
            klass, failed_on = _shape_of(state, job), job.record.failed_on
            others = islice(_able_hosts(state, klass), _HOSTS_LOOKED_AT)
            if not _suffice(
                klass, (n for host, n in others if host.name not in failed_on and host.takes_jobs())
            ):
                falsestarts.stop_waiting(state, job, job.record.retried)


def review(state: State) -> None:
    """One group of jobs in a turn, since each may cost a look at every host."""
    table = state.start_faults
    if not table.to_review:
        return
    faults = next(iter(table.to_review))
    del table.to_review[faults]
    known: dict[object, _Prospects] = {}

    def prospects(job: Job, since: float) -> _Prospects:
        record = job.record
        # Jobs for which the same findings count share one look at the hosts.
        key = (record.queue, record.needs, record.pes, bisect_left(times, since))
        if key not in known:
            known[key] = _Prospects(state, faults, job, since)
        return known[key]

    times = sorted(finding.at for finding in faults.findings.values() if finding.proven)
    jobs, faults.jobs = faults.jobs, {}
    for job in jobs:
        if (own := table.own.get(job)) and pending.is_waiting(job):
            _judge(state, job, own, prospects(job, own.since))
    for klass in list(faults.classes):
        _steer(state, klass, faults, prospects(klass.first(), -math.inf))


def _judge(state: State, job: Job, own: JobFaults, prospects: _Prospects) -> None:
    barred = [bar.host for bar in job.barred if bar.code == "host_failed_job"]
    if own.surprises < MAX_SURPRISES and prospects.suffice(barred, unknown_too=False):
        own.awaits = None
        pending.reconsider(state, job)
    elif own.surprises < MAX_SURPRISES and prospects.suffice(barred, unknown_too=True):
        own.shared.jobs[job] = None
        prospects.ask_more()
    elif own.passing:
        own.awaits = job.barred[-1]
        pending.reconsider(state, job)
    else:
        _give_up(state, job, own, prospects)


def _steer(state: State, klass: JobClass, faults: StartFaults, prospects: _Prospects) -> None:
    """Jobs avoid the hosts on which others like them have failed, unless that leaves them none to try."""
    hope = prospects.suffice((*klass.barred, *faults.reasons), unknown_too=True) or any(
        name in faults.trials and not finding.proven for name, finding in faults.findings.items()
    )
    if klass.avoided and not hope:
        state.changes.classes.add(klass)
        state.changes.pass_due = True
    klass.avoided = faults.reasons if hope else {}
    state.changes.version += 1
    if hope and not prospects.suffice(faults.reasons, unknown_too=False):
        prospects.ask_more()


def _give_up(state: State, job: Job, own: JobFaults, prospects: _Prospects) -> None:
    record = job.record
    causes = {reason.host: reason.detail for reason in prospects.bad}
    causes |= {bar.host: bar.detail for bar in job.barred if bar.code == "host_failed_job"}
    if record.retried < record.retries:
        record.retried += 1
        job.barred, own.since, own.surprises, own.awaits = (), state.now.wall, 0, None
        own.refusals.clear()
        own.shared.latest = max(own.shared.latest, own.since)
        state.save(job)
        pending.reconsider(state, job)
        return
    reason = replace(own.result.reason, code="cannot_start")
    if len(causes) > 1:
        reason = Reason("cannot_start", "any host", detail=describe(causes))
    lifecycle.finish(state, job, "failed", replace(own.result, reason=reason))
    # Where it was tried last.
    record.parts = own.parts


def describe(causes: dict[str | None, str | None]) -> str:
    """Each cause once, with its hosts."""
    hosts: dict[str | None, list[str]] = {}
    for host, cause in causes.items():
        hosts.setdefault(cause, []).append(host or "")
    told = [f"on {fold_names(names)[:500]}, {cause}" for cause, names in islice(hosts.items(), _CAUSES_NAMED)]
    others = sum(map(len, islice(hosts.values(), _CAUSES_NAMED, None)))
    return "; ".join(told) + (f"; and other causes on {others} more hosts" if others else "")
