"""The route for a host's last hour."""

from __future__ import annotations

import math
from datetime import datetime
from typing import Annotated

from msgspec import Meta

from rmgr.api.call import Call, Query, comma_list
from rmgr.api.jobviews import reason_view
from rmgr.api.routing import Routes
from rmgr.api.watch import WATCH
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.master.loadhistory import WINDOW_SECONDS, Series, Span
from rmgr.model import views
from rmgr.model.clock import Now, instant

routes = Routes()
_MAX_SPANS_SHOWN = 1000


class HistoryQuery(Query):
    indices: Annotated[str | None, Meta(description="Only these indices, separated by commas.")] = None


def _rounded(value: float) -> float | None:
    """To the digits that a sample keeps."""
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _at(now: Now, mono: float) -> datetime:
    return instant(round(now.to_wall(mono), 3))


def _suspension(now: Now, span: Span) -> views.Suspension:
    return views.Suspension(
        job=span.job,
        since=_at(now, span.since),
        until=None if span.until is None else _at(now, span.until),
        reasons=[*map(reason_view, span.reasons)],
        changes=[
            views.ChangeOfReasons(_at(now, mono), [*map(reason_view, why)]) for mono, why in span.changes
        ],
        changes_left_out=span.changes_left_out,
        began_earlier=span.began_earlier,
    )


def _thresholds(state: State, host: Host) -> list[views.Threshold]:
    queues = [
        (name, queue) for name, queue in state.compiled.config.queues.items() if name in host.profile.queues
    ]
    own = host.profile.settings
    return [
        views.Threshold(index, "stop" if stops else "sched", value, queue)
        for queue, sched, stop in [(None, own.sched, own.stop), *((n, q.sched, q.stop) for n, q in queues)]
        for stops, table in ((False, sched), (True, stop))
        for index, value in table.items()
    ]


@routes.add("GET", "/v1/hosts/{name}/history", public=True, dashboard=True)
async def host_history(call: Call, name: str, query: HistoryQuery) -> views.HostHistory:
    """A host's last hour: its load, its thresholds, and when its jobs were suspended.

    Samples are `step` seconds apart, and the last is the load now. A master that starts has no history.
    """
    state, history = call.state, call.request.app[WATCH].history
    host, now, known = state.hosts.find(name), state.now, list(state.compiled.book.indices)
    indices = comma_list(query.indices, known, "an index") or known
    series = history.series.get(host.name) or Series(())
    spans, is_short = history.spans(host.name, now.mono), history.complete_since > now.mono - WINDOW_SECONDS
    return views.HostHistory(
        name=host.name,
        step=history.step,
        times=[_at(now, mono) for mono in (*series.times, now.mono)],
        load={
            index: [*map(_rounded, series.column(index)), _rounded(host.controlled.load.get(index, math.nan))]
            for index in indices
        },
        thresholds=[threshold for threshold in _thresholds(state, host) if threshold.index in indices],
        suspensions=[_suspension(now, span) for span in spans[-_MAX_SPANS_SHOWN:]],
        suspensions_left_out=max(len(spans) - _MAX_SPANS_SHOWN, 0),
        complete_since=_at(now, history.complete_since) if is_short else None,
    )
