import pytest

from tests.e2e.lab import Lab, has_cgroups, missing
from tests.e2e.network import Network


@pytest.fixture
def lab():
    lab = Lab()
    yield lab
    lab.close()


@pytest.fixture
def network(lab):
    network = Network(lab)
    yield network
    network.close()


@pytest.fixture(params=["cgroup", "signals"])
def cgroup(request):
    """Runs a test with and without cgroups."""
    if request.param == "cgroup" and not has_cgroups():
        missing("a writable version 2 cgroup")
    return request.param == "cgroup"
