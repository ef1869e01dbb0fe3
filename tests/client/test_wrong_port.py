"""A URL that names the agents' port of a real master."""

import asyncio

import pytest

from rmgr.client import AsyncClient, Client, Refusal
from tests.e2e.lab import Lab


@pytest.fixture(scope="module")
def lab():
    lab = Lab()
    try:
        lab.start(hosts=())
        yield lab
    finally:
        lab.close()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_agents_port_is_named_and_not_retried(lab, scheme):
    url = f"{scheme}://127.0.0.1:{lab.port + 1}"
    how = {"ca": f"{lab.master.directory}/ca.pem", "retry_seconds": float("inf")}
    with pytest.raises(Refusal, match="probably the agents' port"):
        Client(url, **how).queues()
    with pytest.raises(Refusal, match="probably the agents' port"):
        asyncio.run(AsyncClient(url, **how).queues())
