"""Which project a job is charged to, and the groups by which projects, limits and reservations know its user."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

from rmgr.core.jobs import ledger, lifecycle, pending
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.model.errors import Refusal, invalid, nearest, quoted
from rmgr.model.records import JobRecord, UserRecord


def choose(state: State, owner: Caller, named: str | None) -> str | None:
    """A user in several must name one, or their jobs would count against the totals of none."""
    known = state.compiled.config.projects
    if not (known or named):
        return None
    own = state.compiled.limits.projects_of(owner.user, owner.groups)
    theirs = f"{owner.user} is in {', '.join(own) or 'none'}"
    if named is None:
        if len(own) > 1:
            raise invalid(
                f"name the job's project with --project (-A for sbatch, -P for bsub), or set RMGR_PROJECT: {theirs}"
            )
        return own[0] if own else None
    if named not in known:
        hint = (nearest(named, known) or f"; {theirs}") if known else "; the cluster has none"
        raise Refusal("not_found", f"there is no project {quoted(named)}{hint}")
    if named not in own:
        raise Refusal("forbidden", f"{owner.user} is not one of projects.{named}.members; {theirs}")
    return named


def choose_again(state: State, owner: Caller, record: JobRecord) -> str | None:
    """For a finished job that is to run again. Its project may have gone since."""
    still_there = record.project in state.compiled.config.projects
    return choose(state, owner, record.project if still_there else None) or record.project


def learn_groups(state: State, found: Mapping[str, frozenset[str]]) -> None:
    """No groups at all means that they could not be looked up."""
    changed = {user: groups for user, groups in found.items() if groups and state.groups.get(user) != groups}
    has_jobs = any(state.holdings[user].jobs for user in changed)
    for user, groups in changed.items():
        state.groups[user] = groups
        state.effects.records["user", user] = UserRecord(groups)
    if has_jobs:
        state.line.outdate(state.compiled, state.groups, changed)
        charge_loose_jobs(state)
        state.changes.forget_all()


def only_project(state: State, user: str) -> str | None:
    own = state.compiled.limits.projects_of(user, state.groups.get(user, ()))
    return own[0] if len(own) == 1 else None


def charge_loose_jobs(state: State) -> None:
    """An unfinished job with no project, or with one that has gone, is charged to its user's only one."""
    known = state.compiled.config.projects
    project_of = cache(partial(only_project, state))
    for job in state.jobs.values() if known else ():
        record = job.record
        if record.project in known or record.finished or not (project := project_of(record.user)):
            continue
        lifecycle.count_in_queue(state, job, -1)
        if job.controlled:
            ledger.change_project(state, job, project)
        record.project = project
        lifecycle.count_in_queue(state, job, 1)
        state.save(job)
        if job in state.line.class_of:
            pending.reconsider(state, job)
