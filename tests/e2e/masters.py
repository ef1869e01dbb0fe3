"""A lab with several masters on one PostgreSQL database."""

import contextlib
import re

from tests.e2e.lab import BIN, eventually, free_port_pair


def add_master(lab, name, store, *more, config=None, listen="127.0.0.1"):
    """By default its file says only where the store is."""
    path = lab.root / f"{name}.toml"
    path.write_text(config or f'[cluster]\nstore = "{store}"\n')
    command = [BIN / "rmgr", "master", "--dir", lab.root / name, "--config", path, *more]
    return lab.daemon(name, [*command, "--listen", f"{listen}:{free_port_pair()}"]).start()


def url_of(master):
    return re.search(r"API at (\S+),", master.output)[1]


def serves(lab, master):
    with contextlib.suppress(OSError):
        return lab.request("GET", "/healthz", directory=master.directory)[0] == 200
    return False


def follow_leader(lab, *masters):
    """Waits until one of them leads, and makes it the lab's."""
    lab.master = eventually(
        lambda: next((master for master in masters if serves(lab, master)), None),
        lambda: [master.log for master in masters],
    )
    return lab.master
