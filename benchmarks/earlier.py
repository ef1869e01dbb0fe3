"""Runs a benchmark on an earlier commit too, with that commit's own benchmark and this checkout's libraries."""

from __future__ import annotations

import compileall
import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace

from benchmarks.stack import ROOT, Figures


def measure_commit(commit: str, options: Namespace) -> Figures:
    command = [sys.executable, "-m", "benchmarks", options.name, "--json", "--no-peers"]
    command += ["--tiny"] * options.tiny + (["--count", str(options.count)] if options.count else [])
    with tempfile.TemporaryDirectory(prefix="rmgr-bench-") as tree:
        archive = subprocess.check_output(["git", "archive", "--end-of-options", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        compileall.compile_dir(tree, quiet=2)
        env = os.environ | {"PYTHONPATH": f"{tree}:{tree}/agent"}
        return dict(json.loads(subprocess.check_output(command, cwd=tree, env=env)))
