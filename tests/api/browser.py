"""A real browser for the dashboard's tests. Import the fixtures to use them."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.lab import PATIENCE_SECONDS, eventually, missing

MARKUP = '<img src=x onerror="document.title=1"><b>&amp;'
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}

OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or missing("chromium")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFF_THE_NETWORK)
        with contextlib.closing(browser):
            yield browser


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextlib.contextmanager
def watched_page(browser, origins, **options):
    """Fails on a script's error, a breach of the policy, or a request to anything but `origins()`."""
    troubles = []

    def on_console(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            troubles.append(message.text)

    def on_request(request):
        address = request.url.removeprefix("blob:").partition("#")[0]
        if not address.startswith(tuple(f"{origin}/" for origin in origins())) or "sign-in" in address:
            troubles.append(request.url)

    with contextlib.closing(browser.new_context(viewport=DESKTOP, **options)) as context:
        context.on("console", on_console)
        context.on("request", on_request)
        context.on("weberror", lambda error: troubles.append(error.error))
        yield context.new_page()
    assert not troubles


@pytest.fixture
def page(browser, lab):
    with watched_page(browser, lambda: [lab.url]) as page:
        yield page


def sign_in(lab, page, token=None, place=None):
    page.goto(lab.api("POST", "/v1/dashboard/links", token=token)["url"])
    expect(page.locator("#you")).to_be_attached()
    if place:
        visit(page, place)


def visit(page, place):
    page.evaluate("place => location.hash = `#/${place}`", place)


def refresh(page):
    """As on coming back to its tab, which spares a test the pause between two refreshes."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def rows(page, table):
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def until(page, condition, argument=None):
    """Polls from outside, since the page's policy forbids the `eval` of `wait_for_function`."""
    return eventually(lambda: page.evaluate(condition, argument), condition)
