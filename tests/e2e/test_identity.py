"""Who may do what, with real users."""

import hashlib
import os
import pwd
import ssl
import stat
import urllib.request

import pytest

from rmgr.api.app import ROUTES
from tests.e2e.lab import BIN, OTHER_USER, THIRD_USER, Counter, Refused, eventually, require_root


@pytest.fixture
def site(lab):
    require_root()
    config = f"""
        [hosts.desk]
        owners = ["{OTHER_USER}"]
        [hosts.login]
        submit_host = true
        slots = 0
        [hosts.head]
        admin_host = true
        slots = 0
    """
    return lab.start(config, hosts=("desk", "login", "head"), allow_root_jobs="false")


def test_a_job_runs_as_its_submitter_and_opens_its_files_as_them(lab, cgroup):
    require_root()
    lab.start(cgroup=cgroup)
    entry = pwd.getpwnam(OTHER_USER)
    (lab.work / "job.sh").write_text("id -u; id -G; ls $RMGR_AGENT_DIR/spool || true\n")
    id = lab.rmgr("submit", "job.sh", user=OTHER_USER).stdout.strip()
    lab.rmgr("wait", id, user=OTHER_USER)
    uid, groups, *rest = lab.rmgr("logs", id, user=OTHER_USER).stdout.splitlines()
    assert (int(uid), set(map(int, groups.split()))) == (
        entry.pw_uid,
        set(os.getgrouplist(OTHER_USER, entry.pw_gid)),
    )
    assert "Permission denied" in rest[0]
    assert (lab.work / f"rmgr-{id}.out").stat().st_uid == entry.pw_uid
    assert (
        lab.rmgr("run", "--", "sh", "-c", "id -un >/dev/stdout", user=OTHER_USER).stdout == f"{OTHER_USER}\n"
    )


def test_a_root_agent_neither_writes_nor_reads_where_the_user_could_not(lab):
    require_root()
    lab.start()
    secret, token = lab.root / "secret", lab.token(OTHER_USER)
    secret.write_text("root's")
    secret.chmod(0o600)
    for fields in ({"stdout": str(secret)}, {"stdin": str(secret)}, {"stdout": str(lab.root / "new")}):
        job = lab.wait(lab.submit("echo mine", token, **fields))
        assert "Permission denied" in job["reasons"][0]["text"]
    assert (secret.read_text(), (lab.root / "new").exists()) == ("root's", False)

    swapped = lab.submit(f"ln -sf {secret} rmgr-$RMGR_JOB_ID.out", token)
    lab.wait(swapped)
    for reader in (token, None):
        status, _, body = lab.request("GET", f"/v1/jobs/{swapped}/logs", token=reader)
        assert (status, b"root's" in body, b"Permission denied" in body) == (409, False, True)


def test_users_act_on_their_own_jobs_alone(site):
    id = site.rmgr("submit", "--env", "KEY=private", "--", "sleep", "100", user=OTHER_USER).stdout.strip()
    site.until(id, "running")
    assert "private" not in site.rmgr("jobs", "--json", user=THIRD_USER).stdout
    assert site.json("jobs", user=THIRD_USER)[0]["user"] == OTHER_USER
    for verb in ("kill", "suspend", "logs", "requeue"):
        assert f"it is {OTHER_USER}'s" in site.rmgr(verb, id, user=THIRD_USER, status=1).stderr
    assert (
        site.request("POST", "/v1/jobs", {"command": ["id"], "user": "root"}, token=site.token(THIRD_USER))[0]
        == 400
    )
    assert "allow_root_jobs" in site.rmgr("submit", "--", "true", status=1).stderr
    site.rmgr("kill", id, user=OTHER_USER)


def test_an_agent_is_trusted_only_as_far_as_the_configuration_says(site):
    assert "submit_host" in site.rmgr("submit", "--", "true", at="desk", user=OTHER_USER, status=1).stderr
    assert len(site.json("hosts", at="desk", user=THIRD_USER)) == 3
    id = site.rmgr("submit", "--", "sleep", "100", at="login", user=THIRD_USER).stdout.strip()
    site.until(id, "running")
    assert "submit_host" in site.rmgr("kill", id, at="desk", user=THIRD_USER, status=1).stderr
    for at in ("desk", "login"):
        assert "admin_host" in site.rmgr("token", "list", at=at, status=1).stderr
        site.rmgr("lock", "head", at=at, status=1)
        site.rmgr("lock", "--hard", at=at, status=1)
    site.rmgr("token", "list", at="head")
    site.rmgr("token", "list", at="head", user=OTHER_USER, status=1)

    assert "takes an admin" in site.rmgr("lock", "--hard", at="desk", user=OTHER_USER, status=1).stderr
    assert "admin_host" in site.rmgr("close", "desk", at="login", status=1).stderr
    assert "owners" in site.rmgr("lock", at="desk", user=THIRD_USER, status=1).stderr
    site.rmgr("lock", "--reason", "demo", at="desk", user=OTHER_USER)
    assert site.job(id)["state"] == "suspended"
    site.rmgr("lock", "desk", "--hard")
    assert "root" in str(site.rmgr("unlock", at="desk", user=OTHER_USER, status=None))
    assert [lock["by"] for lock in site.host("desk")["locks"]] == ["root"]

    site.master.kill()
    assert "owners" in site.rmgr("lock", at="desk", user=THIRD_USER, status=1).stderr
    site.rmgr("unlock", at="desk", status=3)
    site.rmgr("lock", at="desk", user=OTHER_USER)
    assert "still hard-locked by root" in site.rmgr("unlock", at="desk", user=OTHER_USER).stdout


def test_an_agent_that_is_not_root_runs_only_its_own_users_jobs(lab):
    require_root()
    lab.start(hosts=())
    lab.add_agent("mine", user=OTHER_USER)
    counter = Counter(lab)
    theirs, mine = lab.submit("true", lab.token(THIRD_USER)), lab.submit(counter.loop, lab.token(OTHER_USER))
    counter.moves()
    lab.rmgr("lock", "mine")
    assert counter.stands_still()
    lab.rmgr("unlock", "mine")
    counter.finish()
    assert lab.wait(mine)["state"] == "done"
    assert f"only the jobs of {OTHER_USER}" in lab.why(theirs)["summary"]


# The least that may use each route on the host and the job that belong to someone else.
EVERYONE = {
    "GET /v1/cluster", "GET /v1/hosts", "GET /v1/load", "GET /v1/hosts/{name}", "GET /v1/hosts/{name}/query",
    "GET /v1/hosts/{name}/history", "GET /v1/modes", "GET /v1/jobs", "GET /v1/jobs/{id}", "GET /v1/jobs/{id}/why",
    "GET /v1/queues", "GET /v1/queues/{name}", "GET /v1/pes", "GET /v1/attempts", "GET /v1/usage", "GET /v1/events",
    "GET /v1/jobs/{id}/stats",
    "GET /v1/hosts/{name}/owner", "GET /metrics", "POST /v1/dashboard/links", "POST /v1/tunnels/{secret}",
    "GET /v1/dashboard/sessions", "DELETE /v1/dashboard/sessions/{id}",
    "GET /v1/notices",
    "GET /v1/steps", "GET /v1/limits", "GET /v1/projects", "GET /v1/reservations", "GET /v1/reservations/{name}",
}  # fmt: skip
OPERATORS = {
    "PUT /v1/hosts/{name}/lock", "DELETE /v1/hosts/{name}/lock", "PUT /v1/hosts/{name}/closed",
    "DELETE /v1/hosts/{name}/closed", "POST /v1/hosts/-/lock", "POST /v1/hosts/-/unlock", "POST /v1/hosts/-/close",
    "POST /v1/hosts/-/open", "PATCH /v1/hosts/{name}/owner", "DELETE /v1/hosts/{name}/owner",
    "POST /v1/reservations", "DELETE /v1/reservations/{name}",
}  # fmt: skip
USERS = {
    "POST /v1/jobs", "GET /v1/files", "POST /v1/missing-blobs", "PUT /v1/blobs/{digest}", "GET /v1/blobs/{digest}",
}  # fmt: skip
ITS_OWN_USER = {"POST /v1/jobs/{id}/shells", "POST /v1/jobs/{id}/ports/{port}"}
BODIES = {
    "JobRequest": {"command": ["true"], "hold": True},
    "JobChanges": {"priority": 1},
    "TaskRequest": {"host": "a", "command": ["true"]},
    "OwnerChanges": {"idle": 1},
    "MissingRequest": {"digests": []},
    "SaveRequest": {"attempt": 1, "host": "a"},
    "MatchingRequest": {"matching": {"user": "owner"}},
    "KillMatchingRequest": {"matching": {"user": "owner"}},
    "TaskInput": {"sequence": 1},
    "ReservationRequest": {"name": "a", "hosts": "a", "seconds": 60, "maintenance": True},
    "TokenRequest": {"user": "ada"},
}
QUERIES = {"NamesQuery": "?names=ncpus", "EventsQuery": "?follow=false", "StepsQuery": "?jobs=1"}


@pytest.mark.parametrize("role", [None, "viewer", "user", "operator", "admin"])
def test_every_route_against_every_role(lab, role):
    lab.start('[modes.m]\nenter = "true"')
    id = lab.submit("true", lab.token("owner"), hold=True)
    token = role and lab.token("someone", role)
    allowed = EVERYONE | {"user": USERS, "operator": OPERATORS}.get(role, set())
    wrong, digest = [], hashlib.sha256(b"").hexdigest()
    # Removing the host comes last.
    # The route that trades a sign-in link's code for a session takes no token, and has tests of its own.
    for route in sorted(
        (route for route in ROUTES if not route.open), key=lambda route: "remove" in route.handler.__name__
    ):
        path = route.path.format(
            name="normal" if "queues" in route.path else "a",
            id=id,
            task="main",
            step=0,
            mode="m",
            port=1,
            digest=digest,
            secret="guessed",
            file="0-0",
        )
        path += QUERIES.get(route.query and route.query.__name__, "")
        body = route.body and BODIES.get(route.body.__name__, {"hosts": "a"} if "/-/" in path else {})
        body = {"jobs": [id]} if path == "/v1/jobs/-/requeue" else body
        status = lab.request(route.method, path, body, token=token, tcp=True)[0]
        name = f"{route.method} {route.path}"
        may = name in allowed or (role == "admin" and name not in ITS_OWN_USER)
        expected = 401 if role is None else None if may else 403
        if status != expected if expected else status in (400, 401, 403) or status >= 500:
            wrong.append((route.method, route.path, status))
    assert not wrong


def test_anonymous_read_opens_only_hosts_and_load(lab):
    lab.start(anonymous_read="true")
    statuses = {
        path: lab.request("GET", f"/v1/{path}", tcp=True)[0] for path in ("hosts", "load", "jobs", "config")
    }
    assert statuses == {"hosts": 200, "load": 200, "jobs": 401, "config": 401}
    assert lab.request("PUT", "/v1/hosts/a/lock", tcp=True)[0] == 401


def test_a_revoked_token_and_a_removed_host_are_shut_out_at_once(lab):
    lab.start()
    secret = lab.rmgr("token", "create", "ada", "--role", "viewer").stdout.strip()
    env = {"RMGR_URL": lab.url, "RMGR_TOKEN": secret}
    assert len(lab.json("hosts", env=env)) == 1
    lab.rmgr("token", "revoke", lab.json("token", "list")[0]["id"])
    assert "revoked" in lab.rmgr("hosts", env=env, status=1).stderr
    lab.rmgr("host", "remove", "a")
    assert lab.agents["a"].process.wait(60) == 1
    assert lab.json("hosts") == []

    stored = b"".join(path.read_bytes() for path in lab.master.directory.glob("state.db*"))
    assert secret.encode() not in stored + lab.master.log.encode()


def test_state_and_keys_are_readable_by_their_daemon_alone(lab):
    lab.start()
    lab.until(lab.submit("sleep 100"), "running")
    public = {"rmgr.sock", "ca.pem", "files"}
    for directory in (lab.master.directory, lab.agents["a"].directory):
        assert stat.S_IMODE(directory.stat().st_mode) == 0o711
        assert not [
            path for path in directory.iterdir() if path.name not in public and path.stat().st_mode & 0o077
        ]


def refusal_of(lab, name, token, directory):
    agent = lab.add_agent(name, token=token, directory=directory, wait=False)
    assert agent.process.wait(60) == 1
    return agent.log


def test_who_may_join_under_which_name(lab):
    lab.start("[hosts.head]\nadmin_host = true")
    made = lab.rmgr("join-token")
    anyone = made.stdout.strip()
    assert "loopback" in made.stderr
    lab.add_agent("b", token=anyone)
    assert "--replace" in refusal_of(lab, "B", anyone, "second-b")
    assert "admin_host" in refusal_of(lab, "head", anyone, "false-head")
    assert "cut short" in refusal_of(lab, "c", anyone[:-9], "cut")
    named = lab.rmgr("join-token", "--host", "head").stdout.strip()
    assert "is for head" in refusal_of(lab, "c", named, "wrong-name")
    lab.add_agent("head", token=named)

    old = lab.agents["b"]
    lab.add_agent(
        "b", token=lab.rmgr("join-token", "--host", "b", "--replace").stdout.strip(), directory="new-b"
    )
    assert old.process.wait(60) == 1
    assert lab.wait(lab.submit("true", hosts=["b"]))["state"] == "done"
    lab.rmgr("token", "revoke", lab.json("token", "list")[0]["id"])
    assert "revoked" in refusal_of(lab, "c", anyone, "late")


def test_an_agent_tells_its_secret_to_no_other_cluster(lab):
    lab.start(hosts=())
    token = lab.rmgr("join-token").stdout.strip()
    lab.master.stop()
    lab.daemon(
        "other", [BIN / "rmgr", "master", "--dir", lab.root / "other", "--listen", f"127.0.0.1:{lab.port}"]
    ).start()
    assert "not of the cluster" in refusal_of(lab, "a", token, "a")


def test_the_api_is_tls_off_loopback(lab):
    # The wildcard is not loopback, though all that is sent here goes to 127.0.0.1.
    lab.start(listen="0.0.0.0", advertise='"127.0.0.1"')
    assert lab.url == f"https://127.0.0.1:{lab.port}"
    token, ca = lab.token("ada"), lab.master.directory / "ca.pem"
    env = {"RMGR_URL": lab.url, "RMGR_TOKEN": token}
    assert lab.json("hosts", env=env | {"RMGR_CA": str(ca)})[0]["status"] == "ok"
    assert "RMGR_CA" in lab.rmgr("hosts", env=env, status=None).stderr
    strict = ssl.create_default_context(cafile=ca)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    assert urllib.request.urlopen(f"{lab.url}/healthz", context=strict).status == 200
    with pytest.raises((OSError, Refused)):
        lab.api("GET", "/v1/hosts", token=token)


def test_only_the_jobs_owner_launches_and_only_onto_its_hosts(site):
    id = site.submit("sleep 100", site.token(THIRD_USER))
    eventually(lambda: site.job(id)["state"] == "running")
    inside = {"RMGR_JOB_ID": id, "RMGR_AGENT_DIR": str(site.agents["desk"].directory)}
    assert site.rmgr("exec", "desk", "id", "-un", env=inside, user=THIRD_USER).stdout == f"{THIRD_USER}\n"
    assert (
        "not one of the hosts"
        in site.rmgr("exec", "login", "id", env=inside, user=THIRD_USER, status=1).stderr
    )
    site.rmgr("exec", "desk", "id", env=inside, user=OTHER_USER, status=1)
    site.rmgr("exec", "desk", "id", env=inside, status=1)
