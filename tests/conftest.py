import pytest

from tests.e2e.lab import Lab, has_cgroups, missing


@pytest.fixture
def lab():
    lab = Lab()
    yield lab
    lab.close()


@pytest.fixture(params=["cgroup", "signals"])
def cgroup(request):
    """Runs a test with and without cgroups."""
    if request.param == "cgroup" and not has_cgroups():
        missing("a writable version 2 cgroup")
    return request.param == "cgroup"
