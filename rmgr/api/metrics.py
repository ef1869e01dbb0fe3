"""Metrics for Prometheus. No label holds a host, a job or a user, so their number does not grow with the cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from aiohttp import web
from prometheus_client import PROCESS_COLLECTOR, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from rmgr import __version__
from rmgr.api.call import Call
from rmgr.api.notices import NOTIFIER, sender_for
from rmgr.api.queues import LIVE_STATES
from rmgr.api.routing import Routes
from rmgr.api.watch import WATCH
from rmgr.core.state.facts import State
from rmgr.core.state.hosts import Host
from rmgr.master import timings

routes = Routes()
# Counters that start at zero, because Prometheus sees no increase in a series' first sample.
_EXPECTED_DROPS = [f"datagram_{cause}" for cause in ("malformed", "oversized", "replayed", "unsigned")]
_EXPECTED_EVENTS = [
    *(f"job.{kind}" for kind in ("submitted", "running", "suspended", "done", "failed", "cancelled")),
    "host.unavail",
]
_HOST_SUMS: dict[str, tuple[str, Callable[[Host], int]]] = {
    "hosts_with_stale_probes": ("Hosts with a silent probe.", lambda host: bool(host.stale)),
    "slots": ("Slots of the hosts in reach.", lambda host: host.slots_total),
    "slots_used": ("Slots that jobs hold there.", lambda host: host.slots_used),
    "memory_bytes": ("Memory of the hosts in reach.", lambda host: host.mem_total),
    "memory_used_bytes": ("Memory that jobs have booked there.", lambda host: host.mem_used),
    "gpus": ("GPUs of the hosts in reach.", lambda host: len(host.gpus)),
    "gpus_used": ("GPUs that jobs hold there.", lambda host: len(host.gpus_used)),
}


def _family(name: str, text: str, labels: str, values: Mapping[Any, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"rmgr_{name}", text, labels=labels.split())
    for key, value in values.items():
        family.add_metric([str(label) for label in (key if isinstance(key, tuple) else (key,))], value)
    return family


def _gauge(name: str, text: str, value: float) -> Metric:
    return _family(name, text, "", {(): value})


async def _of_hosts(call: Call) -> list[Metric]:
    sums: Counter[str] = Counter()
    async for some in call.in_turns(call.state.hosts.in_order()):
        hosts = [host for host in some if host.in_reach]
        sums.update({name: sum(map(amount, hosts)) for name, (_, amount) in _HOST_SUMS.items()})
    return [
        _family("hosts", "Hosts by status.", "status", await call.statuses()),
        *(_gauge(name, text, sums[name]) for name, (text, _) in _HOST_SUMS.items()),
    ]


def _of_queues(state: State) -> Iterator[Metric]:
    queues, resources = state.queues, state.compiled.config.resources
    jobs = {(name, kind): queues[name].counts[kind] for name, kind in product(queues, LIVE_STATES)}
    yield _family("jobs", "Unfinished jobs; each element of an array counts.", "queue state", jobs)
    for name, text, values in (
        ("queue_enabled", "1 if the queue accepts jobs.", {n: q.enabled for n, q in queues.items()}),
        (
            "queue_open",
            "1 if its windows are open.",
            {n: q.is_open(state.compiled.book, state.now.wall) for n, q in queues.items()},
        ),
        ("queue_paused", "1 if the queue is paused.", {n: q.paused for n, q in queues.items()}),
        (
            "queue_slots_used",
            "Slots that the queue's jobs hold.",
            {n: state.pools["slots", "queue", n] for n in queues},
        ),
    ):
        yield _family(name, text, "queue", values)
    counts = {name: resource.count for name, resource in resources.items()}
    yield _family("resources", "How many the cluster has of a counted resource.", "resource", counts)
    used = {name: state.pools["resource", name] for name in resources}
    yield _family("resources_used", "How many of it jobs hold.", "resource", used)


def _of_master(call: Call) -> Iterator[Metric]:
    watch = call.request.app[WATCH]
    yield _family("build_info", "The master's version.", "version", {__version__: 1})
    yield _gauge("epoch", "Rises whenever a master loads its state from the store.", call.state.epoch)
    drops = dict.fromkeys(_EXPECTED_DROPS, 0) | call.master.dropped
    by_cause = {tuple(name.split("_", 1)): count for name, count in drops.items()}
    yield _family("dropped_total", "Datagrams, frames and connections dropped.", "kind cause", by_cause)
    yield _family(
        "events_total", "Events by type.", "type", dict.fromkeys(_EXPECTED_EVENTS, 0) | watch.events
    )
    yield _family("http_requests_total", "Requests answered.", "method route status", watch.requests)
    for histogram in (timings.COMMITS, timings.LOOP_LAG):
        for family in histogram.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
    yield from PROCESS_COLLECTOR.collect()


def _of_notices(call: Call) -> Iterator[Metric]:
    outbox, progress = call.state.outbox, sender_for(call).progress
    yield _gauge("notices_waiting", "Notices yet to be sent.", sum(each.count() for each in outbox.values()))
    failing = sum(bool(progress[key].error) for key in outbox if key in progress)
    yield _gauge("notice_destinations_failing", "Destinations with notices whose last try failed.", failing)
    totals = call.request.app[NOTIFIER].totals
    yield _family("notices_total", "Notices that were sent, or dropped.", "result", totals)


class _Scrape(CollectorRegistry):
    def __init__(self, metrics: list[Metric]) -> None:
        super().__init__()
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


@routes.add("GET", "/metrics", public=True, media="text/plain")
async def metrics(call: Call) -> web.Response:
    """Metrics, in Prometheus's text format."""
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    scrape = _Scrape([*await _of_hosts(call), *_of_queues(call.state), *_of_notices(call), *_of_master(call)])
    return web.Response(body=generate_latest(scrape), headers=headers)
