"""When jobs stop and resume. The master runs this for every host, and a cut-off agent for its own.

A review brings the reasons that one host gives its jobs up to date:

1. Locks and run windows add and lift their reasons at once.
2. Stop tests that have held for `stop_after` add theirs: those about people to every job, the rest
   to one running job each `control_interval`. The last running job is spared from what jobs drive.
3. Load reasons lift together, once every host of the job has been clear for long enough, and are
   paced if the stop was.

`user` and `preempted` reasons are the caller's, and are never touched here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from rmgr.model.clock import Now
from rmgr.model.reasons import SUSPENSION_CODES, Reason, word
from rmgr.policy.controlled import LOAD_CODES, Match, Seat, Site, Subject, resume_obstacles, stop_matches

RELAPSE_SECONDS = 300.0
MAX_BACK_OFF_SECONDS = 600.0

_STANDING_CODES = ("host_lock", "hard_lock", "window")
# The reasons that reviews add and lift.
JOB_CONTROL_CODES = (*_STANDING_CODES, *LOAD_CODES)


class Review:
    """What one review decided."""

    __slots__ = ("changed", "stopped", "warned")

    def __init__(self) -> None:
        self.changed: dict[str, Subject] = {}
        # Running jobs that load, a condition or a window has just stopped, for `on_stop`.
        self.stopped: dict[str, Reason] = {}
        self.warned: list[Subject] = []


def review(site: Site, now: Now, fresh_load: bool) -> Review:
    outcome = Review()
    seats = [seat for seat in site.seats.values() if not seat.subject.ending]
    for seat in seats:
        _follow_locks_and_windows(seat, now, outcome)
    if site.live:
        _stop_for_load(site, seats, now, fresh_load, outcome)
    _resume(site, seats, now, fresh_load, outcome)
    return outcome


def needs_review(site: Site) -> bool:
    """False where a review could change nothing, which spares most load vectors one."""
    if site.locks:
        return True
    tested = None
    for seat in site.seats.values():
        rules = seat.rules
        if seat.subject.reasons or seat.held_since or rules.run_windows:
            return True
        if rules.can_stop and rules is not tested and stop_matches(site, rules, site.load):
            return True
        tested = rules
    return False


def set_reasons(subject: Subject, reasons: Iterable[Reason]) -> None:
    order = subject.seats[0].rules.book.order if subject.seats else {}
    subject.reasons = tuple(
        sorted(
            reasons,
            key=lambda reason: (SUSPENSION_CODES.index(reason.code), order.get(reason.index or "", 0)),
        )
    )
    if not subject.stopped_by_load():
        for seat in subject.seats:
            seat.clear_since = None


def adopt_reasons(subject: Subject, reasons: Iterable[Reason]) -> None:
    """Takes reasons that were decided elsewhere: before a restart, or at the other end of a link."""
    set_reasons(subject, (reason for reason in reasons if reason.code in SUSPENSION_CODES))
    indices = subject.seats[0].rules.book.indices if subject.seats else {}
    stopped_by = [indices.get(reason.index or "") for reason in subject.reasons if reason.code == "load"]
    subject.paced = all(index is None or index.paced for index in stopped_by)


def is_exempt(seat: Seat, now: Now) -> bool:
    subject = seat.subject
    if subject.urgent or subject.finishing:
        return True
    return subject.warned_at is not None and now.mono - subject.warned_at < seat.rules.book.control_interval


def _follow_locks_and_windows(seat: Seat, now: Now, outcome: Review) -> None:
    subject, site, rules = seat.subject, seat.site, seat.rules
    ignores_lock = subject.exclusive and rules.queue.exclusive_ignores_lock
    wanted = [
        Reason("hard_lock" if lock.hard else "host_lock", site.name, by=lock.by, detail=lock.reason)
        for lock in site.locks
        if lock.hard or not ignores_lock
    ]
    closed = rules.closed_window(rules.run_windows, now.wall)
    if closed:
        wanted.append(Reason("window", site.name, detail=closed.text))
    if rules.run_windows and rules.queue.window_signal and not wanted[: -1 if closed else None]:
        _warn_of_closing(seat, now, outcome)

    held = [r for r in subject.reasons if r.code in _STANDING_CODES and r.host == site.name]
    if is_exempt(seat, now):
        wanted = [reason for reason in wanted if reason in held]
    if set(wanted) != set(held):
        if not subject.reasons and wanted[-1].code == "window":
            outcome.stopped[subject.id] = wanted[-1]
        set_reasons(subject, [*(reason for reason in subject.reasons if reason not in held), *wanted])
        outcome.changed[subject.id] = subject


def _warn_of_closing(seat: Seat, now: Now, outcome: Review) -> None:
    def closes_soon(seat: Seat) -> bool:
        zone = seat.rules.book.zone
        return any(
            not window.is_open(now.wall, zone)
            or (window.next_change(now.wall, zone) or math.inf) - now.wall <= seat.rules.queue.window_warning
            for window in seat.rules.run_windows
        )

    subject = seat.subject
    if not closes_soon(seat):
        if subject.warned_at is not None and not any(map(closes_soon, subject.seats)):
            subject.warned_at = None
    elif subject.warned_at is None and not subject.reasons and not is_exempt(seat, now):
        subject.warned_at = now.mono
        outcome.warned.append(subject)


def _due_matches(seat: Seat, now: Now) -> list[Match]:
    matches = stop_matches(seat.site, seat.rules, seat.site.load)
    if matches or seat.held_since:
        seat.held_since = {m.reason.index: seat.held_since.get(m.reason.index, now.mono) for m in matches}
    stop_after = seat.rules.queue.stop_after
    return [match for match in matches if now.mono - seat.held_since[match.reason.index] >= stop_after]


def _is_spared(seat: Seat, match: Match, running: list[Seat]) -> bool:
    alone = not running or running == [seat]
    return (
        match.driven_by_jobs and alone and seat.rules.queue.spare_last_job and not seat.site.someone_there()
    )


def _stop_for_load(site: Site, seats: list[Seat], now: Now, fresh_load: bool, outcome: Review) -> None:
    due = {seat: found for seat in seats if (found := _due_matches(seat, now)) and not is_exempt(seat, now)}
    if not due:
        return
    first_paced_stop = not any(seat.subject.paced and seat.subject.stopped_by_load() for seat in seats)
    for seat, matches in due.items():
        _add_matches(seat, [match for match in matches if not match.paced], now, outcome)

    running = site.running()
    candidates: dict[Seat, list[Match]] = {}
    for seat, matches in due.items():
        paced = [match for match in matches if match.paced and not _is_spared(seat, match, running)]
        if seat.subject.reasons:
            _add_matches(seat, paced, now, outcome)
        elif paced:
            candidates[seat] = paced
    if not candidates:
        return
    victim = max(candidates, key=Seat.rank)
    waited = now.mono - site.last_stop_at >= victim.rules.book.control_interval
    # A job that on_stop ends leaves no reason behind to show that pacing has begun.
    at_once = first_paced_stop and (waited or victim.rules.queue.on_stop == "suspend")
    if at_once or (waited and fresh_load):
        site.last_stop_at, site.last_resume_at = now.mono, -math.inf
        _add_matches(victim, candidates[victim], now, outcome)


def _add_matches(seat: Seat, matches: list[Match], now: Now, outcome: Review) -> None:
    subject = seat.subject
    held = {(reason.code, reason.host, reason.index) for reason in subject.reasons}
    new = [m.reason for m in matches if (m.reason.code, m.reason.host, m.reason.index) not in held]
    if not new:
        return
    if not subject.stopped_by_load():
        subject.paced = matches[0].paced
        subject.calm_needed = 0.0
        if any(match.driven_by_jobs for match in matches):
            _back_off(seat, now)
    if not subject.reasons:
        outcome.stopped[subject.id] = new[0]
    set_reasons(subject, (*subject.reasons, *new))
    outcome.changed[subject.id] = subject


def _back_off(seat: Seat, now: Now) -> None:
    subject = seat.subject
    subject.relapses = subject.relapses + 1 if now.mono - subject.resumed_at < RELAPSE_SECONDS else 0
    if subject.relapses:
        # Twice nothing is nothing, so a queue with no resume_after doubles the control interval.
        wait = seat.rules.queue.resume_after or seat.rules.book.control_interval
        subject.calm_needed = min(wait * 2.0 ** min(subject.relapses, 30), MAX_BACK_OFF_SECONDS)


def _first_on_idle_host(site: Site) -> Seat | None:
    if site.running():
        return None
    return min((s for s in site.seats.values() if s.subject.stopped_by_load()), key=Seat.rank, default=None)


def _note_whether_clear(seat: Seat, first: Seat | None, now: Now) -> None:
    if any(resume_obstacles(seat, seat is first)):
        seat.clear_since = None
    elif seat.clear_since is None:
        seat.clear_since = now.mono


def _calm_needed(seat: Seat) -> float:
    return max(seat.rules.queue.resume_after, seat.subject.calm_needed)


def _resume(site: Site, seats: list[Seat], now: Now, fresh_load: bool, outcome: Review) -> None:
    stopped = sorted((seat for seat in seats if seat.subject.stopped_by_load()), key=Seat.rank)
    first = _first_on_idle_host(site) if stopped else None
    for seat in stopped:
        subject = seat.subject
        _note_whether_clear(seat, first, now)
        # A host that stopped the job resumes it, so that it is that host's pace which is kept.
        if seat.clear_since is None or not any(
            r.code in LOAD_CODES and r.host == site.name for r in subject.reasons
        ):
            continue
        for other in subject.seats:
            if other is not seat:
                _note_whether_clear(other, _first_on_idle_host(other.site), now)
        if any(s.clear_since is None or now.mono - s.clear_since < _calm_needed(s) for s in subject.seats):
            continue
        others = [reason for reason in subject.reasons if reason.code not in LOAD_CODES]
        if subject.paced and not others:
            if not fresh_load or now.mono - site.last_resume_at < seat.rules.book.control_interval:
                continue
            site.last_resume_at = now.mono
        subject.resumed_at = now.mono
        set_reasons(subject, others)
        outcome.changed[subject.id] = subject


def what_must_happen(subject: Subject, now: Now) -> list[Reason]:
    """For a job's load reasons to lift."""
    if not subject.stopped_by_load():
        return []
    seats = subject.seats
    obstacles = [found for s in seats for found in resume_obstacles(s, s is _first_on_idle_host(s.site))]
    calm = {seat: 0.0 if seat.clear_since is None else now.mono - seat.clear_since for seat in seats}
    seat = min(seats, key=calm.__getitem__)
    if calm[seat] < _calm_needed(seat):
        obstacles.append(
            Reason("needs_calm", seat.site.name, None, calm[seat], _calm_needed(seat), "seconds")
        )
    interval = seat.rules.book.control_interval
    return obstacles or [Reason("needs_turn", seat.site.name, threshold=interval, unit="seconds")]


def why_not_stopped(subject: Subject) -> list[Reason]:
    """For a running job: the stop tests that match all the same."""
    return [
        Reason(
            "spared" if _is_spared(seat, match, seat.site.running()) else "stop_due",
            seat.site.name,
            match.reason.index,
            match.reason.value,
            match.reason.threshold,
            match.reason.unit,
            detail=word(match.reason),
        )
        for seat in subject.seats
        if not subject.urgent and not subject.finishing
        for match in stop_matches(seat.site, seat.rules, seat.site.load)
    ]
