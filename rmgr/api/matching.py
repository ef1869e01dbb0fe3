"""Routes that act on all jobs that match a listing's filters."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from rmgr.api.call import Call
from rmgr.api.jobviews import is_in
from rmgr.api.recall import shown
from rmgr.api.routing import Routes
from rmgr.core.ops import access, actions
from rmgr.core.ops.access import Caller
from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.model import requests, views
from rmgr.model.errors import Refusal, invalid
from rmgr.model.limits import MAX_PAGE
from rmgr.model.records import FINAL_STATES
from rmgr.store.history import History, JobFilter

routes = Routes()
_LIVE_STATES = ("pending", "running", "suspended", "unknown")
# On one job, as the named step of its request.
Action = Callable[[Job, str], Awaitable[None]]


async def candidates(
    call: Call, matching: requests.Matching, verb: str, states: Collection[str]
) -> list[str]:
    """The jobs and arrays that match, and are in one of the states or have an element that is."""
    if matching == requests.Matching():
        raise invalid(f"say which jobs to {verb}: give a user, a name, a state or a queue")
    user = matching.user or call.caller.user
    if user == call.caller.user:
        access.require(call.caller, f"{verb} jobs", "user")
    else:
        access.require(call.caller, f"{verb} the jobs of other users")
    wanted = JobFilter(
        user=None if user == "*" else user,
        queue=matching.queue,
        name=matching.name,
        # An array that is done has no element in another state.
        states=() if "done" in states else (*_LIVE_STATES, "failed", "cancelled"),
        finished_too=any(state in FINAL_STATES for state in states),
    )
    found: list[str] = []
    after: tuple[int, int] | None = (0, -1)
    await call.term.committed()
    while after:
        records, after = await call.master.read(History.jobs, wanted, after, MAX_PAGE)
        async for some in call.in_turns(records, cost=10):
            jobs = call.state.jobs
            found += [record.id for record in some if is_in(jobs.get(record.id) or Job(record), states)]
    return found


async def kill_in_turns(call: Call, job: Job, step: str = "", states: Collection[str] = ()) -> None:
    members = actions.members_in(job, states)
    # Elements may start between two slices. They go with the last, unless what was pending is to be spared.
    takes_the_rest = not states or "pending" in states

    def kill(some: Sequence[Job]) -> None:
        only = None if takes_the_rest and list(some[-1:]) == members[-1:] else some
        call.term.apply(actions.kill, call.caller, job, states, only)

    await call.once_in_turns(members, kill, step)


def _at_once(call: Call, action: Callable[[State, Caller, Job], None]) -> Action:
    async def act(job: Job, step: str) -> None:
        call.once(partial(call.term.apply, action, call.caller, job), step)

    return act


async def _act(
    call: Call,
    matching: requests.Matching,
    verb: str,
    action: Action,
    applies: Callable[[Job], bool] = lambda job: True,
    states: Collection[str] = _LIVE_STATES,
) -> views.Matched:
    if (earlier := call.repeated()) is not None:
        return views.Matched([], int(earlier), [])
    states = [state for state in states if not matching.state or state in matching.state]
    ids, acted, refused = await candidates(call, matching, verb, states), [], []
    # What waits goes first, and the newest of it, so that nothing starts in the place of what has been killed.
    live = call.state.jobs
    ids.sort(key=lambda id: (id in live and live[id].record.state != "pending", -int(id)))
    async for some in call.in_turns(ids, cost=10):
        for id in some:
            job = call.state.jobs.get(id)
            if job and not job.record.finished and is_in(job, states) and applies(job):
                try:
                    await action(job, f" {id}")
                    acted.append(job)
                except Refusal as refusal:
                    if refusal.status >= 500 or refusal.code == "idempotency_mismatch":
                        raise
                    refused.append(views.NotRequeued(id, refusal.code, refusal.message))
    call.once(lambda: str(len(acted)))
    acted.sort(key=lambda job: job.record.number)
    return views.Matched([await shown(call, job) for job in acted[:MAX_PAGE]], len(acted), refused[:MAX_PAGE])


@routes.add("POST", "/v1/jobs/-/kill")
async def kill_jobs(call: Call, body: requests.KillMatchingRequest) -> views.Matched:
    """End the unfinished jobs that match, or send a signal to those that have started."""
    matching = body.matching
    if body.signal is None:
        return await _act(call, matching, "kill", partial(kill_in_turns, call, states=matching.state))
    action = partial(actions.signal, number=body.signal, states=matching.state, to=body.to)
    return await _act(call, matching, "signal", _at_once(call, action), states=_LIVE_STATES[1:])


@routes.add("POST", "/v1/jobs/-/hold")
async def hold_jobs(call: Call, body: requests.MatchingRequest) -> views.Matched:
    """Keep the pending jobs that match from starting."""
    return await _act(
        call, body.matching, "hold", _at_once(call, actions.hold), lambda job: not job.controlled, ["pending"]
    )


@routes.add("POST", "/v1/jobs/-/release")
async def release_jobs(call: Call, body: requests.MatchingRequest) -> views.Matched:
    """Lift the hold of the jobs that match."""

    def is_held(job: Job) -> bool:
        return any(member.record.held_by for member in actions.with_members(job))

    return await _act(call, body.matching, "release", _at_once(call, actions.release), is_held, ["pending"])
