import os
import subprocess
import sys
from pathlib import Path

import pytest

from rmgr.main import COMMANDS
from tests.client.scripted import host, job, page, problem

OURS = [name for name, (module, _) in COMMANDS.items() if module.startswith("rmgr.cli.")]


@pytest.mark.parametrize("command", OURS)
def test_each_command_has_an_example(rmgr, command):
    status, out, _ = rmgr(*command.split(), "--help")
    assert status == 0 and f"rmgr {command}" in out.partition("example:")[2]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["sumbit"], "did you mean 'submit'"),
        (["token", "lst"], "did you mean 'list'"),
        (["summary"], "not a command; see rmgr --help"),
        (["submit", "--name", "\u201ca", "b\u201d", "--", "true"], "curly quote"),
        (["submit", "--env", "A=\u201ca", "b\u201d", "--", "true"], "curly quote"),
        (["submit", "--where", "\u2018mem>1G\u2019", "--", "true"], "curly quote"),
        (["submit", "--priority", "9" * 20, "--", "true"], "too large"),
        (["queue"], "queue pause"),
        (["jobs", "--stat", "done"], "did you mean '--state'"),
        (["jobs", "--state", "runing"], "did you mean 'running'"),
        (["kill", "train"], "not a job's id"),
        (["lock", "--for", "5"], "needs a unit"),
        (["why", "1", "2"], "unrecognized"),
        (["modify", "1"], "give an option"),
        (["start", "1"], "--urgent"),
    ],
)
def test_wrong_usage_exits_2_and_sends_nothing(rmgr, master, argv, message):
    status, out, err = rmgr(*argv)
    assert (status, out, master.seen) == (2, "", []) and message in err


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("--transfer", None),
        ("--nodes-list", None),
        ("--partition", None),
        ("-z", None),
        ("--user", None),
        ("--cpus", "--slots"),
        ("--tpus", None),
        ("--memory", "--mem"),
        ("--tiem", "--time"),
        ("--gpu", "--gpus"),
        ("--afterok", "--after-ok"),
    ],
)
def test_only_near_spellings_are_suggested(rmgr, typed, hint):
    said = rmgr("submit", typed, "--", "true").err.splitlines()[0]
    assert said.endswith(f"did you mean '{hint}'?" if hint else f"unknown option '{typed}'")


def test_a_refusal_exits_1_and_cannot_send_escape_codes(rmgr, master):
    master.on("GET /v1/hosts", problem("invalid", "no \x1b[2Jsuch"))
    assert rmgr("hosts") == (1, "", "rmgr: no \\x1b[2Jsuch\n")


@pytest.mark.parametrize(
    ("command", "expected"),
    [("jobs --json", 3), ("hosts", 3), ("lock", 3), ("wait 1", 125), ("run -- true", 125)],
)
def test_no_master_is_said_and_never_an_empty_list(rmgr, master, command, expected):
    master.stop()
    status, out, err = rmgr(*command.split())
    assert (status, out) == (expected, "") and "no master in reach" in err


def test_a_closed_pipe_is_quiet(spawn, master):
    master.on("GET /v1/jobs", page([job()]))
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn("jobs", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == (b"", 141)


@pytest.mark.parametrize("argv", [["submit", "--mem", "1G", "--", "true"], ["jobs", "1"]])
def test_the_common_commands_import_little(master, argv):
    master.on("POST /v1/jobs", job())
    master.on("GET /v1/jobs/1", job())
    code = (
        "import sys, os, argparse, json, locale, time, _socket, __future__; before = set(sys.modules)\n"
        f"from rmgr.main import main; assert main({argv}) == 0\n"
        "print(*(x for x in set(sys.modules) - before if not x.startswith('rmgr')), file=sys.stderr)"
    )
    # -S, since a virtual environment's start-up may import what the command must not.
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-S", "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0 and set(done.stderr.split()) <= {"errno", "pwd", "resource"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("su", "submit suspend"),
        ("token ''", "create list revoke"),
        ("lock --e", "--evict"),
        ("token create --r", "--role"),
        ("kill 4", "41"),
        ("jobs --all 4", "41"),
        ("kill -s ''", ""),
        ("lock --for ''", ""),
        ("up --hosts ''", ""),
        ("submit --hosts ''", "a"),
        ("submit --after-ok 5", "52"),
        ("jobs --host = ''", "a"),
        ("token create ada --role o", "operator"),
        ("query ''", "a"),
        ("query a ''", ""),
    ],
)
def test_bash_completes(rmgr, master, typed, offered):
    master.on("GET /v1/jobs", page([job("41"), job("52")]))
    master.on("GET /v1/hosts", page([host("a")]))
    script = f"""{rmgr("completion", "bash").out}
        rmgr() {{ "{sys.executable}" -m rmgr "$@"; }}
        COMP_WORDS=(rmgr {typed}); COMP_CWORD={len(typed.split())}
        _rmgr_complete; echo "${{COMPREPLY[*]}}" """
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == offered
