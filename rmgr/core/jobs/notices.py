"""Making notices. Each is a row that is committed with its cause, and deleted once it has been sent."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from rmgr.core.state.facts import State
from rmgr.core.state.job import Job
from rmgr.core.state.outbox import Backlog
from rmgr.model.hostnames import fold_names
from rmgr.model.notices import address_of, key_of_user, recipients
from rmgr.model.reasons import Reason, word
from rmgr.model.records import RESTORE_HOLDER, NoticeRecord
from rmgr.model.units import format_duration, format_size

# The rows of one type of event that may wait for a user, and for a destination of the site. Further events are
# only counted. It is for each type so that a storm of one cannot push out another.
MAX_FOR_A_USER, MAX_FOR_THE_SITE = 100, 1000
_MAX_TEXT_CHARS = 1000


def _put(state: State, key: str, notice: NoticeRecord) -> None:
    if notice.destination not in state.outbox:
        state.outbox[notice.destination] = Backlog(state.now.mono)
    backlog = state.outbox[notice.destination]
    backlog.put(key, notice)
    backlog.added_at = state.now.mono
    state.effects.has_notices = True


def _add(state: State, notice: NoticeRecord, most: int, address_of_count: str | None = None) -> None:
    backlog = state.outbox.get(notice.destination)
    if backlog and backlog.rows[notice.type] >= most:
        key = f"more {notice.type} {notice.destination}"
        none_yet = NoticeRecord(notice.destination, notice.type, notice.at, address=address_of_count, count=0)
        earlier = backlog.notices.get(key, none_yet)
        notice = replace(earlier, at=notice.at, count=earlier.count + 1)
    else:
        # These sort in the order in which they were made, and before the counts.
        key = f"{state.epoch:010}-{state.serial():014}"
    _put(state, key, notice)
    state.effects.records["notice", key] = notice


def _worded(why: str | tuple[Reason, ...]) -> str:
    return (why if isinstance(why, str) else "; ".join(map(word, why)))[:_MAX_TEXT_CHARS]


def route_events(state: State) -> None:
    """Makes the site's notices of the events that are about to be committed."""
    keys_by_type = state.compiled.destinations.keys_by_type
    for event in state.effects.events:
        for key in keys_by_type.get(event.type, ()):
            job = state.jobs.get(event.subject) if event.type.startswith("job.") else None
            name, user = (job.record.name, job.record.user) if job else (None, None)
            notice = NoticeRecord(
                key, event.type, event.at, event.subject, event.by, _worded(event.why), name, user
            )
            _add(state, notice, MAX_FOR_THE_SITE)


def _wants(job: Job, occasion: str) -> bool:
    """An array speaks for its elements."""
    return not job.parent and (occasion in job.record.notify or "all" in job.record.notify)


def job_started(state: State, job: Job) -> None:
    if _wants(job, "start"):
        attempt = job.record.attempt
        _mail(
            state, job, "job.running", f"this is attempt {attempt}" if attempt > 1 and not job.array else ""
        )


def job_suspended(state: State, job: Job) -> None:
    totals = job.record.array
    if _wants(job, "suspend") and not (totals and totals.suspension_mailed):
        if totals:
            totals.suspension_mailed = True
        reasons = next((member.record.reasons for member in job.members() if member.record.reasons), ())
        _mail(state, job, "job.suspended", _worded(reasons))


def job_finished(state: State, job: Job) -> None:
    record = job.record
    assert record.result
    reason = record.result.reason
    is_own_doing = record.state == "cancelled" and reason.code == "killed" and reason.by == record.user
    if not (_wants(job, "end") or (_wants(job, "fail") and record.state != "done" and not is_own_doing)):
        return
    # It ended after the backup that was restored, and its user was told then.
    if record.held_by == RESTORE_HOLDER and reason.code == "host_lost":
        return
    text, output_of = word(reason), None if record.started_at is None else job.id
    if job.array and record.array:
        counts = ", ".join(f"{count} {final}" for final, count in record.array.finished.items() if count)
        text, output_of = f"of its elements, {counts}", None
        if record.state != "done" and (lowest := record.array.lowest_failure):
            first = f"{job.id}.{job.array.indices.index_at(lowest[0])}"
            text += f"; the first that did not succeed is {first}: {word(lowest[1].reason)}"
            output_of = None if lowest[1].unstarted else first
    _mail(state, job, f"job.{record.state}", _worded(text), output_of)


def _details(job: Job) -> tuple[tuple[str, str], ...]:
    record = job.record
    details = {
        "Queue": record.queue,
        "Project": record.project,
        "Hosts": fold_names({part.host for part in record.parts}) if record.parts else None,
        "Directory": record.launch.cwd,
    }
    if record.finished and record.started_at is not None:
        peak = sum(part.peak_mem for part in record.parts)
        details["Run time"] = format_duration(round(record.run_seconds)) + (" in all" if job.array else "")
        details["Suspended"] = format_duration(pause) if (pause := round(record.suspended_seconds)) else None
        details["Peak memory"] = format_size(peak) if peak else None
    return tuple((label, value[:_MAX_TEXT_CHARS]) for label, value in details.items() if value)


def _mail(state: State, job: Job, type: str, text: str, output_of: str | None = None) -> None:
    if not (mail := state.compiled.config.mail):
        return
    record, own = job.record, address_of(mail, job.record.user)
    for address in recipients(mail, record):
        notice = NoticeRecord(
            key_of_user(record.user),
            type,
            state.now.wall,
            job.id,
            text=text,
            name=record.name,
            user=record.user,
            address=address,
            details=_details(job),
            output_of=output_of,
        )
        _add(state, notice, MAX_FOR_A_USER, own or address)


def remove(state: State, destination: str, taken: Mapping[str, NoticeRecord]) -> None:
    """Deletes what has been sent or given up. A count may have risen since it was taken."""
    if not (backlog := state.outbox.get(destination)):
        return
    for key in taken.keys() & backlog.notices.keys():
        rest = replace(backlog.notices[key], count=backlog.notices[key].count - taken[key].count)
        backlog.put(key, rest) if rest.count > 0 else backlog.remove(key)
        state.effects.records["notice", key] = rest if rest.count > 0 else None
    if not backlog.notices:
        del state.outbox[destination]


def restore(state: State, stored: Mapping[str, NoticeRecord]) -> None:
    for key in sorted(stored):
        _put(state, key, stored[key])
    drop_unconfigured(state)


def drop_unconfigured(state: State) -> None:
    for key, backlog in list(state.outbox.items()):
        if state.compiled.destinations.get(key) is None:
            state.effects.warnings.append(
                f"{backlog.count()} unsent notices are dropped, since their destination is no longer configured"
            )
            remove(state, key, dict(backlog.notices))
