"""Real processes use real CPU time; the machine's counter is the test's, as other work shares the machine."""

import os

import pytest

from rmgr_agent.load.census import Census, belongs_to_job
from rmgr_agent.load.cpu import CpuMeter, MachineTime
from rmgr_agent.load.procfs import read_process
from tests.agent.load.standins import agent_cgroup, cpu_seconds, wait_for

BURN = 0.25


class OwnCensus(Census):
    """Leaves out the clusters that other tests run at the same time."""

    def __init__(self):
        super().__init__()
        self.refreshes = 0
        self.cgroup = None

    def refresh(self):
        super().refresh()
        self.refreshes += 1
        self.daemons = set(filter(is_ours, self.daemons))
        self.jobs = {
            pid: family
            for pid, family in self.jobs.items()
            if (family.cgroup == self.cgroup if family.cgroup else is_ours(family.keeper))
        }


def is_ours(pid):
    process = read_process(pid)
    return process is not None and os.getpid() in (process.parent, read_parent(process.parent))


def read_parent(pid):
    process = read_process(pid)
    return process and process.parent


class Machine:
    def __init__(self):
        self.census = OwnCensus()
        self.census.refresh()
        self.time = MachineTime(0.0, 0.0)
        self.meter = CpuMeter(self.census, lambda: self.time)
        self.last = self.meter.read()

    def other_after(self, busy):
        """The seconds laid to people in a round in which the machine was busy for so long."""
        self.time = MachineTime(self.time.busy + busy, self.time.total + 2.0)
        before, self.last = self.last, self.meter.read()
        return self.last.other - before.other


def about(seconds):
    return pytest.approx(seconds, abs=0.1)


def started(machine, process):
    machine.other_after(1.0)
    return process


def test_a_hog_outside_rmgr_is_other(puppet):
    machine = Machine()
    hog = puppet("hog")
    hog.ask(f"burn({BURN})")
    assert machine.other_after(BURN) == about(BURN)
    assert not belongs_to_job(hog.pid)


def test_new_keepers_and_their_live_jobs_cause_no_spike(puppet):
    machine = Machine()
    keepers = [puppet("rmgr-keeper"), puppet("rmgr-keeper")]
    jobs = [int(keeper.ask(f"in_child(lambda: (burn({BURN}), time.sleep(60)))")) for keeper in keepers]
    wait_for(lambda: all(cpu_seconds(job) >= BURN - 0.02 for job in jobs))
    used = sum(map(cpu_seconds, [*jobs, *(keeper.pid for keeper in keepers)]))
    assert machine.other_after(used + 0.5) == about(0.5)
    assert all(map(belongs_to_job, jobs))

    keepers[0].ask(f"(os.kill({jobs[0]}, 9), os.wait())")
    assert machine.other_after(0.5) == about(0.5), "a reaped job counts once"


def test_short_lived_children_and_orphans_are_the_jobs(puppet):
    machine = Machine()
    keeper = started(machine, puppet("rmgr-keeper"))
    before = cpu_seconds(keeper.pid)
    keeper.ask("[(in_child(in_child, burn, 0.02), os.wait(), os.wait()) for _ in range(15)]")
    used = cpu_seconds(keeper.pid) - before
    assert used > 0.25
    assert machine.other_after(used) == about(0)


def test_a_keeper_that_exits_causes_no_spike_and_hides_nobody_afterwards(puppet):
    machine = Machine()
    keeper = started(machine, puppet("rmgr-keeper"))
    machine.other_after(0.0)
    keeper.ask(f"(in_child(burn, {BURN}), os.wait())")
    keeper.end()
    assert machine.other_after(BURN) == about(0)
    assert machine.other_after(1.0) == about(1.0)


def test_a_cgroup_covers_jobs_that_nobody_waits_for(puppet):
    with agent_cgroup() as cgroup:
        machine = Machine()
        machine.census.cgroup = str(cgroup)
        keeper = started(machine, puppet("rmgr-keeper", cgroup / "keeper"))
        stray = puppet("stray", cgroup / "keeper")
        stray.ask(f"burn({BURN})")
        assert belongs_to_job(stray.pid)
        used = cpu_seconds(stray.pid)
        stray.end()
        keeper.end()
        assert machine.other_after(used + 0.5) == about(0.5)


@pytest.mark.parametrize("name", ["rmgr-agent", "rmgr-master"])
def test_a_daemon_is_not_a_person_but_its_children_are_not_jobs(puppet, name):
    machine = Machine()
    daemon = started(machine, puppet(name))
    daemon.ask(f"(burn({BURN}), in_child(burn, {BURN}), os.wait())")
    assert machine.other_after(2 * BURN) == about(BURN)


def test_a_daemon_inside_a_job_counts_once(puppet):
    machine = Machine()
    keeper = started(machine, puppet("rmgr-keeper"))
    inner = f"lambda: (libc.prctl(15, b'rmgr-master', 0, 0, 0), burn({BURN}), time.sleep(60))"
    master = int(keeper.ask(f"in_child({inner})"))
    wait_for(lambda: cpu_seconds(master) >= BURN - 0.02)
    assert machine.other_after(BURN + 0.5) == about(0.5)


def test_a_quiet_machine_is_not_searched():
    machine = Machine()
    machine.other_after(0.02)
    assert machine.census.refreshes == 1
    machine.other_after(0.2)
    assert machine.census.refreshes == 2
