import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.dashboard import BUSY, HTML, VIEWS
from tests.support.router import KEYS

pytestmark = pytest.mark.browser


def tabs(page):
    return page.page.get_by_role("navigation").get_by_role("link")


def test_each_kind_of_key_is_told_what_is_wrong_with_it(busy_cluster, visit):
    master, _ = busy_cluster()
    gone = master.add_key("gone")
    master.revoke("gone")
    page = visit(master.url, key=None)
    for key, cause in (
        ("wrong", "this key is wrong"),
        (gone, "was revoked on"),
        ("ké y", "This is not a key"),
    ):
        page.try_key(key)
        expect(page.page.locator("#unlock")).to_contain_text(cause)
        expect(tabs(page)).to_have_count(0)
    page.unlock(f' "{KEYS["inference"]}" ')
    expect(page.notices).to_contain_text("has only inference, so it opens the playground alone")
    expect(tabs(page)).to_have_text(["Playground"])
    expect(page.say("hello").locator(".text")).to_have_text("hello")
    page.button("Lock").click()
    expect(page.page.get_by_label("Your key")).to_be_focused()
    assert KEYS["inference"] not in page.page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_a_trusted_lan_opens_without_a_key_and_judges_one_that_is_given(fleet, busy_cluster, visit):
    master, _ = busy_cluster({"M": fleet.with_tools()}, security={"profile": "trusted_lan"})
    page = visit(master.url, key=None, view="Playground")
    expect(page.view).to_contain_text("Tools need a key with the right “tools”")
    page.button("Use a key").click()
    page.try_key("wrong")
    expect(page.page.locator("#unlock")).to_contain_text("this key is wrong")
    page.unlock(master.add_key("ann", "tools"))
    page.rank("echo", "M")
    expect(page.view.locator(".tool")).to_contain_text("echo")
    master.revoke("ann")
    expect(page.page.locator("#unlock")).to_contain_text("the key of ann was revoked")
    expect(tabs(page)).to_have_text(VIEWS)


def test_a_key_is_made_shown_once_used_and_revoked(fleet, busy_cluster, visit):
    master, _ = busy_cluster({"A": fleet.with_tools(), "M": fleet.with_tools()})
    page = visit(master.url, view="Keys and usage", permissions=["clipboard-read", "clipboard-write"])
    page.button("New key").click()
    page.field("Name").fill("ann")
    page.field("Only these models").fill(f"M*, {HTML}")
    page.field("Expires after").fill("soon")
    page.button("Create").click()
    expect(page.view.get_by_role("alert")).to_contain_text("expires")
    page.field("Expires after").fill("90d")
    page.field("Requests a minute").fill("60")
    page.button("Create").dblclick()

    def copied(title):
        page.button(f"Copy: {title}").click()
        return page.page.evaluate("navigator.clipboard.readText()").strip()

    secret = copied("The key")
    assert (
        copied("For OpenAI clients")
        == f"export OPENAI_BASE_URL={master.url}/v1\nexport OPENAI_API_KEY={secret}"
    )
    server = json.loads(copied("For MCP clients"))["mcpServers"]["hostler"]
    assert master.post(
        server["url"], {"jsonrpc": "2.0", "id": 1, "method": "ping"}, headers=server["headers"]
    ).is_success
    page.button("I have copied it").click()
    assert secret not in page.page.content()
    expect(page.field("Keys")).to_contain_text(f"inference, tools · models M*, {HTML} · 60 requests a minute")

    master.chat("M", "one", "two", key=secret).raise_for_status()
    page.button("Usage of ann alone").click()
    expect(page.field("Usage").locator("td")).to_have_text(["M", "ann", "1", "7", "2", "0"])
    page.field("Measure").select_option("Tokens")
    for period, bars in (("Last 24 hours", 24), ("Last 30 days", 30)):
        page.field("Period").select_option(period)
        expect(page.view.locator(".columns span")).to_have_count(bars)
        expect(page.view.locator("figcaption")).to_contain_text("9 tokens")

    page.button("Revoke ann").click()
    page.button("Cancel").click()
    assert master.chat("M", key=secret).is_success
    page.button("Revoke ann").click()
    page.button("Revoke").click()
    expect(page.field("Keys")).to_contain_text("revoked")
    assert master.chat("M", key=secret).status_code == 401


@pytest.mark.parametrize("profile", ["secure", "trusted_lan"])
def test_a_monitor_key_sees_all_but_logs_and_can_change_nothing(busy_cluster, visit, profile):
    master, _ = busy_cluster(security={"profile": profile})
    master.chat(BUSY, {"log": "a line"}, "done").raise_for_status()
    page = visit(master.url, key=None)
    if profile == "trusted_lan":
        page.button("Use a key").click()
    page.unlock(master.add_key("wall", "monitor"))
    changing = page.page.get_by_role(
        "button", name=re.compile("^(Drain|Unload|Load|Disable|Add|New key|Revoke)")
    )
    for view, text in zip(VIEWS, ("1 of 1 node up", BUSY, BUSY, "wall", "Tools need a key"), strict=True):
        page.go(view)
        expect(page.view).to_contain_text(text)
        if view == "Models":
            page.button(BUSY).click()
            page.button(f"Log of {BUSY} on a").click()
            expect(page.view).to_contain_text("they need an admin key")
            expect(page.view).not_to_contain_text("a line")
        expect(changing).to_have_count(0)
    assert not master.listed("requests", key="wall", failed=True)


def test_another_named_key_sees_the_playground_and_its_own_usage(busy_cluster, visit):
    master, _ = busy_cluster({"M": {}, "secret": {}})
    page = visit(f"{master.url}/ui", master.add_key("ann", models=["M"]))
    expect(tabs(page)).to_have_text(["Playground", "Usage", "Account"])
    expect(page.field("Model").locator("option")).to_have_text(["M"])
    expect(page.say("hello")).to_contain_text("1 token")
    page.go("Usage")
    expect(page.field("Usage").locator("td")).to_have_text(["M", "ann", "1", "7", "1", "0"])
    assert not master.listed("requests", key="ann", failed=True)
    master.revoke("ann")
    expect(page.page.locator("#unlock")).to_contain_text("the key of ann was revoked")
    expect(page.page.locator("main")).to_be_empty()


def test_a_host_name_that_needs_a_key_still_gets_the_form(fleet, visit):
    master = fleet.master(auth={"inference_keys": []})
    page = visit(master.url.replace("127.0.0.1", "hostler.localhost"), key=None)
    expect(page.page.locator("#unlock")).to_contain_text("server.allowed_origins")
    page.unlock(KEYS["admin"])
    expect(page.view).to_contain_text("0 of 0 nodes up")
