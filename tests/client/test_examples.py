"""The examples of docs/users/python-client.md, against a real cluster."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/users/python-client.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("cluster"))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RMGR_")}
    # Other tests keep every CPU busy, and background jobs would get next to none.
    (config := tmp_path_factory.mktemp("config") / "rmgr.toml").write_text(
        "[queues.normal]\nbackground = false"
    )
    command = [sys.executable, "-P", "-m", "rmgr", "up", "--dir", directory, "--config", config]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            assert any(line.startswith("ready") for line in cluster.stdout)
            yield variables | {"RMGR_DIR": directory}
        finally:
            cluster.send_signal(signal.SIGINT)
            cluster.communicate(timeout=30)


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_example_runs(environment, tmp_path, number):
    command = [sys.executable, "-c", EXAMPLES[number]]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
