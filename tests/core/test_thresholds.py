"""When load stops and resumes jobs."""

import pytest

from rmgr.core.ops import actions
from rmgr.model.reasons import Reason
from rmgr.policy.jobcontrol import what_must_happen, why_not_stopped
from tests.core.harness import G, Lab, toml

HEAT = {"heat": {"command": "sensor"}}


def lab_with(jobs=1, hosts="a", **queue):
    lab = Lab(toml(indices=HEAT, queues={"normal": queue}), hosts)
    return lab, *lab.submit_many(jobs)


@pytest.mark.parametrize(
    ("index", "threshold", "near", "at"),
    [("it", "30s", 31, 30), ("ls", 1, 0, 1), ("ut_other", 0.3, 0.29, 0.3), ("gpu_other", 0.1, 0, 0.1)],
)
def test_signs_of_people_stop_and_resume_all_at_once(index, threshold, near, at):
    lab, *jobs = lab_with(3, stop={index: threshold})
    lab.load(**{index: near})
    assert lab.states(*jobs) == "running running running"
    lab.load(**{index: at})
    assert lab.states(*jobs) == "suspended suspended suspended"
    reason = lab.record(jobs[0]).reasons[0]
    assert (reason.code, reason.host, reason.index, reason.value, reason.threshold) == (
        "load",
        "a",
        index,
        at,
        at,
    )
    lab.load(**{index: near})
    assert lab.states(*jobs) == "running running running"


@pytest.mark.parametrize("rule", [{"stop": {"heat": 80}}, {"stop_when": "heat >= 80"}])
def test_other_stops_are_paced_lowest_priority_and_newest_first(rule):
    lab = Lab(toml(indices=HEAT, queues={"normal": rule, "high": {"priority": 5, **rule}}))
    jobs = [lab.submit(), lab.submit(), lab.submit(queue="high")]
    lab.load(heat=90)
    lab.tick(9)
    assert lab.states(*jobs) == "running suspended running"
    lab.tick()
    assert lab.states(*jobs) == "suspended suspended running"
    lab.tick(10)
    assert lab.states(*jobs) == "suspended suspended suspended"
    lab.load(heat=10)
    lab.tick(9)
    assert lab.states(*jobs) == "suspended suspended running"
    lab.tick()
    assert lab.states(*jobs) == "running suspended running"
    lab.tick(10)
    assert lab.states(*jobs) == "running running running"


def test_the_next_paced_stop_needs_fresh_load():
    lab, *jobs = lab_with(3, stop={"heat": 80})
    lab.load(heat=90)
    lab.skip(60)
    lab.act(actions.resume, jobs[0])
    assert lab.states(*jobs) == "running running suspended"


def test_every_match_adds_its_reason_in_order():
    lab, job = lab_with(stop={"heat": 80, "mem": "1G", "ut": 0.9, "it": "1m"}, stop_when="heat > 0")
    lab.load(heat=90, mem=0, ut=1, it=0)
    lab.lock()
    assert lab.reasons(job) == ["host_lock", "it", "ut", "mem", "heat", "stop_condition"]


@pytest.mark.parametrize(("queue", "host"), [(0.3, 0.6), (0.6, 0.3)])
def test_the_stricter_of_queue_and_host_wins_index_by_index(queue, host):
    lab = Lab(
        toml(
            hosts={"a": {"stop": {"ut_other": host, "it": f"{host}s"}}},
            queues={"normal": {"stop": {"ut_other": queue, "it": f"{queue}s"}}},
        )
    )
    job = lab.submit()
    lab.load(ut_other=0.4, it=0.4)
    assert [(reason.index, reason.threshold) for reason in lab.record(job).reasons] == [
        ("it", 0.6),
        ("ut_other", 0.3),
    ]


def test_short_spikes_do_not_flap_a_job():
    lab, job = lab_with(stop={"ut_other": 0.9}, sched={"ut_other": 0.5}, stop_after="3s")
    for value in (0.95, 0.4) * 5:
        lab.load(ut_other=value)
        lab.tick(2)
    lab.load(ut_other=0.95)
    lab.tick(2)
    assert not lab.told("job.suspended") and why_not_stopped(lab.job(job).controlled)[0].code == "stop_due"
    lab.tick(20)
    lab.load(ut_other=0.7)
    lab.tick(60)
    assert (lab.told("job.suspended"), lab.states(job)) == ([job], "suspended")
    assert what_must_happen(lab.job(job).controlled, lab.now) == [
        Reason("needs_sched", "a", "ut_other", 0.7, 0.5, "share")
    ]
    lab.load(ut_other=0.5)
    assert lab.states(job) == "running"


def test_resume_after_counts_unbroken_calm():
    lab, job = lab_with(stop={"ls": 1}, resume_after="30s")
    for people, seconds in ((1, 1), (0, 20), (1, 1), (0, 29)):
        lab.load(ls=people)
        lab.tick(seconds)
    assert what_must_happen(lab.job(job).controlled, lab.now)[0].code == "needs_calm"
    lab.tick()
    assert lab.states(job) == "running"


@pytest.mark.parametrize("rule", [{"stop": {"ut": 0.9}}, {"stop_when": "ut > 0.9 && ncpus > 1"}])
def test_the_last_job_is_spared_from_what_jobs_drive_until_someone_comes(rule):
    lab, *jobs = lab_with(2, **rule)
    lab.load(ut=1, it=60)
    lab.tick(60)
    assert lab.states(*jobs) == "running suspended"
    assert [reason.code for reason in why_not_stopped(lab.job(jobs[0]).controlled)] == ["spared"]
    lab.load(it=59)
    assert lab.states(*jobs) == "suspended suspended"


@pytest.mark.parametrize(
    "rule",
    [
        {"stop": {"ut": 0.9}, "spare_last_job": False},
        {"stop": {"heat": 80}},
        {"stop_when": "ut > 0.9 && heat > 1"},
    ],
)
def test_the_last_job_is_not_always_spared(rule):
    lab, job = lab_with(**rule)
    lab.load(ut=1, heat=90)
    assert lab.states(job) == "suspended"


def test_what_is_unknown_stops_nothing():
    lab, job = lab_with(stop={"it": "1m", "heat": 0}, stop_when="!(heat < 80)")
    lab.load(ut=1, ls=9)
    assert lab.states(job) == "running"


@pytest.mark.parametrize("rule", [{"stop": {"heat": 80}}, {"stop_when": "heat > 80"}])
def test_only_the_index_that_stopped_a_job_must_be_known_to_resume_it(rule):
    lab, job = lab_with(sched={"it": "10m"}, **rule)
    lab.load(heat=90)
    lab.load(heat=None)
    assert what_must_happen(lab.job(job).controlled, lab.now)[0].code == "needs_value"
    lab.load(heat=10)
    assert lab.states(job) == "running"


def test_a_required_index_blocks_dispatch_and_resume():
    indices = {"heat": {"command": "sensor", "required": True}}
    lab = Lab(toml(indices=indices, queues={"normal": {"stop": {"ls": 1}}}))
    job = lab.submit()
    assert lab.why(job).code == "index_unknown"
    lab.load(heat=1)
    lab.load(ls=1, heat=None)
    lab.load(ls=0)
    assert lab.states(job) == "suspended"
    lab.load(heat=1)
    assert lab.states(job) == "running"


def test_resume_when_replaces_the_sched_test_but_not_the_stop_test():
    lab, job = lab_with(stop={"ut_other": 0.9}, sched={"ut_other": 0.1}, resume_when="it > 5m")
    for load in ({"ut_other": 1}, {"ut_other": 0}, {"it": 10}, {"ut_other": 1, "it": 600}):
        lab.load(**load)
        assert lab.states(job) == "suspended"
    lab.load(ut_other=0.5)
    assert lab.states(job) == "running"


@pytest.mark.parametrize(("spare", "states"), [(True, "running suspended"), (False, "suspended suspended")])
def test_memory_that_suspended_jobs_hold_does_not_deadlock_an_idle_host(spare, states):
    lab, *jobs = lab_with(2, stop={"mem": "1G"}, sched={"mem": "2G"}, spare_last_job=spare)
    lab.load(mem=G / 2, it=0)
    lab.tick(30)
    assert lab.states(*jobs) == "suspended suspended"
    lab.load(it=600)
    lab.tick(60)
    assert lab.states(*jobs) == states


def waits_for_resume(lab, job, index):
    lab.load(**{index: 1})
    lab.load(**{index: 0})
    began = lab.mono
    while lab.states(job) == "suspended":
        lab.tick(10, step=10)
    return lab.mono - began


def test_a_job_that_stops_itself_again_waits_twice_as_long_up_to_a_cap():
    lab, job = lab_with(stop={"ut": 0.9, "ls": 1}, resume_after="50s", spare_last_job=False)
    assert [waits_for_resume(lab, job, "ut") for _ in range(6)] == [50, 100, 200, 400, 600, 600]
    assert waits_for_resume(lab, job, "ls") == 50
    lab.tick(300, step=100)
    assert waits_for_resume(lab, job, "ut") == 50


def test_a_host_with_a_stopped_job_takes_only_higher_priorities():
    lab = Lab(toml(queues={"normal": {"stop": {"ls": 1}}, "same": {}, "high": {"priority": 1}}))
    stopped = lab.submit()
    lab.load(ls=1)
    same, high = lab.submit(queue="same"), lab.submit(queue="high")
    assert (lab.states(stopped, same, high), lab.why(same).code) == (
        "suspended pending running",
        "host_suspended_job",
    )
    lab.act(actions.suspend, stopped)
    lab.load(ls=0)
    assert lab.states(stopped, same) == "suspended running"


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ({"sched": {"heat": 60}}, "host_load"),
        ({"stop": {"heat": 70}}, "host_stop"),
        ({"stop_when": "heat > 60"}, "stop_condition"),
    ],
)
def test_no_job_starts_past_sched_or_where_it_would_be_stopped(rule, code):
    (lab,) = lab_with(0, **rule)
    lab.load(heat=70)
    job = lab.submit()
    assert (lab.why(job).code, lab.status("a")) == (code, "busy")
    lab.load(heat=60)
    assert (lab.states(job), lab.status("a")) == ("running", "ok")


def test_load_that_clears_after_a_reload_lets_a_job_start():
    (lab,) = lab_with(0, sched={"heat": 60}, paused=True)
    job = lab.submit()
    lab.load(heat=50)
    lab.reload(toml(indices=HEAT, queues={"normal": {"sched": {"heat": 40}}}))
    lab.load(heat=30)
    assert lab.states(job) == "running"


def test_a_job_on_several_hosts_stops_for_any_and_resumes_with_all():
    (lab,) = lab_with(0, "a b", stop={"ut_other": 0.9}, sched={"ut_other": 0.5})
    job = lab.submit(pe="mpi", slots=8)

    def stages():
        return {agent.attempt(job).report.stage for agent in lab.agents.values()}

    lab.load("b", ut_other=1)
    lab.load("a", ut_other=0.7)
    lab.load("b", ut_other=0)
    assert stages() == {"suspended"}
    lab.load("a", ut_other=0)
    lab.tick()
    assert stages() == {"running"}


@pytest.mark.parametrize(
    ("on_stop", "states"),
    [("suspend", "suspended suspended"), ("requeue", "suspended pending"), ("kill", "cancelled cancelled")],
)
def test_on_stop_applies_to_load_and_never_to_a_lock(on_stop, states):
    lab, once = lab_with(stop={"ls": 1}, on_stop=on_stop)
    again = lab.submit(rerunnable=True)
    lab.lock()
    assert lab.states(once, again) == "suspended suspended"
    lab.unlock()
    lab.load(ls=1)
    assert lab.states(once, again) == states


def test_on_stop_kill_is_paced_too():
    lab, *jobs = lab_with(3, stop={"heat": 80}, on_stop="kill")
    lab.load(heat=90)
    lab.tick(9)
    assert lab.states(*jobs) == "running running cancelled"


def test_requeue_after_moves_a_rerunnable_job_that_the_system_suspended():
    lab, once = lab_with(stop={"ls": 1}, requeue_after="60s")
    again = lab.submit(rerunnable=True)
    lab.act(actions.suspend, again)
    lab.tick(100, step=50)
    lab.load(ls=1)
    lab.tick(30)
    lab.restart()
    lab.tick(29)
    assert lab.states(once, again) == "suspended suspended"
    lab.tick()
    assert (lab.states(once, again), lab.record(again).requeued.code) == ("suspended pending", "moved")


def test_jobs_suspended_by_load_resume_after_the_master_is_killed():
    lab, *jobs = lab_with(3, stop={"ut_other": 0.5})
    lab.load(ut_other=1)
    lab.agents["a"].load["ut_other"] = 0
    lab.restart()
    assert lab.states(*jobs) == "running running running"
    lab.finish(*jobs)
    assert [lab.starts(job) for job in jobs] == [1, 1, 1]


def test_a_threshold_that_a_reload_drops_holds_no_job():
    lab, job = lab_with(stop={"heat": 80})
    lab.load(heat=90)
    lab.load(heat=None)
    lab.reload("")
    lab.tick()
    assert lab.states(job) == "running"


def test_a_job_in_its_post_execution_step_is_never_stopped():
    lab, job = lab_with(stop={"ls": 1})
    agent = lab.agents["a"]
    agent.say(agent.attempt(job), finishing=True)
    lab.settle()
    lab.lock()
    lab.load(ls=1)
    assert lab.states(job) == "running"


def test_the_stop_of_a_cut_off_agent_is_adopted():
    lab, job = lab_with(stop={"ut_other": 0.9}, sched={"ut_other": 0.5})
    agent = lab.agents["a"]
    lab.lose("a")
    agent.load["ut_other"] = 0.7
    agent.say(agent.attempt(job), stage="suspended", reasons=(Reason("load", "a", "ut_other", 1, 0.9),))
    lab.connect("a")
    assert (lab.states(job), lab.reasons(job)) == ("suspended", ["ut_other"])


@pytest.mark.parametrize(
    ("condition", "heat", "stopped"),
    [
        ("heat > 80 && mem > 1M", 90, True),
        ("heat > 80 && mem < 4G", 90, True),
        ("heat > 80 || mem < 4G", 90, True),
        ("heat > 80 || mem < 4G", 10, False),
    ],
)
def test_a_condition_on_memory_and_more_stops_the_last_job_for_good_or_spares_it(condition, heat, stopped):
    lab = Lab(toml(indices={"heat": {"command": "x"}}, queues={"normal": {"stop_when": condition}}))
    job = lab.submit()
    lab.load(heat=heat, mem=2**30)
    for _ in range(30):
        assert lab.states(job) == ("suspended" if stopped else "running")
        lab.tick()
    if not stopped:
        assert [reason.code for reason in why_not_stopped(lab.job(job).controlled)] == ["spared"]
    lab.load(heat=10)
    lab.tick(11)
    assert lab.states(job) == "running"
