"""Building the state again from what was stored."""

from __future__ import annotations

from dataclasses import dataclass, field

from rmgr.core.jobs import attempts, dependencies, ledger, lifecycle, lookup, notices
from rmgr.core.ops import configure, liveness, locks, membership, modes, projects, reservations
from rmgr.core.scheduler import yielding
from rmgr.core.state.facts import State
from rmgr.core.state.fairshare import Share, accounts_of
from rmgr.core.state.hosts import Host
from rmgr.core.state.job import Blob, Job
from rmgr.core.state.reservations import Reservation
from rmgr.core.state.watchlist import Progress
from rmgr.model.ranges import RangeSet
from rmgr.model.records import (
    HostRecord,
    JobRecord,
    NoticeRecord,
    OutcomeRecord,
    QueueRecord,
    ReplyRecord,
    ReservationRecord,
    SessionRecord,
    ShareRecord,
    StoredRecord,
    TokenRecord,
    UserRecord,
)


@dataclass
class Snapshot:
    next_number: int = 1
    hosts: list[HostRecord] = field(default_factory=list)
    queues: dict[str, QueueRecord] = field(default_factory=dict)
    tokens: list[TokenRecord] = field(default_factory=list)
    shares: dict[str, ShareRecord] = field(default_factory=dict)
    replies: dict[str, ReplyRecord] = field(default_factory=dict)
    # Unfinished, by number, with each array before its elements.
    jobs: list[JobRecord] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)
    # For each unfinished array, the indices of the elements that are done.
    done_elements: dict[int, list[int]] = field(default_factory=dict)
    # Records that could not be read, and stay in the store as they are.
    problems: list[str] = field(default_factory=list)
    retired_keys: set[str] = field(default_factory=set)
    outcomes: dict[str, OutcomeRecord] = field(default_factory=dict)
    stored: dict[str, StoredRecord] = field(default_factory=dict)
    reservations: list[ReservationRecord] = field(default_factory=list)
    users: dict[str, UserRecord] = field(default_factory=dict)
    sessions: dict[str, SessionRecord] = field(default_factory=dict)
    notices: dict[str, NoticeRecord] = field(default_factory=dict)


def restore(state: State, snapshot: Snapshot) -> None:
    configure.check_in_use(state.compiled, snapshot.jobs, snapshot.hosts)
    state.next_number, state.retired_keys = snapshot.next_number, snapshot.retired_keys
    state.tokens = {token.digest: token for token in snapshot.tokens}
    state.sessions = snapshot.sessions
    state.replies.update(sorted(snapshot.replies.items(), key=lambda item: item[1].at))
    state.groups = {user: record.groups for user, record in snapshot.users.items()}
    state.reservations = {record.name: Reservation(record) for record in snapshot.reservations}
    for account, share in snapshot.shares.items():
        state.shares[account] = Share(share.slot_seconds, min(state.now.to_mono(share.at), state.now.mono))
    for user, stored in snapshot.stored.items():
        state.holdings[user].stored = stored
    configure.make_queues(state, snapshot.queues)
    for record in snapshot.hosts:
        host = Host(record, state.round)
        membership.add(state, host)
        for lock in record.locks:
            locks.time_lock(state, host, lock)
        for name in record.modes:
            modes.time_bar(state, host, name)

    state.effects.warnings += snapshot.problems
    notices.restore(state, snapshot.notices)
    blobs = {digest: Blob(data) for digest, data in snapshot.blobs.items()}
    state.blobs.update(blobs)
    for job_record in snapshot.jobs:
        if problem := _restore_job(state, job_record, blobs, snapshot.done_elements):
            state.effects.warnings.append(f"job {job_record.id} is passed over: {problem}")
    _charge_running_jobs(state, snapshot.shares)
    _watch_dependencies(state, snapshot.outcomes)
    projects.charge_loose_jobs(state)
    reservations.run_round(state)
    for host in state.hosts:
        if host.overbooked:
            state.defer(attempts.follow_displaced, host)
        if not host.in_reach:
            liveness.note_lost(state, host)
    liveness.be_patient(state)
    configure.save_text(state)


def _charge_running_jobs(state: State, saved: dict[str, ShareRecord]) -> None:
    """An account is saved whenever one of its jobs stops or resumes, so since then jobs have only started."""
    half_life = state.compiled.cluster.fair_share_half_life
    for job in state.jobs.values():
        if job.charged and (started_at := job.record.started_at) is not None:
            for account in accounts_of(job.record.user, job.record.project):
                seconds = state.now.wall - max(started_at, saved[account].at if account in saved else 0.0)
                state.share(account).add_past(job.cost, max(0.0, seconds), half_life)


def _watch_dependencies(state: State, outcomes: dict[str, OutcomeRecord]) -> None:
    watchlist = state.watchlist

    def known(id: str) -> Progress | None:
        if id in watchlist.watched:
            return watchlist.known(id)
        if id and (job := lookup.in_memory(state, id)):
            return Progress.of(job)
        return Progress.stored_as(outcomes[id]) if id in outcomes else None

    for job in list(state.jobs.values()):
        if not job.parent:
            dependencies.watch(state, job, known)
    for id in outcomes:
        if id in watchlist.watched:
            watchlist.watched[id].stored = True
        else:
            watchlist.outcomes[id] = None


def _name_gpus(state: State, job: Job) -> None:
    """The host's stored list is the one that the positions were taken from."""
    for part in job.record.parts:
        if part.gpu_positions and (host := state.hosts.exactly(part.host)):
            uuids = list(host.cards)
            part.gpus = tuple(uuids[n] if n < len(uuids) else str(n) for n in part.gpu_positions)
            part.gpu_positions = ()
            state.save(job)


def _restore_job(
    state: State, record: JobRecord, blobs: dict[str, Blob], done: dict[int, list[int]]
) -> str | None:
    launch = record.launch
    if any(digest and digest not in blobs for digest in (launch.env, launch.script)):
        return "its script or environment is missing from the store"
    job = Job(record, blobs.get(launch.env or ""), blobs.get(launch.script or ""))
    if job.array:
        job.array.done = RangeSet()
        for index in done.get(record.number, ()):
            job.array.done.add(job.array.indices.position_of(index) or 0)
    if record.index is not None:
        job.parent = state.jobs.get(str(record.number))
        position = (
            job.parent.array.indices.position_of(record.index) if job.parent and job.parent.array else None
        )
        if position is None:
            return "its array is missing from the store"
        job.position = position
    lifecycle.enter(state, job)
    if record.parts:
        job.booked_at = min(state.now.to_mono(record.started_at or record.submitted_at), state.now.mono)
        if record.state == "running":
            # The stored count is as old as the job's last change. Its agent will bring the exact one.
            record.run_seconds = max(
                record.run_seconds, state.now.mono - job.booked_at - record.suspended_seconds
            )
        _name_gpus(state, job)
        ledger.book(state, job)
        if record.reasons:
            attempts.follow_reasons(state, job)
            yielding.follow_pause(state, job)
    return None
