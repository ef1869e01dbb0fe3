import json
import socket
import time

import pytest

from rmgr.client import AsyncClient, Client
from tests.api.crowd import names, start_crowd
from tests.e2e.lab import Lab, Refused

HOSTS = 2500


@pytest.fixture(scope="module")
def crowd():
    lab = Lab()
    try:
        yield start_crowd(lab, HOSTS, '[groups]\nfront = "desk[001-010]"', exchange_interval='"1m"')
    finally:
        lab.close()


def listed(crowd, path):
    items, cursor = [], ""
    while cursor is not None:
        page = crowd.api("GET", f"{path}&cursor={cursor}")
        items, cursor = items + page["items"], page["next"]
    return items


async def test_both_clients_page_by_themselves(crowd):
    token = crowd.token("ada", "viewer")
    with Client(crowd.url, token=token) as client:
        assert [host.name for host in client.hosts()] == names(HOSTS)
    async with AsyncClient(crowd.url, token=token) as client:
        assert [host.name for host in await client.load(sort="-name")] == names(HOSTS)[::-1]


def test_filters_sorting_and_fields_hold_across_pages(crowd):
    everything = listed(crowd, "/v1/load?limit=1000")
    wanted = [h for h in everything if h["name"].startswith("node") and (h["load"].get("ut") or 0) > 0.5]
    found = listed(
        crowd,
        "/v1/load?hosts=node*&where=ut>0.5&status=ok,busy&sort=-ut&limit=97&fields=name,load&indices=ut",
    )
    wanted.sort(key=lambda host: -host["load"]["ut"])
    assert len(found) > 97 and found == [{"name": h["name"], "load": {"ut": h["load"]["ut"]}} for h in wanted]

    silent = [host["name"] for host in everything if host["status"] == "unavail"]
    assert silent and [h["name"] for h in listed(crowd, "/v1/hosts?status=unavail&limit=7")] == silent
    for sort in ("mem", "-mem"):
        assert [h["name"] for h in listed(crowd, f"/v1/load?sort={sort}")][-len(silent) :] == silent
    assert len(listed(crowd, "/v1/hosts?hosts=@front,gpu[001-003]&fields=name")) == 13


def test_last_lists_the_latest_submissions(crowd):
    ids = [crowd.submit("true", hold=True) for _ in range(5)]
    assert [job["id"] for job in listed(crowd, "/v1/jobs?last=3&limit=2")] == ids[2:]
    assert [job["id"] for job in listed(crowd, "/v1/jobs?last=99")] == ids


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("load?status=bussy", "not a status"),
        ("load?sort=heat", "not something to sort by"),
        ("load?sort=ut,name", "give one of"),
        ("load?indices=heat", "not an index"),
        ("hosts?fields=nmae", "not a field"),
        ("hosts?wher=x", "did you mean 'where'"),
        ("hosts?where=mme>1G", "mme"),
        ("hosts?sort=ut&cursor=x", "not a cursor"),
        ("attempts?until=null", "leave it out"),
        ("usage?since=2030", "is a time"),
    ],
)
def test_a_wrong_query_is_refused_with_its_cause(crowd, query, cause):
    with pytest.raises(Refused) as refused:
        crowd.api("GET", f"/v1/{query}")
    assert refused.value.status == 400 and cause in refused.value.detail


@pytest.mark.parametrize("begin", ["9999-12-31T23:59:59-23:59", "0001-01-01T00:00:00+23:59"])
def test_a_time_at_the_end_of_the_calendar_is_refused(crowd, begin):
    with pytest.raises(Refused, match="in the years"):
        crowd.submit("true", begin=begin)
    with pytest.raises(Refused, match="in the years"):
        crowd.api("PATCH", "/v1/jobs/1", {"begin": begin})


def test_malformed_http_puts_no_token_in_the_log(crowd):
    token = crowd.token("ada")
    with socket.create_connection(("127.0.0.1", crowd.port)) as link:
        link.sendall(f"GET /v1/cluster HTTP/1.1\r\nAuthorization: Bearer {token}\0\r\n\r\n".encode())
        assert b" 400 " in link.recv(100)
    assert token not in crowd.master.log


def test_by_element_an_array_is_in_the_state_of_each_of_its_elements(lab):
    lab.start("[hosts.a]\nslots = 1")
    array = lab.submit('[ "$RMGR_ARRAY_INDEX" != 1 ] && sleep 300', array="1-5")
    plain = lab.submit("true", hold=True)
    lab.wait(f"{array}.1")
    lab.until(f"{array}.2", "running")

    def listed(query):
        return [job["id"] for job in lab.api("GET", f"/v1/jobs?{query}")["items"]]

    assert listed("state=pending") == [plain] and listed("state=failed") == []
    found = {state: listed(f"state={state}&by_element=true") for state in ("pending", "failed", "done")}
    assert found == {"pending": [array, plain], "failed": [array], "done": []}
    assert [job["id"] for job in lab.json("jobs", "--state", "failed", "--by-element")] == [array]
    expected = f"array {array} is running on a, with 1 of 5 finished (3 pending, 1 running, 1 failed)"
    assert lab.why(array)["summary"] == f"{expected}; the next one waits: a has 0 slots free, and it needs 1"


def test_a_change_is_refused_after_its_deadline_unless_it_was_made_before(lab):
    lab.start()
    now = int(time.time())

    def lock(key, deadline):
        headers = {"Idempotency-Key": key, "Rmgr-Deadline": str(deadline)}
        status, _, body = lab.request("PUT", "/v1/hosts/a/lock", {}, headers)
        return status, json.loads(body).get("code"), lab.host()["status"]

    assert lock("one", "soon") == (400, "invalid", "ok")
    assert lock("one", now - 1) == (409, "too_late", "ok")
    assert lock("two", now + 300) == (200, None, "locked")
    assert lock("two", now - 1) == (200, None, "locked")
