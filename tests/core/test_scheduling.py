import pytest
from msgspec.structs import replace

from rmgr.core.ops import actions
from rmgr.core.ops.urgent import start_urgent
from rmgr.core.scheduler import place
from rmgr.core.scheduler.explain import brief_reason
from rmgr.model.features import FEATURES
from rmgr.model.reasons import word
from tests.core.harness import ADA, ADMIN, BOB, G, Lab, refused, toml

TIERS = {"normal": {}, "mid": {"priority": 5}, "high": {"priority": 9, "preempts": ["normal"]}}


def run_one_by_one(lab, seconds=0):
    lab.open()
    while running := list(lab.host("a").jobs):
        lab.skip(seconds)
        lab.finish(*running)
    return lab.agents["a"].spawned


def test_queue_priority_then_job_priority_then_age():
    lab = Lab(toml(queues=TIERS), cpus=1)
    lab.close()
    old, new, keen, mid = lab.submit(), lab.submit(time=5), lab.submit(priority=1), lab.submit(queue="mid")
    assert run_one_by_one(lab) == [mid, keen, old, new]


@pytest.mark.parametrize(
    ("cluster", "order"),
    [({}, "abababab"), ({"shares": {"bob": 3}}, "abbbabaa"), ({"fair_share": False}, "aaaabbbb")],
)
def test_fair_share_comes_before_job_priority(cluster, order):
    lab = Lab(toml(cluster), cpus=1)
    lab.close()
    lab.submit_many(4, ADA, priority=9)
    lab.submit_many(4, BOB)
    assert "".join(lab.record(job).user[0] for job in run_one_by_one(lab, 100)) == order


def test_one_pass_shares_the_free_slots():
    lab = Lab()
    lab.close()
    jobs = lab.submit_many(4, ADA) + lab.submit_many(4, BOB)
    lab.open()
    assert lab.states(*jobs) == "running running pending pending running running pending pending"


def test_usage_survives_a_restart_and_decays():
    lab = Lab(toml({"fair_share_half_life": "1h"}))
    job = lab.submit()
    lab.skip(100)
    lab.finish(job)
    used = lab.state.share("ada").claim()
    lab.restart(down_for=3600)
    assert used == pytest.approx(100, rel=0.02) and lab.state.share("ada").claim() == pytest.approx(used / 2)


def test_jobs_go_to_the_least_loaded_host_and_a_burst_is_spread():
    lab = Lab(hosts="a b c", cpus=8)
    lab.load("a", r15s=0.9, r1m=0.9)
    lab.submit_many(8)
    assert [host.slots_used for host in lab.state.hosts] == [0, 4, 4]


def test_a_host_is_busy_from_max_load_until_it_is_under_ideal_load():
    lab = Lab(toml(hosts={"a": {"ideal_load": 2, "max_load": 3}}))
    seen = []
    for load in (2.5, 3, 2, 1.9, 2.5):
        lab.load(r1m=load / 4)
        seen.append(lab.status("a"))
    assert seen == ["ok", "busy", "busy", "ok", "ok"]


def test_a_job_just_dispatched_counts_toward_max_load_until_it_fades():
    lab = Lab(toml(hosts={"a": {"max_load": 2}}))
    lab.close()
    jobs = lab.submit_many(3)
    lab.open()
    assert (lab.states(*jobs), lab.why(jobs[2]).code) == ("running running pending", "host_projected")
    lab.tick()
    assert lab.states(jobs[2]) == "running"
    # No vector comes between this refusal and the fading of its cause.
    fourth = lab.submit()
    lab.tick(60, step=60)
    assert lab.states(fourth) == "running"


def test_load_balance_places_by_projected_load_up_to_the_cpu_count():
    lab = Lab(toml(hosts={"*": {"slots": 99}}, queues={"normal": {"load_balance": True}}), "a b")
    lab.load("a", r1m=0.5)
    jobs = lab.submit_many(7)
    assert ([host.slots_used for host in lab.state.hosts], lab.why(jobs[6]).code) == (
        [2, 4],
        "host_projected",
    )
    lab.load("a", r1m=0)
    assert lab.where(jobs[6]) == {"a": 1}


def test_backfill_takes_only_what_cannot_delay_the_reservation():
    lab = Lab(cpus=8)
    first, wide = lab.submit(slots=4, time=100), lab.submit(slots=7)
    spare, too_long, short = lab.submit(), lab.submit(time=101), lab.submit(time=100)
    assert lab.states(wide, spare, too_long, short) == "pending running pending running"
    assert (lab.why(too_long).code, lab.why(too_long).by) == ("reserved", wide)
    assert lab.explain(wide).expected_start == lab.mono + 100
    lab.tick(100, step=100)
    assert lab.states(first, wide) == "failed running"


def test_without_backfill_nothing_passes_a_blocked_job_on_its_hosts():
    lab = Lab(toml({"backfill": False}))
    lab.submit(time=100)
    lab.submit(slots=4)
    short = lab.submit(time=1)
    assert lab.why(short).code == "behind"
    lab.join("small", cpus=1)
    assert lab.where(short) == {"small": 1}


@pytest.mark.parametrize("time", [11, None])
@pytest.mark.parametrize("hosts", ["a", "a b"])
def test_a_wide_job_starts_once_the_jobs_running_at_its_arrival_have_ended(time, hosts):
    lab = Lab(hosts=hosts, cpus=8 // len(hosts.split()))
    running = lab.submit_many(8, time=time)
    wide = lab.submit(slots=8, pe="mpi")
    for job in running:
        lab.submit(time=time)
        lab.tick()
        lab.finish(job)
    assert lab.states(wide) == "running"


def test_a_job_that_needs_many_licences_does_not_starve():
    lab = Lab(toml(resources={"matlab": {"count": 2}}))
    first, greedy, later = (lab.submit(use={"matlab": count}) for count in (1, 2, 1))
    lab.finish(first)
    assert lab.states(greedy, later) == "running pending"


def test_a_reservation_does_not_count_on_a_suspended_job():
    lab = Lab()
    stopped = lab.submit(time=10)
    lab.act(actions.suspend, stopped)
    wide, small = lab.submit(slots=4), lab.submit()
    assert (lab.states(small), lab.explain(wide).expected_start) == ("running", None)
    lab.act(actions.resume, stopped)
    assert lab.why(lab.submit()).code == "reserved"


def test_a_reservation_does_not_count_on_an_unknown_job():
    lab = Lab(hosts="a b")
    lab.submit(pe="mpi", slots=2, slots_per_host=1, time=100)
    lab.lose("b")
    lab.submit(slots=4)
    assert lab.states(lab.submit()) == "running"
    lab.close("b")
    lab.connect("b")
    assert lab.why(lab.submit()).code == "reserved"


def test_no_expected_start_lies_in_the_past():
    lab = Lab()
    lab.agents["a"].slow = True
    lab.submit(time=10)
    wide = lab.submit(slots=4)
    lab.tick(60, step=60)
    assert lab.explain(wide).expected_start == lab.mono


def test_blocked_jobs_hide_no_runnable_one_and_cost_one_look(monkeypatch):
    lab = Lab(hosts="a b")
    lab.lock("a")
    lab.submit_many(5000, hosts=["a"])
    looked, obstacle = [], place.obstacle
    monkeypatch.setattr(place, "obstacle", lambda *args: looked.append(args) or obstacle(*args))
    assert (lab.where(lab.submit()), len(looked)) == ({"b": 1}, 1)


def test_a_pass_is_bounded_and_the_next_carries_on():
    lab = Lab(cpus=500)
    lab.enqueue(array="1-500")
    lab.store.commit(effects := lab.cluster.settle(lab.now))
    assert sum(map(len, effects.messages.values())) == 100 and lab.cluster.has_work()
    lab.connect("a")
    assert len(lab.agents["a"].spawned) == 500


def test_why_counts_the_hosts_that_fail_each_test_and_names_the_nearest_miss():
    lab = Lab(toml(queues={"normal": {"sched": {"ut": 0.5}}}), "a b c")
    lab.load("a", ut=0.9)
    lab.load("b", ut=0.6)
    lab.lock("c")
    job = lab.submit()
    tests = lab.explain(job).host_tests
    assert [(test.code, test.hosts, test.nearest.host) for test in tests] == [
        ("host_load", 2, "b"),
        ("host_lock", 1, "c"),
    ]
    assert brief_reason(lab.state, lab.state.line.class_of[lab.job(job)]) == tests[0].nearest
    empty = Lab(hosts="")
    assert empty.why(empty.submit()).code == "no_hosts"


def test_preemption_suspends_just_enough_and_resumes_them_first():
    lab = Lab(toml(queues=TIERS))
    low = lab.submit_many(5)
    high = lab.submit(queue="high", slots=2)
    assert lab.states(*low, high) == "running running suspended suspended pending running"
    assert [(reason.code, reason.by) for reason in lab.record(low[3]).reasons] == [("preempted", high)]
    mid = lab.submit(queue="mid")
    lab.restart()
    lab.finish(low[0])
    assert lab.states(*low[1:], mid) == "running running suspended pending pending"
    lab.finish(high)
    assert lab.states(*low[1:], mid) == "running running running pending running"


def test_a_wide_victim_spares_the_narrow_ones():
    lab = Lab(toml(queues=TIERS))
    wide, narrow = lab.submit(slots=3), lab.submit()
    lab.submit(queue="high", slots=3)
    assert (lab.states(wide, narrow), lab.told("job.suspended")) == ("suspended running", [wide])


def test_preemption_lends_no_memory_and_only_from_the_named_queues():
    lab = Lab(toml(queues=TIERS), cpus=2, mem=4 * G)
    jobs = [lab.submit(mem=3 * G), lab.submit(queue="mid")]
    jobs += [lab.submit(queue="high", mem=2 * G), lab.submit(queue="high", slots=2)]
    assert lab.states(*jobs) == "running running pending pending"


def test_a_queue_that_balances_load_preempts_only_where_that_makes_room():
    lab = Lab(
        toml(hosts={"a": {"slots": 2}}, queues={**TIERS, "high": {**TIERS["high"], "load_balance": True}})
    )
    low = lab.submit(slots=2)
    lab.tick(3600, step=3600)
    lab.load(r1m=1.5)
    high = lab.submit(queue="high")
    assert lab.states(low, high) == "running pending"
    lab.load(r1m=1.25)
    assert lab.states(low, high) == "suspended running"


def test_lent_cpus_stay_with_an_older_borrower_across_a_restart():
    lab = Lab(toml(queues={name: {**queue, "bind": True} for name, queue in TIERS.items()}))
    high, low = lab.submit(queue="high", slots=2, hold=True), lab.submit(slots=4)
    lab.act(actions.release, high)
    lab.restart()
    assert (lab.states(low), lab.host("a").cpus_used) == ("suspended", {0, 1})


def test_an_urgent_start_passes_everything_and_is_never_stopped():
    queue = {"paused": True, "max_running": 0, "stop": {"ls": 1}, "run_window": "Sun"}
    lab = Lab(toml(queues={"normal": queue}))
    lab.lock(hard=True)
    lab.load(ls=1)
    job = lab.submit(hold=True, rerunnable=True)
    lab.act(start_urgent, job, by=ADMIN)
    lab.restart()
    lab.lock(evict=True)
    lab.tick(20)
    assert (lab.states(job), lab.starts(job)) == ("running", 1)
    lab.act(actions.suspend, job)
    assert lab.reasons(job) == ["user"]


def test_an_urgent_start_borrows_slots_and_overbooks_nothing():
    lab = Lab(toml(resources={"matlab": {"count": 1}}), cpus=1, mem=G)
    first = lab.submit(mem=G, use={"matlab": 1})
    for request in ({"mem": 1}, {"use": {"matlab": 1}}):
        with refused("conflict"):
            lab.act(start_urgent, lab.submit(**request), by=ADMIN)
    urgent = lab.submit()
    lab.act(start_urgent, urgent, by=ADMIN)
    assert lab.states(first, urgent) == "suspended running"
    with refused("conflict"):
        lab.act(start_urgent, lab.submit(), by=ADMIN)
    lab.finish(urgent)
    lab.lock()
    lab.act(start_urgent, first, by=ADMIN)
    assert lab.states(first) == "running"


@pytest.mark.parametrize(("ut_other", "state"), [(0, "pending"), (0.5, "running")])
def test_a_balancing_queue_reserves_against_fading_load_but_not_against_other_peoples(ut_other, state):
    lab = Lab(toml(queues={"normal": {"load_balance": True}}))
    lab.load(r1m=0.5, ut_other=ut_other)
    assert lab.states(lab.submit(slots=3), *lab.submit_many(2)) == f"pending running {state}"


@pytest.mark.parametrize(
    "asked", [{"ulimits": {"stack": None}}, {"group": "lab"}, {"env_base64": [b"A=\xff"]}]
)
def test_an_agent_gets_no_job_that_needs_what_it_lacks(asked):
    lab = Lab(features=())
    job, plain = lab.submit(**asked), lab.submit(ulimits={"nofile": 4096})
    assert lab.states(job, plain) == "pending running"
    assert "the agent on a is too old to " in word(lab.why(job))
    lab.agents["a"].machine = replace(lab.agents["a"].machine, features=tuple(FEATURES))
    lab.connect("a")
    assert lab.states(job) == "running"
