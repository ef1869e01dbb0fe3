"""A real agent leaves vectors out once its master says that the cluster is large."""

import sys
from itertools import pairwise

from tests.e2e.lab import eventually

# It prints the sequence number of each datagram that it takes.
LARGE = """
import sys
from rmgr.core.jobs import orders
from rmgr.core.ops import liveness
from rmgr.main import main
orders.LARGE_CLUSTER, take = 1, liveness.take_vector
liveness.take_vector = lambda *given: print(given[2].sequence, flush=True) or take(*given)
del sys.argv[0]
main()
"""


def test_only_while_no_job_is_suspended(lab):
    lab.start(prefix=(sys.executable, "-c", LARGE))

    def last_gaps():
        numbers = [int(line) for line in lab.master.output.splitlines()[1:-1]]
        return [later - earlier for earlier, later in pairwise(numbers)][-4:]

    job = lab.submit("sleep 1000")
    lab.api("GET", f"/v1/jobs/{job}?until=started&wait=30")
    eventually(lambda: last_gaps() == [3] * 4, last_gaps)
    lab.api("PUT", "/v1/hosts/a/lock")
    eventually(lambda: last_gaps() == [1] * 4, last_gaps)
