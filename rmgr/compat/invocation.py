"""One run of a command: its words, its cluster and its user."""

from __future__ import annotations

import os
import sys

from rmgr.cli.output import printable_lines
from rmgr.client.retry import RETRY_SECONDS
from rmgr.client.transport import Connection
from rmgr.model.errors import Refusal, invalid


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
        self._connection: Connection | None = None
        self._user: str | None = None

    @property
    def connection(self) -> Connection:
        """It waits for a master that is away, since some tools take any failure for a job's end."""
        if self._connection is None:
            self._connection = Connection(retry_seconds=_outage_seconds())
            self._connection.masters.reached = True
            # Tools merge the streams, and a warning would spoil the answer that follows it.
            if os.isatty(2):
                self._connection.masters.on_outage = lambda text: complain(f"{self.command}: {text}")
        return self._connection

    @property
    def user(self) -> str:
        """As the master knows the caller, which with a token is not the local account."""
        if self._user is None:
            self._user = self.connection.get("/v1/cluster")["you"]["user"]
        if not self._user:
            raise Refusal("unauthenticated", "the master does not know who you are; set RMGR_TOKEN")
        return self._user


def _outage_seconds() -> float:
    if not (text := os.environ.get("RMGR_OUTAGE_WAIT")):
        return RETRY_SECONDS
    from rmgr.model.units import parse_duration

    try:
        return parse_duration(text)
    except Refusal as refusal:
        raise invalid(f"RMGR_OUTAGE_WAIT: {refusal.message}") from None
