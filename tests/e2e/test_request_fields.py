"""Every field of a request goes in by the command line, the API and the Python client, and is read back."""

import base64
import itertools
import json
import os
import subprocess
from typing import NamedTuple

import msgspec
import pytest

from rmgr.client import Client, JobChanges, JobRequest
from rmgr.model.fields import Changeable, fields_of
from rmgr.model.snapshots import Chunk, Entry, Snapshot, digest_of
from rmgr.system.accounts import own_name
from tests.compat.installed import Site
from tests.e2e.lab import Lab, eventually, require_root

G = 2**30
CONFIG = f"""
[projects.x]
members = ["{own_name()}"]
[hosts.a]
labels = ["big"]
[queues.normal]
exclusive = true
[queues.night]
[resources.matlab]
count = 2
[modes.quiet]
enter = "true"
"""
SUBMIT = "rmgr submit --hold"
_LISTING = msgspec.msgpack.encode([Entry(b"sent", 0o100644, 0)])
ROOT_BLOB = msgspec.msgpack.encode(Snapshot(1, (Chunk(len(_LISTING), data=_LISTING),), ()))
SNAPSHOT = digest_of(ROOT_BLOB)


class Example(NamedTuple):
    # As JSON has it.
    value: object
    # Options of `rmgr submit`, or a whole line of shell.
    typed: str
    # Where the answer says it in another form.
    shown: object = None
    # Other fields that it needs.
    beside: dict | None = None


def encoded(data):
    return base64.b64encode(data).decode()


EXAMPLES = {
    "command": Example(["echo", "a b"], f"{SUBMIT} -- echo 'a b'"),
    "queue": Example("night", "-q night"),
    "project": Example("x", "--project x"),
    "reservation": Example("class", "--reservation class"),
    "name": Example("prep", "--name prep"),
    "depend": Example("done(1)", "--after-ok 1"),
    "begin": Example("2099-01-31T18:00:00Z", "--begin 2099-01-31T19:00+01:00"),
    "priority": Example(-5, "--priority -5"),
    "rerunnable": Example(True, "--rerunnable"),
    "notify": Example(["start", "fail"], "--notify start,fail"),
    "mail_to": Example(["ada", "bob@example.org"], "--mail-to ada,bob@example.org"),
    "slots": Example(2, "-n 2"),
    "max_slots": Example(8, "-n 1-8"),
    "mem": Example(G, "--mem 1G"),
    "mem_per_slot": Example(G, "--mem-per-slot 1G"),
    "mem_limit": Example(2 * G, "--mem-limit 2G"),
    "time": Example(5400, "--time 1h30m"),
    "gpus": Example(2, "--gpus 2"),
    "gpu_model": Example("A100", "--gpu-model A100"),
    "gpu_mem": Example(40 * G, "--gpu-mem 40G"),
    "scratch": Example(G, "--scratch 1G"),
    "where": Example("big", "--where big"),
    "order": Example(["-mem", "ut"], "--order=-mem,ut"),
    "mem_per_host": Example(G, "--mem-per-host 1G"),
    "tasks": Example(3, "--tasks 3"),
    "cpus_per_task": Example(2, "--cpus-per-task 2"),
    "tasks_per_host": Example(2, "--tasks-per-host 2"),
    "min_hosts": Example(2, "--host-count 2"),
    "max_hosts": Example(4, "--host-count 2-4"),
    "gpus_per_task": Example(1, "--gpus-per-task 1"),
    "gpus_per_job": Example(2, "--gpus-per-job 2"),
    "whole_hosts": Example(True, "--whole-hosts"),
    "singleton": Example(True, "--singleton"),
    "warn_to": Example("tasks", "--warn USR1@5m --warn-to tasks", beside={"warn": "USR1@5m"}),
    "pe": Example("smp", "--pe smp"),
    "slots_per_host": Example(1, "--slots-per-host 1"),
    "exclusive": Example(True, "--exclusive"),
    "mode": Example("quiet", "--mode quiet"),
    "script": Example("#!/bin/sh\nid\n", rf"printf '#!/bin/sh\nid\n' | {SUBMIT} -"),
    "script_base64": Example(
        encoded(b"#!/bin/sh\nid \xe9\n"), rf"printf '#!/bin/sh\nid \351\n' | {SUBMIT} -"
    ),
    "programs": Example(["/bin/true"], "bsub -H /bin/true"),
    "use": Example({"matlab": 2}, "--use matlab=2"),
    "hosts": Example(["a"], "--hosts a", shown=[{"name": "a"}]),
    "array": Example("1-9:2%3", "--array 1-9:2%3"),
    "each": Example(
        {"columns": ["x"], "rows": [["a"]]},
        rf"printf 'x\na\n' | {SUBMIT} --each - -- echo {{x}}",
        shown=["x"],
    ),
    "hold": Example(True, "--hold"),
    "retries": Example(3, "--retries 3"),
    "env": Example({"K": "v"}, "--no-inherit-env --env K=v"),
    "env_base64": Example([encoded(b"K=\xe9")], rf"K=$(printf '\351') {SUBMIT} -- true"),
    "env_patterns": Example({"LSB_JOBID": "%A"}, "bsub -H true"),
    "ulimits": Example({"stack": 2**22}, f"ulimit -S -s 4096; {SUBMIT} -- true"),
    "terminal": Example(
        {"rows": 7, "columns": 9}, "script -qc 'stty rows 7 cols 9; rmgr run --pty --hold -- true'"
    ),
    "notes": Example({"project": "x"}, "bsub -H -P x true"),
    "cwd": Example("/usr", "--cwd /usr"),
    "stdout": Example("/tmp/%j.out", "-o /tmp/%j.out"),
    "stderr": Example("/tmp/%j.err", "-e /tmp/%j.err"),
    "stdin": Example("/dev/zero", "--stdin /dev/zero"),
    "append": Example(True, "--append"),
    "attach": Example(True, "rmgr run --hold -- true"),
    "umask": Example(0o027, f"umask 027; {SUBMIT} -- true"),
    "group": Example("daemon", f"setpriv --regid daemon --keep-groups {SUBMIT} -- true"),
    "suspend_signal": Example(10, "--suspend-signal USR1"),
    "send": Example(["sent"], "--send sent", beside={"snapshot": SNAPSHOT}),
    "keep": Example(["*.csv", "out"], "--send sent --keep '*.csv' --keep out", beside={"snapshot": SNAPSHOT}),
    "snapshot": Example(SNAPSHOT, "--send sent"),
    "warn": Example("USR1@5m", "--warn USR1@5m"),
    "grace": Example(90, "--grace 90s"),
    "checkpoint": Example("ckpt", "--checkpoint ckpt"),
    "image": Example("docker://python:3.12", "--image docker://python:3.12"),
    "move_after": Example(60, "--move-after 1m"),
    "kill_signal": Example(2, "--kill-signal INT"),
}


@pytest.fixture(scope="module")
def site():
    lab = Lab()
    try:
        lab.start(CONFIG)
        lab.rmgr("reserve", "a", "--name", "class", "--from", "+1d", "--for", "1h", "--projects", "x")
        lab.submit("true", hold=True)
        lab.api("PUT", f"/v1/blobs/{SNAPSHOT}", ROOT_BLOB)
        (lab.work / "sent").touch()
        (lab.work / "sent").chmod(0o644)
        os.utime(lab.work / "sent", (0, 0))
        yield Site(lab, "lsf")
    finally:
        lab.close()


def read_back(site, id, name):
    job, private = site.lab.job(id), site.lab.api("GET", f"/v1/jobs/{id}/environment")
    return (job | job["request"] | private | {"hold": job["held"]})[name]


def check(site, id, name):
    example, found = EXAMPLES[name], read_back(site, id, name)
    if isinstance(example.value, dict) and not example.shown:
        # A command may add entries of its own.
        found = {key: found.get(key) for key in example.value}
    assert found == (example.shown or example.value)


def body(name):
    return {"command": ["true"], "hold": True, name: EXAMPLES[name].value, **(EXAMPLES[name].beside or {})}


def test_every_field_has_an_example_that_is_not_its_default():
    assert set(EXAMPLES) == set(JobRequest.__struct_fields__)
    for name, example in EXAMPLES.items():
        assert (
            msgspec.json.encode(msgspec.json.decode(json.dumps({name: example.value}), type=JobRequest))
            != b"{}"
        )


def test_by_the_api(site):
    for name in EXAMPLES:
        check(site, site.lab.api("POST", "/v1/jobs", body(name))["id"], name)


def test_by_the_client(site, monkeypatch):
    monkeypatch.setenv("RMGR_DIR", str(site.lab.master.directory))
    with Client() as client:
        for name in EXAMPLES:
            job = client.submit(msgspec.json.decode(json.dumps(body(name)), type=JobRequest))
            check(site, job.id, name)
            assert msgspec.json.decode(msgspec.json.encode(job.request)) == site.lab.job(job.id)["request"]


def test_by_the_command_line(site):
    require_root()
    numbers = itertools.count(int(site.lab.submit("true", hold=True)) + 1)
    for (name, example), number in zip(EXAMPLES.items(), numbers, strict=False):
        line = f"{SUBMIT} {example.typed} -- true" if example.typed.startswith("-") else example.typed
        with subprocess.Popen(
            ["sh", "-c", line], env=site.env, cwd=site.lab.work, stdin=subprocess.PIPE
        ) as command:
            try:
                path = f"/v1/jobs/{number}"
                eventually(lambda path=path: site.lab.request("GET", path)[0] == 200, line)
                check(site, number, name)
            finally:
                # `rmgr run` waits for it.
                site.lab.request("POST", f"{path}/kill", {})
                command.wait(30)


def test_what_can_be_changed_is_changed_each_way(site, monkeypatch):
    monkeypatch.setenv("RMGR_DIR", str(site.lab.master.directory))
    with Client() as client:
        for name in fields_of(Changeable):
            change = json.dumps({name: EXAMPLES[name].value}).encode()
            ids = [site.lab.submit("true", hold=True) for _ in range(3)]
            site.run(f"rmgr modify {ids[0]} {EXAMPLES[name].typed}")
            site.lab.api("PATCH", f"/v1/jobs/{ids[1]}", change)
            client.modify(ids[2], msgspec.json.decode(change, type=JobChanges))
            for id in ids:
                check(site, id, name)
