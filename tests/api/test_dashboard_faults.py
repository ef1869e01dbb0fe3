"""The dashboard with a master that hangs, over TLS, across a failover, and with 1,000 hosts."""

# ruff: noqa: F811
import signal
import time
from contextlib import closing
from hashlib import sha256
from http.client import HTTPConnection

import pytest
from playwright.sync_api import Error, expect

from tests.api.browser import browser, button, page, refresh, rows, sign_in, visit, watched_page  # noqa: F401
from tests.api.crowd import start_crowd
from tests.e2e.lab import eventually
from tests.e2e.masters import add_master, follow_leader, url_of
from tests.store.postgres import postgres  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_hung_master_is_soon_not_live_and_a_lock_that_it_reads_too_late_is_not_made(lab, page):
    lab.start(inactivity_limit=1000)
    sign_in(lab, page, place="hosts/a")
    expect(button(page, "Lock")).to_be_visible()
    lab.master.signal(signal.SIGSTOP)
    try:
        with page.expect_request("**/lock") as sent:
            button(page, "Lock").click()
        # Well under the 30 s after which a request is given up.
        expect(page.locator("#banner")).to_contain_text("not answering", timeout=15_000)
        expect(page.locator("#liveness")).to_have_text("offline")
        expect(page.locator("#toast")).to_have_text("Lock a: waiting for an answer…")
        visit(page, "hosts/a?all=1")
        expect(page.locator("h1")).to_have_text("Nothing to show yet")
        eventually(lambda: time.time() > int(sent.value.headers["rmgr-deadline"]))
    finally:
        lab.master.signal(signal.SIGCONT)
    expect(page.locator("#toast")).to_contain_text("too late, so nothing was changed")
    expect(page.locator("#liveness")).to_have_text("live")
    expect(button(page, "Lock")).to_be_enabled()
    assert lab.host()["locks"] == []


def test_over_tls(lab, browser):
    # The wildcard is not loopback, though all that is sent here goes to 127.0.0.1.
    lab.start(listen="0.0.0.0", advertise='"127.0.0.1"')
    assert lab.url.startswith("https://")
    shell = "head -c 9000000 /dev/urandom >result; sha256sum result"
    (lab.work / "input").touch()
    job = lab.rmgr("submit", "--send", "input", "--keep", "result", "--", "sh", "-c", shell).stdout.strip()
    lab.wait(job)
    with (
        watched_page(browser, lambda: [lab.url]) as page,
        pytest.raises(Error, match="CERT_AUTHORITY_INVALID"),
    ):
        page.goto(lab.url)
    with watched_page(browser, lambda: [lab.url], ignore_https_errors=True) as page:
        sign_in(lab, page, place="hosts/a")
        button(page, "Lock").click()
        expect(page.locator("#toast")).to_have_text("a is locked")
        visit(page, f"jobs/{job}")
        with page.expect_download() as caught:
            button(page, "Download result").click()
        expect(page.locator("pre.output")).to_contain_text(
            sha256(caught.value.path().read_bytes()).hexdigest()
        )
        button(page, "Sign out").click()
        expect(page.locator("#toast")).to_have_text("You are signed out")


def test_across_a_failover(lab, browser, postgres):
    store = postgres.new_database()
    lab.start(cgroup=False, store=f'"{store}"')
    first, second = lab.master, add_master(lab, "standby", store)
    job = lab.until(lab.submit("sleep 300"), "running")["id"]
    eventually(lambda: url_of(second) in lab.request("GET", "/v1/cluster")[1]["Rmgr-Masters"])

    def status(session):
        with closing(HTTPConnection(url_of(lab.master).removeprefix("http://"))) as connection:
            connection.request("GET", "/v1/jobs", headers={"Authorization": f"Bearer {session}"})
            return connection.getresponse().status

    with watched_page(browser, lambda: [url_of(first), url_of(second)]) as page:
        sessions = []
        for _ in range(2):
            page.goto("about:blank")
            sign_in(lab, page, place=f"jobs/{job}")
            sessions.append(page.evaluate("localStorage.getItem('rmgr.session')"))
        # The second sign-in has revoked the first.
        eventually(lambda: [*map(status, sessions)] == [401, 200])
        expect(button(page, "Suspend")).to_be_visible()
        first.kill()
        onward = page.locator("#banner").get_by_role("link")
        expect(onward).to_have_attribute("href", f"{url_of(second)}/#/jobs/{job}")
        follow_leader(lab, second)
        assert [*map(status, sessions)] == [401, 200]

        other = page.context.new_page()
        sign_in(lab, other, place=f"jobs/{job}")
        assert other.url == onward.get_attribute("href")
        button(other, "Suspend").click()
        lab.until(job, "suspended")
        first.start()
        expect(page.locator("#banner")).to_contain_text(f"standby; the leader is at {url_of(second)}")
        second.stop()
        follow_leader(lab, first)
        expect(page.locator(".title")).to_contain_text("suspended")
        expect(page.locator("#banner")).to_be_empty()


def test_with_1000_hosts(lab, page):
    start_crowd(lab, 1000, '[hosts."gpu*"]\ngpus = 8')
    array = lab.submit("true", array="1-2000", gpus=1)
    lab.api(
        "POST", "/v1/reservations", {"name": "desks", "hosts": "desk*", "seconds": 3600, "maintenance": True}
    )
    eventually(lambda: lab.job(array)["counts"]["running"] > 700)
    hosts = lab.api("GET", "/v1/cluster")["hosts"]
    sign_in(lab, page)
    cells = page.locator("#map a")
    expect(cells).to_have_count(1000)
    expect(page.locator("#map .mark.reserved")).to_have_count(hosts["reserved"])

    # Hosts before the focused one leave the filtered map.
    button(page, f"ok {hosts['ok']}").click()
    expect(cells).to_have_count(hosts["ok"])
    page.locator(".chips button").last.press("Tab")
    page.keyboard.press("End")
    last = cells.last.get_attribute("href")
    lab.api("POST", "/v1/hosts/-/close", {"hosts": "node[001-100]"})
    refresh(page)
    expect(cells).to_have_count(lab.api("GET", "/v1/cluster")["hosts"]["ok"])
    expect(page.locator("#map :focus")).to_have_attribute("href", last)

    counts = lab.job(array)["counts"]
    visit(page, "gpus")
    expect(button(page, f"in use {counts['running']}")).to_be_visible()
    expect(page.locator(".machine")).to_have_count(48)
    button(page, "Next page").click()
    expect(page.locator(".machine h2").first).to_have_text("gpu049")
    visit(page, "reservations")
    expect(rows(page, "Reservations")).to_contain_text("and 244 more")
    visit(page, "jobs?state=pending")
    expect(rows(page, "Jobs").locator("[data-title=State]")).to_have_text([f"{counts['pending']:,} pending"])
