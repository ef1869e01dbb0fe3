import pytest

from rmgr.core.ops import actions, liveness, membership
from rmgr.model.reasons import Reason
from rmgr.model.records import Result
from rmgr.wire.messages import AskLoad, Ping, Vector
from tests.core.harness import ADMIN, Lab, refused

ORPHANS = '[queues.normal]\norphan_after = "60s"'


def test_a_silent_host_is_asked_and_then_unavail():
    lab = Lab()
    job, agent = lab.submit(), lab.agents["a"]
    agent.silent = agent.hung = True
    lab.tick(5)
    assert not agent.got(AskLoad)
    lab.tick(2)
    assert (len(agent.got(AskLoad)), lab.status("a")) == (2, "ok")
    lab.tick()
    host = lab.host("a")
    assert (lab.status("a"), host.controlled.load, lab.states(job), host.slots_used) == (
        "unavail",
        {},
        "unknown",
        1,
    )
    # Its facts come with a new link.
    assert agent.link is None
    lab.connect("a")
    assert (lab.status("a"), lab.states(job), lab.starts(job)) == ("ok", "running", 1)


def test_a_host_that_answers_over_tcp_stays_ok_and_is_pinged():
    lab = Lab()
    lab.agents["a"].silent = True
    lab.tick(30)
    assert not lab.told("host.unavail") and len(lab.agents["a"].got(Ping)) == 6


def test_a_late_vector_is_ignored_and_a_non_finite_value_is_unknown():
    lab = Lab()
    lab.load(ut=0.5, pg=float("nan"))
    lab.do(liveness.take_vector, lab.host("a"), Vector(1, 0.0, {"ut": 0.9}))
    assert lab.host("a").controlled.load == {"r1m": 0, "ut": 0.5}


def test_vectors_without_a_link_make_a_host_unreach():
    lab = Lab()
    lab.tick(5)
    job = lab.submit()
    lab.cut("a", silent=False)
    lab.tick(4)
    assert (lab.status("a"), lab.states(job)) == ("ok", "running")
    lab.tick()
    assert (lab.status("a"), lab.states(job)) == ("unreach", "unknown")
    assert lab.why(lab.submit()).code == "host_unreach"


def test_an_agent_that_says_it_is_cut_off_loses_its_link():
    lab = Lab()
    lab.agents["a"].vector_fields = {"cut_off": True}
    lab.tick()
    assert lab.host("a").link is None


def test_a_stall_of_the_master_is_blamed_on_no_live_host():
    lab = Lab(hosts="a b")
    job = lab.submit(hosts=["a"], rerunnable=True)
    lab.agents["b"].silent = lab.agents["b"].hung = True
    lab.skip(24)
    for late in range(24, 1, -1):
        lab.do(liveness.run_round, late)
    lab.tick(7)
    assert not lab.told("host.unavail")
    lab.tick()
    assert (lab.told("host.unavail"), lab.states(job), lab.starts(job)) == (["b"], "running", 1)


def test_no_host_is_judged_while_others_reconnect():
    lab = Lab(hosts="a b c d e f g dead")
    lab.restart(reconnect=False)
    for agent in lab.agents.values():
        agent.silent = True
    for name in "abcdefg":
        lab.tick(2)
        lab.connect(name)
    assert not lab.told("host.unavail")
    lab.tick(11)
    assert lab.told("host.unavail") == ["dead"]


def test_patience_has_a_bound():
    lab = Lab(hosts="flapping dead")
    lab.cut("dead")
    lab.restart()
    for _ in range(66):
        lab.tick(2)
        lab.connect("flapping")
    assert lab.status("dead") == "unavail"


@pytest.mark.parametrize("step", [3600, -3600])
def test_a_step_of_the_wall_clock_changes_nothing(step):
    lab = Lab()
    job = lab.submit(time=600)
    lab.lock(seconds=100)
    lab.wall += step
    lab.tick(50)
    lab.restart()
    lab.tick(49)
    assert (lab.status("a"), lab.states(job)) == ("locked", "suspended")
    lab.tick()
    assert (lab.status("a"), lab.states(job)) == ("ok", "running")
    lab.finish(job)
    assert lab.record(job).ended_at >= lab.record(job).started_at


def test_a_new_link_changes_no_jobs_state():
    lab = Lab(hosts="a b", cpus=2)
    jobs = [lab.submit(pe="mpi", slots=3), lab.submit(), lab.submit()]
    lab.act(actions.suspend, jobs[0])
    lab.events.clear()
    for name in "ab":
        lab.cut(name)
        lab.connect(name)
    assert (lab.states(*jobs), lab.events) == ("suspended running pending", [])


def test_unreachable_is_not_dead():
    lab = Lab(hosts="a b")
    ends, killed, rerunnable, suspended = (lab.submit(hosts=["a"], rerunnable=True) for _ in range(4))
    lab.lose("a")
    lab.finish(ends, code=3)
    lab.act(actions.kill, killed)
    lab.act(actions.suspend, suspended)
    lab.tick(600, step=60)
    lab.restart()
    assert lab.states(ends, killed, rerunnable, suspended) == "unknown unknown unknown unknown"
    lab.connect("a")
    assert lab.states(ends, killed, rerunnable, suspended) == "failed cancelled running suspended"
    assert (lab.record(ends).result.exit_code, lab.starts(rerunnable)) == (3, 1)
    assert lab.record(ends).ended_at == lab.wall - 600


@pytest.mark.parametrize("how", ["reboot", "remove"])
def test_a_reboot_or_a_removal_ends_the_hosts_jobs(how):
    lab = Lab()
    once, again = lab.submit(), lab.submit(rerunnable=True)
    lab.lose("a")
    lab.join("b")
    if how == "reboot":
        lab.reboot("a")
    else:
        lab.do(membership.remove, ADMIN, [lab.host("a")])
    assert (lab.outcome(once), lab.record(once).result.exit_code) == (("failed", "host_lost"), None)
    assert (lab.states(again), lab.record(again).attempt) == ("running", 2)


def test_a_connected_host_with_jobs_is_not_removed():
    lab = Lab()
    lab.submit()
    with refused("conflict", "has jobs"):
        lab.do(membership.remove, ADMIN, [lab.host("a")])


@pytest.mark.parametrize("delivered", [False, True])
def test_a_dispatch_across_a_broken_link_runs_once(delivered):
    lab = Lab()
    agent = lab.agents["a"]
    agent.slow = True
    job = lab.submit()
    assert lab.states(job) == "pending"
    agent.slow, agent.link = False, None
    if delivered:
        agent.speak()
    lab.connect("a")
    lab.finish(job)
    assert (lab.starts(job), lab.states(job), lab.host("a").slots_used) == (1, "done", 0)


def test_an_unconfirmed_start_is_not_repeated_after_a_reboot():
    lab = Lab()
    lab.agents["a"].slow = True
    job = lab.submit()
    lab.reboot("a")
    assert lab.outcome(job) == ("failed", "host_lost")


@pytest.mark.parametrize("restart", [False, True])
def test_an_orphan_is_requeued_only_after_its_lease_and_a_margin(restart):
    lab = Lab(ORPHANS)
    once, again = lab.submit(), lab.submit(rerunnable=True)
    assert [lab.agents["a"].attempt(id).start.orphan_after for id in (once, again)] == [None, 60]
    lab.lose("a")
    lab.join("b")
    if restart:
        lab.restart()
    lab.tick(64)
    assert lab.states(once, again) == "unknown unknown"
    lab.tick()
    assert (lab.states(once, again), lab.where(again)) == ("unknown running", {"b": 1})
    lab.agents["a"].end(again, result=Result(Reason("orphaned")))
    lab.connect("a")
    assert (lab.states(once, again), lab.where(again)) == ("running running", {"b": 1})


def test_a_host_that_returns_in_time_keeps_its_job():
    lab = Lab(ORPHANS)
    job = lab.submit(rerunnable=True)
    lab.lose("a")
    lab.tick(30)
    lab.connect("a")
    lab.tick(60)
    assert (lab.states(job), lab.record(job).attempt) == ("running", 1)


def test_a_superseded_attempt_is_ordered_gone_and_an_unknown_one_is_left():
    lab = Lab(ORPHANS)
    job = lab.submit(rerunnable=True)
    lab.lose("a")
    lab.join("b")
    lab.tick(70)
    lab.connect("a")
    assert not lab.agents["a"].attempts and lab.states(job) == "running"
    lab.store.jobs.clear()
    lab.restart()
    assert lab.agents["b"].attempt(job).report.stage == "running" and "not in the store" in lab.warnings[0]


def test_an_agent_speaks_only_for_its_own_jobs():
    lab = Lab(hosts="a b")
    job = lab.submit(hosts=["a"])
    lab.agents["b"].attempts = dict(lab.agents["a"].attempts)
    lab.agents["b"].end(job)
    lab.settle()
    assert lab.states(job) == "running"


def test_one_bad_record_does_not_stop_the_master():
    lab = Lab()
    lab.close()
    bad, good = lab.submit(script="true"), lab.submit()
    lab.store.blobs.clear()
    lab.restart()
    lab.open()
    assert lab.states(good) == "running" and f"job {bad} is passed over" in lab.warnings[0]


SHARED = """
[indices.seats]
command = "count-seats"
hosts = "a,b"
shared = true
[queues.normal]
stop = { seats = 10 }
"""


def test_a_shared_index_has_one_value_and_one_reporter():
    lab = Lab(SHARED, hosts="a b c")
    job = lab.submit(hosts=["c"])
    lab.load("c", seats=99)
    assert "seats" not in lab.host("c").controlled.load
    lab.load("a", seats=1)
    lab.load("b", seats=2)
    assert [host.controlled.load["seats"] for host in lab.state.hosts] == [1, 1, 1]
    lab.load("a", seats=10)
    assert lab.reasons(job) == ["seats"]
    lab.agents["b"].load = {"r1m": 0}
    lab.lose("a")
    assert "seats" not in lab.host("c").controlled.load and lab.states(job) == "suspended"
    lab.load("b", seats=2)
    lab.tick()
    assert (lab.host("c").controlled.load["seats"], lab.states(job)) == (2, "running")


def test_a_shared_value_reaches_where_at_once():
    lab = Lab(SHARED.partition("[queues")[0], hosts="a c")
    job = lab.submit(hosts=["c"], where="seats > 0")
    lab.tick()
    lab.load("a", seats=1)
    assert lab.states(job) == "running"
