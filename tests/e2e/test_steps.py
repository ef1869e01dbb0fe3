"""Steps, with real daemons."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.e2e.lab import Lab, eventually, missing
from tests.e2e.test_mpi import FLAVOURS

TWO = {"min_hosts": 2, "tasks_per_host": 2}
CATCHER = """import os, signal, sys, time
def say(word):
    with open("log", "a") as log:
        log.write(f"{word} {sys.argv[1]}{os.environ.get('RMGR_RANK', '')}\\n")
signal.signal(signal.SIGUSR1, lambda *_: say("usr1"))
signal.signal(signal.SIGUSR2, lambda *_: say("usr2"))
say("up")
if sys.argv[1] == "script":
    os.system("rmgr launch --per-host -- python catcher.py task &")
time.sleep(100)
"""


@pytest.fixture(scope="module")
def site():
    lab = Lab()
    try:
        yield lab.start('[hosts."*"]\nslots = 8\ngpus = 2', hosts=("a", "b"))
    finally:
        lab.close()


def output(site, script, **request):
    job = site.wait(site.submit(script, **request))
    return job, site.rmgr("logs", job["id"]).stdout


def logged(site, word):
    path = site.work / "log"
    return sorted(
        line.split()[1] for line in (path.read_text() if path.exists() else "").splitlines() if word in line
    )


def test_labels_files_gpus_and_records(site):
    script = """
        rmgr launch --label --gpus-per-task 1 -- sh -c 'printf "$RMGR_HOST $CUDA_VISIBLE_DEVICES"' | sort
        rmgr launch -o out/%t.txt -- sh -c 'echo $RMGR_RANK; echo oops >&2'; cat out/3.txt
        rmgr launch -o all.txt -- echo both; wc -l <all.txt
        rmgr launch --kill-on-bad-exit --name bad -- sh -c '[ $RMGR_RANK = 2 ] && exit 3; sleep 100'; echo $?
        rmgr launch -n 1 -- nosuch; echo $?
        echo typed | rmgr launch -n 1 --pty -- sh -c 'test -t 0 && read word && echo "got $word"' | grep -c 'got typed'
    """
    job, text = output(site, script, gpus=2, **TWO)
    assert text.splitlines() == [
        *("0: a 0", "1: a 1", "2: b 0", "3: b 1", "3", "oops", "4", "3"),
        *("rmgr: a: cannot run nosuch: No such file or directory", "127", "1"),
    ]
    steps = site.json("steps", job["id"])
    assert [(step["name"], step["exit_code"]) for step in steps[2:5]] == [
        ("echo", 0),
        ("bad", 3),
        ("nosuch", 127),
    ]
    page = site.api("GET", f"/v1/steps?jobs=999,{job['id']}&limit=4")
    rest = site.api("GET", f"/v1/steps?jobs=999,{job['id']}&cursor={page['next']}")
    assert page["items"] + rest["items"] == steps


def test_a_step_waits_for_a_share_that_comes_free_even_if_its_holder_is_killed(site):
    script = """
        rmgr launch --exact -- sh -c 'echo $$ >task; exec sleep 100' & holder=$!
        until [ -s task ]; do sleep 0.1; done
        rmgr launch --exact -- echo second 2>told & waiter=$!
        until [ -s told ]; do sleep 0.1; done
        kill -9 $holder; wait $waiter
        while kill -0 $(cat task) 2>/dev/null; do sleep 0.1; done
    """
    job, text = output(site, script)
    assert text.endswith("second\n") and "step 0" in (site.work / "told").read_text()
    assert [step["state"] for step in site.json("steps", job["id"])] == ["cancelled", "done"]


@pytest.mark.slow
def test_signals_and_the_warning_go_to_the_script_or_to_the_tasks_on_every_host(site):
    (site.work / "catcher.py").write_text(CATCHER)
    id = site.submit("exec python catcher.py script", time=1000, warn="USR2@500s", warn_to="tasks", **TWO)
    eventually(lambda: len(logged(site, "up")) == 3)
    site.rmgr("kill", "-s", "USR1", "--to", "tasks", id)
    eventually(lambda: logged(site, "usr1") == ["task0", "task1"])
    site.rmgr("kill", "-s", "USR1", "--to", "script", id)
    eventually(lambda: logged(site, "usr1") == ["script", "task0", "task1"])
    site.rmgr("modify", id, "--time", "500.1s")
    eventually(lambda: logged(site, "usr2") == ["task0", "task1"])
    site.rmgr("kill", id)


def test_a_job_requeues_itself(site):
    job, text = output(
        site, "echo $RMGR_ATTEMPT; [ $RMGR_ATTEMPT = 2 ] || rmgr requeue $RMGR_JOB_ID >/dev/null"
    )
    assert (job["state"], text.split()) == ("done", ["1", "2"])


@pytest.mark.slow
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_an_mpi_program_is_one_world(site, flavour):
    if not (mpicc := shutil.which(FLAVOURS[flavour].format("mpicc"))):
        missing(flavour)
    source = Path(__file__).with_name("allreduce.c")
    subprocess.run([mpicc, "-o", site.work / flavour, source], check=True, env=site.env | {"OMPI_CC": "gcc"})
    launch = "rm -f left*; touch stop; UCX_TLS=tcp,self OMPI_MCA_mpi_yield_when_idle=1"
    # The two hosts have one name and one /dev/shm, in which their ranks' files would clash.
    launch += " OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_pml=ob1 rmgr launch"
    for options in ("", "--map-by node", "--host-count 1 -n 4 --oversubscribe"):
        job, text = output(site, f"{launch} {options} -- ./{flavour}", **TWO)
        assert (job["state"], text.count("sum 10")) == ("done", 4), text
    one_fails = f"{launch} -- sh -c '[ $RMGR_RANK = 3 ] && exit 7; exec ./{flavour}'"
    assert output(site, one_fails, **TWO)[0]["exit_code"] == 7
