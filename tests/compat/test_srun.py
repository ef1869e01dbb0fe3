"""Jobs of sbatch, their steps, and srun and salloc outside a job, on two hosts."""

import os
import signal
import subprocess

import pytest

from tests.compat.installed import Site
from tests.e2e.lab import Lab, eventually, is_alive

TWO = "-N 2 --ntasks-per-node=2 -c 2"
WHO = "#!/bin/sh\necho $SLURM_PROCID $SLURM_LOCALID $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES\n"


@pytest.fixture(scope="module")
def site():
    lab = Lab()
    try:
        lab.start('[hosts."*"]\nslots = 4\ngpus = 2\n[hosts.n02]\nlabels = ["_2080ti"]', hosts=("n01", "n02"))
        (lab.work / "who").write_text(WHO)
        (lab.work / "who").chmod(0o755)
        yield Site(lab, "slurm")
    finally:
        lab.close()


def output(site, options, script, status=0, **env):
    said = site.run(f"sbatch --parsable -W {options}", input=f"#!/bin/bash\n{script}", status=None, **env)
    text = (site.lab.work / f"slurm-{said.stdout.strip()}.out").read_text()
    assert said.returncode == status, (text, said.stderr)
    return text.splitlines()


def latest(site):
    return site.lab.api("GET", "/v1/jobs?all=true&last=1")["items"][-1]


def variables(lines):
    return {name.removeprefix("SLURM_"): it for name, _, it in (line.partition("=") for line in lines)}


def test_the_variables_of_a_job_and_of_a_step(site):
    script = "env >job.env; srun bash -c '[ $SLURM_PROCID != 3 ] || env'; exit 3"
    stale = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_STEP_ID": "1", "SLURM_GPUS": "9"}
    step = variables(output(site, f"{TWO} --mem=100 --gpus-per-node=2 -J env", script, status=3, **stale))
    job = variables((site.lab.work / "job.env").read_text().splitlines())
    both = {
        **dict.fromkeys(("JOB_ID", "JOBID"), latest(site)["id"]),
        **dict.fromkeys(("NODELIST", "JOB_NODELIST"), "n[01-02]"),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES", "NTASKS_PER_NODE", "CPUS_PER_TASK", "GPUS_ON_NODE"), "2"),
        **dict.fromkeys(("NTASKS", "NPROCS", "CPUS_ON_NODE"), "4"),
        **dict.fromkeys(("ARRAY_JOB_ID", "GPUS", "RESTART_COUNT")),
        "TASKS_PER_NODE": "2(x2)",
        "JOB_CPUS_PER_NODE": "4(x2)",
        "MEM_PER_NODE": "100",
        "JOB_NAME": "env",
    }
    script_has = both | {"PROCID": "0", "NODEID": "0", "SLURMD_NODENAME": "n01", "STEP_ID": None}
    task_has = both | {
        "LOCALID": "1",
        "NODEID": "1",
        "SLURMD_NODENAME": "n02",
        "STEP_ID": "0",
        "GTIDS": "2,3",
    }
    assert {name: job.get(name) for name in script_has} == script_has
    assert {name: step.get(name) for name in task_has} == task_has


@pytest.mark.slow
def test_a_count_of_tasks_is_set_only_where_it_was_asked_for(site):
    script = "echo $SLURM_JOB_CPUS_PER_NODE $SLURM_TASKS_PER_NODE ntasks=$SLURM_NTASKS"
    for options, line in {
        "-N 2": "1(x2) 1(x2) ntasks=",
        "-n 5": "4,1 4,1 ntasks=5",
        "-c 2": "2 1 ntasks=",
        "--ntasks-per-node=2": "2 2 ntasks=2",
        "--exclusive": "4 4 ntasks=",
    }.items():
        assert output(site, options, script) == [line]


@pytest.mark.slow
def test_arrays_and_exports(site):
    wrap = "echo $SLURM_JOB_ID $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_MAX $A-$B; exit $SLURM_ARRAY_TASK_ID"
    id = site.run(
        f"sbatch --parsable -W -a 1-2 --export=A --wrap '{wrap}'", status=2, A="a", B="b"
    ).stdout.strip()
    assert (site.lab.work / f"slurm-{id}_2.out").read_text() == f"{int(id) + 3 * (10**10 + 1)} 2/2 a-\n"
    script = "export B=b; srun sh -c 'echo $A-$B'; srun --export=ALL,A=c sh -c 'echo $A-$B'"
    assert output(site, "--export=NONE", script, A="a") == ["-", "c-b"]


@pytest.mark.slow
def test_steps_are_placed_as_slurm_places_them(site):
    whole, bare = "4 0,1", "env -i PATH=$PATH RMGR_DIR=$RMGR_DIR SLURM_JOB_ID=$SLURM_JOB_ID srun"
    cases = {
        "srun -l": [f"{rank}: {rank} {rank % 2} n0{rank // 2 + 1} {whole}" for rank in range(4)],
        "srun -n 1": [f"0 0 n01 {whole}"],
        "srun -N 1 -n 1 -c 4 -w n02": [f"0 0 n02 {whole}"],
        "srun -n 2": [f"0 0 n01 {whole}", f"1 0 n02 {whole}"],
        "srun -N 2 -n 2 --input none": [f"0 0 n01 {whole}", f"1 0 n02 {whole}"],
        "srun --ntasks-per-node=1": [f"0 0 n01 {whole}", f"1 0 n02 {whole}"],
        "srun --exclusive --nodes 1 -x n01": [f"0 0 n02 {whole}", f"1 1 n02 {whole}"],
        "srun -m cyclic": [f"{rank} {rank // 2} n0{rank % 2 + 1} {whole}" for rank in range(4)],
        "srun --gpus-per-task=1": [f"{rank} {rank % 2} n0{rank // 2 + 1} 4 {rank % 2}" for rank in range(4)],
        f"{bare} -n1 --cpu-bind=q --cpus-per-task=2 --nodes=1": ["0 0 n01 2 0,1"],
        bare: [f"0 0 n01 {whole}", f"1 0 n02 {whole}"],
    }
    script = "".join(f"{line} ./who | sort\n" for line in cases)
    assert output(site, f"{TWO} --gpus-per-node=2", script) == [
        line for lines in cases.values() for line in lines
    ]


@pytest.mark.slow
def test_files_input_and_ends_of_steps(site):
    script = """
        srun -u -o o_%j_%2t.out -e /dev/null ./who; cat o_${SLURM_JOB_ID}_03.out
        echo hi | srun -l cat | sort | tail -1
        printf 'no end' | srun -n1 cat; echo '|'
        srun sh -c 'exit $SLURM_PROCID' 2>said; echo $?; sort said | tail -1
        srun -n1 sh -c 'kill -9 $$'; echo $?
        srun -n1 nope; echo $?
        srun -K sh -c '[ $SLURM_PROCID = 1 ] && exit 3; exec sleep 100' 2>/dev/null; echo $?
        srun -W 1 sh -c '[ $SLURM_PROCID = 1 ] || exec sleep 100' 2>/dev/null; echo $?
        for wrong in '-n 9' '-N 3' '-n1 -c 5' '-w n09'; do srun $wrong true 2>/dev/null; echo -n $?; done
    """
    assert output(site, TWO, script) == [
        *("3 1 n02 4", "3: hi", "no end|", "3", "srun: error: n02: task 3: Exited with exit code 3"),
        *("srun: error: n01: task 0: Killed", "137"),
        *("srun: error: n01: task 0: cannot run nope: No such file or directory", "2", "143", "143", "1111"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "step", "side_by_side"),
    [
        ("--mem-per-cpu=100", "", False),
        ("--mem-per-cpu=100", "--exact", True),
        ("--mem=400", "--exclusive", False),
        ("--mem=400", "--exclusive --mem=200", True),
        ("--mem=400", "--overlap", True),
        ("--gres=gpu:2", "--exclusive", False),
        ("--gres=gpu:2", "--exclusive --gres=gpu:1", True),
    ],
)
def test_which_steps_wait_for_one_another(site, job, step, side_by_side):
    script = f"""
        rm -f first; srun -n1 {step} sh -c 'touch first; exec sleep 100' 2>/dev/null &
        until [ -e first ]; do sleep 0.1; done
        srun -n1 -I0 {step} true 2>/dev/null; echo $?
    """
    assert output(site, f"-N 1 -n 2 {job}", script) == ["0" if side_by_side else "1"]


def test_srun_outside_a_job_makes_one_that_has_its_result(site):
    done = site.run(
        "srun -n 2 sh -c 'echo $SLURM_JOB_NAME $SLURM_NTASKS; exit $((SLURM_PROCID * 7))'", status=7
    )
    assert done.stdout == "sh 2\nsh 2\n" and "task 1: Exited with exit code 7" in done.stderr
    assert [latest(site)[name] for name in ("state", "exit_code", "steps")] == ["failed", 7, 1]


@pytest.mark.slow
def test_srun_outside_a_job_in_other_cases(site):
    site.run("srun sh -c 'kill -9 $$'", status=137)
    assert latest(site)["signal"] == 9
    assert (
        "got typed" in site.run("srun --pty sh -c 'test -t 0 && read it && echo got $it'", "typed\n").stdout
    )
    assert site.run("srun -N 2 --gpus-per-task=1 ./who | sort").stdout == "0 0 n01 1 0\n1 0 n02 1 0\n"
    assert site.run("srun -n2 sh -c '[ $SLURM_PROCID = 1 ] || srun -n1 echo inner'").stdout == "inner\n"
    assert "Unable to allocate resources" in site.run("srun --gres=gpu:9 true", status=1).stderr
    full = site.submit("sbatch -N 2 --exclusive --wrap 'sleep 100'")
    site.lab.until(full, "running")
    assert "Requested nodes are busy" in site.run("srun --immediate=1 true", status=1).stderr
    assert latest(site)["state"] == "cancelled"
    assert site.out(f"srun --jobid={full} --overlap -N 1 -n 1 ./who") == "0 0 n01 4 0,1\n"
    with start(site, "srun echo started") as waiting:
        assert "queued and waiting for resources" in waiting.stderr.readline()
        site.lab.rmgr("kill", full)
        out, err = waiting.communicate(timeout=60)
    assert out == "started\n" and "has been allocated resources" in err


def start(site, line):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(["sh", "-c", f"exec {line}"], env=site.env, cwd=site.lab.work, text=True, **pipes)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT", "kill"])
def test_srun_and_its_job_end_together(site, ending):
    with start(site, "srun sh -c 'echo $$; exec sleep 100'") as process:
        task, id = int(process.stdout.readline()), latest(site)["id"]
        if ending == "kill":
            site.lab.rmgr("kill", id)
        else:
            os.kill(process.pid, signal.Signals[ending])
        assert process.wait(60) != 0
    assert site.lab.wait(id)["state"] == ("failed" if ending == "SIGINT" else "cancelled")
    eventually(lambda: not is_alive(task))


def test_salloc_runs_its_command_here_with_the_jobs_variables(site):
    line = (
        "echo $SLURM_NTASKS $SLURM_JOB_NAME procid=$SLURM_PROCID job=$RMGR_JOB_ID; srun ./who | sort; exit 5"
    )
    done, job = site.run(f"salloc -n 2 sh -c '{line}'", status=5), latest(site)
    assert [text[:3] for text in done.stdout.splitlines()[1:]] == ["0 0", "1 1"]
    assert done.stdout.startswith("2 interactive procid= job=\n") and job["exit_code"] == 5
    assert done.stderr.splitlines()[-2:] == [
        f"salloc: {verb} job allocation {job['id']}" for verb in ("Granted", "Relinquishing")
    ]


def test_a_login_script_finds_these_commands(site):
    site.run("sbatch -W -o login.out", input="#!/bin/bash -l\nshopt -q login_shell && command -v srun\n")
    assert (site.lab.work / "login.out").read_text().splitlines()[-1] == f"{site.home}/bin/srun"


def test_a_feature_may_begin_with_a_digit(site):
    assert site.out("srun -C 2080ti printenv SLURMD_NODENAME; sinfo -h -n n02 -o %f") == "n02\n2080ti\n"


def test_a_trial_is_refused_where_no_host_could_take_the_job(site):
    for options in ("--gres=gpu:3", "-c 64"):
        assert "not available" in site.run(f"sbatch --test-only {options} --wrap true", status=1).stderr
    assert "would be accepted" in site.run("sbatch --test-only -N 2 --wrap true").stderr
    assert site.out("squeue -h; srun --mpi=list").splitlines()[:2] == ["MPI plugin types are...", "\tnone"]


def test_scontrol_takes_a_jobs_id_after_a_space(site):
    id = site.submit("sbatch -H --wrap true")
    site.run(f"scontrol update job {id} timelimit=2:00:00; scancel {id}")
    assert site.lab.job(id)["request"]["time"] == 7200


def test_a_task_gets_one_sigterm_when_its_job_is_cancelled(site):
    task = "trap 'echo TERM' TERM; touch trapped; until [ -e enough ]; do sleep 0.05; done; echo end"
    (site.lab.work / "task.sh").write_text(task)
    id = site.submit("sbatch -o once.out --wrap 'exec srun sh task.sh'")
    eventually((site.lab.work / "trapped").exists)
    site.run(f"scancel {id}")
    eventually(lambda: "TERM\n" in (site.lab.work / "once.out").read_text())
    site.lab.wait_for_ticks(10)
    (site.lab.work / "enough").touch()
    site.lab.wait(id)
    assert [it for it in (site.lab.work / "once.out").read_text().split() if it in ("TERM", "end")] == [
        "TERM",
        "end",
    ]
