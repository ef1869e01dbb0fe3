"""Options and directives as requests, with no cluster."""

from datetime import datetime

import pytest

from rmgr.compat import values
from rmgr.compat.lsf.expressions import dependency, selection
from rmgr.compat.lsf.request import GRAMMAR as BSUB
from rmgr.compat.lsf.request import LsfSubmission, combine
from rmgr.compat.options import Grammar, split_words
from rmgr.compat.pbs import qsub as pbs
from rmgr.compat.script import script_options
from rmgr.compat.sge import qsub as sge
from rmgr.frontend.script import read_script
from rmgr.model.conditions import parse_condition
from rmgr.model.errors import Refusal

M, G = 2**20, 2**30


def translate(dialect, line):
    grammar = {"lsf": BSUB, "sge": sge.GRAMMAR, "pbs": pbs.GRAMMAR}[dialect]
    given, others = grammar.read(split_words(line))
    assert others == []
    if dialect == "lsf":
        job = LsfSubmission(given, M)
        job.settle_amounts(lambda: False)
        job.draft.hosts = job.hosts
    else:
        job = sge.SgeSubmission(given) if dialect == "sge" else pbs.PbsSubmission([], given)
    fields = job.draft.body() | {"where": job.condition(), "queue": ",".join(job.queues) or None}
    return {name: value for name, value in fields.items() if value not in (None, [], ())}


@pytest.mark.parametrize(
    ("dialect", "line", "fields"),
    [
        ("lsf", "-W 0:5", {"time": 300}),
        ("lsf", "-W 1.5", {"time": 90}),
        ("lsf", "-W 2:30", {"time": 9000}),
        ("lsf", "-M 1048576KB", {"mem": G}),
        ("lsf", "-M 100 -R rusage[mem=500.0]", {"mem": 500 * M, "mem_limit": 100 * M}),
        ("lsf", "-R rusage[mem=500]", {"mem": 500 * M, "mem_limit": 0}),
        (
            "lsf",
            "-n 2 -R 'span[hosts=1] rusage[mem=1GB/task]'",
            {"slots": 2, "mem_per_slot": G, "mem_limit": 0},
        ),
        (
            "lsf",
            "-J Snakemake_a -R rusage[mem=350.0]",
            {"name": "Snakemake_a", "mem_per_slot": 350 * M, "mem_limit": 0},
        ),
        ("lsf", "-n4,8", {"slots": 4, "max_slots": 8, "pe": "mpi"}),
        ("lsf", "-gpu num=2:gmodel=TeslaK80-12G", {"gpus": 2, "gpu_model": "TeslaK80", "gpu_mem": 12 * G}),
        (
            "lsf",
            "-gpu gmem=20G:gmodel=A100_SXM4_80GB",
            {"gpus": 1, "gpu_model": "A100_SXM4_80GB", "gpu_mem": 20 * G},
        ),
        ("lsf", "-n 8 -R span[ptile=4] -gpu num=1/task", {"slots": 8, "slots_per_host": 4, "gpus": 4}),
        ("lsf", "-n 2 -R span[ptile=72]", {"slots": 2}),
        ("lsf", "-nnodes 2 -n 6", {"slots": 6, "slots_per_host": 3}),
        ("lsf", "-nnodes 1", {"slots": 1}),
        ("lsf", "-J 'a.b[1-24:2,30]%8'", {"name": "a.b", "array": "1-24:2,30%8"}),
        ("lsf", "-J 'rule(a:b=c)[x]'", {"name": "rule(a:b=c)[x]"}),
        ("lsf", "-R select[mem>10] -R rusage[tmp=2G]", {"where": "(mem > 10M) && (tmp >= 2048M)"}),
        ("lsf", "-R 'select[defined(vcs)] rusage[vcs=2:duration=1]'", {"where": "true", "use": {"vcs": 2}}),
        ("lsf", "-m 'a b+2 c+'", {"hosts": ["b", "c", "a"]}),
        ("lsf", "-P x -B -N", {"notify": ["start", "end"]}),
        ("lsf", "-Ne -u ada", {"notify": ["fail"]}),
        ("lsf", "-u ada", {"notify": ["end"]}),
        ("lsf", "-u ada -o out", {}),
        ("sge", "-m b,eas", {"notify": ["start", "end", "fail", "suspend"]}),
        ("sge", "-m be -m n -M ada", {}),
        ("pbs", "-m afej", {"notify": ["fail", "end"]}),
        ("pbs", "-M ada", {"notify": ["fail"]}),
        ("pbs", "-M ada -m n", {}),
        ("lsf", "-R order[UT:-swap:Heat]", {"order": ["ut", "-swp", "Heat"]}),
        ("lsf", "-R order[mem] -m 'a b+'", {"hosts": ["b", "a"]}),
        ("sge", "-l h_rt=::30,h_vmem=2G -l h_rss=1g", {"time": 30, "mem_per_slot": 2 * G}),
        ("sge", "-l h_rt=600 -l h_rt=0:1:0", {"time": 60}),
        (
            "sge",
            "-l mem_free=2.0g",
            {"where": "mem >= 2000000000B", "mem_per_slot": 2 * 10**9, "mem_limit": 0},
        ),
        (
            "sge",
            "-l vf=1G,h_vmem=2G -pe smp 3",
            {"where": f"mem >= {G}B", "pe": "smp", "slots": 3, "mem_per_slot": G, "mem_limit": 6 * G},
        ),
        (
            "sge",
            "-l vf=1G,h_vmem=2G -pe smp 1-3",
            {"where": f"mem >= {G}B", "pe": "smp", "slots": 1, "max_slots": 3, "mem_per_slot": 2 * G},
        ),
        ("sge", "-pe 'mpi*' 4-", {"pe": "mpi*", "slots": 4, "max_slots": 9_999_999}),
        ("sge", "-pe smp -8", {"pe": "smp", "slots": 1, "max_slots": 8}),
        ("sge", "-q all.q@a,all.q@@gpu", {"queue": "all.q", "hosts": ["a", "@gpu"]}),
        ("sge", "-soft -l h_rt=5 -hard -l slots=2", {"slots": 2}),
        ("sge", "-notify -r y", {"suspend_signal": 10, "kill_signal": 12, "rerunnable": True}),
        ("sge", "-p -5 -r n", {"priority": -5, "rerunnable": False}),
        ("pbs", "-p -5 -r n", {"priority": -5, "rerunnable": False}),
        ("pbs", "-lwalltime=30:00", {"time": 1800}),
        (
            "pbs",
            "-l pmem=2gb,nodes=2:ppn=3:gpus=1",
            {"slots": 6, "slots_per_host": 3, "gpus": 1, "mem": 12 * G},
        ),
        ("pbs", "-l select=2:mem=1gb:mpiprocs=4", {"slots": 8, "slots_per_host": 4, "mem": 2 * G}),
        ("pbs", "-l select=2:ncpus=8:mpiprocs=2", {"slots": 16, "tasks_per_host": 2, "cpus_per_task": 4}),
        ("pbs", "-l select=3", {"slots": 3, "pe": "mpi"}),
        ("pbs", "-l place=scatter:exclhost,select=3", {"slots": 3, "slots_per_host": 1, "exclusive": True}),
        ("pbs", "-l select=2:ncpus=2,place=pack", {"slots": 4}),
        ("pbs", "-l nodes=a:ppn=2+b:ppn=2", {"slots": 4, "slots_per_host": 2, "hosts": ["a", "b"]}),
        ("pbs", "-W depend=afterok:1.rmgr:2[3],afterany:4[]", {"depend": "done(1) && done(2.3) && ended(4)"}),
        ("pbs", '-N="name" -q main@rmgr', {"name": "name", "queue": "main"}),
    ],
)
def test_options_become_fields(dialect, line, fields):
    assert translate(dialect, line) == fields


@pytest.mark.parametrize(
    ("dialect", "line", "named"),
    [
        ("sge", "-m end", "-m: 'end' is not some of the letters"),
        ("lsf", "-app x", "-app cannot"),
        ("lsf", "-outdir x", "-outdir cannot"),
        ("lsf", "-Y", "'-Y' is not supported"),
        ("lsf", "-n", "-n needs a value"),
        ("lsf", "-n ${N}", "-n: .* not expanded"),
        ("lsf", "-W 1:00:00", "-W: '1:00:00'"),
        ("sge", "-q a@x,b@y", "same hosts"),
        ("lsf", "-R affinity[core]", r"affinity\[core\]"),
        ("lsf", "-R order[!mem]", r"order\[!mem\]"),
        ("lsf", "-R span[hosts=2]", r"span\[hosts=2\]"),
        ("lsf", "-R select[mem>1", "brackets"),
        ("lsf", "-R 'rusage[a=1 || b=1]'", "rusage"),
        ("lsf", "-nnodes 2 -n 5", "-nnodes 2"),
        ("lsf", "-w 'exit(a[*], 0)'", r"exit\(a"),
        ("lsf", "-w 'done(1'", "parentheses"),
        ("lsf", "-b 2:30:12:00", "no such date"),
        ("sge", "-l h_cpu=60", "-l h_cpu"),
        ("sge", "-now y", "-now"),
        ("sge", "-t 5-1", "-t: '5-1'"),
        ("pbs", "-l select=1:ncpus=2+1:ncpus=4", "same share"),
        ("pbs", "-l select=2:ncpus=8:mpiprocs=3", "mpiprocs=3"),
        ("pbs", "-q main@elsewhere", "main@elsewhere"),
        ("pbs", "-W depend=beforeok:1", "beforeok"),
        ("pbs", "-W stagein=a@b:c", "stagein"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(dialect, line, named):
    with pytest.raises(Refusal, match=named):
        translate(dialect, line)


@pytest.mark.parametrize(
    ("lsf", "ours"),
    [
        ("model=XeonE5_2650v4 && !cloud", 'model == "XeonE5_2650v4" && !cloud'),
        ("maxmem>=4GB || it>10", "physmem >= 4096M || it > 10m"),
        ("500<mem && ut<0.5", "mem > 500M && ut < 0.5"),
        ("hname!='node-1' && type==any", "name != 'node-1' && true"),
    ],
)
def test_selections(lsf, ours):
    assert selection(lsf, M) == ours


@pytest.mark.parametrize(
    ("lsf", "ours"),
    [
        ("12 && !exit(13[2])", "done(12) && !failed(13.2)"),
        ("done(array[*]) || (ended('a b*'))", 'done("array"[*]) || (ended("a b*"))'),
        ('numdone(7, *) && "prep"', 'done(7) && done("prep")'),
    ],
)
def test_dependencies(lsf, ours):
    assert dependency(lsf) == ours
    assert parse_condition(ours).operands


def test_the_command_line_beats_directives_and_the_first_directive_the_rest():
    directives = [("-J", "a[1-2]"), ("-J", "b"), ("-oo", "x"), ("-R", "p"), ("-R", "q"), ("-env", "all")]
    assert combine(directives, [("-o", "y"), ("-env", "A=1")]) == [
        ("-J", "a[1-2]"),
        ("-R", "p"),
        ("-R", "q"),
        ("-env", "all"),
        ("-o", "y"),
        ("-env", "A=1"),
    ]
    assert pbs.PbsSubmission([("-l", "nodes=4,walltime=9")], [("-l", "select=1:ncpus=2")]).draft.body() == {
        "slots": 2,
        "time": 9,
    }


def test_switches_may_be_joined():
    assert Grammar("-a -w", "-J").read_all(["7", "-awJ", "-x"]) == ({"-a": "", "-w": "", "-J": "-x"}, ["7"])


SCRIPT = '#!/bin/sh\n#BSUB-J "a b#c"  # why\n  #BSUB -n 2\n##BSUB -x\n#-#BSUB -x\ntrue\n#BSUB -P late\n'


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r").encode(),
        SCRIPT.encode("utf-16"),
        SCRIPT.replace(" -", "\t-").replace("BSUB", "bsub").encode(),
        SCRIPT.replace(" -", "\N{NO-BREAK SPACE}-").encode(),
    ],
)
def test_a_script_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "job").write_bytes(saved)
    given = script_options(read_script(str(tmp_path / "job")), "#BSUB", BSUB)
    assert given == [("-J", "a b#c"), ("-n", "2"), ("-P", "late")]


@pytest.mark.parametrize("line", ["#BSUB \N{EN DASH}n 2", '#BSUB -J "open', "#BSUB -J two words"])
def test_a_malformed_directive_is_refused_with_its_line(line):
    with pytest.raises(Refusal, match="line 2 of the script"):
        script_options(f"#!/bin/sh\n{line}\n".encode(), "#BSUB", BSUB)


def test_a_time_without_a_year_is_the_next_one():
    moment = datetime.fromisoformat(values.packed_time("02292300"))
    assert (moment.month, moment.day, moment.hour) == (2, 29, 23)
    assert moment > datetime.now().astimezone()
    assert values.packed_time("9607172300.05").startswith("1996-07-17T23:00:05")


def test_a_percent_sign_in_a_path_stays_one():
    assert values.path_pattern("100%/%J_%I.%j", {"%J": "%A", "%I": "%a"}) == "100%%/%A_%a.%%j"
