"""LSF's commands against real daemons."""

import json
import re
import signal
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from rmgr.client import Client
from tests.compat.installed import Site, masked, shared_text
from tests.e2e.lab import eventually

CONFIG = """
[groups]
pair = "a,b"
[hosts."*"]
slots = 8
[queues.normal]
priority = 30
[queues.ext]
priority = 20
"""


@pytest.fixture
def site(lab):
    return Site(lab.start(CONFIG), "lsf")


def stat(site, job, **env):
    return site.out(f"bjobs -noheader -o stat {job}", **env).strip()


def test_a_script_is_copied_and_runs_with_lsf_variables_and_files(site, lab):
    script = "#BSUB -J scripted\n#BSUB -q ext\n#BSUB -n 2\n#BSUB -o out.%J\nenv\n#BSUB -P late\n"
    assert site.out("bsub", input=script, MINE="kept") == "Job <1> is submitted to queue <ext>.\n"
    assert lab.wait("1")["request"]["notes"]["project"] == "late"
    expected = {"LSB_JOBID": "1", "LSB_JOBINDEX": "0", "LSB_HOSTS": "a a", "LSB_MCPU_HOSTS": "a 2 "}
    expected |= {"LSB_JOBNAME": "scripted", "LSF_BINDIR": f"{site.home}/bin", "MINE": "kept"}
    assert expected.items() <= site.variables("out.1").items()

    (lab.work / "job.sh").write_text(script)
    reply = site.out("bsub -H -q normal -env none -env \"A='x, y'\" job.sh; rm job.sh", MINE="lost")
    assert reply == "Job <2> is submitted to queue <normal>.\n"
    assert stat(site, 2) == "PSUSP"
    site.run("bresume 2")
    lab.wait("2")
    assert (site.variables("out.2")["A"], site.variables("out.2").get("MINE")) == ("x, y", None)


def test_commands_go_to_a_shell_and_output_is_appended_unless_asked(site, lab):
    for option in ("-o", "-o", "-oo", "-o"):
        site.run(f"""bsub -K {option} log printf '%s/' '$LSB_JOBID' "it's one" """)
    assert (lab.work / "log").read_text() == "3/it's one/4/it's one/"
    done = site.run("mkdir logs; bsub -K -o logs -e logs/ 'echo bad >&2; exit 3'", status=3)
    assert done.stdout == "Job <5> is submitted to default queue <normal>.\n"
    assert done.stderr == "<<Waiting for dispatch ...>>\n<<Job is finished>>\n"
    assert (lab.work / "logs/5.err").read_text() == "bad\n"
    assert site.out("bpeek 5") == "<< output from stdout >>\n\n<< output from stderr >>\nbad\n"
    assert "Exited with exit code 3." in site.out("bjobs -l 5")
    assert "Project <default>" in site.out("bhist -l -a")


def test_interactive_jobs(site):
    done = site.run("bsub -I 'tr a-z A-Z; exit 2'", input="hello\n", status=2)
    assert done.stdout == "Job <1> is submitted to default queue <normal>.\nHELLO\n"
    assert done.stderr.endswith("<<Starting on a>>\n")
    assert "/dev/pts/" in site.run("bsub -Is tty").stdout


def test_arrays_and_dependencies(site, lab):
    site.submit("bsub -H -J 'make[1-5:2]%1' -o made.%I 'echo $LSB_JOBINDEX/$LSB_JOBINDEX_END'")
    site.submit("bsub -w 'ended(make)' -o all 'cat made.*'")
    assert site.out("bkill '1[3]'") == "Job <1[3]> is being terminated\n"
    site.run("bresume 1")
    lab.wait("2")
    assert (lab.work / "all").read_text() == "1/5\n5/5\n"
    listed = site.out("bjobs -noheader -o 'name stat' -aJ 'm*'")
    assert sorted(listed.splitlines()) == ["make[1] DONE", "make[3] EXIT", "make[5] DONE"]

    site.run("bsub -H -J 'never[1-2]' true; bkill -J never")
    assert stat(site, 3).split() == ["EXIT", "EXIT"]


def test_a_job_is_controlled_changed_and_requeued(site, lab):
    job = site.submit("bsub -R 'select[mem>99999999]' sleep 600")
    assert "99999999" in site.out("bjobs -p")
    assert len(site.out("bjobs -w -p").splitlines()) == 2
    site.run(f"bmod -Rn -W 1:30 -q ext {job}")
    assert lab.until(job, "running")["request"]["time"] == 5400
    assert "-o x cannot be changed" in site.run(f"bmod -o x {job}", status=255).stderr

    site.run(f"bstop {job}")
    assert (stat(site, job), stat(site, job, RMGR_SUSPENDED_AS_RUNNING="1")) == ("USUSP", "RUN")
    site.run(f"bresume {job}; lsadmin limlock")
    assert stat(site, job) == "SSUSP"
    assert (site.out("lsload").split()[-11], site.out("bhosts -w").split()[10]) == ("lockU", "closed_Lock")
    site.run(f"lsadmin limunlock; brequeue {job}")
    eventually(lambda: lab.job(job)["attempt"] == 2 and lab.job(job)["state"] == "running")
    assert "Pending: requeued by" in site.out(f"bhist -l {job}")

    site.run("bkill 0")
    lab.wait(job)
    assert "already finished" in site.run(f"bkill {job}").stderr
    assert "No matching job" in site.run("bkill 99", status=255).stderr


def test_json_for_toil_and_psij(site, lab):
    assert json.loads(site.out("bjobs -json -o jobid")) == {"COMMAND": "bjobs", "JOBS": 0, "RECORDS": []}
    assert site.run("bjobs -w").stderr == "No unfinished job found\n"
    lab.wait(site.submit("bsub -W 0.005 sleep 600"))
    ended, unknown = json.loads(site.out("bjobs -json -o 'stat exit_code exit_reason' 1 9"))["RECORDS"]
    assert (ended["STAT"], ended["EXIT_CODE"], ended["EXIT_REASON"][:13]) == ("EXIT", "143", "TERM_RUNLIMIT")
    assert unknown == {"JOBID": "9", "ERROR": "Job <9> is not found"}
    psij = site.out("bjobs -o 'JOBID STAT EXIT_REASON KILL_REASON SUSPEND_REASON' -json -a 1")
    assert list(json.loads(psij)["RECORDS"][0].values()) == ["1", "EXIT", "", "", ""]


def test_a_site_may_change_the_unit_of_bare_sizes(site, lab):
    (site.home / "conf/lsf.conf").write_text("LSF_UNIT_FOR_LIMITS=GB # ours\r\n")
    lab.rmgr("compat", "install", "lsf", site.home)
    request = site.request("bsub -H -R 'select[mem>4] rusage[mem=4]' true")
    assert (request["mem"], request["where"]) == (4 * 2**30, "mem > 4096M")
    assert "LSF_UNIT_FOR_LIMITS = GB" in site.out("badmin showconf mbd")


def test_a_name_cannot_forge_a_row(site):
    site.submit('bsub -H -J "$NAME" true', NAME="x\n99 DONE\x1b[2J")
    assert site.out("bjobs -noheader -o 'jobid name'") == "1 x\\n99 DONE\\x1b[2J\n"


def test_blaunch_and_hosts_by_group(lab):
    site = Site(lab.start(CONFIG, hosts=("a", "b")), "lsf")
    command = "export N=7; blaunch echo all \\$RMGR_HOST; blaunch -n b echo one \\$RMGR_HOST \\$N"
    site.run(f"bsub -K -m pair -n 4 -R 'span[ptile=2]' -o out '{command}'")
    assert sorted((lab.work / "out").read_text().splitlines()) == [*["all a"] * 2, *["all b"] * 2, "one b 7"]


def test_administration_and_what_snakemake_reads(site, lab):
    site.run("badmin hclose -C 'disk swap' a; badmin qclose ext; badmin qinact normal")
    assert lab.host()["closed"]["reason"] == "disk swap"
    assert [line.split()[2] for line in site.out("bqueues -noheader").splitlines()] == [
        "Open:Inact",
        "Closed:Active",
    ]
    assert site.run("bsub -q ext true", status=255).stderr.endswith("Job not submitted.\n")
    site.run("badmin hopen all; badmin qopen all; badmin qact all; bsub -K -q ext true")

    settings = dict(line.strip().split(" = ") for line in site.out("badmin showconf mbd").splitlines()[1:])
    name = site.out("lsclusters").splitlines()[1].split()[0]
    site.run(f"test -f {settings['LSF_CONFDIR']}/lsbatch/{name}/configdir/lsb.params")
    assert "RESOURCE_RESERVE_PER_TASK = N" in site.out("bparams -a")


def test_a_job_out_of_sight_never_reads_as_finished(site, lab):
    job = site.submit("bsub sleep 600")
    lab.until(job, "running")
    lab.agents["a"].kill()
    lab.until(job, "unknown")
    assert (stat(site, job), site.out("bjobs -noheader").split()[2]) == ("RUN", "UNKWN")

    lab.master.kill()
    for line in ("bjobs", "bjobs -json -o jobid 1", "bkill 1", "bsub true"):
        done = site.run(line, status=3, RMGR_OUTAGE_WAIT="0")
        assert (done.stdout, "no master in reach" in done.stderr) == ("", True)
    waiting = subprocess.Popen(
        [site.home / "bin/bjobs", job], env=site.env, stdout=subprocess.PIPE, text=True
    )
    lab.master.start()
    assert "sleep 600" in waiting.communicate(timeout=60)[0]


def test_interrupting_the_wait_kills_the_job(site, lab):
    command = [site.home / "bin/bsub", "-K", "sleep 600"]
    options = {"env": site.env, "cwd": lab.work, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, **options) as bsub:
        assert b"Waiting" in bsub.stderr.readline()
        bsub.send_signal(signal.SIGINT)
        assert bsub.wait(60) == 130
    assert lab.wait("1")["state"] == "cancelled"


@pytest.mark.parametrize("line", ["bsub -H -M 100 -R 'select[mem>1] span[hosts=1]' true", "bjobs 1"])
def test_the_common_commands_import_little(site, line):
    site.submit("bsub -H true")

    def imported(command):
        return set(
            re.findall(r"\| +(\S+)$", site.run(command, PYTHONPROFILEIMPORTTIME="1").stderr, re.MULTILINE)
        )

    extra = imported(line) - imported(f"{sys.executable} -c pass")
    assert "rmgr.compat.main" in extra
    assert not extra & {"argparse", "msgspec", "typing", "dataclasses", "socket", "ssl", "asyncio", "shutil"}


def test_columns_match_the_original(lab):
    recorded = {}
    for command, out in re.findall(
        r"^\$ (.*?) *\n# .*\n--- stdout\n((?s:.*?))--- stderr", shared_text("lsf/transcripts.txt"), re.M
    ):
        recorded.setdefault(command, []).extend(masked(out))
    site = Site(lab.start(CONFIG, hosts=("hosta",)), "lsf")

    def shown(command):
        user, host = lab.job("1")["user"], lab.job("1")["request"]["notes"]["submit_host"]
        text = re.sub(rf"(?m)^(.{{8}}){user} {{1,{max(1, 8 - len(user))}}}", r"\1alice   ", site.out(command))
        return masked(
            re.sub(rf"(?m)^(.{{33}}\s?){host} {{1,{max(1, 12 - len(host))}}}", r"\1hosta       ", text)
        )

    lab.until(site.submit("bsub 'echo hello; sleep 900'"), "running")
    lab.until(site.submit("bsub -q ext -J a_rather_long_job_name sleep 900"), "running")
    for command in ("bjobs", "bjobs -w", "bjobs -r", 'bjobs -o "jobid stat queue user exec_host job_name"'):
        lines = [line.replace(lab.job("1")["user"], "alice") for line in shown(command)]
        assert set(lines) <= set(recorded[command]), command
    assert shown("bqueues")[2] in recorded["bqueues"]
    site.run("bkill 0")
    lab.wait("1"), lab.wait("2")
    for command in ("bhosts", "bhosts -w", "bqueues", "bqueues -w"):
        assert set(masked(site.out(command))) <= set(recorded[command]), command
    for command in ("lsload", "lsload -w", "lshosts", "lshosts -w"):
        heading, line = masked(site.out(command))
        assert heading == recorded[command][0]
        assert right_edges(line)[1:8] == right_edges(recorded[command][1])[1:8]
    assert masked(site.out("bhist -a"))[:2] == recorded["bhist -a"][:2]
    assert masked(site.out("bhosts -l"))[:2] == recorded["bhosts -l"][:2]


def right_edges(line):
    return [word.end() for word in re.finditer(r"\S+", line)]


def test_rusage_reserves_and_only_a_limit_kills(site):
    (site.lab.work / "grow.py").write_text(
        "import os, time\nheld = b'x' * 2**26\nwhile not os.path.exists('stop'): time.sleep(0.05)\n"
    )
    reserving = site.submit(f"bsub -R 'rusage[mem=10] order[-mem:cpu]' {sys.executable} grow.py")
    limited = site.submit(f"bsub -R 'rusage[mem=10]' -M 30 {sys.executable} grow.py")
    assert site.lab.wait(limited)["end_reason"] == "memory_limit"
    eventually(lambda: site.lab.job(reserving)["peak_mem"] > 2**26)
    (site.lab.work / "stop").touch()
    job = site.lab.wait(reserving)
    assert (job["state"], job["request"]["order"]) == ("done", ["-mem", "r1m"])
    assert site.out(f"bjobs -noheader -o memlimit {reserving}") == "-\n"


def test_bmod_changes_the_reservation_and_the_limit_apart(site):
    job = site.submit("bsub -H -M 100 -R order[mem] true")
    for change, expected in (
        ("-M 200", (200 * 2**20, None, ["mem"])),
        ("-R rusage[mem=50]", (50 * 2**20, 200 * 2**20, [])),
        ("-M 300", (50 * 2**20, 300 * 2**20, [])),
    ):
        site.out(f"bmod {change} {job}")
        request = site.lab.job(job)["request"]
        assert (request["mem"], request["mem_limit"], request["order"]) == expected
    assert "no index 'mme'" in site.run("bsub -R order[mme] true", status=255).stderr


def test_lists_show_recent_jobs_and_older_ones_stay_findable(site, lab):
    old = site.submit("bsub -J old true")
    ended = lab.wait(old)["ended_at"]
    held = site.submit("bsub -H true")

    def listed(command, **env):
        return site.out(f"{command} -noheader -o jobid", **env).split()

    assert listed("bjobs -a") == [held, old]
    eventually(lambda: listed("bjobs -a", RMGR_LIST_FINISHED="1s") == [held])
    assert listed("bjobs -aJ 'o*'", RMGR_LIST_FINISHED="1s") == [old]
    assert listed(f"bjobs {old}", RMGR_LIST_FINISHED="1s") == [old]
    assert "old" in site.out("bhist -a", RMGR_LIST_FINISHED="1s")
    assert "RMGR_LIST_FINISHED" in site.run("bjobs -a", status=255, RMGR_LIST_FINISHED="soon").stderr
    with Client(lab.url, token=lab.token("ada", "viewer")) as client:
        end = datetime.fromisoformat(ended)
        assert [job.id for job in client.jobs(since=end - timedelta(seconds=1))] == [old, held]
        assert [job.id for job in client.jobs(since=end + timedelta(seconds=1))] == [held]
