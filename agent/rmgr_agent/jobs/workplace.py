"""An attempt's hands on a real system: its journal, its enclosure, its files and the keeper."""

from __future__ import annotations

import contextlib
import logging
import os
import resource
from dataclasses import dataclass

from rmgr.system.accounts import Account
from rmgr.wire.messages import StartTask
from rmgr_agent.jobs.attempt import Attempt
from rmgr_agent.jobs.commands import Commands
from rmgr_agent.jobs.enclosures import Cgroup, Tree, owned_bytes, resident_bytes
from rmgr_agent.jobs.files import JobFiles
from rmgr_agent.jobs.keeperlink import KeeperLink
from rmgr_agent.jobs.progress import MAIN, Process, Progress
from rmgr_agent.jobs.spool import Spool
from rmgr_agent.keeper import processes
from rmgr_agent.keeper.channel import Line
from rmgr_agent.keeper.streams import NAMES

# As the agent was started, before it raised its own.
_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
log = logging.getLogger(__name__)


@dataclass
class Premises:
    """What all attempts on this host share."""

    host: str
    spool: Spool
    files: JobFiles
    keeper: KeeperLink


def credentials(account: Account) -> Line:
    return {"uid": account.uid, "gid": account.gid, "groups": account.group_ids}


class Workplace:
    def __init__(self, premises: Premises, attempt: Attempt) -> None:
        self._premises = premises
        self._attempt = attempt
        cgroup = attempt.progress.cgroup
        self.enclosure = Cgroup(cgroup) if cgroup else Tree(attempt.processes.values)
        self.tasks: dict[str, StartTask] = {}
        self._commands: Commands | None = None
        # Its user is being looked up.
        self.preparing = False

    def prepare(self, account: Account) -> None:
        """Raises OSError, which is the host's fault."""
        attempt, premises = self._attempt, self._premises
        self._commands = Commands(
            attempt.job, attempt.number, attempt.start, account, premises.host, premises.files
        )
        if attempt.first_host:
            self._commands.argv(MAIN)
        self.enclosure.make(attempt.start.mem, attempt.start.cpus)

    def record(self, progress: Progress) -> None:
        try:
            self._premises.spool.append(self._attempt.name, progress)
        except OSError as error:
            if not (progress.result and progress.result.unstarted):
                log.warning("cannot write the journal of job %s: %s", self._attempt.job, error.strerror)

    def spawn(self, process: str) -> bool:
        attempt, commands = self._attempt, self._commands
        start = attempt.start
        if self.preparing:
            return False
        if commands is None:
            return self._fail(process, f"there is no user {start.user} any more")
        request: Line = {
            "do": "spawn",
            "attempt": attempt.name,
            "process": process,
            "first": not attempt.processes and not attempt.asked,
            "cgroup": self.enclosure.path,
            **credentials(commands.account),
            "umask": start.launch.umask,
            "nice": start.nice,
            "cpus": start.cpus,
            "open_files": _OPEN_FILES,
            "terminal": None,
        }
        task = self.tasks.get(process)
        try:
            request |= self._of_task(commands, task) if task else self._of_step(commands, process)
        except OSError as error:
            return self._fail(process, f"cannot write {error.filename}: {error.strerror}")
        return self._premises.keeper.send(request)

    def _fail(self, process: str, error: str) -> bool:
        return self._premises.keeper.send(
            {"do": "fail", "attempt": self._attempt.name, "process": process, "error": error}
        )

    def _of_task(self, commands: Commands, task: StartTask) -> Line:
        cwd = os.path.join(commands.cwd, task.cwd) if task.cwd else commands.cwd
        env = {**commands.env, **task.env, **commands.own_variables, "PWD": cwd}
        return {
            "argv": task.command,
            "env": env,
            "cwd": cwd,
            **dict.fromkeys(NAMES),
            "attach": NAMES,
            "truncate": [],
        }

    def _of_step(self, commands: Commands, step: str) -> Line:
        attempt = self._attempt
        launch, paths, env = attempt.start.launch, commands.paths(), commands.env
        attach = []
        if step != MAIN:
            paths["stdin"] = None
            if (main := attempt.processes.get(MAIN)) and main.ended:
                result = main.result()
                env = {
                    **env,
                    "RMGR_EXIT_STATUS": str(128 + result.signal if result.signal else result.exit_code),
                }
        elif launch.attach:
            attach = [
                name for name in NAMES if paths[name] is None and not (name == "stderr" and paths["stdout"])
            ]
        return {
            "argv": commands.argv(step),
            "env": env,
            "cwd": commands.cwd,
            **paths,
            "attach": attach,
            "terminal": launch.terminal if attach else None,
            "truncate": [] if attempt.processes else commands.truncated(),
        }

    def renew_lease(self, until: float) -> None:
        roots = [root for process in self._attempt.processes.values() for root in process.roots]
        lease = {"attempt": self._attempt.name, "until": until, "cgroup": self.enclosure.path, "roots": roots}
        self._premises.keeper.send({"do": "lease", **lease})

    def freeze(self) -> bool:
        return self.enclosure.freeze()

    def thaw(self) -> None:
        self.enclosure.thaw()

    def signal(self, number: int, only: Process | None = None) -> None:
        if only is None:
            processes.signal_all(self.enclosure.members(), number)
        elif only.pid and any(part and processes.is_alive(pid, started) for pid, started, part in only.roots):
            try:
                os.killpg(only.pid, number)
            except OSError:
                # It has not got as far as its own session.
                processes.signal_all([only.pid], number)

    def kill(self) -> None:
        self.enclosure.kill()

    def is_empty(self) -> bool:
        return self.enclosure.is_empty()

    def cpu_seconds(self) -> float:
        return self.enclosure.cpu_seconds()

    def ran_out_of_memory(self) -> bool:
        return self.enclosure.ran_out_of_memory()

    def sample_memory(self) -> int:
        """Where the quick measure would raise the job's peak, the exact one is taken."""
        members = self.enclosure.members()
        rough = resident_bytes(members)
        over = self._attempt.start.mem is not None and rough > self._attempt.start.mem
        return (
            owned_bytes(members)
            if over or (len(members) > 1 and rough > self._attempt.progress.peak_mem)
            else rough
        )

    def clean_up(self) -> None:
        self.enclosure.remove()
        for path in self._commands.own_files.values() if self._commands else ():
            with contextlib.suppress(OSError):
                os.unlink(path)
