"""Limits on users and projects, and fair share by project."""

import pytest

from rmgr.core.ops import actions, modify, projects
from rmgr.core.ops.access import Caller
from rmgr.model.reasons import word
from rmgr.model.requests import JobChanges
from tests.core.harness import ADA, ADMIN, BOB, G, Lab, refused, toml

EVE = Caller("eve", "user", frozenset({"students"}))
TWO_GPUS = {"*": {"total": {"gpus": 2}}}


def running(lab, user):
    return sum(
        job.record.state == "running" and job.record.user == user and not job.array
        for job in lab.state.jobs.values()
    )


def test_a_users_limit_holds_over_all_queues_and_says_its_use():
    lab = Lab(toml(limits=TWO_GPUS, queues={"normal": {}, "night": {}}), gpus=4)
    first, second, third = (lab.submit(gpus=1, queue=queue) for queue in ("normal", "night", "night"))
    assert lab.states(first, second, third, lab.submit(BOB, gpus=1), lab.submit()) == (
        "running running pending running running"
    )
    assert word(lab.why(third)) == 'limits."*".total.gpus is 2, and 3 would be in use; ada has 2 in use'
    lab.finish(first)
    assert lab.states(third) == "running"
    with refused("over_limit", 'limits."*".total.gpus is 2, and the job asks for 3'):
        lab.submit(gpus=3)


def test_a_limit_on_gpus_bounds_the_hosts_of_a_parallel_job():
    lab = Lab(toml(limits=TWO_GPUS), "a b c", gpus=1)
    assert sum(lab.where(lab.submit(pe="mpi", slots=4, max_slots=12, gpus=1)).values()) == 8


@pytest.mark.parametrize(
    ("groups", "user", "jobs", "slots"),
    [
        ((), "eve", 5, 7),
        (["students"], "eve", 2, 7),
        (["students", "staff"], "eve", 3, 7),
        (["staff"], "ada", 1, 6),
    ],
)
def test_the_most_specific_table_wins_key_by_key(groups, user, jobs, slots):
    limits = {
        "ada": {"max_running": 1, "total": {"slots": 6}},
        "%staff": {"max_running": 3},
        "%students": {"max_running": 2},
        "*": {"max_running": 5, "total": {"slots": 7}},
    }
    lab, caller = Lab(toml(limits=limits), cpus=16), Caller(user, "user", frozenset(groups))
    lab.submit(caller, array="1-9")
    assert running(lab, user) == jobs
    lab.restart()
    assert running(lab, user) == jobs
    with refused("over_limit", f"total.slots is {slots}"):
        lab.submit(caller, slots=8)


def test_a_reload_counts_running_jobs_at_once_and_ends_none():
    lab = Lab()
    array = lab.submit(EVE, array="1-8")
    lab.reload(toml(limits={"%students": {"max_running": 3}}))
    assert running(lab, "eve") == 4
    lab.finish(f"{array}.1", f"{array}.2")
    assert running(lab, "eve") == 3
    lab.do(projects.learn_groups, {"eve": frozenset({"alumni"})})
    assert running(lab, "eve") == 4


def test_pending_jobs_are_limited_over_all_queues_and_a_move_counts_them_once():
    config = toml(limits={"*": {"max_pending": 3}}, queues={"normal": {}, "night": {}})
    lab = Lab(config)
    array = lab.submit(array="1-3", hold=True)
    with refused("over_limit", 'limits."*".max_pending is 3, and 4 jobs would be pending'):
        lab.submit(queue="night")
    lab.act(modify.modify, array, JobChanges(queue="night"))
    lab.act(actions.kill, array)
    lab.submit(array="1-2", hold=True)
    with refused("over_limit", "max_pending"):
        lab.requeue(array)


def test_a_job_that_waits_for_its_users_limit_keeps_it_from_their_later_jobs_and_no_host_from_others():
    lab = Lab(toml({"fair_share": False}, limits=TWO_GPUS), gpus=2)
    first, wide, later = lab.submit(gpus=1, time=100), lab.submit(gpus=2), lab.submit(gpus=1, time=200)
    assert lab.states(wide, later) == "pending pending"
    assert word(lab.why(later)) == f"the free resources are reserved for job {wide}"
    brief = lab.submit(gpus=1, time=50)
    assert lab.states(brief) == "running"
    lab.finish(brief)
    others = lab.submit(BOB, gpus=1)
    assert lab.states(others) == "running"
    lab.finish(first, others)
    assert lab.states(wide, later) == "running pending"


def test_a_job_at_its_users_limit_does_not_use_up_the_queues_backfill():
    lab = Lab(toml({"fair_share": False}, limits={"ada": {"total": {"slots": 2}}}))
    lab.submit(time=100), lab.submit(slots=2)
    wide, small = lab.submit(BOB, slots=4), lab.submit(EVE, time=1000)
    assert lab.states(wide, small) == "pending pending"


PROJECTS = {"vision": {"members": ["ada", "%students"]}, "speech": {"members": ["bob", "eve"]}}


def test_which_project_a_job_is_charged_to():
    lab = Lab(toml(projects=PROJECTS))
    assert lab.record(lab.submit()).project == "vision"
    assert lab.record(lab.submit(Caller("zoe", "user"))).project is None
    with refused("invalid", "eve is in vision, speech"):
        lab.submit(EVE)
    with refused("forbidden", "ada is not one of projects.speech.members"):
        lab.submit(project="speech")
    with refused("not_found", "did you mean 'vision'"):
        lab.submit(project="visoin")
    job = lab.submit(EVE, project="vision", hold=True)
    lab.act(modify.modify, job, JobChanges(project="speech"), by=ADMIN)
    lab.act(actions.release, job, by=EVE)
    with refused("conflict", "project cannot change"):
        lab.act(modify.modify, job, JobChanges(project="vision"), by=EVE)
    lab.finish(job)
    assert lab.store.attempts[-1].project == "speech"


def test_a_projects_total_is_shared_by_its_members():
    lab = Lab(toml(projects={"vision": {"members": ["ada", "bob"], "total": {"mem": "3G"}}}))
    lab.submit(mem=2 * G)
    assert word(lab.why(lab.submit(BOB, mem=2 * G))) == (
        "projects.vision.total.mem is 3G, and 4G would be in use; project vision has 2G in use"
    )


@pytest.mark.parametrize("by_restart", [False, True])
def test_jobs_from_before_a_project_or_its_new_name_are_charged_to_it(by_restart):
    lab = Lab()
    array, ended = lab.submit(array="1-9"), lab.submit(hold=True)
    lab.act(actions.kill, ended)
    for finished, name in enumerate(("vision", "sight")):
        config = toml(projects={name: {"members": ["ada"], "max_running": 3 - finished}})
        lab.within_limits = False
        if by_restart:
            lab.config = config
            lab.restart()
        else:
            lab.reload(config)
        lab.finish(f"{array}.{finished + 1}")
        assert running(lab, "ada") == 3 - finished
    lab.requeue(ended)
    assert lab.record(ended).project == "sight"


def test_fair_share_goes_by_project_and_then_by_user():
    config = toml(projects={"vision": {"members": ["ada", "bob", "cy"], "share": 3}})
    lab = Lab(config, cpus=12)
    for user in ("ada", "bob", "cy", "zoe"):
        lab.enqueue(Caller(user, "user"), array="1-20")
    lab.settle()
    assert [running(lab, user) for user in ("ada", "bob", "cy", "zoe")] == [3, 3, 3, 3]
    lab = Lab(config.replace("3", "1"), cpus=12)
    for user in ("ada", "bob", "cy", "zoe"):
        lab.enqueue(Caller(user, "user"), array="1-20")
    lab.settle()
    assert [running(lab, user) for user in ("ada", "bob", "cy", "zoe")] == [2, 2, 2, 6]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("large", [{"gpus": 8}, {"mem": 48 * G}])
def test_fair_share_counts_gpus_and_memory(large, restarts):
    lab = Lab(toml(projects={"vision": {"members": ["ada", "bob"]}}), cpus=16, gpus=8)
    used = lab.submit(ADA, **large), lab.submit(BOB, slots=8)
    lab.tick(600, step=600)
    if restarts:
        lab.restart()
    ada, bob = lab.submit(ADA, slots=16), lab.submit(BOB, slots=16)
    lab.finish(*used)
    assert lab.states(ada, bob) == "pending running"


def test_a_list_of_hosts_can_leave_some_out():
    lab = Lab(toml(queues={"normal": {"hosts": "@all, !c"}}), "a b c")
    assert [pick.name for pick in lab.record(lab.submit(hosts=["!a"])).needs.hosts] == ["b"]
    assert lab.where(lab.submit(hosts=["!b", "b", "a"])) == {"a": 1}
    with refused("not_found", "there is no host 'd'"):
        lab.submit(hosts=["@all,!d"])
    with refused("invalid", "leaves out every host"):
        lab.submit(hosts=["a", "!a"])
