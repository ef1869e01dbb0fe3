"""Masters that share a PostgreSQL database."""

import contextlib
import http.client
import json
import signal
import socket
import threading

import pytest

from rmgr.client import Client
from rmgr.client.discovery import discover, other_masters
from rmgr.system.sockets import ShortPath
from rmgr.wire.jointoken import decode_join_token
from tests.e2e.lab import Counter, Refused, eventually
from tests.e2e.masters import add_master, follow_leader, serves, url_of
from tests.store.postgres import PASSWORD, postgres  # noqa: F401

pytestmark = pytest.mark.slow

CONFIG = '[hosts."a"]\nslots = 4\nadmin_host = true\n'


@pytest.fixture
def server(postgres):  # noqa: F811
    return postgres


@pytest.fixture
def store(server):
    return server.new_database()


@pytest.fixture
def pair(lab, store):
    """The standby starts after the agent has joined."""
    lab.start(CONFIG, cgroup=False, store=f'"{store}"')
    masters = lab.master, add_master(lab, "standby", store)
    port = str(int(url_of(masters[1]).rpartition(":")[2]) + 1)
    eventually(lambda: port in (lab.agents["a"].directory / "identity.json").read_text())
    yield masters
    assert not any(PASSWORD in daemon.log + daemon.output for daemon in lab.daemons)


def test_the_standby_takes_over_from_a_killed_leader_and_jobs_never_notice(lab, pair):
    first, second = pair
    counter = Counter(lab)
    running = lab.submit(f"echo started; {counter.loop}; exit 7")
    lab.until(running, "running")
    epoch = lab.api("GET", "/v1/cluster")["epoch"]
    with Client(lab.url, token=lab.token("root", "admin")) as client:
        # This is all that it is told of the second.
        assert client.job(running).state == "running"
        first.kill()
        through_agent = lab.rmgr("submit", "--", "true", at="a").stdout.strip()
        assert client.cluster().url == url_of(second)
    follow_leader(lab, second)
    assert lab.wait(through_agent)["state"] == "done"
    assert lab.api("GET", "/v1/cluster")["epoch"] > epoch
    counter.finish()
    assert (lab.wait(running)["exit_code"], lab.output(running)) == (7, "started\n")
    assert not {"host.unavail", "job.unknown"} & {event["type"] for event in lab.events()}

    first.start()
    assert "standing by" in first.output and second.stop() == 0
    follow_leader(lab, first)
    assert lab.wait(lab.submit("true"))["state"] == "done"


def test_a_standby_says_where_the_leader_is(lab, pair):
    first, second = pair
    with pytest.raises(Refused) as caught:
        lab.api("GET", "/v1/jobs", directory=second.directory)
    assert (caught.value.status, caught.value.code) == (503, "not_leader")
    assert url_of(first) in lab.rmgr("jobs", env={"RMGR_DIR": str(second.directory)}, status=3).stderr
    env = {"RMGR_URL": url_of(second), "RMGR_TOKEN": lab.token("root", "admin")}
    assert lab.json("hosts", env=env)
    assert (first.directory / "ca.pem").read_text() == (second.directory / "ca.pem").read_text()
    assert PASSWORD not in lab.rmgr("config", "show").stdout

    token = decode_join_token(lab.api("POST", "/v1/join-tokens")["token"])
    assert len(token.masters) == 2
    lab.add_agent("b", cgroup=False, token=token._replace(masters=token.masters[::-1]).encode())


@pytest.mark.parametrize(
    ("asked", "learned"),
    [
        ("https://one:1", ["https://two:1"]),
        ("http://127.0.0.1:1", ["http://127.0.0.1:1", "http://127.0.0.1:3"]),
        # A tunnel: the master's loopback is not the client's.
        ("http://127.0.0.1:9", []),
    ],
)
def test_a_client_learns_only_masters_to_which_its_token_may_go(asked, learned):
    named = "https://two:1,http://127.0.0.1:1,http://127.0.0.1:3,http://two:1,rubbish"
    assert [each.name for each in other_masters(discover(asked, "token")[0], named)] == learned


def test_a_master_has_its_own_address_and_a_standbys_file_is_not_adopted(lab, store):
    lab.start(hosts=(), store=f'"{store}"', name='"first"')
    config = f'[cluster]\nstore = "{store}"\nname = "second"\n'
    second = add_master(lab, "standby", store, "--advertise", "localhost", config=config)

    def hosts():
        token = decode_join_token(lab.api("POST", "/v1/join-tokens")["token"])
        return [address.partition(":")[0] for address in token.masters]

    eventually(lambda: hosts() == ["127.0.0.1", "localhost"])
    lab.master.stop()
    follow_leader(lab, second)
    assert lab.api("GET", "/v1/cluster")["name"] == "first"
    lab.rmgr("config", "reload")
    assert lab.api("GET", "/v1/cluster")["name"] == "second"


def send(master, method, path, body=None):
    """Without waiting for the answer."""
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    with ShortPath(str(master.directory)) as address:
        connection.sock.connect(address)
    connection.request(method, path, body and json.dumps(body))
    return contextlib.closing(connection)


def test_a_leader_frozen_inside_a_commit_holds_up_nobody_and_changes_nothing(lab, pair, server, store):
    first, second = pair
    with contextlib.ExitStack() as stack:
        with server.connect(store.rpartition("/")[2]) as obstacle, obstacle.transaction():
            obstacle.execute("LOCK TABLE jobs IN SHARE MODE")
            job = {"command": ["touch", "ran"], "cwd": str(lab.work), "name": "frozen"}
            write = stack.enter_context(send(first, "POST", "/v1/jobs", job))
            eventually(lambda: obstacle.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
            first.signal(signal.SIGSTOP)
        follow_leader(lab, second)
        id = lab.submit("true", name="after")
        assert lab.wait(id)["state"] == "done"
        read = stack.enter_context(send(first, "GET", "/v1/hosts"))
        first.signal(signal.SIGCONT)
        assert (write.getresponse().status, read.getresponse().status) == (503, 503)
    eventually(lambda: b"not_leader" in lab.request("GET", "/healthz", directory=first.directory)[2])
    assert (id, lab.job(id)["name"]) == ("1", "after") and not (lab.work / "ran").exists()
    assert "host.unavail" not in {event["type"] for event in lab.events()}


def test_a_leader_that_wakes_answers_no_read_from_its_old_state(lab, pair):
    first, second = pair
    first.signal(signal.SIGSTOP)
    follow_leader(lab, second)
    with send(first, "GET", "/v1/cluster") as read:
        first.signal(signal.SIGCONT)
        assert read.getresponse().status == 503


def test_a_crash_of_the_database_is_ridden_out(lab, pair, server):
    counter = Counter(lab)
    running = lab.submit(counter.loop)
    lab.until(running, "running")
    server.crash()
    try:
        eventually(lambda: not any(serves(lab, master) for master in pair))
        assert json.loads(lab.request("GET", "/v1/jobs")[2])["code"] == "store_unavailable"
        counter.moves()
    finally:
        server.start()
    follow_leader(lab, *pair)
    counter.finish()
    assert lab.wait(running)["state"] == lab.wait(lab.submit("true"))["state"] == "done"


class Proxy:
    """Between a master and the database. Once armed, it loses the answer to a commit that holds the mark."""

    def __init__(self, port):
        self.mark = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                marked = threading.Event()
                for way in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=(*way, marked), daemon=True).start()

    def _copy(self, source, sink, marked):
        with source, contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if self.mark and self.mark in data:
                    self.mark = None
                    marked.set()
                # CommandComplete and then ReadyForQuery: the server has committed.
                if marked.is_set() and b"COMMIT\0Z" in data:
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def test_a_job_whose_commit_had_no_answer_runs_once(lab, server, store):
    with contextlib.closing(Proxy(server.port)) as proxy:
        url = store.replace(f":{server.port}/", f":{proxy.port}/")
        lab.start(cgroup=False, store=f'"{url}"')
        proxy.mark = b"in-doubt"
        id = lab.rmgr("submit", "--name", "in-doubt", "--", "sh", "-c", "echo ran >>runs").stdout.strip()
        assert "a commit failed" in lab.master.log
        assert (id, lab.wait(id)["state"], (lab.work / "runs").read_text()) == ("1", "done", "ran\n")
        assert lab.submit("true") == "2"
