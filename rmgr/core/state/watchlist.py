"""Which jobs wait for which, kept so that a job's start or end costs one step for each job that waits for it.

A dependency is compiled to a tree whose nodes count how many of their operands hold. A change moves one
count, and goes further up only if it changes that node's answer. Tests that go element by element (`41[*]`)
are worked out over sets of array positions, and only for the positions that changed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rmgr.core.state.job import Job
from rmgr.model.ranges import RangeSet
from rmgr.model.records import RESTORE_HOLDER, Condition, OutcomeRecord, job_id, split_job_id

_FIRST = RangeSet.of(0)


class Truth(NamedTuple):
    holds: bool
    # It will not change any more, unless a job is requeued.
    always: bool
    never: bool


class Verdict(NamedTuple):
    """A `Truth` for each position of an array."""

    holds: RangeSet
    always: RangeSet
    never: RangeSet


_YES, _NOT_YET, _NEVER = Truth(True, True, False), Truth(False, False, False), Truth(False, False, True)


class Elements(NamedTuple):
    started: RangeSet
    ended: RangeSet
    done: RangeSet


class Progress(NamedTuple):
    """All that a dependency can ask about a job."""

    started: bool
    ended: bool
    done: bool
    # It counts as failed only because a restored backup does not have its result.
    in_doubt: bool = False
    elements: Elements | None = None

    @classmethod
    def of(cls, job: Job) -> Progress:
        """An array's sets are the live ones, so they need no copy."""
        record, array, ended = job.record, job.array, job.record.finished
        lost = ended and record.result is not None and record.result.reason.code == "host_lost"
        return cls(
            record.started_at is not None,
            ended,
            record.state == "done",
            lost and record.held_by == RESTORE_HOLDER,
            Elements(array.started, array.ended, array.done) if array else None,
        )

    @classmethod
    def stored_as(cls, outcome: OutcomeRecord) -> Progress:
        sets = outcome.elements and Elements(*map(RangeSet, outcome.elements))
        return cls(outcome.started, True, outcome.done, outcome.in_doubt, sets or None)

    def to_store(self) -> OutcomeRecord:
        sets = self.elements
        bounds = (sets.started.bounds, sets.ended.bounds, sets.done.bounds) if sets else None
        return OutcomeRecord(self.started, self.done, self.in_doubt, bounds)

    def truth(self, test: str) -> Truth:
        holds = self.ended and not self.done if test == "failed" else getattr(self, test)
        return _YES if holds else _NEVER if self.ended else _NOT_YET

    def verdict(self, test: str, scope: RangeSet) -> Verdict:
        sets = self.elements
        if sets is None:
            return _over(self.truth(test), scope)
        ended = sets.ended & scope
        holds = ended - (sets.done & scope) if test == "failed" else getattr(sets, test) & scope
        return Verdict(holds, holds, ended - holds)


def _over(truth: Truth, scope: RangeSet) -> Verdict:
    return Verdict(*(scope if answer else RangeSet() for answer in truth))


def truth_of(leaf: Condition, progress: Progress | None) -> Truth:
    """With no progress, the job had finished when the dependency was given, or its record cannot be read."""
    return progress.truth(leaf.test) if progress else _YES if leaf.settled else _NEVER


def verdict_of(leaf: Condition, progress: Progress | None, scope: RangeSet) -> Verdict:
    if not leaf.each:
        return _over(truth_of(leaf, progress), scope)
    if progress:
        return progress.verdict(leaf.test, scope)
    holds = RangeSet(leaf.settled or ()) & scope
    return Verdict(holds, holds, scope - holds)


def settled(leaf: Condition, progress: Progress, positions: RangeSet) -> Condition:
    """The test of a job that has finished, with its answer written down."""
    holds = (
        progress.verdict(leaf.test, positions).holds.bounds
        if leaf.each
        else [0, 1] * progress.truth(leaf.test).holds
    )
    return Condition(leaf.test, job=leaf.job, each=leaf.each, settled=holds)


Known = Callable[[str], Progress | None]


class Node:
    """An `and`, an `or` or a `not`. The counts are of its operands that do not go element by element."""

    __slots__ = ("always", "branches", "condition", "each", "holds", "job", "never", "parent", "size")

    def __init__(self, condition: Condition, job: Job, known: Known, parent: Node | None = None) -> None:
        self.condition = condition if condition.operands else Condition("and", [condition])
        self.job, self.parent = job, parent
        self.size = self.holds = self.always = self.never = 0
        self.branches = [Node(inner, job, known, self) for inner in self.condition.operands if inner.operands]
        # The operands that go element by element, or have one that does.
        self.each: list[Node | Condition] = [branch for branch in self.branches if branch.each]
        self.each += [leaf for leaf in self.condition.operands if leaf.each]
        truths = [truth_of(leaf, known(leaf.job)) for leaf in self.whole_leaves()]
        for truth in (*truths, *(branch.truth() for branch in self.branches if not branch.each)):
            self.size += 1
            self._count(truth, 1)

    def whole_leaves(self) -> Iterator[Condition]:
        """Each test once, however often it is written."""
        operands = self.condition.operands
        return iter({(x.test, x.job): x for x in operands if not x.operands and not x.each}.values())

    def nodes(self) -> Iterator[Node]:
        yield self
        for branch in self.branches:
            yield from branch.nodes()

    def _count(self, truth: Truth, sign: int) -> None:
        self.holds += sign * truth.holds
        self.always += sign * truth.always
        self.never += sign * truth.never

    def _joined(self) -> Truth:
        if self.condition.test == "and":
            return Truth(self.holds == self.size, self.always == self.size, self.never > 0)
        return Truth(self.holds > 0, self.always > 0, self.never == self.size)

    def truth(self) -> Truth:
        truth = self._joined()
        return Truth(not truth.holds, truth.never, truth.always) if self.condition.test == "not" else truth

    def change(self, old: Truth, new: Truth) -> bool:
        """Takes an operand's new answer. Returns whether the whole dependency's answer may have changed."""
        before = self.truth()
        self._count(old, -1)
        self._count(new, 1)
        after = self.truth()
        if after == before:
            return False
        return self.parent is None or bool(self.each) or self.parent.change(before, after)

    def verdict(self, scope: RangeSet, known: Known) -> Verdict:
        holds, always, never = _over(self._joined(), scope)
        for operand in self.each:
            if isinstance(operand, Node):
                other = operand.verdict(scope, known)
            else:
                other = verdict_of(operand, known(operand.job), scope)
            if self.condition.test == "and":
                holds, always, never = holds & other.holds, always & other.always, never | other.never
            else:
                holds, always, never = holds | other.holds, always | other.always, never & other.never
        if self.condition.test == "not":
            return Verdict(scope - holds, never, always)
        return Verdict(holds, always, never)


class Watched:
    """A job that others wait for."""

    __slots__ = ("by_element", "id", "progress", "stored", "tests")

    def __init__(self, id: str, progress: Progress | None) -> None:
        self.id = id
        self.progress = progress
        # Its outcome has a record, since the store's finished jobs are not loaded and may be purged.
        self.stored = False
        # By test: the nodes that count it, each with the answer that it has counted.
        self.tests: dict[str, dict[Node, Truth]] = {}
        # The roots of the dependencies that go through its elements.
        self.by_element: dict[Node, None] = {}

    def tell(self, test: str, node: Node) -> bool:
        """Brings one node up to date. Returns whether its job's dependency may have changed."""
        counted = self.tests.get(test, {})
        old = counted.get(node)
        if old is None or self.progress is None or (new := self.progress.truth(test)) == old:
            return False
        counted[node] = new
        return node.change(old, new)


class News(NamedTuple):
    tests: set[str]
    positions: RangeSet


class Watchlist:
    def __init__(self) -> None:
        # The dependency of each unfinished job that has one.
        self.gates: dict[Job, Node] = {}
        self.watched: dict[str, Watched] = {}
        # Of those, the elements: by their array's number, then by index.
        self._elements: dict[int, dict[int, Watched]] = {}
        # What dependents have yet to be told, and the tellings that have begun.
        self.news: dict[Watched, News] = {}
        self.telling: deque[Iterator[int]] = deque()
        # For the next commit, by job id. None deletes.
        self.outcomes: dict[str, OutcomeRecord | None] = {}

    def is_behind(self) -> bool:
        return bool(self.news or self.telling)

    def known(self, id: str) -> Progress | None:
        return watched.progress if (watched := self.watched.get(id)) else None

    def with_answers(self, node: Condition, job: Job) -> Condition:
        """For a job that finishes and may be requeued after those that it waited for have been purged."""
        if node.operands:
            return Condition(node.test, [self.with_answers(operand, job) for operand in node.operands])
        progress = self.known(node.job)
        return settled(node, progress, job.positions()) if progress and progress.ended else node

    def add(self, root: Node, known: Known) -> None:
        """`known` is what the tree was built from. It replaces the job's last one."""
        for node in root.nodes():
            for leaf in node.whole_leaves():
                watched = self._watch(leaf.job, known)
                watched.tests.setdefault(leaf.test, {})[node] = truth_of(leaf, watched.progress)
            for leaf in node.condition.operands:
                if leaf.each:
                    self._watch(leaf.job, known).by_element[root] = None
        # Only now, so that what is known of the jobs that both name is kept.
        self.remove(root.job)
        self.gates[root.job] = root

    def _watch(self, id: str, known: Known) -> Watched:
        if (watched := self.watched.get(id)) is None:
            watched = self.watched[id] = Watched(id, known(id))
            if "." in id:
                number, index = split_job_id(id)
                self._elements.setdefault(number, {})[index or 0] = watched
        return watched

    def remove(self, job: Job) -> None:
        if (root := self.gates.pop(job, None)) is None:
            return
        for node in root.nodes():
            for leaf in node.condition.operands:
                if watched := self.watched.get(leaf.job):
                    watched.by_element.pop(root, None)
                    watched.tests.get(leaf.test, {}).pop(node, None)
                    if not (watched.by_element or any(watched.tests.values())):
                        self._forget(watched)

    def _forget(self, watched: Watched) -> None:
        del self.watched[watched.id]
        self.news.pop(watched, None)
        if watched.stored:
            self.outcomes[watched.id] = None
        if "." in watched.id:
            number, index = split_job_id(watched.id)
            del self._elements[number][index or 0]
            if not self._elements[number]:
                del self._elements[number]

    def note(self, job: Job) -> None:
        """The job has started, ended, or gone back to wait."""
        if watched := self.watched.get(job.id):
            self._take(watched, Progress.of(job), job.positions())
        if job.parent and (watched := self.watched.get(job.parent.id)):
            self._take(watched, Progress.of(job.parent), RangeSet.of(job.position))

    def note_unstarted(self, parent: Job, positions: RangeSet, ended: bool) -> None:
        """Those elements, which are no jobs of their own, have been cancelled or brought back."""
        assert parent.array
        if watched := self.watched.get(parent.id):
            self._take(watched, Progress.of(parent), positions)
        number, indices = parent.record.number, parent.array.indices
        elements = self._elements.get(number, {})
        if len(positions) < len(elements):
            concerned = list(map(indices.index_at, positions))
        else:
            concerned = [i for i in elements if (p := indices.position_of(i)) is not None and p in positions]
        for index in concerned:
            if watched := self.watched.get(job_id(number, index)):
                self._take(watched, Progress(started=False, ended=ended, done=False), _FIRST)

    def _take(self, watched: Watched, progress: Progress, positions: RangeSet) -> None:
        before, watched.progress = watched.progress, progress
        if progress.ended or watched.stored:
            self.outcomes[watched.id] = progress.to_store() if progress.ended else None
            watched.stored = progress.ended
        tests = {test for test in watched.tests if not before or before.truth(test) != progress.truth(test)}
        if tests or watched.by_element:
            news = self.news.setdefault(watched, News(set(), RangeSet()))
            news.tests.update(tests)
            news.positions.update(positions)
