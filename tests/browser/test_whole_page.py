import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.dashboard import BUSY, DESKTOP, HTML, PHONE, VIEWS
from tests.support.fleet import tool
from tests.support.nginx import start_nginx
from tests.support.processes import until

pytestmark = pytest.mark.browser


def test_every_empty_view_says_what_to_do_next_in_the_systems_colours(fleet, visit):
    page = visit(fleet.master().url, size=PHONE)
    hints = ["hostler join", "Add a model", "Send one from the playground", "New key", "Add one under Models"]
    for view, hint in zip(VIEWS, hints, strict=True):
        page.go(view)
        expect(page.view.locator(".empty").filter(has_text=hint)).to_be_visible()
        assert page.overflow() <= 0
    for scheme, colour in (("dark", "rgb(23, 21, 19)"), ("light", "rgb(246, 243, 238)")):
        page.page.emulate_media(color_scheme=scheme)
        expect(page.page.locator("body")).to_have_css("background-color", colour)


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_every_view_works_by_keyboard_alone_with_html_in_its_names(fleet, busy_cluster, visit, size):
    name = f"{HTML}{'x' * 90}"
    tools = [tool(HTML, f"saddle {HTML}", gives={"content": [{"type": "text", "text": HTML}]}), tool("other")]
    master, node = busy_cluster({name: fleet.with_tools(fleet.server(tools=tools))})
    (node.models / "<i>broken.kcpps").write_text(json.dumps({"router_ttl": HTML}))
    page = visit(master.url, key=None, size=size)
    keyboard = page.page.keyboard

    def sees(text):
        expect(page.view).to_contain_text(text)
        assert page.overflow() <= 0

    expect(page.page.get_by_label("Your key")).to_be_focused()
    keyboard.type(master.add_key("ops", "admin,inference") + "\n")
    sees("1 of 1 node up")
    page.press("Drain a")
    sees("drained")
    page.set_event_time(3600)
    keyboard.press("Enter")
    sees("1 of 1 node up")

    page.press("Models", "Shift+Tab")
    sees("<i>broken")
    page.press(name)
    page.press(f"Load {name} on a")
    expect(page.state(name)).to_have_text("ready")
    master.chat(name, {"log": HTML}, "done").raise_for_status()
    page.press("Log of")
    expect(page.view.get_by_role("log")).to_contain_text(HTML)
    sees(name)

    page.press("Playground", "Shift+Tab")
    expect(page.field("Model")).to_have_value(name)
    page.tab_to("Message")
    keyboard.type(json.dumps([HTML, {"call": 0, "arguments": '{"saddle": 1}'}]) + "\n")
    sees("Allow")
    page.press("Allow")
    expect(page.view.locator(".text")).to_have_text([HTML, HTML])
    assert page.focused() == "Message"
    page.tab_to("Question")
    keyboard.type("saddle\n")
    expect(page.view.locator(".tool")).to_be_visible()
    page.press(HTML)
    page.press("Call")
    expect(page.view.locator(".ranked .result")).to_have_text(HTML)
    sees("tokens saved")

    page.press("Requests", "Shift+Tab")
    page.tab_to("Filter by key")
    keyboard.type("ops")
    sees(name)
    page.tab_to("Only failures")
    keyboard.press("Tab")
    keyboard.press("Enter")
    sees("ID ")

    page.press("Keys and usage", "Shift+Tab")
    page.press("New key")
    keyboard.type("ann\n")
    sees("shown only this once")
    page.press("I have copied it")
    expect(page.button("Revoke ann")).to_be_visible()
    page.press("Revoke ann")
    page.press("Revoke")
    sees("revoked")
    assert page.focused() == "Revoke ann"


@pytest.mark.parametrize("host", ["", "proxy_set_header Host $http_host;"], ids=["plain", "passing Host"])
def test_it_works_under_a_prefix_of_nginx_and_reads_its_502(fleet, provided, busy_cluster, visit, host):
    master, _ = busy_cluster({"M": fleet.with_tools()})
    location = f"location /llm/ {{ proxy_pass {master.url}/; {host} }}"
    url = start_nginx(fleet, provided("NGINX", "nginx"), location) + "/llm"
    key = master.add_key("ops", "admin,inference")
    visit(f"{url}/ui", key)
    page = visit(f"{url}/", key, "Models")
    assert page.page.url == f"{url}/ui/#models"
    page.button("Load M").click()
    expect(page.state("M")).to_have_text("ready")
    page.go("Keys and usage")
    page.button("New key").click()
    page.field("Name").fill("ann")
    page.button("Create").click()
    expect(page.view).to_contain_text(f"OPENAI_BASE_URL={url}/v1")
    page.go("Playground")
    expect(page.say("one", {"gate": "more"}, "two").locator(".text")).to_have_text("one")
    fleet.open("more")
    expect(page.view.locator(".text")).to_have_text("onetwo")
    page.rank("echo")
    item = page.select_tool("echo")

    master.stop(signal.SIGKILL)
    expect(page.warning).to_contain_text(re.compile("The master does not answer.*502"))
    page.button("Call").click()
    expect(item).to_contain_text(re.compile("The master does not answer.*may have run"))
    master.start()
    expect(page.warning).to_be_hidden()


def test_behind_two_masters_each_sends_only_changes_and_both_are_counted(fleet, provided, postgres, visit):
    masters = [fleet.master(name, cluster={"store_url": postgres.url}) for name in ("one", "two")]
    fleet.node("a", {BUSY: {}})
    for master in masters:
        master.row(public_id=BUSY, available=True)
        master.chat(BUSY).raise_for_status()
    servers = " ".join(f"server {master.settings['server']['bind']};" for master in masters)
    location, upstream = "location / { proxy_pass http://both; }", f"upstream both {{ {servers} }}"
    page = visit(start_nginx(fleet, provided("NGINX", "nginx"), location, upstream))
    expect(page.view.locator(".chart strong").first).to_have_text("2")
    for _ in masters:
        with page.page.expect_response(re.compile("changes")) as answer:
            pass
        assert not answer.value.json()["whole"]
    page.go("Requests")
    until(lambda: page.go("Fleet") or page.go("Requests") or page.view.locator("tbody").count() == 2)
