"""Lets Open MPI's ranks find one another, through PMIx.

A PMIx server takes long to start, and most steps need none. So the tasks are told of a port where nothing serves yet.
Once one connects, the server is started from the library that the task has loaded, and the connection joined to it.
"""

from __future__ import annotations

import os
import re
import socket
from contextlib import suppress
from functools import partial

from rmgr.frontend.steps import frames
from rmgr.frontend.steps.loop import Loop, Writer, read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.client.messages import Json
    from rmgr.frontend.steps.libpmix import Server

_SERVER_NAME = "rmgr-server"
# For an Open MPI that has PMIx built in, under other names.
_SYSTEMS_LIBRARY = "libpmix.so.2"


class Pmix:
    def __init__(self, loop: Loop, plan: Json, tell: Callable[[int, int, bytes], None]) -> None:
        self._loop, self._plan, self._tell = loop, plan, tell
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        loop.readers[self._listener.fileno()] = self._accept
        self.server: Server | None = None

    def variables(self, rank: int) -> dict[str, str]:
        address = f"{_SERVER_NAME}.0;tcp4://127.0.0.1:{self._listener.getsockname()[1]}"
        return {
            **{f"PMIX_SERVER_URI{version}": address for version in ("2", "21", "3", "4", "41")},
            "PMIX_NAMESPACE": f"rmgr.{self._plan['world']}",
            "PMIX_RANK": str(rank),
            "PMIX_HOSTNAME": self._plan["hosts"][self._plan["hosts_of_ranks"][rank]],
            "PMIX_SECURITY_MODE": "native",
            "PMIX_GDS_MODULE": "hash",
            # Open MPI 4 takes itself to be alone under a launcher that it does not know.
            "OMPI_MCA_schizo": "ompi",
            "OMPI_MCA_ess": "pmi",
        }

    def _accept(self) -> None:
        # It may have hung up already.
        with suppress(OSError):
            task = self._listener.accept()[0].detach()
            # Any user can reach the port, and the server would take their word for who they are.
            if not _is_own_users(task):
                os.close(task)
            elif server := self._started():
                ends = (
                    Writer(self._loop, task),
                    Writer(self._loop, socket.create_connection(server.address).detach()),
                )
                for one, other in (ends, ends[::-1]):
                    self._loop.readers[one.fd] = partial(self._pass_on, one, other)

    def _started(self) -> Server | None:
        if self.server is None:
            from rmgr.frontend.steps.libpmix import Server

            self._tell(frames.JOINED, 0, b"")
            try:
                self.server = Server(_tasks_library(), _SERVER_NAME, self._loop, self._plan, self._tell)
            except (OSError, AttributeError) as error:
                # The connection stays open. With none, Open MPI 5 would run each task as a world of its own.
                del self._loop.readers[self._listener.fileno()]
                self._tell(frames.STDERR, 0, f"rmgr: cannot serve PMIx: {error}; use mpirun\n".encode())
                self._tell(frames.ABORT, 1, b"")
        return self.server

    def _pass_on(self, source: Writer, target: Writer) -> None:
        if data := read(source.fd):
            target.write(data)
        elif data is not None:
            for end in (source, target):
                del self._loop.readers[end.fd]
                end.close()


def _is_own_users(connection: int) -> bool:
    with socket.socket(fileno=os.dup(connection)) as own:
        ends = [f"0100007F:{port:04X}" for _, port in (own.getpeername(), own.getsockname())]
    with open("/proc/net/tcp") as table:
        peer = next((row for row in map(str.split, table) if row[1:3] == ends), None)
    return peer is not None and int(peer[7]) == os.geteuid()


def _tasks_library() -> str:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.getsid(int(pid)) == os.getsid(0):
                with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
                    if found := re.search(r" (/.*/libpmix[^/\n]*\.so[.0-9]*)$", maps.read(), re.M):
                        return found[1]
    return _SYSTEMS_LIBRARY
