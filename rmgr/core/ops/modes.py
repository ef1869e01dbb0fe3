"""Host modes: hardware that is switched for a job, and switched back after the last such job."""

from __future__ import annotations

from functools import partial

from rmgr.core.jobs import attempts, ledger
from rmgr.core.ops import access
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Job
from rmgr.model.config import ModeConfig
from rmgr.model.errors import Refusal, nearest, quoted
from rmgr.model.reasons import Reason
from rmgr.model.records import Ending, ModeRecord
from rmgr.model.views import ModeState
from rmgr.wire.messages import ModeReport, SwitchMode


def users_of(host: Host, name: str) -> list[Job]:
    return [job for job in host.jobs.values() if job.record.needs.mode == name]


def find_mode(state: State, name: str) -> ModeConfig:
    modes = state.compiled.config.modes
    if name not in modes:
        raise Refusal("not_found", f"there is no mode {quoted(name)}{nearest(name, modes)}")
    return modes[name]


def switch_as_needed(state: State, host: Host) -> None:
    """Runs after the scheduler, so that a mode which the next job wants too is not left in between."""
    for name, config in state.compiled.config.modes.items():
        jobs = users_of(host, name)
        mode = host.record.modes.get(name)
        if (mode is None or mode.state == "off") and not all(job.record.ending for job in jobs):
            _switch(state, host, name, "entering", config.enter)
        elif mode and mode.state == "on" and not jobs:
            _switch(state, host, name, "leaving", config.leave)
        for job in filter(attempts.is_unordered, jobs):
            if not hosts_not_in_mode(state, job):
                attempts.advance(state, job)


def hosts_not_in_mode(state: State, job: Job) -> list[Host]:
    name = job.record.needs.mode or ""
    return [
        host
        for host, _ in ledger.hosts_of(state, job)
        if host.record.modes.get(name, ModeRecord()).state != "on"
    ]


def _switch(state: State, host: Host, name: str, towards: ModeState, command: str | None) -> None:
    mode = host.record.modes.setdefault(name, ModeRecord())
    mode.state, mode.command, mode.timeout = towards, command, state.compiled.config.modes[name].timeout
    mode.switch = state.epoch << 32 | state.serial() % 2**32
    state.save_host(host)
    state.emit("host.mode", host.name, f"mode {name} is {towards}")
    state.send(host, SwitchMode(name, mode.switch, command, mode.timeout))


def resend(state: State, host: Host, rebooted: bool) -> None:
    for name, mode in host.record.modes.items():
        if rebooted and mode.state != "off":
            # Nothing says what a reboot left of it.
            _switch(state, host, name, "leaving", state.compiled.config.modes[name].leave)
        elif mode.state in ("entering", "leaving"):
            state.send(host, SwitchMode(name, mode.switch, mode.command, mode.timeout))
        state.todo.to_switch[host] = None


def take_report(state: State, host: Host, report: ModeReport) -> None:
    mode = host.record.modes.get(report.name)
    if mode is None or mode.switch != report.switch or mode.state not in ("entering", "leaving"):
        return
    entering = mode.state == "entering"
    mode.state = "on" if entering and report.error is None else "off"
    mode.error = None
    state.save_host(host)
    state.todo.to_switch[host] = None
    if report.error is None:
        state.emit("host.mode", host.name, f"mode {report.name} is {mode.state}")
        return
    failure = f"{'entering' if entering else 'leaving'} it failed: {report.error[:1000]}"
    mode.error = failure
    state.effects.warnings.append(f"mode {report.name} on {host.name}: {failure!r}")
    reason = _bar(state, host, report.name, failure)
    for job in filter(attempts.is_unordered, users_of(host, report.name)):
        attempts.take_back(state, job, reason)


def _bar(state: State, host: Host, name: str, why: str) -> Reason:
    mode = host.record.modes[name]
    mode.barred_for, mode.barred_until = why, state.now.wall + state.compiled.config.modes[name].retry_after
    time_bar(state, host, name)
    reason = Reason("mode_failed", host.name, name, detail=why)
    state.emit("host.mode", host.name, (reason,))
    return reason


def time_bar(state: State, host: Host, name: str) -> None:
    if (until := host.record.modes[name].barred_until) is not None:
        state.at(state.now.to_mono(until), partial(_unbar, host_name=host.name, name=name, until=until))


def _unbar(state: State, host_name: str, name: str, until: float) -> None:
    host = state.hosts.exactly(host_name)
    if host and (mode := host.record.modes.get(name)) and mode.barred_until == until:
        mode.barred_until = None
        state.save_host(host)
        state.host_changed(host)


def revoke(state: State, caller: Caller, host: Host, name: str) -> None:
    """Takes the mode back by force. Its jobs end, and those that are rerunnable go elsewhere."""
    access.require(caller, "revoke a mode")
    config = find_mode(state, name)
    if name not in host.profile.modes and name not in host.record.modes:
        raise Refusal("conflict", f"{host.name} does not offer mode {name}")
    _switch(state, host, name, "leaving", config.revoke or config.leave)
    barred = _bar(state, host, name, f"it was revoked by {caller.user}")
    revoked = Reason("mode_revoked", host.name, by=caller.user, detail=name)
    for job in users_of(host, name):
        if attempts.is_unordered(job):
            attempts.take_back(state, job, barred)
        else:
            attempts.end(state, job, Ending(revoked, "requeue" if job.record.rerunnable else "fail"))
