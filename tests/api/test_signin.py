from types import SimpleNamespace

import pytest

from rmgr.api import credentials
from rmgr.client import Client
from rmgr.master.identity import new_authority
from rmgr.model.errors import Refusal
from tests.e2e.lab import OTHER_USER, Refused, require_root


def redeem(lab, url):
    base, _, code = url.strip().partition("#sign-in=")
    assert base == f"{lab.url}/"
    return lab.api("POST", "/v1/dashboard/sessions", {"code": code}, tcp=True)["token"]


def you(lab, session):
    return tuple(lab.api("GET", "/v1/cluster", token=session)["you"].values())


def test_a_session_has_the_rights_that_its_maker_has_now(lab):
    require_root()
    owned = f'[hosts."a,b"]\nowners = ["{OTHER_USER}"]\n'
    lab.start(owned, hosts=["a", "b"])
    token = lab.api("POST", "/v1/tokens", {"user": "ada", "role": "viewer"})
    by_token = redeem(
        lab, lab.rmgr("dashboard", env={"RMGR_URL": lab.url, "RMGR_TOKEN": token["token"]}).stdout
    )
    by_socket = redeem(lab, lab.rmgr("dashboard", user=OTHER_USER).stdout)
    by_agent = redeem(lab, lab.rmgr("dashboard", user=OTHER_USER, at="a").stdout)
    agents_root = redeem(lab, lab.rmgr("dashboard", at="a").stdout)
    assert [you(lab, session) for session in (by_token, by_socket, by_agent, agents_root)] == [
        ("ada", "viewer"),
        (OTHER_USER, "user"),
        (OTHER_USER, "viewer"),
        ("root", "viewer"),
    ]

    def may_lock(session, host):
        return lab.request("PUT", f"/v1/hosts/{host}/lock", token=session)[0] == 200

    assert may_lock(by_agent, "a") and may_lock(by_socket, "b")
    assert not may_lock(by_agent, "b") and not may_lock(by_token, "a")

    lab.reload(owned, admins=f'["{OTHER_USER}"]')
    assert you(lab, by_socket) == (OTHER_USER, "admin")
    lab.api("DELETE", f"/v1/tokens/{token['id']}")
    lab.api("DELETE", "/v1/hosts/a")
    for session in (by_token, by_agent):
        assert lab.request("GET", "/v1/cluster", token=session)[0] == 401


def test_a_link_is_good_once_and_its_session_only_for_the_dashboard(lab):
    lab.start(hosts=[])
    with Client(directory=str(lab.master.directory)) as client:
        url, unused = client.dashboard_link().url, client.dashboard_link().url
    code = url.partition("=")[2]
    assert lab.request("GET", "/v1/cluster", token=code)[0] == 401
    assert lab.request("POST", "/v1/dashboard/links", tcp=True)[0] == 401
    session = redeem(lab, url)
    for wrong, why in (
        (url, "already been used"),
        (url[:-3], "damaged"),
        (url.replace(code, session), "damaged"),
    ):
        with pytest.raises(Refused, match=why):
            redeem(lab, wrong)
    for route in ("POST /v1/jobs", "POST /v1/tokens", "POST /v1/dashboard/links", "GET /v1/config"):
        assert lab.request(*route.split(), token=session)[0] == 403

    lab.master.stop()
    lab.master.start()
    assert you(lab, session)[1] == "admin"
    with pytest.raises(Refused, match="restart"):
        redeem(lab, unused)
    assert code not in lab.master.log and session not in lab.master.log


def test_a_session_is_revoked_by_itself_its_user_or_an_admin_and_stays_so(lab):
    lab.start(hosts=[])
    ada, bob = lab.token("ada"), lab.token("bob")
    as_ada = {"RMGR_URL": lab.url, "RMGR_TOKEN": ada}
    links = [
        lab.api("POST", "/v1/dashboard/links", token=token)["url"] for token in (ada, ada, ada, bob, bob)
    ]
    sessions = [redeem(lab, link) for link in links]
    ids = [each["id"] for each in lab.api("GET", "/v1/dashboard/sessions")["items"]]

    def working():
        return [lab.request("GET", "/v1/cluster", token=session)[0] == 200 for session in sessions]

    table = lab.rmgr("dashboard", "--sessions", env=as_ada).stdout
    assert [id in table for id in ids] == [True, True, True, False, False]
    assert "ada has no session" in lab.rmgr("dashboard", "--revoke", ids[3], env=as_ada, status=1).stderr
    assert lab.api("DELETE", "/v1/dashboard/sessions/-", token=sessions[0])["id"] == ids[0]
    lab.api("DELETE", f"/v1/dashboard/sessions/{ids[3]}")
    lab.master.kill()
    lab.master.start()
    assert working() == [False, True, True, False, True]
    with pytest.raises(Refused, match="has been signed out"):
        you(lab, sessions[0])
    assert lab.json("dashboard", "--revoke", "all") == []
    lab.rmgr("dashboard", "--revoke", "all", "--user", "ada")
    assert working() == [False, False, False, False, True]


def test_a_pass_expires_and_is_one_clusters():
    ours, theirs = (SimpleNamespace(authority=new_authority()) for _ in range(2))
    text = credentials.seal(ours, "link", credentials.Pass(credentials.BySocket("ada"), 1, expires_at=1000))
    assert credentials.unseal(ours, "link", text, 999).credential.user == "ada"
    with pytest.raises(Refusal, match="expired"):
        credentials.unseal(ours, "link", text, 1000)
    with pytest.raises(Refusal, match="another cluster"):
        credentials.unseal(theirs, "link", text, 999)
