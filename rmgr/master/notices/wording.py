"""The words of a message. Whatever users wrote stays on its own line, and is only ever text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from rmgr.model.records import NoticeRecord

_MAX_TITLE_CHARS, _MAX_LINE_CHARS = 150, 300
_MAX_REPORTS = 5
_MAX_LINES_IN_MAIL = 500
# Discord takes 2,000 characters, and others little more.
_MAX_CHAT_CHARS = 1500
_VERBS = {"job.running": "started", "job.notice": "has a notice", "host.mode": "changed mode"}
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Excerpt(NamedTuple):
    """Of a job's output. With no lines, the heading says why."""

    heading: str
    lines: Sequence[str] = ()


def one_line(text: str, most: int = 2000) -> str:
    shown = text[: most + 1]
    if not shown.isprintable():
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)
    return shown if len(shown) <= most else shown[: most - 3] + "..."


def defused(text: str) -> str:
    """So that a chat service finds no mention, tag, code block or disguised link in it."""
    text = re.sub(r"<(?=\S)", "\u2039", text).replace("`", "'")
    return text.replace("@", "@\u200b").replace("](", "]\u200b(")


def last_lines(output: bytes, count: int) -> list[str]:
    """As a terminal would leave them: of a progress bar, only its last state."""
    text = _TERMINAL_CODES.sub("", output.decode(errors="replace")).rstrip()
    lines = text.split("\n")[-count:] if text else []
    return [one_line(line.rstrip("\r").rpartition("\r")[2].expandtabs(), _MAX_LINE_CHARS) for line in lines]


def _verb(type: str) -> str:
    return _VERBS.get(type) or type.partition(".")[2].replace("_", " ")


def _headline(notice: NoticeRecord) -> str:
    kind = notice.type.partition(".")[0]
    if not notice.subject:
        return f"{notice.count} more {kind}s {_verb(notice.type)}, too many to list"
    about = [one_line(notice.name, 60)] if notice.name else []
    about += [notice.user] if notice.user and not notice.address else []
    aside = f" ({', '.join(about)})" if about else ""
    return f"{kind} {notice.subject}{aside} {_verb(notice.type)}"


def _sentence(notice: NoticeRecord) -> str:
    by = f" (by {notice.by})" if notice.by not in ("", "rmgr") and notice.by not in notice.text else ""
    return _headline(notice) + (f": {notice.text}" if notice.text else "") + by


def title_of(cluster: str, notices: Sequence[NoticeRecord]) -> str:
    if all(notice.subject and notice.subject == notices[0].subject for notice in notices) and (
        len(notices) == 1 or notices[0].address
    ):
        return one_line(f"[{cluster}] {_sentence(notices[-1])}", _MAX_TITLE_CHARS)
    counts: Counter[str] = Counter()
    for notice in notices:
        counts[notice.type] += notice.count
    summary = ", ".join(
        f"{n} {type.partition('.')[0]}{'s' * (n > 1)} {_verb(type)}" for type, n in counts.items()
    )
    return one_line(f"[{cluster}] {summary}", _MAX_TITLE_CHARS)


def _listing(
    notices: Sequence[NoticeRecord], zone: tzinfo, most: int, room: float = float("inf")
) -> list[str]:
    """In the order of time. Where not all fit, the types of event that are rarest are kept."""
    counts, lines = Counter(notice.type for notice in notices), {}
    for place in sorted(range(len(notices)), key=lambda place: counts[notices[place].type])[:most]:
        at = datetime.fromtimestamp(notices[place].at, zone)
        line = f"{at:%Y-%m-%d %H:%M:%S %Z}  {one_line(_sentence(notices[place]), 1200)}"
        if (room := room - len(line)) < 0:
            break
        lines[place] = line
    rest = sum(notice.count for place, notice in enumerate(notices) if place not in lines)
    return [lines[place] for place in sorted(lines)] + [f"and {rest} more"] * bool(rest)


def reported(notices: Sequence[NoticeRecord]) -> list[NoticeRecord]:
    """Those that a user's mail describes in full: the latest of each of a few jobs, failures first."""
    latest = {notice.subject: notice for notice in notices if notice.details}
    return sorted(latest.values(), key=lambda notice: notice.type != "job.failed")[:_MAX_REPORTS]


def mail_body(notices: Sequence[NoticeRecord], zone: tzinfo, outputs: Mapping[str, Sequence[Excerpt]]) -> str:
    lines = _listing(notices, zone, _MAX_LINES_IN_MAIL)
    for notice in reported(notices):
        lines += ["", one_line(f"Job {notice.subject} of {notice.user}")]
        lines += [f"  {label + ':':<13}{one_line(value)}" for label, value in notice.details]
        for excerpt in outputs.get(notice.output_of or "", ()):
            lines += ["", one_line(excerpt.heading), *(f"  | {line}" for line in excerpt.lines)]
        more = [f"rmgr why {notice.subject}"] + [f"rmgr logs {notice.output_of}"] * bool(notice.output_of)
        lines += ["", f"For more: {', '.join(more)}"]
    return "\n".join(lines) + "\n"


def chat_body(notices: Sequence[NoticeRecord], zone: tzinfo) -> str:
    return "\n".join(_listing(notices, zone, len(notices), _MAX_CHAT_CHARS))
