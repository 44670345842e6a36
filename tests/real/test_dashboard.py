import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.fleet import tool
from tests.support.router import KEYS

HTML = "<img src=x onerror=document.title='owned'><b>horse</b>"


@pytest.fixture
def page(provided):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=provided("CHROMIUM", "a Chromium program"))
        expect.set_options(timeout=20_000)
        yield browser.new_page()
        browser.close()


def test_the_dashboard_shows_loads_ranks_and_calls_and_html_stays_text(fleet, page):
    tools = [
        tool(HTML, HTML, gives={"content": [{"type": "text", "text": HTML}]}),
        tool("other"),
        tool("third"),
    ]
    master, node = fleet.cluster({"M": fleet.with_tools(fleet.server(tools=tools))}, backend={"gpus": [0, 1]})
    requested, faults = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(f"{master.url}/ui")
    for key, then in ((KEYS["inference"], "#notice"), (KEYS["admin"], "#cluster")):
        expect(page.locator("#cluster")).to_be_hidden()
        page.get_by_label("Admin key").fill(key)
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator(then)).to_be_visible()

    page.get_by_label("Load M on a").click()
    expect(page.locator(".gpu.taken")).to_have_text("GPU 0M")
    page.get_by_label("Unload M on a").click()
    expect(page.locator(".gpu.taken")).to_have_count(0)
    node.write_model("<i>New")
    expect(page.locator("#models h3")).to_have_text(["<i>New", "M"])

    page.get_by_label("Question").fill("a horse")
    page.get_by_role("button", name="Rank").click()
    expect(page.locator("#saving")).to_contain_text("1 of 3 tools fit")
    expect(page.locator("#ranked code")).to_have_text([HTML])
    page.locator("#ranked button").click()
    page.get_by_role("button", name="Call", exact=True).click()
    expect(page.locator("#output")).to_have_text(HTML)
    assert page.locator("img, b, i").count() == 0 and page.title() == "Hostler" and not faults
    assert all(url.startswith(master.url) for url in requested)

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
