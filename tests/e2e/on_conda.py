"""On a Python built for old systems, with an old SQLite. Run by scripts/test-conda."""

import ast
import importlib
import os
import sqlite3

from tests.e2e.lab import ROOT, Counter, eventually

# What they hold depends on the system on which Python was built.
PLATFORM_MODULES = (
    "errno",
    "fcntl",
    "mmap",
    "os",
    "resource",
    "select",
    "signal",
    "socket",
    "termios",
    "time",
)


def test_this_is_that_python_and_that_sqlite():
    assert not hasattr(os, "memfd_create")
    assert sqlite3.sqlite_version.startswith(os.environ["RMGR_TEST_SQLITE"])


def names_used(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported:
            yield node.value.id, node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, name.name) for name in node.names)


def test_the_source_names_nothing_that_this_python_lacks():
    lacking = [
        f"{path.relative_to(ROOT)}: {module}.{name}"
        for package in ("rmgr", "agent")
        for path in (ROOT / package).rglob("*.py")
        for module, name in names_used(path)
        if module in PLATFORM_MODULES and not hasattr(importlib.import_module(module), name)
    ]
    assert lacking == []


def test_a_cluster_runs_jobs_through_restarts_and_purges_them(lab, cgroup):
    lab.start(f"[modes.fast]\nenter = 'touch {lab.work}/entered'\nleave = 'true'", cgroup=cgroup)
    counter = Counter(lab)
    id = lab.submit(f"{counter.loop}; exit 7", mode="fast")
    counter.moves()
    assert (lab.work / "entered").exists()
    lab.rmgr("lock", "a")
    assert counter.stands_still()
    lab.rmgr("unlock", "a")
    for daemon in (lab.master, lab.agents["a"]):
        daemon.kill()
        daemon.start()
    counter.finish()
    assert lab.wait(id)["exit_code"] == 7
    assert lab.rmgr("run", "--", "cat", input="hello").stdout == "hello"
    lab.rmgr("wait", lab.rmgr("submit", "--array", "1-20", "--", "true").stdout.strip())
    assert lab.json("usage")[0]["attempts"] == 22
    lab.master.stop()
    lab.write_config(retention='"1s"')
    lab.master.start()
    eventually(lambda: lab.json("jobs", "--all") == lab.json("usage") == [])
