import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rmgr.compat.importer import run
from rmgr.master.configuration import load_text
from rmgr.model.config import Amounts, PeConfig
from rmgr.model.errors import Refusal

SAMPLES = Path(__file__).parent / "samples"
REAL = Path(__file__).parents[3] / "shared/data"
FILES = {
    "lsf": ["lsb.queues", "lsb.hosts", "lsf.cluster.lab", "lsf.shared", "lsb.users"],
    "sge": ["qconf.txt"],
    "pbs": ["server.qmgr", "nodes"],
    "slurm": ["slurm.conf", "gres.conf"],
}
needs_real_files = pytest.mark.skipif(not REAL.exists(), reason="../shared is absent")


@pytest.fixture
def imported(tmp_path, capsys):
    """Imports the given files, or else the system's samples, and loads the result as a master would."""

    def load(system, files=None):
        for name, data in (files or samples(system)).items():
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        assert (
            run(["config", "import", system, *(str(tmp_path / name) for name in files or FILES[system])]) == 0
        )
        try:
            return load_text(capsys.readouterr().out)
        except Refusal as refusal:
            raise AssertionError(f"the output is not valid: {refusal}") from None

    return load


def samples(system):
    return {name: (SAMPLES / name).read_text() for name in FILES[system]}


def hosts_of(loaded):
    return {table.selector: table.settings for table in loaded.config.hosts}


def test_lsf_queues(imported):
    loaded = imported("lsf")
    night, urgent = loaded.config.queues.values()
    assert (night.priority, night.nice, night.rerunnable, night.hosts) == (20, 19, True, "@desks,big1")
    assert (night.users, night.deny_users) == (("ada", "emmy", "lise", "%staff"), ("eve",))
    assert night.run_window == "Fri 19:00-Mon 08:30, 20:00-07:30"
    assert night.sched == {"r1m": 0.7, "it": 600, "swp": 100 << 20, "heat": 60}
    assert night.stop == {"r1m": 2, "it": 60, "swp": 20 << 20, "ut": 0.8, "heat": 85}
    assert night.stop_when == "mem < 500M && (it < 2m || !ssd)"
    assert night.resume_when == "r1m <= 0.5 && type == 'linux'"
    assert (night.min, night.default) == (Amounts(slots=2), Amounts(slots=4, time=1800))
    assert (night.max, night.total) == (Amounts(slots=32, mem=2 << 30, time=43200), Amounts(slots=32))
    assert night.pre_command == '/opt/check "a # b" >> /tmp/log'
    assert (night.suspend_signal, night.resume_command) == (10, "/opt/take licence")
    assert (urgent.hosts, urgent.preempts, urgent.on_stop) == ("big1", ("night",), "kill")
    assert (urgent.sched, urgent.stop, urgent.dispatch_window) == ({"pg": 4}, {"pg": 15}, "08:00-18:00")
    for left in ("CPULIMIT = 180", "JOB_CONTROLS = TERMINATE[SIGINT]", "JL/U = 2", "R1M = 3.5"):
        assert f"# not carried over: {left} (" in loaded.text


def test_lsf_hosts_and_resources(imported):
    loaded = imported("lsf")
    config, hosts = loaded.config, hosts_of(loaded)
    assert (config.cluster.name, config.cluster.exchange_interval) == ("lab", 5)
    assert (config.cluster.admins, config.groups) == (("ada", "emmy", "lise"), {"desks": "desk1,desk2"})
    assert next(iter(hosts)) == "*"
    assert (hosts["*"].slots, hosts["*"].stop, hosts["login"].slots) == (None, {"r1m": 4.5}, 0)
    big = hosts["big1"]
    assert (big.slots, big.labels, big.facts) == (64, ("ssd",), {"type": "linux", "rack": 3})
    assert (big.stop, big.dispatch_window, big.resources) == ({"tmp": 10 << 20}, "Mon-Sun", {"fpga": 2})
    assert config.resources["matlab"].count == 10
    indices = [(index.command, index.worse, index.shared) for index in config.indices.values()]
    assert indices == [("elim", "higher", False), (None, "lower", True)]


def test_grid_engine(imported):
    loaded = imported("sge")
    fast, slow = loaded.config.queues.values()
    assert loaded.config.groups == {"nodes": "n1,n2", "spare": ""}
    assert {name: host.slots for name, host in hosts_of(loaded).items()} == {"n1": 8, "n2": 4, "big1": 2}
    assert (fast.sched, fast.stop) == ({"r1m": 1.75, "mem": 2 << 30}, {"mem": 500_000_000, "ut": 0.9})
    assert (fast.nice, fast.rerunnable, fast.max) == (5, True, Amounts(time=48 * 3600))
    assert (fast.users, fast.deny_users) == (("ada", "%staff"), ("%guests",))
    assert (fast.pes, slow.pes, fast.preempts) == (("wide",), (), ("slow.q",))
    assert (fast.pre_command, fast.post_command) == ("/opt/prolog", None)
    assert loaded.config.pes["wide"] == PeConfig(
        slots=128,
        allocation_rule="round_robin",
        start_command="/opt/start $pe_hostfile",
        job_is_first_task=False,
        urgency_slots=16,
        accounting_summary=False,
    )
    for left in ("h_vmem = 4G", "epilog = root@", "pe_list = smp on big1", "the parallel environment make"):
        assert f"# not carried over: {left}" in loaded.text


def test_pbs(imported):
    loaded = imported("pbs")
    spare, long = loaded.config.queues.values()
    assert (loaded.config.cluster.default_queue, loaded.config.cluster.admins) == ("long", ("ada",))
    assert (spare.enabled, spare.paused, spare.max) == (False, True, Amounts(mem=16 << 30, time=1800))
    assert (long.enabled, long.paused, long.priority, long.kill_grace) == (True, False, 10, 20)
    assert (long.max, long.default) == (Amounts(mem=16 << 30, time=72 * 3600), Amounts(time=72 * 3600))
    assert (long.min, long.total, long.hosts) == (Amounts(mem=1 << 30), Amounts(slots=64), "n1,n2")
    assert (long.max_running_per_user, long.max_pending) == (5, 100)
    assert (long.users, long.deny_users) == (("ada", "emmy"), ("eve",))
    nodes = {name: (host.slots, host.gpus, host.labels) for name, host in hosts_of(loaded).items()}
    assert nodes == {"n1": (8, None, ("fast",)), "n2": (12, 2, ("fast", "big-mem")), "n3": (None, None, ())}
    assert "# note: default.time was 100h, above max.time" in loaded.text
    assert "rmgr has no routing queues" in loaded.text


def test_slurm(imported):
    loaded = imported("slurm")
    config, hosts = loaded.config, hosts_of(loaded)
    cluster = config.cluster
    assert (cluster.name, cluster.default_queue, cluster.max_array_size) == ("lab", "batch", 10001)
    assert (cluster.fair_share, cluster.fair_share_half_life, cluster.backfill) == (True, 7 * 86400, True)
    assert {name: it.count for name, it in config.resources.items()} == {"matlab": 10, "verilog": 1}
    assert {name: (it.slots, it.mem, it.gpus, it.labels, it.resources) for name, it in hosts.items()} == {
        "n[01-04]": (32, 64000 << 20, None, ("fast", "ib"), {}),
        "g[1-2]": (48, 250 << 30, 6, ("fast",), {"fpga": 1}),
        "old1": (32, 64000 << 20, 2, (), {}),
    }
    assert config.groups == {"quick": "n[01-04],g[1-2]"}
    batch, spare, urgent, paid = config.queues.values()
    assert (batch.hosts, batch.max.time, batch.default) == (
        "@quick",
        2 * 86400,
        Amounts(mem=2 << 30, time=5400),
    )
    assert (batch.priority, batch.preempts, batch.kill_grace, batch.preempt_by) == (
        10,
        ("spare",),
        20,
        "suspend",
    )
    assert (spare.hosts, spare.max.time, spare.priority, spare.preempt_by) == (None, None, 1, "requeue")
    assert (urgent.users, urgent.preempts, urgent.enabled) == (("%staff", "%ops"), ("batch", "spare"), False)
    assert (paid.users, paid.hosts) == ((), "g[1-2],old1")
    assert [text.partition(":")[0] for text in loaded.warnings] == ["queues.paid.users"]
    left_out = (
        "Epilog|DefMemPerCPU|SlurmctldHost|Weight|MaxNodes|AllowAccounts|DownNodes|Include|File|the type a100"
    )
    assert set(re.findall(rf"# not carried over: ({left_out}) ", loaded.text)) == set(left_out.split("|"))


def test_a_closed_queue_stays_closed_when_its_list_cannot_be_kept(imported):
    loaded = imported("lsf", {"q": "Begin Queue\nQUEUE_NAME = a\nUSERS = a:b\nEnd Queue"})
    assert loaded.config.queues["a"].users == ()


MESSY = {
    "windows": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "tabs": lambda text: re.sub(r"(?m)^(\S+) ", "\t\\1\t\t", text),
    "comments": lambda text: "# head \\\n" + text.replace("\n", "  # it's so\n\n  # more\n"),
    "continued": lambda text: re.sub(r"(?m)^(\S+) ", "\\1 \\\\ \n    ", text),
    "upper": lambda text: re.sub(r"(?m)^(Begin .*|End .*|\S+)", lambda match: match[0].upper(), text),
    "lower": lambda text: re.sub(r"(?m)^(Begin .*|End .*|\S+)", lambda match: match[0].lower(), text),
}


@pytest.mark.parametrize("system", FILES)
@pytest.mark.parametrize("mess", MESSY)
def test_messy_files_read_like_clean_ones(imported, system, mess):
    # The first words of these two are names, whose case is kept.
    named = ("lsf.shared", "lsb.users", "lsb.hosts") if mess == "upper" else ()
    files = {name: text if name in named else MESSY[mess](text) for name, text in samples(system).items()}
    if system == "slurm" and mess in ("upper", "lower"):
        # Its first words hold values too, and comments quote a key as it was written.
        recased = {
            name: re.sub(r"\w+=", lambda key: getattr(key[0], mess)(), text)
            for name, text in samples(system).items()
        }
        assert imported(system, recased).config == imported(system).config
        return
    assert imported(system, dict(reversed(files.items()))).text == imported(system).text


@pytest.mark.parametrize(
    ("system", "text", "cause"),
    [
        ("sge", "Begin Queue\nEnd Queue", "looks like an LSF configuration file.*import lsf"),
        ("lsf", "pe_name a", "looks like Grid Engine's qconf output.*import sge"),
        ("lsf", "n1 np=4", "looks like a PBS nodes file"),
        ("pbs", "n1 slots=4", "looks like an MPI host file"),
        ("pbs", "#PBS -l nodes=1\nmake", "looks like a job script"),
        ("pbs", "[cluster]", "looks like a TOML file"),
        ("pbs", "Dear all", "is not a configuration file of PBS"),
        ("lsf", "", "holds no settings"),
        ("lsf", "\x1f\x8b\x08\0", "is not text"),
        ("lsf", "Begin Queue\nQUEUE_NAME = \ufffd", "f:2: the line is not UTF-8"),
        ("lsf", "Begin Queue\nQUEUE_NAME = a", "f:1: 'Begin Queue' has no matching End"),
        ("lsf", "Begin Queue\nPRIORITY = 1\nEnd Queue", "f:1: this queue has no QUEUE_NAME"),
        ("lsf", "Begin Queue\nQUEUE_NAME = a\nPRIORITY = high\nEnd Queue", "f:3: PRIORITY: 'high' is not"),
        ("lsf", "Begin Queue\nQUEUE_NAME = a\nEnd Queue\n" * 2, "f:5: 'a' is defined twice"),
        ("lsf", "Begin Host\nHOST_NAME MXJ r1m\na 1\nEnd Host", "f:3: 2 values under 3 column names"),
        ("sge", "pe_name a\nallocation_rule $spread", "f:2: allocation_rule: 'spread' is none of"),
        ("sge", "pe_name a\nslots 1\nslots 2", "f:3: slots is set twice"),
        ("pbs", "create queue a\nset queue a resources_max.mem = lots", "f:2: resources_max.mem: 'lots'"),
        ("lsf", "NodeName=n1 CPUs=4", "looks like a Slurm configuration file.*import slurm"),
        ("slurm", "ConstrainCores=yes", "is not a configuration file of Slurm"),
        ("slurm", "NodeName=n1 CPUs=many", "f:1: CPUs: 'many' is not a whole number"),
        ("slurm", "NodeName=n1 CPUs 4", "f:1: expected Key=Value, not 'CPUs'"),
        ("slurm", "NodeName=n[4-1]", "f:1: NodeName: Invalid hostlist"),
        ("slurm", "PartitionName=a MaxTime=1h", "f:1: MaxTime: '1h' is not a time"),
        ("slurm", "PartitionName=a\nPartitionName=a", "f:2: 'a' is defined twice"),
        ("pbs", "create queue a\nqsub job", "f:2: 'qsub job' is not a qmgr command"),
    ],
)
def test_bad_files_are_refused_and_nothing_is_printed(imported, capsys, system, text, cause):
    with pytest.raises(Refusal, match=cause):
        imported(system, {"f": text})
    assert capsys.readouterr().out == ""


_WORDS = [
    "",
    "0",
    "-1",
    "1",
    "99999999999",
    "0.0001",
    "all",
    "~all",
    "!",
    "()",
    "mem",
    "not",
    "desks",
    "night",
]
_WORDS += [
    "a/b",
    "@",
    "@x",
    "*",
    "NONE",
    '"',
    "\x1b",
    "é",
    "²",
    "1:2",
    "$x",
    "ssd",
    "heat",
    "24",
    ",",
    "fast.q",
]


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(system=st.sampled_from(list(FILES)), random=st.randoms(use_true_random=True))
def test_a_damaged_file_is_refused_or_gives_a_valid_configuration(imported, system, random):
    files = samples(system)
    name = random.choice(FILES[system])
    word = random.choice(list(re.finditer(r"[\w.]+", files[name])))
    files[name] = files[name][: word.start()] + random.choice(_WORDS) + files[name][word.end() :]
    try:
        assert imported(system, files).config.queues
    except Refusal as refusal:
        assert refusal.code == "invalid"


@needs_real_files
@pytest.mark.parametrize("system", ["lsf", "sge", "pbs"])
def test_every_real_file_imports(imported, system):
    paths = [path for path in (REAL / system).iterdir() if path.name != "transcripts.txt"]
    assert len(paths) >= 4
    for path in paths:
        assert imported(system, {path.name: path.read_bytes()}).warnings == []


@needs_real_files
def test_real_values(imported):
    def config(name):
        return imported(name.split("/")[0], {"f": (REAL / name).read_bytes()}).config

    normal = config("lsf/volclava.lsb.queues").queues["normal"]
    assert (normal.priority, normal.description.endswith("are lightly loaded.")) == (30, True)
    assert config("pbs/chef-workq.qmgr").queues["workq"].max == Amounts(slots=32, time=300 * 3600)
    assert [table.settings.slots for table in config("pbs/torque-guide-timeshared.nodes").hosts] == [8] * 4
    assert config("sge/xenon-bi.pe").pes["bi"].allocation_rule == 2
