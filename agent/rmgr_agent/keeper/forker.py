"""The forker: a bare interpreter that forks jobs for a busy keeper, as the keeper's own children.

A fork costs by the memory of the process that forks, and by the pages that it and its child write afterwards.
This one imports little, and does next to nothing between two forks.

A request is a packet: the marshalled steps, with the cgroup, the journal and the outcome pipe attached. The answer
is the new process id, or -1 if nothing was forked. A first 0 says that the forker is ready. A keeper that has
outlived an upgrade starts the new forker, so none of this may change.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os

from rmgr_agent.keeper import child, kernel

# Descriptors that arrive take the lowest free numbers.
SOCKET_FD, _CGROUP_FD, JOURNAL_FD, _OUTCOME_FD = 3, 4, 5, 6
MAX_REQUEST_BYTES = 64 * 1024


def main() -> None:
    kernel.die_with_parent(b"rmgr-forker")
    gc.disable()
    os.closerange(_CGROUP_FD, os.sysconf("SC_OPEN_MAX"))
    # Jobs would inherit these ignored.
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    receive = _socket.socket(fileno=SOCKET_FD).recvmsg_into
    fork = kernel.fork_into(_CGROUP_FD, None)
    buffers, room, pid = [bytearray(MAX_REQUEST_BYTES)], _socket.CMSG_LEN(12), 0
    tell = JOURNAL_FD, _OUTCOME_FD
    while True:
        try:
            os.write(SOCKET_FD, b"%d" % pid)
            if not receive(buffers, room, _socket.MSG_CMSG_CLOEXEC)[0]:
                return
        except ConnectionError:
            return
        if not (pid := fork()):
            # Or the keeper would not see the forker's end while this one hangs.
            os.close(SOCKET_FD)
            steps, head = marshal.loads(buffers[0])
            child.run([(child.CALLS[n], given, what) for n, given, what in steps], head, tell)
        os.closerange(_CGROUP_FD, _OUTCOME_FD + 1)
