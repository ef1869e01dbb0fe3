"""One attempt's container: the step that gets its image, and the command that runs a process in it."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from rmgr.model.errors import quoted
from rmgr.model.images import scheme_of
from rmgr.model.reasons import Reason
from rmgr_agent.jobs.attempt.attempt import Attempt
from rmgr_agent.jobs.containers import client
from rmgr_agent.jobs.containers.images import Images, NoImage, name_of
from rmgr_agent.jobs.disk.mounts import is_open_to_all
from rmgr_agent.jobs.disk.scratch import Scratch
from rmgr_agent.jobs.files.tasks import IMAGE_ROOT, Identify, Outcome, Unpack
from rmgr_agent.jobs.files.transfers import Transfers
from rmgr_agent.jobs.programs.commands import DEFAULT_PATH, Commands
from rmgr_agent.jobs.programs.jobfiles import JobFiles
from rmgr_agent.jobs.programs.spawns import STEP_RUNNER
from rmgr_agent.keeper.protocol import Spawn

_NOTICE_SECONDS = 1.0
_KEY_CHARS = 32
# Apptainer sets this in a container, with variables that it would take for options if they came back to it.
_INSIDE = "APPTAINER_CONTAINER"
# A fetch runs outside the job's limits, so it gets nothing that could make it load the user's code.
_FOR_FETCHING = re.compile(
    r"HOME|USER|LOGNAME|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|DOCKER_CONFIG|REGISTRY_AUTH_FILE"
    r"|(APPTAINER|SINGULARITY)_(DOCKER_(USERNAME|PASSWORD)|NO_?HTTPS|AUTH_?FILE|LIBRARY|ARCH)"
)
_APPTAINERS = ("APPTAINER_", "SINGULARITY_")


def _mount(source: str, destination: str, *options: str) -> list[str]:
    fields = ("type=bind", f"source={source}", f"destination={destination}", *options)
    return ["--mount", ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)]


def _from_outside(env: dict[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in env.items() if not (_INSIDE in env and name.startswith(_APPTAINERS))
    }


class Container:
    def __init__(
        self, attempt: Attempt, scratch: Scratch, images: Images, transfers: Transfers, files: JobFiles
    ) -> None:
        self._attempt = attempt
        self._image = attempt.start.launch.image or ""
        self._scratch = scratch
        self._images = images
        self._transfers = transfers
        self._files = files
        self._task: asyncio.Task[str] | None = None
        self._closed = False
        if attempt.progress.image and not attempt.progress.result:
            images.needed[attempt.name] = name_of(os.path.dirname(attempt.progress.image))

    def transfer(self, commands: Commands, touch: Callable[[Attempt], None]) -> str | None:
        """None while it is under way, and then why it has failed: "" if it has not."""
        if self._task is None or self._task.cancelled():
            self._task = asyncio.create_task(self._get(commands, touch))
            self._task.add_done_callback(lambda _: None if self._closed else touch(self._attempt))
        return self._task.result() if self._task.done() else None

    def stop_fetching(self) -> None:
        if self._task and not self._task.cancelling():
            self._task.cancel()

    def close(self) -> None:
        self._closed = True
        self.stop_fetching()
        self._images.needed.pop(self._attempt.name, None)

    async def _get(self, commands: Commands, touch: Callable[[Attempt], None]) -> str:
        attempt = self._attempt

        def say() -> None:
            if not self._closed:
                attempt.notices["image"] = Reason("fetching_image")
                touch(attempt)

        timer = asyncio.get_running_loop().call_later(_NOTICE_SECONDS, say)
        try:
            attempt.progress.image = await self._root(commands)
        except (NoImage, OSError) as error:
            return f"cannot get the image {quoted(self._image)}: {getattr(error, 'strerror', error)}"
        finally:
            timer.cancel()
            attempt.notices.pop("image", None)
        return ""

    async def _root(self, commands: Commands) -> str:
        if (runtime := self._images.runtime) is None:
            raise NoImage("Apptainer is no longer installed")
        if scheme_of(source := self._image):
            key = hashlib.sha256(source.encode()).hexdigest()
        else:
            source = os.path.join(commands.cwd, source)
            if not (key := (await self._run(Identify(source), commands, "/")).key):
                return source
        env = {
            name: value
            for name, value in _from_outside(commands.env).items()
            if _FOR_FETCHING.fullmatch(name) and value.isprintable()
        }
        unpack = Unpack(runtime, source, env | {"PATH": self._path()})

        async def fetch(folder: Path) -> int:
            return (await self._run(unpack, commands, str(folder))).room

        folder = await self._images.get(self._attempt.name, commands.account, key[:_KEY_CHARS], fetch)
        return str(folder / IMAGE_ROOT)

    async def _run(self, action: Identify | Unpack, commands: Commands, folder: str) -> Outcome:
        attempt = self._attempt
        outcome = await self._transfers.run(
            action,
            attempt.job,
            commands.account,
            folder,
            attempt.start.background,
            "rmgr_agent.jobs.containers.worker",
        )
        if outcome.error is not None:
            raise NoImage(outcome.error)
        return outcome

    def _path(self) -> str:
        """Apptainer's own, for the tools that come with it. The container has the image's."""
        return f"{os.path.dirname(os.path.realpath(self._images.runtime or '/usr/bin/'))}:{DEFAULT_PATH}"

    def enclose(self, request: Spawn, commands: Commands) -> None:
        """Raises OSError."""
        files, asked, for_others = self._files, request["env"], commands.account.uid != os.geteuid()
        env = _from_outside(commands.env) | _from_outside(asked)
        # These win over the image's own.
        forced = dict(commands.own_variables)
        if _INSIDE in asked and _INSIDE not in commands.env:
            forced |= {name: asked[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in asked}
        # The submitter's may not be there.
        request.pop("spare_tmpdir", None)
        forced["TMPDIR"] = self._scratch.tmpdir or "/tmp"
        shared = [os.path.dirname(launcher := files.launcher()), self._scratch.tmpdir and self._scratch.path]
        if not self._attempt.start.launch.snapshot and commands.cwd != "/":
            shared.insert(0, commands.cwd)
        if not for_others or is_open_to_all(files.agent_directory):
            shared.insert(0, files.agent_directory)
        words = [
            self._images.runtime or "apptainer",
            "--silent",
            "exec",
            "--no-eval",
            "--pwd",
            request["cwd"],
        ]
        words += ["--nv"] if self._attempt.start.gpus else []
        words += [word for path in shared if path for word in _mount(path, path)]
        if own := client.client(for_others):
            mounts = own.mounts | {f"{client.BIN}/rmgr": files.shared("rmgr", own.script, 0o555)}
            words += [word for inside, path in mounts.items() for word in _mount(path, inside, "ro")]
            inner = files.shared("exec", client.LAUNCHER, 0o555)
            forced = {name: inner if value == launcher else value for name, value in forced.items()}
            forced["PREPEND_PATH"] = ":".join(
                filter(None, (client.BIN, env.get("APPTAINERENV_PREPEND_PATH")))
            )
        env |= {"PATH": self._path(), "TMPDIR": forced["TMPDIR"]}
        request["env"] = env | {f"APPTAINERENV_{name}": value for name, value in forced.items()}
        if request["argv"] == STEP_RUNNER:
            request["argv"] = [f"{client.BIN}/rmgr", STEP_RUNNER[-1]]
        request["argv"] = [*words, self._attempt.progress.image or "", *request["argv"]]
        # A task's directory may be one that only the image has.
        request["cwd"], request["programs"], request["is_script"] = commands.cwd, (), False
