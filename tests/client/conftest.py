import pytest

from tests.client.scripted import Scripted


@pytest.fixture
def serve(monkeypatch):
    """Starts scripted servers. No cluster of this machine's can be found meanwhile."""
    for name in ("RMGR_URL", "RMGR_TOKEN", "RMGR_CA", "RMGR_DIR", "RMGR_AGENT_DIR", "RMGR_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("rmgr.client.discovery.implied_dirs", list)
    servers = []

    def start(*args, **kwargs):
        servers.append(Scripted(*args, **kwargs))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def master(serve, tmp_path, monkeypatch):
    server = serve(tmp_path / "master")
    monkeypatch.setenv("RMGR_DIR", server.directory)
    return server
