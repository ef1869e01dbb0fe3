"""The `rmgr` command: finds the module of the command that was asked for, and imports only that.

A command's module has `run(argv) -> int`, where argv starts with the command's own name.
"""

from __future__ import annotations

import os
import sys

from rmgr import __version__
from rmgr.model.errors import Refusal, nearest, quoted

REFUSED, WRONG_USAGE, NO_MASTER = 1, 2, 3
_INTERRUPTED, _PIPE_CLOSED = 130, 141

# Heading -> command -> (module, summary).
GROUPS: dict[str, dict[str, tuple[str, str]]] = {
    "Jobs": {
        "submit": ("rmgr.cli.submit", "queue a script or a command, and print the job's id"),
        "run": ("rmgr.cli.run", "run a job with its input and output here"),
        "jobs": ("rmgr.cli.jobs", "list jobs"),
        "wait": ("rmgr.cli.wait", "wait for jobs to finish, and exit as they did"),
        "logs": ("rmgr.cli.logs", "print a job's output"),
        "fetch": ("rmgr.cli.files", "write the files that a job kept"),
        "files remove": ("rmgr.cli.files", "delete finished jobs' files from the store"),
        "files": ("rmgr.cli.files", "list what your jobs have in the file store"),
        "why": ("rmgr.cli.jobs", "explain why a job waits, is suspended or ended"),
        "steps": ("rmgr.cli.steps", "list a job's steps"),
        "stats": ("rmgr.cli.stats", "show what a job asked for and used, and a better request"),
        "shell": ("rmgr.cli.inside", "open a shell, or run a command, inside a running job"),
        "forward": ("rmgr.cli.inside", "reach a port of a job's host from this machine"),
        "kill": ("rmgr.cli.control", "end jobs, or send them a signal"),
        "suspend": ("rmgr.cli.control", "suspend running jobs"),
        "resume": ("rmgr.cli.control", "lift a suspend"),
        "hold": ("rmgr.cli.control", "keep pending jobs from starting"),
        "release": ("rmgr.cli.control", "lift a hold"),
        "modify": ("rmgr.cli.control", "change what jobs ask for"),
        "requeue": ("rmgr.cli.requeue", "run jobs again from the start"),
        "start": ("rmgr.cli.control", "start a pending job now, as urgent"),
        "usage": ("rmgr.cli.usage", "report what jobs have used"),
    },
    "Hosts": {
        "hosts": ("rmgr.cli.hosts", "list hosts with their status and slots"),
        "load": ("rmgr.cli.hosts", "show the hosts' load indices"),
        "query": ("rmgr.cli.hosts", "ask a host for values now"),
        "lock": ("rmgr.cli.locks", "suspend the jobs on hosts and start no more"),
        "unlock": ("rmgr.cli.locks", "lift your lock"),
        "owner set": ("rmgr.cli.owner", "set your own rules for a host that you own"),
        "owner reset": ("rmgr.cli.owner", "drop your rules"),
        "owner": ("rmgr.cli.owner", "show what runs on your machine, what it uses, and your rules"),
        "close": ("rmgr.cli.locks", "start no more jobs on hosts"),
        "open": ("rmgr.cli.locks", "let closed hosts take jobs again"),
        "reserve": ("rmgr.cli.reservations", "set hosts aside for some users, or for maintenance"),
        "reservations": ("rmgr.cli.reservations", "list reservations"),
        "unreserve": ("rmgr.cli.reservations", "end a reservation, or call it off"),
        "host remove": ("rmgr.cli.locks", "forget hosts and their keys"),
        "doctor": ("rmgr_agent.doctor.main", "check this host, and say how to fix what is wrong"),
        "mode list": ("rmgr.cli.hosts", "show the hosts' modes"),
        "mode revoke": ("rmgr.cli.hosts", "take a mode back by force"),
    },
    "Inside a job": {
        "launch": ("rmgr.cli.launch", "start tasks over the job's hosts"),
        "checkpoint": ("rmgr.cli.files", "save the job's --checkpoint now"),
        "exec": ("rmgr.cli.launch", "run a shell command on one of the job's hosts, like rsh"),
    },
    "Queues": {
        "queues": ("rmgr.cli.queues", "list queues"),
        "queue enable": ("rmgr.cli.queues", "let a queue accept jobs"),
        "queue disable": ("rmgr.cli.queues", "make a queue refuse new jobs"),
        "queue pause": ("rmgr.cli.queues", "start no more jobs from a queue"),
        "queue unpause": ("rmgr.cli.queues", "let a paused queue start jobs again"),
        "limits": ("rmgr.cli.limits", "show the limits on your jobs, and how much of each is in use"),
        "projects": ("rmgr.cli.limits", "list projects, with their shares and what they hold"),
        "pes": ("rmgr.cli.queues", "list parallel environments"),
    },
    "Site": {
        "up": ("rmgr.commands.up", "run a personal cluster on this machine"),
        "master": ("rmgr.commands.master", "run the master"),
        "join-token": ("rmgr.cli.site", "print a token with which agents join"),
        "token create": ("rmgr.cli.site", "print a new token for the HTTP API"),
        "token list": ("rmgr.cli.site", "list tokens"),
        "token revoke": ("rmgr.cli.site", "revoke a token"),
        "config check": ("rmgr.commands.config_check", "check a configuration file"),
        "config reload": ("rmgr.cli.site", "make the master read its configuration again"),
        "config show": ("rmgr.cli.site", "print the active configuration"),
        "config import": ("rmgr.compat.importer", "translate a Slurm, LSF, Grid Engine or PBS configuration"),
        "backup": ("rmgr.cli.backup", "copy the running cluster's store to a file"),
        "restore": ("rmgr.commands.backup", "put a backup in the store of a stopped cluster"),
        "compat install": ("rmgr.compat.install", "write the commands of Slurm, LSF, Grid Engine or PBS"),
        "events": ("rmgr.cli.site", "print what has changed, and who changed it"),
        "notices test": ("rmgr.cli.notices", "send a trial notice to each destination"),
        "notices": ("rmgr.cli.notices", "show where notices go, and whether they arrive"),
        "dashboard": ("rmgr.cli.dashboard", "print a link that signs you in to the dashboard"),
        "simulate": ("rmgr.commands.simulate", "replay a workload trace to try a policy"),
        "completion": ("rmgr.cli.completion", "print a completion script for bash or zsh"),
    },
}
COMMANDS = {name: row for group in GROUPS.values() for name, row in group.items()}


def main(argv: list[str] | None = None) -> int:
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except Refusal as refusal:
        from rmgr.frontend.output import warn

        warn(refusal.message)
        return NO_MASTER if refusal.status == 503 else REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Or the interpreter's last flush would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return _PIPE_CLOSED


def _dispatch(argv: list[str]) -> int:
    if not argv:
        print(_help(), file=sys.stderr)
        return WRONG_USAGE
    if argv == ["__step"]:
        # What an agent starts for a step's tasks on its host.
        from rmgr.frontend.steps.runner import main

        return main()
    if argv[0] == "help":
        argv = [*argv[1:], "--help"]
    if argv[0] in ("-h", "--help"):
        print(_help())
        return 0
    if argv[0] == "--version":
        print(f"rmgr {__version__}")
        return 0
    for name, (module, _) in COMMANDS.items():
        words = name.split()
        if argv[: len(words)] == words:
            __import__(module)
            status: int = sys.modules[module].run(argv)
            return status
    return _no_such_command(argv)


def _no_such_command(argv: list[str]) -> int:
    first, second = argv[0], argv[1] if len(argv) > 1 else None
    family = {name: row for name, row in COMMANDS.items() if name.startswith(first + " ")}
    listing = "\n".join([f"usage: rmgr {first} COMMAND ...", "", *_rows(family)])
    if not family:
        hint = nearest(first, {name.split()[0] for name in COMMANDS}) or "; see rmgr --help"
        print(f"rmgr: {quoted(first)} is not a command{hint}", file=sys.stderr)
    elif second in ("-h", "--help"):
        print(listing)
        return 0
    elif second is None:
        print(listing, file=sys.stderr)
    else:
        known = [name.split()[1] for name in family]
        hint = nearest(second, known) or f"; it has {', '.join(known)}"
        print(f"rmgr: {first} has no command {quoted(second)}{hint}", file=sys.stderr)
    return WRONG_USAGE


def _rows(commands: dict[str, tuple[str, str]]) -> list[str]:
    return [f"  {name:<15}  {summary}" for name, (_, summary) in commands.items()]


def _help() -> str:
    lines = ["usage: rmgr COMMAND [OPTIONS]", "", "A batch system for machines that people also use."]
    for heading, commands in GROUPS.items():
        lines += ["", f"{heading}:", *_rows(commands)]
    lines += ["", "Start with `rmgr up`, then `rmgr run -- hostname` in another terminal."]
    lines += ["`rmgr COMMAND --help` has a command's options and an example; `rmgr --version` the version."]
    return "\n".join(lines)
