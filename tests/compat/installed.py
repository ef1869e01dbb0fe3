"""A dialect installed for a lab, and its commands run as a user who has sourced env.sh runs them."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.e2e.lab import ROOT

DATA = ROOT.parent / "shared" / "data"


def shared_text(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return (DATA / name).read_text()


class Site:
    def __init__(self, lab, dialect):
        self.lab, self.home = lab, Path(lab.root / dialect)
        lab.rmgr("compat", "install", dialect, self.home)
        env = lab.env | {"RMGR_DIR": str(lab.master.directory), "PWD": str(lab.work)}
        sourced = subprocess.check_output(
            ["sh", "-c", '. "$0"; env -0', self.home / "env.sh"], env=env, text=True
        )
        self.env = dict(item.split("=", 1) for item in sourced.split("\0") if item)

    def run(self, line, input="", status=0, timeout=90, **env):
        """A shell's command line. `status=None` takes any."""
        done = subprocess.run(
            ["sh", "-c", line],
            input=input,
            env=self.env | env,
            cwd=self.lab.work,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert status in (None, done.returncode), (line, done.returncode, done.stdout, done.stderr)
        return done

    def out(self, line, **options):
        """What a command that has nothing to warn of prints."""
        done = self.run(line, **options)
        assert done.stderr == "", line
        return done.stdout

    def submit(self, line, **options):
        """The id, found as dask finds it."""
        return re.search("[0-9]+", self.out(line, **options))[0]

    def request(self, line, **options):
        return self.lab.job(self.submit(line, **options))["request"]

    def variables(self, name):
        lines = (self.lab.work / name).read_text().splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)


def masked(text):
    """Lines without their trailing spaces, and with times reduced to their shape."""
    text = re.sub(r"[A-Z][a-z]{2} [ 0-9][0-9] [0-9]{2}:[0-9]{2}", "Mmm dd hh:mm", text)
    text = re.sub(r"[0-9]{2}/[0-9]{2}/[0-9]{4} [0-9:]{8}", "mm/dd/yyyy hh:mm:ss", text)
    return [line.rstrip() for line in text.splitlines()]
