import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from rmgr.model import config as schema
from rmgr.model.configfile import parse_config, parse_cpus, redact, sets_only_store
from rmgr.model.errors import Refusal
from rmgr.policy.checks import check_config

# Each struct, and a file in which a key of that struct can follow.
TABLES = [
    (schema.ClusterConfig, "[cluster]\n"),
    (schema.HostConfig, "[hosts.a]\n"),
    (schema.IndexConfig, "[indices.a]\n"),
    (schema.QueueConfig, "[queues.a]\n"),
    (schema.Amounts, "[queues.a.max]\n"),
    (schema.PeConfig, "[pes.a]\n"),
    (schema.ResourceConfig, "[resources.a]\n"),
    (schema.ModeConfig, "[modes.a]\nenter = 'on'\n"),
]


def test_an_empty_file_gives_a_queue_and_the_default_environments():
    assert parse_config("") == schema.Config(queues={"normal": schema.QueueConfig()}, pes=schema.DEFAULT_PES)


@pytest.mark.parametrize(
    ("text", "default", "queues"),
    [
        ("cluster.default_queue = 'q'", "q", ["q"]),
        ("[queues.b]\n[queues.a]", "b", ["b", "a"]),
        ("[queues.b]\n[queues.normal]", "normal", ["b", "normal"]),
    ],
)
def test_the_default_queue(text, default, queues):
    config = parse_config(text)
    assert (config.cluster.default_queue, list(config.queues)) == (default, queues)


def test_values_are_read_in_their_units():
    queue = parse_config("""
        [queues.q]
        hosts = ["a", "b[1-2]"]
        users = "ada, %staff"
        max = { mem = "2G", time = "1h30m" }
        stop = { it = "30s", io = "1M", ut = 1, scratch = "1k", tmp = 0 }
        suspend_signal = "HUP"
        on_stop = "Kill"
        [indices.scratch]
        unit = "bytes"
    """).queues["q"]
    assert (queue.hosts, queue.users) == ("a,b[1-2]", ("ada", "%staff"))
    assert queue.max == schema.Amounts(mem=2**31, time=5400)
    assert queue.stop == {"it": 30, "io": 2**20, "ut": 1, "scratch": 1024, "tmp": 0}
    assert (queue.suspend_signal, queue.on_stop) == (1, "kill")


def test_host_tables_keep_their_order_and_know_what_they_set():
    last, first = parse_config("[hosts.z]\nslots = 2\nfacts = {a = 1, b = 'x', c = true}\n[hosts.a]").hosts
    assert (last.selector, last.given, first.given) == ("z", ("slots", "facts"), ())
    assert list(map(type, last.settings.facts.values())) == [float, str, bool]


def test_overrides_start_from_what_is_built_in():
    config = parse_config("pes.mpi = {slots = 8, start_command = 'NONE'}\nindices.mem.command = 'free'")
    assert config.pes["mpi"] == structs.replace(schema.DEFAULT_PES["mpi"], slots=8)
    assert config.indices["mem"] == schema.IndexConfig(
        "free", worse="lower", unit="bytes", driven_by_jobs=True
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[queue.a]", "queue: unknown key; did you mean 'queues'?"),
        ("admins = []", "admins: unknown key; it belongs under [cluster]"),
        ("queues.a.Priorty = 1", "queues.a.Priorty: unknown key; did you mean 'priority'?"),
        ("queues.a.priority = '1'", "queues.a.priority: must be a whole number, not the text '1'; leave out"),
        ("queues.a.priority = true", "must be a whole number, not true"),
        ("queues.a.nice = 20", "queues.a.nice: must be at most 19"),
        ("queues.a.max.mem = 8", "queues.a.max.mem: the size 8 needs a unit"),
        ("queues.a.max.time = 12:00:00", 'queues.a.max.time: must be a duration such as "90s"'),
        ("queues.a.stop.it = 30", "queues.a.stop.it: the duration 30 needs a unit"),
        ("queues.a.stop.r1n = 1", "queues.a.stop.r1n: there is no such index; did you mean 'r1m'?"),
        ("queues.a.stop.ut = nan", "must be a number, not nan"),
        ("queues.a.on_stop = 'suspnd'", "did you mean 'suspend'?"),
        ("queues.a.users = [1]", "queues.a.users: must be a name or a list of names"),
        ('queues.a.pre_command = "\\u0000"', "NUL"),
        ("[[queues]]", "write [queues] with single brackets"),
        ("pes.a.allocation_rule = '$fill_up'", "did you mean 'fill_up'?"),
        ("pes.a.allocation_rule = 0", "must be at least 1"),
        ("cluster.shares.ada = 0", "cluster.shares.ada: must be more than 0"),
        ("[resources.a]", "resources.a.count: is required"),
        ("[hosts]\nslots = 1", '[hosts."*"]'),
        ("[hosts.'a*']\nslot = 1", "hosts.\"a*\".slot: unknown key; did you mean 'slots'?"),
        ("[hosts.a.lab.example]\nslots = 1", '[hosts."a.lab.example"]'),
        ("[hosts.a]\nstopp = { ut = 1 }", "did you mean 'stop'?"),
        ("\n[hosts.n[1-3]]", "line 2 is not valid TOML"),
        ("[hosts.@desks]", 'quote the hosts: [hosts."@desks"]'),
        ("[queues.a]\nkill_grace = 10s", "durations go in quotes"),
        ("a =\xa01", "no-break space"),
        ("Begin Queue", "rmgr config import"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (5 << 20), "larger than 4 MiB", id="large"),
    ],
)
def test_refusals_name_the_key_and_the_cause(text, message):
    with pytest.raises(Refusal) as caught:
        parse_config(text)
    assert caught.value.code == "invalid_config"
    assert message in caught.value.message


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ('store = "postgresql://u:p@ss@db/x" # a@b', 'store = "postgresql://u:***@db/x" # a@b'),
        ("'postgres://db/x?password=s3&a=b'", "'postgres://db/x?password=***&a=b'"),
        ("'postgresql://db?password=s3'", "'postgresql://db?password=***'"),
        ("postgresql://u@db:5432/x", "postgresql://u@db:5432/x"),
    ],
)
def test_redact(text, hidden):
    assert redact(text) == hidden


def test_a_syntax_error_shows_no_password():
    with pytest.raises(Refusal, match=r"u:\*\*\*@db"):
        parse_config("store = postgresql://u:secret@db")


def test_sets_only_store():
    assert sets_only_store("# standby\n[cluster]\nstore = 'sqlite'")
    for text in (
        "",
        "[",
        "cluster = 1",
        "cluster = {store = 'a', name = 'b'}",
        "cluster.store = 'a'\n[queues.q]",
    ):
        assert not sets_only_store(text)


def test_cpus():
    assert parse_cpus("12, 0-2,1-3") == (0, 1, 2, 3, 12)
    for text in ("", "3-1", "a", "1,", "0-999999999"):
        with pytest.raises(Refusal, match="CPU"):
            parse_cpus(text)


_TEXTS = st.sampled_from(
    ["", "0", "1s", "2G", "a", "@a", "n[1-3]", "ut > 1", "Mon", "0-3", "a:b", "../a", "HUP"]
)
_SCALARS = st.one_of(
    (_TEXTS | st.text(max_size=8) | st.booleans() | st.integers()).map(json.dumps),
    st.floats().map(str),
    st.sampled_from(["1", "0", "1979-05-27", "9" * 400]),
)
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.builds("{{ {} = {} }}".format, st.sampled_from(["ut", "it", "mem", "slots", "a", '""']), inner)
    ),
    max_leaves=3,
)
_KEYS = [f"{opening}{key} = " for struct, opening in TABLES for key in struct.__struct_fields__]


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(st.sampled_from(_KEYS), _VALUES)
def test_any_value_of_any_key_is_read_or_refused_with_its_place(key, value):
    try:
        config = parse_config(key + value)
        check_config(config)
    except Refusal as refusal:
        assert refusal.code == "invalid_config"
        assert re.match(r"line \d|(cluster|hosts|indices|queues|pes|resources|modes)\.", refusal.message)
    else:
        assert config.cluster.default_queue in config.queues


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('[files]\nstore = "files"', "files.store: must be an absolute path or s3://"),
        ('[files]\nendpoint = "minio:9000"', "files.endpoint: must be an http://"),
        ('[hosts.a]\nscratch_dir = "~/tmp"', "hosts.a.scratch_dir: must be an absolute path"),
        ("[limits]\nmax_running = 1", r'such as \[limits."\*"\]'),
        ("[limits.ada]\ngpus = 2", "write it as total = { gpus"),
        ("[limits.%students]", r'quote the name: \[limits."%students"\]'),
    ],
)
def test_a_setting_of_the_wrong_form_is_refused_with_the_right_one(text, wanted):
    with pytest.raises(Refusal, match=wanted):
        parse_config(text)
