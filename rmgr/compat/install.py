"""`rmgr compat install`: a dialect's commands, and the files that tools look for, in a directory."""

from __future__ import annotations

import os
import re
import shlex
import sys
from pathlib import Path

from rmgr.client.transport import Connection
from rmgr.compat.main import COMMANDS
from rmgr.compat.sge import ARCH
from rmgr.frontend.arguments import Parser
from rmgr.frontend.output import say
from rmgr.model.errors import Refusal, invalid, quoted

_MARK = "# Written by `rmgr compat install {dialect}`."
_DEFAULT_CLUSTER = "rmgr"
# Older kernels cut a longer #! line.
_LONGEST_INTERPRETER = 125


def run(argv: list[str]) -> int:
    parser = Parser(
        "compat install",
        "Write the commands of Slurm, LSF, Grid Engine or PBS into DIR/bin, with the files that tools look\n"
        "for, and DIR/env.sh to source. Each dialect needs a directory of its own.",
        "rmgr compat install lsf /opt/rmgr-lsf && . /opt/rmgr-lsf/env.sh",
    )
    parser.value("dialect", read=str.lower, choices=list(COMMANDS))
    parser.value("directory", metavar="DIR")
    arguments = parser.read(argv)
    home = Path(os.path.abspath(os.path.expanduser(arguments.directory)))
    if ":" in str(home) or not str(home).isprintable():
        raise invalid(f"{quoted(str(home))} cannot be on PATH; choose a directory with a plainer name")
    try:
        install(arguments.dialect, home)
    except OSError as error:
        raise invalid(f"cannot write {error.filename or home}: {error.strerror}") from None
    count = len(COMMANDS[arguments.dialect])
    say(f"{count} commands are in {home}/bin; to use them: . {shlex.quote(str(home / 'env.sh'))}")
    return 0


def install(dialect: str, home: Path) -> None:
    mark = _MARK.format(dialect=dialect)
    files = {f"bin/{name}": _launcher(dialect, name, home, mark) for name in COMMANDS[dialect]}
    files["env.sh"] = f"{mark}\n{_exports(dialect, home)}"
    if dialect == "lsf":
        # The site may have changed these.
        files |= {name: text for name, text in _lsf_files(mark).items() if not (home / name).exists()}
    for name in files:
        _refuse_to_replace(home / name, mark)
    for name, text in files.items():
        _write(home / name, text, 0o777 if name.startswith("bin/") else 0o666)
    # Open MPI and MPICH look for $SGE_ROOT/bin/$ARC/qrsh.
    if dialect == "sge" and not os.path.lexists(link := home / "bin" / ARCH):
        link.symlink_to(".")


def _lsf_files(mark: str) -> dict[str, str]:
    try:
        cluster = Connection().get("/v1/cluster")
    except Refusal:
        cluster = {}
    name = cluster["name"] if re.fullmatch(r"\w[\w.-]*", cluster.get("name", "")) else _DEFAULT_CLUSTER
    per_task = "NY"[bool(cluster.get("lsf_reserve_per_slot"))]
    # No spaces in lsf.conf: dask cannot read them.
    settings = f"LSF_UNIT_FOR_LIMITS=MB\nLSB_JOB_MEMLIMIT=Y\nRESOURCE_RESERVE_PER_TASK={per_task}\n"
    parameters = f"Begin Parameters\nRESOURCE_RESERVE_PER_TASK = {per_task}\nEnd Parameters\n"
    return {
        "conf/lsf.conf": f"{mark}\n{settings}",
        f"conf/lsbatch/{name}/configdir/lsb.params": f"{mark}\n{parameters}",
    }


def _launcher(dialect: str, command: str, home: Path, mark: str) -> str:
    python = sys.executable
    start = f"#!{python}"
    if len(python) > _LONGEST_INTERPRETER or re.search(r"\s", python):
        # The second line is a command to the shell, and with the third a string to Python.
        start = f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n'''"
    call = f"main({dialect!r}, {command!r}, {str(home)!a})"
    return f"{start}\n{mark}\nfrom rmgr.compat.main import main\n\nraise SystemExit({call})\n"


def _exports(dialect: str, home: Path) -> str:
    variables: dict[str, dict[str, object]] = {
        "lsf": {
            "LSF_ENVDIR": home / "conf",
            "LSF_CONFDIR": home / "conf",
            "LSF_BINDIR": home / "bin",
        },
        "sge": {"SGE_ROOT": home, "SGE_CELL": "default"},
        "pbs": {"PBS_EXEC": home},
        "slurm": {},
    }
    lines = [f'export PATH={shlex.quote(str(home / "bin"))}:"$PATH"']
    lines += [f"export {name}={shlex.quote(str(value))}" for name, value in variables[dialect].items()]
    return "\n".join(lines) + "\n"


def _refuse_to_replace(path: Path, mark: str) -> None:
    if path.exists():
        with path.open("rb") as file:
            if mark.encode() not in file.read(8192):
                raise invalid(f"{path} is another dialect's or another program's; choose another directory")


def _write(path: Path, text: str, mode: int) -> None:
    """By a rename, since tools may be running the commands during an upgrade."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(os.fsencode(text))
    draft.replace(path)
