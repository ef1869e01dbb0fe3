"""Jobs whose command could not be started.

A job that could not start on a host is barred from it, and jobs like it avoid that host. Hosts can be asked for a
*trial*, which takes no slot and so is answered by busy and locked hosts too. `scheduler.prospects` decides which
to ask, and whether the job goes back in line or fails.
"""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from rmgr.core.jobs import pending
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.core.state.startfaults import Finding, JobFaults, StartFaults, trial_launch
from rmgr.model.reasons import Reason
from rmgr.model.records import Result
from rmgr.wire.messages import Trial, TrialReport

CAUSES = ("cannot_start", "pre_command")
# How often a job goes back to a host on which the queue's pre_command has refused it.
MAX_RETURNS = 5
# How often a host that failed its trial is asked again, while jobs wait.
RECHECK_SECONDS = 60.0
TRIALS_AT_ONCE = 256
_TRIAL_SECONDS = 30.0
_REMEMBERED_FAILURES = 16


def note(state: State, job: Job, result: Result) -> None:
    """The job's attempt has ended without running its command."""
    record, table, wall = job.record, state.start_faults, state.now.wall
    host = result.reason.host or record.parts[0].host
    launch = trial_launch(job)
    faults = table.of(job)
    if faults is None:
        faults = table.by_user.setdefault(record.user, {})[launch] = StartFaults(launch)
        faults.since = state.now.mono
        state.at(state.now.mono + RECHECK_SECONDS, partial(_recheck, faults=faults))
    own = table.own.setdefault(job, JobFaults(faults, record.live_since, result, record.parts))
    own.result, own.parts = result, record.parts
    faults.latest = max(faults.latest, own.since)
    bar = Reason("host_failed_job", host, detail=result.reason.detail)
    job.barred = (*job.barred, bar)
    own.awaits = Reason("trying_hosts", detail=f"on {host}: {bar.detail}")
    table.review_job(job)
    known = faults.findings.get(host)
    if not (known and known.proven):
        faults.find(host, Finding(replace(bar, code="host_failed_alike"), wall, proven=False))
        table.review_all(faults)
    if result.reason.code == "pre_command":
        # Sites use it to wait for what comes and goes, such as a licence.
        again = state.now.mono + state.compiled.cluster.control_interval
        state.at(again, partial(_lift, job=job, bar=bar, faults=faults, at=wall))
        own.refusals[host] += 1
        if own.refusals[host] <= MAX_RETURNS:
            own.passing.add(host)
    else:
        own.surprises += host in faults.fit
        if not (known and known.proven) and has_trials(state, job) and (tried := state.hosts.exactly(host)):
            ask_for_trial(state, faults, tried)


def note_started(state: State, job: Job) -> None:
    """Its agent has run the attempt's first step, which is the command itself unless a site's comes before it."""
    if state.start_faults.by_user and has_trials(state, job):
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
    # The fault may lie with any host of a parallel job.
    latest = [*(part.host for part in record.parts[:_REMEMBERED_FAILURES] if part.host != host), host]
    record.failed_on = (*(name for name in record.failed_on if name not in latest), *latest)[
        -_REMEMBERED_FAILURES:
    ]
    job.barred = tuple(Reason("host_retry", name) for name in record.failed_on)
    state.changes.retries.append(job)
    until = state.now.mono + state.compiled.cluster.control_interval
    state.at(until, partial(stop_waiting, job=job, retried=record.retried))


def stop_waiting(state: State, job: Job, retried: int) -> None:
    if job.barred and job.record.retried == retried:
        job.barred = tuple(bar for bar in job.barred if bar.code != "host_retry")
        pending.reconsider(state, job)


def _lift(state: State, job: Job, bar: Reason, faults: StartFaults, at: float) -> None:
    host = bar.host or ""
    if (finding := faults.findings.get(host)) and not finding.proven and finding.at == at:
        _clear(state, faults, host)
    if (own := state.start_faults.own.get(job)) and host in own.passing:
        job.barred = tuple(other for other in job.barred if other != bar)
        own.passing.discard(host)
        state.start_faults.review_job(job)
        pending.reconsider(state, job)


def _clear(state: State, faults: StartFaults, name: str) -> None:
    if faults.clear(name) and (host := state.hosts.exactly(name)):
        state.host_changed(host)
    state.start_faults.review_all(faults)


# Trials.


def has_trials(state: State, job: Job) -> bool:
    """Not where a site's command runs before the job's, since that may bring what the job needs."""
    record, config = job.record, state.compiled.config
    prepared = config.queues[record.queue].pre_command or any(
        config.pes[pe].start_command for pe in record.pes
    )
    return not (prepared or record.needs.mode)


def ask_for_trial(state: State, faults: StartFaults, host: Host) -> bool:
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
    # While others are under way a no decides nothing, so the jobs are looked at only to ask more hosts.
    if len(faults.trials) in (0, TRIALS_AT_ONCE // 2):
        table.review_all(faults)
    return faults


def _no_answer(state: State, number: int, name: str) -> None:
    if faults := _end_trial(state, number, name):
        faults.silent.add(name)
        state.start_faults.review_all(faults)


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
        _forgive(state, faults, name)
    # After one failure the fault may be that job's own. After more, the host is avoided until the next recheck.
    elif finding and name not in faults.fit:
        _clear(state, faults, name)
    faults.fit.add(name)
    state.start_faults.review_all(faults)


def _forgive(state: State, faults: StartFaults, name: str) -> None:
    """The host has been fixed, or may have been."""
    _clear(state, faults, name)
    for job in [job for job in faults.jobs if any(bar.host == name for bar in job.barred)]:
        job.barred = tuple(bar for bar in job.barred if bar.host != name)
        state.start_faults.own[job].passing.discard(name)
        pending.reconsider(state, job)


def follow_reach(state: State, host: Host) -> None:
    """A host that comes back may have been fixed, and one that has gone may have been a job's last hope."""
    for faults in state.start_faults.groups():
        if (finding := faults.findings.get(host.name)) and finding.proven:
            ask_for_trial(state, faults, host)
        state.start_faults.review_all(faults)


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
        if finding.proven and host:
            ask_for_trial(state, faults, host)
        elif name in faults.fit:
            _clear(state, faults, name)
        else:
            _forgive(state, faults, name)
    # The host that one of them was waiting for may have gone since.
    faults.to_judge.update(faults.jobs)
    table.review_all(faults)
