"""Jobs whose command could not be started: on which host to try next, and when to give up.

A job that could not start on a host is barred from it, and jobs like it avoid that host. The other hosts are
then asked for a *trial*, which takes no slot and so is answered by busy and locked hosts too. The job goes
back in line once a host may be able to start it, and fails as soon as none can.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from rmgr.core.jobs import lifecycle, pending
from rmgr.core.scheduler.allocate import usable_slots
from rmgr.core.scheduler.fit import Free, capacity, lasting_obstacle
from rmgr.core.scheduler.place import possible_hosts
from rmgr.core.state.classes import ClassKey, JobClass
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.state.startfaults import Finding, JobFaults, StartFaults, trial_launch
from rmgr.model.hostnames import fold_names
from rmgr.model.reasons import Reason
from rmgr.model.records import Result
from rmgr.wire.messages import Trial, TrialReport

CAUSES = ("cannot_start", "pre_command")
# How often a job goes back to a host on which the queue's pre_command has refused it.
MAX_RETURNS = 5
# After failing on so many hosts that had passed their trial, the fault is taken to be the job's own.
MAX_SURPRISES = 10
# A host that may be the only good one is waited for so long, unless it has been out of reach for much longer.
ABSENT_WAIT_SECONDS, ABSENT_FOR_GOOD_SECONDS = 20.0, 600.0
# How often a host that failed its trial is asked again, while jobs wait.
RECHECK_SECONDS = 60.0
_TRIAL_SECONDS = 30.0
_TRIALS_AT_ONCE = 256
_REMEMBERED_FAILURES = 16
_CAUSES_NAMED = 8
_HOSTS_LOOKED_AT = 256


def note(state: State, job: Job, result: Result) -> None:
    """The job's attempt has ended without running its command."""
    record, table, wall = job.record, state.start_faults, state.now.wall
    host = result.reason.host or record.parts[0].host
    launch = trial_launch(job)
    own = table.by_user.setdefault(record.user, {})
    if launch not in own:
        own[launch] = StartFaults(launch)
        own[launch].since = state.now.mono
        state.at(state.now.mono + RECHECK_SECONDS, partial(_recheck, faults=own[launch]))
    faults = own[launch]
    job.faults = job.faults or JobFaults(faults, record.live_since, result, record.parts)
    job.faults.shared, job.faults.result, job.faults.parts = faults, result, record.parts
    faults.latest = max(faults.latest, job.faults.since)
    bar = Reason("host_failed_job", host, detail=result.reason.detail)
    job.barred = (*job.barred, bar)
    job.faults.awaits = Reason("trying_hosts", detail=f"on {host}: {bar.detail}")
    faults.jobs[job] = table.to_review[faults] = None
    known = faults.findings.get(host)
    if not (known and known.proven):
        faults.find(host, Finding(replace(bar, code="host_failed_alike"), wall, proven=False))
    if result.reason.code == "pre_command":
        # Sites use it to wait for what comes and goes, such as a licence.
        again = state.now.mono + state.compiled.cluster.control_interval
        state.at(again, partial(_lift, job=job, bar=bar, faults=faults, at=wall))
        job.faults.refusals[host] += 1
        if job.faults.refusals[host] <= MAX_RETURNS:
            job.faults.passing.add(host)
    else:
        job.faults.surprises += host in faults.fit
        if not (known and known.proven) and _has_trials(state, job) and (tried := state.hosts.exactly(host)):
            _ask(state, faults, tried)


def note_started(state: State, job: Job) -> None:
    """Its agent has run the attempt's first step, which is the command itself unless a site's comes before it."""
    if state.start_faults.by_user and _has_trials(state, job):
        note_run(state, job)


def note_run(state: State, job: Job) -> None:
    """The job's command has been run, so its first host can start jobs like it."""
    state.start_faults.forget(job)
    if faults := state.start_faults.of(job):
        faults.fit.add(host := job.record.parts[0].host)
        if host in faults.findings:
            _clear(state, faults, host)


def avoid_for_retry(state: State, job: Job, failure: Reason) -> None:
    """The job ran and failed. Its next attempt prefers another host, and waits a little for one."""
    record = job.record
    host = failure.host or record.parts[0].host
    record.failed_on = (*(name for name in record.failed_on if name != host), host)[-_REMEMBERED_FAILURES:]
    klass = _shape_of(state, job)
    others = islice(_able_hosts(state, klass), _HOSTS_LOOKED_AT)
    offers = (slots for each, slots in others if each.name not in record.failed_on and each.takes_jobs())
    if _suffice(klass, offers):
        job.barred = tuple(Reason("host_retry", name) for name in record.failed_on)
        until = state.now.mono + state.compiled.cluster.control_interval
        state.at(until, partial(_stop_waiting, job=job, retried=record.retried))


def _stop_waiting(state: State, job: Job, retried: int) -> None:
    if job.barred and job.record.retried == retried:
        job.barred = tuple(bar for bar in job.barred if bar.code != "host_retry")
        pending.reconsider(state, job)


def _lift(state: State, job: Job, bar: Reason, faults: StartFaults, at: float) -> None:
    host = bar.host or ""
    if (finding := faults.findings.get(host)) and not finding.proven and finding.at == at:
        _clear(state, faults, host)
    if job.faults and host in job.faults.passing:
        job.barred = tuple(other for other in job.barred if other != bar)
        job.faults.passing.discard(host)
        faults.jobs[job] = state.start_faults.to_review[faults] = None
        pending.reconsider(state, job)


def _clear(state: State, faults: StartFaults, name: str) -> None:
    if faults.clear(name) and (host := state.hosts.exactly(name)):
        state.host_changed(host)
    state.start_faults.to_review[faults] = None


# Trials.


def _has_trials(state: State, job: Job) -> bool:
    """Not where a site's command runs before the job's, since that may bring what the job needs."""
    record, config = job.record, state.compiled.config
    prepared = config.queues[record.queue].pre_command or any(
        config.pes[pe].start_command for pe in record.pes
    )
    return not (prepared or record.needs.mode)


def _ask(state: State, faults: StartFaults, host: Host) -> bool:
    """Whether an answer is on its way."""
    if host.name not in faults.trials and host.link is not None and "trial" in host.machine.features:
        number = faults.trials[host.name] = state.serial()
        state.start_faults.trials[number] = faults
        state.send(host, Trial(number, faults.launch))
        state.at(state.now.mono + _TRIAL_SECONDS, partial(_no_answer, number=number, name=host.name))
    return host.name in faults.trials


def _end_trial(state: State, number: int, name: str) -> StartFaults | None:
    table = state.start_faults
    faults = table.trials.get(number)
    if faults is None or faults.trials.get(name) != number:
        return None
    del table.trials[number], faults.trials[name]
    table.to_review[faults] = None
    return faults


def _no_answer(state: State, number: int, name: str) -> None:
    if faults := _end_trial(state, number, name):
        faults.silent.add(name)


def take_trial_report(state: State, host: Host, report: TrialReport) -> None:
    name = host.name
    if (faults := _end_trial(state, report.number, name)) is None:
        return
    if report.error is not None:
        faults.fit.discard(name)
        reason = Reason("host_failed_alike", name, detail=report.error)
        faults.find(name, Finding(reason, max(state.now.wall, faults.latest), proven=True))
        return
    finding = faults.findings.get(name)
    if finding and finding.proven:
        # It has been mended.
        for job in [job for job in _waiting_jobs(faults) if any(bar.host == name for bar in job.barred)]:
            job.barred = tuple(bar for bar in job.barred if bar.host != name)
            pending.reconsider(state, job)
    # After one failure the fault may be that job's own. After more, the host is avoided until the next recheck.
    if finding and (finding.proven or name not in faults.fit):
        _clear(state, faults, name)
    faults.fit.add(name)


def _waiting_jobs(faults: StartFaults) -> list[Job]:
    return [*faults.jobs, *(job for klass in faults.classes if klass.key.barred for job in klass.jobs())]


def _recheck(state: State, faults: StartFaults) -> None:
    table = state.start_faults
    if not (faults.classes or faults.jobs or faults.trials):
        own = table.by_user[faults.launch.user]
        del own[faults.launch]
        if not own:
            del table.by_user[faults.launch.user]
        table.to_review.pop(faults, None)
        return
    state.at(state.now.mono + RECHECK_SECONDS, partial(_recheck, faults=faults))
    faults.silent.clear()
    for name, finding in list(faults.findings.items()):
        host = state.hosts.exactly(name)
        if not (finding.proven and host and _ask(state, faults, host)):
            _clear(state, faults, name)
    # The host that one of them was waiting for may have gone since.
    faults.jobs.update((job, None) for job in _waiting_jobs(faults) if job.faults)
    table.to_review[faults] = None


# Decisions.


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
        has_trials = _has_trials(state, job)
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
            _ask(self.state, faults, self._untried.pop())

    def suffice(self, without: Iterable[str | None], unknown_too: bool) -> bool:
        barred = set(without)
        hosts = (self.good, self.unknown) if unknown_too else (self.good,)
        return _suffice(self.klass, (n for some in hosts for name, n in some.items() if name not in barred))


def _review_again(state: State, faults: StartFaults) -> None:
    state.start_faults.to_review[faults] = None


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
        if job.faults and pending.is_waiting(job):
            _judge(state, job, job.faults, prospects(job, job.faults.since))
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
        klass.stuck = klass.hopeless = False
        klass.shortlist, state.pass_due = None, True
    klass.avoided = faults.reasons if hope else {}
    state.version += 1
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
    record.parts = own.parts
    lifecycle.finish(state, job, "failed", replace(own.result, reason=reason))


def describe(causes: dict[str | None, str | None]) -> str:
    """Each cause once, with its hosts."""
    hosts: dict[str | None, list[str]] = {}
    for host, cause in causes.items():
        hosts.setdefault(cause, []).append(host or "")
    told = [f"on {fold_names(names)[:500]}, {cause}" for cause, names in islice(hosts.items(), _CAUSES_NAMED)]
    others = sum(map(len, islice(hosts.values(), _CAUSES_NAMED, None)))
    return "; ".join(told) + (f"; and other causes on {others} more hosts" if others else "")
