"""A real master and real agents on loopback, in a directory of their own, for one test."""

import atexit
import contextlib
import http.client
import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import zlib
from functools import cache
from pathlib import Path

import pytest

from rmgr.system.sockets import ShortPath
from rmgr_agent.jobs.disk import overlay
from rmgr_agent.keeper.cgroups import own_cgroup

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
PATIENCE_SECONDS = 40
# Rounds are short so that tests are quick, and many so that a busy machine loses no host.
FAST = {
    "exchange_interval": '"100ms"',
    "inactivity_limit": 20,
    "control_interval": '"300ms"',
    "allow_root_jobs": "true",
}
OTHER_USER, THIRD_USER = "nobody", "daemon"


def missing(what):
    """CI has everything, so there a test that lacks something fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_root():
    if os.geteuid() != 0:
        missing("root")


def eventually(condition, what=None, seconds=PATIENCE_SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            raise AssertionError(f"still not so: {what() if callable(what) else what or code}")
        time.sleep(0.01)
    return value


@cache
def has_cgroups():
    parent = own_cgroup()
    return parent is not None and os.access(parent, os.W_OK)


def as_user(user):
    entry = pwd.getpwnam(user)
    return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}


@cache
def _python_for_others():
    """The interpreter and PYTHONPATH with which another user can run rmgr, wherever the checkout is."""
    with contextlib.suppress(OSError):
        trial = [sys.executable, "-c", "import rmgr.main, rmgr_agent.main"]
        if subprocess.run(trial, cwd="/", capture_output=True, **as_user(OTHER_USER)).returncode == 0:
            return sys.executable, {}
    copy = Path(tempfile.mkdtemp(prefix="rmgr-copy-"))
    atexit.register(shutil.rmtree, copy)
    copy.chmod(0o755)
    heavy = shutil.ignore_patterns(
        "mypy*", "*mypyc*", "pip*", "setuptools*", "_pytest", "hypothesis", "__editable__*"
    )
    shutil.copytree(sysconfig.get_path("purelib"), copy, ignore=heavy, dirs_exist_ok=True)
    for package in (ROOT / "rmgr", ROOT / "agent/rmgr_agent"):
        shutil.copytree(package, copy / package.name, dirs_exist_ok=True)
    subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
    return os.path.realpath(sys.executable), {"PYTHONPATH": str(copy)}


def program(name, user=None):
    """The command and the extra environment for `rmgr` or `rmgr-agent`."""
    if user is None:
        return [str(BIN / name)], {}
    python, env = _python_for_others()
    # -P: a directory named rmgr, such as the state of `rmgr up`, must not pass for the package.
    return [python, "-P", "-m", name.replace("-", "_")], env


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


class Daemon:
    def __init__(self, directory, command, env, user=None):
        self.directory, self.command, self.env, self.user = directory, command, env, user
        self._out, self._err = (
            directory.with_suffix(directory.suffix + ".out"),
            directory.with_suffix(directory.suffix + ".log"),
        )
        self.process = None

    def start(self, *more, wait=True):
        with open(self._out, "wb") as out, open(self._err, "ab") as err:
            self.process = subprocess.Popen(
                [*map(str, self.command), *more],
                env=self.env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                **(as_user(self.user) if self.user else {}),
            )
        return self.ready() if wait else self

    def ready(self):
        # A whole line: an unbuffered print comes in pieces.
        eventually(
            lambda: re.match("ready.*\n", self.output) or self.process.poll() is not None, lambda: self.log
        )
        assert self.output.startswith("ready"), self.log
        return self

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text(errors="replace")

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_SECONDS)

    def keeper_pid(self):
        """Of an agent."""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                own = f"\0{self.directory}\0".encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
                if own and Path(f"/proc/{pid}/comm").read_text() == "rmgr-keeper\n":
                    return int(pid)
        return None


class Refused(Exception):
    def __init__(self, problem):
        super().__init__(problem)
        self.status, self.code, self.detail = problem["status"], problem["code"], problem["detail"]


class Lab:
    """`work` is a directory in which any user's job may write."""

    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="rmgr-lab-"))
        self.root.chmod(0o755)
        self.work = self.root / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        self.config = self.root / "rmgr.toml"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("RMGR_")}
        self.env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "XDG_STATE_HOME": str(self.root / "state")}
        self.env["XDG_CACHE_HOME"] = str(self.root / "cache")
        self.env["LAB"] = str(self.root)
        self.master = None
        self.agents = {}
        self.daemons = []
        # Otherwise a traceback in any daemon's log fails the test.
        self.faults_expected = False
        # Other tests keep every CPU busy, and background jobs would get next to none.
        self.background = False

    def write_config(self, text="", **cluster):
        """Keywords are keys of [cluster], as TOML."""
        keys = "".join(f"{key} = {value}\n" for key, value in (FAST | cluster).items())
        if not self.background:
            text = text if "queues" in text else f"{text}\n[queues.normal]"
            text = re.sub(r"(?m)^ *\[queues\.[^.\]]+\] *$", r"\g<0>\nbackground = false", text)
        self.config.write_text(f"[cluster]\n{keys}\n{text}")

    def daemon(self, directory, command, user=None, env=None):
        self.daemons.append(Daemon(self.root / directory, command, self.env | (env or {}), user))
        return self.daemons[-1]

    def start(self, config="", hosts=("a",), cgroup=True, listen="127.0.0.1", prefix=(), **cluster):
        self.write_config(config, **cluster)
        directory = self.root / "master"
        self.master = self.daemon(
            "master", [*prefix, BIN / "rmgr", "master", "--dir", directory, "--config", self.config]
        )
        self.master.start("--listen", f"{listen}:{free_port_pair()}")
        self.url = re.search(r"API at (\S+),", self.master.output)[1]
        self.port = int(self.url.rpartition(":")[2])
        self.master.command += ["--listen", f"{listen}:{self.port}"]
        for agent in [self.add_agent(name, cgroup, wait=False) for name in hosts]:
            agent.ready()
        return self

    def add_agent(self, name, cgroup=True, user=None, wait=True, token=None, prefix=(), directory=None):
        """`prefix` is a command to start it with, such as `ip netns exec`."""
        path = self.root / (directory or name)
        if user:
            path.mkdir()
            shutil.chown(path, user)
        command, env = program("rmgr-agent", user)
        command = [*prefix, *command, "--dir", path, *([] if cgroup else ["--cgroup", "off"])]
        agent = self.agents[directory or name] = self.daemon(path.name, command, user, env)
        token = token or self.api("POST", "/v1/join-tokens", {"host": name})["token"]
        return agent.start("--name", name, "--join", token, wait=wait)

    def reload(self, text="", **cluster):
        self.write_config(text, **cluster)
        return self.api("POST", "/v1/config/reload")

    # The command line.

    def _invocation(self, words, user, at, env):
        command, extra = program("rmgr", user)
        directory = (self.agents[at] if at else self.master).directory if at or self.master else None
        env = self.env | extra | ({"RMGR_DIR": str(directory)} if directory else {}) | (env or {})
        return [*command, *map(str, words)], {"env": env, "cwd": self.work, **(as_user(user) if user else {})}

    def rmgr(self, *words, user=None, at=None, env=None, status=0, input=""):
        """On the master's socket, or that of the agent `at`. `status=None` takes any."""
        command, options = self._invocation(words, user, at, env)
        done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=90, **options)
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def spawn(self, *words, user=None, at=None, env=None, **options):
        command, own = self._invocation(words, user, at, env)
        return subprocess.Popen(command, **own, **options)

    def json(self, *words, **options):
        return json.loads(self.rmgr(*words, "--json", **options).stdout)

    # The HTTP API.

    def request(self, method, path, body=None, headers=None, token=None, tcp=False, directory=None):
        """The status, the headers and the body; as an admin on the master's socket, or else over TCP."""
        connection = http.client.HTTPConnection("127.0.0.1", getattr(self, "port", 0), timeout=90)
        with contextlib.closing(connection):
            if not (tcp or token):
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(90)
                with ShortPath(str(directory or self.master.directory)) as address:
                    connection.sock.connect(address)
            headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def api(self, method, path, body=None, **options):
        status, _, content = self.request(method, path, body, **options)
        if status >= 400:
            raise Refused(json.loads(content))
        return json.loads(content)

    def token(self, user, role="user"):
        return self.api("POST", "/v1/tokens", {"user": user, "role": role})["token"]

    def submit(self, shell, token=None, **fields):
        request = {"command": ["sh", "-c", shell], "cwd": str(self.work), **fields}
        return self.api("POST", "/v1/jobs", request, token=token)["id"]

    def job(self, id):
        return self.api("GET", f"/v1/jobs/{id}")

    def why(self, id):
        return self.api("GET", f"/v1/jobs/{id}/why")

    def host(self, name="a"):
        return self.api("GET", f"/v1/hosts/{name}")

    def codes(self, id):
        return [reason["code"] for reason in self.job(id)["reasons"]]

    def until(self, id, state):
        return eventually(
            lambda: (job := self.job(id))["state"] == state and job, lambda: (state, self.why(id))
        )

    def until_host(self, name, status):
        return eventually(
            lambda: (host := self.host(name))["status"] == status and host, lambda: self.host(name)
        )

    def wait(self, id):
        job = self.api("GET", f"/v1/jobs/{id}?wait={PATIENCE_SECONDS}")
        assert job["finished"], self.why(id)
        return job

    def output(self, id):
        return (self.work / f"rmgr-{id}.out").read_text()

    def events(self, subject=None):
        stream = self.request("GET", "/v1/events?follow=false")[2].decode()
        events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: ")]
        return [event for event in events if subject in (None, event["subject"])]

    def wait_for_ticks(self, ticks):
        """To show that something does not happen: waits for a loop that is as slowed by load as the jobs are."""
        loop = f"i=0; while [ $i -lt {ticks} ]; do i=$((i+1)); sleep 0.05; done"
        subprocess.run(["sh", "-c", loop], check=True)

    def close(self):
        logs = "".join(daemon.log for daemon in self.daemons if daemon.process)
        logs += "".join(path.read_text() for path in self.root.glob("**/keeper.log"))
        directories = [path.parent for path in self.root.glob("**/keeper.lock")]
        for daemon in self.daemons:
            if daemon.process:
                daemon.kill()
        eventually(lambda: not self._kill_leftovers())
        for directory in directories:
            for journal in filter(Path.is_file, directory.glob("spool/*")):
                for tmpdir in set(re.findall(rb'"tmpdir":"(/[^"]*/rmgr-[^"]+)"', journal.read_bytes())):
                    overlay.unmount(os.fsdecode(tmpdir))
                    shutil.rmtree(tmpdir, ignore_errors=True)
                    for alias in self.aliases_into(os.fsdecode(tmpdir)):
                        alias.unlink()
            remove_cgroup(directory)
            if (files := directory / "files").is_symlink():
                shutil.rmtree(files.resolve(), ignore_errors=True)
        shutil.rmtree(self.root, ignore_errors=True)
        print(logs[-20000:])
        assert self.faults_expected or "Traceback" not in logs

    @staticmethod
    def aliases_into(directory):
        """The links that give a parallel job's folder one path on all its hosts. Other labs have theirs there too."""
        found = []
        for alias in Path("/tmp").glob("rmgr-job-*"):
            with contextlib.suppress(OSError):
                found += [alias] if os.readlink(alias).startswith(f"{directory}/") else []
        return found

    def _kill_leftovers(self):
        """Whatever this lab started has its directory in its command line or its environment."""
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                marks = Path(f"/proc/{pid}/cmdline").read_bytes() + Path(f"/proc/{pid}/environ").read_bytes()
                if str(self.root).encode() in marks and pid != os.getpid():
                    os.kill(pid, signal.SIGKILL)
                    found.append(pid)
        return found


_claimed_ports = []


def free_port_pair():
    """Below the ephemeral ports, so that no connection takes one while a master is being started again."""
    for _ in range(200):
        port = 10000 + 2 * (int.from_bytes(os.urandom(4)) % 10000)
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("", port))
            second.bind(("", port + 1))
            # Another worker could draw the same ports before a master has bound them, or while it is down.
            _claimed_ports.append(claim := socket.socket(socket.AF_UNIX))
            if len(_claimed_ports) > 50:
                _claimed_ports.pop(0).close()
            claim.bind(f"\0rmgr-test-port-{port}")
            return port
    raise AssertionError("no free ports")


def cgroup_of(directory):
    return Path(f"{own_cgroup()}/rmgr-{zlib.crc32(bytes(directory)):08x}")


def remove_cgroup(directory):
    root = cgroup_of(directory)

    def removed():
        with contextlib.suppress(OSError):
            (root / "cgroup.kill").write_text("1")
            for below, _, _ in os.walk(root, topdown=False):
                os.rmdir(below)
        return not root.exists()

    eventually(removed)


class Counter:
    """A shell loop that grows a file, by which a test sees at the job's own process whether it moves."""

    def __init__(self, lab, name="count"):
        self._lab = lab
        self.path, self._stop = lab.work / name, lab.work / f"{name}.stop"
        self.loop = f"while [ ! -e {self._stop} ]; do echo >>{self.path}; sleep 0.02; done"

    def count(self):
        return self.path.stat().st_size if self.path.exists() else 0

    def moves(self):
        before = self.count()
        return eventually(lambda: self.count() > before + 1, f"{self.path.name} moves")

    def stands_still(self):
        before = self.count()
        self._lab.wait_for_ticks(5)
        return self.count() == before

    def finish(self):
        self._stop.touch()


class Probe:
    """A site's index that a test sets, through a file that the probe follows."""

    def __init__(self, lab, name="heat"):
        self._lab, self.name = lab, name
        command = f"exec tail -n 1 -s 0.02 -F {lab.work}/{name}.$RMGR_HOST 2>/dev/null"
        self.toml = f"[indices.{name}]\ncommand = '{command}'\nttl = '1h'\n"

    def set(self, value, host="a", wait=True):
        with open(self._lab.work / f"{self.name}.{host}", "a") as file:
            file.write(f"{value}\n")
        if wait:
            eventually(
                lambda: self._lab.host(host)["load"].get(self.name) == value, f"{self.name} is {value}"
            )
