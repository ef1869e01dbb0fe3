"""Reading finished jobs back from the store, for the operations of the core that bring them to life again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from rmgr.core.jobs import lookup
from rmgr.core.ops import adoption
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Blob, Job
from rmgr.master.term import Term
from rmgr.model.errors import Refusal
from rmgr.model.records import split_job_id
from rmgr.store.history import History

P = ParamSpec("P")
R = TypeVar("R")


class Read(Protocol):
    async def __call__(
        self, search: Callable[Concatenate[History, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...


async def find_job(term: Term, read: Read, id: str) -> Job | None:
    """Act on the result before the next await: a job can finish, or be requeued, in between."""
    if job := lookup.in_memory(term.current(), id):
        return job
    number, index = split_job_id(id)
    while True:
        record = await read(History.job, number, index)
        job = Job(record) if record else None
        if index is not None and job is None and (parent := await read(History.job, number, None)):
            job = lookup.unborn_element(Job(parent), index)
        if live := lookup.in_memory(term.current(), id):
            return live
        if job is None or job.record.finished:
            return job
        # It finished between the read and now; or else it was passed over when the state was loaded.
        if record is None or record == await read(History.job, number, index):
            raise Refusal("conflict", f"the record of job {id} is damaged; the master's log says how")


async def fetch_blobs(read: Read, job: Job) -> None:
    async def fetch(digest: str | None) -> Blob | None:
        if digest is None:
            return None
        if (data := await read(History.blob, digest)) is None:
            raise Refusal("not_found", f"the script or environment of job {job.id} is no longer in the store")
        return Blob(data)

    job.env = job.env or await fetch(job.record.launch.env)
    job.script = job.script or await fetch(job.record.launch.script)


async def adopt_strays(term: Term, host: Host, read: Read) -> None:
    # One at a time, so that nothing that is read here is brought back by another in between.
    async with term.requeuing:
        recalled: dict[str, Job | None] = {}
        for id in adoption.wanted(host):
            try:
                if job := await find_job(term, read, id):
                    await fetch_blobs(read, job)
                recalled[id] = job
            except Refusal as refusal:
                if refusal.status >= 500:
                    raise
        term.apply(adoption.adopt, host, recalled)
