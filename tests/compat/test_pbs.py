"""PBS's commands against real daemons."""

import json

import pytest

from tests.compat.installed import Site
from tests.e2e.lab import eventually


@pytest.fixture
def site(lab):
    return Site(lab.start('[hosts."*"]\nslots = 4\nlabels = ["skylake"]\n', hosts=("a", "b")), "pbs")


def test_a_torque_script(site, lab):
    script = "#PBS -N two\n#PBS -lnodes=2:ppn=2:skylake\ncd $PBS_O_WORKDIR\n#PBS -N late\nenv\n"
    assert site.out("qsub", input=script + "sort $PBS_NODEFILE >&2; exit 3") == "1.rmgr\n"
    lab.wait("1")
    expected = {"PBS_JOBID": "1.rmgr", "PBS_NP": "4", "PBS_ENVIRONMENT": "PBS_BATCH", "PWD": str(lab.work)}
    assert expected.items() <= site.variables("two.o1").items()
    assert (lab.work / "two.e1").read_text() == "a\na\nb\nb\n"
    assert site.out("qstat 1").splitlines()[2].split()[::4] == ["1.rmgr", "C"]
    assert "\n    exit_status = 3\n" in site.out("qstat -f 1")
    record = json.loads(site.out("qstat -x -f -F json 1.rmgr"))["Jobs"]["1.rmgr"]
    assert (record["job_state"], record["Exit_status"]) == ("F", 3)
    assert (site.out("qstat"), site.out("qdel '1.rmgr\n'")) == ("", "")
    assert "Unknown Job Id" in site.run("qstat 9", status=153).stderr


def test_arrays_and_dependencies(site, lab):
    assert site.out("qsub -h -t 0-1 -j oe -o t", input="echo $PBS_JOBID") == "1[].rmgr\n"
    site.submit("qsub -J 4-4 -W depend=afterokarray:1[] -o 'j.^array_index^'", input="echo $PBS_ARRAY_INDEX")
    assert site.out("qselect -s H") == "1[].rmgr\n2[].rmgr\n"
    assert len(site.out("qstat -t").splitlines()) == 5
    site.run("qrls '1[]'")
    site.run("qsub -W depend=afterany:2,block=true -d . -N all -- cat t-0 t-1 j.4")
    assert (lab.work / "all.o3").read_text() == "1[0].rmgr\n1[1].rmgr\n4\n"


def test_signals_and_cancellation(site, lab):
    job = site.submit("qsub -l select=1:ncpus=2:mem=1gb -- sleep 600")
    lab.until(job, "running")
    assert site.out("qselect -s EHRT") == "1.rmgr\n"
    site.run(f"qsig -s suspend {job}")
    assert "job_state = S" in site.out("qstat -f -1 @rmgr")
    site.run(f"qsig -s resume {job}; qdel all")
    lab.wait(job)
    assert "Exit_status = 265" in site.out(f"qstat -fx {job}")
    assert site.run("qsub -I -- tr a b", input="a\n").stdout.endswith("ready\n\nb\n")

    lab.master.kill()
    assert site.run("qselect", status=3, RMGR_OUTAGE_WAIT="0").stdout == ""


def test_nodes_queues_and_the_server(site, lab):
    site.run("pbsnodes -o -N repairs a")
    assert site.out("pbsnodes -l").split() == ["a", "offline"]
    assert "     np = 4\n     properties = skylake\n" in site.out("pbsnodes b")
    site.run("pbsnodes -c a")
    assert lab.host("a")["status"] == "ok"
    assert "PBSPro" not in site.out("pbsnodes --version")
    assert site.out("qstat -B -f").startswith("Server: rmgr\n")
    assert site.out("qstat -Q").splitlines()[2].split()[:5] == ["normal", "0", "0", "yes", "yes"]


def test_the_history_lists_recent_jobs_and_older_ones_stay_findable(site, lab):
    lab.wait(site.submit("qsub -N old", input="true"))
    assert "1.rmgr" in site.out("qstat -x")
    eventually(lambda: site.out("qstat -x", RMGR_LIST_FINISHED="1s") == "")
    for command in ("qstat -x 1", "qselect -x -N old"):
        assert "1.rmgr" in site.out(command, RMGR_LIST_FINISHED="1s")


def test_the_node_file_has_a_line_for_each_of_mpiprocs(lab):
    site = Site(lab.start('[hosts."*"]\nslots = 4', hosts=("a", "b")), "pbs")
    script = "echo $NCPUS $RMGR_SLOTS $(cat $PBS_NODEFILE)"
    site.run("qsub -W block=true -o out -l select=2:ncpus=4:mpiprocs=2", input=script)
    assert (lab.work / "out").read_text() == "4 8 a a b b\n"
