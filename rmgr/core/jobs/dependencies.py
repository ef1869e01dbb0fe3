"""Jobs that wait for other jobs.

A job may start while its dependency is true, and is cancelled once that can never be. `watchlist` knows
what each change means for whom; this module acts on it, a bounded amount in each turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache, partial

from msgspec.structs import replace

from rmgr.core.jobs import lifecycle, lookup, pending
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.core.state.watchlist import Known, News, Node, Progress, Watched, settled, verdict_of
from rmgr.model.conditions import MAX_TESTS, Test, is_job_id, leaves
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.ranges import RangeSet
from rmgr.model.reasons import Reason
from rmgr.model.records import RESTORE_HOLDER, Condition, Result

# By each id or name in a dependency: the jobs that it means and that may no longer be in memory.
Recalled = Mapping[str, Sequence[Job]]

_ENDED = {"done": "has succeeded", "failed": "has failed", "cancelled": "was cancelled"}
# A step is one count moved, a microsecond or two. Looking at a job again takes many.
_STEPS_PER_TURN = 4000
_STEPS_PER_JOB = 40
# Before the next job's dependents have their turn.
_STEPS_AT_A_TIME = 500


def live_jobs_named(state: State, user: str, pattern: str) -> list[Job]:
    names = state.named.get(user, {})
    if pattern in names or not set(pattern) & {"*", "?"}:
        return list(names.get(pattern, {}).values())
    literal_brackets = pattern.replace("[", "[[]")
    return [
        job for name, jobs in names.items() if fnmatchcase(name, literal_brackets) for job in jobs.values()
    ]


def bind(state: State, user: str, condition: Condition, size: int, recalled: Recalled) -> Condition:
    """Replaces names by ids, and writes down the answers of jobs that have finished. It changes nothing else."""

    def bound(node: Condition) -> Condition:
        if node.operands:
            return Condition(node.test, [bound(operand) for operand in node.operands])
        targets = _targets(state, user, node.job, recalled)
        if not targets:
            what = "job" if is_job_id(node.job) else f"job of {user} named"
            raise Refusal(
                "not_found", f"the dependency names no known job: there is no {what} {quoted(node.job)}"
            )
        if len(targets) > MAX_TESTS:
            raise too_many
        tests = [_leaf(node, target, size) for target in targets]
        return tests[0] if len(tests) == 1 else Condition("and", tests)

    too_many = Refusal(
        "over_limit", f"a dependency may name {MAX_TESTS} jobs; submit more than that as an array"
    )
    result = bound(condition)
    if sum(1 for _ in leaves(result)) > MAX_TESTS:
        raise too_many
    return result


def _targets(state: State, user: str, reference: str, recalled: Recalled) -> list[Job]:
    if is_job_id(reference):
        live = lookup.in_memory(state, reference)
        return [live] if live else list(recalled.get(reference, ()))
    targets = {job.id: job for job in live_jobs_named(state, user, reference)}
    for job in recalled.get(reference, ()):
        targets.setdefault(job.id, state.jobs.get(job.id, job))
    return list(targets.values())


def _leaf(node: Condition, target: Job, size: int) -> Condition:
    if node.each and (not target.array or target.array.indices.size != size):
        raise invalid(
            f"{node.job}[*] goes element by element, so it must be an array of the same size ({size})"
        )
    leaf = _open_leaf(node.test, target.id, node.each)
    return settled(leaf, Progress.of(target), target.positions()) if target.record.finished else leaf


@lru_cache(maxsize=4 * MAX_TESTS)
def _open_leaf(test: Test, id: str, each: bool) -> Condition:
    """Leaves never change, so the many jobs that wait for one share it."""
    return Condition(test, job=id, each=each)


def bind_again(state: State, job: Job, recalled: Recalled) -> Condition | None:
    """The job's dependency as things stand now. A job that has been purged keeps the answer that it had."""

    def bound(node: Condition) -> Condition:
        if node.operands:
            return Condition(node.test, [bound(operand) for operand in node.operands])
        targets = _targets(state, job.record.user, node.job, recalled) if node.job else []
        return _leaf(node, targets[0], len(job.positions())) if targets else node

    return job.record.condition and bound(job.record.condition)


def without_doubt(state: State, job: Job) -> Condition | None:
    """The job's dependency, with each job whose result a restore lost taken to have succeeded."""

    def trusted(node: Condition) -> Condition:
        if node.operands:
            return Condition(node.test, [trusted(operand) for operand in node.operands])
        if not ((progress := state.watchlist.known(node.job)) and progress.in_doubt):
            return node
        return _ALWAYS_FALSE if node.test == "failed" else _ALWAYS_TRUE

    return job.record.condition and trusted(job.record.condition)


# They name no job, so nothing changes their answers. Their tests differ so that they are counted apart.
_ALWAYS_TRUE, _ALWAYS_FALSE = Condition("done", settled=[0, 1]), Condition("failed", settled=[])


def jobs_in_doubt(state: State, job: Job) -> list[str]:
    named = dict.fromkeys(leaf.job for leaf in leaves(job.record.condition)) if job.record.condition else ()
    return [id for id in named if (progress := state.watchlist.known(id)) and progress.in_doubt]


def refuse_cycle(state: State, job: Job, condition: Condition) -> None:
    seen: set[str] = set()
    frontier = [condition]
    while frontier:
        for leaf in leaves(frontier.pop()):
            id = leaf.job.partition(".")[0]
            if id == job.id and leaf.settled is None:
                raise invalid(f"job {job.id} would wait for itself")
            if id not in seen and (other := state.jobs.get(id)) and other.record.condition:
                seen.add(id)
                frontier.append(other.record.condition)


def _progress(state: State, id: str) -> Progress | None:
    if watched := state.watchlist.watched.get(id):
        return watched.progress
    target = lookup.in_memory(state, id) if id else None
    return Progress.of(target) if target else None


def ruled_out(state: State, job: Job, condition: Condition | None) -> RangeSet:
    """The job's positions at which that dependency could never hold."""
    if condition is None:
        return RangeSet()
    known = partial(_progress, state)
    return Node(condition, job, known).verdict(job.positions(), known).never


def why_never(state: State, job: Job, condition: Condition, scope: RangeSet, recalled: Recalled) -> Reason:
    """It names the job at which the trouble began, `by`, and says in `index` how that ended."""
    reason = Reason("dependency_never", detail=job.record.depend)
    for leaf in leaves(condition):
        if leaf.job and verdict_of(leaf, _progress(state, leaf.job), scope).never:
            named = next((each.record for each in _targets(state, "", leaf.job, recalled)), None)
            cause = named and named.result and named.result.reason
            if cause and cause.code == "dependency_never" and cause.by:
                return replace(cause, host=None, detail=job.record.depend)
            ended = _ENDED.get(named.state, "has an element that did not succeed") if named else "has ended"
            return replace(reason, by=leaf.job, index=ended)
    return reason


def watch(state: State, job: Job, known: Known | None = None) -> None:
    """Begins to follow the job's condition, and puts the job in line if it may start."""
    condition, known = job.record.condition, known or partial(_progress, state)
    job.ready = RangeSet() if condition else None
    if condition:
        state.watchlist.add(Node(condition, job, known), known)
    else:
        state.watchlist.remove(job)
    if condition or job.array:
        follow(state, job, job.positions())
    elif pending.is_waiting(job):
        pending.reconsider(state, job)


def follow(state: State, job: Job, scope: RangeSet) -> int:
    """Acts on what the dependency now says at those positions. Returns how many jobs it looked at."""
    record, never = job.record, RangeSet()
    if job.ready is not None and (gate := state.watchlist.gates.get(job)):
        holds, _, never = gate.verdict(scope, state.watchlist.known)
        job.ready.remove(scope)
        job.ready.update(holds)
    reason = Reason("dependency_never")
    if never and record.condition:
        reason = why_never(state, job, record.condition, never, {})
    members = [job]
    if array := job.array:
        few = len(scope) < len(array.elements)
        members = [
            m for p in (scope if few else list(array.elements)) if (m := array.elements.get(p)) and p in scope
        ]
        # A restored backup may not know how the others really ended, so an admin decides.
        if record.held_by != RESTORE_HOLDER:
            lifecycle.drop_unstarted(state, job, never, reason)
        pending.reconsider(state, job)
    for member in filter(pending.is_waiting, members):
        doomed = member.position in never and member.record.awaits_dependency
        if doomed and member.record.held_by != RESTORE_HOLDER:
            lifecycle.finish(state, member, "cancelled", Result(reason, unstarted=True))
        else:
            pending.reconsider(state, member)
    return 1 + len(members)


def is_current(state: State, job: Job) -> bool:
    """For a job in line that is about to start: whether it still is, once it has heard all that is on its way."""
    owner, watchlist = job.parent or job, state.watchlist
    if not watchlist.is_behind() or (gate := watchlist.gates.get(owner)) is None:
        return True
    position = pending.next_position(job) if job.array else job.position
    assert position is not None
    changed = False
    for node in gate.nodes():
        for leaf in node.whole_leaves():
            changed |= watchlist.watched[leaf.job].tell(leaf.test, node)
    if changed:
        follow(state, owner, owner.positions())
        return False
    if not job.array and not job.record.awaits_dependency:
        return True
    if gate.verdict(RangeSet.of(position), watchlist.known).holds:
        return True
    follow(state, owner, RangeSet.of(position))
    return False


def tell_dependents(state: State) -> None:
    """One turn's worth. Each job's dependents get a share, so that one user's web holds up no other's."""
    watchlist, steps = state.watchlist, _STEPS_PER_TURN
    while steps > 0 and watchlist.is_behind():
        if watchlist.news:
            watched = next(iter(watchlist.news))
            watchlist.telling.append(_tell(state, watched, watchlist.news.pop(watched)))
        telling, used = watchlist.telling.popleft(), 1
        for cost in telling:
            used += cost
            if used >= _STEPS_AT_A_TIME:
                watchlist.telling.append(telling)
                break
        steps -= used


def _tell(state: State, watched: Watched, news: News) -> Iterator[int]:
    """Yields the steps that each dependent has cost."""

    gates = state.watchlist.gates

    def look_at(job: Job, scope: RangeSet) -> int:
        named = gates[job].size
        looked_at = follow(state, job, scope)
        # One that is cancelled leaves the list of every job that it named.
        return looked_at * _STEPS_PER_JOB + (2 * named if job.record.finished else 0)

    for test in sorted(news.tests):
        for node in list(watched.tests[test]):
            yield look_at(node.job, node.job.positions()) if watched.tell(test, node) else 1
    for root in list(watched.by_element) if news.positions else ():
        yield look_at(root.job, news.positions & root.job.positions()) if gates.get(root.job) is root else 1
