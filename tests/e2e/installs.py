"""A fresh clone, a wheel and a git URL each give a working rmgr. Run by scripts/test-install, from HEAD."""

import subprocess
import sys

import pytest

from tests.e2e.lab import ROOT
from tests.e2e.test_readme import walk_the_first_screen

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def clone(lab):
    subprocess.run(["git", "clone", "--quiet", ROOT, lab.root / "clone"], check=True)
    return lab.root / "clone"


def test_a_fresh_clone(lab, clone):
    walk_the_first_screen(lab, clone)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout(lab, clone, source):
    programs = lab.root / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    package = f"git+file://{clone}"
    if source == "wheel":
        subprocess.run([programs / "pip", "wheel", "--quiet", "--no-deps", "-w", lab.root, clone], check=True)
        (package,) = lab.root.glob("rmgr_cluster-*.whl")
    subprocess.run([programs / "pip", "install", "--quiet", package], check=True)
    clone.rename(lab.root / "gone")

    lab.master = lab.daemon("up", [programs / "rmgr", "up", "--dir", lab.root / "up"]).start()
    env = lab.env | {"RMGR_DIR": str(lab.root / "up")}
    done = subprocess.run(
        [programs / "rmgr", "run", "--", "echo", "hello"], env=env, cwd=lab.work, capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b"hello\n")
    assert lab.request("GET", "/")[0] == 200
