import os
import struct
import subprocess
import time

import pytest

from rmgr_agent.load.census import Census
from rmgr_agent.load.desktop import Desktop
from rmgr_agent.load.logins import UTMP_RECORD_BYTES, Logins
from rmgr_agent.load.procfs import uptime
from rmgr_agent.load.terminals import Terminals
from tests.agent.load.standins import wait_for


@pytest.fixture
def terminals(tmp_path):
    """Sees only the real ptys that a test links into its own /dev."""
    (tmp_path / "pts").mkdir()
    terminals = Terminals(Census(), str(tmp_path))
    yield terminals
    terminals.close()


def show(path, dev, terminals):
    (dev / "pts" / os.path.basename(path)).symlink_to(path)
    wait_for(lambda: time.time() - os.stat(path).st_ctime > 0.15)
    terminals.refresh()


def test_every_keystroke_on_a_pty_is_seen_and_output_is_not(terminals, tmp_path):
    master, slave = os.openpty()
    with subprocess.Popen(["cat"], stdin=slave, stdout=subprocess.PIPE) as cat:
        try:
            show(os.ttyname(slave), tmp_path, terminals)
            assert terminals.pty_owners() == {os.getuid()}
            # Within one of the kernel's 8 s steps, where the access time stands still.
            for _ in range(3):
                typed_at = uptime()
                os.write(master, b"x\n")
                cat.stdout.readline()
                terminals.refresh()
                assert terminals.touched_at >= typed_at
            last = terminals.touched_at
            os.write(slave, b"output\n")
            os.read(master, 100)
            terminals.refresh()
            assert terminals.touched_at == last
        finally:
            cat.kill()
            os.close(master)
            os.close(slave)
    (link,) = (tmp_path / "pts").iterdir()
    link.unlink()
    terminals.refresh()
    assert (terminals.touched_at, terminals.pty_owners()) == (last, set())


def test_a_terminal_that_cannot_be_watched_is_seen_by_its_access_time(terminals, tmp_path, monkeypatch):
    monkeypatch.setattr(terminals._reads, "watch", lambda path: None)
    terminal = tmp_path / "terminal" / "7"
    terminal.parent.mkdir()
    terminal.write_text("x")
    os.utime(terminal, (time.time() - 5, time.time()))
    show(str(terminal), tmp_path, terminals)
    assert uptime() - terminals.touched_at >= 5
    assert "8 s steps" in terminals.describe()
    typed_at, before = uptime(), terminal.stat().st_atime
    terminal.read_text()
    if terminal.stat().st_atime == before:
        pytest.skip("the temporary directory keeps no access times")
    terminals.refresh()
    assert terminals.touched_at >= typed_at


@pytest.mark.parametrize("holder", ["rmgr-keeper", "rmgr-agent"])
def test_a_pty_whose_master_rmgr_holds_is_not_a_person(terminals, tmp_path, puppet, holder):
    process = puppet(holder)
    show(process.ask("os.ttyname((pty := os.openpty())[1])"), tmp_path, terminals)
    assert process.ask("os.write(pty[0], b'x\\n') and os.read(pty[1], 9)") == r"b'x\n'"
    terminals.refresh()
    assert (terminals.touched_at, terminals.pty_owners()) == (0, set())


def test_a_pty_whose_session_is_a_jobs_is_not_a_person(terminals, tmp_path, puppet):
    master, slave = os.openpty()
    path = os.ttyname(slave)
    job = f"lambda: (os.setsid(), fd := os.open({path!r}, os.O_RDWR), os.write(fd, b'!'), os.read(fd, 9))"
    keeper = puppet("rmgr-keeper")
    try:
        keeper.ask(f"in_child({job})")
        assert os.read(master, 1) == b"!"
        show(path, tmp_path, terminals)
        os.write(master, b"x\n")
        keeper.ask("os.wait()")
        terminals.refresh()
        assert terminals.touched_at == 0
    finally:
        os.close(master)
        os.close(slave)


def utmp_record(kind, pid, line, user):
    return struct.pack("hi32s4x32s", kind, pid, line, user).ljust(UTMP_RECORD_BYTES, b"\0")


def add_session(run, name, **fields):
    (run / "systemd/sessions").mkdir(parents=True, exist_ok=True)
    fields = {"CLASS": "user", "STATE": "active", "TYPE": "tty"} | fields
    (run / "systemd/sessions" / name).write_text("".join(f"{key}={value}\n" for key, value in fields.items()))


def test_utmp_gives_live_logins_that_are_not_jobs(tmp_path, puppet):
    logins, keeper, gone = Logins(str(tmp_path)), puppet("rmgr-keeper"), puppet("gone")
    gone.end()
    logins.refresh()
    assert not logins.has_utmp and not logins.has_logind
    records = [
        (2, 0, b"~", b"reboot"),
        (7, os.getpid(), b"pts/3", b"ada"),
        (7, os.getpid(), b":0", b"grace"),
        (8, os.getpid(), b"pts/4", b"left"),
        (7, gone.pid, b"pts/5", b"crashed"),
        (7, keeper.pid, b"pts/6", b"job"),
    ]
    (tmp_path / "utmp").write_bytes(b"".join(utmp_record(*record) for record in records) + b"torn")
    logins.refresh()
    assert logins.current == [("ada", "pts/3", None), ("grace", None, None)]


def test_logind_gives_people_but_no_greeter_or_service(tmp_path):
    add_session(tmp_path, "1", USER="ada", TTY="pts/0")
    add_session(tmp_path, "2", USER="grace", TYPE="wayland", SEAT="seat0", TTY="tty2")
    add_session(tmp_path, "3", USER="left", STATE="closing")
    add_session(tmp_path, "4", USER="lingers", CLASS="manager")
    add_session(tmp_path, "c1", USER="gdm", CLASS="greeter")
    os.mkfifo(tmp_path / "systemd/sessions/1.ref")
    logins = Logins(str(tmp_path))
    logins.refresh()
    assert sorted(logins.current) == [("ada", "pts/0", None), ("grace", "tty2", "2")]
    assert logins.describe()["logind"] == "yes"


def add_device(root, name, keys):
    capabilities = root / "class/input" / name / "device/capabilities"
    capabilities.mkdir(parents=True)
    (capabilities / "key").write_text(keys + "\n")
    (root / "input").mkdir(exist_ok=True)
    os.mkfifo(root / "input" / name)
    return open(root / "input" / name, "r+b", buffering=0)


def event(kind):
    return struct.pack("llHHi", 0, 0, kind, 1, 1)


def test_keys_and_pointers_are_a_person_but_lights_and_sensors_are_not(tmp_path):
    desktop = Desktop(Logins(str(tmp_path)), str(tmp_path), str(tmp_path), rescan_seconds=0)
    desktop.poll()
    assert not desktop.readable
    with (
        add_device(tmp_path, "event0", "402000000 3803078f800d001 feffffdfffefffff fffffffffffffffe") as keys,
        add_device(tmp_path, "event1", "1f0000 0 0 0 0") as mouse,
        add_device(tmp_path, "event2", "0") as accelerometer,
    ):
        accelerometer.write(event(3))
        keys.write(event(0x11) + event(0))
        desktop.poll()
        assert (desktop.describe(), desktop.touched_at) == ("yes: 2 input devices", 0)
        for device, kind in ((keys, 1), (mouse, 2)):
            before = uptime()
            device.write(event(kind) + event(0))
            desktop.poll()
            assert desktop.touched_at >= before
    desktop.poll()
    assert not desktop.readable, "both were unplugged"


def test_without_input_devices_the_idle_hint_stands_in(tmp_path, monkeypatch):
    add_session(tmp_path, "2", USER="grace", TYPE="x11", SEAT="seat0")
    monkeypatch.setenv("PATH", str(tmp_path))
    logins = Logins(str(tmp_path))
    logins.refresh()
    desktop = Desktop(logins, str(tmp_path), str(tmp_path), rescan_seconds=0)

    def idle_after(hint):
        since = int((time.monotonic() - 5) * 1e6)
        (tmp_path / "loginctl").write_text(
            f"#!/bin/sh\necho IdleHint={hint}; echo IdleSinceHintMonotonic={since}"
        )
        (tmp_path / "loginctl").chmod(0o755)
        asked_at = uptime()
        desktop.poll()
        return asked_at - desktop.touched_at

    desktop.poll()
    assert not desktop.readable
    assert idle_after("yes") >= 4.9
    assert idle_after("no") <= 0
    assert "idle hint" in desktop.describe()
