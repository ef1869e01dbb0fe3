"""A directory service, as the C library meets one, that a test can take down."""

import shutil
import subprocess
from pathlib import Path

from tests.e2e.lab import missing

USER, UID = "ada", 61004


class Directory:
    """Processes that are started with `env` use it."""

    def __init__(self, directory):
        if not shutil.which("gcc"):
            missing("gcc")
        library, self._mood = directory / "libnss_flaky.so.2", directory / "mood"
        source = Path(__file__).with_name("nss_flaky.c")
        subprocess.run(
            ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True
        )
        self.env = {"LD_PRELOAD": str(library), "FLAKY": str(self._mood)}
        self.set("up")

    def set(self, mood):
        self._mood.write_text(mood)
