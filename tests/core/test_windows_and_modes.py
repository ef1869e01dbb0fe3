import pytest

from rmgr.core.ops import modes
from rmgr.wire.messages import SendSignal, SwitchMode
from tests.core.harness import ADA, ADMIN, Lab, refused, toml

HOUR = 3600
MODE = toml(modes={"hpm": {"enter": "on", "leave": "off", "revoke": "force", "hosts": "a,b"}})


@pytest.mark.parametrize("table", ["queues.normal", "hosts.a"])
def test_a_run_window_stops_and_resumes_all_at_once(table):
    lab = Lab(f'[{table}]\nrun_window = "19:00-13:00"')
    jobs = lab.submit_many(2)
    lab.tick(HOUR, step=HOUR)
    jobs.append(lab.submit())
    assert (lab.states(*jobs), lab.reasons(jobs[0])) == ("suspended suspended pending", ["window"])
    assert not lab.agents["a"].got(SendSignal)
    lab.tick(6 * HOUR, step=HOUR)
    assert lab.states(*jobs) == "running running running"


@pytest.mark.parametrize("table", ["queues.normal", "hosts.a"])
def test_a_dispatch_window_in_the_clusters_zone_stops_only_new_jobs(table):
    lab = Lab(f'[cluster]\ntimezone = "Asia/Tokyo"\n[{table}]\ndispatch_window = "Mon 21:00-22:00"')
    first = lab.submit()
    lab.tick(HOUR, step=HOUR)
    assert (lab.states(first), lab.why(lab.submit()).code) == ("running", "host_window")


def test_on_stop_applies_to_a_window():
    lab = Lab(toml(queues={"normal": {"run_window": "12:00-13:00", "on_stop": "kill"}}))
    job = lab.submit()
    lab.tick(HOUR, step=HOUR)
    assert lab.outcome(job) == ("cancelled", "stopped")


def test_a_warned_job_is_left_alone_for_one_control_interval():
    queue = {"run_window": "12:00-12:02", "window_signal": "USR1", "window_warning": "5s"}
    lab = Lab(toml(queues={"normal": queue}))
    job, agent = lab.submit(), lab.agents["a"]
    for day in (1, 2):
        lab.tick(114)
        assert len(agent.got(SendSignal)) == day - 1
        lab.tick(10)
        assert (agent.got(SendSignal), lab.states(job)) == ([SendSignal(job, 1, 10)] * day, "running")
        lab.tick()
        assert lab.states(job) == "suspended"
        lab.skip(24 * HOUR - 126)
        lab.tick()


def commands(lab, host="a"):
    """An agent runs each switch once, however often it is sent."""
    return list({switch.switch: switch.command for switch in lab.agents[host].got(SwitchMode)}.values())


def test_a_mode_is_entered_before_the_first_job_and_left_after_the_last():
    lab = Lab(MODE, cpus=2)
    lab.agents["a"].slow = True
    jobs = lab.submit_many(3, mode="hpm")
    assert [type(message) for message in lab.agents["a"].inbox] == [SwitchMode]
    lab.agents["a"].slow = False
    lab.restart()
    assert lab.states(*jobs) == "running running pending"
    lab.finish(*jobs[:2])
    lab.restart()
    assert (lab.states(jobs[2]), commands(lab)) == ("running", ["on"])
    lab.finish(jobs[2])
    assert (commands(lab), lab.host("a").record.modes["hpm"].state) == (["on", "off"], "off")


def test_a_failed_switch_is_explained_and_the_job_tries_another_host():
    lab = Lab(MODE, hosts="a c")
    lab.agents["a"].mode_error = "no counters"
    job = lab.submit(mode="hpm")
    assert "no counters" in lab.why(job).detail and "no counters" in lab.warnings[0]
    lab.join("b")
    assert (lab.where(job), lab.record(job).attempt) == ({"b": 1}, 1)
    lab.agents["a"].mode_error = None
    second = lab.submit(mode="hpm", hosts=["a"])
    lab.restart()
    lab.tick(59)
    assert lab.states(second) == "pending"
    lab.tick()
    assert lab.states(second) == "running"


def test_a_parallel_job_waits_for_all_its_hosts_modes():
    lab = Lab(MODE, hosts="a b")
    lab.agents["b"].slow = True
    job = lab.submit(mode="hpm", pe="mpi", slots=8)
    assert not lab.agents["a"].attempts and len(lab.agents["b"].inbox) == 1
    lab.agents["b"].slow = False
    lab.settle()
    assert lab.states(job) == "running"


def test_revoking_a_mode_ends_its_jobs():
    lab = Lab(MODE)
    once, again, plain = lab.submit(mode="hpm"), lab.submit(mode="hpm", rerunnable=True), lab.submit()
    with refused("forbidden"):
        lab.do(modes.revoke, ADA, lab.host("a"), "hpm")
    lab.do(modes.revoke, ADMIN, lab.host("a"), "hpm")
    assert (lab.outcome(once), lab.states(again, plain)) == (("failed", "mode_revoked"), "pending running")
    assert commands(lab) == ["on", "force"]


def test_a_revoked_mode_is_not_entered_again_for_a_job_that_is_slow_to_die():
    lab = Lab(MODE)
    lab.submit(mode="hpm")
    agent = lab.agents["a"]
    agent.slow = True
    lab.do(modes.revoke, ADMIN, lab.host("a"), "hpm")
    agent.inbox, agent.slow = agent.inbox[:1], False
    lab.settle()
    assert commands(lab) == ["on", "force"]


def test_a_reboot_leaves_the_mode():
    lab = Lab(MODE)
    lab.submit(mode="hpm")
    lab.reboot("a")
    assert commands(lab) == ["on", "off"]
    with refused("not_found", "did you mean 'hpm'"):
        lab.submit(mode="hpms")
