import threading
from contextlib import suppress

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.dashboard import BUSY, DESKTOP, Dashboard
from tests.support.router import KEYS


@pytest.fixture(scope="session")
def browser(provided):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=provided("CHROMIUM", "a Chromium program"))
        expect.set_options(timeout=20_000)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, fleet):
    """Opens the dashboard. No page may throw, run markup from the cluster, or fetch from elsewhere."""
    opened = []

    def visit(url, key="admin", view=None, size=DESKTOP, **options):
        opened.append(Dashboard(browser.new_context(viewport=size, **options), url))
        if key:
            opened[-1].unlock(KEYS.get(key, key))
        if view:
            opened[-1].go(view)
        return opened[-1]

    yield visit
    for dashboard in opened:
        dashboard.check_and_close()


@pytest.fixture
def traffic(fleet):
    """Given a master, keeps chatting with the model BUSY until the test ends."""
    done, threads = threading.Event(), []

    def chat(master):
        while not done.is_set():
            with suppress(httpx.HTTPError), master.stream(BUSY, "one", {"pause": 0.2}, "two") as reply:
                reply.read()
            done.wait(0.2)  # so that the count of running requests keeps changing

    def start(master):
        threads.append(threading.Thread(target=chat, args=(master,)))
        threads[-1].start()

    yield start
    done.set()
    for thread in threads:
        thread.join()


@pytest.fixture
def busy_cluster(fleet, traffic):
    """A master and the node `a`, with these models and one that is under steady traffic."""

    def start(models=None, **changes):
        master, node = fleet.cluster({BUSY: {"router_gpus": 0}, **(models or {})}, **changes)
        master.chat(BUSY).raise_for_status()
        traffic(master)
        return master, node

    return start
