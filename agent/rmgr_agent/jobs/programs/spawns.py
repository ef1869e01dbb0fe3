"""The program of a step or a task, as the keeper is asked to spawn it."""

from __future__ import annotations

import sys

from rmgr.system.accounts import Account
from rmgr.wire.messages import StartTask
from rmgr_agent.jobs.attempt.attempt import Attempt
from rmgr_agent.jobs.attempt.outcome import outcome
from rmgr_agent.jobs.attempt.phases import UNDO_NAMES
from rmgr_agent.jobs.attempt.progress import MAIN
from rmgr_agent.jobs.programs.commands import Commands
from rmgr_agent.keeper.protocol import Credentials, Program
from rmgr_agent.keeper.streams import NAMES

STEP_RUNNER = [sys.executable, "-I", "-m", "rmgr", "__step"]


def credentials(account: Account) -> Credentials:
    return {"uid": account.uid, "gid": account.gid, "groups": account.group_ids}


def _how_it_ended(attempt: Attempt) -> dict[str, str]:
    """A command that has not run, or whose status was lost, has no exit status."""
    result = outcome(attempt)
    env = {"RMGR_END_REASON": (attempt.shortage() or result.reason).code}
    if (status := 128 + result.signal if result.signal else result.exit_code) is not None:
        env["RMGR_EXIT_STATUS"] = str(status)
    return env


def _errors_are_emptied(commands: Commands, paths: dict[str, str | None]) -> bool:
    return ("stdout" if paths["stderr"] in (None, paths["stdout"]) else "stderr") in commands.truncated()


def of_step(attempt: Attempt, commands: Commands, step: str) -> Program:
    launch, paths, env = attempt.start.launch, commands.paths(), commands.env
    attach = []
    if step != MAIN:
        paths["stdin"] = None
        if step in UNDO_NAMES:
            env = {**env, **_how_it_ended(attempt)}
    elif launch.attach:
        attach = [
            name for name in NAMES if paths[name] is None and not (name == "stderr" and paths["stdout"])
        ]
    request: Program = {
        "argv": commands.argv(step),
        "programs": launch.programs if step == MAIN else (),
        "is_script": step == MAIN and commands.script is not None,
        "env": env,
        "cwd": commands.cwd,
        "stdin": paths["stdin"],
        "stdout": paths["stdout"],
        "stderr": paths["stderr"],
        "attach": attach,
        "terminal": launch.terminal if attach else None,
        "truncate": [] if attempt.processes else commands.truncated(),
    }
    if folders := commands.output_folders():
        request["folders"] = folders
    # The job may yet run elsewhere, so a failure to start goes only into a file which that try will empty.
    if attempt.progress.ending or MAIN in attempt.processes or _errors_are_emptied(commands, paths):
        request["say_why_on"] = commands.host
    return request


def of_task(commands: Commands, task: StartTask, cwd: str) -> Program:
    env = {**commands.env, **task.env, **commands.own_variables, "PWD": cwd}
    return {
        "argv": STEP_RUNNER if task.is_step else task.command,
        "env": env,
        "cwd": cwd,
        "stdin": None,
        "stdout": None,
        "stderr": None,
        "attach": NAMES,
        "terminal": task.terminal,
        "truncate": [],
    }
