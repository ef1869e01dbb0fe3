"""squeue, sacct, scancel, sinfo, scontrol and seff on real daemons, many against what the real ones printed."""

import os
import pty
import re
import subprocess

import pytest

from rmgr.compat.slurm.hostlists import expand
from rmgr.compat.slurm.states import state_of
from rmgr.model.errors import Refusal
from tests.compat.installed import Site, shared_text
from tests.e2e.lab import eventually, require_root

PEER = """
[hosts."*"]
slots = 4
mem = "8000M"
gpus = 2
labels = ["fast"]
[queues.normal]
kill_grace = "5s"
[queues.low]
[queues.urgent]
[projects.root]
members = ["root"]
"""
SUBMITIT = "sacct -o JobID,State,NodeList --parsable2 -j {}"
SNAKEMAKE = (
    "sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime 2020-01-01T01:00 "
    "--endtime now --name run"
)
SNAKEMAKE_SQUEUE = "squeue '--format=%i|%T' --states=all --noheader --name run"
PARSL = "sacct -X --noheader --format=jobid,state%20 --job {}"
PARSL_SQUEUE = "squeue --noheader --format='%i %t' --job {}"
NEXTFLOW = "squeue --noheader -o '%i %t' -t all -u $(id -un)"


def without_times(text):
    text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}|\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}", "DATE", text)
    return re.sub(r"\b\d\d:\d\d\.\d{3}|\b00:00:\d\d|(?<![\d:])(0|9|10):\d\d\b(?!:)", "TIME", text)


class Transcript:
    """Goes through one of its sections, in order."""

    def __init__(self, site, section):
        text = shared_text("slurm/transcripts.txt").partition(f"===== {section}.")[2].partition("\n=====")[0]
        self.site = site
        self.rest = re.findall(r"(?m)^\$ (.*)\n((?:(?![$#] |--- ).*\n)*)", text)

    def real(self, beginning):
        """The next command that begins so, with its stdout, its stderr and its exit status."""
        while not (entry := self.rest.pop(0))[0].startswith(beginning):
            pass
        lines = entry[1].splitlines(keepends=True)
        status = int(lines.pop()[6:-2]) if lines and lines[-1].startswith("[exit ") else 0
        errors = "".join(line[3:] for line in lines if line.startswith("2> ") and line[3:].strip())
        return entry[0], "".join(line for line in lines if not line.startswith("2> ")), errors, status

    def same(self, *beginnings, ids=None):
        """`ids` has ours for each of its own."""

        def ours(text):
            return re.sub(
                r"(?<![\w:%,\[-])\d+(?![:\]])|(?<=\d,)\d\d", lambda it: (ids or {}).get(it[0], it[0]), text
            )

        for beginning in beginnings:
            line, out, errors, status = self.real(beginning)
            done = self.site.run(ours(line), status=status)
            assert (without_times(done.stdout), done.stderr) == (without_times(ours(out)), ours(errors)), line

    def same_keys(self, beginning, but):
        """Each `Key=value` that is printed is the real one, in its order."""
        line, out, _, _ = self.real(beginning)
        real, ours = (
            dict(re.findall(r"(\S+?)=(\S*)", without_times(it))) for it in (out, self.site.out(line))
        )
        assert list(ours) == [key for key in real if key in ours]
        assert {key for key in ours if ours[key] != real[key]} <= set(but.split())
        return ours


@pytest.fixture
def peer(lab):
    require_root()
    lab.start(PEER, hosts=("n01", "n02"), name='"peer"', max_array_size=100001)
    (lab.work / "job.sh").write_text(
        "#!/bin/sh\n#SBATCH -J a-long-job-name -t 10 -c 2 --mem=1G\nsrun sleep 300\n"
    )
    return Site(lab, "slurm")


@pytest.fixture
def site(lab):
    lab.start('[hosts."*"]\nslots = 4\n[queues.normal]\nkill_grace = "1s"\n[queues.other]')
    return Site(lab, "slurm")


def at_a_terminal(site, line, stream="stdout"):
    ours, theirs = pty.openpty()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: theirs}
    done = subprocess.run(["sh", "-c", line], env=site.env, text=True, timeout=60, **streams)
    os.write(theirs, b"\0")
    read = b""
    while not read.endswith(b"\0"):
        read += os.read(ours, 2**16)
    shown = read[:-1].decode().replace("\r", "")
    os.close(ours)
    os.close(theirs)
    return done.returncode, shown if stream == "stdout" else done.stdout


def test_an_empty_cluster_looks_as_slurms(peer):
    real = Transcript(peer, "T1")
    real.same("squeue", "sinfo", "sinfo -o", "sinfo -s")
    line, out, _, _ = real.real("sinfo -N")
    # Without the size of the disk.
    assert [it[:60] + it[68:] for it in peer.out(line).splitlines()[1:]] == [
        it[:60] + it[68:] for it in out.splitlines()[1:]
    ]
    real.same("sinfo -h", "sacct")
    line, out, _, _ = real.real("scontrol show config")
    assert peer.out(line).splitlines()[:-1] == out.splitlines()[:-1]
    assert real.same_keys("scontrol show partition", but="PriorityTier PreemptMode")["Nodes"] == "n[01-02]"
    assert real.same_keys(
        "scontrol show node", but="Arch CPULoad NodeAddr Version OS FreeMem TmpDisk Partitions"
    )
    real.same("scontrol ping")
    real = Transcript(peer, "T6")
    real.same("squeue -t", "squeue -u", "sacct -o", "scontrol nope")
    Transcript(peer, "T8").same(
        "scontrol show hostnames", "scontrol show hostname ", "SLURM_NODELIST", "scontrol"
    )


@pytest.mark.slow
def test_jobs_are_listed_and_controlled_as_in_slurm(peer):
    lab, real = peer.lab, Transcript(peer, "T2")
    real.same("sbatch job.sh", "sbatch --parsable --hold", "sbatch --parsable -d")
    peer.run("sbatch --begin=now+1hour < job.sh; sbatch -H job.sh")
    eventually(lambda: (job := lab.job("1"))["steps"] and job["run_seconds"] >= 1)
    real.same("squeue", "squeue -l", "squeue -s", "squeue --noheader", "squeue --format")
    line, out, _, _ = real.real("squeue --me")
    assert without_times(peer.out(line)) == without_times(out).replace("/home/u/run", str(lab.work))
    real.same("squeue -j 1 -O", "squeue -M")
    shown = real.same_keys("scontrol show job", but="AllocNode:Sid Command WorkDir StdErr StdOut")
    assert (shown["Command"], shown["StdOut"]) == (f"{lab.work}/job.sh", f"{lab.work}/slurm-1.out")
    real.same("scontrol -o", "sinfo", "sacct", "sacct -o", "sacct -j")

    real = Transcript(peer, "T3")
    real.same("scontrol suspend", "squeue", "sacct", "scontrol resume", "scontrol resume", "scontrol update")
    assert lab.job("2")["request"]["time"] == 1200
    real.same("scontrol requeue 2")
    peer.run("scontrol update PartitionName=normal State=DOWN")
    real.same("scontrol requeue 1")
    lab.until("1", "pending")
    real.same("sacct -X -P", "sacct -X -P")
    assert "Requeue=1 Restarts=1 BatchFlag=1" in peer.out("scontrol show job 1")
    real.same("scancel 1", "scancel 3", "scancel 2", "scancel -v", "scancel 99999", "scancel --signal")
    assert peer.run("scancel abc", status=1).stderr.startswith("scancel: error: Invalid job id")
    real.real("scancel abc")
    real.same("scancel", *["squeue"] * 5, "sacct", "scontrol show", "scontrol requeue")
    assert peer.run("scontrol release 2", status=1).stderr in real.real("scontrol release")[2]
    real.same("sacct -X -j", "sacct -X --noheader", "squeue --format")
    peer.run("scontrol update PartitionName=normal State=UP; sbatch -H --wrap true")
    real.same("sbatch --parsable --no-requeue")
    lab.until("7", "running")
    real.same("scontrol requeue 7")


@pytest.mark.slow
def test_arrays_are_listed_as_in_slurm(peer):
    lab, real = peer.lab, Transcript(peer, "T4")
    peer.run("for n in 1 2 3 4 5 6 7 8; do rmgr submit --hold -- true; done; scancel -u root")
    peer.run("rmgr close n02")
    real.same("sbatch")
    lab.until("9.0", "running"), lab.until("9.1", "running")
    real.same("squeue")
    assert peer.out("squeue -r -h -o '%i %t %F %K'").splitlines() == [
        " ".join(words[:2] + words[3:]) for words in map(str.split, real.real("squeue -r")[1].splitlines())
    ]
    real.same("squeue --noheader", "sacct -o", "scancel 9_3", "squeue")
    line, out, _, _ = real.real("scontrol show job")
    ours = [it.partition(" ")[2] for it in peer.out(line).splitlines() if "ArrayTaskId=3" not in it]
    assert ours == [it.partition(" ")[2] for it in out.splitlines()]
    # An element's own number stands for it.
    assert peer.out("squeue -h -o %i -j $(squeue -h -o %A -j 9_1)") == "9_1\n"
    real.same("scancel 9")
    lab.wait("9")
    real.same("sacct")
    real.same("sbatch --parsable -H", "squeue", "sacct", ids={"12": "10"})


@pytest.mark.slow
def test_ends_are_accounted_as_in_slurm(peer):
    lab, real = peer.lab, Transcript(peer, "T5")
    peer.run("for n in $(seq 14); do rmgr submit --hold -- true; done")
    # rmgr would make the missing directory.
    (lab.work / "nodir").touch()
    for _ in range(4):
        peer.run(real.real("sbatch -W")[0] + " --mem=100", status=None)
    real.same("sacct -j 15,")
    line, out, _, _ = real.real("sacct -j 17")
    assert re.sub(r"\d+K", "", without_times(peer.out(line))) == without_times(out)
    real.same("sacct -j 15", "sacct -j 17.0", "sacct -j 17.7", "sacct -nu", "sacctmgr", "sshare")
    assert lab.job("18")["end_reason"] == "cannot_start"


def test_filters_formats_and_sorting(site):
    lab = site.lab
    lab.submit(
        "true", name="b", hold=True, time=3600, queue="other", notes={"account": "x", "comment": "a\x1bb"}
    )
    lab.submit("true", name="a*", hold=True, time=90, depend="done(1)")
    lab.until(lab.submit("sleep 300", name="ab", slots=2, mem=2**30), "running")
    lab.wait(lab.submit("exit 3", name="over"))
    answers = {
        "squeue -ho %i": "2 3 1",
        "squeue -ho %i -S -l,i": "3 1 2",
        "squeue -ho %i -t pd,F -S i": "1 2 4",
        "squeue -ho %i -n 'a*'": "2",
        "squeue -ho %i -p other,none -A x": "1",
        "squeue -ho %i -w a --me": "3",
        "squeue -ho %k%%%E -j1,2 -Si": r"a\x1bb%(null) (null)%afterok:1",
        "squeue -h -j3 -O 'numcpus:|,tres-alloc:.5'": "2|cpu=2",
        "SQUEUE_FORMAT=%j squeue -h -t R": "ab",
        "sacct -nXo jobid": "3 4",
        "sacct -nXo jobid -s F -S now-1hour": "4",
        "sacct -nXo jobid -s r": "3",
        "sacct -nXo jobid -S 2020-01-01 -E 2020-01-02": "",
        "sacct -j4 -bP --delimiter=';'": "JobID;State;ExitCode 4;FAILED;3:0 4.batch;FAILED;3:0",
        "sacct -nXj3 -o ReqM,time,node --units=M": "1024M UNLIMITED a",
        "sinfo -ho %C/%T": "2/2/0/4/mixed",
        "sinfo -h -t idle -p other -o %P:%D": "other:0",
    }
    assert {line: " ".join(site.out(line).split()) for line in answers} == answers
    site.out(
        "squeue -t all -o %all; sacct -o all; sacct -l; sinfo -o %all; squeue --start; scontrol show job"
    )
    report = site.out("seff 4").splitlines()
    assert (report[0], report[3], report[4]) == ("Job ID: 4", "State: FAILED (exit code 3)", "Cores: 1")
    assert re.search(r"Cores per node: 2\n(.*\n){4}Memory Efficiency: [\d.]+% of 1.00 GB", site.out("seff 3"))
    assert site.run("seff 99", status=2).stderr == "Job not found.\n"
    for line in ("squeue -o %!", "squeue --json", "squeue -M far", "sacct -T", "scancel -n ''", "scancel ''"):
        assert "error: " in site.run(line, status=1).stderr


def test_scancel_chooses_jobs_and_who_gets_a_signal(site):
    lab = site.lab
    script = "trap 'echo >>got' USR1; touch ready; while :; do sleep 0.05; done"
    lab.submit(script, name="keep")
    lab.submit("sleep 300", name="sweep", array="1-5%1")
    lab.submit("true", name="swe*", hold=True)
    lab.submit("true", hold=True, notes={"qos": "low"})
    eventually((lab.work / "ready").exists)
    lab.until("2.1", "running")
    site.out("scancel -n 'swe*'; scancel -q low; scancel -t PD 2; scancel 1 -s USR1; scancel -b -s USR1 1")
    assert site.out("squeue -h -o %i") == "1\n2_1\n"
    eventually((lab.work / "got").exists)
    assert (lab.work / "got").read_text() == "\n"
    site.out("scancel -i 1", input="n\n")
    site.out("scancel --name=sweep -t running")
    assert (lab.wait("2")["state"], lab.job("1")["state"]) == ("cancelled", "running")


def test_scancel_ends_one_step_and_spares_the_jobs_of_others(site):
    lab = site.lab
    site.submit("sbatch --wrap 'srun sleep 300; touch after; sleep 300'")
    eventually(lambda: site.out("squeue -h -s 1.0 -o %i") == "1.0\n")
    site.out("scancel 1.0")
    eventually((lab.work / "after").exists)
    other = {"RMGR_URL": lab.url, "RMGR_TOKEN": lab.token("ada"), "RMGR_DIR": ""}
    for line in ("scancel 1", "scancel -u $(id -un)", "scontrol suspend 1"):
        assert "Access/permission denied" in site.run(line, status=1, **other).stderr
    site.out("scancel -p normal", **other)
    assert site.out("sacct -nP -o jobid,state -j 1").split() == [
        "1|RUNNING",
        "1.batch|RUNNING",
        "1.0|CANCELLED",
    ]


def test_scontrol_changes_jobs_and_nodes(site):
    lab = site.lab
    lab.submit("true", hold=True, time=600)
    lab.submit("true", array="1-9%2", name="sweep", depend="done(1)")
    site.out(
        "scontrol update job=1 timelimit+=5 Partition=other Name=new MinMemoryNode=1G; scontrol hold name=sweep"
    )
    site.out("scontrol update JobId=2 ArrayTaskThrottle=4 Dependency=afterany:1")
    assert site.out("squeue -h -Si -o '%i %P %j %l %m %r %E'").splitlines() == [
        "1 other new 15:00 1G JobHeldUser (null)",
        "2_[1-9%4] normal sweep UNLIMITED 0 JobHeldUser afterany:1",
    ]
    assert "Comment=x" in site.run("scontrol update JobId=1 Comment=x", status=1).stderr
    lab.until(lab.submit("sleep 300", rerunnable=True), "running")
    site.out("scontrol update NodeName=a State=DRAIN Reason='bad fan'")
    assert site.out("sinfo -h -R -o '%E %T %N'") == "bad fan draining a\n"
    site.out("scontrol update nodename=a state=down")
    lab.until("3", "pending")
    assert "State=IDLE+DRAIN" in site.out("scontrol show node a")
    site.out("scontrol update NodeName=a State=RESUME; scontrol release 1,2")
    assert lab.wait("2")["state"] == "done"


def test_a_job_that_requeues_itself_runs_again(site):
    script = "echo >>runs; [ -e again ] && exit; touch again; scontrol requeue $RMGR_JOB_ID; exit 255"
    job = site.lab.wait(site.lab.submit(script, env=site.env))
    assert (job["state"], job["restarts"], (site.lab.work / "runs").read_text()) == ("done", 1, "\n\n")
    assert site.out("sacct -nXDP -o state -j 1").split() == ["REQUEUED", "COMPLETED"]


def test_tools_wait_through_a_lock_and_an_eviction(site):
    lab = site.lab
    lab.until(lab.submit("sleep 300", name="run", rerunnable=True), "running")
    queries = (SUBMITIT, SNAKEMAKE, SNAKEMAKE_SQUEUE, PARSL, PARSL_SQUEUE, NEXTFLOW)

    def states():
        return [re.findall("[A-Z]+", site.out(line.format(1)).splitlines()[-1])[0] for line in queries]

    lab.api("PUT", "/v1/hosts/a/lock", {})
    assert states() == ["RUNNING", "SUSPENDED", "SUSPENDED", "RUNNING", "R", "S"]
    assert "RUNNING" in at_a_terminal(site, SUBMITIT.format(1), "stderr")[1]
    assert "SUSPENDED" in at_a_terminal(site, SUBMITIT.format(1))[1]
    assert "is locked by" in site.run("scontrol resume 1", status=1).stderr
    lab.api("PUT", "/v1/hosts/a/lock", {"evict": True})
    lab.until("1", "pending")
    assert states() == ["PENDING", "PENDING", "PENDING", "PENDING", "PD", "S"]
    lab.submit("true", name="run", array="1-2")
    site.out("scancel 1 2_1")
    assert site.out(SNAKEMAKE).split() == ["1|CANCELLED", "2_1|CANCELLED", "2_2|PENDING"]


@pytest.mark.parametrize(
    ("state", "end_reason", "words"),
    [
        ("unknown", None, "RUNNING RUNNING RUNNING RUNNING"),
        ("cancelled", "owner_killed", "PREEMPTED CANCELLED CANCELLED PREEMPTED"),
        ("failed", "host_lost", "NODE_FAIL FAILED FAILED NODE_FAIL"),
        ("failed", "time_limit", "TIMEOUT TIMEOUT TIMEOUT TIMEOUT"),
        ("failed", "memory_limit", "OUT_OF_MEMORY OUT_OF_MEMORY OUT_OF_MEMORY OUT_OF_MEMORY"),
    ],
)
def test_no_tool_takes_a_lost_host_for_success_or_waits_for_an_ended_job(state, end_reason, words):
    job = {"state": state, "finished": bool(end_reason), "end_reason": end_reason, "reasons": []}
    assert [state_of(job, tool) for tool in (None, "submitit", "snakemake", "parsl")] == words.split()


@pytest.mark.slow
def test_an_outage_is_told_to_people_and_costs_no_tool_its_jobs(site):
    lab = site.lab
    lab.until(lab.submit("sleep 300", name="run"), "running")
    lab.agents["a"].kill()
    lab.until("1", "unknown")
    assert at_a_terminal(site, "squeue -h -o %T") == (0, "UNKNOWN\n")
    assert (site.out(SNAKEMAKE), site.out("sinfo -ho %t")) == ("1|RUNNING\n", "down*\n")
    lab.master.kill()
    lines = [SNAKEMAKE, SNAKEMAKE_SQUEUE, PARSL.format(1), "scontrol show config", "scontrol ping"]
    waiting = ["sinfo -o %P", "scancel 1"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": site.env}
    started = [subprocess.Popen(["sh", "-c", line], **streams) for line in lines + waiting]
    assert at_a_terminal(site, "squeue") == (1, "")
    assert (
        "Unable to contact slurm controller" in site.run("scancel 1", status=8, RMGR_OUTAGE_WAIT="1ms").stderr
    )
    answers = [
        (process.communicate(timeout=60)[0][-8:], process.returncode) for process in started[: len(lines)]
    ]
    assert answers == [("", 0), ("", 0), ("", 1), ("", 1), ("is DOWN\n", 1)]
    lab.master.start()
    answers = [(process.communicate(timeout=60)[0], process.returncode) for process in started[len(lines) :]]
    assert answers == [("PARTITION\nnormal*\nother\n", 0), ("", 0)]


def test_lists_of_nodes_keep_their_order_case_and_zeros():
    assert expand("N[09-10,7] b,b") == ["N09", "N10", "N7", "b", "b"]
    for text in ("n[1", "n[2-1]", "n[a]", "n[1-999999999]", "n[1-9999]m[1-9999]"):
        with pytest.raises(Refusal):
            expand(text)
