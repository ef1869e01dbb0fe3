"""rmgr launch and rmgr exec: tasks inside the job that calls them."""

from __future__ import annotations

import argparse
import os

from rmgr.client.messages import path_of
from rmgr.frontend.arguments import Parser, positive, quantity
from rmgr.frontend.launcher import MAX_TASKS, Tasks, this_job
from rmgr.frontend.origin import utf8
from rmgr.frontend.steps.launcher import Launcher, Rank
from rmgr.model.errors import Refusal, invalid, quoted
from rmgr.model.patterns import fill_pattern
from rmgr.model.placement import Share, place_tasks
from rmgr.model.units import parse_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr.client.messages import Json
    from rmgr.client.transport import Connection

_WITH_NO_STEP = {"tasks", "per_host", "map_by", "oversubscribe", "no_mpi", "words"}


def run(argv: list[str]) -> int:
    return {"launch": _launch, "exec": _exec}[argv[0]](argv)


class _Launch(Launcher):
    files: tuple[str | None, str | None] = (None, None)

    def outputs(self, rank: Rank) -> tuple[str | None, str | None]:
        values = {"j": self.job, "s": self.step["number"], "t": rank.rank, "h": rank.host}
        stdout, stderr = (it and fill_pattern(it, lambda name: str(values[name])) for it in self.files)
        return stdout, stderr or stdout


def _file_pattern(text: str) -> str:
    def check(name: str) -> str:
        if name not in ("j", "s", "t", "h"):
            raise invalid(
                f"{quoted(text)} has an unknown pattern; use %t (rank), %h (host), %s (step) or %j (job)"
            )
        return ""

    fill_pattern(text, check)
    return utf8(text, "the path")


def _launch(argv: list[str]) -> int:
    parser = Parser(
        "launch",
        "Inside a job, start a step: tasks over its hosts, with RMGR_RANK, RMGR_SIZE, RMGR_LOCAL_RANK,\n"
        "RMGR_HOST_RANK and RMGR_HOST_COUNT. The tasks of an MPI program are one world. Rank 0 gets the input.\n"
        "The output of several tasks is gathered in whole lines. The exit status is that of the first task to fail.",
        "rmgr launch --map-by node -- ./worker",
        "[OPTIONS] -- COMMAND...",
    )
    parser.value(
        "-n", "--tasks", read=positive, metavar="N", help="default: the job's tasks, or one for each slot"
    )
    parser.switch("--per-host", help="one task on each host")
    parser.value(
        "--map-by",
        read=str.lower,
        choices=("slot", "node"),
        default="slot",
        help="fill each host, or go round",
    )
    parser.switch("--oversubscribe", help="allow more tasks than slots, up to the hosts' max_slots")
    parser.value("--cpus-per-task", read=positive, metavar="N", help="default: the job's")
    parser.value("--tasks-per-host", read=positive, metavar="N", help="tasks on each host; with -n, the most")
    parser.value("--host-count", read=positive, metavar="N", help="on this many of the job's hosts")
    parser.value("--gpus", read=quantity, metavar="N", help="only this many of the job's GPUs on each host")
    parser.value("--gpus-per-task", read=positive, metavar="N", help="each task sees only its own")
    parser.value(
        "--mem-per-host", read=parse_size, metavar="SIZE", help="with --exact, its share of the memory"
    )
    parser.switch("--exact", help="take a share of the job, and wait while other such steps have it")
    parser.value("--name", metavar="NAME", help="as `rmgr steps` shows it; default: the command's")
    parser.switch("--label", help="begin each line of output with its task's rank")
    parser.value("-o", "--output", read=_file_pattern, metavar="FILE", help="%%t is the rank, %%h the host")
    parser.value("-e", "--error", read=_file_pattern, metavar="FILE", help="default: with the output")
    parser.switch("--append", help="add to the output files")
    parser.switch("--pty", help="give rank 0 a terminal")
    parser.switch("--kill-on-bad-exit", help="end the other tasks when one fails")
    parser.switch("--no-mpi", help="let each task of an MPI program be a world of its own")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.read(argv)
    command = _command_words(parser, arguments.words)
    if arguments.per_host and (arguments.tasks or arguments.tasks_per_host):
        parser.error("--per-host starts one task on each host, so it takes no -n")
    if (arguments.tasks or 0) > MAX_TASKS:
        raise Refusal("over_limit", f"{arguments.tasks} tasks are over launch's limit of {MAX_TASKS}")
    connection, job = this_job("launch")
    launch = _Launch(connection, job, _step_request(arguments, command), command)
    launch.label, launch.append, launch.pty = arguments.label, arguments.append, arguments.pty
    launch.files, launch.kills_on_bad_exit = (arguments.output, arguments.error), arguments.kill_on_bad_exit
    launch.pmi = False if arguments.no_mpi else None
    try:
        return launch.run() or (128 + launch.interrupted_by if launch.interrupted_by else 0)
    except Refusal as refusal:
        is_plain = {
            name for name, value in vars(arguments).items() if value not in (None, False)
        } <= _WITH_NO_STEP
        # While the master or a host has yet to be upgraded, or where each task is accounted for.
        if launch.step or not is_plain or refusal.code not in ("not_supported", "not_found"):
            raise
    return _task_by_task(connection, job, arguments, command)


def _step_request(arguments: argparse.Namespace, command: list[str]) -> Json:
    same = (
        "tasks",
        "cpus_per_task",
        "host_count",
        "map_by",
        "oversubscribe",
        "gpus",
        "gpus_per_task",
        "mem_per_host",
    )
    return {name: getattr(arguments, name) for name in same} | {
        "name": arguments.name or os.path.basename(command[0])[:64] or None,
        "tasks_per_host": 1 if arguments.per_host else arguments.tasks_per_host,
        "share": "exact" if arguments.exact else None,
    }


def _task_by_task(connection: Connection, job: str, arguments: argparse.Namespace, command: list[str]) -> int:
    hosts = connection.get(path_of("jobs", job))["hosts"]
    shares = [
        Share(
            host["name"], 1 if arguments.per_host else host.get("tasks") or host["slots"], host["max_slots"]
        )
        for host in hosts
    ]
    size = arguments.tasks or sum(share.slots for share in shares)
    if not shares:
        raise Refusal("conflict", f"job {job} is not running")
    if size > MAX_TASKS:
        raise Refusal("over_limit", f"{size} tasks are over launch's limit of {MAX_TASKS}")
    placed = place_tasks(shares, size, arguments.map_by, arguments.oversubscribe)
    requests = [
        # The slots have been counted here, and the script that launches is not one of the tasks.
        {"host": host, "command": command, "env": env, "oversubscribe": True}
        for host, env in zip(placed, _variables(placed), strict=True)
    ]
    return Tasks(connection, job, requests, by_lines=True).run()


def _variables(placed: list[str]) -> list[dict[str, str]]:
    """Of each rank, given the host of each."""
    host_ranks = {host: rank for rank, host in enumerate(dict.fromkeys(placed))}
    so_far, variables = dict.fromkeys(host_ranks, 0), []
    for rank, host in enumerate(placed):
        variables.append(
            {
                "RMGR_RANK": str(rank),
                "RMGR_SIZE": str(len(placed)),
                "RMGR_LOCAL_RANK": str(so_far[host]),
                "RMGR_HOST_RANK": str(host_ranks[host]),
                "RMGR_HOST_COUNT": str(len(host_ranks)),
            }
        )
        so_far[host] += 1
    return variables


def _exec(argv: list[str]) -> int:
    parser = Parser(
        "exec",
        "Inside a job, give WORDS, joined by spaces, to /bin/sh on one of its hosts, as rsh would.",
        "rmgr exec node2 'cd /scratch && ls'",
        "HOST WORDS...",
    )
    parser.switch("-n", "-x", help="ignored, for callers that expect rsh")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    host, *words = _command_words(parser, parser.read(argv).words)
    while words and words[0] in ("-n", "-x"):
        del words[0]
    request = {"host": host, "command": ["/bin/sh", "-c", " ".join(_command_words(parser, words))]}
    return Tasks(*this_job("exec"), [request], by_lines=False).run()


def _command_words(parser: Parser, words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error("give a command to run")
    return [utf8(word, "the argument") for word in words]
