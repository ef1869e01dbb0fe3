"""An unmodified mpirun in a dialect's job, over three agents in separate network namespaces."""

import pytest

from tests.compat.installed import Site
from tests.e2e.test_mpi import CONFIG, ENV, finish, mpirun  # noqa: F401

SUBMISSIONS = {
    "lsf": "bsub -n 5 -m 'a b c'",
    "sge": f"qsub -pe mpi 5 -l 'hostname=a|b|c' -cwd -j y -o rmgr-1.out -v TMPDIR,{','.join(ENV)}",
}


@pytest.mark.parametrize("dialect", SUBMISSIONS)
def test_ranks_start_where_the_slots_are(network, mpirun, dialect):  # noqa: F811
    lab = network.start(CONFIG)
    script = f"EXPORTED=yes {mpirun} ./allreduce\n"
    finish(lab, Site(lab, dialect).submit(SUBMISSIONS[dialect], input=script, TMPDIR=str(lab.work), **ENV))
