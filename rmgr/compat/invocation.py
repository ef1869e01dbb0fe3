"""One run of a command: its words, its cluster and its user."""

from __future__ import annotations

import os
import sys

from rmgr.client.retry import RETRY_SECONDS
from rmgr.client.transport import Connection
from rmgr.frontend.caller import Caller
from rmgr.frontend.output import printable_lines
from rmgr.model.errors import Refusal, invalid

# How long a master that is away is waited for: at a terminal, and for a program.
_PERSON_SECONDS, _TOOL_SECONDS = 5.0, 12 * 3600.0
# One that has taken the request and is silent gets this much more.
_SILENCE_SECONDS = 5.0
# No workflow tool calls these, and a site's monitoring must hear of an outage.
_MONITORING = ("bhosts", "bqueues", "lsid", "lsload", "lshosts", "qconf", "qhost", "pbsnodes")
_CANCELLING = ("bkill", "qdel", "qsig", "scancel")


def complain(text: str) -> None:
    if sys.stdout is not None:
        sys.stdout.flush()
    print(printable_lines(text), file=sys.stderr, flush=True)


def this_host() -> str:
    return os.uname().nodename


class Invocation:
    def __init__(self, command: str, words: list[str], home: str) -> None:
        self.command = command
        self.words = words
        self.home = home
        self.caller = Caller()
        self._patience = _outage_seconds(command)
        self._connection: Connection | None = None
        self._user: str | None = None

    @property
    def connection(self) -> Connection:
        """It waits for a master that is away, since some tools take any failure for a job's end."""
        if self._connection is None:
            self._connection = Connection(retry_seconds=self._patience)
            self._connection.masters.expected = True
            self._connection.masters.on_delay = self._on_delay
            # Tools merge the streams, and a warning would spoil the answer that follows it.
            if os.isatty(2):
                self._connection.masters.on_outage = lambda text: complain(f"{self.command}: {text}")
        return self._connection

    def give_up_after(self, seconds: float) -> None:
        """For a tool that stops listening after a time, and gives no sign of it."""
        if not os.environ.get("RMGR_OUTAGE_WAIT"):
            self._patience = self.connection.masters.retry_seconds = min(self._patience, seconds)

    def _on_delay(self, seconds: float) -> None:
        # A job must still be cancelled when the tool that wanted that has exited.
        if self.command not in _CANCELLING:
            self.caller.require_present()
        if seconds > self._patience + _SILENCE_SECONDS:
            raise Refusal("no_master", f"no master in reach: none has answered for {seconds:.0f}s")

    @property
    def user(self) -> str:
        """As the master knows the caller, which with a token is not the local account."""
        if self._user is None:
            self._user = self.connection.get("/v1/cluster")["you"]["user"]
        if not self._user:
            raise Refusal("unauthenticated", "the master does not know who you are; set RMGR_TOKEN")
        return self._user


def _outage_seconds(command: str) -> float:
    if not (text := os.environ.get("RMGR_OUTAGE_WAIT")):
        return _PERSON_SECONDS if os.isatty(1) else RETRY_SECONDS if command in _MONITORING else _TOOL_SECONDS
    from rmgr.model.units import parse_duration

    try:
        return parse_duration(text)
    except Refusal as refusal:
        raise invalid(f"RMGR_OUTAGE_WAIT: {refusal.message}") from None
