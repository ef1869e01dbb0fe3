"""A look-up that fails is told from a user who does not exist."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.system.directory import Directory

PRELUDE = """
import asyncio, os, pathlib, resource
from rmgr.system import accounts
accounts._FRESH_SECONDS = accounts._DOUBTFUL_SECONDS = 0
mood, known = pathlib.Path(os.environ["FLAKY"]).write_text, accounts.Accounts()
run = asyncio.new_event_loop().run_until_complete
def show(who):
    try:
        print((account := run(known.get(who))) and account.name)
    except OSError as error:
        print(error)
"""


@pytest.fixture
def shown(tmp_path):
    directory = Directory(tmp_path)

    def run(code, **env):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        return subprocess.check_output(command, env=os.environ | directory.env | env, text=True).splitlines()

    return run


def test_a_working_directory_has_users_strangers_and_ids_with_no_name(shown):
    assert shown("show(61004); show('ada'); show('bob'); show(61005)") == ["ada", "ada", "None", "61005"]


def test_a_directory_that_is_down_is_a_failure_that_passes(shown):
    assert shown("mood('down'); show(61004); show('ada'); show('root'); mood('up'); show(61004)") == [
        "the user id 61004 cannot be looked up: the directory service is not running",
        "the user ada cannot be looked up: the directory service is not running",
        "root",
        "ada",
    ]


def test_a_directory_that_never_answers_is_a_failure(shown):
    assert shown("accounts._ANSWER_SECONDS = 0.1; mood('mute'); show('ada'); mood('up')") == [
        "the user ada cannot be looked up: the directory service does not answer"
    ]


def test_a_user_who_was_known_is_known_through_an_outage(shown):
    code = "show(61004); mood('down'); show(61004); show(61004); mood('mute'); show(61004); mood('up')"
    assert shown(code) == ["ada"] * 4


def test_a_later_service_that_hides_the_failure_makes_no_number_of_a_name(shown):
    code = "accounts._REFRESH_SECONDS = 60; show(61004); mood('down'); show(61004); mood('up'); show(61004)"
    assert shown(code, FLAKY_ORDER="flaky files") == [
        "ada",
        "the user id 61004 cannot be looked up: it was ada, and now has no name",
        "ada",
    ]


def test_a_process_with_no_descriptor_left_makes_no_number_of_a_name(shown):
    code = "show(0); resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0)); show(1)"
    assert shown(code) == [
        "root",
        "the user id 1 cannot be looked up: the directory service failed (Too many open files)",
    ]
