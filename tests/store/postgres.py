"""A PostgreSQL server of the tests' own, on loopback. Import both fixtures to use either."""

import contextlib
import glob
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.e2e.lab import OTHER_USER, as_user, eventually, free_port_pair, missing

PASSWORD = "hunter2-not-for-logs"


class Server:
    def __init__(self):
        found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
        if not found[-1]:
            missing("PostgreSQL")
        self._bin = Path(found[-1]).parent
        self._data = Path(tempfile.mkdtemp(prefix="rmgr-postgres-"))
        # It refuses to run as root.
        self._as = {"cwd": "/", **(as_user(OTHER_USER) if os.geteuid() == 0 else {})}
        os.chown(self._data, self._as.get("user", -1), -1)
        self._numbers = itertools.count()
        self.port = free_port_pair()
        initdb = [self._bin / "initdb", "--no-sync", "--no-locale", "-E", "UTF8", "-U", "admin", self._data]
        subprocess.run(initdb, check=True, capture_output=True, **self._as)
        rules = "host all admin 127.0.0.1/32 trust\nhost all rmgr 127.0.0.1/32 scram-sha-256\n"
        (self._data / "pg_hba.conf").write_text(rules)
        self.start()
        self.sql(f"CREATE ROLE rmgr LOGIN PASSWORD '{PASSWORD}'")

    def start(self):
        command = [
            self._bin / "postgres",
            "-D",
            self._data,
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
        ]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as)

        def answers():
            with contextlib.suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")

        eventually(answers)

    def crash(self):
        """With no checkpoint, so that the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def close(self):
        self.crash()
        shutil.rmtree(self._data)

    def connect(self, database="postgres"):
        return psycopg.connect(
            host="127.0.0.1", port=self.port, user="admin", dbname=database, autocommit=True
        )

    def sql(self, statement):
        with self.connect() as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def new_database(self):
        """Its URL, for a role that is no superuser."""
        name = f"cluster{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name} OWNER rmgr")
        return f"postgresql://rmgr:{PASSWORD}@127.0.0.1:{self.port}/{name}"


@pytest.fixture(scope="module")
def postgres():
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def setting(request):
    """A value for `store`, of each kind."""
    return "sqlite" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
