"""The policies in deploy/examples do what their comments say."""

from pathlib import Path

import pytest

from rmgr.core.ops.access import Caller
from rmgr.master.configuration import load_file
from rmgr.wire.messages import SendSignal
from tests.core.harness import G, Lab, refused

EXAMPLES = Path(__file__).parents[2] / "deploy/examples"
HOUR = 3600


def example(name, hosts):
    return Lab((EXAMPLES / name).read_text(), hosts)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_it_passes_config_check_with_no_warning(path):
    assert load_file(str(path)).warnings == []


def test_desktops_give_way_to_their_owners():
    lab = example("desktops.toml", "desk01 desk02")
    lab.load("desk01", it=900, ut_other=0)
    lab.load("desk02", it=120, ut_other=0)
    first, second = lab.submit_many(2)
    assert lab.where(first) == lab.where(second) == {"desk01": 1}
    lab.load("desk01", it=0)
    assert lab.states(first, second) == "suspended suspended"
    lab.load("desk01", it=300)
    assert lab.states(first, second) == "suspended suspended"
    lab.load("desk01", it=600)
    assert lab.states(first, second) == "running running"

    lab.lock("desk01", Caller("grace", "viewer", frozenset({"staff"}), "desk01"))
    lab.load("desk02", it=900)
    lab.tick(2 * HOUR + 600, step=600)
    assert (lab.states(first), lab.where(first)) == ("running", {"desk02": 1})


def test_the_night_queue_runs_warns_and_stops_by_the_clock():
    # It is 13:00 on a Monday in Stockholm.
    lab = example("night.toml", "a")
    with refused("over_limit", "queues.day.max.time"):
        lab.submit(time=2 * HOUR)
    id = lab.submit(queue="night")
    lab.tick(6 * HOUR - 60, step=60)
    assert lab.states(id) == "pending"
    lab.tick(12 * HOUR - 5 * 60, step=60)
    assert (lab.states(id), lab.agents["a"].got(SendSignal)) == ("running", [])
    lab.tick(6 * 60, step=60)
    assert (lab.reasons(id), len(lab.agents["a"].got(SendSignal))) == (["window"], 1)
    lab.tick(12 * HOUR, step=600)
    assert lab.states(id) == "running"


def test_the_memory_guard_stops_the_newest_first_and_never_the_last():
    lab = example("memory-guard.toml", "a")
    lab.load(mem=32 * G, pg=0, psi_mem=0)
    ids = lab.submit_many(3)
    assert lab.record(ids[0]).needs.mem == 2 * G
    lab.load(mem=G / 2, pg=500)
    lab.tick(4)
    assert lab.states(*ids) == "running running running"
    lab.tick(2)
    assert lab.states(*ids) == "running running suspended"
    lab.tick(60)
    assert lab.states(*ids) == "running suspended suspended"
    lab.load(mem=8 * G, pg=0)
    lab.tick(50)
    assert lab.states(*ids) == "running running running"
