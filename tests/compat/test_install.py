"""`rmgr compat install`, and real directive lines through the installed commands."""

import re
import shlex
import subprocess
import sys

import pytest

from rmgr.compat.main import COMMANDS, main
from tests.compat.installed import Site, shared_text

# A site that has what the lines ask for.
CONFIG = """
[hosts."*"]
labels = ["a10", "a30", "a100", "l40", "h100", "gpu80gb", "cyclecloudmpi", "skylake", "sandybridge"]
facts = { model = "m", type = "t", ostype = "o", nodearray = "n", gpu_type = "g", x86-64-v = 4 }
[indices.scratch]
command = "echo 1"
every = "1h"
unit = "bytes"
[queues.normal]
exclusive = true
[resources]
matlab.count = 1
verilog.count = 1
"""
QUEUES = ("long", "oversubscribed", "c02613", "hpc", "bigmem", "idle", "casper", "main", "preempt")
# What each refusal names. Every other line is understood.
REFUSED = {
    "lsf": (
        "-alloc_flags",
        "1234567",
        "exit(tophat",
        "-a ",
        "${NUM_CPUS}",
        "ostype",
        "affinity",
        "-app",
        "array[*]",
    ),
    "sge": ("ccmpsuite", "starsuite", "tmpfs", "ppn=8", "02:50:00"),
    "pbs": ("mps", "@", "job_priority", "hello_pbs", "ppn20", "gpu002"),
}


def test_installing_needs_no_cluster_and_replaces_only_its_own_files(lab):
    home = lab.root / "it's here"
    nowhere = {"RMGR_DIR": str(lab.root)}
    for _ in range(2):
        lab.rmgr("compat", "install", "sge", home, env=nowhere)
    script = f". {shlex.quote(str(home / 'env.sh'))}; qsub -help"
    assert subprocess.check_output(["sh", "-c", script], text=True).startswith("usage: qsub")
    before = sorted(home.rglob("*"))
    assert "another dialect's" in lab.rmgr("compat", "install", "pbs", home, env=nowhere, status=1).stderr
    assert sorted(home.rglob("*")) == before


@pytest.mark.parametrize(("dialect", "command"), [(d, name) for d in COMMANDS for name in COMMANDS[d]])
def test_every_command_refuses_an_unknown_option(monkeypatch, capsys, tmp_path, dialect, command):
    monkeypatch.setenv("RMGR_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "argv", [command, "-Y", "-inherit"])
    assert main(dialect, command, str(tmp_path)) in (1, 255)
    assert ("option -- 'Y'" if dialect == "slurm" else "'-Y' is not supported") in capsys.readouterr().err


@pytest.mark.parametrize(("dialect", "marker"), [("lsf", "#BSUB|^-R"), ("sge", r"#\$"), ("pbs", "#PBS")])
def test_real_directives_are_understood_or_refused_by_name(lab, monkeypatch, capsys, dialect, marker):
    lines = [line for line in shared_text("directives.txt").splitlines() if re.search(marker, line)]
    site = Site(lab.start(CONFIG + "".join(f"[queues.{name}]\n" for name in QUEUES)), dialect)
    monkeypatch.setenv("RMGR_DIR", str(lab.master.directory))
    monkeypatch.chdir(lab.work)
    command = "bsub" if dialect == "lsf" else "qsub"
    monkeypatch.setattr(sys, "argv", [command, "-H" if dialect == "lsf" else "-h", "job"])
    refusals = {}
    for line in lines:
        (lab.work / "job").write_text(re.sub("^-R (.*)", r'#BSUB -R "\1"', line) + "\ntrue\n")
        status = main(dialect, command, str(site.home))
        out, err = capsys.readouterr()
        err = re.sub(".*no mail will come.*\n", "", err)
        assert (bool(status), out.count("\n")) == (bool(err), not err), line
        if status:
            refusals[line] = err
    for line, message in refusals.items():
        words = [word.rstrip("[*]") for word in REFUSED[dialect] if word in line]
        assert any(word in message or word.partition(":")[0] in message for word in words), (line, message)
    assert len(refusals) < len(lines) / 3
