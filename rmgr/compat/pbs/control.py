"""PBS's qdel, qhold, qrls and qsig."""

from __future__ import annotations

from rmgr.compat.acting import FINISHED, MISSING, act_on
from rmgr.compat.invocation import Invocation, complain
from rmgr.compat.listing import search
from rmgr.compat.options import Grammar
from rmgr.compat.pbs.ids import UNKNOWN_JOB, read_id
from rmgr.model.errors import invalid


def qdel(call: Invocation) -> int:
    # The rest choose how soon and how thoroughly; a kill here always leaves nothing behind.
    options, words = Grammar("-p -a -x", "-t -W -m", attached="-W").read_all(call.words)
    if [word.lower() for word in words] == ["all"]:
        words = [job["id"] for job in search(call.connection, [call.user])]
        return _act(call, options, words, "kill") if words else 0
    return _act(call, options, words, "kill")


def qhold(call: Invocation) -> int:
    return _act(call, *Grammar("", "-h -t").read_all(call.words), "hold")


def qrls(call: Invocation) -> int:
    return _act(call, *Grammar("", "-h -t").read_all(call.words), "release")


def qsig(call: Invocation) -> int:
    options, words = Grammar("", "-s", attached="-s").read_all(call.words)
    signal = options.get("-s", "TERM")
    if signal in ("suspend", "resume"):
        return _act(call, {}, words, signal)
    return _act(call, {"-s": signal}, words, "signal")


def _act(call: Invocation, options: dict[str, str], words: list[str], action: str) -> int:
    if not words:
        raise invalid("give a job's id")
    ids = [job_id for word in words for job_id in read_id(word, options.get("-t"))]
    status = 0
    for job_id, _, problem in act_on(call.connection, ids, action, options.get("-s")):
        # Tools cancel jobs that have just ended, and most take a failure badly.
        if problem is None or (problem.code == FINISHED and action in ("kill", "signal")):
            continue
        unknown = problem.code == MISSING
        complain(
            f"{call.command}: " + (f"Unknown Job Id {job_id}" if unknown else f"{job_id}: {problem.message}")
        )
        status = UNKNOWN_JOB if unknown else 1
    return status
