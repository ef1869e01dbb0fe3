"""An unmodified mpirun in a dialect's job, over three agents in separate network namespaces."""

import pytest

from tests.compat.installed import Site
from tests.e2e.test_mpi import CONFIG, ENV, finish, mpirun  # noqa: F401

SUBMISSIONS = {
    "lsf": "bsub -n 5 -m 'a b c'",
    "slurm": "sbatch -n 5 -w a,b,c -o rmgr-1.out",
    "sge": f"qsub -pe mpi 5 -l 'hostname=a|b|c' -cwd -j y -o rmgr-1.out -v TMPDIR,{','.join(ENV)}",
}


@pytest.mark.parametrize("dialect", SUBMISSIONS)
def test_ranks_start_where_the_slots_are(network, mpirun, dialect):  # noqa: F811
    lab = network.start(CONFIG)
    script = f"EXPORTED=yes {mpirun} ./allreduce\n"
    finish(lab, Site(lab, dialect).submit(SUBMISSIONS[dialect], input=script, TMPDIR=str(lab.work), **ENV))


@pytest.mark.slow
@pytest.mark.parametrize("line", ["sbatch -W -o out --wrap '{}'", "salloc {} >out"])
def test_ranks_are_slurms_tasks_and_not_its_cpus(network, mpirun, line):  # noqa: F811
    lab = network.start('[hosts."*"]\nslots = 4')
    (lab.work / "stop").touch()
    site, command = Site(lab, "slurm"), line.replace(" ", " -w a,b --ntasks-per-node=2 -c 2 ", 1)
    # From outside, mpirun would have to be reached by the hosts' networks.
    for launcher in ("srun", mpirun) if "sbatch" in line else ("srun",):
        # An earlier run's files would let a rank leave early, which hangs MPICH.
        site.run("rm -f left*")
        site.run(command.format(f"{launcher} ./allreduce"), TMPDIR=str(lab.work), EXPORTED="yes", **ENV)
        ranks = sorted(it for it in (lab.work / "out").read_text().splitlines() if it.startswith("rank"))
        assert ranks == [f"rank {rank} on {host} ({host}) sum 10 yes" for rank, host in enumerate("aabb")]
    alone = f"srun -w a sh -c './allreduce && ./allreduce && {mpirun} ./allreduce'"
    assert site.run(alone, TMPDIR=str(lab.work), **ENV).stdout.count("rank 0 on a (a) sum 1") == 3
