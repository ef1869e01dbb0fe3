"""Finds this host's agent, and runs the checks that what is known of it allows."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import os
from collections.abc import Iterator

import msgspec

from rmgr import __version__
from rmgr.model.errors import Refusal
from rmgr.system.sockets import SYSTEM_AGENT_DIR, ShortPath, personal_dir
from rmgr.wire.jointoken import JoinToken
from rmgr_agent.condition import CONDITION_REQUEST, Condition
from rmgr_agent.doctor import machine
from rmgr_agent.doctor.findings import Finding
from rmgr_agent.doctor.masters import check_masters
from rmgr_agent.joining import Identity
from rmgr_agent.membership import identity_file

_ANSWER_SECONDS = 10.0
_LEAST_FREE_BYTES = 16 * 2**20
_JOIN = "sudo RMGR_JOIN=TOKEN deploy/install agent, with a token from rmgr join-token"
_RESTART = "systemctl restart rmgr-agent, which leaves jobs running"


def find_directory(named: str | None) -> str:
    """The named one, or else that of the system's agent or of `rmgr up`."""
    for place in [os.path.expanduser(named)] if named else [SYSTEM_AGENT_DIR, personal_dir()]:
        for directory in (place, *sorted(glob.glob(f"{glob.escape(place)}/hosts/*"))):
            if os.path.exists(f"{directory}/keeper.lock"):
                return directory
    return named or SYSTEM_AGENT_DIR


async def examine(directory: str, token: JoinToken | None) -> list[Finding]:
    agent, identity = None, None
    try:
        agent = await _ask_agent(directory)
        findings = list(_of_running_agent(agent))
    except (OSError, msgspec.DecodeError) as error:
        findings = [_of_silent_agent(directory, error, token)]
        try:
            identity = _readable_identity(directory)
        except Refusal as refusal:
            findings.append(Finding("state", "error", refusal.message, f"if it is beyond mending: {_JOIN}"))
    findings += _of_disk(directory)

    known = agent or identity
    if token and not (agent and agent.linked_to):
        findings += await check_masters(token.masters, token)
    elif known and known.ca:
        findings += await check_masters(known.masters, known.ca)
    else:
        mend = "give --join, or RMGR_JOIN, a token from rmgr join-token"
        findings.append(Finding("tcp", "warning", "no master is known, so none was tried", mend))
    findings += machine.check_cgroups(agent)
    for each in agent.protections if agent else ():
        findings.append(Finding(each.what, "warning" if each.mend else "ok", each.message, each.mend))
    findings += machine.check_sources(agent.sources if agent else await machine.own_sources())
    findings += machine.check_mpich()
    return findings


async def _ask_agent(directory: str) -> Condition:
    async with asyncio.timeout(_ANSWER_SECONDS):
        with ShortPath(directory) as path:
            reader, writer = await asyncio.open_unix_connection(path)
        with contextlib.closing(writer):
            writer.write(CONDITION_REQUEST + b"HTTP/1.0\r\n\r\n")
            return msgspec.json.decode((await reader.read()).partition(b"\r\n\r\n")[2], type=Condition)


def _readable_identity(directory: str) -> Identity | None:
    file = identity_file(directory)
    return file.read() if os.access(file.path, os.R_OK) else None


def _of_running_agent(agent: Condition) -> Iterator[Finding]:
    if agent.linked_to:
        yield Finding("agent", "ok", f"{agent.name} is linked to the master at {agent.linked_to}")
    else:
        mend = "fix what is found below; journalctl -u rmgr-agent has the agent's own account"
        yield Finding("agent", "error", f"{agent.name} has no link to a master", mend)
    if agent.unready and (agent.cgroup or agent.why_no_cgroup):
        mend = "the host takes jobs again by itself once that has passed"
        yield Finding("agent", "error", f"no job can start for now: {agent.unready}", mend)
    elif agent.unready:
        mend = "systemctl start rmgr-jobs; if that is active, see journalctl -u rmgr-jobs"
        yield Finding("keeper", "error", agent.unready, mend)
    if agent.only_user:
        message = f"the agent is not root, and runs only the jobs of {agent.only_user}"
        yield Finding("users", "warning", message, f"for everyone's: {_JOIN}")
    if agent.version != __version__:
        message = f"the running agent is {agent.version}, and this command {__version__}"
        yield Finding("version", "warning", message, _RESTART)


def _of_silent_agent(directory: str, error: Exception, token: JoinToken | None) -> Finding:
    if isinstance(error, PermissionError):
        return Finding(
            "agent", "warning", f"you may not enter {directory}", "run this as its owner or as root"
        )
    if isinstance(error, TimeoutError):
        return Finding("agent", "error", f"the agent in {directory} does not answer", _RESTART)
    if isinstance(error, msgspec.DecodeError):
        mend = "name the agent's directory with --dir; if this is it, restart the agent"
        return Finding("agent", "warning", f"what answers in {directory} is a master or an older agent", mend)
    if os.path.exists(identity_file(directory).path) and token is None:
        mend = "systemctl start rmgr-jobs rmgr-agent; if it stops again, see journalctl -u rmgr-agent"
        return Finding("agent", "error", f"the agent in {directory} is not running", mend)
    # With a token, the question is whether jobs could run once it has joined.
    return Finding("agent", "warning" if token else "error", f"no agent has joined from {directory}", _JOIN)


def _of_disk(directory: str) -> Iterator[Finding]:
    with contextlib.suppress(OSError):
        status = os.statvfs(directory)
        # Root may use the reserved blocks too.
        free = (status.f_bavail if os.stat(directory).st_uid else status.f_bfree) * status.f_frsize
        if free < _LEAST_FREE_BYTES:
            message = f"{directory} has {free >> 10} KiB free, and no job starts once it is full"
            yield Finding("disk", "warning" if free else "error", message, "free some space there")
