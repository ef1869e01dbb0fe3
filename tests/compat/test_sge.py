"""Grid Engine's commands against real daemons."""

import re
from xml.etree import ElementTree

import pytest

from tests.compat.installed import Site, masked, shared_text

CONFIG = """
[hosts."*"]
slots = 8
labels = ["fast"]
facts = { model = "x1", scratch = 100 }
[queues."all.q"]
[resources.matlab]
count = 2
[pes.rr]
slots = 64
allocation_rule = "round_robin"
start_command = "/bin/echo $pe_hostfile"
stop_command = "/bin/true"
accounting_summary = false
"""


def start(lab, *hosts):
    return Site(lab.start(CONFIG, hosts=hosts, default_queue='"all.q"'), "sge")


@pytest.fixture
def site(lab):
    return start(lab, "node1")


def test_a_parallel_script_gets_its_variables_files_and_qrsh(lab):
    site = start(lab, "a", "b")
    script = "#!/bin/false\n#$ -cwd -S /bin/sh # why\n#PBS -N no\nenv\n#$ -N par\ncat $PE_HOSTFILE >hosts\n"
    script += "$SGE_ROOT/bin/$ARC/qrsh -inherit -nostdin -V b 'echo $RMGR_HOST;' echo $1 >&2\nexit 3\n"
    (lab.work / "par.sh").write_text(script)
    done = site.run("qsub -sync y -pe mpi 10 -v \"A='x,y',B\" par.sh word", status=3, B="b", C="c")
    assert done.stdout == 'Your job 1 ("par") has been submitted\nJob 1 exited with exit code 3.\n'
    variables = site.variables("par.o1")
    expected = {"JOB_ID": "1", "NSLOTS": "10", "NHOSTS": "2", "PE": "mpi", "SGE_TASK_ID": "undefined"}
    assert (expected | {"A": "x,y", "B": "b", "SGE_O_WORKDIR": str(lab.work)}).items() <= variables.items()
    assert "C" not in variables
    assert (lab.work / "par.e1").read_text() == "b\nword\n"
    assert re.fullmatch(
        r"\w 8 all.q@\w UNDEFINED\n\w 2 all.q@\w UNDEFINED\n", (lab.work / "hosts").read_text()
    )
    assert "Following jobs do not exist" in site.run("qstat -j 1", status=1).stderr
    assert {"failed       0", "exit_status  3", "slots        10"} <= set(masked(site.out("qacct -j 1")))
    assert site.out("qstat") == ""


def test_arrays_holds_and_deletion(site, lab):
    reply = site.out(
        "qsub -cwd -h -N arr -t 1-5:2 -tc 1 -j y -o 'o.$JOB_ID.$TASK_ID'", input="echo $SGE_TASK_ID"
    )
    assert reply == 'Your job-array 1.1-5:2 ("arr") has been submitted\n'
    assert site.out("qsub -cwd -terse -hold_jid arr,gone,99 -N sum -b y cat o.1.\\*") == "2\n"
    assert [line.split()[4] for line in site.out("qstat").splitlines()[2:]] == ["hqw", "hqw"]
    site.run("qdel 1.3; qrls arr")
    lab.wait("2")
    assert (lab.work / "sum.o2").read_text() == "1\n5\n"
    assert re.findall(r"exit_status +(\d+)", site.out("qacct -j 1")) == ["0", "143", "0"]
    site.run("qdel 1; qdel arr")
    assert "does not exist" in site.run("qdel 99", status=1).stderr


def test_suspension_and_xml(site, lab):
    job = site.submit("qsub -cwd -terse -N '<a b&>' -b y sleep 600")
    lab.until(job, "running")
    site.run(f"qmod -sj {job}")
    assert site.out("qstat -s s").splitlines()[2].split()[2:5:2] == ["<a_b&>", "s"]
    assert site.out("qstat", RMGR_SUSPENDED_AS_RUNNING="1").splitlines()[2].split()[4] == "r"
    listed = ElementTree.fromstring(site.out("qstat -xml")).find("queue_info/job_list")
    assert (listed.findtext("JB_name"), listed.findtext("queue_name")) == ("<a b&>", "all.q@node1")
    assert ElementTree.fromstring(site.out("qhost -xml"))[1].get("name") == "node1"
    site.run(f"qmod -usj {job}; qdel -u {lab.job(job)['user']}")
    lab.wait(job)
    assert "exit_status  143" in site.out(f"qacct -j {job}")

    lab.master.kill()
    assert site.run("qstat", status=3, RMGR_OUTAGE_WAIT="0").stdout == ""
    assert "do not exist" not in site.run(f"qstat -j {job}", status=3, RMGR_OUTAGE_WAIT="0").stderr


def test_the_sites_own_resources(site):
    request = site.request("qsub -h -l matlab=2,fast,model=x1,scratch=50 -b y true")
    assert request["use"] == {"matlab": 2}
    assert request["where"] == '(fast) && (model == "x1") && (scratch >= 50)'
    assert "unknown resource 'nope'" in site.run("qsub -l nope=1 -b y true", status=1).stderr


def test_columns_match_the_original(site, lab):
    text = shared_text("sge/transcripts.txt")
    recorded = {
        name: masked(body.strip("\n"))
        for name, body in re.findall(r"(?ms)^===== (\S+)\n(.*?)(?=^===== |\Z)", text)
    }
    lab.until(site.submit("qsub -cwd -N par -pe mpi 4 -b y sleep 600"), "running")
    lab.until(site.submit("qsub -cwd -b y sleep 600"), "running")
    site.run(
        "qmod -sj 2; qsub -h -b y true; qdel 3; qsub -h -t 1-4 -b y true; qsub -N dep -hold_jid 1 -b y true"
    )

    def alike(lines):
        return {re.sub(r"0\.\d{5} (.{11})\S+ +", r"\1user ", line) for line in lines}

    for command, name in (("qstat", "qstat"), ("qstat -g t", "qstat-g-t")):
        assert alike(masked(site.out(command, RMGR_SUSPENDED_AS_RUNNING="0"))) <= alike(recorded[name])
    by_queue = masked(site.out("qstat -f"))
    assert alike(by_queue[:2] + by_queue[3:]) <= alike(recorded["qstat-f"])
    assert masked(site.out("qhost"))[:3] == recorded["qhost"][:3]
    assert masked(site.out("qconf -sp rr")) == recorded["qconf-sp-rr"]
    assert site.out("qconf -spl -sql").split() == ["mpi", "rr", "smp", "all.q"]
    keys = [line[:13] for line in masked(site.out("qacct -j 3"))]
    assert keys == [line[:13] for line in recorded["qacct-j"] if line[:13] in keys]


def test_a_job_goes_to_the_first_matching_queue_that_can_run_it(lab):
    queues = """
    [queues.gpu-closed]
    priority = 40
    enabled = false
    [queues.gpu-small]
    priority = 30
    hosts = "a"
    [queues.gpu-large]
    priority = 20
    hosts = "b"
    [hosts.a]
    slots = 1
    """
    site = Site(lab.start(CONFIG + queues, hosts=("a", "b"), default_queue='"all.q"'), "sge")
    for options, queue in (
        ("-q 'gpu*'", "gpu-small"),
        ("-q 'gpu*' -pe smp 4", "gpu-large"),
        ("-q gpu-closed,all.q", "all.q"),
        ("-l 'qname=*.q@b'", "all.q"),
        ("-q '*@b'", "gpu-large"),
    ):
        assert lab.wait(site.submit(f"qsub -cwd {options} -b y true"))["queue"] == queue
    assert "no queue matches 'cpu*'" in site.run("qsub -q 'cpu*' -b y true", status=1).stderr
    assert "<gpu-large>" in Site(lab, "lsf").out("bsub -q 'gpu-closed gpu-large' true")
