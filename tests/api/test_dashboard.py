# ruff: noqa: F811
import re
import tomllib

from playwright.sync_api import expect

from tests.api.browser import MARKUP, browser, page, sign_in, visit  # noqa: F401
from tests.api.crowd import start_crowd
from tests.e2e.lab import ROOT, Probe


def test_an_owner_sees_why_a_job_stopped_and_locks_the_host(lab, page):
    heat = Probe(lab)
    queue = f"[queues.normal]\ndescription = '{MARKUP}'\nsched = {{ heat = 60 }}\nstop = {{ heat = 85 }}"
    lab.start(heat.toml + queue, hosts=["a", "b"])
    heat.set(40)
    job = lab.submit(f"echo '{MARKUP}'; sleep 300", name=MARKUP, hosts=["a"])
    lab.until(job, "running")
    page.goto(lab.rmgr("dashboard").stdout.strip())
    cards = page.locator("#map a")
    expect(cards).to_have_count(2)
    assert "sign-in" not in page.url

    page.get_by_label("Colour by").select_option("heat")
    expect(cards.first.locator(".reading")).to_contain_text("40")
    heat.set(91)
    expect(cards.first).to_contain_text(re.compile("busy.*91"))

    cards.first.press("Enter")
    chart = page.locator("[data-index=heat]")
    expect(chart.locator(".keys")).to_have_text("sched 60 in normalstop 85 in normal")
    expect(chart.locator("line.stop, line.sched, rect.span")).to_have_count(3)
    # What is being typed outlives a refresh.
    page.get_by_label("Reason").fill(MARKUP)
    heat.set(92)
    expect(chart.locator("figcaption")).to_contain_text("92")
    page.keyboard.press("Enter")
    expect(page.locator(".callout")).to_contain_text(MARKUP)
    assert lab.host()["locks"][0]["reason"] == MARKUP

    page.get_by_role("table", name="Jobs").get_by_role("link", name=job).click()
    expect(page.locator("#why")).to_contain_text("must unlock a")
    expect(page.locator("h1")).to_contain_text(MARKUP)
    expect(page.locator("pre.output")).to_have_text(MARKUP)
    assert page.locator("main img").count() == 0
    page.go_back()
    page.get_by_role("button", name="Unlock").click()
    expect(page.locator("#toast")).to_have_text("a is unlocked")
    assert lab.host()["locks"] == []

    page.get_by_role("link", name="Queues").click()
    expect(page.get_by_role("table", name="Queues")).to_contain_text(MARKUP)
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.get_by_role("table", name="Jobs")).to_contain_text("its stop threshold is 85")
    page.get_by_role("link", name=job, exact=True).click()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Kill").click()
    expect(page.locator(".title")).to_contain_text("cancelled")
    page.goto(f"{lab.url}/#/jobs?state=cancelled")
    expect(page.get_by_role("table", name="Jobs")).to_contain_text("killed by")


def test_signing_in_refusals_and_an_outage_are_explained(lab, page):
    lab.start()
    job = lab.submit("echo secret")
    lab.wait(job)
    policy = page.goto(lab.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    expect(page.locator("main")).to_contain_text("rmgr dashboard")
    page.goto(f"{lab.url}/#sign-in=wrong")
    expect(page.locator("main")).to_contain_text("The link is damaged")

    sign_in(lab, page, lab.token("ada", "viewer"))
    page.goto(f"{lab.url}/#/jobs/{job}")
    expect(page.locator("#output")).to_contain_text("ada may not read the output")
    page.goto(f"{lab.url}/#/hosts/%zz")
    expect(page.locator("main")).to_contain_text("there is no host '%zz'")
    page.goto(f"{lab.url}/#/hosts/a")
    expect(page.locator("h1")).to_have_text("a")
    assert page.locator("main form").count() == 0

    lab.master.stop()
    expect(page.locator("#banner")).to_contain_text("out of reach")
    expect(page.locator("h1")).to_have_text("a")
    visit(page, "queues")
    expect(page.locator("h1")).to_have_text("Nothing to show yet")
    expect(page.locator("#banner")).not_to_contain_text("as of")
    lab.write_config(anonymous_read="true")
    lab.master.start()
    expect(page.locator("#banner")).to_be_empty()
    expect(page.locator("h1")).to_have_text("Queues")
    visit(page, "hosts/a")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("main")).to_contain_text("To lock this host, sign in")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.get_by_label("Theme").select_option("light")
    page.reload()
    assert background() == light


def test_the_map_of_5000_hosts_fits_and_works_by_keyboard(lab, page):
    start_crowd(lab, 5000, exchange_interval='"1m"')
    lab.api("POST", "/v1/hosts/-/lock", {"hosts": "desk0002"})
    sign_in(lab, page)
    cells = page.locator("#map a")
    expect(cells).to_have_count(5000)
    box = page.locator("#map").bounding_box()
    assert box["width"] < 1280 and box["height"] < 1000 and cells.first.bounding_box()["width"] >= 12
    shapes = page.locator(".chips .mark").evaluate_all(
        "marks => marks.map(m => getComputedStyle(m).clipPath)"
    )
    assert len(set(shapes)) == 7 and cells.nth(1).locator(".mark.locked").count() == 1

    page.locator(".chips button").last.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tip")).to_contain_text("desk0002: locked, ut ")
    page.keyboard.press("ArrowDown")
    below, above = page.locator("#map :focus").bounding_box(), cells.nth(1).bounding_box()
    assert below["x"] == above["x"] and 0 < below["y"] - above["y"] < 20

    for hosts, shape in (("gpu[001-100]", ".tiles a"), ("gpu[001-005]", ".cards a")):
        page.locator("[name=hosts]").fill(hosts)
        page.keyboard.press("Enter")
        expect(page.locator(shape)).to_have_count(int(hosts[-4:-1]))
    page.locator("[name=where]").fill("mme > 1G")
    page.keyboard.press("Enter")
    expect(page.locator("main .problem")).to_contain_text("mme")


def test_the_files_are_packaged():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"][
        "rmgr"
    ]
    packaged = {path for pattern in patterns for path in (ROOT / "rmgr").glob(pattern)}
    assert set((ROOT / "rmgr/api/dashboard").rglob("*")) <= packaged


def test_an_element_shows_its_row(lab, page):
    lab.start()
    array = lab.submit("true", each={"columns": ["text"], "rows": [[MARKUP]]})
    lab.wait(array)
    sign_in(lab, page)
    page.evaluate(f"location.hash = '#/jobs?array={array}'")
    table = page.get_by_role("table", name="Jobs")
    expect(table).to_contain_text(f"text={MARKUP}")
    table.get_by_role("link", name=f"{array}.1").click()
    expect(page.locator("code", has_text="text=")).to_have_text(f"text={MARKUP}")
