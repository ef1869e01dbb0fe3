"""`rmgr config import`: another batch system's configuration as rmgr's TOML."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

from rmgr.compat.configdraft import ConfigDraft
from rmgr.compat.lsf.importer import import_lsf
from rmgr.compat.pbs.importer import import_pbs
from rmgr.compat.reconcile import reconcile
from rmgr.compat.sge.importer import import_sge
from rmgr.compat.slurm.importer import import_slurm
from rmgr.compat.sources import SYSTEM_NAMES, Source, read_source

_IMPORTERS: dict[str, Callable[[list[Source], ConfigDraft], None]] = {
    "lsf": import_lsf,
    "sge": import_sge,
    "pbs": import_pbs,
    "slurm": import_slurm,
}


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rmgr config import",
        description="Print another batch system's configuration as rmgr's TOML. Give all its files at once.",
        epilog="example: rmgr config import lsf lsb.queues lsb.hosts lsf.cluster.lab lsf.shared > rmgr.toml",
    )
    parser.add_argument("system", type=str.lower, choices=list(_IMPORTERS))
    parser.add_argument("files", metavar="FILE", nargs="+", help="a file, or - for standard input")
    arguments = parser.parse_args(argv[2:])
    draft = translate(arguments.system, arguments.files)
    heading = f"Imported from {SYSTEM_NAMES[arguments.system]}. Read the comments before using it."
    # TOML is UTF-8 whatever the locale is.
    sys.stdout.buffer.write(draft.render(heading).encode())
    if left := sum(table.left_out for table in draft.tables.values()):
        print(f"rmgr: settings not carried over: {left}; each has a comment", file=sys.stderr)
    return 0


def translate(system: str, paths: list[str]) -> ConfigDraft:
    draft = ConfigDraft()
    _IMPORTERS[system]([read_source(path, system) for path in dict.fromkeys(paths)], draft)
    reconcile(draft)
    return draft
