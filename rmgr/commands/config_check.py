"""`rmgr config check`: loads a file as the master would, with no master."""

from __future__ import annotations

import argparse
import json
import sys

from rmgr.master.configuration import load_file


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rmgr config check",
        description="Check a configuration file without applying it.",
        epilog="example: rmgr config check rmgr.toml",
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    arguments = parser.parse_args(argv[2:])
    warnings = load_file(arguments.file).warnings
    if arguments.json:
        print(json.dumps({"ok": True, "warnings": warnings}))
        return 0
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    counted = f", with {len(warnings)} warning{'s' if len(warnings) > 1 else ''}" if warnings else ""
    print(f"{arguments.file} is valid{counted}")
    return 0
