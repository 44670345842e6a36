"""People in a real browser, at a real provider."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.dashboard import PHONE
from tests.support.fleet import tool, toolset
from tests.support.people import McpClient, RealProvider, link_in, query_of, sign_on, text_of
from tests.support.router import content

pytestmark = pytest.mark.browser


@pytest.fixture
def provider_and_master(fleet, node_program):
    master = fleet.router("master", "master")
    provider = RealProvider(fleet, node_program, master.url)
    for name, groups in (("ann", ["staff"]), ("root", ["admins"]), ("eve", ["contractors"])):
        provider.set_account(name, groups)
    master.start(auth=sign_on(provider))
    hub = fleet.server("hub", tools=[tool("environment")], env={"TOKEN": "${secret:HUB_TOKEN}"})
    servers = toolset(hub, {"name": "cloud", "definition": {"url": provider.mcp_url}})
    fleet.node("a", {"M": {}, "dev.mcp.json": servers})
    return provider, master


def log_in(page, provider, name):
    page.may_also_reach(provider.url)
    page.page.get_by_label("Login").fill(name)
    page.button("Continue").click()


@pytest.fixture
def sign_in(provider_and_master, visit):
    def sign_in(name, url=None, **options):
        page = visit(url or provider_and_master[1].url, key=None, **options)
        page.button("Sign in").click()
        log_in(page, provider_and_master[0], name)
        return page

    return sign_in


def new_key(page):
    page.go("Account")
    page.button("New key").click()
    page.field("Name").fill("laptop")
    page.button("Create").click()
    return page.view.locator(".issued pre").first.inner_text()


def test_a_person_signs_in_makes_a_key_chats_and_is_removed(provider_and_master, sign_in):
    _, master = provider_and_master
    ann = sign_in("ann")
    expect(ann.page.get_by_role("navigation").get_by_role("link")).to_have_text(
        ["Playground", "Usage", "Account"]
    )
    key = new_key(ann)
    expect(ann.view.get_by_role("checkbox", include_hidden=True)).to_have_count(2)
    assert content(master.chat("M", key=key)) == "a" and ann.page.evaluate("document.cookie") == ""
    ann.go("Playground")
    ann.field("Model").select_option("M")
    expect(ann.say("hello").locator(".text")).to_have_text("hello")

    root = sign_in("root")
    root.go("Keys and usage")
    expect(root.view.get_by_role("table", name="People")).to_contain_text("ann@example.com")
    root.button("Remove ann").click()
    root.page.get_by_role("dialog").get_by_role("button", name="Remove").click()
    expect(root.button("Readmit ann")).to_be_visible()
    assert master.chat("M", key=key).status_code == 401
    expect(ann.page.locator("#unlock")).to_contain_text("sign in again")
    ann.button("Sign in").click()
    expect(ann.page.locator("main")).to_contain_text("An admin has removed ann")

    root.button("Sign out").click()
    expect(root.button("Sign in")).to_be_visible()
    expect(sign_in("eve").page.locator("main")).to_contain_text("You are in no group that this router lists")


def test_a_person_sets_a_secret_and_follows_an_errors_link_on_a_phone(provider_and_master, sign_in, visit):
    provider, master = provider_and_master
    ann = sign_in("ann", size=PHONE)
    key = new_key(ann)
    ann.field("Value of HUB_TOKEN").fill("of-ann")
    ann.button("Save HUB_TOKEN").click()
    expect(ann.view.get_by_role("table", name="Secrets").locator(".badge")).to_have_text("set")
    assert master.call_json("dev", "environment", key=key)["TOKEN"] == "of-ann" and ann.overflow() <= 0

    link = f"ui/#connect={link_in(master.call('dev', 'account', key=key))}"
    other = visit(master.url, master.add_key("bot"))
    other.page.goto(f"{master.url}/{link}")
    expect(other.notices.last).to_contain_text("made for someone else")
    signed_out = visit(master.url, key=None)
    signed_out.page.goto(f"{master.url}/{link}")
    signed_out.button("Sign in").click()
    log_in(signed_out, provider, "ann")
    expect(signed_out.button("Disconnect cloud")).to_be_visible()
    assert text_of(master.call("dev", "account", key=key)) == "ann"

    other.button("Connect cloud").click()
    log_in(other, provider, "eve")
    expect(other.button("Disconnect cloud")).to_be_visible()


def test_a_person_lets_a_client_in_and_revokes_it(provider_and_master, visit):
    provider, master = provider_and_master
    client, page = McpClient(master.url, "dev"), visit(master.url, key=None)
    redirect = f"{provider.url}/callback"  # Something must answer there.
    client.client_id = client.register(redirect_uris=[redirect]).json()["client_id"]
    page.page.goto(client.authorization_url(redirect_uri=redirect))
    log_in(page, provider, "ann")
    expect(page.page.locator("main")).to_contain_text("Editor asks to use the tools of dev as ann")
    page.button("Allow").click()
    page.page.wait_for_url(re.compile("/callback"))
    tokens = client.exchange(query_of(page.page.url)["code"], redirect_uri=redirect).json()
    assert client.ask(tokens).status_code == 200
    page.page.goto(f"{master.url}/ui/#account")
    page.button("Revoke Editor").click()
    expect(page.view).to_contain_text("You have let no client in")
    assert client.ask(tokens).status_code == 401


def test_an_admin_edits_a_key(fleet, visit):
    master, _ = fleet.cluster({"M": {}})
    key = master.add_key("bot", concurrency=1, expires="9d")
    page = visit(master.url, view="Keys and usage")
    page.button("Edit bot").click()
    dialog = page.page.get_by_role("dialog")
    dialog.get_by_label("Requests at once").fill("8")
    dialog.get_by_label("Only these models").fill("!M")
    dialog.get_by_role("button", name="Save").click()
    expect(dialog).to_contain_text("write *,!M")
    dialog.get_by_label("Only these models").fill("")
    dialog.get_by_role("button", name="Save").click()
    expect(page.view.get_by_role("table", name="Keys")).to_contain_text("8 at once")
    assert master.chat("M", key=key).is_success and master.listed("keys")[1]["expires_at"]
