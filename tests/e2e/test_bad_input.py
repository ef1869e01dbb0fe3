"""Wrong options, requests, datagrams and frames change nothing, and the daemons carry on."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rmgr.master.acceptor import MAX_UNAUTHENTICATED
from rmgr.master.agents.links import MAX_UNAUTHENTICATED_BYTES
from rmgr.model.records import Machine
from rmgr.model.requests import JobRequest
from rmgr.system.daemon import allow_many_files
from rmgr.wire import messages as wire
from rmgr.wire.datagrams import Signer
from rmgr.wire.framing import MAX_FIRST_FRAME_BYTES, frames
from rmgr_agent.joining import DECODER, tls_context
from rmgr_agent.membership import identity_file
from tests.e2e.lab import BIN, Counter, eventually

pytestmark = pytest.mark.slow


def connect(lab):
    return tls_context(None).wrap_socket(socket.create_connection(("127.0.0.1", lab.port + 1), timeout=30))


def dropped(lab):
    return lab.api("GET", "/v1/cluster")["dropped"]


def resident_bytes(daemon):
    with open(f"/proc/{daemon.process.pid}/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def as_agent(lab, name):
    """Takes the place of a stopped agent, with its key."""
    lab.agents[name].stop()
    identity, link = identity_file(lab.agents[name].directory).read(), connect(lab)
    link.sendall(frames([wire.Hello(name, identity.key, 1, Machine("boot", "1"), wire.Vector(1, 0.0, {}))]))
    stream = link.makefile("rb")
    return link, DECODER.decode(stream.read(int.from_bytes(stream.read(4))))


def test_bad_datagrams_and_frames_are_dropped_and_counted(lab):
    lab.start(hosts=("a", "b"), inactivity_limit=600)
    counter = Counter(lab)
    id = lab.submit(counter.loop, hosts=["a"])
    lab.until(id, "running")
    link, session = as_agent(lab, "b")
    good = Signer(session.number, session.key).seal(wire.Vector(2, 0.0, {"ut": 0.25, "mem": float("nan")}))
    forged = Signer(session.number, b"another key").seal(wire.Vector(3, 0.0, {"ut": 0.75}))
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        for datagram in (good, good, forged, b"short", os.urandom(2000)):
            udp.sendto(datagram, ("127.0.0.1", lab.port + 1))
    # An agent can speak only for its own jobs.
    ended = wire.Report(id, 1, "ended")
    link.sendall(b"\0\0\0\3\xc1\xc1\xc1" + frames([ended]) + b"\xff\xff\xff\xff")
    for greeting in (frames([ended]), b"GET / HTTP/1.1\r\n\r\n"):
        with connect(lab) as stranger:
            stranger.sendall(greeting)
            with contextlib.suppress(OSError):
                assert stranger.recv(1) == b""

    expected = {f"datagram_{cause}": 1 for cause in ("replayed", "unsigned", "malformed", "oversized")}
    expected |= {"frame_malformed": 1, "frame_oversized": 2, "frame_unsigned": 1}
    eventually(lambda: dropped(lab) == expected, lambda: dropped(lab))
    assert (lab.host("b")["load"]["ut"], lab.host("b")["load"]["mem"]) == (0.25, None)
    assert (lab.host()["status"], lab.job(id)["state"]) == ("ok", "running")


def test_floods_and_silent_clients_cost_bounded_memory_and_no_heartbeat(lab):
    lab.start()
    before = resident_bytes(lab.master)
    with contextlib.ExitStack() as held, socket.socket(type=socket.SOCK_DGRAM) as udp:
        token = lab.token("ada", "viewer")
        subscriber = held.enter_context(socket.create_connection(("127.0.0.1", lab.port)))
        subscriber.sendall(
            f"GET /v1/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode()
        )
        for port in (lab.port, lab.port + 1) * 100:
            slow = held.enter_context(socket.create_connection(("127.0.0.1", port)))
            slow.sendall(b"GET /v1/ho" if port == lab.port else b"")
        for _ in range(3 * MAX_UNAUTHENTICATED_BYTES // MAX_FIRST_FRAME_BYTES):
            with contextlib.suppress(ssl.SSLError, ConnectionError):
                held.enter_context(connect(lab)).sendall(
                    MAX_FIRST_FRAME_BYTES.to_bytes(4) + bytes(MAX_FIRST_FRAME_BYTES - 1)
                )
        for _ in range(50_000):
            udp.sendto(bytes(300), ("127.0.0.1", lab.port + 1))
        lab.wait(lab.submit("true", array="1-200"))
        assert dropped(lab)["connection_crowded"] > 0 < dropped(lab)["datagram_unsigned"]
        assert resident_bytes(lab.master) - before < 2.5 * MAX_UNAUTHENTICATED_BYTES
    assert [event["type"] for event in lab.events("a")] == ["host.joined", "host.ok"]


def test_connections_that_never_speak_are_bounded_in_number_and_time(lab):
    lab.start()
    allow_many_files()
    files, token = Path(f"/proc/{lab.master.process.pid}/fd"), lab.token("ada")
    known = http.client.HTTPConnection("127.0.0.1", lab.port)

    def is_served():
        known.request("GET", "/v1/hosts/a", headers={"Authorization": f"Bearer {token}"})
        return json.load(known.getresponse())["status"] == "ok"

    assert is_served()
    before = len(list(files.iterdir()))
    with contextlib.ExitStack() as held:
        for port in (lab.port, lab.port + 1) * (MAX_UNAUTHENTICATED + 500):
            held.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert lab.api("GET", "/v1/cluster", token=token)["hosts"]["ok"] == 1
        assert len(list(files.iterdir())) < before + 2 * MAX_UNAUTHENTICATED + 100
        eventually(lambda: lab.wait_for_ticks(4) or len(list(files.iterdir())) <= before + 2)
        assert is_served()
    assert [event["type"] for event in lab.events("a")] == ["host.joined", "host.ok"]


WRONG_JOBS = [
    (b"{not json", 400, "JSON"),
    (b"[" * 100_000, 400, "the body"),
    ({"comand": ["true"]}, 400, "did you mean 'command'"),
    ({}, 400, "needs a command"),
    ({"command": ["a\0b"]}, 400, "NUL"),
    ({"command": ["true"], "slots": 0}, 400, "slots"),
    ({"command": ["true"], "queue": "nromal"}, 404, "did you mean 'normal'"),
    ({"command": ["true"], "cwd": "here"}, 400, "absolute"),
    ({"command": ["true"], "stdout": "%z"}, 400, "%z"),
    ({"command": ["true"], "env": {"A=B": ""}}, 400, "A=B"),
    ({"command": ["true"], "env": {f"V{n}": "x" * 100_000 for n in range(11)}}, 413, "environment"),
    ({"script": "#" * (4 * 2**20 + 1)}, 413, "script"),
    ({"command": ["true"], "array": "1-10000001"}, 400, "max_array_size"),
    ({"command": ["true"], "where": "mme > 1G"}, 400, "mem"),
    ({"command": ["true"], "depend": "done(99)"}, 404, "99"),
    ({"command": ["true"], "hosts": ["z"]}, 404, "'z'"),
]


def test_a_wrong_request_names_its_cause_and_changes_nothing(lab):
    lab.start()
    for body, status, cause in WRONG_JOBS:
        got, headers, content = lab.request("POST", "/v1/jobs", body)
        assert (got, headers["Content-Type"]) == (status, "application/problem+json"), content
        assert cause in json.loads(content)["detail"]
    assert lab.request("POST", "/v1/jobs", b"", {"Content-Length": str(2**30)})[0] == 413
    assert lab.submit("true") == "1"


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def test_no_request_makes_the_master_fault(lab):
    lab.start(hosts=())

    @settings(
        derandomize=True,
        database=None,
        max_examples=300,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.dictionaries(st.sampled_from(JobRequest.__struct_fields__), JSON, max_size=3),
        st.binary(max_size=60),
    )
    def attempt(fields, noise):
        assert lab.request("POST", "/v1/jobs", {"command": ["true"], **fields})[0] < 500
        assert lab.request("POST", "/v1/hosts/-/lock", noise)[0] in (400, 404)
        escaped = "".join(f"%{byte:02x}" for byte in noise[:8])
        for path in (
            "jobs/",
            "hosts/",
            "jobs?name=",
            "jobs?cursor=",
            "hosts?where=",
            "hosts?hosts=",
            "usage?since=",
        ):
            assert lab.request("GET", f"/v1/{path}{escaped}")[0] < 500

    attempt()


def test_a_repeated_request_is_carried_out_once(lab):
    lab.start(hosts=())
    key, body = {"Idempotency-Key": "k"}, {"command": ["true"]}
    assert [lab.api("POST", "/v1/jobs", body, headers=key)["id"] for _ in range(2)] == ["1", "1"]
    assert lab.api("POST", "/v1/jobs", body, headers=key, token=lab.token("ada"))["id"] == "2"
    tokens = [
        lab.api("POST", "/v1/tokens", {"user": "bob"}, headers={"Idempotency-Key": "t"}) for _ in range(2)
    ]
    assert tokens[0] == tokens[1]


def test_a_refused_reload_changes_nothing(lab):
    lab.start("[queues.normal]\n[queues.night]\npaused = true")
    lab.submit("true", queue="night")
    shown = lab.rmgr("config", "show").stdout
    for text, cause in (
        ("[queues.normal]\nprority = 1", "did you mean 'priority'"),
        ("[queues.normal]", "queue night"),
    ):
        lab.write_config(text)
        assert cause in lab.rmgr("config", "reload", status=1).stderr
        assert lab.rmgr("config", "show").stdout == shown
    lab.master.stop()
    assert lab.master.start(wait=False).process.wait(60) == 1
    assert "queue night" in lab.master.log

    text = "[cluster]\r\nallow_root_jobs = true\r\n[queues.night]\r\n"
    lab.config.write_bytes(text.encode("utf-8-sig"))
    lab.master.start()
    assert lab.wait("1")["state"] == "done"


def test_with_no_master_a_command_says_so_and_lists_nothing(lab):
    for words, status in (
        (["jobs"], 3),
        (["hosts", "--json"], 3),
        (["wait", "1"], 125),
        (["run", "--", "true"], 125),
    ):
        done = lab.rmgr(*words, env={"RMGR_DIR": str(lab.root)}, status=status)
        assert (done.stdout, "no master" in done.stderr) == ("", True)


def test_a_daemon_that_cannot_start_says_why(lab):
    lab.start()

    def failure(*command):
        done = subprocess.run(
            [BIN / command[0], *map(str, command[1:])],
            capture_output=True,
            text=True,
            env=lab.env,
            timeout=60,
        )
        assert (done.returncode in (1, 2), done.stdout, "Traceback" in done.stderr) == (True, "", False)
        return done.stderr

    fresh = lab.root / "fresh"
    assert f"process {lab.master.process.pid}" in failure("rmgr", "master", "--dir", lab.master.directory)
    assert "in use" in failure("rmgr-agent", "--dir", lab.agents["a"].directory)
    assert f"127.0.0.1:{lab.port}" in failure(
        "rmgr", "master", "--dir", fresh, "--listen", f"127.0.0.1:{lab.port}"
    )
    assert "ADDR:PORT" in failure("rmgr", "up", "--dir", fresh, "--listen", "7460")
    assert "nowhere.toml" in failure("rmgr", "up", "--dir", fresh, "--config", "nowhere.toml")
    assert "--join" in failure("rmgr-agent", "--dir", lab.root / "unjoined")
    assert "not a join token" in failure("rmgr-agent", "--dir", lab.root / "unjoined", "--join", "hello")
