"""Which load vectors a host in a large cluster leaves out."""

import pytest
from msgspec.structs import replace

from rmgr.core.jobs import orders
from rmgr.model.records import OwnerRules
from rmgr.wire.messages import Vector
from rmgr_agent.pace import Pace
from tests.core.harness import Lab

CALM = Vector(1, 0.0, {"ut_other": 0.1, "r1m": 0.1, "it": 500.0})
STOP = "[queues.normal]\nstop = { ut_other = 0.5 }\n"


def settings(config):
    lab = Lab(config, "a", cpus=4)
    return orders.settings_of(lab.state, lab.host("a"))


def sent(pace, *vectors, rounds=3, suspended=False):
    return "".join("x" if pace.is_due(vector, rounds, suspended) else "." for vector in vectors)


def loaded(**load):
    return replace(CALM, load=CALM.load | load)


def test_a_calm_host_sends_every_third_however_its_load_moves():
    assert sent(Pace(settings(STOP)), *(loaded(ut_other=n / 20) for n in range(9))) == "xx..x..x."
    assert sent(Pace(settings(STOP)), *[CALM] * 6, rounds=1) == "xxxxxx"
    assert sent(Pace(settings(STOP)), *[CALM] * 6, suspended=True) == "xxxxxx"


@pytest.mark.parametrize(
    ("config", "load"),
    [
        (STOP, {"ut_other": 0.5}),
        ('[queues.normal]\nsched = { it = "60s" }', {"it": 1.0}),
        ('[queues.normal]\nstop_when = "r1m > 1 && it < 9s"', {"r1m": 2.0, "it": 0.0}),
        ("[hosts.a]\nstop = { ut_other = 0.2 }", {"ut_other": 0.3}),
        ("[hosts.a]\nideal_load = 2\nmax_load = 3", {"r1m": 0.5}),
    ],
)
def test_what_a_rule_minds_is_sent_in_every_round_and_its_end_twice(config, load):
    assert sent(Pace(settings(config)), *[CALM] * 3, *[loaded(**load)] * 3, *[CALM] * 5) == "xx.xxxxx..x"


@pytest.mark.parametrize(
    "news",
    [
        {"unready": "full"},
        {"gpus_in_use": (0,)},
        {"stale": ("heat",)},
        {"scratch": 1},
        {"load": {"r1m": 0.1}},
    ],
)
def test_other_news_is_sent_at_once_and_twice(news):
    assert sent(Pace(settings(STOP)), *[CALM] * 3, *[replace(CALM, **news)] * 4) == "xx.xx.."


def test_none_is_left_out_where_time_or_another_host_can_change_the_verdict():
    for each in (
        settings('[queues.normal]\nrun_window = "20:00-08:00"'),
        settings('[indices.seats]\ncommand = "true"\nshared = true'),
        replace(settings(""), owner_rules=(OwnerRules("ada", idle=60.0),)),
    ):
        assert sent(Pace(each), *[CALM] * 6) == "xxxxxx"
