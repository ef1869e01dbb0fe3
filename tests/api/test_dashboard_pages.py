"""The pages for owners, GPUs, reservations, files and usage, on one cluster whose host has stand-in GPUs."""

# ruff: noqa: F811
import os
import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.api.browser import MARKUP, browser, button, page, rows, sign_in, visit  # noqa: F401
from tests.e2e.lab import Lab, eventually
from tests.gpus.rigs import StandIn

pytestmark = pytest.mark.slow
UNKNOWN = "\N{EN DASH}"
CONFIG = """
[hosts.a]
slots = 4
owners = ["ada"]
[limits."*"]
total = { gpus = 2 }
[projects.vision]
members = ["root"]
"""


@pytest.fixture(scope="module")
def rig():
    lab = Lab()
    try:
        rig = StandIn(lab)
        rig.machine.use(os.getpid(), 2)
        yield rig.start(CONFIG)
    finally:
        lab.close()


@pytest.fixture
def lab(rig):
    yield rig.lab
    rig.lab.api("POST", "/v1/jobs/-/kill", {"matching": {"user": "*"}})
    eventually(lambda: not rig.lab.api("GET", "/v1/jobs")["items"])


def test_each_gpu_says_who_has_it_and_is_free_only_if_a_job_could_get_it(rig, lab, page):
    job = lab.until(rig.submit("sleep 300", gpus=1), "running")["id"]
    sign_in(lab, page, place="gpus")
    cards = page.locator(".gpu")
    expect(cards).to_have_text(
        [
            f"0 RTX 3060 12Gin usejob {job} of root",
            "1 A100-SXM4-40GB 40Gfree",
            re.compile("withheldin use by"),
        ]
    )
    button(page, "free 1").click()
    expect(cards).to_have_count(1)
    lab.api("PUT", "/v1/hosts/a/lock")
    visit(page, "hosts/a")
    expect(rows(page, "GPUs").locator(".badge")).to_have_text(["suspended", "not offered", "withheld"])
    lab.api("DELETE", "/v1/hosts/a/lock")


def test_an_owner_sees_what_runs_and_sets_their_rules(lab, page):
    job = lab.until(lab.submit("sleep 300", name=MARKUP), "running")["id"]
    sign_in(lab, page, lab.token("ada"), "hosts/a")
    page.get_by_role("link", name="Owner's view").click()
    guest = rows(page, "What runs here")
    expect(guest).to_contain_text(f"{job}{MARKUP}runningroot1")
    expect(guest.locator("[data-title=Memory]")).to_have_text(re.compile(r"^[\d.]+[KM]$"))
    page.get_by_label("Jobs run during").press_sequentially("Noday")
    page.keyboard.press("Enter")
    expect(page.locator("#toast .failed").first).to_contain_text("Noday")
    page.get_by_label("Jobs run during").clear()
    page.get_by_label("Keep memory").press_sequentially("0.5")
    page.get_by_label("Keep GPUs").press_sequentially("1")
    button(page, "Save my rules").click()
    expect(rows(page, "Rules")).to_contain_text("512M of memory, 1 GPU")
    assert [(each["by"], each["keep_mem"]) for each in lab.host()["owner_rules"]] == [("ada", 2**29)]
    button(page, "Drop my rules").click()
    expect(page.locator("main")).to_contain_text("No owner has set any")
    expect(page.get_by_label("Keep GPUs")).to_have_value("")


def test_reservations_lie_on_the_time_line_where_their_times_say(lab, page):
    job = lab.until(lab.submit("sleep 300"), "running")["id"]
    begins = (datetime.now(UTC) + timedelta(days=3.5)).isoformat()
    for request in (
        {"name": "now", "seconds": 86400, "users": ["ada"], "reason": MARKUP},
        {"name": "later", "seconds": 86400 * 1.75, "begins_at": begins, "maintenance": True},
    ):
        lab.api("POST", "/v1/reservations", {"hosts": "a", **request})
    try:
        sign_in(lab, page)
        expect(page.locator("#map .badge")).to_have_text("reserved")
        visit(page, "reservations")
        expect(rows(page, "Reservations").first).to_contain_text(
            f"{MARKUP}In its way: job {job} of root (cannot be moved)"
        )
        lane = page.get_by_role("img", name="later")
        whole, span = lane.bounding_box(), lane.locator("rect").bounding_box()
        assert (span["x"] - whole["x"]) / whole["width"] == pytest.approx(0.5, abs=0.01)
        assert span["width"] / whole["width"] == pytest.approx(0.25, abs=0.01)
        page.get_by_label("Period").select_option("1")
        expect(lane).to_contain_text("→")
        visit(page, "hosts/a")
        expect(page.locator(".callout")).to_contain_text("a is in reservation now")
        expect(rows(page, "Reservations")).to_have_count(2)
    finally:
        for name in ("now", "later"):
            lab.api("DELETE", f"/v1/reservations/{name}")


def test_a_kept_file_is_saved_and_never_shown(lab, page):
    folder, name, content = lab.work / "sent", f"{MARKUP}.html", b"<script>document.title = 1</script>\xff"
    folder.mkdir()
    (folder / name).write_bytes(content)
    job = lab.rmgr("submit", "--send", "sent", "--keep", "sent/*", "--", "true").stdout.strip()
    lab.wait(job)
    sign_in(lab, page, place=f"jobs/{job}")
    expect(rows(page, "Kept files").locator("code")).to_have_text([f"sent/{name}"])
    with page.expect_download() as caught:
        page.get_by_role("button", name="Download").click()
    assert caught.value.path().read_bytes() == content and caught.value.suggested_filename.endswith(".html")
    # Even its address, opened by hand, only saves it again.
    other = page.context.new_page()
    with pytest.raises(Exception, match="Download is starting"):
        other.goto(caught.value.url)
    assert page.locator("main img").count() == 0


def test_usage_has_projects_waste_and_limits(rig, lab, page):
    lab.wait(rig.submit("sleep 1", gpus=1))
    sign_in(lab, page, place="usage")
    expect(rows(page, "Usage").locator("[data-title=User]")).to_have_text(["root"])
    page.get_by_label("By").select_option("project")
    row = rows(page, "Usage")
    expect(row.locator("[data-title=Project]")).to_have_text(["vision"])
    expect(row.locator("[data-title='GPU hours']")).to_have_text("<0.1")
    cpu = lab.api("GET", "/v1/usage?by=project")["items"][0]["waste"]["cpu"]
    expect(row.locator("[data-title='CPU used']")).to_have_text(f"{cpu['used'] / cpu['booked']:.0%}")
    expect(rows(page, "Limits")).to_contain_text(["user rootGPUs0 of 2"])
    expect(rows(page, "Projects")).to_contain_text("vision")


def test_a_jobs_use_is_drawn_and_what_is_unknown_is_not_drawn_as_zero(lab, page):
    def with_gaps(route):
        stats = route.fetch().json()
        times = [f"2030-01-01T00:00:{second:02}Z" for second in range(0, 50, 10)]
        stats["series"] |= {"times": times, "cpus": [1, 1, None, 0.5, 0.5], "mem": [None] * 5}
        stats["attempts"][0] |= {"peak_mem": None, "cpu_use": None}
        route.fulfill(json=stats)

    def from_an_old_release(route):
        usage = route.fetch().json()
        usage["items"][0] |= {
            "gpu_seconds": None,
            "gpus_unknown": 1,
            "waste": dict.fromkeys(("cpu", "mem", "gpu")),
        }
        route.fulfill(json=usage)

    lab.wait(lab.submit("true"))
    job = lab.until(lab.submit("sleep 300"), "running")["id"]
    eventually(lambda: (series := lab.api("GET", f"/v1/jobs/{job}/stats")["series"]) and any(series["mem"]))
    sign_in(lab, page, place=f"jobs/{job}")
    cpus, mem = page.locator("[data-index=cpus]"), page.locator("[data-index=mem]")
    expect(mem.locator("figcaption b")).to_have_text(re.compile(r"peak [\d.]+[KM]"))
    expect(cpus.locator(".keys")).to_have_text("booked 1")

    page.route("**/stats", with_gaps)
    page.route("**/usage?*", from_an_old_release)
    page.reload()
    expect(cpus.locator("path.line")).to_have_count(2)
    assert mem.locator("path.line").count() == 0 and mem.locator("figcaption b").text_content() == UNKNOWN
    expect(rows(page, "Attempts").locator("[data-title='CPU use'], [data-title='Peak memory']")).to_have_text(
        [UNKNOWN, UNKNOWN]
    )
    visit(page, "usage")
    expect(rows(page, "Usage").locator("[data-title^=GPU]")).to_have_text(["unknown", "unknown"])
    assert rows(page, "Usage").locator(".meter").count() == 0
