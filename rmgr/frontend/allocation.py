"""Holds hosts for a command that starts steps on them from outside: `srun` and `salloc`.

The job is a shell that waits to be told how to end, so its record has the command's result.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from rmgr.client.transport import Connection
from rmgr.frontend.following import Follower
from rmgr.frontend.tasks import RemoteTask
from rmgr.frontend.watchdog import Watchdog
from rmgr.model.errors import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.client.messages import Json
    from rmgr.frontend.draft import Draft

# Signals for all of the job are meant for its tasks. Of those that it ignores, it can only report the number.
_PLACEHOLDER = """trap '' HUP INT QUIT USR1 USR2; ulimit -c 0; read status signal
[ -z "$signal" ] || { trap - "$signal"; kill -"$signal" $$; }; exit "${status:-1}"
"""
_MOMENT_SECONDS = 1


class Allocation:
    """Submits the request. Unless `release` is called, the job is killed when this process ends, however it does."""

    def __init__(self, connection: Connection, draft: Draft, submit: Callable[[Draft], Json]) -> None:
        draft.command, draft.attach, draft.rerunnable = ["/bin/sh", "-c", _PLACEHOLDER], True, False
        self._connection = connection
        self._watchdog = Watchdog()
        self._watchdog.mark(draft)
        try:
            job = submit(draft)
        except Refusal:
            self._watchdog.dismiss()
            raise
        self._watchdog.watch(connection, job["id"])
        self.follower = Follower(connection, job)
        self._heard, self._told = os.pipe()
        self._released = False

    @property
    def job(self) -> Json:
        return self.follower.job

    def hold(self, on_lost: Callable[[], None] = lambda: None) -> None:
        """Once it has started. `on_lost` is called in another thread if the job ends before it is released."""
        task = RemoteTask(self._connection, self.job["id"], "main", self.job["attempt"])

        def attend() -> None:
            with suppress(Refusal):
                task.stream(lambda _fd, _data: None, self._heard)
            if not self._released:
                on_lost()

        threading.Thread(target=attend, daemon=True).start()

    def release(self, exit_code: int, signal: int | None = None) -> Json:
        """Ends the job with that result, unless it has ended, and returns it."""
        self._released = True
        os.write(self._told, f"{exit_code} {signal or ''}\n".encode())
        while not self.follower.refresh(_MOMENT_SECONDS)["finished"]:
            # It cannot hear until it is resumed, and its caller should not wait for that.
            if self.job["state"] in ("suspended", "pending"):
                self.follower.kill()
                break
        self._watchdog.dismiss()
        return self.job

    def cancel(self) -> None:
        self._released = True
        self.follower.kill()
        self._watchdog.dismiss()
