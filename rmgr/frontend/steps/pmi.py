"""Serves version 1 of the Process Management Interface, by which MPICH's ranks find one another.

Each rank sends lines like `cmd=put kvsname=k key=a value=b` on the socket in PMI_FD, and waits for the answer. What
the ranks put is passed to every host at the next barrier.
"""

from __future__ import annotations

import json
import socket
from functools import partial

from rmgr.frontend.steps import frames
from rmgr.frontend.steps.loop import Loop, Writer, read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rmgr.client.messages import Json

_LONGEST_LINE_BYTES = 2**16
_LONGEST_VALUE = 1024


def process_mapping(hosts_of_ranks: list[int]) -> str | None:
    """Which ranks share a host, as runs of (first host, hosts, ranks on each). MPICH repeats it as needed."""
    runs: list[list[int]] = []
    for host in hosts_of_ranks:
        if runs and runs[-1][0] == host:
            runs[-1][2] += 1
        else:
            runs.append([host, 1, 1])
    blocks: list[list[int]] = []
    for run in runs:
        if blocks and blocks[-1][0] + blocks[-1][1] == run[0] and blocks[-1][2] == run[2]:
            blocks[-1][1] += 1
        else:
            blocks.append(run)
    text = f"(vector,{','.join('({},{},{})'.format(*block) for block in blocks)})"
    # With none, MPICH works it out from the hosts' names.
    return text if len(text) < _LONGEST_VALUE else None


class Pmi:
    def __init__(self, loop: Loop, plan: Json, tell: Callable[[int, int, bytes], None]) -> None:
        self._loop, self._tell = loop, tell
        self._name, self._size, self._ranks_here = plan["world"], plan["size"], len(plan["ranks"])
        mapping = process_mapping(plan["hosts_of_ranks"])
        self._values = {"PMI_process_mapping": mapping} if mapping else {}
        self._fresh: dict[str, str] = {}
        self._at_barrier: list[Writer] = []
        self.joined: set[int] = set()

    def connect(self, rank: int) -> tuple[int, dict[str, str]]:
        """The descriptor that the rank inherits, and its variables."""
        ours, theirs = (end.detach() for end in socket.socketpair())
        self._loop.readers[ours] = partial(self._listen, rank, Writer(self._loop, ours), bytearray())
        variables = {"PMI_FD": theirs, "PMI_RANK": rank, "PMI_SIZE": self._size, "PMI_JOBID": self._name}
        return theirs, {name: str(value) for name, value in variables.items()}

    def _listen(self, rank: int, writer: Writer, heard: bytearray) -> None:
        data = read(writer.fd)
        heard += data or b""
        while (end := heard.find(b"\n")) >= 0:
            line = heard[:end].decode("latin-1")
            del heard[: end + 1]
            if answer := self._answer(rank, writer, line):
                writer.write(f"cmd={answer}\n".encode("latin-1"))
        if data == b"" or len(heard) > _LONGEST_LINE_BYTES:
            del self._loop.readers[writer.fd]
            writer.close()

    def _answer(self, rank: int, writer: Writer, line: str) -> str | None:
        head, _, value = line.partition(" value=")
        given = {name: text for name, _, text in (word.partition("=") for word in head.split())}
        match given.get("cmd"):
            case "init":
                if not self.joined:
                    self._tell(frames.JOINED, rank, b"")
                self.joined.add(rank)
                refused = given.get("pmi_version", "1") != "1"
                return f"response_to_init pmi_version=1 pmi_subversion=1 rc={-refused}"
            case "get_maxes":
                return f"maxes kvsname_max=256 keylen_max=64 vallen_max={_LONGEST_VALUE} rc=0"
            case "get_appnum":
                return "appnum appnum=0 rc=0"
            case "get_universe_size":
                return f"universe_size size={self._size} rc=0"
            case "get_my_kvsname":
                return f"my_kvsname kvsname={self._name} rc=0"
            case "put":
                self._values[given.get("key", "")] = self._fresh[given.get("key", "")] = value
                return "put_result rc=0 msg=success"
            case "get":
                found = self._values.get(given.get("key", ""))
                return (
                    "get_result rc=-1 msg=unknown_key"
                    if found is None
                    else f"get_result rc=0 msg=success value={found}"
                )
            case "barrier_in":
                self._wait(writer)
            case "finalize":
                return "finalize_ack rc=0"
            case "abort":
                code = given.get("exitcode", "")
                self._tell(frames.ABORT, int(code) % 256 if code.lstrip("-").isdecimal() else 1, b"")
            case "publish_name" | "unpublish_name" | "lookup_name" as command:
                return f"{command.removesuffix('_name')}_result rc=-1 msg=not_supported"
            # A request to spawn has many lines.
            case None if line == "endcmd":
                return "spawn_result rc=-1 msg=not_supported"
        return None

    def _wait(self, writer: Writer) -> None:
        self._at_barrier.append(writer)
        if len(self._at_barrier) == self._ranks_here:
            self._tell(frames.BARRIER, 0, json.dumps(self._fresh).encode())
            self._fresh = {}

    def release(self, by_host: list[dict[str, str]]) -> None:
        for values in by_host:
            self._values |= values
        waiting, self._at_barrier = self._at_barrier, []
        for writer in waiting:
            writer.write(b"cmd=barrier_out rc=0\n")
