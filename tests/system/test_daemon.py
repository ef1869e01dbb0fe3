"""What both daemons do to start."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from rmgr.model.errors import Refusal
from rmgr.system.daemon import claim_directory


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_directory_with_no_locks_is_refused_in_words(tmp_path, monkeypatch, request, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    mask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(mask))
    with pytest.raises(Refusal, match=f"{tmp_path}: its file system gives no locks .* local disk"):
        claim_directory(str(tmp_path))


def test_no_control_character_reaches_the_log():
    code = r"""
import logging
from rmgr.system.daemon import become_daemon
become_daemon("test", "test")
text = "é 日本 \u202e \u2066 \u200b \u2028 \x1b[2J \x9b \r \U000e0041 \nforged"
logging.warning("%s", text)
logging.error("fault", exc_info=ValueError(text))
"""
    log = subprocess.run([sys.executable, "-X", "utf8", "-c", code], capture_output=True).stderr.decode()
    shown = r"é 日本 \u202e \u2066 \u200b \u2028 \x1b[2J \x9b \r \U000e0041 "
    first, _, *traceback = log.split("\n")
    assert first.endswith(f"test: warning: {shown}\\nforged")
    assert traceback == [f"  ValueError: {shown}", "  forged", ""]
