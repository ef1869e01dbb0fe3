"""Queues, their limits, and the resources that jobs are given."""

import pytest

from rmgr.core.ops import actions, modify
from rmgr.core.ops.access import Caller
from rmgr.model.reasons import Reason, word
from rmgr.model.records import Result
from rmgr.model.requests import QueueChanges
from tests.core.harness import ADMIN, BOB, G, Lab, refused, toml


def lab_with(hosts="a", **queue):
    return Lab(toml(queues={"normal": queue}), hosts, gpus=2)


def switch(lab, **changes):
    lab.do(modify.switch_queue, ADMIN, lab.state.queues["normal"], QueueChanges(**changes))


def test_enabled_and_paused_are_separate_and_survive_restarts():
    lab = Lab()
    switch(lab, paused=True)
    job = lab.submit()
    switch(lab, enabled=False)
    lab.restart()
    lab.reload("")
    assert lab.why(job).code == "queue_paused"
    switch(lab, paused=False)
    assert lab.states(job) == "running"
    with refused("queue_disabled"):
        lab.submit()


def test_a_queue_knows_since_when_it_has_been_idle():
    lab = Lab()
    created = lab.wall
    lab.restart(down_for=5)
    assert lab.state.queues["normal"].record.idle_since == created
    job = lab.submit()
    assert lab.state.queues["normal"].record.idle_since is None
    lab.finish(job)
    lab.restart(down_for=5)
    assert lab.state.queues["normal"].record.idle_since == created + 5


@pytest.mark.parametrize(
    ("queue", "request_", "setting"),
    [
        ({"max_running": 2}, {}, "max_running"),
        ({"max_running_per_user": 2}, {}, "max_running_per_user"),
        ({"total": {"slots": 2}}, {}, "total.slots"),
        ({"total": {"mem": "5G"}}, {"mem": 2 * G}, "total.mem"),
        ({"total": {"time": "2h"}}, {"time": 3600}, "total.time"),
        ({"total": {"gpus": 2}}, {"gpus": 1}, "total.gpus"),
    ],
)
def test_limits_on_running_jobs(queue, request_, setting):
    lab = lab_with("a b", **queue)
    jobs = lab.submit_many(3, **request_)
    assert lab.states(*jobs) == "running running pending"
    assert (lab.why(jobs[2]).code, lab.why(jobs[2]).detail) == ("limit", f"queues.normal.{setting}")
    assert (lab.states(lab.submit(BOB, **request_)) == "running") == ("user" in setting)
    lab.finish(*jobs[:2])
    assert lab.states(jobs[2]) == "running"


def test_caps_on_pending_jobs_count_an_arrays_elements():
    lab = lab_with(paused=True, max_pending=5, max_pending_per_user=3)
    lab.submit(array="1-3")
    with refused("over_limit", "max_pending_per_user is 3"):
        lab.submit()
    with refused("over_limit", "max_pending is 5"):
        lab.submit(BOB, array="1-3")


def test_users_and_deny_users():
    lab = lab_with(users=["ada", "%staff"], deny_users=["eve"])
    staff = frozenset({"staff"})
    assert lab.states(lab.submit(), lab.submit(Caller("cy", "user", staff))) == "running running"
    for caller in (BOB, Caller("eve", "user", staff)):
        with refused("forbidden", "deny_users"):
            lab.submit(caller)


def test_a_queue_uses_only_its_hosts():
    lab = Lab(toml(queues={"normal": {"hosts": "b"}}), "a b")
    assert [lab.where(job) for job in lab.submit_many(5)] == [{"b": 1}] * 4 + [{}]


@pytest.mark.parametrize(
    ("request_", "limit"),
    [
        ({"slots": 1}, "min.slots"),
        ({"slots": 4}, "max.slots"),
        ({"mem": G - 1}, "min.mem"),
        ({"mem_per_slot": 3 * G}, "max.mem"),
        ({"time": 1}, "min.time"),
        ({"time": 3601}, "max.time"),
        ({"gpus": 2}, "max.gpus"),
    ],
)
def test_a_request_outside_min_and_max_is_refused_by_name(request_, limit):
    lab = lab_with(
        min={"slots": 2, "mem": "1G", "time": "1m"},
        default={"slots": 2, "mem": "2G", "time": "10m"},
        max={"slots": 3, "mem": "4G", "time": "1h", "gpus": 1},
    )
    with refused("over_limit", f"queues.normal.{limit}"):
        lab.submit(**request_)
    job = lab.submit()
    needs = lab.record(job).needs
    assert (job, needs.slots, needs.mem, needs.time) == ("1", 2, 2 * G, 600)


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        ({"slots": 4, "mem": 2148 * G}, "memory on one host"),
        ({"slots": 5}, "with --pe a job can span hosts"),
        ({"slots": 9, "pe": "mpi"}, "its hosts can give it 8"),
        ({"gpus": 3}, "GPUs"),
        ({"where": 'arch == "sparc"'}, "--where"),
    ],
)
def test_a_job_that_no_host_could_hold_is_accepted_and_blocks_nothing(request_, text):
    lab = lab_with("a b")
    lab.submit()
    job = lab.submit(**request_)
    assert lab.why(job).code == "never_fits" and text in word(lab.why(job))
    assert lab.states(lab.submit()) == "running"


def test_cpus_confine_and_bind_gives_each_job_its_own():
    lab = lab_with(cpus="1-3")
    assert lab.agents["a"].attempt(lab.submit()).start.cpus == (1, 2, 3)
    lab = lab_with(cpus="1-3", bind=True)
    jobs = [lab.submit(slots=2), lab.submit(), lab.submit()]
    assert [lab.agents["a"].attempt(job).start.cpus for job in jobs[:2]] == [(1, 2), (3,)]
    assert lab.why(jobs[2]).detail == "CPUs"


def test_memory_is_booked_for_the_job_or_by_the_slot():
    lab = Lab(mem=10 * G)
    jobs = [lab.submit(slots=2, mem_per_slot=3 * G), lab.submit(mem=4 * G), lab.submit(mem=1)]
    assert [lab.agents["a"].attempt(job).start.mem for job in jobs[:2]] == [6 * G, 4 * G]
    assert lab.why(jobs[2]).detail == "memory"
    with refused("invalid", "only one"):
        lab.submit(mem=1, mem_per_slot=1)


def test_each_job_gets_its_own_gpus_and_none_that_someone_else_uses():
    lab = Lab(gpus=3)
    agent = lab.agents["a"]
    agent.vector_fields = {"gpus_in_use": (0,)}
    lab.tick()
    jobs = [lab.submit(), *lab.submit_many(3, gpus=1)]
    assert [agent.attempt(job).start.gpus for job in jobs[:3]] == [(), ("GPU-1",), ("GPU-2",)]
    lab.tick()
    assert lab.why(jobs[3]).detail == "GPUs"
    agent.vector_fields = {}
    lab.tick()
    assert agent.attempt(jobs[3]).start.gpus == ("GPU-0",)


def test_gpus_can_come_from_the_configuration():
    lab = Lab("[hosts.a]\ngpus = 2")
    assert lab.agents["a"].attempt(lab.submit(gpus=2)).start.gpus == ("0", "1")


def test_counted_resources_of_the_cluster_and_of_a_host():
    lab = Lab(toml(resources={"matlab": {"count": 3}}, hosts={"b": {"resources": {"fpga": 1}}}), "a b")
    licensed, wired = lab.submit_many(2, use={"matlab": 2}), lab.submit_many(2, use={"fpga": 1})
    assert (lab.states(*licensed, *wired), lab.where(wired[0])) == (
        "running pending running pending",
        {"b": 1},
    )
    lab.act(actions.suspend, licensed[0])
    assert lab.why(licensed[1]).detail == "resources.matlab.count"
    lab.finish(licensed[0], wired[0])
    assert lab.states(licensed[1], wired[1]) == "running running"
    assert lab.why(lab.submit(use={"matlab": 4})).code == "never_fits"
    with refused("not_found", "did you mean 'matlab'"):
        lab.submit(use={"matlob": 1})


def test_an_exclusive_job_has_its_host_to_itself():
    with refused("forbidden", "exclusive"):
        Lab().submit(exclusive=True)
    lab = lab_with(exclusive=True)
    first, exclusive, later = lab.submit(), lab.submit(exclusive=True), lab.submit()
    assert (lab.why(exclusive).code, lab.why(later).code) == ("host_not_empty", "reserved")
    lab.finish(first)
    assert (lab.states(exclusive), lab.why(later).code) == ("running", "host_exclusive")


def test_where_follows_labels_and_load():
    lab = Lab('[hosts.b]\nlabels = ["fast"]', "a b")
    lab.load("b", tmp=0)
    job = lab.submit(where="fast && tmp > 1G")
    lab.tick(2)
    assert lab.why(job).code == "host_where"
    lab.load("b", tmp=2 * G)
    assert lab.where(job) == {"b": 1}
    with refused("invalid_expression"):
        lab.submit(where="fats")


def test_the_queues_commands_and_signals_reach_the_agent():
    commands = {f"{step}_command": step for step in ("pre", "post", "suspend", "resume")}
    lab = lab_with(**commands, kill_grace="3s", nice=5, suspend_signal="TSTP")
    attempt = lab.agents["a"].attempt(lab.submit(time=7))
    assert {key: getattr(attempt.start, key) for key in commands} == commands
    assert (attempt.order.kill_grace, attempt.order.time_limit) == (3, 7)
    assert (attempt.start.nice, attempt.start.suspend_signal) == (5, 20)


def test_one_broken_host_closes_and_does_not_eat_the_queue():
    lab = Lab(hosts="a b")
    lab.agents["a"].start_failure = Reason("host_fault", detail="the spool is read-only")
    jobs = lab.submit_many(200)
    while lab.host("b").jobs:
        lab.finish(*lab.host("b").jobs)
    assert set(lab.states(*jobs).split()) == {"done"}
    assert lab.status("a") == "closed" and "spool" in lab.host("a").record.closed.reason


def test_jobs_that_fail_close_no_host():
    lab = Lab()
    exits, killed = lab.submit_many(2)
    lab.finish(exits, code=1)
    lab.finish(killed, result=Result(Reason("signal", value=9), signal=9))
    lab.agents["a"].start_failure = Reason("cannot_start", detail="no such directory")
    assert (lab.outcome(lab.submit()), lab.outcome(killed)) == (
        ("failed", "cannot_start"),
        ("failed", "signal"),
    )
    assert lab.status("a") == "ok"


def test_a_failed_pre_command_tries_another_host_and_in_the_end_gives_up():
    lab = Lab()
    lab.agents["a"].start_failure = Reason("pre_command", detail="no scratch")
    moves, gives_up = lab.submit(), lab.submit(hosts=["a"])
    assert lab.why(moves).code == "host_failed_job"
    lab.join("b")
    lab.tick(60)
    assert (lab.where(moves), lab.outcome(gives_up)) == ({"b": 1}, ("failed", "cannot_start"))


def test_an_unready_host_takes_no_job():
    lab = Lab()
    lab.agents["a"].vector_fields = {"unready": "no parent"}
    lab.tick()
    job = lab.submit()
    assert lab.why(job).code == "host_unready"
    lab.agents["a"].vector_fields = {}
    lab.tick()
    assert lab.states(job) == "running"


def test_a_reload_applies_with_jobs_running():
    lab = lab_with(max_running=1)
    jobs = lab.submit_many(3)
    lab.load(ls=1)
    lab.reload(toml(hosts={"a": {"slots": 2}}))
    assert lab.states(*jobs) == "running running pending"
    lab.reload(toml(hosts={"a": {"slots": 1, "stop": {"ls": 1}}}))
    assert lab.states(*jobs) == "suspended suspended pending"


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("queues", "queue night"),
        ("pes", "environment wide"),
        ("modes", "mode hpm"),
        ("resources", "resource matlab"),
        ("indices", "--where of job 1"),
    ],
)
def test_a_reload_keeps_what_a_job_still_needs(table, text):
    tables = {
        "queues": {"night": {}},
        "pes": {"wide": {}},
        "modes": {"hpm": {"enter": "on"}},
        "resources": {"matlab": {"count": 1}},
        "indices": {"heat": {"command": "sensor"}},
    }
    lab = Lab(toml(**tables))
    job = lab.submit(pe="wide", mode="hpm", use={"matlab": 1}, where="heat < 1", hold=True)
    compiled = lab.state.compiled
    del tables[table]
    with refused("invalid_config", text):
        lab.reload(toml(**tables))
    assert lab.state.compiled is compiled
    lab.act(actions.kill, job)
    lab.reload(toml(**tables))
