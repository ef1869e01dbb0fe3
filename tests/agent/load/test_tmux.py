"""A detached tmux is no login."""

import os
import shutil
import subprocess
import time

import pytest

from rmgr_agent.load.census import Census
from rmgr_agent.load.logins import Logins
from rmgr_agent.load.terminals import Terminals
from tests.agent.load.standins import wait_for
from tests.agent.load.test_people import utmp_record
from tests.e2e.lab import missing


@pytest.fixture
def window(tmp_path):
    """The server's pid, and the terminal of its one window."""
    tmux = [shutil.which("tmux") or missing("tmux"), "-f", os.devnull, "-S", tmp_path / "tmux"]
    new = ["new-session", "-d", "-P", "-F", "#{pid} #{pane_tty}", "cat"]
    pid, terminal = subprocess.check_output([*tmux, *new], text=True).split()
    yield int(pid), terminal
    subprocess.run([*tmux, "kill-server"], check=True)


def test_its_entry_in_utmp_does_not_count(tmp_path, window):
    records = utmp_record(7, window[0], b"pts/3", b"away"), utmp_record(7, 1, b"pts/4", b"here")
    (tmp_path / "utmp").write_bytes(b"".join(records))
    logins = Logins(str(tmp_path))
    logins.refresh()
    assert [login.user for login in logins.current] == ["here"]


def test_its_pty_does_not_count_where_there_is_no_utmp(tmp_path, window):
    (tmp_path / "pts").mkdir()
    (tmp_path / "pts/0").symlink_to(window[1])
    wait_for(lambda: time.time() - os.stat(window[1]).st_ctime > 0.15)
    terminals = Terminals(Census(), str(tmp_path))
    terminals.refresh()
    assert (terminals.describe(), terminals.pty_owners()) == ("yes: 1 terminals", set())
    terminals.close()
