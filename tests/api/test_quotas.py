"""No user can take the whole master, and a change whose client has gone is not made."""

import contextlib
import select
import signal
import subprocess
from pathlib import Path

import pytest

from rmgr.api.credentials import _UnknownGroups
from rmgr.client import Client
from rmgr.client.discovery import local_endpoints
from rmgr.client.transport import Connection
from rmgr.core.state.limits import LimitTable
from rmgr.model.configfile import parse_config
from rmgr.model.errors import Refusal
from rmgr.model.limits import MAX_BODY_BYTES, MAX_BYTES_UNDER_WAY
from rmgr.system.accounts import own_name
from rmgr.system.daemon import allow_many_files
from tests.api.wires import CONFIG, WAYS, Wires, reply
from tests.e2e.lab import OTHER_USER, Counter, Refused, eventually, require_root
from tests.system.directory import UID, USER, Directory

FEW_FILES = ("prlimit", "--nofile=512:512")


def answered(links):
    poll = select.poll()
    for link in links:
        poll.register(link, select.POLLIN)
    ready = {fd for fd, _ in poll.poll(0)}
    return [link for link in links if link.fileno() in ready]


def serves(wires):
    with contextlib.suppress(Refused):
        return wires.api("GET", "/v1/cluster")


def descriptors(daemon):
    return len(list(Path(f"/proc/{daemon.process.pid}/fd").iterdir()))


@pytest.mark.parametrize("way", WAYS)
def test_at_the_limit_a_user_can_still_lock_and_kill_and_others_are_served(lab, way):
    lab.start(CONFIG, max_open_requests=5)
    counter, other = Counter(lab), lab.token("grace")
    id = lab.submit(counter.loop)
    counter.moves()
    with Wires(lab, way, own_name()) as wires:
        waits = [wires.send("GET", f"/v1/jobs/{id}?wait=300") for _ in range(8)]
        eventually(lambda: len(answered(waits)) >= 3)
        status, headers, problem = reply(answered(waits)[0])
        assert (status, headers["Retry-After"]) == (429, "5")
        assert f"5 of {own_name()}, and max_open_requests in [cluster] is 5" in problem["detail"]
        eventually(
            lambda: (
                wires.send("GET", f"/v1/jobs/{id}?wait=300")
                and "max_open_requests" in lab.rmgr("jobs", status=None).stderr
            )
        )
        assert lab.api("GET", f"/v1/jobs/{id}", token=other)["state"] == "running"
        assert wires.api("POST", "/v1/hosts/-/lock?wait=30", {"hosts": "a"})["unconfirmed"] == []
        assert counter.stands_still()
        assert wires.api("POST", f"/v1/jobs/{id}/kill?wait=30", {})["state"] == "cancelled"


@pytest.mark.parametrize("way", WAYS)
def test_waits_whose_clients_have_gone_count_no_more(lab, way):
    lab.start(CONFIG, max_open_requests=2)
    id, wires = lab.submit("true", hold=True), Wires(lab, way, own_name())
    with wires:
        eventually(lambda: wires.send("GET", f"/v1/jobs/{id}?wait=300") and not serves(wires))
    eventually(lambda: serves(wires))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["waiting", "silent"])
def test_with_the_defaults_nobody_uses_up_a_daemons_descriptors(lab, way, kind):
    allow_many_files()
    lab.start(CONFIG, hosts=(), prefix=FEW_FILES)
    agent = lab.add_agent("a", prefix=FEW_FILES)
    id, other = lab.submit("true", hold=True), lab.token("grace")
    with Wires(lab, way, own_name()) as wires:
        path = f"/v1/jobs/{id}?wait=300"
        links = [wires.send("GET", path) if kind == "waiting" else wires.open() for _ in range(600)]
        eventually(lambda: len(answered(links)) > 400)
        if way != "tcp":
            assert reply(answered(links)[-1])[2]["code"] == "too_many"
        assert max(descriptors(lab.master), descriptors(agent)) < 350
        assert lab.api("GET", "/v1/jobs", token=other)["items"][0]["id"] == id
        assert wires.api("POST", "/v1/hosts/-/lock", {"hosts": "a"})["items"][0]["status"] == "locked"


def test_a_wait_outlasts_the_limit(lab):
    lab.start(CONFIG, max_open_requests=2)
    id, wires = lab.submit("true", hold=True), Wires(lab, "socket", own_name())
    connection = Connection(local_endpoints(str(lab.master.directory)))
    said = []
    connection.masters.on_outage = lambda text: (said.append(text), wires.close())
    with wires, contextlib.closing(connection):
        eventually(lambda: wires.send("GET", f"/v1/jobs/{id}?wait=300") and not serves(wires))
        assert connection.get(f"/v1/jobs/{id}", wait=0.01)["held"]
    assert "max_open_requests" in said[0]


def test_too_many_requests_are_refused_and_slow_a_client_down(lab):
    lab.start(CONFIG, max_request_rate=3)
    token, other = lab.token("ada", "operator"), lab.token("grace")
    with pytest.raises(Refused, match=r"from ada: max_request_rate in .cluster. is 3 a second"):
        for _ in range(1000):
            lab.api("GET", "/v1/cluster", token=token)
    assert lab.api("PUT", "/v1/hosts/a/lock", {}, token=token)["status"] == "locked"
    assert lab.api("GET", "/v1/hosts/a", token=other)["status"] == "locked"
    with Client(lab.url, token=token) as client:
        assert [client.host("a").status for _ in range(5)] == ["locked"] * 5


def test_bodies_that_never_end_are_bounded(lab):
    lab.start(CONFIG)
    with Wires(lab, "socket", own_name()) as wires:
        count = MAX_BYTES_UNDER_WAY // MAX_BODY_BYTES + 1
        links = [wires.send("POST", "/v1/jobs", length=MAX_BODY_BYTES) for _ in range(count)]
        (refused,) = eventually(lambda: answered(links))
        assert "at the limit of 256M" in reply(refused)[2]["detail"]
        assert lab.submit("true")
    eventually(lambda: lab.request("POST", "/v1/jobs", b" " * 100_000)[0] == 400)


@pytest.mark.parametrize("is_open", [False, True], ids=["new", "kept_alive"])
@pytest.mark.parametrize(("way", "frozen"), [*((way, "master") for way in WAYS), ("relay", "agent")])
def test_a_change_whose_client_has_gone_is_not_made(lab, way, frozen, is_open):
    lab.start(CONFIG)
    daemon = lab.master if frozen == "master" else lab.agents["a"]
    job = {"command": ["true"], "cwd": "/", "hold": True}
    changes = [("/v1/jobs", job), ("/v1/hosts/-/lock", {"hosts": "a"}), ("/v1/tokens", {"user": "ghost"})]
    wires = Wires(lab, way, own_name())
    with wires:
        links = [wires.send("GET", "/v1/cluster") if is_open else None for _ in changes]
        assert all(reply(link)[0] == 200 for link in links if link)
        daemon.signal(signal.SIGSTOP)
        eventually(lambda: Path(f"/proc/{daemon.process.pid}/stat").read_text().split()[2] == "T")
        for link, (path, body) in zip(links, changes, strict=True):
            wires.send("POST", path, body, link)
        lab.wait_for_ticks(2)
    lab.wait_for_ticks(2)
    daemon.signal(signal.SIGCONT)
    assert eventually(lambda: serves(wires))
    lab.wait_for_ticks(4)
    assert wires.api("POST", "/v1/jobs", job)["id"] == "1"
    assert lab.host()["locks"] == []
    assert "ghost" not in str(lab.api("GET", "/v1/tokens"))


def test_a_directory_that_is_down_refuses_only_what_depends_on_it(lab):
    require_root()
    directory = Directory(lab.root)
    lab.env |= directory.env
    lab.start("[hosts.a]\nowners = ['ada']\n[queues.normal]\n[queues.strict]\ndeny_users = ['%guests']")
    for name in directory.env:
        del lab.env[name]
    token = lab.token(USER)
    directory.set("down")
    command, options = lab._invocation(["submit", "--hold", "--", "true"], OTHER_USER, None, None)

    def submit():
        return subprocess.run(command, **options | {"user": UID}, capture_output=True, text=True)

    assert f"the user id {UID} cannot be looked up" in submit().stderr
    assert lab.api("PUT", "/v1/hosts/a/lock", {}, token=token)["status"] == "locked"
    with pytest.raises(Refused, match="lookup_failed"):
        lab.submit("true", token, queue="strict")
    directory.set("up")
    assert lab.job(eventually(lambda: submit().stdout.strip()))["user"] == USER


def test_a_limit_of_a_group_is_not_passed_over_while_a_users_groups_cannot_be_looked_up():
    limits = LimitTable(parse_config('[limits."%lab"]\nmax_pending = 1'))
    assert limits.on("normal", "ada", frozenset(), None) == []
    with pytest.raises(Refusal) as caught:
        limits.on("normal", "ada", _UnknownGroups(), None)
    assert caught.value.code == "lookup_failed"
