"""The pipes or terminal of a process whose input and output go through the agent."""

from __future__ import annotations

import fcntl
import os
import struct
import termios

from rmgr_agent.keeper.channel import Line

NAMES = ("stdin", "stdout", "stderr")


def set_size(terminal: int, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def open_streams(request: Line, ours: dict[str, int], theirs: dict[int, int]) -> None:
    """Fills in our ends by name and the child's by number, so that the caller can close them after a failure."""
    attached = [target for target, name in enumerate(NAMES) if name in request["attach"]]
    if request["terminal"] and attached:
        ours["terminal"], slave = os.openpty()
        theirs.update({target: os.dup(slave) for target in attached})
        os.close(slave)
        set_size(ours["terminal"], *request["terminal"])
    else:
        for target in attached:
            readable, writable = os.pipe()
            ours[NAMES[target]], theirs[target] = (readable, writable) if target else (writable, readable)
    if os.geteuid() == 0:
        # Or the job could not open /dev/stdout.
        for fd in theirs.values():
            os.fchown(fd, request["uid"], -1)
