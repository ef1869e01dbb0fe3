"""Routes that run jobs again. Jobs go back in the order of their dependencies, so a pipeline keeps its own."""

from __future__ import annotations

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from rmgr.api.call import Call
from rmgr.api.matching import candidates
from rmgr.api.recall import recall_named, shown
from rmgr.api.routing import Routes
from rmgr.core.jobs import quotas
from rmgr.core.ops import access, admission, requeue
from rmgr.core.state.job import Job
from rmgr.master.recall import fetch_blobs
from rmgr.model import requests, views
from rmgr.model.conditions import leaves
from rmgr.model.errors import Refusal, invalid
from rmgr.model.limits import MAX_PAGE
from rmgr.model.ranges import RangeSet
from rmgr.model.records import FINAL_STATES, JobRecord
from rmgr.store.history import History, JobFilter

routes = Routes()
_JOBS_PER_TURN = 250


@routes.add("POST", "/v1/jobs/-/requeue")
async def requeue_jobs(call: Call, body: requests.RequeueJobsRequest) -> views.Requeued:
    """Run several jobs again, in the order of their dependencies.

    What is running is ended first. A job of which nothing can be repeated is listed under `refused`.
    `matching` finds finished jobs only with `failed`, or with a `state` that they have.
    """
    if bool(body.jobs) == bool(body.matching):
        raise invalid("give either jobs or matching")
    run, ids = _Requeue(call, body, body.matching), body.jobs
    if matching := body.matching:
        usual = ("pending", "running", "suspended", "unknown")
        states = matching.state or (("failed", "cancelled") if body.failed else usual)
        ids = await candidates(call, matching, "requeue", states)
    await run.all(ids)
    if not run.repeated and {why.code for why in run.refused.values()} == {"forbidden"}:
        raise next(iter(run.refused.values()))
    items = [await shown(call, await call.job(id)) for id in run.repeated[:MAX_PAGE]]
    refused = [views.NotRequeued(id, why.code, why.message) for id, why in run.refused.items()]
    return views.Requeued(items, len(run.repeated), refused, run.still_cancelled[:MAX_PAGE])


@routes.add("POST", "/v1/jobs/{id}/requeue")
async def requeue_job(call: Call, id: str, body: requests.RequeueRequest) -> views.Job:
    """Run a job again, ending it first if it runs.

    It is refused if that would repeat nothing.
    """
    run = _Requeue(call, body)
    await run.all([id])
    for refusal in run.refused.values():
        raise refusal
    return await shown(call, await call.job(id))


@routes.add("POST", "/v1/jobs/{id}/requeue-self")
async def requeue_self(call: Call, id: str) -> views.Job:
    """From inside a running job: end it, and run it again under the same id, however it exits."""
    job = await call.job(id)
    call.once(lambda: call.term.apply(requeue.requeue_itself, call.caller, job))
    return await shown(call, job)


def _named_by(record: JobRecord) -> set[int]:
    """The numbers of the jobs that its dependency names."""
    named = leaves(record.condition) if record.condition else ()
    return {int(leaf.job.partition(".")[0]) for leaf in named if leaf.job}


class _Requeue:
    def __init__(
        self, call: Call, request: requests.RequeueRequest, matching: requests.Matching | None = None
    ) -> None:
        self.call, self.request, self.matching = call, request, matching
        self.repeated: list[str] = []
        self.refused: dict[str, Refusal] = {}
        self.still_cancelled: list[str] = []
        # Finished jobs that dependencies name.
        self._recalled: dict[str, list[Job]] = {}

    async def all(self, ids: list[str]) -> None:
        named: dict[str, JobRecord] = {}
        for id in ids:
            try:
                record = (await self.call.job(id)).record
                access.require_owner(self.call.caller, record, "requeue")
                named[record.id] = record
            except Refusal as refusal:
                self._refuse(id, refusal)
        dependents = await self._dependents(list(named.values()))
        later = _downstream({record.number for record in named.values()}, dependents)
        wanted = {**{record.id: record for record in later if self.request.failed}, **named}
        idle: dict[str, Refusal] = {}
        for id in await self._in_order(wanted):
            try:
                # One at a time, so that what is read from the store is not requeued by another in between.
                async with self.call.term.requeuing:
                    job = await self.call.job(id)
                    if await self._one(job, is_named=id in named):
                        self.repeated.append(id)
                    elif id in named and not self.matching:
                        idle[id] = self._nothing_to_repeat(job)
            except Refusal as refusal:
                if id in named or refusal.code != "conflict":
                    self._refuse(id, refusal)
        repeated = set(self.repeated)
        for id, why in idle.items():
            # Naming the head of a pipeline is enough, even where it succeeded.
            after = _downstream({named[id].number}, dependents) if self.request.failed else []
            if repeated.isdisjoint(record.id for record in after):
                self.refused[id] = why
        self.still_cancelled = [
            record.id
            for record in later
            if record.state == "cancelled"
            and requeue.has_failed(record)
            and record.id not in repeated
            and record.id not in named
        ]

    def _refuse(self, id: str, refusal: Refusal) -> None:
        if refusal.status >= 500 or refusal.code == "idempotency_mismatch":
            raise refusal
        self.refused[id] = refusal

    def _nothing_to_repeat(self, job: Job) -> Refusal:
        if job.record.adopted:
            cause = "its script and environment were lost in a restore; submit it again"
        elif self.request.failed:
            cause = (
                "none of its elements has failed" if job.array else f"it is {job.record.state}, not failed"
            )
        elif job.array:
            cause = "none of its elements is running; --failed repeats those that have failed"
        else:
            cause = "it is already being ended" if job.record.ending else "it is pending already"
            cause += "; rmgr modify changes it" if self.request.changes and not job.record.ending else ""
        return Refusal("conflict", f"nothing of job {job.id} is repeated: {cause}")

    async def _dependents(self, named: list[JobRecord]) -> dict[int, list[JobRecord]]:
        """By a job's number: the jobs of the same user that name it, and have ended since or are arrays."""
        call, found = self.call, defaultdict(list)
        since: dict[str, float] = {}
        for record in named:
            since[record.user] = min(record.submitted_at, since.get(record.user, record.submitted_at))
        for user, submitted_at in since.items():
            # An array that is still live may have lost elements.
            names = call.state.named.get(user, {})
            records = {
                j.id: j.record
                for jobs in names.values()
                for j in jobs.values()
                if j.record.condition and j.array
            }
            await call.term.committed()
            after: int | None = 0
            while after is not None:
                page, after = await call.master.read(
                    History.later_dependents, user, submitted_at, after, MAX_PAGE
                )
                records |= {record.id: record for record in page}
            async for some in call.in_turns(list(records.values()), cost=10):
                for record in some:
                    for number in _named_by(record):
                        found[number].append(record)
        return found

    async def _in_order(self, wanted: dict[str, JobRecord]) -> list[str]:
        by_number, order = defaultdict(list), TopologicalSorter[int]()
        for record in wanted.values():
            by_number[record.number].append(record.id)
        async for numbers in self.call.in_turns(sorted(by_number), cost=10):
            for number in numbers:
                record = wanted[by_number[number][0]]
                # An element's dependency is its array's.
                whole = record if record.index is None else (await self.call.job(str(number))).record
                order.add(number, *(_named_by(whole) & by_number.keys()))
        try:
            in_order = list(order.static_order())
        except CycleError:
            # Each was given its dependency when the other had finished.
            in_order = sorted(by_number)
        return [id for number in in_order for id in by_number[number]]

    async def _one(self, job: Job, is_named: bool) -> bool:
        """Whether anything of it runs again."""
        call, failed, step = self.call, self.request.failed, f" {job.id}"
        if (earlier := call.repeated(step)) is not None:
            return earlier != "0"
        changes, from_start = self.request.changes if is_named else None, self.request.from_start and is_named
        only = self.matching.state if self.matching and is_named else []
        depended = await recall_named(call, job.record.user, changes.depend) if changes else {}
        if depended:
            job = await call.job(job.id)
        count, ended = 0, [state for state in only if state in FINAL_STATES]
        if only and not job.array and job.record.state not in only:
            return False
        if not job.record.finished and not failed:

            def end() -> str:
                how = changes, from_start, only, depended
                return str(call.term.apply(requeue.requeue_placed, call.caller, job, *how))

            if not (job.array and ended):
                return call.once(end, step) != "0"
            count = int(call.once(end, f"{step} placed"))
        if not job.array and not (requeue.has_failed(job.record) if failed else job.record.finished):
            return False
        whole = await self._whole(job.record.number)
        ignore = self.request.ignore_dependency and is_named

        def revive(elements: list[Job], dropped: RangeSet | None) -> int:
            self._recalled.pop(whole.id, None)
            return call.term.apply(
                requeue.revive,
                call.caller,
                whole,
                elements,
                dropped,
                self._recalled | depended,
                ignore,
                job.record.index is not None,
                changes,
                from_start,
            )

        if not job.array:
            never_started = job.parent and whole.array and job.position in whole.array.dropped
            elements = [job] if whole.array and not never_started else []
            dropped = RangeSet.of(job.position) if never_started else None
            return call.once(lambda: str(revive(elements, dropped)), step) != "0"

        last_refusal = None
        states = [s for s in (("failed", "cancelled") if failed else FINAL_STATES) if not only or s in ended]
        if not states:
            return False
        self._check_room(whole, states, changes or requests.JobChanges())
        wanted = JobFilter(states=states, finished_too=True, array=job.record.number)
        after: tuple[int, int] | None = (job.record.number, -1)
        await call.term.committed()
        while after:
            records, after = await call.master.read(History.jobs, wanted, after, _JOBS_PER_TURN)
            whole = await self._whole(job.record.number)
            totals = whole.record.array
            by_dependency = totals and totals.dropped_for and totals.dropped_for.code == "dependency_never"
            dropped = (
                whole.positions()
                if not after and "cancelled" in states and (by_dependency or not failed)
                else None
            )
            try:
                count += revive([Job(r) for r in records if not failed or requeue.has_failed(r)], dropped)
            except Refusal as refusal:
                # The dependency may hold for the elements of another page.
                if refusal.code != "conflict":
                    raise
                last_refusal = refusal
        if last_refusal and not count:
            raise last_refusal
        return call.once(lambda: str(count), step) != "0"

    async def _whole(self, number: int) -> Job:
        """The job or the array, with its blobs and with the finished jobs that its dependency names."""
        call = self.call
        job = await call.job(str(number))
        await fetch_blobs(call.master.read, job)
        for leaf in leaves(job.record.condition) if job.record.condition else ():
            known = self._recalled.get(leaf.job)
            # One that was put back by this request may have finished again since.
            if leaf.job and not (known and known[0].record.state == "done" and "." not in leaf.job):
                self._recalled[leaf.job] = [found] if (found := await call.job_or_none(leaf.job)) else []
        return job

    def _check_room(self, array: Job, states: list[str], changes: requests.JobChanges) -> None:
        """Before the first of its pages, so that an array that does not fit is left as it is."""
        record, state = array.record, self.call.state
        assert record.array and array.array
        finished = record.array.finished
        count = sum(finished.get(state, 0) for state in states)
        if self.request.failed:
            count = finished.get("failed", 0) + (finished.get("cancelled", 0) if record.condition else 0)
        quotas.check_return(state, array, max(0, count - len(array.array.dropped)))
        if count and self.call.caller.role != "admin":
            queue = admission.find_queues(state, changes.queue or record.queue)[0]
            admission.check_room(state, queue, self.call.caller, changes.project or record.project, count)


def _downstream(numbers: set[int], dependents: dict[int, list[JobRecord]]) -> list[JobRecord]:
    found: dict[int, JobRecord] = {}
    frontier = list(numbers)
    while frontier:
        for record in dependents.get(frontier.pop(), ()):
            if record.number not in found:
                found[record.number] = record
                frontier.append(record.number)
    return [found[number] for number in sorted(found)]
