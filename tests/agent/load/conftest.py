import pytest

from tests.agent.load.standins import Puppet


@pytest.fixture
def puppet():
    started = []

    def start(name, cgroup=""):
        started.append(Puppet(name, cgroup))
        return started[-1]

    yield start
    for each in started:
        each.end()
