"""The keeper's end of the connection to its agent, if it has one. What is sent while it has none is dropped."""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence

from rmgr_agent.keeper.channel import Channel
from rmgr_agent.keeper.poller import Poller

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rmgr_agent.keeper.protocol import Event, Hello, Request

# The news of a fork waits this long, or the agent and the master would take the CPU from the job as it starts.
_HEAD_START_SECONDS = 0.005
_decode_request: Callable[[bytearray], Request] = json.loads


class AgentLink:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._channel: Channel | None = None
        self._awaiting_room = False
        # Nothing leaves before then.
        self.quiet_until = 0.0
        self.requests: deque[tuple[Request, list[int]]] = deque()

    @property
    def is_open(self) -> bool:
        return self._channel is not None

    def open(self, connection: socket.socket) -> None:
        self._channel, self._awaiting_room = Channel(connection), False
        self._poller.watch(connection.fileno(), self._read)

    def read_to_its_end(self) -> None:
        if self._channel:
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_RD)
        while self._channel:
            self._read()

    def _read(self) -> None:
        assert self._channel
        lines = self._channel.receive(_decode_request)
        if lines is None:
            self._poller.unwatch(self._channel.socket.fileno())
            self._channel.close()
            self._channel = None
        self.requests += lines or ()

    def send(self, line: Event | Hello, descriptors: Sequence[int] = ()) -> None:
        if self._channel:
            self._channel.send(line, descriptors)

    def send_encoded(self, line: bytes) -> None:
        if self._channel:
            self._channel.send_encoded(line)

    def give_head_start(self) -> None:
        if self._channel and self._channel.is_idle():
            self.quiet_until = time.monotonic() + _HEAD_START_SECONDS

    def flush(self) -> None:
        if self._channel and time.monotonic() >= self.quiet_until:
            self.quiet_until = 0.0
            if (unsent := not self._channel.flush()) != self._awaiting_room:
                self._awaiting_room = unsent
                self._poller.wake_for_room(self._channel.socket.fileno(), unsent)
