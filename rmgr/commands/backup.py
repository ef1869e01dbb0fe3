"""`rmgr restore`. Taking a backup goes through the master, and is in rmgr.cli.backup."""

from __future__ import annotations

import argparse
import contextlib
import os
import time

from rmgr.master.configuration import load_file
from rmgr.model.errors import Refusal
from rmgr.store.backup import BackupFile
from rmgr.store.database import Database, StoreError, UnusableStore
from rmgr.store.opening import open_database
from rmgr.store.restoring import Restored, restore_backup
from rmgr.system import daemon
from rmgr.system.sockets import personal_dir


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rmgr restore",
        description="Put a backup in a store on which no master is running. Run it as the master's user. "
        "Pending jobs are held, since they may have run since the backup.",
        epilog="example: rmgr restore rmgr.backup --dir /var/lib/rmgr-master --config /etc/rmgr/rmgr.toml",
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="from rmgr backup")
    add(
        "--dir",
        type=os.path.abspath,
        default=os.environ.get("RMGR_DIR") or personal_dir(),
        metavar="D",
        help="the master's directory; default: RMGR_DIR, or that of rmgr up",
    )
    add("--config", metavar="F", help="the master's configuration, for its `store`; default: SQLite in D")
    add("--force", action="store_true", help="replace a store that already holds a cluster, or is damaged")
    arguments = parser.parse_args(argv[1:])
    store = load_file(arguments.config).config.cluster.store if arguments.config else "sqlite"
    backup = BackupFile(arguments.file)
    try:
        database = open_database(store, arguments.dir)
        daemon.claim_directory(arguments.dir)
        restored = _restore(backup, database, arguments.force)
    except daemon.DirectoryInUse as refusal:
        raise Refusal("conflict", f"{refusal}; stop every master first") from None
    except (StoreError, OSError) as error:
        raise Refusal("conflict", str(error)) from None
    made_at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(backup.header.made_at))
    print(f"Restored the backup of {made_at} into {database.name}.")
    print(f"The epoch is now {restored.epoch}, and the next job id {restored.next_number}.")
    if restored.held:
        print(
            f"Pending jobs held: {restored.held}. Find out whether each has run, then rmgr release or kill it."
        )
    if restored.placed:
        print(f"Jobs that had hosts: {restored.placed}. They go on if their agents still have them.")
    return 0


def _restore(backup: BackupFile, database: Database, force: bool) -> Restored:
    try:
        return restore_backup(backup, database, force, time.time())
    except UnusableStore as error:
        if database.shared:
            raise
        if not force:
            raise Refusal("conflict", f"{error}. --force moves it aside") from None
    aside = f"{database.name}.damaged-{int(time.time())}"
    for suffix in ("-wal", "-shm", ""):
        with contextlib.suppress(FileNotFoundError):
            os.rename(database.name + suffix, aside + suffix)
    print(f"The damaged store is kept as {aside}.")
    return restore_backup(backup, database, force, time.time())
