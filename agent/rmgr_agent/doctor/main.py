"""The `rmgr doctor` command."""

from __future__ import annotations

import argparse
import asyncio
import os

import msgspec

from rmgr.model.errors import invalid
from rmgr.wire.jointoken import decode_join_token
from rmgr_agent.doctor.findings import Finding
from rmgr_agent.doctor.host import examine, find_directory


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rmgr doctor",
        description="Check this host, and say how to fix each finding. Exits 1 only if jobs cannot run here.",
        epilog="example: RMGR_JOIN=rmgr-join-... rmgr doctor",
    )
    add = parser.add_argument
    add("--dir", metavar="D", help="the agent's; default: RMGR_DIR, the system's, or that of rmgr up")
    add(
        "--join", metavar="TOKEN", help="check a host before it joins; the token is not used up. Or RMGR_JOIN"
    )
    add("--json", action="store_true", help="print the findings as JSON")
    arguments = parser.parse_args(argv[1:])
    if arguments.dir and not os.path.isdir(arguments.dir):
        raise invalid(f"--dir {arguments.dir}: there is no such directory")
    text = arguments.join or os.environ.get("RMGR_JOIN")
    token = decode_join_token(text) if text else None
    findings = asyncio.run(examine(find_directory(arguments.dir or os.environ.get("RMGR_DIR")), token))
    failed = any(finding.level == "error" for finding in findings)
    if arguments.json:
        print(msgspec.json.encode(findings).decode())
    else:
        print(*map(_lines, findings), sep="\n")
        print("Jobs cannot run here." if failed else "Nothing found keeps jobs from running here.")
    return int(failed)


def _lines(finding: Finding) -> str:
    # Names and causes come from tokens and other machines, and must not reach a terminal as they are.
    message, mend = (text.encode("unicode_escape").decode() for text in (finding.message, finding.mend or ""))
    return f"{finding.level:<8} {finding.check:<10} {message}" + (f"\n{'':<20}mend: {mend}" if mend else "")
