"""What sbatch makes of its options, directives and variables. The jobs are held, so none runs."""

import csv
import re
import shlex
import subprocess
import sys

import pytest

from rmgr.compat.main import main
from tests.compat.installed import DATA, shared_text
from tests.e2e.lab import ROOT, Lab

M, G = 2**20, 2**30
CONFIG = """
[queues.normal]
[queues.gpu]
[queues.short]
default.time = "1m"
[resources.matlab]
count = 4
[hosts."*"]
slots = 4
labels = ["fast", "big"]
resources = { fpga = 2 }
"""


@pytest.fixture(scope="module")
def cluster():
    lab = Lab()
    try:
        yield lab.start(CONFIG, hosts=("n1", "n2"))
    finally:
        lab.close()


@pytest.fixture
def sbatch(cluster, monkeypatch, capsys):
    """The job with its request's fields, or else the exit status and the error."""
    monkeypatch.setenv("RMGR_DIR", str(cluster.master.directory))
    monkeypatch.chdir(cluster.work)

    def run(line, header="", hold="--hold"):
        (cluster.work / "t.sh").write_text(f"#!/bin/sh\n{header}\ntrue\n")
        monkeypatch.setattr(sys, "argv", ["sbatch", "--parsable", *hold.split(), *shlex.split(line)])
        status, (out, err) = main("slurm", "sbatch", "/opt/slurm"), capsys.readouterr()
        if status:
            assert out == ""
            return status, err
        job = cluster.job(out.strip().partition(";")[0])
        return job["request"] | job

    return run


def amount(text):
    return int(text[:-1]) << 10 * "KMGT".index(text[-1]) + 10 if text.strip("0") else None


def seconds(text):
    parts = [0, *map(int, re.findall("[0-9]+", text))][-4:]
    return sum(part * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=False)) or None


def test_real_headers_are_read_as_slurm_read_them(sbatch):
    rows = list(csv.DictReader(shared_text("slurm/headers/expected.tsv").splitlines(), delimiter="\t"))
    extras = dict(line.split("\t") for line in shared_text("slurm/headers/extra.tsv").splitlines())
    assert len(rows) == 40
    for row in rows:
        job = sbatch(str(DATA / "slurm/headers" / row["file"]))
        assert isinstance(job, dict), (row["file"], job)
        if row["accepted"] == "no":
            # For --cpus, --workdir and CRLF.
            assert job["slots"] == {"31.sh": 1, "32.sh": 2, "40.sh": 20}[row["file"]]
            continue
        extra = dict(item.split("=") for item in extras[row["file"]].split())
        of_gpus = {
            name: int(text.rpartition(":")[2]) for name, text in (row | extra).items() if "gpu:" in text
        }
        gpus = of_gpus.get("TresPerNode", 0)
        cpus = of_gpus.get("CpusPerTres", 0) * gpus
        patterns = {"%j": "JOBID", "%A": "JOBID", "%{numeric_id}": "JOBID", "%a": "4294967294", "%h": "%N"}
        output = re.sub(r"%\w|%\{\w+\}", lambda it: patterns.get(it[0], job["name"]), job["stdout"])  # noqa: B023
        hosts = row["NumNodes"].partition("-")[2]
        pairs = [
            (job["name"], row["JobName"]),
            (",".join(job["queues"]) or job["queue"], row["Partition"]),
            (job["time"], seconds(row["TimeLimit"])),
            (job["min_hosts"], int(hosts) if hosts else None),
            (job["slots"], cpus or int(extra["NumCPUs"])),
            (job["slots"] // (job["cpus_per_task"] or 1), int(row["NumTasks"])),
            (job["cpus_per_task"] or 1, cpus or int(row["CPUs/Task"])),
            (job["mem_per_host"], of_gpus.get("MemPerTres", 0) * gpus * M or amount(row["MinMemoryNode"])),
            (job["mem_per_slot"], amount(row["MinMemoryCPU"])),
            (job["gpus"] if gpus else 0, gpus),
            (bool(job["gpus"]), bool(of_gpus)),
            (job["gpus_per_job"], of_gpus.get("TresPerJob")),
            (job["gpus_per_task"], of_gpus.get("TresPerTask")),
            (job["gpu_model"], "a100" if "a100" in str((row, extra)) else None),
            (job["array"] or "", row["ArrayTaskId"]),
            (output.rpartition("/")[2], row["StdOut"].replace("%J", "JOBID")),
            (job["rerunnable"], row["Requeue"] == "1"),
        ]
        assert [ours for ours, _ in pairs] == [theirs for _, theirs in pairs], row["file"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-t 1:30 --mem=1500K", {"time": 120, "mem_per_host": 2 * M}),
        ("-t1-2:30:15 --mem-per-cpu 2gb", {"time": 95460, "mem_per_slot": 2 * G}),
        ("-t UNLIMITED --mem=0", {"time": None, "mem": None, "mem_limit": 0}),
        ("-N 1-2 --tasks-per-node=2", {"min_hosts": 1, "max_hosts": 2, "slots": 2, "max_slots": 4}),
        ("--mem 1", {"mem": None, "mem_limit": None}),
        ("-N 2 -n 1", {"min_hosts": 1, "tasks": 1}),
        ("-w n[1-2]", {"min_hosts": 2}),
        ("-G 4 --gpus-per-task=2 --cpus-per-gpu=3", {"tasks": 2, "cpus_per_task": 6}),
        ("--gpus=rtx_3090:2 --ntasks-per-gpu=2", {"tasks": 4, "gpus": 2, "gpu_model": "rtx 3090"}),
        ("-G 2 --mem-per-gpu=1G", {"mem": 2 * G}),
        ("--gres=fpga:2 -L matlab@db:3", {"use": {"fpga": 2, "matlab": 3}}),
        ("-C '[fast|big]&big' --tmp=1", {"where": f"(tmp >= {M}B) && ((fast || big) && big)"}),
        ("--exclusive", {"whole_hosts": True}),
        ("-O -n 16", {"slots": 1}),
        ("-d singleton --nice=5", {"singleton": True, "priority": -5}),
        ("--mail-type=begin --mail-type=FAIL", {"notify": ["start", "fail"]}),
        ("--signal=B:USR1", {"warn": "USR1@60s", "warn_to": "script"}),
        ("-t 1 --signal=USR2@90", {"warn": "USR2@30.0s", "warn_to": "tasks"}),
        ("-p normal,short --signal=USR2@90", {"warn": "USR2@30.0s", "queues": ["normal", "short"]}),
        ("-a 1-3 -o %4a_%j_%N_%5%_%z", {"stdout": "%{4a}_%{numeric_id}_%h_%%_%%z"}),
        (r"-o 'a\%j' -e none", {"stdout": "a%%j", "stderr": "/dev/null"}),
        ("-M all t.sh -t 5", {"time": None, "command": ["-t", "5", "t.sh"]}),
    ],
)
def test_options(sbatch, line, expected):
    job = sbatch(f"{line} t.sh")
    assert {name: job[name] for name in expected} == expected


def test_dependencies_take_each_form_of_id(sbatch):
    one, array = sbatch("t.sh")["id"], sbatch("-a 0-1 t.sh")["id"]
    element = int(array) + 2 * (10**10 + 1)
    job = sbatch(f"-a 0-1 -d afterok:{one}:{array}_0,afternotok:{element},aftercorr:{array} t.sh")
    assert job["depend"] == f"done({one}) && done({array}.0) && failed({array}.1) && done({array}[*])"
    assert sbatch(f"-d {one}?afterok:{array} t.sh")["depend"] == f"ended({one}) || done({array})"


def test_flags_beat_variables_which_beat_directives(sbatch, monkeypatch):
    header = "#SBATCH -t 10 --mem=1G --no-requeue"
    monkeypatch.setenv("SBATCH_TIMELIMIT", "7")
    assert [sbatch(f"{flags} t.sh", header)["time"] for flags in ("", "-t 3")] == [420, 180]
    job = sbatch("--mem-per-cpu=200 --requeue t.sh", header)
    assert (job["mem_per_host"], job["mem_per_slot"], job["rerunnable"]) == (None, 200 * M, True)


def test_directives_are_split_as_slurm_splits_them(sbatch):
    for header, name in {
        "#SBATCH -J a#b": "a",
        '#SBATCH -J "a #b"': "a #b",
        "#SBATCH -J 'it'\"'\"'s' # it's": "it's",
        "#SBATCH -J $USER": "$USER",
        " #SBATCH -J indented": "t.sh",
        "#sbatch -J lower": "t.sh",
        "#SBATCH-J glued": "glued",
        "x=1\n#SBATCH -J late": "t.sh",
        "#SBATCH -J one\n#SBATCH -J two": "two",
        "#SBATCH -J=eq": "=eq",
    }.items():
        assert sbatch("t.sh", header)["name"] == name
    status, said = sbatch("t.sh", "#SBATCH -J two words")
    assert status == 255 and "line 2" in said and "'words'" in said


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--nope", 255, "sbatch: unrecognized option '--nope'"),
        ("--gp=2", 255, "is ambiguous; possibilities: '--gpu-bind'"),
        ("-t 1h", 255, "sbatch: error: Invalid --time specification"),
        ("-a 5-1", 255, "--array"),
        ("--deadline=noon", 255, "--deadline cannot be honoured"),
        ("-m plane=2", 255, "--distribution"),
        ("-C 'fast*2'", 255, "--constraint"),
        ("-d after:1+5", 255, "--dependency"),
        ("-N 2 -w n1", 255, "--nodelist"),
        ("--mem=1G --mem-per-cpu=1G", 1, "mutually exclusive"),
        ("--wrap true", 1, "not permitted with --wrap"),
        ("-p nope", 1, "sbatch: error: Batch job submission failed: there is no queue 'nope'"),
        ("-C nope", 1, "nope"),
        ("--gres=tpu:1", 1, "tpu"),
        ("-M other", 1, "no cluster 'other'"),
        ("--mem=900T", 1, "Requested node configuration is not available"),
        ("--gres=gpu:9", 1, "Requested node configuration is not available"),
    ],
)
def test_refusals(sbatch, line, status, words):
    refused = sbatch(f"{line} t.sh", hold="")
    assert refused[0] == status and words in refused[1]


def test_what_has_no_field_is_noted_and_no_secret_is(sbatch):
    notes = sbatch("-q high --comment 'a b' --gpus-per-node=2 -C fast --export=ALL,K=secret t.sh secret")[
        "notes"
    ]
    assert [notes[name] for name in ("qos", "comment", "gres", "constraint")] == [
        "high",
        "a b",
        "gpu:2",
        "fast",
    ]
    assert notes["command"].endswith("/work/t.sh") and "secret" not in str(notes)


def test_sbatch_imports_little(cluster):
    code = (
        "import sys, os, re, json, time, _socket, __future__; before = set(sys.modules)\n"
        "sys.argv = ['sbatch', '-H', '-N1', '--mem=1G', '-t5', '--wrap=true']\n"
        "from rmgr.compat.main import main; assert main('slurm', 'sbatch', '/opt') == 0\n"
        "print(*(x for x in set(sys.modules) - before if not x.startswith('rmgr')), file=sys.stderr)"
    )
    env = {"RMGR_DIR": str(cluster.master.directory)}
    done = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and set(done.stderr.split()) <= {"errno", "pwd", "resource"}
