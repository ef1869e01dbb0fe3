"""Jobs that wait for other jobs.

A job may start while its dependency is true, and is cancelled once that can never be. Tests are
evaluated over sets of array positions, so that a whole array costs what one job does. When a job
finishes, its outcome is written into the conditions that name it, which then need it no more.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from rmgr.core import lifecycle, lookup, pending
from rmgr.core.jobs import Job
from rmgr.core.state import State
from rmgr.model.conditions import MAX_TESTS, is_job_id, leaves
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.ranges import RangeSet
from rmgr.model.reasons import Reason
from rmgr.model.records import Condition, Result


class Verdict(NamedTuple):
    holds: RangeSet
    # Where it will not change any more.
    always: RangeSet
    never: RangeSet


def live_jobs_named(state: State, user: str, pattern: str) -> list[Job]:
    names = state.named.get(user, {})
    if pattern in names or not set(pattern) & {"*", "?"}:
        return list(names.get(pattern, {}).values())
    literal_brackets = pattern.replace("[", "[[]")
    return [
        job for name, jobs in names.items() if fnmatchcase(name, literal_brackets) for job in jobs.values()
    ]


def missing_references(state: State, user: str, condition: Condition) -> list[str]:
    """The ids and names that must be recalled from the store before `bind` can do its work."""
    return [
        leaf.job
        for leaf in leaves(condition)
        if not (
            lookup.in_memory(state, leaf.job)
            if is_job_id(leaf.job)
            else live_jobs_named(state, user, leaf.job)
        )
    ]


def bind(
    state: State, user: str, condition: Condition, size: int, recalled: Mapping[str, Job | None]
) -> Condition:
    """Replaces names by ids, and settles the tests of jobs that have finished. It changes nothing else."""

    def bound(node: Condition) -> Condition:
        if node.operands:
            return Condition(node.test, [bound(operand) for operand in node.operands])
        if is_job_id(node.job):
            targets = [target] if (target := lookup.in_memory(state, node.job)) else []
        else:
            targets = live_jobs_named(state, user, node.job)
        if not targets and (finished := recalled.get(node.job)):
            targets = [finished]
        if not targets:
            what = "job" if is_job_id(node.job) else f"job of {user} named"
            raise Refusal(
                "not_found", f"the dependency names no known job: there is no {what} {quoted(node.job)}"
            )
        tests = [_leaf(node, target, size) for target in targets]
        return tests[0] if len(tests) == 1 else Condition("and", tests)

    result = bound(condition)
    if sum(1 for _ in leaves(result)) > MAX_TESTS:
        raise Refusal(
            "over_limit", f"a dependency may name {MAX_TESTS} jobs; submit more than that as an array"
        )
    return result


def _leaf(node: Condition, target: Job, size: int) -> Condition:
    if node.each and (not target.array or target.array.indices.size != size):
        raise invalid(
            f"{node.job}[*] goes element by element, so it must be an array of the same size ({size})"
        )
    leaf = Condition(node.test, job=target.id, each=node.each)
    if target.record.finished:
        _settle(leaf, target)
    return leaf


def refuse_cycle(state: State, job: Job, condition: Condition) -> None:
    seen: set[str] = set()
    frontier = [condition]
    while frontier:
        for leaf in leaves(frontier.pop()):
            id = leaf.job.partition(".")[0]
            if leaf.settled is None and id == job.id:
                raise invalid(f"job {job.id} would wait for itself")
            if id not in seen and (other := state.jobs.get(id)) and other.record.condition:
                seen.add(id)
                frontier.append(other.record.condition)


def _settle(leaf: Condition, target: Job) -> None:
    scope = target.positions() if leaf.each else RangeSet.of(0)
    leaf.settled = _test(leaf, target, scope).holds.bounds


def _test(leaf: Condition, target: Job, scope: RangeSet) -> Verdict:
    record, array = target.record, target.array
    if leaf.each and array:
        done, ended, started = array.done & scope, array.ended & scope, array.started & scope
    else:
        done = scope if record.state == "done" else RangeSet()
        ended = scope if record.finished else RangeSet()
        started = scope if record.started_at is not None else RangeSet()
    holds = {"done": done, "failed": ended - done, "ended": ended, "started": started}[leaf.test]
    return Verdict(holds, holds, ended - holds)


def _evaluate(state: State, node: Condition, scope: RangeSet) -> Verdict:
    if node.test == "not":
        inner = _evaluate(state, node.operands[0], scope)
        return Verdict(scope - inner.holds, inner.never, inner.always)
    if node.operands:
        holds, always, never = _evaluate(state, node.operands[0], scope)
        for operand in node.operands[1:]:
            other = _evaluate(state, operand, scope)
            if node.test == "and":
                holds, always, never = holds & other.holds, always & other.always, never | other.never
            else:
                holds, always, never = holds | other.holds, always | other.always, never & other.never
        return Verdict(holds, always, never)
    if node.settled is not None:
        holds = RangeSet(node.settled) & scope if node.each else scope if node.settled else RangeSet()
        return Verdict(holds, holds, scope - holds)
    if target := lookup.in_memory(state, node.job):
        return _test(node, target, scope)
    # Its record could not be read.
    return Verdict(RangeSet(), RangeSet(), scope)


def _open_targets(job: Job) -> Iterator[str]:
    for leaf in leaves(job.record.condition) if job.record.condition else ():
        if leaf.settled is None:
            yield leaf.job
            # An element that is cancelled before it starts is never a job of its own.
            yield leaf.job.partition(".")[0]


def watch(state: State, job: Job) -> None:
    """Begins to follow the job's condition, and puts the job in line if it may start."""
    job.ready = None if job.record.condition is None else RangeSet()
    if job.ready is None and not job.array:
        pending.reconsider(state, job)
        return
    for id in _open_targets(job):
        state.dependents.setdefault(id, {})[job.id] = job
    _follow(state, job, job.positions())


def _follow(state: State, job: Job, scope: RangeSet) -> None:
    never = RangeSet()
    if job.record.condition and job.ready is not None:
        holds, _, never = _evaluate(state, job.record.condition, scope)
        job.ready.remove(scope)
        job.ready.update(holds)
    reason = Reason("dependency_never", detail=job.record.depend)
    members = [job]
    if array := job.array:
        few = len(scope) < len(array.elements)
        members = [
            m for p in (scope if few else list(array.elements)) if (m := array.elements.get(p)) and p in scope
        ]
        lifecycle.drop_unstarted(state, job, never, reason)
        pending.reconsider(state, job)
    for member in filter(pending.is_waiting, members):
        # One that has run before has already had its dependency met.
        if member.position in never and not member.record.attempt:
            lifecycle.finish(state, member, "cancelled", Result(reason, unstarted=True))
        else:
            pending.reconsider(state, member)


def tell_dependents(state: State) -> None:
    while state.to_tell:
        target, positions = state.to_tell.pop()
        for job in list(state.dependents.get(target.id, {}).values()):
            tests = (
                [leaf for leaf in leaves(job.record.condition) if leaf.settled is None]
                if job.record.condition
                else []
            )
            if job.record.finished or state.jobs.get(job.id) is not job:
                continue
            whole = False
            for leaf in tests:
                if target.id not in (leaf.job, leaf.job.partition(".")[0]):
                    continue
                whole = whole or not leaf.each
                if (named := lookup.in_memory(state, leaf.job)) and named.record.finished:
                    _settle(leaf, named)
                    state.save(job)
            _follow(state, job, job.positions() if whole else positions & job.positions())
        if target.record.finished:
            state.dependents.pop(target.id, None)
            if target.array and target.array.dropped:
                for id in [id for id in state.dependents if id.startswith(f"{target.id}.")]:
                    del state.dependents[id]
