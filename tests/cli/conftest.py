import subprocess
import sys
from collections import namedtuple

import pytest

from rmgr.main import main
from tests.client.conftest import master, serve

__all__ = ["master", "serve"]

Result = namedtuple("Result", "status out err")


@pytest.fixture
def rmgr(master, capsys, tmp_path, monkeypatch):
    """Runs a command in this process, against the scripted master."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        try:
            status = main(list(argv))
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def spawn(master, tmp_path):
    """Starts a command as a process of its own."""
    processes = []

    def start(*argv, **how):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(
            subprocess.Popen([sys.executable, "-P", "-m", "rmgr", *argv], cwd=tmp_path, **pipes | how)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
