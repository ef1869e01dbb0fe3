"""What each of an attempt's processes runs, where, and with which variables and files."""

from __future__ import annotations

import os
import sys
from functools import cached_property
from itertools import takewhile

import msgspec

from rmgr.model.patterns import fill_pattern
from rmgr.model.pecommands import expand_pe_command
from rmgr.model.records import split_job_id
from rmgr.system.accounts import Account
from rmgr.wire.messages import Start
from rmgr_agent.jobs.attempt import phases
from rmgr_agent.jobs.attempt.progress import MAIN, attempt_name
from rmgr_agent.jobs.programs.jobfiles import JobFiles
from rmgr_agent.jobs.programs.mpi import MPI_DEFAULTS, mpi_variables

DEFAULT_OUTPUT = "rmgr-%j.out"
DEFAULT_PATH = f"/usr/local/bin:/usr/bin:/bin:{os.path.dirname(sys.executable)}"
# A job that was submitted by a job must not take these for its own.
_NOT_INHERITED = (
    "RMGR_ARRAY_ID",
    "RMGR_ARRAY_INDEX",
    "RMGR_PE",
    "RMGR_GPUS",
    "RMGR_RANK",
    "RMGR_SIZE",
    "RMGR_LOCAL_RANK",
    "RMGR_PORT",
    "RMGR_EXIT_STATUS",
    "RMGR_END_REASON",
    "RMGR_WORK_DIR",
    "RMGR_STDOUT",
    "RMGR_STDERR",
)
_decode_env = msgspec.msgpack.Decoder(dict[str, str]).decode


def leads_out(path: str) -> bool:
    """Of the job's directory."""
    return path.startswith("/") or ".." in path.split("/")


class Commands:
    def __init__(
        self,
        job: str,
        attempt: int,
        start: Start,
        account: Account,
        host: str,
        files: JobFiles,
        folder: str | None = None,
    ) -> None:
        """`folder` is the job's own, if files were sent."""
        self._folder = folder
        self.job, self.attempt = job, attempt
        self.start = start
        self.account = account
        self.host = host
        self.cwd = folder or start.launch.cwd or account.home
        # Paths, by kind.
        self.own_files: dict[str, str] = {}
        self.gpu_variables: dict[str, str] = {}
        self._files = files
        self._number, self._index = split_job_id(job)
        self._slots = sum(share.slots for share in start.allocation)

    def _value(self, pattern: str) -> str:
        start = self.start
        if pattern.endswith("hostfile"):
            return self.hostfile(pattern)
        if pattern == "slot_hosts":
            return " ".join(share.host for share in start.allocation for _ in range(share.slots))
        if pattern == "host_slots":
            return " ".join(f"{share.host} {share.slots}" for share in start.allocation)
        values = {
            "j": self.job,
            "A": self._number,
            "a": self._index or 0,
            "x": start.name,
            "u": start.user,
            "q": start.queue,
            "h": self.host,
            "n": self._slots,
            "pe": start.pe or "",
            "host_count": len(start.allocation),
        }
        return str(values.get(pattern, ""))

    def _path(self, pattern: str | None) -> str | None:
        def value(name: str) -> str:
            # A job's name is text, and never leads into another directory.
            return self._value(name).replace("/", "_") if name == "x" else self._value(name)

        return pattern and os.path.join(self.cwd, fill_pattern(pattern, value))

    def paths(self) -> dict[str, str | None]:
        """None for stderr: it goes where stdout does."""
        launch = self.start.launch
        stdout = launch.stdout or (None if launch.attach else DEFAULT_OUTPUT)
        return {
            "stdin": self._path(launch.stdin),
            "stdout": self._path(stdout),
            "stderr": self._path(launch.stderr),
        }

    def output_folders(self) -> list[tuple[str, str | None]]:
        """The arguments of the keeper's `make_folders`."""
        launch = self.start.launch
        folders = []
        for pattern in {os.path.dirname(path) for path in (launch.stdout, launch.stderr) if path} - {""}:
            names = pattern.split("/")
            fixed = None
            if leads_out(pattern):
                plain = takewhile(lambda name: "%" not in name.replace("%%", ""), names)
                fixed = self._path("/".join(plain) or "/")
            folders.append((self._path(pattern) or self.cwd, fixed))
        return folders

    def output_files(self) -> dict[str, str]:
        """By stream, and relative to the job's directory where they lie in it."""
        paths = self.paths()
        if paths["stderr"] == paths["stdout"]:
            paths["stderr"] = None
        return {
            name: path.removeprefix(f"{self.cwd}/") for name in ("stdout", "stderr") if (path := paths[name])
        }

    def truncated(self) -> list[str]:
        """A later run keeps what the first wrote, and elements that share a file keep each other's output."""
        launch = self.start.launch
        if launch.append or (self.attempt > 1 and not self.start.first_run):
            return []
        patterns = {"stdout": launch.stdout or DEFAULT_OUTPUT, "stderr": launch.stderr or ""}
        return [
            name for name, path in patterns.items() if self._index is None or "%j" in path or "%a" in path
        ]

    def _own_file(self, kind: str, content: bytes, mode: int, owner: int | None = None) -> str:
        if kind not in self.own_files:
            name = f"{attempt_name(self.job, self.attempt)}.{kind}"
            self.own_files[kind] = self._files.put(name, content, mode, owner)
        return self.own_files[kind]

    def hostfile(self, form: str) -> str:
        lines = []
        for share in self.start.allocation:
            ranks = share.ranks or share.slots
            most = f" max_slots={max(share.max_slots, share.slots)}" if share.max_slots else ""
            lines += {
                "hostfile": [f"{share.host} slots={ranks}{most}"],
                "mpich_hostfile": [f"{share.host}:{ranks}"],
                "pe_hostfile": [f"{share.host} {share.slots} {self.start.queue}@{share.host} UNDEFINED"],
            }.get(form) or [share.host] * ranks
        content = "".join(f"{line}\n" for line in lines).encode()
        return (
            self._own_file(form, content, 0o444)
            if len(self.start.allocation) > 1
            else self._files.shared(form, content)
        )

    @cached_property
    def env(self) -> dict[str, str]:
        start, account = self.start, self.account
        env = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name, "SHELL": account.shell}
        env |= {"PATH": DEFAULT_PATH, **MPI_DEFAULTS, **(_decode_env(start.env) if start.env else {})}
        for entry in start.launch.env_bytes:
            name, _, value = entry.decode(errors="surrogateescape").partition("=")
            env[name] = value
        for name in _NOT_INHERITED:
            env.pop(name, None)
        # `launch` says how many of them its own tasks are on.
        env["RMGR_HOST_COUNT"] = str(len(start.allocation))
        return {**env, **self.own_variables, "PWD": self.cwd}

    @cached_property
    def own_variables(self) -> dict[str, str]:
        """What is true of the job on this host, whatever a submitter or another host's task says."""
        start = self.start
        host, hosts = self.host.lower(), [share.host.lower() for share in start.allocation]
        env = {name: fill_pattern(pattern, self._value) for name, pattern in start.launch.env_patterns}
        env |= mpi_variables(self.hostfile, self._files.launcher())
        env |= {
            "RMGR_JOB_ID": self.job,
            "RMGR_JOB_NAME": start.name,
            "RMGR_ATTEMPT": str(self.attempt),
            "RMGR_QUEUE": start.queue,
            "RMGR_HOST": self.host,
            "RMGR_FIRST_HOST": start.allocation[0].host,
            "RMGR_HOST_RANK": str(hosts.index(host) if host in hosts else 0),
            "RMGR_SLOTS": str(self._slots),
            "RMGR_HOSTFILE": self.hostfile("hostfile"),
            "RMGR_AGENT_DIR": self._files.agent_directory,
            "CUDA_VISIBLE_DEVICES": "",
            **self.gpu_variables,
        }
        if start.project:
            env["RMGR_PROJECT"] = start.project
        if self._index is not None:
            env |= {"RMGR_ARRAY_ID": str(self._number), "RMGR_ARRAY_INDEX": str(self._index)}
        if self._folder:
            env["RMGR_WORK_DIR"] = self._folder
            env |= {f"RMGR_{name.upper()}": path for name, path in self.output_files().items()}
        if start.port:
            env["RMGR_PORT"] = str(start.port)
        if start.pe:
            env["RMGR_PE"] = start.pe
        return env

    @cached_property
    def script(self) -> str | None:
        return (
            self._own_file("script", self.start.script, 0o500, self.account.uid)
            if self.start.script
            else None
        )

    def argv(self, step: str) -> list[str]:
        start = self.start
        if step == MAIN:
            if self.script is None:
                return list(start.launch.command)
            # The #! line is read here, so that a script runs from a file system that is mounted noexec.
            first = (start.script or b"").partition(b"\n")[0]
            interpreter = os.fsdecode(first[2:]).strip().split(None, 1) if first.startswith(b"#!") else []
            return [*(interpreter or ["/bin/sh"]), self.script, *start.launch.command]
        if step.startswith(("suspend-", "resume-")):
            return [
                "/bin/sh",
                "-c",
                (start.suspend_command if step[0] == "s" else start.resume_command) or "",
            ]
        command = phases.command_of(start, step)
        return (
            expand_pe_command(command, self._pe_values())
            if step.startswith("pe_")
            else ["/bin/sh", "-c", command]
        )

    def _pe_values(self) -> dict[str, str]:
        start, paths = self.start, self.paths()
        return {
            "pe_hostfile": self.hostfile("pe_hostfile"),
            "host": self.host,
            "job_owner": start.user,
            "job_id": str(self._number),
            "job_name": start.name,
            "ja_task_id": str(self._index or 0),
            "pe": start.pe or "",
            "pe_slots": str(self._slots),
            "processors": ",".join(map(str, start.cpus)) or "UNDEFINED",
            "queue": start.queue,
            "sge_cell": self.env.get("SGE_CELL", ""),
            "sge_root": self.env.get("SGE_ROOT", ""),
            "stdin_path": paths["stdin"] or os.devnull,
            "stdout_path": paths["stdout"] or os.devnull,
            "stderr_path": paths["stderr"] or paths["stdout"] or os.devnull,
            "merge_stderr": "1" if paths["stderr"] in (None, paths["stdout"]) else "0",
        }
