"""The dashboard under real keys and clicks, on one cluster that its tests share."""

# ruff: noqa: F811
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.api.browser import PHONE, browser, button, page, refresh, rows, sign_in, until, visit  # noqa: F401
from tests.e2e.lab import Lab, eventually

pytestmark = pytest.mark.slow

CONFIG = '[hosts.a]\nslots = 2\nowners = ["ada"]\n'


@pytest.fixture(scope="module")
def cluster():
    lab = Lab()
    try:
        # A frozen agent stays in reach.
        yield lab.start(CONFIG, inactivity_limit=1000)
    finally:
        lab.close()


@pytest.fixture
def lab(cluster):
    yield cluster
    cluster.api("POST", "/v1/jobs/-/kill", {"matching": {"user": "*"}})
    cluster.api("DELETE", "/v1/hosts/a/lock?all=true")
    eventually(lambda: not cluster.api("GET", "/v1/jobs")["items"])


def running(lab, shell="sleep 300", **fields):
    return lab.until(lab.submit(shell, **fields), "running")["id"]


def changes_of(page):
    sent = []
    page.on(
        "request", lambda request: request.method != "GET" and sent.append(request.url.rpartition("/")[2])
    )
    return sent


def slow_double_click(page, target, has_turned):
    """Its second click comes once the first has had its effect, as a person's does."""
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(has_turned).to_be_enabled()


def test_keys_reach_every_field_and_a_refresh_leaves_the_focus(lab, page):
    first, second, third = (lab.submit("true", hold=True) for _ in range(3))
    sign_in(lab, page, place="jobs")
    page.get_by_label("Name").focus()
    for label in ("Name", "User", "Queue", "Host", "Go to job"):
        expect(page.get_by_label(label, exact=True)).to_be_focused()
        page.keyboard.type("x")
        expect(page.locator(":focus")).to_have_value("x")
        page.keyboard.press("Backspace")
        page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    focused = page.locator("tbody :focus")
    expect(focused).to_have_text(third)
    lab.api("POST", f"/v1/jobs/{first}/kill")
    lab.submit("true", hold=True, each={"columns": ["n"], "rows": [["1"]]})
    refresh(page)
    expect(rows(page, "Jobs").first.get_by_role("link")).to_have_text(second)
    expect(focused).to_have_text(third)
    for _ in range(2):
        page.keyboard.press("Shift+Tab")
    page.keyboard.type(f"{second}\n")
    expect(page.locator("h1")).to_contain_text(second)

    # A button before the focused one goes, and a panel above a focused control comes.
    job = lab.submit("sleep 300", hold=True)
    visit(page, f"jobs/{job}")
    expect(page.locator("h1")).to_contain_text(job)
    button(page, "Suspend").focus()
    lab.api("POST", f"/v1/jobs/{job}/release")
    lab.until(job, "running")
    refresh(page)
    expect(page.locator(".heading button")).to_have_text(["Suspend", "Kill"])
    expect(button(page, "Suspend")).to_be_focused()
    visit(page, "hosts/a")
    page.get_by_label("Period").focus()
    lab.api("PUT", "/v1/hosts/a/lock")
    refresh(page)
    expect(page.locator(".callout")).to_be_visible()
    expect(page.get_by_label("Period")).to_be_focused()


def test_a_double_click_or_a_held_key_acts_once(lab, page):
    job = running(lab)
    sign_in(lab, page, place=f"jobs/{job}")
    sent = changes_of(page)
    slow_double_click(page, button(page, "Suspend"), button(page, "Resume"))
    assert (sent, lab.job(job)["state"]) == (["suspend"], "suspended")
    # The second `down` is the key's repeat.
    page.keyboard.down("Enter")
    expect(button(page, "Suspend")).to_be_enabled()
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")

    visit(page, "hosts/a")
    button(page, "Lock").dblclick(delay=60)
    expect(button(page, "Unlock")).to_be_enabled()
    slow_double_click(page, button(page, "Unlock"), button(page, "Lock"))
    assert (sent, lab.host()["locks"]) == (["suspend", "resume", "lock", "lock?all=false"], [])
    indices = button(page, "All indices")
    slow_double_click(page, indices, page.locator("[aria-pressed=true]"))
    assert page.url.endswith("all=1")


def test_a_suspend_is_reported_only_as_far_as_the_host_has_confirmed(lab, page):
    job, agent = running(lab, "echo begun; sleep 300"), lab.agents["a"]
    sign_in(lab, page, place=f"jobs/{job}")
    expect(page.locator("pre.output")).to_have_text("begun")
    # The master's wait for the agent need not be sat out.
    page.route("**/suspend", lambda route: route.continue_(url=f"{route.request.url}?wait=0"))
    agent.signal(signal.SIGSTOP)
    try:
        button(page, "Suspend").click()
        expect(page.locator("#toast .busy").first).to_contain_text(
            "may still be running: its host has not confirmed"
        )
        # The output, which waits for that host, holds up nothing else.
        expect(page.locator("#why")).to_contain_text("suspend pending", timeout=9000)
    finally:
        agent.signal(signal.SIGCONT)
    lab.until(job, "suspended")
    lab.api("PUT", "/v1/hosts/a/lock")
    button(page, "Resume").click()
    expect(page.locator("#toast")).to_contain_text(f"job {job} stays suspended: a is locked")


def test_a_change_whose_reply_is_lost_is_neither_failed_nor_repeated(lab, page):
    def lose_reply(route):
        route.fetch()
        route.abort()

    before = len([event for event in lab.events("a") if event["type"] == "host.locked"])
    sign_in(lab, page, place="hosts/a")
    page.route("**/lock", lose_reply, times=1)
    button(page, "Lock").click()
    expect(page.locator("#toast")).to_have_text("a is locked")
    assert len([event for event in lab.events("a") if event["type"] == "host.locked"]) == before + 1


def test_a_chatty_jobs_output_keeps_the_scroll_position_and_the_selection(lab, page):
    job = running(lab)
    path = lab.work / f"rmgr-{job}.out"

    def print_more(word):
        with path.open("a") as file:
            file.writelines(f"{word}{number} {'.' * 80}\n" for number in range(1000))
        refresh(page)

    sign_in(lab, page, place=f"jobs/{job}")
    log, paused = page.locator("pre.output"), button(page, "Paused; show the latest")
    at_end = "() => (log => log.scrollHeight - log.scrollTop - log.clientHeight < 2)(document.querySelector('pre'))"
    print_more("one")
    expect(log).to_contain_text("one999")
    until(page, at_end)
    log.hover()
    page.mouse.wheel(0, -600)
    until(page, f"() => !({at_end})()")
    print_more("two")
    expect(paused).to_be_visible()
    assert "two" not in log.text_content() and not page.evaluate(at_end)

    paused.click()
    expect(log).to_contain_text("two999")
    until(page, at_end)
    log.dblclick(position={"x": 20, "y": 100})
    selected = page.evaluate("String(getSelection())")
    print_more("three")
    expect(paused).to_be_visible()
    assert page.evaluate("String(getSelection())") == selected and selected.startswith("two")


def test_the_next_page_begins_at_its_top(lab, page):
    ids = [lab.submit("true", hold=True) for _ in range(140)]
    sign_in(lab, page, place="jobs")
    button(page, "Next page").click()
    expect(rows(page, "Jobs").get_by_role("link")).to_have_text(ids[100:])
    assert page.evaluate("scrollY") == 0


def test_a_state_filter_adds_up_to_its_count_and_an_array_says_how_far_it_is(lab, page):
    array = lab.submit('[ "$RMGR_ARRAY_INDEX" = 1 ] || sleep 300', array="1-10")
    lab.until(f"{array}.3", "running")
    lab.until(f"{array}.2", "running")
    held = lab.submit("true", hold=True)
    sign_in(lab, page, place="jobs")
    states = rows(page, "Jobs").locator("[data-title=State]")
    button(page, "running 2").click()
    expect(states).to_have_text(["2 running"])
    button(page, "pending 8").click()
    expect(states).to_have_text(["7 pending", "pending"])
    states.first.get_by_role("link").click()
    expect(page.locator("main")).to_contain_text("they have not started: elements 4-10")
    button(page, "done 1").click()
    expect(rows(page, "Jobs")).to_have_text([re.compile(rf"^{array}\.1")])
    visit(page, f"jobs?state=pending&name={held}")
    expect(button(page, "pending")).to_be_visible()

    visit(page, f"jobs/{array}")
    expect(page.locator("#why h2")).to_have_text("1 of 10 elements finished")
    prompts = []
    page.once("dialog", lambda dialog: (prompts.append(dialog.message), dialog.dismiss()))
    button(page, "Kill").click()
    assert prompts == [f"Kill array {array}? This ends 9 of its 10 elements: 2 running, 7 pending."]


def test_a_host_says_why_it_takes_no_job_and_how_its_suspensions_went(lab, page):
    job = running(lab)
    for _ in range(20):
        lab.api("POST", f"/v1/jobs/{job}/suspend")
        lab.api("POST", f"/v1/jobs/{job}/resume")
    lab.api("PUT", "/v1/hosts/a/lock", {"reason": "first"})
    lab.api("POST", f"/v1/jobs/{job}/suspend")
    lab.api("DELETE", "/v1/hosts/a/lock")
    lab.rmgr("queue", "pause", "normal")
    try:
        assert re.search(r"a +busy .* queue normal is paused", lab.rmgr("hosts").stdout)
        sign_in(lab, page)
        expect(page.locator("#map a")).to_contain_text(re.compile("busy.*queue normal is paused"))
    finally:
        lab.api("PATCH", "/v1/queues/normal", {"paused": False})
    visit(page, "hosts/a")
    spans = rows(page, "Suspensions")
    expect(spans.first.locator(".wide > div")).to_have_text(
        [
            re.compile(r"^a is locked by \w+: first$"),
            re.compile("suspended by.*locked"),
            re.compile(r"suspended by \w+$"),
        ]
    )
    total = len(lab.api("GET", "/v1/hosts/a/history")["suspensions"])
    expect(page.locator(".pager")).to_contain_text(f"The latest 20 of {total}.")
    button(page, "Show more").click()
    expect(spans).to_have_count(total)
    expect(page.locator("#load")).to_contain_text("record began at")


def test_on_a_phone_the_header_is_one_row_and_reasons_are_on_the_screen(lab, page):
    job = running(lab, name="a-job-with-a-name-that-is-much-too-long-for-a-phone")
    lab.api("PUT", "/v1/hosts/a/lock", {"reason": "x" * 200})
    page.set_viewport_size(PHONE)
    sign_in(lab, page)
    assert page.locator("#top").bounding_box()["height"] < 60
    for place, text in (
        ("jobs", "is locked by"),
        ("hosts", "is locked by"),
        ("hosts/a", "Suspensions in the last hour"),
        ("hosts/a/owner", "Can be moved"),
        (f"jobs/{job}", "must unlock"),
        ("queues", "At most"),
    ):
        visit(page, place)
        expect(page.locator("main")).to_contain_text(text)
        too_wide = (
            "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.outerHTML.slice(0, 80))"
        )
        assert page.locator("html, nav, .scroll").evaluate_all(too_wide) == [], place
    button(page, "Account").click()
    button(page, "Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")


def test_signing_out_ends_the_session_in_every_tab_and_on_the_master(lab, page):
    ada = lab.token("ada")
    sign_in(lab, page, lab.token("bob"), place="hosts/a")
    expect(page.locator("h1")).to_have_text("a")
    assert page.locator("main form").count() == 0
    sign_in(lab, page, ada, place="hosts/a")
    expect(button(page, "Lock")).to_be_visible()
    other = page.context.new_page()
    other.goto(f"{lab.url}/#/jobs")
    expect(other.locator("#you")).to_contain_text("ada")
    # So that only the first tab can tell it.
    other.route("**/v1/**", lambda route: route.abort())
    session = page.evaluate("localStorage.getItem('rmgr.session')")
    button(page, "Sign out").click()
    expect(page.locator("#toast")).to_have_text("You are signed out")
    expect(other.locator("h1")).to_have_text("Sign in")
    assert other.locator("#you").count() == 0 and lab.request("GET", "/v1/jobs", token=session)[0] == 401
    other.close()

    sign_in(lab, page, ada)
    assert not [each for each in lab.api("GET", "/v1/dashboard/sessions")["items"] if each["user"] == "bob"]
    lab.rmgr("dashboard", "--revoke", "all", "--user", "ada")
    expect(page.locator("main")).to_contain_text("The session has been signed out")
