"""Airflow's UI in a real Chromium."""

import shutil
from contextlib import contextmanager
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# Nothing but loopback can be reached.
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH.")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*_QUIET, _OFFLINE])
        yield browser
        browser.close()


def new_page(browser, **options):
    # In a narrower window, Airflow 3.4 moves the tab into a menu.
    page = browser.new_page(**{"viewport": {"width": 1900, "height": 1000}, **options})
    page.set_default_timeout(120_000)
    return page


def log_in(page, stack, user):
    page.goto(f"{stack.url}/")
    page.fill("[name=username]", user)
    page.fill("[name=password]", stack.password)
    page.click("[type=submit]")
    page.get_by_role("link", name="Dags").first.wait_for()


@contextmanager
def logged_in(stack, **options):
    with chromium() as browser:
        page = new_page(browser, **options)
        log_in(page, stack, "admin")
        yield page


def watch_for_problems(page, stack):
    """Return a list that gains each dialog, and our frames' errors and requests to other places."""
    problems = []

    def check(request):
        if request.frame.parent_frame and not request.url.startswith(f"{stack.url}/kinetic/"):
            problems.append(request.url)

    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("pageerror", lambda error: "/kinetic/" in error.stack and problems.append(error))
    page.on("request", check)
    return problems


def open_task(page, run, task_id, map_index=None):
    mapped = "" if map_index is None else f"/mapped/{map_index}"
    page.goto(f"{run.stack.url}/dags/{run.dag_id}/runs/{quote(run.run_id)}/tasks/{task_id}{mapped}")


def open_tab(page):
    # The navigation has a link of that name too.
    page.locator("a[href*='/tasks/'][href$='/plugin/kinetic']").click()
    return tab_of(page)


def tab_of(page):
    return page.frame_locator("iframe[title=Kinetic]")
