"""A job's request while `rmgr submit` or a dialect's options fill it in."""

from __future__ import annotations

import os

from rmgr.frontend.origin import chosen_group, split_environment
from rmgr.frontend.ulimits import chosen_ulimits
from rmgr.model.fields import JobFields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from rmgr.client.messages import Json


class Draft(JobFields):
    """A request with the fields of `JobRequest`, which is slow to import. Only the fields that were set are sent."""

    command: Sequence[str] = ()

    if TYPE_CHECKING:
        # These are held as JSON has them.
        begin: str | None  # type: ignore[assignment]
        hosts: Sequence[str | Json]  # type: ignore[assignment]
        ulimits: Mapping[str, int | None]  # type: ignore[assignment]
        each: Json | None  # type: ignore[assignment]
        notify: Sequence[str]  # type: ignore[assignment]
        terminal: Json | None  # type: ignore[assignment]
        script_base64: str | None  # type: ignore[assignment]
        env_base64: Sequence[str]  # type: ignore[assignment]

        def __init__(self) -> None: ...

    def take_script(self, script: bytes) -> None:
        try:
            self.script = None if b"\0" in script else script.decode()
        except UnicodeDecodeError:
            self.script = None
        if self.script is None:
            self.script_base64 = _base64(script)

    def take_process(self, env: dict[str, str]) -> None:
        """Gives the job these variables, and this process's umask, chosen ulimits and group."""
        self.env, others = split_environment(env)
        self.env_base64 = [_base64(entry) for entry in others]
        self.umask = os.umask(0o077)
        os.umask(self.umask)
        self.ulimits, self.group = chosen_ulimits(), chosen_group()

    def body(self) -> Json:
        return {name: value for name, value in vars(self).items() if value is not None}


def _base64(data: bytes) -> str:
    from binascii import b2a_base64

    return b2a_base64(data, newline=False).decode()
