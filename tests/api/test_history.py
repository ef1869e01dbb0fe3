import math

import pytest

from rmgr.client import Client
from rmgr.master.loadhistory import BUDGET_BYTES, MAX_CHANGES, WINDOW_SECONDS, Series, Span, step_for
from rmgr.model.errors import Refusal
from rmgr.model.reasons import Reason
from tests.e2e.lab import Probe, eventually


@pytest.mark.parametrize(
    ("hosts", "indices"), [(5, 18), (1000, 18), (10_000, 18), (10_000, 100), (100_000, 18)]
)
def test_two_hours_of_samples_stay_within_the_budget(hosts, indices):
    names, step = tuple(map(str, range(indices))), step_for(hosts, indices)
    series = Series(names)
    for mono in range(0, 2 * WINDOW_SECONDS, step):
        series.add(mono, names, {"1": mono}, step)
    assert series.times[-1] - series.times[0] == WINDOW_SECONDS - step
    assert list(series.column("1")) == list(series.times)
    assert hosts * (len(series.times.tobytes()) + len(series.values.tobytes())) <= BUDGET_BYTES


def test_a_series_is_thinned_when_the_cluster_grows_and_follows_a_change_of_indices():
    series = Series(("a", "b"))
    for mono in range(0, WINDOW_SECONDS, 5):
        series.add(mono, ("a", "b"), {"a": -1, "b": mono}, 5)
    series.add(WINDOW_SECONDS, ("b", "c"), {"b": WINDOW_SECONDS, "c": 1e300}, 60)
    assert 30 < len(series.times) <= 62 and series.times[0] < 120
    assert list(series.column("b")) == list(series.times)
    assert not any(map(math.isfinite, [*series.column("a"), *series.column("c")]))


def test_a_span_keeps_its_latest_changes_of_reason_and_counts_the_rest():
    reasons = [(Reason("host_lock", by=str(number)),) for number in range(MAX_CHANGES + 4)]
    span = Span("1", ("a",), reasons[0], 0.0)
    for mono, why in enumerate(reasons):
        for same in (why, why, ()):
            span.follow(mono, same)
    assert (span.reasons, span.changes_left_out) == (reasons[0], 3)
    assert span.changes == tuple(enumerate(reasons))[4:]


def test_history_has_load_thresholds_and_suspensions(lab):
    heat = Probe(lab)
    lab.start(heat.toml + "[queues.normal]\nstop = { heat = 85 }\n[hosts.a]\nsched = { heat = 60 }")
    heat.set(40.1)
    job = lab.submit("sleep 300")
    lab.until(job, "running")
    with Client(directory=str(lab.master.directory)) as client:
        eventually(lambda: 40.1 in client.history("a").load["heat"][:-1])
        heat.set(91)
        lab.until(job, "suspended")
        heat.set(50)
        lab.until(job, "running")
        client.lock("a", reason="demo")
        history = client.history("a", ["heat"])
        assert list(history.load) == ["heat"] and history.load["heat"][-1] == 50
        assert history.step == 5 and len(history.times) == len(history.load["heat"])
        assert [(t.kind, t.value, t.queue) for t in history.thresholds] == [
            ("sched", 60, None),
            ("stop", 85, "normal"),
        ]
        by_load, by_lock = history.suspensions
        assert (by_load.job, by_load.reasons[0].value, by_lock.reasons[0].code) == (job, 91, "host_lock")
        assert by_load.since <= by_load.until <= by_lock.since and by_lock.until is None
        client.suspend(job)
        (change,) = eventually(lambda: client.history("a").suspensions[1].changes)
        assert [reason.code for reason in change.reasons] == ["user", "host_lock"]

        lab.master.stop()
        lab.master.start()
        (ongoing,) = eventually(lambda: client.history("a").suspensions)
        assert ongoing.until is None and abs(ongoing.since - by_lock.since).total_seconds() < 40
        assert history.complete_since < by_load.since < change.at < client.history("a").complete_since
        lab.until_host("a", "locked")
        client.kill(job, wait=30)
        assert client.history("a").suspensions[0].until
        with pytest.raises(Refusal, match="not an index"):
            client.history("a", "hat")
