import re
from pathlib import Path

import pytest

from rmgr.model.configfile import parse_config
from rmgr.model.errors import Refusal
from rmgr.policy.checks import check_config

ROOT = Path(__file__).parents[2]


def check(text):
    return check_config(parse_config(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "cluster.default_queue = 'lng'\n[queues.long]",
            "cluster.default_queue: there is no queue 'lng'; did",
        ),
        ("cluster.exchange_interval = '5ms'", "cluster.exchange_interval: must be from 10ms to 1m"),
        ("cluster.exchange_interval = '61s'", "cluster.exchange_interval: must be from"),
        ("cluster.fair_share_half_life = 0", "cluster.fair_share_half_life: must be from"),
        ("cluster.timezone = 'europe/berlin'", "did you mean 'Europe/Berlin'?"),
        ("cluster.timezone = '../x'", "cluster.timezone: no time zone"),
        ("cluster.store = 'mysql://u:secret@db'", 'cluster.store: must be "sqlite" or'),
        ("cluster.name = ''", "cluster.name: must be 1 to 64 bytes"),
        ("cluster.advertise = 'http://a'", "cluster.advertise: 'http://a' is not a host name"),
        ("cluster.admins = ['@wheel']", "write a Unix group as '%wheel'"),
        ("cluster.shares = {'%staff' = 2}", "not to groups"),
        ("groups = {a = '@b', b = '@a'}", "groups.a: a host group contains itself"),
        ("[hosts.'@desk']", 'hosts."@desk": there is no host group'),
        ("hosts.a = {ideal_load = 3, max_load = 2}", "hosts.a.ideal_load: 3 is above max_load"),
        ("hosts.a.labels = ['mem']", "hosts.a.labels: 'mem' is already an index"),
        ("hosts.a.labels = ['a+b']", "cannot be written in an expression"),
        ("hosts.a.labels = ['not']", "a word of the expression language"),
        ("hosts.a.labels = ['gpu', 'GPU']", "only in letter case"),
        ("hosts.a.facts.x = 1\nhosts.b.facts.x = 'y'", "hosts.b.facts.x: 'x' is already a number fact"),
        ("hosts.a.facts.ncpus = 1", "already a built-in fact"),
        ("hosts.a.resources.x = 1\nresources.x.count = 1", "hosts.a.resources.x: resources.x counts it"),
        ("hosts.a.owners = ['a,b']", "hosts.a.owners: 'a,b' is not the name of one user"),
        ("hosts.a.run_window = 'Mno'", "hosts.a.run_window: "),
        ("hosts.a = {sched.it = '1m', stop.it = '5m'}", "hosts.a.stop.it: 5m must be lower than"),
        ("[indices.heat]", "indices.heat.command: is required"),
        ("indices.heat.command = ' '", "indices.heat.command: is empty"),
        ("indices.heat = {command = 'x', every = 0}", "indices.heat.every: must be at least 10ms"),
        ("indices.heat = {command = 'x', every = '5m', ttl = '1m'}", "indices.heat.ttl: is shorter"),
        ("indices.heat = {command = 'x', hosts = '@x'}", "indices.heat.hosts: "),
        ("indices.it.every = '1s'", "indices.it.every: needs a `command`"),
        ("[queues.'a b']", "queues.\"a b\": 'a b' cannot be a name"),
        ("[queues.a]\n[queues.A]", "queues.A: differs from 'a' only in letter case"),
        ("queues.a.hosts = []", "queues.a.hosts: the list of hosts is empty"),
        ("queues.a = {sched.ut = 0.5, stop.ut = 0.5}", "queues.a.stop.ut: 0.5 must be higher than"),
        ("queues.a.stop.ut = 80", "for 80% write 0.8"),
        (
            "queues.a = {default.time = '2h', max.time = '1h'}",
            "queues.a.default.time: 2h is above max.time, 1h",
        ),
        ("queues.a = {min.slots = 9, total.slots = 8}", "queues.a.min.slots: 9 is above total.slots"),
        ("queues.a.max.mem = 0", "queues.a.max.mem: must be more than 0"),
        ("queues.a.pes = ['mpii']", "did you mean 'mpi'?"),
        ("queues.a.preempts = ['b']", "queues.a.preempts: there is no queue 'b'"),
        (
            "queues.a.preempts = ['b']\n[queues.b]",
            "queues.a.preempts: 'b' has priority 0, which is not lower",
        ),
        ("queues.a.cpus = '7-0'", "queues.a.cpus: "),
        ("queues.a.stop_when = 'mme < 1G'", "queues.a.stop_when: column 1"),
        ("queues.a.resume_when = 'mem > 5'", "queues.a.resume_when: column 7"),
        ("queues.a.dispatch_window = '25:00-26:00'", "queues.a.dispatch_window: "),
        ("queues.a.orphan_after = '20s'", "queues.a.orphan_after: must be at least 21s"),
        ("pes.a.start_command = 'go $hots'", "pes.a.start_command: '$hots' is not a pseudo-variable"),
        ("pes.a = {slots = 2, allocation_rule = 4}", "pes.a.allocation_rule: 4 slots on each host"),
        ("pes.a.order_hosts = 'site.order'", 'pes.a.order_hosts: must be "module:function"'),
        ("modes.a = {enter = 'on', timeout = 0}", "modes.a.timeout: must be at least"),
    ],
)
def test_contradictions_are_refused(text, message):
    with pytest.raises(Refusal) as caught:
        check(text)
    assert caught.value.code == "invalid_config"
    assert message in caught.value.message
    assert "secret" not in caught.value.message


HUNGRY = "[queues.a]\nspare_last_job = false\n"
DESKS = "groups.desks = 'desk[1-4]'\n"
SIZED = "hosts.'*'.slots = 8\nhosts.'n[1-4]'.mem = '32G'\n[queues.a]\n"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (HUNGRY + "stop.mem = '1G'", "queues.a.spare_last_job: this policy can deadlock"),
        (HUNGRY + "stop_when = 'tmp < 1G'", "keep tmp low"),
        (HUNGRY + "stop.ut = 0.9\n[hosts.n1]\nsched.swp = '1G'", "keep swp low"),
        (SIZED + "max = {slots = 16, mem = '128G'}", "2 by slots, 4 by mem"),
        ("queues.a.on_stop = 'requeue'", 'queues.a.on_stop: "requeue" does nothing'),
        ("queues.a.requeue_after = '1h'", "queues.a.requeue_after: does nothing"),
        ("queues.a.window_signal = 'USR1'", "is never sent"),
        ("queues.a.exclusive_ignores_lock = true", "without exclusive"),
        ("queues.a.users = []", "nobody may submit"),
        (DESKS + "queues.a.hosts = 'n1,desks'", "queues.a.hosts: 'desks' means a host of that name"),
        (DESKS + "hosts.Desks.slots = 2", "for the group, write '@desks'"),
        (DESKS + "groups.all = 'n[1,2] desks'", "groups.all: 'desks'"),
        (DESKS + "indices.a = {command = 'probe', hosts = 'desks'}", "indices.a.hosts: 'desks'"),
        (DESKS + "modes.a = {enter = 'on', hosts = 'desks'}", "modes.a.hosts: 'desks'"),
    ],
)
def test_doubtful_settings_are_warned_of(text, warning):
    (found,) = check(text)
    assert warning in found


@pytest.mark.parametrize(
    "text",
    [
        "",
        "queues.a.stop.mem = '1G'",
        HUNGRY + "sched.mem = '1G'",
        HUNGRY + "stop.mem = '1G'\non_stop = 'kill'",
        HUNGRY + "hosts = 'n2'\n[hosts.n1]\nstop.mem = '1G'",
        SIZED + "max = {slots = 16, mem = '64G'}",
        "queues.a = {on_stop = 'requeue', rerunnable = true, orphan_after = '21s'}",
        "indices = {a.command = 'probe', b = {}}",
        "indices.it.required = true",
        DESKS + "queues.a.hosts = '@desks, desks*, desks[1-2]'",
        "groups.login = 'login, login2'\nhosts.login.slots = 2",
        "hosts.a = {labels = ['big-mem'], facts.rack = 3}\nqueues.a.stop_when = 'big-mem && rack > 2'",
    ],
)
def test_sound_configurations_pass_in_silence(text):
    assert check(text) == []


def test_the_configurations_in_the_docs_and_the_installed_one_pass():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    examples = [
        text for page in pages for text in re.findall("```toml\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    assert examples
    for text in (*examples, (ROOT / "deploy/systemd/rmgr.toml").read_text()):
        assert check(text) == [], text
