"""A Debian guest under qemu, with software emulation and no network device."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.e2e.lab import ROOT

CACHE = ROOT / ".guest"
PACKAGES = "systemd-sysv,udev,dbus,libpam-systemd,sudo,python3-venv,linux-image-cloud-amd64"
NEXT_VERSION = "99.0"
PATIENCE_SECONDS = 120
_COMMAND_SECONDS = 900

_FILES = {
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost\n127.0.1.1 guest.lab.example guest\n127.0.1.2 head.lab.example\n",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    # In place of the package index.
    "etc/pip.conf": "[global]\nno-index = true\nfind-links = /srv/wheels\n",
    "etc/systemd/system.conf.d/slow.conf": "[Manager]\nDefaultTimeoutStartSec=300\n",
    "etc/systemd/system/serve.service": (
        "[Unit]\nAfter=multi-user.target\n[Service]\nWorkingDirectory=/srv/rmgr\n"
        "ExecStart=/usr/bin/python3 -I /srv/rmgr/tests/deploy/serve.py\n"
    ),
    "etc/systemd/system/graphical.target.d/serve.conf": "[Unit]\nWants=serve.service\n",
}


def _run(*command):
    subprocess.run(list(map(str, command)), check=True)


def _system():
    root, unfinished = CACHE / "root", CACHE / "root.new"
    if not root.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        CACHE.mkdir(exist_ok=True)
        mirror = os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
        options = ["--arch=amd64", "--variant=minbase", f"--include={PACKAGES}"]
        _run("debootstrap", *options, "bookworm", unfinished, mirror)
        unfinished.rename(root)
    return root


def _copy_checkout(target):
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


def _make_wheels(srv, scratch):
    """/srv/wheels has what the checkout needs, and /srv/next a later release of it, with the extras."""
    _copy_checkout(scratch)
    init = scratch / "rmgr/__init__.py"
    init.write_text(init.read_text().partition("__version__")[0] + f'__version__ = "{NEXT_VERSION}"\n')
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    _run(*pip, "wheel", "-w", srv / "next", f"{scratch}[gpu,postgres]", "setuptools", "wheel")
    left_out = shutil.ignore_patterns("rmgr_cluster-*", "nvidia_ml_py-*", "psycopg*")
    shutil.copytree(srv / "next", srv / "wheels", ignore=left_out)


def _prepare_venv(root):
    """At native speed, what takes the install script longest under emulation. rmgr itself is left to the script."""
    wheels = [f"/srv/wheels/{wheel.name}" for wheel in (root / "srv/wheels").iterdir()]
    inside = ["env", "-i", f"PATH={os.environ['PATH']}", "chroot", root]
    _run(*inside, "/usr/bin/python3", "-m", "venv", "/opt/rmgr")
    _run(*inside, "/opt/rmgr/bin/pip", "install", "--quiet", "--no-cache-dir", "--no-deps", *wheels)
    # So that rmgr is built with the setuptools that is there. pip reads this setting backwards.
    with open(root / "etc/pip.conf", "a") as settings:
        settings.write("no-build-isolation = false\n")


def _make_disk(directory):
    root, disk = directory / "root", directory / "disk"
    _run("cp", "-a", _system(), root)
    for name, content in _FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    _copy_checkout(root / "srv/rmgr")
    _make_wheels(root / "srv", directory / "next")
    if os.environ.get("QUICK"):
        _prepare_venv(root)
    _run("mkfs.ext4", "-q", "-d", root, disk, "3G")
    shutil.rmtree(root)
    return disk


class Guest:
    def __init__(self, directory: Path):
        disk, boot = _make_disk(directory), _system() / "boot"
        ours, theirs = socket.socketpair()
        options = {
            "-accel": "tcg",
            "-m": "1536",
            "-smp": "2",
            "-nic": "none",
            "-display": "none",
            "-kernel": max(boot.glob("vmlinuz-*")),
            "-initrd": max(boot.glob("initrd.img-*")),
            "-append": "root=/dev/vda rw console=ttyS0 mitigations=off",
            "-drive": f"file={disk},format=raw,if=virtio,cache=unsafe",
            "-chardev": f"socket,id=commands,fd={theirs.fileno()}",
        }
        serial = ["-serial", f"file:{CACHE}/console.log", "-serial", "chardev:commands"]
        with theirs:
            self._qemu = subprocess.Popen(
                ["qemu-system-x86_64", *(str(word) for pair in options.items() for word in pair), *serial],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        ours.settimeout(_COMMAND_SECONDS)
        self._port, self._answers = ours, ours.makefile("rb")

    def await_boot(self):
        assert b'"up"\n' in iter(self._answers.readline, b""), f"see {CACHE}/console.log"

    def reboot(self):
        self._send("systemctl reboot")
        self.await_boot()

    def _send(self, shell):
        self._port.sendall(json.dumps(shell).encode() + b"\n")

    def attempt(self, shell, user=None):
        """The exit status, stdout and stderr. Root starts in the checkout, and a user at home."""
        began = time.monotonic()
        self._send(f"cd ~{user}; runuser -u {user} -- bash -ec {shlex.quote(shell)}" if user else shell)
        status, out, err = json.loads(self._answers.readline())
        print(
            f"{user or 'root'}$ {shell}\n{out}{err}[{status}, {time.monotonic() - began:.0f} s]", flush=True
        )
        return status, out, err

    def run(self, shell, user=None, status=0):
        done = self.attempt(shell, user)
        assert done[0] == status, done
        return done[1].strip()

    def until(self, shell):
        self.run(f"until {shell}; do [ $SECONDS -lt {PATIENCE_SECONDS} ]; sleep 0.5; done")

    def close(self):
        self._qemu.kill()
        self._qemu.wait()
        self._answers.close()
        self._port.close()
